//! What to reply to.

use std::{collections::HashSet, sync::Arc};

use tailrace_prompt::{Chat, Format, ToolChoice};
use tailrace_types::TokenId;

use super::{chat_input::ChatInput, options::Options};
use crate::{ApiError, blocking::Length};

/// Prompts times choices.
const MAX_SEQUENCES: usize = 256;

#[derive(Debug, Clone)]
pub enum Input {
    Chat(ChatInput),
    /// Each is continued as it stands, with no template.
    Raw(Vec<RawPrompt>),
}

#[derive(Debug, Clone)]
pub enum RawPrompt {
    /// `add_special` adds the tokenizer's start token, if it has one.
    Text {
        text: String,
        add_special: bool,
    },
    Tokens(Vec<TokenId>),
    /// The model writes what goes between the two.
    Infill {
        prefix: String,
        suffix: Arc<str>,
    },
}

impl From<Chat> for Input {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat.into())
    }
}

impl Input {
    /// How long it may take to prepare. Images and grammars can be slow whatever their size.
    pub(super) fn length(&self, options: &Options) -> Length {
        let raw_bytes = |prompt: &RawPrompt| match prompt {
            RawPrompt::Text { text, .. } => text.len(),
            RawPrompt::Tokens(tokens) => tokens.len(),
            RawPrompt::Infill { prefix, suffix } => prefix.len() + suffix.len(),
        };
        match self {
            _ if options.rules.format != Format::Text || options.rules.tool_choice != ToolChoice::Auto => Length::Long,
            Self::Chat(input) if input.chat.tools.iter().any(|tool| tool.strict) => Length::Long,
            Self::Chat(input) => input.length(),
            Self::Raw(prompts) => Length::of_text(prompts.iter().map(raw_bytes).sum()),
        }
    }

    /// Checks what depends on the input and the options together.
    pub(super) fn check(&self, options: &Options) -> Result<(), ApiError> {
        let (prompts, tools) = match self {
            Self::Chat(input) => (1, input.chat.tools.as_slice()),
            Self::Raw(prompts) => (prompts.len(), [].as_slice()),
        };
        if !(1..=MAX_SEQUENCES).contains(&prompts) {
            return Err(ApiError::invalid("prompt", format!("expected 1 to {MAX_SEQUENCES} prompts, not {prompts}")));
        }
        if !(1..=MAX_SEQUENCES / prompts).contains(&options.choices) {
            let problem = format!("must be from 1 to {}, not {}", MAX_SEQUENCES / prompts, options.choices);
            return Err(ApiError::invalid("n", problem));
        }
        let mut names = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| tool.name.is_empty() || !names.insert(&tool.name)) {
            return Err(ApiError::invalid("tools", format!("the name {:?} is empty or used twice", tool.name)));
        }
        match &options.rules.tool_choice {
            ToolChoice::Required if tools.is_empty() => Err(ApiError::invalid("tool_choice", "there are no tools")),
            ToolChoice::Named(name) if !names.contains(name) => {
                Err(ApiError::invalid("tool_choice", format!("there is no tool named {name:?}")))
            }
            _ => Ok(()),
        }
    }
}
