//! From a request's rules to its constraint.

use crate::{
    Format, GrammarConstraint, Processor, PromptError, ReplyShape, Rules, ToolChoice,
    grammar::{Compiler, GrammarWriter, invalid},
    reply::{Thinking, Toolbox},
};

impl Processor {
    /// `None` when nothing needs enforcing. It also checks that `rules` can be met, so call it for every request.
    pub fn constraint(&self, reply: &ReplyShape, rules: &Rules) -> Result<Option<GrammarConstraint>, PromptError> {
        check_tool_choice(reply.callable(rules), &rules.tool_choice)?;
        let thinking = reply.thinking.filter(|thinking| thinking.trained);
        let thinking =
            thinking.map(|thinking| Thinking { budget: thinking.budget.or(rules.thinking_budget), ..thinking });
        let has_budget = thinking.is_some_and(|thinking| thinking.budget.is_some());
        // With channels, a free answer could be another message of reasoning.
        let answer = if needs_grammar(reply, rules) || has_budget && reply.channels.is_some() {
            let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer.vocabulary, &self.stop_tokens));
            let compiler = compiler.as_ref().map_err(Clone::clone)?;
            Some(compiler.compile(|| GrammarWriter::write(compiler, reply, rules))?)
        } else if has_budget {
            None
        } else {
            return Ok(None);
        };
        GrammarConstraint::new(&self.tokenizer, self.stop_tokens.clone(), thinking, answer).map(Some)
    }
}

fn needs_grammar(reply: &ReplyShape, rules: &Rules) -> bool {
    let limits_calls =
        |toolbox: &Toolbox| rules.tool_choice != ToolChoice::Auto || toolbox.tools.iter().any(|tool| tool.strict);
    rules.format != Format::Text || reply.tools.as_ref().is_some_and(limits_calls)
}

fn check_tool_choice(tools: Option<&Toolbox>, choice: &ToolChoice) -> Result<(), PromptError> {
    let has = |name: &str| tools.is_some_and(|toolbox| toolbox.tools.iter().any(|tool| tool.name == name));
    match choice {
        ToolChoice::Named(name) if !has(name) => {
            Err(invalid(format!("`tool_choice` names `{name}`, which is not in `tools`")))
        }
        ToolChoice::Required if tools.is_none() => Err(invalid("`tool_choice` needs `tools`")),
        ToolChoice::Auto if tools.is_some_and(|toolbox| !toolbox.offered) => Err(invalid(
            "this model does not support tools: its chat template has no place for `tools`. Use a model that was \
             trained to call them, or force a call with `tool_choice`",
        )),
        _ => Ok(()),
    }
}
