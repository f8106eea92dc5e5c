//! What the worker sends back for a request.

use crate::TokenId;

/// A request's stream ends with exactly one `Finished` or `Failed`.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// A chunk of the prompt was prefilled.
    Progress {
        computed: usize,
        total: usize,
    },
    /// Log-probabilities for the next stretch of the prompt. Joined, they cover every token but the first.
    PromptLogprobs(Vec<Logprobs>),
    /// A generated token, with the usage so far, so that a reader who stops early can still report it.
    Token(Sampled, Usage),
    Finished(FinishReason, Usage),
    Failed(EngineError),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sampled {
    pub token: TokenId,
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities, before penalties, bias and temperature.
#[derive(Debug, Clone, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(TokenId, f32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// One of the request's stop tokens was generated.
    Stop,
    /// `max_tokens`, the context or the memory budget ran out.
    Length,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Tokens dropped from the sequence's cache to keep it under the cap.
    pub trimmed_tokens: usize,
    /// Completion tokens that had been drafted, and drafts that were verified in vain.
    pub accepted_draft_tokens: usize,
    pub rejected_draft_tokens: usize,
    /// `None` if the prompt only repeated or extended what was cached.
    pub cache_miss: Option<CacheMiss>,
}

/// Why the prefix cache did not have more of a prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheMiss {
    pub reason: MissReason,
    /// The index of the first token to which the reason applies.
    pub at_token: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MissReason {
    /// Nothing like it was computed before.
    Cold,
    /// An earlier sequence had the same tokens up to here, and then others.
    Diverged,
    /// The cache had more of it, and had to give that up.
    Evicted,
}

impl MissReason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Diverged => "diverged",
            Self::Evicted => "evicted",
        }
    }
}

/// Why the engine refused a request or could not finish it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("{0}")]
    ContextExceeded(Overflow),
    #[error("the prompt holds token id {id}, but the model's vocabulary has only {vocab_size} tokens")]
    UnknownToken { id: TokenId, vocab_size: usize },
    #[error("the queue is full, with {waiting} requests waiting")]
    QueueFull { waiting: usize },
    /// The model is loading, or the worker is stuck, dead or shutting down.
    #[error("{0}")]
    Unavailable(String),
    /// The request's grammar failed part of the way through the reply.
    #[error("{0}")]
    Constraint(String),
    /// The model failed on this request.
    #[error("{0}")]
    Failed(String),
}

/// A prompt that leaves no room for a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overflow {
    pub prompt_tokens: usize,
    /// False when the prompt was refused before its end, and its count is an estimate.
    pub exact: bool,
    /// The longest that prompt and reply can be together.
    pub limit: usize,
    /// The bytes of KV cache needed and available, if it is memory that sets the limit.
    pub memory: Option<(usize, usize)>,
}

impl Overflow {
    /// What to do about it, as whole sentences.
    pub fn advice(&self) -> String {
        const MIB: f64 = (1 << 20) as f64;
        let estimate = if self.exact { "" } else { "That count is an estimate. " };
        let Some((needed, available)) = self.memory else {
            return format!("{estimate}Shorten it, and leave room for the reply.");
        };
        format!(
            "{estimate}It needs {:.1} MiB of KV cache, but the memory limit leaves {:.1} MiB. \
             Shorten it, or have the server raise --memory-limit or set --max-kv-size.",
            needed as f64 / MIB,
            available as f64 / MIB
        )
    }
}

/// Agents match the first sentence to know that they must compact.
impl std::fmt::Display for Overflow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { prompt_tokens, limit, .. } = self;
        let advice = self.advice();
        write!(
            f,
            "This model's maximum context length is {limit} tokens. However, the prompt has {prompt_tokens} tokens. {advice}"
        )
    }
}
