//! `attend_sparse`: the indexer chooses each token's entries, and a kernel gathers those from the pool.

use tailrace_types::BLOCK_SIZE;

use super::{
    Call,
    device_plan::PlanLayout,
    indexer::IndexerCall,
    tiling::{Heads, Tiled},
};
use crate::{
    Attention, Batch, HiddenStates, Indexer, Projections,
    cuda::{device::Cuda, kernels::Module, layout::stored_bits},
};

/// The kernels that read a selection.
struct SparseModules {
    /// None if the heads do not suit tensor cores.
    tiled: Option<Tiled>,
    merge: Module,
    plain: Module,
}

impl Cuda {
    pub(in crate::cuda) fn run_attend_sparse(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        index: &HiddenStates,
        indexer: &Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let modules = self.sparse_modules(spec, stored_bits(&batch.cache.kv(layer).keys));
        let index = IndexerCall::prepare(self, index, indexer, batch, layer + 1);
        // A graph is replayed at any length, and a decode step must give the same bits whether it is one or not.
        let has_chunk = !self.is_recording() && batch.token_count() > batch.sequences.len();
        if has_chunk && indexer.sees_all(batch) {
            return self.run_attend(inputs, spec, batch, layer);
        }
        let selection = index.select(batch);
        self.with_attention_call(inputs, spec, batch, layer, |call, _| {
            Call { layout: call.layout.selecting(selection), ..*call }.run_sparse(&modules, indexer);
        })
    }

    /// Starts compiling them, so that the first long sequence does not wait for one.
    fn sparse_modules(&self, spec: &Attention, kv_bits: usize) -> SparseModules {
        let dense = Heads::of(spec, kv_bits);
        let heads = Heads { features: dense.features.sparse(), ..dense };
        let modules = SparseModules {
            tiled: heads.sparse(self.attention_limits()).filter(|_| self.allows_tensor_cores(spec)),
            merge: heads.module("attention_merge.cu"),
            plain: heads.module("attention_plain.cu"),
        };
        if let Some(tiled) = &modules.tiled {
            self.kernels.prepare(&tiled.module);
            self.kernels.prepare(&modules.merge);
        } else {
            self.kernels.prepare(&modules.plain);
        }
        modules
    }
}

impl Call<'_> {
    fn run_sparse(&self, modules: &SparseModules, indexer: &Indexer) {
        self.by_token(&self.modules.rope, c"rope_and_cache", 1, 1);
        let Some(tiled) = &modules.tiled else {
            return self.by_token(&modules.plain, c"plain_attention", self.spec.heads, 1);
        };
        let tokens = self.batch.token_count();
        let splits = self.splits(tiled, tokens).min(indexer.dense_length().div_ceil(BLOCK_SIZE));
        let partials = self.partials(if splits > 1 { tokens * splits } else { 0 });
        let plan = PlanLayout::decodes_only(&partials, splits);
        let attend = self.tiled(tiled, c"sparse_attention", [tokens, self.blocks(tiled), splits]);
        for launch in [attend].into_iter().chain((splits > 1).then(|| self.merge(&modules.merge))) {
            // SAFETY: the selection holds rows of the checked block tables, and `partials` has room for every split.
            unsafe { self.cuda.launch(launch.with(self.layout).with(self.step).with(plan)) };
        }
    }
}
