//! Choosing each token's experts.

use crate::{
    Cpu, Rows,
    simd::{LANES, Vector, math, vectorised},
};

/// Tokens in one task.
const GRAIN: usize = 16;

/// Chooses the `top_k` experts with the highest score plus bias, and weighs them by score alone.
#[derive(Debug, Clone, Copy)]
pub struct Router<'a> {
    pub top_k: usize,
    pub scoring: Scoring,
    pub bias: Option<&'a [f32]>,
    pub groups: Option<Groups>,
    pub normalize: bool,
    pub scale: f32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// Each expert in turn is weighed by a softmax over the remaining logits that are near its own.
    SparseMixer {
        jitter: f32,
    },
}

/// Only experts in the best `kept` of `count` groups can be chosen. A group ranks by its best `ranked_by` scores.
#[derive(Debug, Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub kept: usize,
    pub ranked_by: usize,
}

impl Cpu {
    /// Writes `[tokens, top_k]` experts and weights. The experts are valid and distinct whatever the logits hold.
    pub fn route(&self, logits: Rows, router: &Router, experts: &mut [u32], weights: &mut [f32]) {
        let outs = experts.chunks_mut(router.top_k).zip(weights.chunks_mut(router.top_k));
        self.for_each(&mut outs.enumerate().collect::<Vec<_>>(), GRAIN, &|(token, (experts, weights))| {
            let mut scores = logits.row(*token).to_vec();
            vectorised!(self.isa, V => match router.scoring {
                Scoring::Softmax => {
                    let peak = math::largest::<V>(&scores);
                    let total = math::exp_below::<V>(&mut scores, peak);
                    math::scale(&mut scores, total.recip());
                }
                Scoring::Sigmoid => {
                    for scores in scores.chunks_mut(LANES) {
                        math::sigmoid(V::read_some(scores, 0.0)).write_some(scores);
                    }
                }
                Scoring::SparseMixer { .. } => {}
            });
            router.choose(&scores, experts, weights);
        });
    }
}

impl Router<'_> {
    fn choose(&self, scores: &[f32], experts: &mut [u32], weights: &mut [f32]) {
        let order = match self.scoring {
            Scoring::SparseMixer { .. } => best_first(scores, self.top_k),
            _ => best_first(&self.ranks(scores), self.top_k),
        };
        for (rotation, (expert, weight)) in experts.iter_mut().zip(weights.iter_mut()).enumerate() {
            *expert = order[rotation] as u32;
            *weight = scores[order[rotation]];
            if let Scoring::SparseMixer { jitter } = self.scoring {
                let best = *weight;
                let remaining = order[rotation..].iter().map(|&other| scores[other]);
                let is_far = |score: f32| (best - score) / score.abs().max(best) > 2.0 * jitter;
                let near = remaining.filter(|&score| !is_far(score));
                *weight = near.map(|score| (score - best).exp()).sum::<f32>().recip();
            }
        }
        let total = if self.normalize { weights.iter().sum::<f32>() + 1e-20 } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / total * self.scale);
    }

    /// What experts are chosen by.
    fn ranks(&self, scores: &[f32]) -> Vec<f32> {
        let mut ranks = scores.to_vec();
        if let Some(bias) = self.bias {
            math::add_scaled(&mut ranks, 1.0, bias);
        }
        if let Some(Groups { count, kept, ranked_by }) = self.groups {
            let size = ranks.len() / count;
            let rank = |group: &[f32]| best_first(group, ranked_by).iter().take(ranked_by).map(|&at| group[at]).sum();
            for &group in &best_first(&ranks.chunks(size).map(rank).collect::<Vec<_>>(), kept)[kept..] {
                ranks[group * size..][..size].fill(f32::NEG_INFINITY);
            }
        }
        ranks
    }
}

/// Every index, with those of the `count` largest values in front, in descending order. The lower index wins a tie.
pub(crate) fn best_first(values: &[f32], count: usize) -> Vec<usize> {
    let descending = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    let mut order: Vec<_> = (0..values.len()).collect();
    if count < order.len() {
        order.select_nth_unstable_by(count, descending);
    }
    order[..count.min(values.len())].sort_unstable_by(descending);
    order
}
