//! What to reply to, before its images are loaded and its text is tokenised.

use std::collections::HashSet;

use futures_util::future::try_join_all;
use tailrace_prompt::{Chat, Detail, Image, Message, Part, PromptError, ToolChoice};
use tailrace_types::TokenId;

use super::{Model, Options};
use crate::ApiError;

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
}

/// A chat, some of whose images may have yet to be loaded. Make one from a `Chat` with `into`.
#[derive(Debug, Clone, Default)]
pub struct ChatInput {
    pub(crate) chat: Chat,
    pending: Vec<PendingImage>,
}

/// A part of a message, as a protocol carries it.
pub(crate) enum Content {
    Text(String),
    /// `field` is where the request has it, for errors.
    Image {
        source: ImageSource,
        detail: Detail,
        field: String,
    },
}

#[derive(Debug, Clone)]
pub(crate) enum ImageSource {
    /// `data:` or http(s).
    Url(String),
    Base64(String),
    Downloaded(Vec<u8>),
}

/// The source of the bytes for an empty image in the chat.
#[derive(Debug, Clone)]
struct PendingImage {
    message: usize,
    part: usize,
    source: ImageSource,
    field: String,
}

impl From<Chat> for ChatInput {
    fn from(chat: Chat) -> Self {
        Self { chat, pending: Vec::new() }
    }
}

impl From<Chat> for Input {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat.into())
    }
}

impl ChatInput {
    /// Adds `message`, with `content` after any that it has.
    pub(crate) fn push(&mut self, mut message: Message, content: Vec<Content>) {
        for content in content {
            let part = match content {
                Content::Text(text) => Part::Text(text),
                Content::Image { source, detail, field } => {
                    let (message, part) = (self.chat.messages.len(), message.content.len());
                    self.pending.push(PendingImage { message, part, source, field });
                    Part::Image(Image { bytes: [].into(), detail })
                }
            };
            message.content.push(part);
        }
        self.chat.messages.push(message);
    }

    /// Decodes the inline images. Remote ones must have been downloaded.
    pub(super) fn into_chat(mut self) -> Result<Chat, ApiError> {
        for PendingImage { message, part, source, field } in self.pending {
            let bytes = match source {
                ImageSource::Url(url) => tailrace_prompt::parse_data_url(url.trim()),
                ImageSource::Base64(text) => tailrace_prompt::decode_base64(&text),
                ImageSource::Downloaded(bytes) => Ok(bytes),
            };
            let bytes = bytes.map_err(|error| ApiError::invalid(field, error).with_code("invalid_image"))?;
            if let Part::Image(image) = &mut self.chat.messages[message].content[part] {
                image.bytes = bytes.into();
            }
        }
        Ok(self.chat)
    }
}

impl Model {
    pub(super) async fn download_images(&self, input: &mut ChatInput) -> Result<(), ApiError> {
        let parts = input.chat.messages.iter().flat_map(|message| &message.content);
        let (count, limit) = (parts.filter(|part| matches!(part, Part::Image(_))).count(), self.config.max_images);
        if count > 0 && !(self.info()?.takes_images && self.processor.takes_images()) {
            return Err(PromptError::Image(format!("{} takes no images", self.config.model_name)).into());
        }
        if count > limit {
            return Err(PromptError::Image(format!("the chat has {count} images, but the limit is {limit}")).into());
        }
        if count > 0 {
            // The budget is known only once the model has loaded, which is after the processor is made.
            self.processor.keep_tiles_within(tailrace_types::recent_tile_bytes(self.info()?.state_budget));
        }
        try_join_all(input.pending.iter_mut().map(|image| self.download(image))).await.map(drop)
    }

    async fn download(&self, image: &mut PendingImage) -> Result<(), ApiError> {
        if let ImageSource::Url(url) = &image.source
            && !url.trim_start().get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
        {
            let refuse = |error| ApiError::invalid(&image.field, error).with_code("invalid_image_url");
            image.source = ImageSource::Downloaded(self.fetcher.fetch(url).await.map_err(refuse)?);
        }
        Ok(())
    }
}

impl Input {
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
