//! One generator on the worker thread: it plans, runs and commits steps.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tailrace_scheduler::{Limits, SamplingContext, Scheduler, Step};
use tailrace_types::{EngineError, Event, Sampling, TokenId};

use crate::{
    Config, DiskCache, Runner, SampleRow, Served, Stats, StepError,
    constraints::Constraints,
    disk::DiskThreads,
    shared::{RequestId, Shared},
    speculation::{Speculator, Stepping},
};

/// How long an unload waits for the disk cache to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Stepper {
    shared: Arc<Shared>,
    runner: Box<dyn Runner>,
    scheduler: Scheduler,
    disk: Option<DiskThreads>,
    constraints: Constraints,
    speculator: Speculator,
    /// Whether a step has been sampled but not waited for.
    in_flight: bool,
    /// Whether the last step was left to run while the next was planned.
    looks_ahead: bool,
    /// When the last step ended, moved on by the time that other models have had the thread since.
    last_commit: Instant,
    last_turn_end: Instant,
    is_idle: bool,
    /// Set once the model is stopping.
    flush_deadline: Option<Instant>,
}

impl Served for Stepper {
    fn step(&mut self, is_contended: bool) -> Result<bool, StepError> {
        self.last_commit += self.last_turn_end.elapsed();
        self.take_orders();
        self.is_idle = !self.run_step(is_contended)?;
        self.last_turn_end = Instant::now();
        Ok(!self.is_idle)
    }

    /// Steps go on exporting blocks until the disk has all that it wants.
    fn stop(&mut self) -> bool {
        if self.disk.is_some() {
            let deadline = *self.flush_deadline.get_or_insert_with(|| {
                self.scheduler.cancel_all();
                self.is_idle = false;
                Instant::now() + FLUSH_TIMEOUT
            });
            if (!self.is_idle || self.scheduler.is_writing_to_disk()) && Instant::now() < deadline {
                return false;
            }
        }
        // The device must be done with the model before it is dropped.
        self.finish_step().ok();
        true
    }
}

impl Stepper {
    pub fn load(
        shared: Arc<Shared>,
        config: Config,
        disk: Option<DiskCache>,
        load: impl FnOnce() -> Result<Box<dyn Runner>, String>,
    ) -> Result<Self, String> {
        let Config { prefill_chunk_size, max_kv_size, max_model_len, prefix_cache_bytes, .. } = config;
        let config = tailrace_scheduler::Config { prefill_chunk_size, max_kv_size, max_model_len, prefix_cache_bytes };
        config.validate()?;
        let runner = load()?;
        let limits = shared.limits.get_or_init(|| Limits::new(config, runner.info().clone()));
        let disk = disk.map(|disk| disk.start(limits.model().kv_cache, &shared)).transpose();
        let disk = disk.map_err(|error| format!("cannot start the disk cache's threads: {error}"))?;
        let mut stepper = Self {
            scheduler: Scheduler::new(limits.clone(), disk.is_some()),
            speculator: Speculator::new(runner.drafting()),
            shared,
            runner,
            disk,
            constraints: Constraints::default(),
            in_flight: false,
            looks_ahead: false,
            last_commit: Instant::now(),
            last_turn_end: Instant::now(),
            is_idle: true,
            flush_deadline: None,
        };
        stepper.publish(Vec::new());
        Ok(stepper)
    }

    /// Plans and runs one step. False if there was nothing to do.
    fn run_step(&mut self, is_contended: bool) -> Result<bool, StepError> {
        let waits = self.in_flight && self.speculator.would_draft(&self.scheduler, &mut self.constraints);
        let step = if waits { None } else { self.scheduler.plan() };
        self.ask_disk();
        let idle = step.is_none() && !self.in_flight;
        match self.advance(step, is_contended) {
            Ok(()) if idle => self.publish(Vec::new()),
            Ok(()) => {}
            Err(error @ (StepError::Failed(_) | StepError::CacheLost(_))) => {
                let cause = error.to_string();
                tracing::warn!(?cause, "a step failed");
                self.in_flight = false;
                self.speculator.steps_failed();
                let failed = self.scheduler.fail(&cause, matches!(error, StepError::CacheLost(_)));
                self.publish(failed.into_iter().collect());
            }
            Err(fatal @ (StepError::DeviceLost(_) | StepError::Fatal(_))) => return Err(fatal),
        }
        Ok(!idle)
    }

    fn ask_disk(&mut self) {
        if let Some(disk) = &self.disk {
            self.scheduler.take_disk_requests().into_iter().for_each(|request| disk.send(request));
        }
    }

    /// Takes new requests, cancellations and the disk's replies.
    fn take_orders(&mut self) {
        let mut inbox = self.shared.lock();
        let arrived = if self.flush_deadline.is_some() { Vec::new() } else { std::mem::take(&mut inbox.arrived) };
        let cancelled = std::mem::take(&mut inbox.cancelled);
        let disk_replies = std::mem::take(&mut inbox.disk_replies);
        drop(inbox);

        disk_replies.into_iter().for_each(|reply| self.scheduler.disk_reply(reply));
        for (id, group, mut request) in arrived {
            self.speculator.insert(id, &mut request);
            self.constraints.insert(id, request.constraint.take());
            if let Err(refusal) = self.scheduler.add(id, group, request) {
                self.publish(vec![(id, Event::Failed(refusal))]);
            }
        }
        for id in cancelled {
            self.scheduler.cancel(id);
            self.forget(id);
        }
    }

    fn forget(&mut self, id: RequestId) {
        self.constraints.remove(id);
        self.speculator.remove(id);
    }

    /// Submits the next step before waiting for the last, so that the device is never idle between them.
    fn advance(&mut self, step: Option<Step>, is_contended: bool) -> Result<(), StepError> {
        let Some(Step { mut plan, started }) = step else { return self.finish_step() };
        if !started.is_empty() {
            self.shared.lock().note_started(&started);
            self.publish(Vec::new());
        }
        let Self { scheduler, constraints, runner, speculator, in_flight, .. } = self;
        speculator.add_drafts(&mut plan, Stepping { scheduler, constraints, runner: runner.as_mut() })?;
        // With a step in flight, masks must wait for its tokens. They are then made while the device runs this one.
        let known = if *in_flight || constraints.count() == 0 { HashMap::new() } else { replies(scheduler) };
        constraints.prepare_beside(&known, || runner.submit(&plan))?;
        self.finish_step()?;
        self.sample()?;
        self.in_flight = true;
        self.looks_ahead = !is_contended && !self.runner.is_ready();
        if self.looks_ahead { Ok(()) } else { self.finish_step() }
    }

    fn finish_step(&mut self) -> Result<(), StepError> {
        if std::mem::take(&mut self.in_flight) {
            let output = self.runner.wait()?;
            let started = std::mem::replace(&mut self.last_commit, Instant::now());
            self.speculator.step_ended(started.elapsed(), self.looks_ahead);
            let events = self.scheduler.commit(output);
            self.publish(events);
        }
        Ok(())
    }

    fn sample(&mut self) -> Result<(), StepError> {
        // A lone mask is not worth waking a thread for.
        if self.constraints.count() > 1 {
            self.constraints.prepare_beside(&replies(&self.scheduler), || ());
        }
        let ids: Vec<_> = self.scheduler.sampling_sequences().map(|(id, _)| id).collect();
        ids.iter().for_each(|&id| self.prepare_mask(id));
        // A sequence that has ended since the step was planned still has its rows, whose tokens are ignored.
        let greedy = Sampling::default();
        let ignored = SamplingContext { sampling: &greedy, prompt: &[], generated: &[], logprobs: None };
        let sequences = self.scheduler.sampling_sequences().map(|(id, drafts)| {
            let context = self.scheduler.sampling_context(id).unwrap_or(ignored);
            let drafted =
                if drafts.is_empty() { context.generated.into() } else { [context.generated, drafts].concat().into() };
            (context, drafted)
        });
        let sequences: Vec<(_, Cow<'_, [TokenId]>)> = sequences.collect();
        let constraints = &self.constraints;
        let rows = sequences.iter().zip(ids).flat_map(|((context, drafted), id)| {
            (context.generated.len()..=drafted.len()).map(move |len| SampleRow {
                sampling: context.sampling,
                prompt: context.prompt,
                generated: &drafted[..len],
                allowed: constraints.mask(id, len - context.generated.len()),
                logprobs: context.logprobs,
            })
        });
        self.runner.sample(&rows.collect::<Vec<_>>())
    }

    /// A constraint's error ends its own request and no other.
    fn prepare_mask(&mut self, id: RequestId) {
        let Some(context) = self.scheduler.sampling_context(id) else { return };
        if let Err(cause) = self.constraints.prepare(id, context.generated) {
            self.scheduler.cancel(id);
            self.publish(vec![(id, Event::Failed(EngineError::Constraint(cause)))]);
        }
    }

    /// Sends events together with the figures, so that whoever has read an event finds it counted.
    fn publish(&mut self, events: Vec<(RequestId, Event)>) {
        let stats = Stats { memory: self.runner.memory(), ..self.scheduler.stats() };
        let mut ended = Vec::new();
        let mut inbox = self.shared.lock();
        inbox.stats = stats;
        for (id, event) in events {
            let ends = matches!(event, Event::Finished(..) | Event::Failed(_));
            if let Some(client) = inbox.clients.get(&id) {
                client.events.send(event).ok();
            }
            if ends {
                inbox.clients.remove(&id);
                ended.push(id);
            }
        }
        drop(inbox);
        ended.into_iter().for_each(|id| self.forget(id));
    }
}

/// Of the sequences that the step last planned samples for.
fn replies(scheduler: &Scheduler) -> HashMap<RequestId, &[TokenId]> {
    scheduler.sampling_sequences().filter_map(|(id, _)| Some((id, scheduler.sampling_context(id)?.generated))).collect()
}
