//! A conversation, in no protocol's spelling.

use std::sync::Arc;

use serde_json::{Map, Value};

#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Keeps the tools out of the prompt, for a turn that may call none: a model that is shown a tool reaches for it.
    pub hide_tools: bool,
    /// Extra variables for the template. They win over those that `reasoning_effort` sets.
    pub template_kwargs: Map<String, Value>,
    pub reasoning_effort: Option<ReasoningEffort>,
    pub ending: Ending,
}

impl Chat {
    /// A measure of the work of rendering and tokenising it.
    pub fn text_bytes(&self) -> usize {
        self.messages.iter().map(Message::text_bytes).sum()
    }

    pub(crate) fn shows_tools(&self) -> bool {
        !self.hide_tools && !self.tools.is_empty()
    }
}

/// What follows the last message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// The opening of an assistant's turn: `add_generation_prompt`.
    #[default]
    NewTurn,
    /// Nothing, not even the last message's end marker: `continue_final_message`.
    Continue,
    /// The last message's end marker and no more.
    Closed,
}

#[derive(Debug, Clone, Default)]
pub struct Message {
    pub role: Role,
    /// Empty for `content: null`. Neighbouring texts are joined by a line break.
    pub content: Vec<Part>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] message answers.
    pub tool_call_id: Option<String>,
    /// Its place in the client's own list, which may not hold it at all.
    pub source_index: Option<usize>,
}

impl Message {
    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: vec![Part::Text(text.into())], ..Self::default() }
    }

    /// Its text and its calls' arguments. Reasoning is left out, as most templates leave it out.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.content.iter().filter_map(Part::text).chain(self.tool_calls.iter().map(|call| call.arguments.as_str()))
    }

    pub(crate) fn text_bytes(&self) -> usize {
        self.texts().map(str::len).sum()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

#[derive(Debug, Clone)]
pub enum Part {
    Text(String),
    Image(Image),
}

impl Part {
    pub(crate) fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Image(_) => None,
        }
    }

    pub(crate) fn image(&self) -> Option<&Image> {
        match self {
            Self::Text(_) => None,
            Self::Image(image) => Some(image),
        }
    }
}

/// An image file, still encoded. Its format is read from the bytes.
#[derive(Clone)]
pub struct Image {
    pub bytes: Arc<[u8]>,
    pub detail: Detail,
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Image({} bytes, {:?})", self.bytes.len(), self.detail)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Detail {
    /// One small tile.
    Low,
    /// The checkpoint's own image processor, which `auto` also means.
    #[default]
    High,
}

/// A function that the model may call.
#[derive(Debug, Clone, Default)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Value>,
    /// Whether the arguments must fit `parameters` even when the call is not forced.
    pub strict: bool,
    /// Whether the client gave a grammar for the tool's input. The description shows it, but nothing enforces it.
    pub has_grammar: bool,
}

/// A call made earlier in the chat.
#[derive(Debug, Clone, Default)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text. It may be empty or broken, as a reply that was cut short leaves it.
    pub arguments: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    /// Also anything above it, such as `xhigh`.
    High,
}

impl ReasoningEffort {
    /// Its meaning to a template that can only turn thinking on or off.
    pub(crate) fn thinks(self) -> bool {
        !matches!(self, Self::None | Self::Minimal)
    }
}
