//! Sampling a step's tokens, and bringing them and their logprobs to the host.

use tailrace_engine::{SampleRow, StepOutput};
use tailrace_mlx::Dtype;
use tailrace_ops::{Download, Exported, KvCache, NO_TOKEN, Ops, Uncommitted};
use tailrace_types::{Logprobs, Sampled};

use crate::{
    forward::{ForwardOutput, LastSampled, SamplingChunk},
    logprobs::DeviceLogprobs,
    sampling::Sampler,
};

/// A step whose results are on their way to the host.
pub(crate) struct PendingOutput {
    download: Box<dyn Download>,
    /// How many of the likeliest tokens each row asked for, if it asked for logprobs.
    asked: Vec<Option<usize>>,
    logprobs: Option<DeviceLogprobs>,
    prompt_logprobs: Vec<Vec<DeviceLogprobs>>,
    exports: Vec<Exported>,
    drafting: Vec<SamplingChunk>,
    uncommitted: Uncommitted,
}

impl PendingOutput {
    pub fn start(
        ops: &Ops,
        sampler: &mut Sampler,
        step: ForwardOutput,
        exports: Vec<Exported>,
        rows: &[SampleRow<'_>],
    ) -> (Self, Option<LastSampled>) {
        let count = step.logits.as_ref().map_or(0, |logits| logits.count());
        assert_eq!(rows.len(), count, "each sampled position needs its sampling parameters");
        let owned = step.sampling.iter().flat_map(|chunk| {
            (0..=chunk.drafts.len()).map(move |drafts| (chunk.sequence, drafts, &rows[chunk.row + drafts]))
        });
        let tokens = step.logits.as_ref().map(|logits| ops.sample(logits, &sampler.params(owned)));
        let asked: Vec<_> = rows.iter().map(|row| row.logprobs).collect();
        let logprobs = match (&step.logits, &tokens, asked.iter().flatten().max()) {
            (Some(logits), Some(tokens), Some(&top)) => Some(DeviceLogprobs::new(ops, logits, tokens, top)),
            _ => None,
        };
        let logprob_arrays =
            logprobs.iter().chain(step.prompt_logprobs.iter().flatten()).map(|logprobs| &logprobs.array);
        // A step that samples nothing must still be waited for, and a new array is ready only after the work before it.
        let reported = tokens.clone().unwrap_or_else(|| ops.zeros(&[1], Dtype::U32));
        let download = ops.download(std::iter::once(&reported).chain(logprob_arrays).cloned().collect());
        let next_rows = step.sampling.iter().map(|chunk| (chunk.sequence, chunk.row)).collect();
        let ForwardOutput { prompt_logprobs, sampling, uncommitted, .. } = step;
        let drafting = sampling.into_iter().filter(|chunk| !chunk.drafts.is_empty()).collect();
        let pending_output = Self { download, asked, logprobs, prompt_logprobs, exports, drafting, uncommitted };
        (pending_output, tokens.map(|tokens| LastSampled { tokens, rows: next_rows }))
    }

    pub fn is_ready(&self) -> bool {
        self.download.is_ready() && self.exports.iter().all(Exported::is_ready)
    }

    /// Also commits the drafts that turn out to be right.
    pub fn wait(self, ops: &Ops, cache: &mut KvCache, mut last_sampled: Option<&mut LastSampled>) -> StepOutput {
        let mut arrays = self.download.wait().into_iter();
        let tokens = arrays.next().unwrap_or_default();
        let mut rejected = Vec::new();
        for SamplingChunk { sequence, row, drafts } in &self.drafting {
            let accepted = drafts.iter().zip(&tokens[*row..]).take_while(|(draft, token)| draft == token).count();
            rejected.push(drafts.len() - accepted);
            if let Some(last) = &mut last_sampled {
                last.rows.insert(*sequence, row + accepted);
            }
        }
        ops.commit(cache, self.uncommitted, &rejected);

        let mut parse = |logprobs: &DeviceLogprobs| logprobs.parse(&arrays.next().expect("every array was downloaded"));
        let logprobs = self.logprobs.as_ref().map(&mut parse).unwrap_or_default();
        let sampled = tokens.into_iter().zip(self.asked).enumerate().map(|(row, (token, asked))| {
            let shortened =
                |top| Logprobs { top: logprobs[row].top.iter().copied().take(top).collect(), ..logprobs[row] };
            (token != NO_TOKEN).then(|| Sampled { token, logprobs: asked.map(shortened) })
        });
        let prompt_logprobs = self.prompt_logprobs.iter().map(|blocks| blocks.iter().flat_map(&mut parse).collect());
        let exported = self.exports.into_iter().flat_map(Exported::wait).collect();
        StepOutput { sampled: sampled.collect(), prompt_logprobs: prompt_logprobs.collect(), exported }
    }
}
