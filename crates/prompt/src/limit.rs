//! How long a prompt may be, and whether it is still wanted.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::PromptError;

const USUAL_BYTES_PER_TOKEN: usize = 4;
/// Tokenising a run of one character takes over a second a megabyte, and megabytes of spaces even fit a context, so
/// text past both of these limits is refused unread.
pub(crate) const MAX_BYTES_PER_TOKEN: usize = 16;
const LARGE_TEXT: usize = 2 << 20;

/// The default is no limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limit<'a> {
    pub tokens: Option<usize>,
    /// Drop the oldest whole turns until the prompt fits. Opening instructions and the last turn always stay.
    pub truncate: bool,
    /// Another thread sets it to end the work early.
    pub cancelled: Option<&'a AtomicBool>,
}

impl From<Option<usize>> for Limit<'_> {
    fn from(tokens: Option<usize>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

impl Limit<'_> {
    pub(crate) fn check_length(self, tokens: usize) -> Result<(), PromptError> {
        match self.tokens {
            Some(limit) if tokens > limit => Err(PromptError::TooLong { tokens, limit, exact: true }),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_size(self, bytes: usize) -> Result<(), PromptError> {
        match self.tokens {
            Some(limit) if bytes > limit.saturating_mul(MAX_BYTES_PER_TOKEN).max(LARGE_TEXT) => {
                Err(PromptError::TooLong { tokens: bytes / USUAL_BYTES_PER_TOKEN, limit, exact: false })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_wanted(self) -> Result<(), PromptError> {
        if self.cancelled.is_some_and(|flag| flag.load(Relaxed)) { Err(PromptError::Cancelled) } else { Ok(()) }
    }
}
