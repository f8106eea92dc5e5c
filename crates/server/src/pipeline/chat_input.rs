//! A chat as a protocol carries it, with attachments that have yet to be loaded.
//!
//! A client sends its whole history with every turn, so a refusal of something old would end the conversation for good.
//! Only the message that is being answered is refused for its attachments. Anywhere else a note takes their place.

use std::sync::Arc;

use tailrace_prompt::{Chat, Detail, Image, Message, Part, Role, ToolChoice};

use crate::{ApiError, blocking::Length};

/// Claude Code opens its system prompt with this line. It changes between requests, and would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Make one from a `Chat` with `into`.
#[derive(Debug, Clone, Default)]
pub struct ChatInput {
    pub(crate) chat: Chat,
    /// In the chat's order.
    pub(super) attachments: Vec<Attachment>,
    /// How many attachments have become notes.
    pub(super) notes: usize,
    /// The index of the client's message or item that is being translated.
    pub(crate) source_index: Option<usize>,
}

/// A part of a message. `field` is where the request has it, for errors.
pub(crate) enum Content {
    Text(String),
    Image {
        source: ImageSource,
        detail: Detail,
        field: String,
    },
    /// What no model here can read, such as "a PDF".
    Unreadable {
        what: String,
        field: String,
    },
}

#[derive(Debug, Clone)]
pub(crate) enum ImageSource {
    /// `data:` or http(s).
    Url(String),
    Base64(String),
    Bytes(Arc<[u8]>),
}

#[derive(Debug, Clone)]
pub(super) struct Attachment {
    pub message: usize,
    pub part: usize,
    /// An image's source, or what the attachment is if it cannot be read.
    pub source: Result<ImageSource, String>,
    pub field: String,
}

impl From<Chat> for ChatInput {
    fn from(mut chat: Chat) -> Self {
        let messages = std::mem::take(&mut chat.messages);
        let mut input = Self { chat, ..Self::default() };
        for mut message in messages {
            let content = std::mem::take(&mut message.content).into_iter().map(|part| match part {
                Part::Text(text) => Content::Text(text),
                Part::Image(Image { bytes, detail }) => {
                    Content::Image { source: ImageSource::Bytes(bytes), detail, field: "image".into() }
                }
            });
            input.push(message, content.collect());
        }
        input
    }
}

impl ChatInput {
    /// Adds `message`, with `content` after any that it has.
    pub(crate) fn push(&mut self, mut message: Message, mut content: Vec<Content>) {
        if message.role.instructs() && remove_billing_header(&mut content) && content.is_empty() {
            return;
        }
        for content in content {
            let (part, attached) = match content {
                Content::Text(text) => (Part::Text(text), None),
                Content::Image { source, detail, field } => {
                    (Part::Image(Image { bytes: [].into(), detail }), Some((Ok(source), field)))
                }
                Content::Unreadable { what, field } => (Part::Text(String::new()), Some((Err(what), field))),
            };
            self.attachments.extend(attached.map(|(source, field)| Attachment {
                message: self.chat.messages.len(),
                part: message.content.len(),
                source,
                field,
            }));
            message.content.push(part);
        }
        message.source_index = message.source_index.or(self.source_index);
        self.chat.messages.push(message);
    }

    /// Hides the tools if none may be called.
    pub(crate) fn follow(&mut self, tool_choice: &ToolChoice) {
        self.chat.hide_tools = *tool_choice == ToolChoice::None;
    }

    /// Takes back the last message if it is the assistant's, to be added to and pushed again.
    pub(crate) fn reopen_assistant_turn(&mut self) -> Message {
        let open = self.chat.messages.pop_if(|message| message.role == Role::Assistant);
        open.unwrap_or(Message { role: Role::Assistant, ..Message::default() })
    }

    /// Drops all but the opening instructions.
    pub(crate) fn forget_turns(&mut self) {
        let kept = self.chat.messages.iter().take_while(|message| message.role.instructs()).count();
        self.chat.messages.truncate(kept);
        self.attachments.retain(|attachment| attachment.message < kept);
    }

    pub(super) fn length(&self) -> Length {
        if self.attachments.is_empty() { Length::of_text(self.chat.text_bytes()) } else { Length::Long }
    }

    /// The user's message that is being answered. Agents put a tool's images in a user's message after its result, so
    /// that one does not count.
    pub(super) fn question(&self) -> Option<usize> {
        let mut turns = self.chat.messages.iter().enumerate().rev().filter(|(_, message)| !message.role.instructs());
        let (index, last) = turns.next()?;
        (last.role == Role::User && turns.next().is_none_or(|(_, before)| before.role != Role::Tool)).then_some(index)
    }

    /// Replaces an attachment with a note, or fails with `refusal` if it is part of the question.
    pub(super) fn give_up(&mut self, attachment: &Attachment, reason: &str, refusal: ApiError) -> Result<(), ApiError> {
        if self.question() == Some(attachment.message) {
            return Err(refusal);
        }
        self.leave_note(attachment, reason);
        Ok(())
    }

    pub(super) fn leave_note(&mut self, attachment: &Attachment, reason: &str) {
        let what = attachment.source.as_ref().err().map_or("an image", String::as_str);
        let note = format!("[Left out: {what}, because {reason}.]");
        self.chat.messages[attachment.message].content[attachment.part] = Part::Text(note);
        self.notes += 1;
    }
}

/// Whether there was one.
fn remove_billing_header(content: &mut Vec<Content>) -> bool {
    let Some(Content::Text(text)) = content.first_mut() else { return false };
    if !text.starts_with(BILLING_HEADER) {
        return false;
    }
    match text.split_once('\n').map(|(_, rest)| rest.trim_start()) {
        None | Some("") => drop(content.remove(0)),
        Some(rest) => *text = rest.to_owned(),
    }
    true
}
