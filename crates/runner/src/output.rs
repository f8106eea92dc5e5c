//! Sampling a step's tokens, and bringing them and their logprobs to the host.

use tailrace_engine::{SampleRow, StepOutput};
use tailrace_mlx::Dtype;
use tailrace_ops::{Download, NO_TOKEN, Ops};
use tailrace_types::{Logprobs, Sampled};

use crate::{
    forward::{ForwardOutput, LastSampled},
    logprobs::DeviceLogprobs,
    sampling::sampling_params,
};

/// A step whose results are on their way to the host.
pub(crate) struct PendingOutput {
    download: Box<dyn Download>,
    /// How many of the likeliest tokens each row asked for, if it asked for logprobs.
    asked: Vec<Option<usize>>,
    logprobs: Option<DeviceLogprobs>,
    prompt_logprobs: Vec<Vec<DeviceLogprobs>>,
}

impl PendingOutput {
    pub fn start(ops: &Ops, step: ForwardOutput, draws: &[SampleRow<'_>]) -> (Self, Option<LastSampled>) {
        assert_eq!(draws.len(), step.cache_ids.len(), "each chunk that samples needs its sampling parameters");
        let tokens = step
            .logits
            .as_ref()
            .map(|logits| ops.sample(logits, &draws.iter().map(sampling_params).collect::<Vec<_>>()));
        let asked: Vec<_> = draws.iter().map(|draw| draw.logprobs).collect();
        let logprobs = match (&step.logits, &tokens, asked.iter().flatten().max()) {
            (Some(logits), Some(tokens), Some(&top)) => Some(DeviceLogprobs::new(ops, logits, tokens, top)),
            _ => None,
        };
        let logprob_arrays =
            logprobs.iter().chain(step.prompt_logprobs.iter().flatten()).map(|logprobs| &logprobs.array);
        // A step that samples nothing must still be waited for, and a new array is ready only after the work before it.
        let reported = tokens.clone().unwrap_or_else(|| ops.zeros(&[1], Dtype::U32));
        let download = ops.download(std::iter::once(&reported).chain(logprob_arrays).cloned().collect());
        let pending_output = Self { download, asked, logprobs, prompt_logprobs: step.prompt_logprobs };
        (pending_output, tokens.map(|tokens| LastSampled { tokens, cache_ids: step.cache_ids }))
    }

    pub fn is_ready(&self) -> bool {
        self.download.is_ready()
    }

    pub fn wait(self) -> StepOutput {
        let mut arrays = self.download.wait().into_iter();
        let tokens = arrays.next().unwrap_or_default();
        let mut parse = |logprobs: &DeviceLogprobs| logprobs.parse(&arrays.next().expect("every array was downloaded"));
        let logprobs = self.logprobs.as_ref().map(&mut parse).unwrap_or_default();
        let sampled = tokens.into_iter().zip(self.asked).enumerate().map(|(row, (token, asked))| {
            let shortened =
                |top| Logprobs { top: logprobs[row].top.iter().copied().take(top).collect(), ..logprobs[row] };
            (token != NO_TOKEN).then(|| Sampled { token, logprobs: asked.map(shortened) })
        });
        let prompt_logprobs = self.prompt_logprobs.iter().map(|blocks| blocks.iter().flat_map(&mut parse).collect());
        StepOutput { sampled: sampled.collect(), prompt_logprobs: prompt_logprobs.collect() }
    }
}
