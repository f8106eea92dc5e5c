//! Drops the oldest turns of a chat that is too long.

use crate::{
    Limit, Message, PromptError, Role,
    job::{Job, RenderedPrompt},
};

/// Dropped text is counted exactly up to this size. More would cost memory and time that the prompt does not need.
const COUNTED_BYTES: usize = 1 << 20;
/// Past that, the count is scaled up from this much of it.
const SAMPLE_BYTES: usize = 64 << 10;
/// What a usual template writes around a message.
const MARKUP_TOKENS: usize = 5;

/// What truncation left out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dropped {
    pub messages: usize,
    pub tokens: usize,
}

/// Keeps as many of the latest turns as fit, given that all of them do not.
pub(crate) fn truncate<'a>(job: &'a Job, limit: Limit<'_>) -> Result<(RenderedPrompt<'a>, Dropped), PromptError> {
    let all = &job.chat.messages;
    // A user's message between a call and the assistant's answer to it is part of that turn.
    let starts: Vec<_> = (job.instructions + 1..all.len())
        .filter(|&index| all[index].role == Role::User && all[index - 1].role != Role::Tool)
        .filter(|&index| all[index - 1].tool_calls.is_empty())
        .collect();
    let too_long = |start: &usize| job.render_from(*start, limit).is_err_and(|error| error.is_too_long());
    let start = starts.get(starts.partition_point(too_long)).or(starts.last()).map_or(job.instructions, |&at| at);
    let kept = job.render_from(start, limit)?;

    let dropped = &all[job.instructions..start];
    let unlimited = Limit { tokens: None, ..limit };
    let bytes: usize = dropped.iter().map(Message::text_bytes).sum();
    let tokens = if bytes + dropped.len() * MARKUP_TOKENS <= COUNTED_BYTES {
        job.render_from(job.instructions, unlimited)?.token_count.saturating_sub(kept.token_count)
    } else {
        let characters = dropped.iter().flat_map(Message::texts).flat_map(str::chars);
        let sample: String = characters.take(SAMPLE_BYTES).collect();
        let sampled = job.processor.encode(&sample, false, unlimited)?.len();
        let images = &job.images[job.images_before(job.instructions)..job.images_before(start)];
        let image_tokens: usize = images.iter().map(|image| image.token_count()).sum();
        bytes * sampled / sample.len().max(1) + dropped.len() * MARKUP_TOKENS + image_tokens
    };
    Ok((kept, Dropped { messages: dropped.len(), tokens }))
}
