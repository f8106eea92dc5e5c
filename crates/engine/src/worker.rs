//! The thread that owns the model: it loads it, then plans, runs and commits steps until it is stopped.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use tailrace_scheduler::{Limits, Scheduler, Step};
use tailrace_types::{EngineError, Event, Sampling};

use crate::{
    Config, Health, Runner, SampleRow, Stats, StepError,
    constraints::Constraints,
    shared::{RequestId, Shared},
};

pub(crate) fn run(shared: &Shared, config: Config, load: impl FnOnce() -> Result<Box<dyn Runner>, String>) {
    let Config { prefill_chunk_size, max_sequences, max_kv_size, max_model_len, prefix_cache_bytes, .. } = config;
    let config = tailrace_scheduler::Config {
        prefill_chunk_size,
        max_sequences,
        max_kv_size,
        max_model_len,
        prefix_cache_bytes,
    };
    // It outlives the report of death, because dropping a model on a lost device may hang.
    let mut runner = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        config.validate()?;
        let runner = runner.insert(load()?).as_mut();
        let limits = shared.limits.get_or_init(|| Limits::new(config, runner.info().clone()));
        let scheduler = Scheduler::new(limits.clone());
        Worker { shared, runner, scheduler, constraints: Constraints::default(), in_flight: false }.serve()
    }));
    let reason = match outcome {
        Ok(Ok(())) => "the engine was shut down".into(),
        Ok(Err(reason)) => reason,
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            format!("the worker panicked: {}", message.unwrap_or("no message"))
        }
    };
    shared.set_health(&mut shared.lock(), Health::Dead(reason));
}

struct Worker<'a> {
    shared: &'a Shared,
    runner: &'a mut dyn Runner,
    scheduler: Scheduler,
    constraints: Constraints,
    /// Whether a step has been sampled but not waited for.
    in_flight: bool,
}

impl Worker<'_> {
    fn serve(&mut self) -> Result<(), String> {
        self.publish(Vec::new());
        let mut idle = true;
        while self.take_orders(idle) {
            let step = self.scheduler.plan();
            idle = step.is_none() && !self.in_flight;
            match self.advance(step) {
                Ok(()) if idle => self.publish(Vec::new()),
                Ok(()) => {}
                Err(StepError::Failed(cause)) => {
                    tracing::warn!(?cause, "a step failed");
                    self.in_flight = false;
                    let failed = self.scheduler.fail(&cause);
                    self.publish(failed.into_iter().collect());
                }
                Err(fatal @ (StepError::DeviceLost(_) | StepError::Fatal(_))) => return Err(fatal.to_string()),
            }
        }
        // The device must be done with the model before it is dropped.
        self.finish_step().ok();
        Ok(())
    }

    /// Takes new requests and cancellations, and sleeps until there are some if `idle`. False means stop.
    fn take_orders(&mut self, idle: bool) -> bool {
        let mut inbox = self.shared.lock();
        if self.shared.health() != Health::Ready {
            self.shared.set_health(&mut inbox, Health::Ready);
        }
        while idle && inbox.arrived.is_empty() && !inbox.stopping {
            inbox.heartbeat = None;
            inbox = self.shared.wait(inbox);
        }
        if inbox.stopping {
            return false;
        }
        if inbox.heartbeat.replace(Instant::now()).is_none() {
            self.shared.notify();
        }
        let arrived = std::mem::take(&mut inbox.arrived);
        let cancelled = std::mem::take(&mut inbox.cancelled);
        drop(inbox);

        for (id, group, mut request) in arrived {
            self.constraints.insert(id, request.constraint.take());
            if let Err(refusal) = self.scheduler.add(id, group, request) {
                self.publish(vec![(id, Event::Failed(refusal))]);
            }
        }
        for id in cancelled {
            self.scheduler.cancel(id);
            self.constraints.remove(id);
        }
        true
    }

    /// Submits the next step before waiting for the last, so that the device is never idle between them.
    fn advance(&mut self, step: Option<Step>) -> Result<(), StepError> {
        let Some(Step { plan, started }) = step else { return self.finish_step() };
        if !started.is_empty() {
            self.shared.lock().note_started(&started);
            self.publish(Vec::new());
        }
        self.runner.submit(&plan)?;
        self.finish_step()?;
        self.sample()?;
        self.in_flight = true;
        if self.runner.is_ready() { self.finish_step() } else { Ok(()) }
    }

    fn finish_step(&mut self) -> Result<(), StepError> {
        if std::mem::take(&mut self.in_flight) {
            let output = self.runner.wait()?;
            let events = self.scheduler.commit(output.sampled, output.prompt_logprobs);
            self.publish(events);
        }
        Ok(())
    }

    fn sample(&mut self) -> Result<(), StepError> {
        let ids: Vec<_> = self.scheduler.draws().collect();
        let masks: Vec<_> = ids.iter().map(|id| self.mask(*id)).collect();
        // A sequence that has ended since the step was planned still has a row, whose token is ignored.
        let greedy = Sampling::default();
        let ignored = SampleRow { sampling: &greedy, prompt: &[], generated: &[], allowed: None, logprobs: None };
        let rows = ids.iter().zip(&masks).map(|(id, mask)| {
            self.scheduler.drawing(*id).map_or(ignored, |drawing| SampleRow {
                sampling: drawing.sampling,
                prompt: drawing.prompt,
                generated: drawing.generated,
                allowed: mask.as_deref(),
                logprobs: drawing.logprobs,
            })
        });
        self.runner.sample(&rows.collect::<Vec<_>>())
    }

    /// A constraint's error ends its own request and no other.
    fn mask(&mut self, id: RequestId) -> Option<Vec<u32>> {
        let mask = self.constraints.allowed(id, self.scheduler.drawing(id)?.generated);
        mask.unwrap_or_else(|cause| {
            self.scheduler.cancel(id);
            self.publish(vec![(id, Event::Failed(EngineError::Constraint(cause)))]);
            None
        })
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
        ended.into_iter().for_each(|id| self.constraints.remove(id));
    }
}
