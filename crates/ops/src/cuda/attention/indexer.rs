//! The indexer of sparse attention, whose kernels are in `cpp/cuda/indexer.cu`.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::{PARTIAL_BYTES, parameters::SelectionLayout};
use crate::{
    Batch, BatchSequence, HiddenStates, Indexer,
    cuda::{
        device::Cuda,
        kernels::Module,
        layout::{self, Entries, Rows, stored_bits},
        memory::address,
        table::SPAN_TOKENS,
    },
};

const WARPS: usize = 8;
const TILE_GROUPS: usize = 64;
/// Scores take the room that partial results have in dense attention. More tokens than fit take several launches.
const SCORE_BYTES: usize = PARTIAL_BYTES;

/// `Indexer` in the kernels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IndexerLayout {
    inputs: Rows,
    queries: Rows,
    entries: Entries,
    norms: [layout::Norm; 2],
    rope: layout::Rope,
    selection: SelectionLayout,
    scores: u64,
    most_groups: usize,
}

/// An indexer whose entries have been written, and whose queries are ready.
pub struct IndexerCall<'a> {
    cuda: &'a Cuda,
    indexer: &'a Indexer,
    module: Module,
    layout: IndexerLayout,
    pool_rows: usize,
    /// The layout holds the addresses of the queries and of the selection.
    _arrays: (HiddenStates, Array),
}

impl<'a> IndexerCall<'a> {
    /// `layer` is the indexer's own.
    pub fn prepare(
        cuda: &'a Cuda,
        inputs: &HiddenStates,
        indexer: &'a Indexer,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> Self {
        let inputs = cuda.own_tokens(inputs);
        let tokens = batch.token_count();
        let dim = indexer.key_norm.span;
        let heads = inputs.width() / dim - 1;
        let entries = &batch.cache.kv(layer).keys;
        let module = Module::new("indexer.cu").with("HEADS", heads).with("KEY_DIM", dim);
        let module = module.with("PAIRS", indexer.rope.pairs()).with("GROUP", indexer.group);
        let module = module.with("KV_BITS", stored_bits(entries));
        let queries = cuda.output(tokens, heads.next_multiple_of(16) * dim.next_multiple_of(32), cuda.dtype);
        let selected = cuda.scratch(&[tokens, (indexer.top_k + 1) * indexer.group], Dtype::U32);
        let layout = IndexerLayout {
            inputs: Rows::of(&inputs),
            queries: Rows::of(&queries),
            entries: layout::entries(entries),
            norms: [&indexer.query_norm, &indexer.key_norm].map(layout::Norm::of),
            rope: layout::Rope::of(&indexer.rope),
            selection: SelectionLayout {
                rows: address(&selected),
                group: indexer.group as u32,
                top_k: indexer.top_k as u32,
            },
            scores: 0,
            most_groups: 0,
        };
        let launch = cuda.kernels.get(&module, c"prepare_index").over([tokens, 1, 1], 32 * WARPS);
        // SAFETY: `Ops` has checked the inputs, the layer and the block tables, and `queries` has a row for each token.
        unsafe { cuda.launch(launch.with(layout).with(cuda.table.get().step())) };
        Self { cuda, indexer, module, layout, pool_rows: entries.arrays()[0].dim(2), _arrays: (queries, selected) }
    }

    /// Chooses each token's entries. The selection lives as long as this call does.
    pub fn select(&self, batch: &Batch<'_>) -> SelectionLayout {
        let cuda = self.cuda;
        let tokens = batch.token_count();
        // A graph must have room for the longest sequence that the pool can hold.
        let longest = batch.sequences.iter().map(BatchSequence::end).max().filter(|_| !cuda.is_recording());
        let tiles = (longest.unwrap_or(self.pool_rows) / self.indexer.group).div_ceil(TILE_GROUPS).max(1);
        let most_groups = tiles * TILE_GROUPS;
        let launch_tokens = (SCORE_BYTES / (most_groups * Dtype::F32.size())).min(tokens).max(1);
        let scores = cuda.scratch(&[launch_tokens, most_groups], Dtype::F32);
        let layout = IndexerLayout { scores: address(&scores), most_groups, ..self.layout };
        let [score, select] = [c"score_groups", c"select_groups"].map(|name| cuda.kernels.get(&self.module, name));
        for first_row in (0..tokens).step_by(launch_tokens) {
            let rows = first_row..tokens.min(first_row + launch_tokens);
            let inside = |it: &BatchSequence| it.rows.end.min(rows.end).saturating_sub(it.rows.start.max(rows.start));
            let spans: usize = batch.sequences.iter().map(|sequence| inside(sequence).div_ceil(SPAN_TOKENS)).sum();
            let splits = (4 * cuda.gpu.multiprocessors).div_ceil(spans).min(tiles);
            let score = score.clone().over([rows.len(), splits, 1], 32 * WARPS).shared_bytes(self.shared_bytes());
            for launch in [score, select.clone().over([rows.len(), 1, 1], 1024)] {
                // SAFETY: the scores have a row for each token of a launch, and the kernels stay within `most_groups`.
                unsafe { cuda.launch(launch.with(layout).with(cuda.table.get().step()).with_int(first_row)) };
            }
        }
        layout.selection
    }

    /// A tile of pooled keys, and one more in f32 for each warp.
    fn shared_bytes(&self) -> usize {
        let dim = self.indexer.key_norm.span;
        let padded = dim.next_multiple_of(32);
        let pitch = if self.cuda.dtype == Dtype::F32 { padded + 1 } else { padded | 32 };
        let bytes = TILE_GROUPS * pitch * self.cuda.dtype.size() + WARPS * dim * Dtype::F32.size();
        let fits = bytes <= self.cuda.gpu.shared_bytes;
        assert!(fits, "attend_sparse: this GPU has too little shared memory for an indexer's heads of {dim}");
        bytes
    }
}
