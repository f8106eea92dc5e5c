//! Carries out the policy's verdicts: a task that watches every model, and one for each stay in memory.

use std::{sync::Arc, time::Instant};

use super::{
    Registry,
    catalog::Loaded,
    policy::{self, Phase, Verdict},
};

impl Registry {
    /// Never returns.
    pub(super) async fn supervise(self: Arc<Self>) {
        loop {
            match self.review() {
                Some(alarm) => _ = tokio::time::timeout_at(alarm.into(), self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }

    /// Returns when the next review is due.
    fn review(self: &Arc<Self>) -> Option<Instant> {
        let mut slots = self.lock();
        let occupants: Vec<_> = slots.iter().zip(&self.models).map(|(slot, spec)| slot.occupant(spec)).collect();
        let (verdicts, alarm) = policy::decide(&occupants, self.room, Instant::now());
        for (index, (slot, verdict)) in slots.iter_mut().zip(verdicts).enumerate() {
            let name = &self.models[index].name;
            if verdict == Verdict::Close && !slot.is_closed {
                tracing::info!("another model needs the room of {name}, so new requests wait until its others end");
            }
            slot.is_closed = verdict == Verdict::Close;
            match verdict {
                Verdict::Stay | Verdict::Close => slot.admit(),
                Verdict::Load => {
                    slot.phase = Phase::Loading;
                    slot.failure = None;
                    tokio::spawn(self.clone().stay(index));
                }
                Verdict::Evict | Verdict::Expire => {
                    let why = if verdict == Verdict::Evict { " to make room" } else { ", which is idle" };
                    tracing::info!("unloading {name}{why}");
                    slot.phase = Phase::Unloading;
                    let loaded = slot.loaded.take().expect("only a loaded model is unloaded");
                    tokio::task::spawn_blocking(move || {
                        // The tokenizer goes first, so that the worker returns its memory to the system too.
                        let lease = loaded.lease().clone();
                        drop(loaded);
                        lease.stop();
                    });
                }
            }
        }
        alarm
    }

    /// From a model's load to its end.
    async fn stay(self: Arc<Self>, index: usize) {
        let name = &self.models[index].name;
        if self.has_several() {
            tracing::info!("loading {name}");
        }
        let start = Instant::now();
        let outcome = self.load(index).await;
        let lease = outcome.as_ref().ok().map(|loaded| loaded.lease().clone());
        self.update(index, |slot| {
            match &outcome {
                Ok(loaded) => {
                    loaded.correct(&mut slot.details);
                    slot.phase = Phase::Loaded { since: Instant::now(), load_time: start.elapsed() };
                    slot.loaded = Some(loaded.clone());
                    slot.stats = Some(loaded.stats_reader());
                    slot.loads += 1;
                }
                Err(reason) => {
                    // The default's first failure ends the server, which then gives the reason.
                    if index > 0 || slot.loads > 0 {
                        tracing::error!("cannot load {name}: {reason}");
                    }
                    slot.phase = Phase::Unloaded;
                    slot.failure = Some((Instant::now(), reason.clone()));
                }
            }
            slot.answer(outcome);
        });

        let Some(lease) = lease else { return };
        let reason = lease.dead().await;
        let abandoned = self.update(index, |slot| {
            slot.phase = Phase::Unloaded;
            slot.totals += slot.stats.take().map(|read| read()).unwrap_or_default();
            if slot.loaded.is_some() && !self.has_several() {
                // The server is about to end, so no request may load it again.
                slot.failure = Some((Instant::now(), reason.clone()));
            }
            slot.loaded.take()
        });
        match abandoned {
            Some(_) if self.has_several() => tracing::warn!("{name} has stopped: {reason}"),
            Some(_) => _ = self.last_failure.set(reason),
            None => {}
        }
    }

    async fn load(self: &Arc<Self>, index: usize) -> Result<Loaded, String> {
        let registry = self.clone();
        let start = move || registry.models[index].loader.as_ref().map_err(String::clone)?();
        let loaded = tokio::task::spawn_blocking(start).await.map_err(|error| error.to_string())??;
        loaded.lease().ready().await.map_err(|_| loaded.lease().health().to_string())?;
        Ok(loaded)
    }
}
