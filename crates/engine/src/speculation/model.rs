//! Runs the runner's draft model or head a token at a time, for as long as another guess promises to pay.

use std::time::{Duration, Instant};

use tailrace_types::{Chunk, Plan, TokenId};

use super::{
    MOST_DRAFTS, PROBING_SHARE, Speculator, Stepping,
    acceptance::{Evidence, Guess},
    stream::Stream,
};
use crate::{DraftRow, Drafting, SampleRow, StepError, shared::RequestId};

/// One more pass may not pay by itself where several would, so this many are weighed.
const PASSES_WEIGHED: usize = 4;
/// A model that is not run is not scored. So as often as `PROBING_SHARE` allows, it is taken to be this good.
const HOPED_RATE: f32 = 0.8;

impl Speculator {
    /// Leaves the guesses with their streams. Returns the number of passes, and their time.
    pub(super) fn run_model(
        &mut self,
        batch: &[RequestId],
        plan: &mut Plan,
        stepping: &mut Stepping<'_>,
    ) -> Result<(usize, Duration), StepError> {
        let rows = stepping.scheduler.spare_rows();
        // The model writes to blocks now, before the plan's actions have put them in order.
        if !plan.actions.is_empty() || !self.is_worth_a_pass(batch, rows, 0) {
            return Ok((0, Duration::ZERO));
        }
        let start = Instant::now();
        let room: Vec<_> =
            (0..batch.len()).map(|index| stepping.scheduler.reserve_drafts(plan, index, MOST_DRAFTS)).collect();
        let mut passes = 0;
        loop {
            let goes_on = |&index: &usize| passes < room[index] && self.streams[&batch[index]].sampled.len() == passes;
            let chunks: Vec<_> = (0..batch.len()).filter(goes_on).map(|index| &plan.chunks[index]).collect();
            if chunks.is_empty() || !self.pass(&chunks, stepping)? {
                break;
            }
            passes += 1;
            self.last_pass = self.costs.steps();
            if !self.is_worth_a_pass(batch, rows, passes) {
                break;
            }
        }
        Ok((passes, start.elapsed()))
    }

    pub(super) fn is_worth_a_pass(&self, batch: &[RequestId], rows: usize, passes: usize) -> bool {
        if self.drafting != Drafting::Model {
            return false;
        }
        let idle_steps = (self.costs.steps() - self.last_pass) as f32;
        let least_rate = if idle_steps * PROBING_SHARE > self.costs.pass(batch.len()) { HOPED_RATE } else { 0.0 };
        let speedup = |more: usize| {
            let hoped = |stream: &Stream| {
                stream.hoped_chances(more, stream.acceptance.rate(Evidence::Unsampled).max(least_rate))
            };
            let chances: Vec<_> = batch.iter().map(|id| hoped(&self.streams[id])).collect();
            self.costs.choose(&chances, rows, passes + more).speedup
        };
        let as_it_is = speedup(0);
        (1..=PASSES_WEIGHED).any(|more| speedup(more) > as_it_is)
    }

    /// Adds a guess to the stream of each chunk that the model has one for. False if it has none.
    fn pass(&mut self, chunks: &[&Chunk], stepping: &mut Stepping<'_>) -> Result<bool, StepError> {
        let start = Instant::now();
        let with_drafts = |chunk: &&Chunk| {
            let context = stepping.scheduler.sampling_context(chunk.sequence).expect("the sequence is decoding");
            let drafts: Vec<TokenId> = self.streams[&chunk.sequence].sampled.iter().map(|it| it.token).collect();
            (context, [context.generated, &drafts].concat(), Chunk { drafts, ..Chunk::clone(chunk) })
        };
        let inputs: Vec<_> = chunks.iter().map(with_drafts).collect();
        let rows = inputs.iter().map(|(context, generated, chunk)| DraftRow {
            chunk,
            next: SampleRow {
                sampling: context.sampling,
                prompt: context.prompt,
                generated,
                allowed: None,
                logprobs: Some(0),
            },
        });
        let guesses = stepping.runner.draft(&rows.collect::<Vec<_>>())?;
        let has_any = guesses.iter().any(Option::is_some);
        for (chunk, sampled) in chunks.iter().zip(guesses) {
            let (Some(stream), Some(sampled)) = (self.streams.get_mut(&chunk.sequence), sampled) else { continue };
            let probability = sampled.logprobs.map_or(0.0, |logprobs| logprobs.chosen.exp());
            stream.sampled.push(Guess { token: sampled.token, evidence: Evidence::Sampled(probability) });
        }
        if has_any {
            self.costs.record_pass(start.elapsed());
        }
        Ok(has_any)
    }
}
