//! A request under way.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use tailrace_engine::EventStream;
use tailrace_prompt::Unenforced;
use tailrace_types::{EngineError, Event};

use super::{Model, Update, Usage, choice::Choice};
use crate::ApiError;

/// The updates of all of a request's choices, interleaved. Dropping it cancels them.
pub struct Generation {
    model: Arc<Model>,
    sequences: Vec<Sequence>,
    /// The sequence to poll first, so that none starves the others.
    turn: usize,
    unenforced: Unenforced,
    arrived: Instant,
    failed: bool,
    span: tracing::Span,
}

struct Sequence {
    choice: Choice,
    /// `None` once the choice has ended.
    events: Option<EventStream>,
    last_token: Option<Instant>,
}

impl Generation {
    pub(super) fn new(
        model: Arc<Model>,
        choices: Vec<Choice>,
        streams: Vec<EventStream>,
        unenforced: Unenforced,
        arrived: Instant,
    ) -> Self {
        let sequence = |(choice, events)| Sequence { choice, events: Some(events), last_token: None };
        let sequences = choices.into_iter().zip(streams).map(sequence).collect();
        Self { model, sequences, turn: 0, unenforced, arrived, failed: false, span: tracing::Span::current() }
    }

    /// `None` when every choice has finished, and after an error. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<Update, ApiError>> {
        loop {
            let (index, event) = poll_fn(|context| self.poll_event(context)).await?;
            if matches!(event, Event::Token(..)) {
                self.time_token(index);
            }
            let sequence = &mut self.sequences[index];
            match sequence.choice.read(event, &self.model.processor) {
                Ok(update) if update.is_empty() => {}
                Ok(update) => {
                    if update.finish.is_some() {
                        sequence.events = None;
                    }
                    return Some(Ok(Update { choice: index, ..update }));
                }
                Err(error) => {
                    self.failed = true;
                    self.sequences.iter_mut().for_each(|sequence| sequence.events = None);
                    return Some(Err(error.into()));
                }
            }
        }
    }

    /// Reads to the end, and returns one update for each choice.
    pub async fn collect(&mut self) -> Result<Vec<Update>, ApiError> {
        let mut replies: Vec<_> = (0..self.choices()).map(|choice| Update { choice, ..Update::default() }).collect();
        while let Some(update) = self.next().await.transpose()? {
            replies[update.choice].append(update);
        }
        Ok(replies)
    }

    /// As of the last update.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.sequences.iter().for_each(|sequence| sequence.choice.add_usage_to(&mut usage));
        usage
    }

    /// The keywords of the request's schemas that the reply may break.
    pub fn unenforced(&self) -> &Unenforced {
        &self.unenforced
    }

    pub(crate) fn choices(&self) -> usize {
        self.sequences.len()
    }

    /// How many prompt tokens have been read, and how many there are.
    pub(crate) fn progress(&self) -> (usize, usize) {
        let each = self.sequences.iter().map(|sequence| sequence.choice.progress);
        each.fold((0, 0), |(read, all), (computed, total)| (read + computed, all + total))
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Event)>> {
        let count = self.sequences.len();
        let mut result = Poll::Ready(None);
        for index in (self.turn..count).chain(0..self.turn) {
            let Some(events) = &mut self.sequences[index].events else { continue };
            if let Poll::Ready(event) = events.poll_recv(context) {
                self.turn = (index + 1) % count;
                let vanished = || Event::Failed(EngineError::Unavailable("the worker has stopped".into()));
                return Poll::Ready(Some((index, event.unwrap_or_else(vanished))));
            }
            result = Poll::Pending;
        }
        result
    }

    fn time_token(&mut self, index: usize) {
        let (sequence, latencies, now) = (&mut self.sequences[index], &self.model.latencies, Instant::now());
        if let Some(last) = sequence.last_token.replace(now) {
            return latencies.token_gap.observe((now - last).as_secs_f64());
        }
        latencies.first_token.observe((now - self.arrived).as_secs_f64());
        if let Some(waited) = sequence.events.as_ref().and_then(EventStream::queue_time) {
            latencies.queue.observe(waited.as_secs_f64());
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let outcome = match self.sequences.iter().any(|sequence| sequence.events.is_some()) {
            true => "cancelled",
            false if self.failed => "failed",
            false => "finished",
        };
        let Usage { prompt_tokens, cached_tokens, trimmed_tokens, completion_tokens, .. } = self.usage();
        let ms = self.arrived.elapsed().as_millis() as u64;
        let _entered = self.span.enter();
        tracing::info!(prompt_tokens, cached_tokens, trimmed_tokens, completion_tokens, ms, "generation {outcome}");
    }
}
