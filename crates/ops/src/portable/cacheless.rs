//! Attention with no KV cache, one sequence at a time.

use tailrace_mlx::{Array, Mask};

use super::{
    arrays::indices,
    attention::attend_in_blocks,
    dense::{flat, heads_first},
};
use crate::{BatchSequence, CachelessAttention, HiddenStates};

pub fn attend(inputs: [&HiddenStates; 3], spec: &CachelessAttention, sequences: &[BatchSequence]) -> Array {
    let dim = inputs[0].width() / spec.heads;
    let inputs = inputs.map(HiddenStates::to_array);
    let outputs = sequences.iter().map(|sequence| {
        let length = sequence.rows.len();
        let in_heads = |x: &Array| heads_first(&x.slice(0, sequence.rows.clone()), [1, spec.heads, length, dim]);
        let [queries, keys, values] = inputs.each_ref().map(in_heads);
        let Some(bias) = &spec.relative_bias else {
            return flat(&attend_in_blocks(&queries, &keys, &values, spec.scale, &Mask::None, None));
        };
        let scores = queries.scaled(spec.scale).matmul(&keys.transpose(&[0, 1, 3, 2]));
        flat(&(by_query_and_key(bias, length).cast(scores.dtype()) + scores).softmax(3).matmul(&values))
    });
    Array::concatenate(&outputs.collect::<Vec<_>>(), 0)
}

/// `[1, heads, length, length]`.
fn by_query_and_key(bias: &Array, length: usize) -> Array {
    let last = bias.dim(1) - 1;
    let of_query = |query| (0..length).map(move |key| (key + last / 2).saturating_sub(query).min(last));
    bias.take(&indices((0..length).flat_map(of_query)), 1).reshape(&[1, bias.dim(0), length, length])
}
