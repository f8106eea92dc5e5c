//! Routing, and the gathered matmuls of the chosen experts.

use tailrace_mlx::{Array, Dtype, Quantized, device::Device};

use super::{
    activations::{activate, activate_gated},
    arrays::{index, indices},
    block_scaled,
    dense::{on_cuda, swap_last_axes, transposed},
    lora::adapt_gathered,
    quantized::{dequantize, multiply},
};
use crate::{Experts, Groups, HiddenStates, Matrix, Router, Routing, Scoring, Storage, Waves};

/// From this many assignments on, sorting them by expert is worth its extra nodes: each expert is then read once.
const SORT_FROM: usize = 64;

pub fn route(logits: &Array, router: &Router) -> Routing {
    let (experts, mut weights) = match router.scoring {
        Scoring::SparseMixer { jitter } => sparse_mixer(logits, router.top_k, jitter),
        Scoring::Softmax => best(&logits.softmax(-1), router),
        Scoring::Sigmoid => best(&logits.sigmoid(), router),
    };
    if router.normalize {
        let total = weights.sum(-1);
        // Only sigmoids can all be zero.
        weights = weights / if router.scoring == Scoring::Sigmoid { total.constant(1e-20) + total } else { total };
    }
    if let Some(scales) = &router.expert_scales {
        weights = weights * scales.take(&experts, 0);
    }
    Routing { experts, weights: weights.scaled(router.scale) }
}

fn best(scores: &Array, router: &Router) -> (Array, Array) {
    let biased = router.bias.as_ref().map_or(scores.clone(), |bias| scores + bias);
    let groups = router.groups.filter(|groups| groups.kept < groups.count);
    let experts = groups.map_or(biased.clone(), |groups| only_best_groups(&biased, groups)).arg_top(router.top_k);
    let weights = scores.take_along(&experts, -1);
    (experts, weights)
}

fn only_best_groups(scores: &Array, groups: Groups) -> Array {
    let size = scores.dim(1) / groups.count;
    let grouped = scores.reshape(&[scores.dim(0), groups.count, size]);
    let ranks = grouped.sort(-1).slice(-1, size - groups.ranked_by..size).sum(-1);
    let dropped = ranks.arg_sort(1).slice(1, 0..groups.count - groups.kept);
    grouped.put_along(&dropped, &scores.constant(f32::NEG_INFINITY), 1).reshape(&scores.shape())
}

fn sparse_mixer(logits: &Array, top_k: usize, jitter: f32) -> (Array, Array) {
    let excluded = logits.constant(f32::NEG_INFINITY);
    let mut remaining = logits.clone();
    let mut experts = Vec::new();
    let mut weights = Vec::new();
    for _ in 0..top_k {
        let expert = remaining.arg_max(-1);
        let best = remaining.max(-1);
        let too_far = logits.constant(2.0 * jitter).less(&((&best - logits) / logits.abs().maximum(&best)));
        weights.push(too_far.select(&excluded, &remaining).softmax(-1).take_along(&expert, -1));
        remaining = remaining.put_along(&expert, &excluded, -1);
        experts.push(expert);
    }
    (Array::concatenate(&experts, -1), Array::concatenate(&weights, -1))
}

pub fn mix(x: &HiddenStates, weights: &Array, waves: Waves<'_>, experts: &Experts) -> Array {
    let count = x.count();
    let top_k = weights.dim(1);
    let is_alone = waves.len() == 1;
    let mut outputs = Array::zeros(&[], x.dtype());
    for assignments in waves {
        if is_alone {
            outputs = each_assignment(x, &assignments, experts);
            continue;
        }
        let present = assignments.less(&index(Routing::SKIP));
        let own = each_assignment(x, &present.select(&assignments, &index(0)), experts);
        outputs = present.reshape(&[count, top_k, 1]).select(&own, &outputs);
        // A lazy graph would read the stack after the next wave has refilled it.
        tailrace_mlx::start([&outputs]);
    }
    weights.cast(x.dtype()).reshape(&[count, 1, top_k]).matmul(&outputs).reshape(&[count, experts.down.rows()])
}

/// `[tokens, top_k, width]`.
fn each_assignment(x: &HiddenStates, assignments: &Array, experts: &Experts) -> Array {
    let count = x.count();
    let top_k = assignments.dim(1);
    let adapters = experts.lora.each_ref().map(|all| all.used(x));
    let mlp = |x: &Array, assignments: &Array, tokens: &dyn Fn() -> Array, sorted| {
        let adapted = |x: &Array, y: Array, index: usize| match &adapters[index][..] {
            [] => y,
            used => adapt_gathered(x, y, used, assignments, &tokens(), count),
        };
        let parts: Vec<_> = experts.gate_up.parts.iter().map(|part| gathered(x, part, assignments, sorted)).collect();
        let biased = |y: Array, index: usize| match &experts.biases {
            Some(biases) => y + biases[index].arrays()[0].take(assignments, 0),
            None => y,
        };
        let gate_up = adapted(x, biased(Array::concatenate(&parts, -1), 0), 0);
        let inner = if experts.is_gated() {
            activate_gated(&gate_up, experts.activation)
        } else {
            activate(&gate_up, experts.activation)
        };
        adapted(&inner, biased(gathered(&inner, &experts.down, assignments, sorted), 1), 1)
    };
    let outputs = if count * top_k < SORT_FROM {
        mlp(
            &x.to_array().reshape(&[count, 1, 1, x.width()]),
            assignments,
            &|| indices(0..count).reshape(&[count, 1]),
            false,
        )
    } else {
        let assignments = assignments.reshape(&[count * top_k]);
        let order = assignments.arg_sort(0);
        let tokens = indices((0..count * top_k).map(|assignment| assignment / top_k)).take(&order, 0);
        let inputs = x.to_array().reshape(&[count, 1, x.width()]).take(&tokens, 0);
        mlp(&inputs, &assignments.take(&order, 0), &|| tokens.clone(), true).take(&order.arg_sort(0), 0)
    };
    outputs.reshape(&[count, top_k, experts.down.rows()])
}

fn gathered(x: &Array, stack: &Matrix, assignments: &Array, sorted: bool) -> Array {
    match &stack.storage {
        // MLX's CPU has this matmul in f32 alone.
        Storage::Dense(array) if Device::selected() == Device::Cpu => {
            let stack = transposed(stack, array).cast(Dtype::F32);
            x.cast(Dtype::F32).gather_matmul(&stack, assignments, sorted).cast(x.dtype())
        }
        Storage::Dense(array) => x.gather_matmul(transposed(stack, array), assignments, sorted),
        Storage::Quantized(quantized) if on_cuda() => {
            let (stack, assignments) = dequantize_assigned(quantized, assignments);
            x.gather_matmul(&swap_last_axes(&stack.cast(x.dtype())), &assignments, sorted)
        }
        Storage::Quantized(quantized) => {
            multiply(x, quantized, |x, stack| x.gather_quantized_matmul(stack, assignments, sorted))
        }
        Storage::BlockScaled(blocks) => block_scaled::multiply(x, blocks, Some((assignments, sorted))),
    }
}

/// A stack of floats and the assignments to it. While decoding, it has only the experts that were chosen.
fn dequantize_assigned(stack: &Quantized, assignments: &Array) -> (Array, Array) {
    let count = assignments.size();
    if count >= stack.words.dim(0) {
        return (dequantize(stack), assignments.clone());
    }
    let chosen = assignments.reshape(&[count]);
    (dequantize(&stack.map(|array| array.take(&chosen, 0))), indices(0..count).reshape(&assignments.shape()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_assignments_dequantise_only_their_experts() {
        let values: Vec<f32> = (0..6 * 4 * 64).map(|at| (at as f32).sin()).collect();
        let stack = Array::from_slice(&values, &[6, 4, 64]).quantize(4, 32);
        for (chosen, experts) in [(vec![5, 0, 5, 2], 4), (vec![1, 4, 0, 3, 3, 2, 5, 1], 6)] {
            let assignments = indices(chosen.clone()).reshape(&[2, chosen.len() / 2]);
            let (floats, places) = dequantize_assigned(&stack, &assignments);
            assert_eq!(floats.dim(0), experts);
            assert_eq!(
                floats.take(&places, 0).to_vec::<f32>(),
                stack.dequantize().take(&assignments, 0).to_vec::<f32>()
            );
        }
    }
}
