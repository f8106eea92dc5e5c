//! What a reply may look like: what the prompt implies, and what the request demands.

use std::sync::Arc;

use serde_json::Value;

use super::syntax::{Channels, Syntax};
use crate::Tool;

/// What the reply must look like. The default leaves it free, but for `strict` tools.
#[derive(Debug, Clone, Default)]
pub struct Rules {
    pub format: Format,
    pub tool_choice: ToolChoice,
    /// `parallel_tool_calls: false`.
    pub single_tool_call: bool,
    /// Reasoning is closed after this many tokens.
    pub thinking_budget: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Format {
    #[default]
    Text,
    JsonObject,
    /// With `strict`, a keyword that cannot be enforced is refused. Without, it is reported.
    JsonSchema {
        schema: Value,
        strict: bool,
    },
    Regex(String),
    Choice(Vec<String>),
    /// Lark or GBNF.
    Grammar(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What the prompt implies about the reply. It is cheap to clone, and the default suits a plain completion.
#[derive(Debug, Clone, Default)]
pub struct ReplyShape {
    pub(crate) tools: Option<Toolbox>,
    /// `None` when the reply cannot hold reasoning.
    pub(crate) thinking: Option<Thinking>,
    pub(crate) channels: Option<&'static Channels>,
    /// Whether the reply is a message of its own, not more of the prompt's last one.
    pub(crate) new_turn: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Toolbox {
    pub tools: Arc<[Tool]>,
    pub syntax: &'static Syntax,
    /// False when the model would never learn of the tools, so that only a forced call can work.
    pub offered: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// What must follow `close` before the answer.
    pub after: &'static str,
    /// Whether the prompt ends inside the block.
    pub begun: bool,
    /// Whether the template knows of reasoning. A grammar must not tempt any other model into it.
    pub trained: bool,
    /// Zero when no reasoning was wanted, but the template cannot turn it off.
    pub budget: Option<usize>,
}

impl ReplyShape {
    /// The tools that the reply may call.
    pub(crate) fn callable(&self, rules: &Rules) -> Option<&Toolbox> {
        self.tools.as_ref().filter(|_| rules.tool_choice != ToolChoice::None)
    }
}
