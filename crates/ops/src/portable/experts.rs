//! Routing, and the gathered products of the chosen experts.

use tailrace_mlx::{Array, Dtype, device::Device};

use super::{
    arrays::{index, indices},
    dense::{activate_gated, on_cuda, swap_last_axes, transposed},
};
use crate::{Experts, Groups, Matrix, Router, Routing, Scoring, Storage, Tokens, Waves};

/// From this many choices on, sorting them by expert repays its nodes: each expert is then read once.
const SORT_FROM: usize = 64;

pub fn route(logits: &Array, router: &Router) -> Routing {
    let (experts, mut weights) = match router.scoring {
        Scoring::SparseMixer { jitter } => sparse_mixer(logits, router.chosen, jitter),
        Scoring::Softmax => best(&logits.softmax(-1), router),
        Scoring::Sigmoid => best(&logits.sigmoid(), router),
    };
    if router.normalize {
        let total = weights.sum(-1);
        // Only sigmoids can all be zero.
        weights = weights / if router.scoring == Scoring::Sigmoid { total.constant(1e-20) + total } else { total };
    }
    Routing { experts, weights: weights.scaled(router.scale) }
}

fn best(scores: &Array, router: &Router) -> (Array, Array) {
    let biased = router.bias.as_ref().map_or(scores.clone(), |bias| scores + bias);
    let groups = router.groups.filter(|groups| groups.kept < groups.count);
    let experts = groups.map_or(biased.clone(), |groups| only_best_groups(&biased, groups)).arg_top(router.chosen);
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

fn sparse_mixer(logits: &Array, chosen: usize, jitter: f32) -> (Array, Array) {
    let excluded = logits.constant(f32::NEG_INFINITY);
    let (mut remaining, mut experts, mut weights) = (logits.clone(), Vec::new(), Vec::new());
    for _ in 0..chosen {
        let (expert, best) = (remaining.arg_max(-1), remaining.max(-1));
        let too_far = logits.constant(2.0 * jitter).less(&((&best - logits) / logits.abs().maximum(&best)));
        weights.push(too_far.select(&excluded, &remaining).softmax(-1).take_along(&expert, -1));
        remaining = remaining.put_along(&expert, &excluded, -1);
        experts.push(expert);
    }
    (Array::concatenate(&experts, -1), Array::concatenate(&weights, -1))
}

pub fn mix(x: &Tokens, weights: &Array, waves: Waves<'_>, experts: &Experts) -> Array {
    let (count, chosen, is_alone) = (x.count(), weights.dim(1), waves.len() == 1);
    let mut outputs = Array::zeros(&[], x.dtype());
    for choices in waves {
        if is_alone {
            outputs = each_choice(x, &choices, experts);
            continue;
        }
        let present = choices.less(&index(Routing::SKIP));
        let own = each_choice(x, &present.select(&choices, &index(0)), experts);
        outputs = present.reshape(&[count, chosen, 1]).select(&own, &outputs);
        // A lazy graph would read the stack after the next wave has refilled it.
        tailrace_mlx::start([&outputs]);
    }
    weights.cast(x.dtype()).reshape(&[count, 1, chosen]).matmul(&outputs).reshape(&[count, experts.down.rows()])
}

/// `[tokens, chosen, width]`.
fn each_choice(x: &Tokens, choices: &Array, experts: &Experts) -> Array {
    let (count, chosen) = (x.count(), choices.dim(1));
    let mlp = |x: &Array, choices: &Array, sorted| {
        let parts: Vec<_> = experts.gate_up.parts.iter().map(|part| gathered(x, part, choices, sorted)).collect();
        gathered(&activate_gated(&Array::concatenate(&parts, -1), experts.activation), &experts.down, choices, sorted)
    };
    let outputs = if count * chosen < SORT_FROM {
        mlp(&x.to_array().reshape(&[count, 1, 1, x.width()]), choices, false)
    } else {
        let choices = choices.reshape(&[count * chosen]);
        let order = choices.arg_sort(0);
        let tokens = indices((0..count * chosen).map(|choice| choice / chosen)).take(&order, 0);
        let inputs = x.to_array().reshape(&[count, 1, x.width()]).take(&tokens, 0);
        mlp(&inputs, &choices.take(&order, 0), true).take(&order.arg_sort(0), 0)
    };
    outputs.reshape(&[count, chosen, experts.down.rows()])
}

fn gathered(x: &Array, stack: &Matrix, choices: &Array, sorted: bool) -> Array {
    match &stack.storage {
        // MLX's CPU has this product in f32 alone.
        Storage::Dense(array) if Device::selected() == Device::Cpu => {
            let stack = transposed(stack, array).cast(Dtype::F32);
            x.cast(Dtype::F32).gather_matmul(&stack, choices, sorted).cast(x.dtype())
        }
        Storage::Dense(array) => x.gather_matmul(transposed(stack, array), choices, sorted),
        Storage::Packed(packed) if on_cuda() => x.gather_matmul(&swap_last_axes(&packed.dequantize()), choices, sorted),
        Storage::Packed(packed) => x.gather_quantized_matmul(packed, choices, sorted),
    }
}
