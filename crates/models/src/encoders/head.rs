//! The end of an encoder: pooling a text's tokens into one vector, and the small steps after that.
//!
//! The steps run once for each text and not for each token, so they stay on the host and in f32.

use std::ops::Range;

use anyhow::Result;
use serde::Deserialize;
use tailrace_ops::{HiddenStates, Ops};
use tailrace_types::{EncoderInput, normalize};

use crate::weights::Weights;

/// With sentence-transformers' names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    /// Each token counts as much as its place in the text.
    WeightedMean,
    LastToken,
}

pub(super) struct Head {
    /// Their results lie side by side.
    pub poolings: Vec<Pooling>,
    pub includes_prompt: bool,
    pub steps: Vec<Step>,
}

pub(super) enum Step {
    /// The weight has a row for each entry of the bias.
    Dense {
        weight: Vec<f32>,
        bias: Vec<f32>,
    },
    Activation(fn(f32) -> f32),
    Normalize,
}

impl Head {
    pub fn new(pooling: Pooling, steps: Vec<Step>) -> Self {
        Self { poolings: vec![pooling], includes_prompt: true, steps }
    }

    pub fn width(&self, hidden: usize) -> usize {
        let outputs = |step: &Step| if let Step::Dense { bias, .. } = step { Some(bias.len()) } else { None };
        self.steps.iter().rev().find_map(outputs).unwrap_or(self.poolings.len() * hidden)
    }

    pub fn normalizes(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Normalize))
    }

    pub fn bytes(&self) -> usize {
        let bytes = |step: &Step| if let Step::Dense { weight, .. } = step { size_of_val(&weight[..]) } else { 0 };
        self.steps.iter().map(bytes).sum()
    }

    /// The tokens that its output depends on: at least one.
    pub fn pooled_tokens(&self, input: &EncoderInput) -> Range<usize> {
        let end = input.tokens.len();
        let first = if self.includes_prompt { 0 } else { input.prompt_tokens.min(end - 1) };
        match self.poolings[..] {
            [Pooling::Cls] => first..first + 1,
            [Pooling::LastToken] => end - 1..end,
            _ => first..end,
        }
    }

    /// Each text's output. `states` has a row for each of the `pooled` tokens of one text after another.
    pub fn apply(&self, ops: &Ops, states: &HiddenStates, pooled: &[Range<usize>]) -> Vec<Vec<f32>> {
        let lengths: Vec<usize> = pooled.iter().map(Range::len).collect();
        let pool = |pooling: &Pooling| {
            let of_text = |tokens| Range::clone(tokens).map(move |token| pooling.weight(token, tokens));
            let weights: Option<Vec<f32>> = pooled.iter().flat_map(of_text).collect();
            ops.pool(states, &lengths, weights.as_deref())
        };
        let by_pooling: Vec<Vec<f32>> = self.poolings.iter().map(pool).collect();
        let joined =
            |text: usize| by_pooling.iter().flat_map(move |all| &all[text * states.width()..][..states.width()]);
        (0..pooled.len()).map(|text| self.finish(joined(text).copied().collect())).collect()
    }

    fn finish(&self, mut vector: Vec<f32>) -> Vec<f32> {
        for step in &self.steps {
            match step {
                Step::Dense { weight, bias } => {
                    let rows = weight.chunks(vector.len()).zip(bias);
                    vector = rows.map(|(row, bias)| bias + dot(row, &vector)).collect();
                }
                Step::Activation(function) => vector.iter_mut().for_each(|value| *value = function(*value)),
                Step::Normalize => normalize(&mut vector),
            }
        }
        vector
    }
}

impl Pooling {
    /// Of one of a text's pooled tokens. None for the pooling that is no sum.
    fn weight(self, token: usize, tokens: &Range<usize>) -> Option<f32> {
        let count = tokens.len() as f32;
        match self {
            Self::Cls => Some(f32::from(token == tokens.start)),
            Self::LastToken => Some(f32::from(token + 1 == tokens.end)),
            Self::Mean => Some(count.recip()),
            Self::MeanSqrtLen => Some(count.sqrt().recip()),
            Self::WeightedMean => {
                Some((token + 1) as f32 / (tokens.len() * (tokens.start + 1 + tokens.end) / 2) as f32)
            }
            Self::Max => None,
        }
    }
}

impl Step {
    pub fn dense(weights: &Weights, outputs: usize, inputs: usize, biased: bool) -> Result<Self> {
        let rows = weights.rows(&[outputs, inputs])?;
        let weight = if weights.loader.is_dry_run { vec![0.0; outputs * inputs] } else { rows.read_floats()? };
        let bias = if biased { weights.at("bias").floats(&[outputs])? } else { vec![0.0; outputs] };
        Ok(Self::Dense { weight, bias })
    }
}

/// Separate sums, since the compiler may not reorder one to vectorise it.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.chunks(sums.len()).zip(b.chunks(sums.len())) {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
    }
    sums.iter().sum()
}
