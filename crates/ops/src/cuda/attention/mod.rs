//! `attend`, on tensor cores where the shape allows.
//!
//! `decode_attention` takes the own entries of each sequence that has one token. `prefill_attention` takes the work items
//! of a plan: all other tokens, and all shared prefixes. In a ragged graph, every token is in a work item, and if there
//! are few, `verify_attention` takes those.

mod cacheless;
mod device_plan;
mod features;
mod indexer;
mod modules;
mod parameters;
mod plan;
mod prefixes;
mod sparse;
mod tiling;

use std::ffi::CStr;

pub(super) use device_plan::DevicePlan;
use device_plan::PlanLayout;
use modules::Modules;
use parameters::AttentionLayout;
use plan::Geometry;
pub(super) use plan::Plan;
use tailrace_mlx::{Array, Dtype};
use tailrace_types::LayerGroup;
use tiling::Tiled;

use super::{
    device::Cuda,
    graph::Variant,
    kernels::Module,
    launch::Launch,
    layout::{Rows, stored_bits},
    table::Step,
};
use crate::{Attention, Batch, HiddenStates, Projections};

/// The most that the partial results of work items take.
const PARTIAL_BYTES: usize = 96 << 20;
/// Only two blocks of this size fit on one of Hopper's multiprocessors, and one fits beside the matmul before it.
const CROWDING_BYTES: usize = 74 << 10;
const MOST_DECODE_SPLITS: usize = 32;
/// A lone sequence's step has no more. With more, reading the entries once for every 32 queries would cost too much.
const MOST_VERIFIED_ROWS: usize = 16;
/// Up to this many heads in all, merging waits on latency, and beyond it on bandwidth.
const FEW_HEADS: usize = 512;

/// One call of `attend`.
struct Call<'a> {
    cuda: &'a Cuda,
    spec: &'a Attention,
    modules: &'a Modules,
    layout: AttentionLayout,
    step: Step,
    batch: &'a Batch<'a>,
    /// Whether it is being recorded for any division of the rows among sequences.
    is_ragged: bool,
}

impl Cuda {
    pub(super) fn run_attend(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.with_attention_call(inputs, spec, batch, layer, |call, group| call.run(group))
    }

    /// Sets up a call, which `launch` makes, and returns its output.
    fn with_attention_call(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
        launch: impl FnOnce(&Call<'_>, LayerGroup),
    ) -> HiddenStates {
        let tokens = batch.token_count();
        let inputs = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate]
            .map(|x| x.map(|x| self.own_tokens(x)));
        let out = self.output(tokens, spec.heads * spec.value_dim, self.dtype);
        let rotated_queries = self.output(tokens, spec.heads * spec.key_dim, self.dtype);
        let visible_by_row = self.visible_by_row(spec, batch);
        let cache = batch.cache.kv(layer);
        let group = cache.group;
        let layout = AttentionLayout::of(spec, cache, &inputs, &out, &rotated_queries).seeing(&visible_by_row);
        let are_aligned = inputs[..3].iter().flatten().all(|input| Rows::of(input).are_aligned());
        let modules = self.attention_modules(spec, stored_bits(&cache.keys), are_aligned);
        if self.dtype != Dtype::F32 && modules.prefill.is_none() {
            self.note_fallback(format!("attention over keys of {} and values of {}", spec.key_dim, spec.value_dim));
        }
        let step = self.table.get().step();
        let is_ragged = self.is_recording_ragged(batch);
        launch(&Call { cuda: self, spec, modules: &modules, layout, step, batch, is_ragged }, group);
        out
    }

    /// The range of entries that each token sees, if an image makes that more than the kernels can work out.
    fn visible_by_row(&self, spec: &Attention, batch: &Batch<'_>) -> Option<Array> {
        batch.sequences.iter().flat_map(|sequence| sequence.bidirectional(spec)).find(|image| image.len() > 1)?;
        let mut ranges = Vec::new();
        for sequence in &batch.sequences {
            let visible = (0..sequence.rows.len()).map(|offset| spec.visibility().of_token(sequence, offset));
            ranges.extend(visible.map(|entries| [entries.start as u32, entries.end as u32]));
        }
        let array = self.scratch(&[ranges.len(), 2], Dtype::U32);
        self.write(&array, 0, bytemuck::cast_slice(&ranges));
        Some(array)
    }
}

impl Call<'_> {
    fn run(&self, group: LayerGroup) {
        let cuda = self.cuda;
        let Modules { plain, rope, decode, prefill, .. } = self.modules;
        let decode = decode.as_ref().filter(|_| !self.is_ragged || prefill.is_some());
        let fewest_tokens: usize = if decode.is_some() && !self.is_ragged { 2 } else { 1 };
        if self.batch.sequences.iter().any(|sequence| sequence.rows.len() >= fewest_tokens) {
            self.by_token(rope, c"rope_and_cache", 1, fewest_tokens);
            if prefill.is_none() {
                self.by_token(plain, c"plain_attention", self.spec.heads, fewest_tokens);
            }
        }
        let Some(decode) = decode else { return };

        let plan = self.plan(self.geometry(group, decode));
        let splits = plan.geometry.decode_splits;
        let partials = self.partials(plan.partials);
        let planned = self.launches(decode, plan.layout(&partials), splits, plan.items, plan.partials > 0);
        if cuda.is_recording() {
            let unshared = self.launches(decode, PlanLayout::decodes_only(&partials, splits), splits, 0, splits > 1);
            // SAFETY: as above. Every token has room for `splits` partial results, and each replay of the other variant
            // writes a plan that fits `partials`.
            unsafe {
                cuda.record(Variant::Unshared, unshared);
                cuda.record(Variant::Shared, planned);
            }
        } else {
            // SAFETY: as above, and the plan is this batch's.
            planned.into_iter().for_each(|launch| unsafe { cuda.launch(launch) });
        }
    }

    /// Launches a kernel with `blocks` for each token, which skips the sequences that have fewer than `fewest_tokens`.
    fn by_token(&self, module: &Module, name: &'static CStr, blocks: usize, fewest_tokens: usize) {
        let launch = self.cuda.kernels.get(module, name).over([self.batch.token_count(), blocks, 1], 256);
        // SAFETY: `Ops` has checked the inputs and the block tables, and both outputs have a row for each token.
        unsafe { self.cuda.launch(launch.with(self.layout).with(self.step).with_int(fewest_tokens)) };
    }

    /// The kernel for the work items, if this is a graph that has one of its own.
    fn verify(&self) -> Option<&Tiled> {
        self.modules.verify.as_ref().filter(|_| self.is_ragged && self.batch.token_count() <= MOST_VERIFIED_ROWS)
    }

    /// How many parts of each token's entries fill the GPU.
    fn splits(&self, tiled: &Tiled, tokens: usize) -> usize {
        (2 * self.cuda.gpu.multiprocessors / (self.blocks(tiled) * tokens.max(1))).clamp(1, MOST_DECODE_SPLITS)
    }

    fn geometry(&self, group: LayerGroup, decode: &Tiled) -> Geometry {
        let gpu = &self.cuda.gpu;
        let sequences = &self.batch.sequences;
        let decodes = sequences.iter().filter(|sequence| sequence.rows.len() == 1).count();
        let mut geometry = Geometry {
            group,
            visibility: self.spec.visibility(),
            tokens_per_item: 1,
            concurrent_items: 1,
            decode_splits: self.splits(decode, decodes),
            lone_splits: 0,
            most_items: 0,
            most_item_partials: 0,
        };
        let Some(prefill) = self.verify().or(self.modules.prefill.as_ref()) else { return geometry };
        let resident = if prefill.threads == 128 { (gpu.shared_bytes / prefill.shared_bytes).min(2) } else { 1 };
        geometry.tokens_per_item = (prefill.queries / (self.spec.heads / self.spec.kv_heads)).max(1);
        geometry.concurrent_items = (resident * gpu.multiprocessors / self.blocks(prefill)).max(1);
        geometry.most_item_partials = PARTIAL_BYTES / (self.spec.heads * self.partial_width() * size_of::<f32>());
        if self.is_ragged {
            geometry.lone_splits = self.verify().map_or(0, |_| self.splits(decode, 1));
            return geometry.ragged(self.batch.token_count());
        }
        let tiles = self.batch.token_count().div_ceil(geometry.tokens_per_item);
        geometry.most_items = match (self.cuda.is_recording(), decodes) {
            (false, _) => 3 * (tiles + sequences.len() + geometry.concurrent_items),
            (true, 1) => 0,
            // A graph launches all its items in every step, so it has few to spare.
            (true, _) => geometry.concurrent_items.max(2 * tiles).max(decodes / 4),
        };
        geometry
    }

    /// The first layer of each geometry makes the step's plan. For a graph it only makes room, which a replay fills.
    fn plan(&self, geometry: Geometry) -> DevicePlan {
        let mut plans = self.cuda.plans.borrow_mut();
        if let Some(plan) = plans.iter().find(|plan| plan.geometry == geometry) {
            return plan.clone();
        }
        let tokens = self.batch.token_count();
        let room = |items, partials| DevicePlan::new(self.cuda, geometry, tokens, items, partials);
        let device_plan = if self.cuda.is_recording() {
            let of_items =
                (geometry.most_items * geometry.tokens_per_item.min(tokens)).min(geometry.most_item_partials);
            room(geometry.most_items, of_items + tokens * geometry.decode_splits)
        } else {
            let mut plan = Plan::new(&self.batch.sequences, &geometry);
            if self.modules.prefill.is_none() {
                plan.items.clear();
            }
            let device_plan = room(plan.items.len(), plan.partials);
            device_plan.write(self.cuda, &plan);
            device_plan
        };
        plans.push(device_plan.clone());
        device_plan
    }

    /// How many blocks share all the heads of a token.
    fn blocks(&self, tiled: &Tiled) -> usize {
        self.spec.kv_heads * tiled.blocks
    }

    /// `PARTIAL_SIZE` in `cpp/cuda/attention_plan.cuh`.
    fn partial_width(&self) -> usize {
        self.spec.value_dim + 4
    }

    fn partials(&self, count: usize) -> Array {
        self.cuda.scratch(&[self.spec.heads, count, self.partial_width()], Dtype::F32)
    }

    fn launches(&self, decode: &Tiled, plan: PlanLayout, splits: usize, items: usize, merges: bool) -> Vec<Launch> {
        let sequences = &self.batch.sequences;
        let mut launches = Vec::new();
        if splits > 0 && sequences.iter().any(|sequence| sequence.rows.len() == 1) {
            launches.push(self.decode(decode, [splits, self.blocks(decode), sequences.len()]));
        }
        if let Some(verify) = self.verify().filter(|_| items > 0) {
            let blocks = (items * self.blocks(verify)).min(2 * self.cuda.gpu.multiprocessors);
            launches.push(self.tiled(verify, c"verify_attention", [blocks, 1, 1]));
        } else if let Some(prefill) = self.modules.prefill.as_ref().filter(|_| items > 0) {
            launches.push(self.tiled(prefill, c"prefill_attention", [items * self.blocks(prefill), 1, 1]));
        }
        if merges {
            launches.push(self.merge(&self.modules.merge));
        }
        launches.into_iter().map(|launch| launch.with(self.layout).with(self.step).with(plan)).collect()
    }

    fn decode(&self, decode: &Tiled, grid: [usize; 3]) -> Launch {
        let each = grid.iter().product::<usize>().div_ceil(self.cuda.gpu.multiprocessors);
        let launch = |tiled| self.tiled(tiled, c"decode_attention", grid);
        match (&self.modules.lean_decode, each) {
            // Room for a third block would only spread them unevenly, and take memory from the L1 cache.
            (Some(_), ..=2) => launch(decode).shared_bytes(CROWDING_BYTES),
            (Some(lean), 4) => launch(lean),
            _ => launch(decode),
        }
    }

    fn tiled(&self, tiled: &Tiled, name: &'static CStr, grid: [usize; 3]) -> Launch {
        self.cuda.kernels.get(&tiled.module, name).over(grid, tiled.threads).shared_bytes(tiled.shared_bytes)
    }

    fn merge(&self, module: &Module) -> Launch {
        let tokens = self.batch.token_count();
        // The two kernels round differently.
        let is_few = tokens * self.spec.heads <= FEW_HEADS || self.verify().is_some();
        let (name, warp_width) = if is_few { (c"merge_few_tokens", 32) } else { (c"merge_many_tokens", 128) };
        let warps = self.spec.heads * self.spec.value_dim.div_ceil(warp_width);
        self.cuda.kernels.get(module, name).over([tokens, warps.div_ceil(4), 1], 128)
    }
}
