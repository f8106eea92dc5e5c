//! What comes out of the pipeline.

use schemars::JsonSchema;
use serde::Serialize;
use tailrace_prompt::Delta;
use tailrace_types::TokenId;

/// The next stretch of one choice's reply. A whole reply is its updates joined.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Update {
    /// Choices are numbered prompt by prompt.
    pub choice: usize,
    pub deltas: Vec<Delta>,
    /// Empty unless log-probabilities were asked for. They may run ahead of text that is being held back.
    pub logprobs: Vec<LogprobEntry>,
    /// Set on a choice's last update.
    pub finish: Option<Finish>,
}

impl Update {
    pub(super) fn is_empty(&self) -> bool {
        self.deltas.is_empty() && self.logprobs.is_empty() && self.finish.is_none()
    }

    /// Its text, without reasoning or calls.
    pub(crate) fn content(&self) -> String {
        self.deltas
            .iter()
            .filter_map(|delta| if let Delta::Content(text) = delta { Some(&**text) } else { None })
            .collect()
    }

    /// What it adds to a reply that is being collected, with the slack of growing buffers.
    pub(super) fn bytes(&self) -> usize {
        let text = |delta: &Delta| match delta {
            Delta::Content(text) | Delta::Reasoning(text) | Delta::Arguments { text, .. } => 2 * text.len(),
            Delta::ToolCall { name, .. } => 2 * size_of::<Delta>() + name.len(),
        };
        let item = |item: &LogprobEntry| 2 * size_of::<LogprobEntry>() + size_of_val(item.top.as_slice());
        self.deltas.iter().map(text).chain(self.logprobs.iter().map(item)).sum()
    }

    /// Joins text onto text of the same kind, so that each run of content and each call's arguments is one delta.
    pub(super) fn append(&mut self, next: Self) {
        for delta in next.deltas {
            match (self.deltas.last_mut(), delta) {
                (Some(Delta::Content(text)), Delta::Content(more))
                | (Some(Delta::Reasoning(text)), Delta::Reasoning(more)) => text.push_str(&more),
                (Some(Delta::Arguments { index, text }), Delta::Arguments { index: call, text: more })
                    if *index == call =>
                {
                    text.push_str(&more);
                }
                (_, delta) => self.deltas.push(delta),
            }
        }
        if self.logprobs.is_empty() {
            self.logprobs = next.logprobs;
        } else {
            self.logprobs.extend(next.logprobs);
        }
        self.finish = next.finish;
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    StopString(String),
    /// The model ended its turn, having called tools.
    ToolCalls,
    /// `max_tokens`, the context or the memory budget ran out.
    Length,
}

impl Finish {
    /// As OpenAI names it.
    pub(crate) fn reason(&self) -> &'static str {
        match self {
            Self::Stop | Self::StopString(_) => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
        }
    }
}

/// A token with its log-probability.
#[derive(Debug, Clone, PartialEq)]
pub struct LogprobEntry {
    pub token: TokenId,
    /// `None` for the first token of an echoed prompt.
    pub logprob: Option<f32>,
    /// Likeliest first.
    pub top: Vec<(TokenId, f32)>,
    /// Where the token starts in the reply, in characters.
    pub offset: usize,
}

/// Summed over choices, with each prompt counted once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// That of the first prompt to have one.
    pub cache_miss: Option<CacheMiss>,
    /// Tokens that the model lost sight of, to the cap on its cache or to truncation.
    pub trimmed_tokens: usize,
    /// Messages dropped by truncation.
    pub dropped_messages: usize,
    /// Completion tokens spent on reasoning.
    pub reasoning_tokens: usize,
    /// Completion tokens that had been drafted, and drafts that were verified in vain.
    pub accepted_draft_tokens: usize,
    pub rejected_draft_tokens: usize,
}

/// Why the prefix cache did not have more of the prompt. Every protocol spells it alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
pub struct CacheMiss {
    /// `cold`, `diverged` or `evicted`.
    pub reason: &'static str,
    /// The index of the prompt's first token to which the reason applies.
    pub at_token: usize,
    /// Where the request's messages or input items have that token, if they do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_index: Option<usize>,
}
