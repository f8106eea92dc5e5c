//! Sparse attention: choosing each token's entries, and attending to them.

use tailrace_kernels as kernels;

use super::{
    output,
    views::{self, Input, optional_inputs, optional_rows},
};
use crate::{Attention, Batch, HiddenStates, Indexer, Projections};

pub fn attend_selected(
    cpu: &kernels::Cpu,
    inputs: Projections<'_>,
    spec: &Attention,
    index_queries: &HiddenStates,
    indexer: &Indexer,
    batch: &mut Batch<'_>,
    layer: usize,
) -> HiddenStates {
    let [queries, keys, index_queries] = [inputs.queries, inputs.keys, index_queries].map(Input::new);
    let others = optional_inputs([inputs.gate]);
    let [gate] = optional_rows(&others);
    let positions = &batch.positions;
    let indexer = kernels::Indexer {
        query_norm: views::norm(&indexer.query_norm),
        key_norm: views::norm(&indexer.key_norm),
        rope: views::rope(&indexer.rope),
        group: indexer.group,
        top_k: indexer.top_k,
    };
    let index = batch.cache.kv(layer + 1);
    let sequences = views::sequences(&batch.sequences, index.group, spec);
    let entries = views::entries(&mut index.keys);
    let selections = cpu.select_entries(&indexer, index_queries.rows(), positions, &entries, &sequences);

    let scales = &vec![spec.scale; positions.len()];
    let inputs =
        kernels::Projections { queries: queries.rows(), keys: keys.rows(), values: None, gate, positions, scales };
    let cache = views::cache(batch.cache.kv(layer));
    // SAFETY: the kernel writes every element, and reads only what it has written.
    unsafe {
        output(positions.len(), spec.heads * spec.value_dim, |out| {
            cpu.attend_selected(&views::attention(spec), &inputs, cache, &sequences, &selections, out);
        })
    }
}
