//! The reply that Chat Completions and Completions share, around their own kinds of choice.

use std::time::SystemTime;

use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    ids::{new_id, unix_time},
    respond::{Writer, data},
};
use crate::{ApiError, CacheMiss, Generation, Update, Usage};

/// How one of the two protocols spells a choice.
pub(super) trait Spelling: Send + 'static {
    const ID_PREFIX: &str;
    const WHOLE_OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Whole: Serialize + Send;
    type Chunk: Serialize;

    fn whole(&mut self, reply: Update) -> Self::Whole;
    /// What a choice's stream starts with.
    fn opening(&self, choice: usize) -> Option<Self::Chunk>;
    fn chunks(&mut self, update: Update) -> Vec<Self::Chunk>;
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{C}List")]
pub(super) struct Envelope<C> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<CompletionUsage>,
}

#[derive(Serialize, JsonSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
    /// Completion tokens that had been drafted, from `prediction` or anything else.
    accepted_prediction_tokens: usize,
    /// Drafts that were verified in vain. They are not among the completion tokens.
    rejected_prediction_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct PromptDetails {
    /// Served by the prefix cache.
    cached_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_miss: Option<CacheMiss>,
    /// Lost to the cap on the cache, or to truncation.
    trimmed_tokens: usize,
    /// Dropped by truncation.
    dropped_messages: usize,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ReasoningDetails {
    pub reasoning_tokens: usize,
}

impl From<Usage> for PromptDetails {
    fn from(Usage { cached_tokens, cache_miss, trimmed_tokens, dropped_messages, .. }: Usage) -> Self {
        Self { cached_tokens, cache_miss, trimmed_tokens, dropped_messages }
    }
}

impl From<Usage> for CompletionUsage {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details: usage.into(),
            completion_tokens_details: CompletionDetails {
                reasoning_tokens: usage.reasoning_tokens,
                accepted_prediction_tokens: usage.accepted_draft_tokens,
                rejected_prediction_tokens: usage.rejected_draft_tokens,
            },
        }
    }
}

pub(super) struct EnvelopeWriter<S> {
    spelling: S,
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
}

impl<S: Spelling> EnvelopeWriter<S> {
    pub fn new(spelling: S, model: &str, include_usage: bool) -> Self {
        Self {
            spelling,
            id: new_id(S::ID_PREFIX),
            created: unix_time(SystemTime::now()),
            model: model.into(),
            include_usage,
        }
    }

    fn wrap<C>(&self, object: &'static str, choices: Vec<C>, usage: Option<Usage>) -> Envelope<C> {
        let id = self.id.clone();
        let model = self.model.clone();
        Envelope { id, object, created: self.created, model, choices, usage: usage.map(Into::into) }
    }

    fn events(&self, chunks: impl IntoIterator<Item = S::Chunk>) -> Vec<Event> {
        chunks.into_iter().map(|chunk| data(self.wrap(S::CHUNK_OBJECT, vec![chunk], None))).collect()
    }
}

impl<S: Spelling> Writer for EnvelopeWriter<S> {
    type Whole = Envelope<S::Whole>;

    fn whole(mut self, replies: Vec<Update>, usage: Usage) -> Self::Whole {
        let choices = replies.into_iter().map(|reply| self.spelling.whole(reply)).collect();
        self.wrap(S::WHOLE_OBJECT, choices, Some(usage))
    }

    fn open(&mut self, generation: &Generation) -> Vec<Event> {
        self.events((0..generation.choices()).filter_map(|choice| self.spelling.opening(choice)))
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        let chunks = self.spelling.chunks(update);
        self.events(chunks)
    }

    fn close(&mut self, usage: Usage) -> Vec<Event> {
        let usage = self.include_usage.then(|| data(self.wrap::<S::Chunk>(S::CHUNK_OBJECT, Vec::new(), Some(usage))));
        usage.into_iter().chain([Event::default().data("[DONE]")]).collect()
    }

    /// No `[DONE]` follows, so that a client which skips the error still cannot take the reply for complete.
    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![data(error.openai_body())]
    }
}
