//! Sampling a step's tokens, and bringing them and their logprobs to the host.

use tailrace_engine::{Draw, StepOutput};
use tailrace_mlx::Dtype;
use tailrace_ops::{Download, NO_TOKEN, Ops};
use tailrace_types::{Logprobs, Sampled};

use crate::{
    forward::{Forwarded, LastSampled},
    logprobs::Scores,
    sampling::choice,
};

/// A step whose results are on their way to the host.
pub(crate) struct Drawing {
    download: Box<dyn Download>,
    /// How many of the likeliest tokens each draw asked for, if it asked for scores.
    asked: Vec<Option<usize>>,
    scores: Option<Scores>,
    prompt_scores: Vec<Vec<Scores>>,
}

impl Drawing {
    pub fn start(ops: &Ops, step: Forwarded, draws: &[Draw<'_>]) -> (Self, Option<LastSampled>) {
        assert_eq!(draws.len(), step.states.len(), "each chunk that samples needs one draw");
        let tokens =
            step.logits.as_ref().map(|logits| ops.sample(logits, &draws.iter().map(choice).collect::<Vec<_>>()));
        let asked: Vec<_> = draws.iter().map(|draw| draw.logprobs).collect();
        let scores = match (&step.logits, &tokens, asked.iter().flatten().max()) {
            (Some(logits), Some(tokens), Some(&top)) => Some(Scores::new(ops, logits, tokens, top)),
            _ => None,
        };
        let score_arrays = scores.iter().chain(step.prompt_scores.iter().flatten()).map(|scores| &scores.array);
        // A step that draws nothing must still be waited for, and a new array is ready only after the work before it.
        let reported = tokens.clone().unwrap_or_else(|| ops.zeros(&[1], Dtype::U32));
        let download = ops.download(std::iter::once(&reported).chain(score_arrays).cloned().collect());
        let drawing = Self { download, asked, scores, prompt_scores: step.prompt_scores };
        (drawing, tokens.map(|tokens| LastSampled { tokens, states: step.states }))
    }

    pub fn is_ready(&self) -> bool {
        self.download.is_ready()
    }

    pub fn wait(self) -> StepOutput {
        let mut arrays = self.download.wait().into_iter();
        let tokens = arrays.next().unwrap_or_default();
        let mut parse = |scores: &Scores| scores.parse(&arrays.next().expect("every array was downloaded"));
        let scores = self.scores.as_ref().map(&mut parse).unwrap_or_default();
        let sampled = tokens.into_iter().zip(self.asked).enumerate().map(|(row, (token, asked))| {
            let shortened = |top| Logprobs { top: scores[row].top.iter().copied().take(top).collect(), ..scores[row] };
            (token != NO_TOKEN).then(|| Sampled { token, logprobs: asked.map(shortened) })
        });
        let prompt_logprobs = self.prompt_scores.iter().map(|blocks| blocks.iter().flat_map(&mut parse).collect());
        StepOutput { sampled: sampled.collect(), prompt_logprobs: prompt_logprobs.collect() }
    }
}
