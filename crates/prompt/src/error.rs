//! Why a checkpoint did not load, or a request made no prompt.

use std::path::{Path, PathBuf};

/// A file of the checkpoint is missing or unusable.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {reason}", path.display())]
pub struct LoadError {
    pub path: PathBuf,
    pub reason: String,
}

impl LoadError {
    pub(crate) fn new(path: &Path, reason: impl ToString) -> Self {
        Self { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// The request is at fault in every case.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PromptError {
    /// The messages are malformed, the template refuses them, or there is no template.
    #[error("{0}")]
    Chat(String),
    /// The model takes no images, or not these together.
    #[error("{0}")]
    Image(String),
    /// One image is unreadable or out of range. `number` is its place among the chat's images, from 1.
    #[error("cannot use image {number}: {reason}")]
    BadImage { number: usize, reason: String },
    /// `exact` is false when the text was refused before its end, and `tokens` is then an estimate.
    #[error("the prompt has {}{tokens} tokens, but the limit is {limit}", if *exact { "" } else { "about " })]
    TooLong { tokens: usize, limit: usize, exact: bool },
    #[error("the request was cancelled")]
    Cancelled,
    #[error("token id {id} is outside the vocabulary of {size} tokens")]
    UnknownToken { id: u32, size: usize },
    /// A schema, regular expression or tool choice cannot be enforced.
    #[error("{0}")]
    Grammar(String),
}

impl PromptError {
    /// Whether a shorter prompt would do.
    pub fn is_too_long(&self) -> bool {
        matches!(self, Self::TooLong { .. })
    }
}
