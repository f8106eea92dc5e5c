//! A model that writes under a constraint.

use proptest::prelude::*;
use serde_json::Value;
use tailrace_prompt::{Chat, Format, GrammarConstraint, Processor, ReplyShape, Role, Rules, Tool, ToolChoice};
use tailrace_types::{Constraint, TokenId};

use crate::support::{Reply, TEMPLATE, chat, encode, prepare, seeded, with_format, with_template};

/// Every spelling: the hint picks between a family's two.
pub const FORMATS: [(&str, &str); 8] = [
    ("hermes", ""),
    ("qwen-xml", ""),
    ("llama3", ""),
    ("mistral", ""),
    ("mistral", "[ARGS]"),
    ("deepseek", ""),
    ("deepseek", "```json"),
    ("granite", ""),
];

pub struct Case {
    pub processor: Processor,
    reply: ReplyShape,
    rules: Rules,
    pub constraint: GrammarConstraint,
}

impl Case {
    pub fn new(processor: Processor, chat: &Chat, rules: Rules) -> Self {
        Self::try_new(processor, chat, rules).unwrap()
    }

    pub fn try_new(processor: Processor, chat: &Chat, rules: Rules) -> Result<Self, String> {
        let reply = prepare(&processor, chat).reply;
        let constraint = processor.constraint(&reply, &rules).map_err(|error| error.to_string())?.unwrap();
        Ok(Self { processor, reply, rules, constraint })
    }

    pub fn try_format(format: Format) -> Result<Self, String> {
        Self::try_new(with_template("plain"), &hello(), Rules { format, ..Rules::default() })
    }

    /// A call of `tool` must follow, as a family writes it.
    pub fn forcing(family: &str, tool: Tool) -> Result<Self, String> {
        let rules =
            Rules { tool_choice: ToolChoice::Named(tool.name.clone()), thinking_budget: Some(0), ..Rules::default() };
        Self::try_new(with_format(family, ""), &Chat { tools: vec![tool], ..hello() }, rules)
    }

    pub fn unenforced(&self) -> String {
        self.constraint.unenforced().summary().unwrap_or_default()
    }

    /// Whether `text` can be a whole reply.
    pub fn completes(&self, text: &str) -> bool {
        self.permits(&format!("{text}</s>"))
    }

    pub fn check(&self, fitting: &[&str], unfitting: &[&str]) {
        fitting.iter().for_each(|text| assert!(self.completes(text), "{text:?} is barred"));
        unfitting.iter().for_each(|text| assert!(!self.completes(text), "{text:?} is allowed"));
    }

    pub fn format(format: Format) -> Self {
        Self::new(with_template(TEMPLATE), &hello(), Rules { format, thinking_budget: Some(3), ..Rules::default() })
    }

    pub fn allowed(&self, constraint: &mut GrammarConstraint) -> Vec<TokenId> {
        let mask = constraint.allowed().unwrap();
        let all = 0..self.processor.vocab_size() as TokenId;
        all.filter(|&id| mask.as_ref().is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1)).collect()
    }

    pub fn generate(&self, mut pick: impl FnMut(&[TokenId]) -> TokenId) -> Reply {
        let mut constraint = self.constraint.clone();
        let mut tokens = Vec::new();
        while tokens.last().is_none_or(|token| !self.processor.stop_tokens().contains(token)) {
            assert!(tokens.len() < 3000, "{:?}", self.processor.decode(&tokens, false));
            let token = pick(&self.allowed(&mut constraint));
            constraint.accept(token).unwrap();
            tokens.push(token);
        }
        Reply::read(&mut self.processor.chat_parser(&self.reply, &self.rules, &Default::default()), &tokens)
    }

    pub fn check_random_replies(&self, check: impl Fn(&Reply) -> bool) {
        proptest!(seeded(8), |(mut rng in Just(()).prop_perturb(|(), rng| rng))| {
            let reply = self.generate(|allowed| allowed[rng.next_u32() as usize % allowed.len()]);
            prop_assert!(check(&reply), "{reply:?}");
        });
    }

    pub fn permits(&self, text: &str) -> bool {
        let mut constraint = self.constraint.clone();
        let mut tokens = encode(&self.processor, text).into_iter();
        tokens.all(|token| self.allowed(&mut constraint).contains(&token) && constraint.accept(token).is_ok())
    }
}

pub fn strictly(schema: Value) -> Format {
    Format::JsonSchema { schema, strict: true }
}

pub fn hello() -> Chat {
    chat(&[(Role::User, "hello")])
}

pub fn loosely(schema: Value) -> Format {
    Format::JsonSchema { schema, strict: false }
}

/// Why `format` is refused, which must be in a client's terms.
pub fn refusal(format: Format) -> String {
    let message = Case::try_format(format).err().expect("a refusal");
    assert!(!names_an_internal(&message), "{message}");
    message
}

pub fn names_an_internal(message: &str) -> bool {
    ["lenient", "coerce", "x-guidance", "fuel", "limits.", "panic", "json-schema:"]
        .iter()
        .any(|word| message.contains(word))
}
