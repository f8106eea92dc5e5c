//! `attend`, on tensor cores where the shape allows.
//!
//! `decode_attention` takes the own entries of each sequence that has one token. `prefill_attention` takes the work items
//! of a plan: all other tokens, and all shared prefixes.

mod device_plan;
mod modules;
mod parameters;
mod plan;
mod prefixes;
mod tiling;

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
    launch::Launch,
    layout::{Rows, stored_bits},
    table::Step,
};
use crate::{Attention, Batch, HiddenStates, Projections};

/// The most that the partial results of work items take.
const PARTIAL_BYTES: usize = 96 << 20;
const MOST_DECODE_SPLITS: usize = 32;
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
}

impl Cuda {
    pub(super) fn run_attend(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let tokens = batch.token_count();
        let inputs = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate]
            .map(|x| x.map(|x| self.own_tokens(x)));
        let out = self.output(tokens, spec.heads * spec.value_dim, self.dtype);
        let rotated_queries = self.output(tokens, spec.heads * spec.key_dim, self.dtype);
        let cache = batch.cache.kv(layer);
        let group = cache.group;
        let layout = AttentionLayout::of(spec, cache, &inputs, &out, &rotated_queries);
        let are_aligned = inputs[..3].iter().flatten().all(|input| Rows::of(input).are_aligned());
        let modules = self.attention_modules(spec, stored_bits(&cache.keys), are_aligned);
        if self.dtype != Dtype::F32 && modules.prefill.is_none() {
            self.note_fallback(format!("attention over keys of {} and values of {}", spec.key_dim, spec.value_dim));
        }
        Call { cuda: self, spec, modules: &modules, layout, step: self.table.get().step(), batch }.run(group);
        out
    }
}

impl Call<'_> {
    fn run(&self, group: LayerGroup) {
        let cuda = self.cuda;
        let tokens = self.batch.token_count();
        let Modules { plain, rope, decode, prefill, .. } = self.modules;
        let fewest_tokens: usize = if decode.is_some() { 2 } else { 1 };
        let by_token = |module, name, heads| {
            let launch = cuda.kernels.get(module, name).over([tokens, heads, 1], 256);
            // SAFETY: `Ops` has checked the inputs and the block tables, and both outputs have a row for each token.
            unsafe { cuda.launch(launch.with(self.layout).with(self.step).with_int(fewest_tokens)) };
        };
        if self.batch.sequences.iter().any(|sequence| sequence.rows.len() >= fewest_tokens) {
            by_token(rope, c"rope_and_cache", 1);
            if prefill.is_none() {
                by_token(plain, c"plain_attention", self.spec.heads);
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

    fn geometry(&self, group: LayerGroup, decode: &Tiled) -> Geometry {
        let gpu = &self.cuda.gpu;
        let sequences = &self.batch.sequences;
        let decodes = sequences.iter().filter(|sequence| sequence.rows.len() == 1).count();
        let mut geometry = Geometry {
            group,
            causal: self.spec.causal,
            window: self.spec.window,
            tokens_per_item: 1,
            concurrent_items: 1,
            decode_splits: (2 * gpu.multiprocessors / (self.blocks(decode) * decodes.max(1)))
                .clamp(1, MOST_DECODE_SPLITS),
            most_items: 0,
            most_item_partials: 0,
        };
        let Some(prefill) = &self.modules.prefill else { return geometry };
        let resident = if prefill.threads == 128 { (gpu.shared_bytes / prefill.shared_bytes).min(2) } else { 1 };
        geometry.tokens_per_item = (prefill.queries / (self.spec.heads / self.spec.kv_heads)).max(1);
        geometry.concurrent_items = (resident * gpu.multiprocessors / self.blocks(prefill)).max(1);
        geometry.most_item_partials = PARTIAL_BYTES / (self.spec.heads * self.partial_width() * size_of::<f32>());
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
        let kernels = &self.cuda.kernels;
        let sequences = &self.batch.sequences;
        let tiled = |tiled: &Tiled, name, grid| {
            kernels.get(&tiled.module, name).over(grid, tiled.threads).shared_bytes(tiled.shared_bytes)
        };
        let mut launches = Vec::new();
        if sequences.iter().any(|sequence| sequence.rows.len() == 1) {
            launches.push(tiled(decode, c"decode_attention", [splits, self.blocks(decode), sequences.len()]));
        }
        if let Some(prefill) = self.modules.prefill.as_ref().filter(|_| items > 0) {
            launches.push(tiled(prefill, c"prefill_attention", [items * self.blocks(prefill), 1, 1]));
        }
        if merges {
            let tokens = self.batch.token_count();
            let is_few = tokens * self.spec.heads <= FEW_HEADS;
            let (name, warp_width) = if is_few { (c"merge_few_tokens", 32) } else { (c"merge_many_tokens", 128) };
            let warps = self.spec.heads * self.spec.value_dim.div_ceil(warp_width);
            launches.push(kernels.get(&self.modules.merge, name).over([tokens, warps.div_ceil(4), 1], 128));
        }
        launches.into_iter().map(|launch| launch.with(self.layout).with(self.step).with(plan)).collect()
    }
}
