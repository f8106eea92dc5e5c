//! A small checkpoint: a token for each byte, a few merges, and every family's markers.

use std::{fs, path::Path};

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tailrace_prompt::{Chat, Delta, Limit, Message, Options, OutputParser, Prepared, Processor, Role, Tool};
use tailrace_types::TokenId;
use tokenizers::{
    AddedToken, Tokenizer,
    models::bpe::{BPE, Vocab},
    pre_tokenizers::byte_level::ByteLevel,
};

pub const TEMPLATE: &str = "\
{{ bos_token }}{% if tools %}<|start|>tools: {{ tools | tojson }} <tool_call><|end|>\n{% endif %}\
{% for m in messages %}<|start|>{{ m.role }}{{ '\n' }}\
{% if m.content is string %}{{ m.content }}\
{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n{% endfor %}\
{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}";

const SPECIAL: &str = "<s> </s> <|start|> <|end|> <image> <fake_token_around_image> <global-img> <|image_pad|> \
    <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> \
    <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";
const ADDED: &str = "<think> </think> <tool_call> </tool_call> <｜User｜>";
const MERGES: [(&str, &str); 8] =
    [("h", "e"), ("l", "l"), ("he", "ll"), ("Ġ", "<"), ("<", "|"), ("Ċ", "Ċ"), ("{", "\""), ("\"", "}")];

pub fn tokenizer() -> Tokenizer {
    let mut pieces: Vec<_> = ByteLevel::alphabet().iter().map(char::to_string).collect();
    pieces.sort();
    pieces.extend(MERGES.map(|(left, right)| [left, right].concat()));
    let merges = MERGES.map(|(left, right)| (left.to_owned(), right.to_owned())).to_vec();
    let model = BPE::builder().vocab_and_merges(pieces.into_iter().zip(0..).collect::<Vocab>(), merges);
    let mut tokenizer = Tokenizer::new(model.build().unwrap());
    tokenizer.with_pre_tokenizer(Some(ByteLevel::new(false, true, true))).with_decoder(Some(ByteLevel::default()));
    tokenizer.add_special_tokens(SPECIAL.split(' ').map(|text| AddedToken::from(text, true))).unwrap();
    tokenizer.add_tokens(ADDED.split(' ').map(|text| AddedToken::from(text, false))).unwrap();
    tokenizer
}

/// `files` add to the checkpoint or replace its own. A string is written as it is.
pub fn write(folder: &Path, files: &[(&str, Value)]) {
    tokenizer().save(folder.join("tokenizer.json"), false).unwrap();
    let config = [("tokenizer_config.json", json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}}))];
    for (name, value) in config.iter().chain(files) {
        fs::write(folder.join(name), value.as_str().map_or_else(|| value.to_string(), str::to_owned)).unwrap();
    }
}

pub fn load_with(files: &[(&str, Value)], options: &Options) -> Processor {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), files);
    Processor::load(folder.path(), options).unwrap()
}

pub fn load(files: &[(&str, Value)]) -> Processor {
    load_with(files, &Options::default())
}

pub fn with_template(template: &str) -> Processor {
    load(&[("chat_template.jinja", template.into())])
}

pub fn with_format(format: &str, template_hint: &str) -> Processor {
    let options = Options {
        chat_template: Some(format!("{{# {template_hint} #}}{TEMPLATE}")),
        tool_format: Some(format.parse().unwrap()),
        ..Options::default()
    };
    load_with(&[], &options)
}

pub fn chat(messages: &[(Role, &str)]) -> Chat {
    Chat { messages: messages.iter().map(|&(role, text)| Message::text(role, text)).collect(), ..Chat::default() }
}

pub fn prepare(processor: &Processor, chat: &Chat) -> Prepared {
    processor.prepare(chat, Limit::default()).unwrap()
}

pub fn encode(processor: &Processor, text: &str) -> Vec<TokenId> {
    processor.encode(text, false, None).unwrap()
}

/// Tokens for `text` with a boundary at each cut, as a model that spells markers out might write it.
pub fn split(processor: &Processor, text: &str, cuts: &[usize]) -> Vec<TokenId> {
    let mut ends: Vec<_> = cuts.iter().map(|cut| text.floor_char_boundary(cut % (text.len() + 1))).collect();
    ends.extend([0, text.len()]);
    ends.sort_unstable();
    ends.windows(2).flat_map(|span| encode(processor, &text[span[0]..span[1]])).collect()
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters: Some(parameters), ..Tool::default() }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A parser's deltas, joined.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, String)>,
}

impl Reply {
    pub fn read(parser: &mut OutputParser, tokens: &[TokenId]) -> Self {
        let mut deltas: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
        deltas.extend(parser.finish());
        let mut reply = Self::default();
        for delta in deltas {
            let (joined, text) = match delta {
                Delta::Reasoning(text) => (&mut reply.reasoning, text),
                Delta::Content(text) => (&mut reply.content, text),
                Delta::Arguments { index, text } => (&mut reply.calls[index].1, text),
                Delta::ToolCall { index, name } => {
                    assert_eq!(index, reply.calls.len());
                    reply.calls.push((name, String::new()));
                    continue;
                }
            };
            assert!(!text.is_empty());
            joined.push_str(&text);
        }
        assert_eq!(parser.tool_calls(), reply.calls.len());
        reply
    }

    pub fn parsed_calls(&self) -> Vec<(&str, Value)> {
        let parse = |json: &str| serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
        self.calls.iter().map(|(name, arguments)| (name.as_str(), parse(arguments))).collect()
    }
}
