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

use super::{
    model::ServedModel,
    output::OutputProcessor,
    prepare::PreparedBatch,
    reply::{Update, Usage},
    request_log::RequestLog,
    ticket::Ticket,
};
use crate::{ApiError, budget::Share};

/// The updates of all of a request's choices, interleaved. Dropping it cancels them.
pub struct Generation {
    model: Arc<ServedModel>,
    choices: Vec<RunningChoice>,
    /// The choice to poll first, so that none starves the others.
    turn: usize,
    unenforced: Unenforced,
    /// For the prompts' tokens, and for the reply if it is collected.
    memory: Share,
    _tiles: Option<Share>,
    failed: bool,
    log: RequestLog,
    ticket: Arc<Ticket>,
}

struct RunningChoice {
    output: OutputProcessor,
    /// `None` once the choice has ended.
    events: Option<EventStream>,
    last_token: Option<Instant>,
}

impl Generation {
    pub(super) fn new(
        model: Arc<ServedModel>,
        ticket: Arc<Ticket>,
        batch: PreparedBatch,
        streams: Vec<EventStream>,
        tiles: Option<Share>,
        mut log: RequestLog,
    ) -> Self {
        let PreparedBatch { choices, unenforced, memory, notes, .. } = batch;
        log.notes = notes;
        let running = |(output, events)| RunningChoice { output, events: Some(events), last_token: None };
        let choices = choices.into_iter().zip(streams).map(running).collect();
        Self { model, choices, turn: 0, unenforced, memory, _tiles: tiles, failed: false, log, ticket }
    }

    /// `None` when every choice has finished, and after an error. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<Update, ApiError>> {
        loop {
            let (index, event) = poll_fn(|context| self.poll_event(context)).await?;
            self.time(index, &event);
            let running = &mut self.choices[index];
            match running.output.read(event, &self.model.processor) {
                Ok(update) if update.is_empty() => {}
                Ok(update) => {
                    if let Some(finish) = &update.finish {
                        running.events = None;
                        self.log.choice_ended(finish.reason());
                    }
                    return Some(Ok(Update { choice: index, ..update }));
                }
                Err(error) => return Some(Err(self.fail(error.into()))),
            }
        }
    }

    /// Reads to the end, and returns one update for each choice. They count as this generation's memory.
    pub async fn collect(&mut self) -> Result<Vec<Update>, ApiError> {
        let mut replies: Vec<_> = (0..self.choices()).map(|choice| Update { choice, ..Update::default() }).collect();
        while let Some(update) = self.next().await.transpose()? {
            self.memory.grow(update.bytes()).map_err(|error| self.fail(error))?;
            replies[update.choice].append(update);
        }
        Ok(replies)
    }

    fn fail(&mut self, error: ApiError) -> ApiError {
        self.failed = true;
        self.choices.iter_mut().for_each(|running| running.events = None);
        error
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// As of the last update.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.choices.iter().for_each(|running| running.output.add_usage_to(&mut usage));
        usage
    }

    /// The keywords of the request's schemas that the reply may break.
    pub fn unenforced(&self) -> &Unenforced {
        &self.unenforced
    }

    pub(crate) fn choices(&self) -> usize {
        self.choices.len()
    }

    pub(crate) fn first_token_at(&self) -> Option<Instant> {
        self.log.first_token
    }

    /// How many prompt tokens have been read, and how many there are.
    pub(crate) fn progress(&self) -> (usize, usize) {
        let each = self.choices.iter().map(|running| running.output.progress);
        each.fold((0, 0), |(read, all), (computed, total)| (read + computed, all + total))
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Event)>> {
        let count = self.choices.len();
        let mut result = Poll::Ready(None);
        for index in (self.turn..count).chain(0..self.turn) {
            let Some(events) = &mut self.choices[index].events else { continue };
            if let Poll::Ready(event) = events.poll_recv(context) {
                self.turn = (index + 1) % count;
                let vanished = || Event::Failed(EngineError::Unavailable("the worker has stopped".into()));
                return Poll::Ready(Some((index, event.unwrap_or_else(vanished))));
            }
            result = Poll::Pending;
        }
        result
    }

    fn time(&mut self, index: usize, event: &Event) {
        let running = &mut self.choices[index];
        let queue_time = running.events.as_ref().and_then(EventStream::queue_time);
        self.log.queue_time = self.log.queue_time.or(queue_time);
        match *event {
            Event::Progress { computed, total } => self.log.progress(computed, total),
            Event::Token(..) => {
                let now = Instant::now();
                let latencies = &self.ticket.latencies;
                self.log.token(now, running.last_token.is_none());
                if let Some(last) = running.last_token.replace(now) {
                    return latencies.token_gap.observe((now - last).as_secs_f64());
                }
                latencies.first_token.observe((now - self.log.arrived).as_secs_f64());
                queue_time.inspect(|waited| latencies.queue.observe(waited.as_secs_f64()));
            }
            _ => {}
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let outcome = match self.choices.iter().any(|running| running.events.is_some()) {
            true => "cancelled",
            false if self.failed => "failed",
            false => "finished",
        };
        self.log.end(outcome, self.usage());
    }
}
