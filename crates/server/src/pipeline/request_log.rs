//! A request's lines in the log. They hold counts and times, never text.

use std::time::{Duration, Instant};

use super::reply::Usage;

pub(super) const UNREADABLE_CALLS: &str = "no parser reads the tool calls of this model's chat template, so they will \
    come back as text; --tool-format chooses among the parsers";

pub(super) struct RequestLog {
    pub arrived: Instant,
    /// Of the first choice to start.
    pub queue_time: Option<Duration>,
    /// Attachments that became notes.
    pub notes: usize,
    pub unreadable_calls: bool,
    /// Each different reason that a choice ended with.
    finish_reasons: Vec<&'static str>,
    pub first_token: Option<Instant>,
    last_token: Instant,
    /// Tokens that were not the first of their choice.
    decoded: usize,
    last_progress: Instant,
    progress_interval: Duration,
    span: tracing::Span,
}

impl RequestLog {
    pub fn new(progress_interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            arrived: now,
            queue_time: None,
            notes: 0,
            unreadable_calls: false,
            finish_reasons: Vec::new(),
            first_token: None,
            last_token: now,
            decoded: 0,
            last_progress: now,
            progress_interval,
            span: tracing::Span::current(),
        }
    }

    pub fn progress(&mut self, computed: usize, total: usize) {
        if computed < total && self.last_progress.elapsed() >= self.progress_interval {
            self.last_progress = Instant::now();
            self.span.in_scope(|| tracing::info!(computed, total, "prefill"));
        }
    }

    pub fn token(&mut self, now: Instant, is_first_of_choice: bool) {
        self.first_token.get_or_insert(now);
        self.last_token = now;
        self.decoded += usize::from(!is_first_of_choice);
    }

    pub fn choice_ended(&mut self, reason: &'static str) {
        if !self.finish_reasons.contains(&reason) {
            self.finish_reasons.push(reason);
        }
    }

    pub fn end(&self, outcome: &str, usage: Usage) {
        let millis = |time: Duration| time.as_millis() as u64;
        let decoding = self.first_token.map(|first| self.last_token - first).filter(|time| !time.is_zero());
        let _entered = self.span.enter();
        tracing::info!(
            prompt_tokens = usage.prompt_tokens,
            cached_tokens = usage.cached_tokens,
            cache_miss = usage.cache_miss.map(|miss| miss.reason),
            cache_miss_at_token = usage.cache_miss.map(|miss| miss.at_token),
            cache_miss_message_index = usage.cache_miss.and_then(|miss| miss.message_index),
            trimmed_tokens = usage.trimmed_tokens,
            completion_tokens = usage.completion_tokens,
            queue_ms = self.queue_time.map(millis),
            first_token_ms = self.first_token.map(|first| millis(first - self.arrived)),
            tokens_per_second = decoding.map(|time| (10.0 * self.decoded as f64 / time.as_secs_f64()).round() / 10.0),
            ms = millis(self.arrived.elapsed()),
            finish_reason = (!self.finish_reasons.is_empty()).then(|| self.finish_reasons.join(",")),
            attachments_left_out = (self.notes > 0).then_some(self.notes),
            warning = self.unreadable_calls.then_some(UNREADABLE_CALLS),
            "generation {outcome}"
        );
    }
}
