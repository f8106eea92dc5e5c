//! Reads the header of a message, in a reply that has channels.

use super::{
    shape::Toolbox,
    syntax::{Channels, ends_name},
};

/// Text that has not become a header by this length is not one.
const MAX_HEADER: usize = 512;

/// What a message holds.
pub(super) enum Body<'h> {
    Reasoning,
    Content,
    /// The arguments of this function.
    Call(&'h str),
}

pub(super) fn could_be_header(text: &str) -> bool {
    let start = text.trim_start();
    text.len() <= MAX_HEADER && ["<|", "to="].iter().any(|sign| start.starts_with(sign) || sign.starts_with(start))
}

/// The recipient may come before the channel or after it.
pub(super) fn body<'h>(header: &'h str, channels: &Channels, toolbox: Option<&Toolbox>) -> Body<'h> {
    let field = |label: &str| header.split_once(label).and_then(|(_, rest)| rest.split(ends_name).next());
    let recipient = field("to=");
    let function = recipient.zip(toolbox).filter(|_| channels.addresses_calls).and_then(|(recipient, toolbox)| {
        let is_tool = || toolbox.tools.iter().any(|tool| tool.name == recipient);
        recipient.strip_prefix("functions.").or_else(|| is_tool().then_some(recipient))
    });
    match function {
        Some(name) if !name.is_empty() => Body::Call(name),
        _ if field("<|channel|>") == Some("analysis") || recipient == Some("self") => Body::Reasoning,
        _ => Body::Content,
    }
}
