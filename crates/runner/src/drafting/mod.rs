//! The drafters that run on the device: a small model, or the checkpoint's own multi-token prediction head.

mod entries;
mod head;
mod model;
mod plan;

use anyhow::{Context, Result};
pub(crate) use head::{HeadDrafter, HeadInput};
use model::DraftModel;
pub use plan::{DrafterKind, DrafterPlan, Speculation};
use tailrace_engine::DraftRow;
use tailrace_ops::{HiddenStates, NO_TOKEN, Ops};
use tailrace_types::Sampled;

use crate::{MemoryPlan, Settings, logprobs::DeviceLogprobs, sampling::Sampler};

#[derive(Default)]
pub(crate) struct Drafters {
    pub model: Option<DraftModel>,
    pub head: HeadDrafter,
    sampler: Sampler,
}

/// The logits of the next guess, for some of the rows that asked.
pub(crate) struct Guesses {
    rows: Vec<usize>,
    logits: HiddenStates,
}

impl Drafters {
    /// The head is loaded with its model.
    pub fn load(settings: &Settings, ops: &Ops, plan: &MemoryPlan) -> Result<Self> {
        let Speculation::DraftModel(checkpoint) = &settings.speculation else { return Ok(Self::default()) };
        let model = DraftModel::load(checkpoint, settings, ops, plan).context("cannot load the draft model")?;
        Ok(Self { model: Some(model), ..Self::default() })
    }

    /// Samples as the model itself will, and waits for the tokens.
    pub fn sample(&mut self, ops: &Ops, rows: &[DraftRow<'_>], guesses: Option<Guesses>) -> Vec<Option<Sampled>> {
        let mut sampled = vec![None; rows.len()];
        let Some(Guesses { rows: indices, logits }) = guesses else { return sampled };
        let asking = indices.iter().map(|&index| &rows[index]);
        let mut params = self.sampler.params(asking.map(|row| (row.chunk.sequence, row.chunk.drafts.len(), &row.next)));
        // A draft model may have fewer rows of padding after the tokens that the two share.
        params.iter_mut().for_each(|row| row.adjustments.retain(|it| (it.token as usize) < logits.width()));
        let tokens = ops.sample(&logits, &params);
        let logprobs = DeviceLogprobs::new(ops, &logits, &tokens, 0);
        let arrays = ops.download(vec![tokens, logprobs.array.clone()]).wait();
        for ((index, &token), logprobs) in indices.into_iter().zip(&arrays[0]).zip(logprobs.parse(&arrays[1])) {
            sampled[index] = (token != NO_TOKEN).then_some(Sampled { token, logprobs: Some(logprobs) });
        }
        sampled
    }

    /// After a failure, which may have left anything in their caches.
    pub fn forget(&mut self, ops: &Ops) {
        self.head = HeadDrafter::default();
        self.model.iter_mut().for_each(|model| model.forget(ops));
    }
}
