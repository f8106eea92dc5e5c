//! Matmuls with LoRA adapters, however many the rows use. `lora_shrink` multiplies by the A matrices. For a few tokens the
//! base model's own kernel then adds the product with B; otherwise `lora_expand` follows it, and does the epilogue.

mod tables;

use bytemuck::{Pod, Zeroable};
pub use tables::AdapterSlots;
use tailrace_mlx::{Array, Dtype};

use super::{
    device::Cuda,
    format::for_format,
    fused::{Extra, Inputs, is_aligned_rms},
    hopper_matmul::Grouping,
    kernels::Module,
    layout::{Epilogue, Rows},
    memory::{address, optional_address},
};
use crate::{AroundNorm, Fused, HiddenStates, Linear, Lora, LoraSet, Matrix, Norm};

/// These six are as in `cpp/cuda/lora*`.
pub const TILE_SIZE: usize = 16;
const BLOCK_RANKS: usize = 16;
const ROUND_COLUMNS: usize = 512;
const THREADS: usize = 128;
const EXPANDED_GROUP_SIZE: usize = 4;
const SPLIT_BATCH: usize = 8;
/// With more tokens the base model's matmul is cuBLASLt's, and its results are rounded so that they take less memory.
const MOST_IN_F32: usize = 384;

/// `Lora` in `cpp/cuda/lora.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LoraLayout {
    /// Adapters and spans.
    tables: [u64; 2],
    slots: u64,
    low: u64,
    experts: u64,
    /// Tiles and order.
    grouping: [u64; 2],
    slot_count: u32,
    span_count: u32,
    rows: u32,
    top_k: u32,
    inputs: u32,
    splits: u32,
    pitch: u32,
    padding: u32,
}

/// `BaseResults` in `cpp/cuda/lora_expand.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BaseResults {
    data: u64,
    stride: u32,
    is_f32: u32,
}

/// A matmul's adapters, with the tokens that they may apply to.
pub struct Adapters<'a> {
    set: &'a LoraSet,
    slots: u64,
    /// The most that the tokens can use, and whether any token can use none of them.
    count: usize,
    has_base: bool,
    /// The most kinds of token in a tile of them, the base model's too.
    tile_kinds: usize,
}

/// For experts, whose rows are assignments.
#[derive(Clone, Copy)]
pub struct Assignments<'a> {
    pub experts: &'a Array,
    /// In tiles of [`TILE_SIZE`]. Without it, each assignment reads its expert's adapter by itself.
    pub grouping: Option<&'a Grouping>,
}

/// Inputs that have been through their A matrices.
pub struct Shrunk<'a> {
    adapters: &'a Adapters<'a>,
    pub layout: LoraLayout,
    /// The most that an adapter has.
    pub ranks: usize,
    tiles: usize,
    /// Of a norm whose divisor has yet to be applied.
    eps: Option<f32>,
    _low: Array,
}

impl Cuda {
    /// None if the base model's matmul is all that the rows of `x` need.
    pub(super) fn adapters<'a>(&self, set: &'a LoraSet, x: &HiddenStates) -> Option<Adapters<'a>> {
        let used = set.used(x);
        let rows = x.adapters.as_ref().filter(|rows| !set.is_empty() && !rows.groups.is_empty())?;
        // A graph with adapters is replayed for any of them.
        let (count, has_base) = match self.is_recording() {
            true => (set.len(), true),
            false => (used.len(), used.iter().map(|(_, rows)| rows.len()).sum::<usize>() < x.count()),
        };
        (count > 0).then(|| {
            let (slots, tile_kinds) = self.row_slots(rows, x.count());
            Adapters { set, slots, count, has_base, tile_kinds }
        })
    }

    pub(super) fn run_adapted_linear(
        &self,
        x: &HiddenStates,
        linear: &Linear,
        adapters: &Adapters<'_>,
        fused: Fused<'_>,
    ) -> HiddenStates {
        let mut x = self.own_tokens(x);
        let [gate, residual] = [fused.gate, fused.residual].map(|x| x.map(|x| self.own_tokens(x)));
        let fused = Fused { gate: gate.as_ref(), residual: residual.as_ref(), ..fused };
        let fused_norm = fused.norm.filter(|norm| self.shrink_takes(norm, adapters, &x));
        if let (Some(norm), None) = (fused.norm, fused_norm) {
            x = self.run_norm(&x, norm, AroundNorm::default());
        }
        let shrunk = self.lora_shrink(adapters, &x, fused_norm, None);
        let dtype = if fused.f32_output { Dtype::F32 } else { self.dtype };
        let out = self.output(x.count(), fused.output_width(linear), dtype);
        let inputs = Inputs { x: &x, norm: fused_norm, extra: Extra::Adapters(&shrunk) };
        let [epilogue, after_base] = [optional_address(&linear.bias), 0].map(|bias| Epilogue::of(&fused, bias, &out));
        if suits_fused(linear, &out) && self.can_fuse(&linear.parts, inputs, epilogue.is_gated()) {
            // So that no longer step waits for it.
            self.kernels.prepare(&self.expand_module(adapters, &after_base).0);
            self.fused_linear(&linear.parts, inputs, epilogue);
            return out;
        }
        let f32_output = fused.f32_output || x.count() <= MOST_IN_F32;
        let base = self.run_linear(&x, linear, Fused { norm: fused_norm, f32_output, ..Fused::default() });
        self.lora_expand(&shrunk, &base, after_base, &out);
        out
    }

    /// `matmul` is the base model's, which has this many `outputs`. The epilogue is that of `out`.
    pub(super) fn finish_adapted_projection(
        &self,
        shrunk: &Shrunk<'_>,
        outputs: usize,
        matmul: impl FnOnce(Epilogue, &HiddenStates),
        epilogue: Epilogue,
        out: &HiddenStates,
    ) {
        let is_in_place = out.dtype() == Dtype::F32 && out.width() == outputs;
        let base = if is_in_place { out.clone() } else { self.output(out.count(), outputs, Dtype::F32) };
        matmul(Epilogue::of(&Fused { f32_output: true, ..Fused::default() }, 0, &base), &base);
        self.lora_expand(shrunk, &base, epilogue, out);
    }

    /// It multiplies by the norm's weights before it divides by the RMS, which could overflow f16.
    fn shrink_takes(&self, norm: &Norm, adapters: &Adapters<'_>, x: &HiddenStates) -> bool {
        is_aligned_rms(norm) && self.dtype == Dtype::Bf16 && self.shrinks_on_tensor_cores(adapters, x)
    }

    fn shrinks_on_tensor_cores(&self, adapters: &Adapters<'_>, x: &HiddenStates) -> bool {
        adapters.set.iter().all(|lora| self.suits_tensor_cores(&lora.down, Rows::of(x)))
    }

    /// With `assignments`, `x` has a row for each of them or for each token.
    pub(super) fn lora_shrink<'a>(
        &self,
        adapters: &'a Adapters<'a>,
        x: &HiddenStates,
        norm: Option<&Norm>,
        assignments: Option<Assignments<'_>>,
    ) -> Shrunk<'a> {
        let rows = assignments.map_or(x.count(), |it| it.experts.size());
        let grouping = assignments.and_then(|it| it.grouping);
        let tiles = assignments.map_or(rows.div_ceil(TILE_SIZE), |_| grouping.map_or(rows, |it| it.tiles.dim(0)));
        let ranks = adapters.set.iter().map(|lora| lora.down.rows()).max().unwrap_or(0);
        // The columns are split so that a few tiles still fill the GPU.
        let filling = (2 * self.gpu.multiprocessors).div_ceil(tiles * ranks.div_ceil(BLOCK_RANKS));
        let most_splits = if rows <= TILE_SIZE { filling } else { filling.min(SPLIT_BATCH) };
        let split_columns = x.width().div_ceil(most_splits).next_multiple_of(ROUND_COLUMNS);
        let splits = x.width().div_ceil(split_columns);
        let low = self.scratch(&[splits, rows, (ranks + 1).next_multiple_of(4)], Dtype::F32);
        let tables = self.adapter_tables(adapters.set);
        let layout = LoraLayout {
            tables: tables.each_ref().map(address),
            slots: adapters.slots,
            low: address(&low),
            experts: assignments.map_or(0, |it| address(it.experts)),
            grouping: grouping.map_or([0; 2], |it| [&it.tiles, &it.order].map(address)),
            slot_count: tables[0].dim(0) as u32,
            span_count: tables[1].dim(0) as u32,
            rows: rows as u32,
            top_k: assignments.map_or(1, |it| it.experts.dim(1)) as u32,
            inputs: x.width() as u32,
            splits: splits as u32,
            pitch: low.dim(2) as u32,
            padding: 0,
        };
        let on_tensor_cores = self.shrinks_on_tensor_cores(adapters, x);
        let name = if on_tensor_cores { c"lora_shrink" } else { c"plain_lora_shrink" };
        let grid = [splits * ranks.div_ceil(BLOCK_RANKS), tiles, layout.most_groups(adapters, false, TILE_SIZE)];
        let launch = self.kernels.get(&for_format("lora_shrink.cu", &adapters.set[0].down), name).over(grid, THREADS);
        let launch = launch.with(layout).with(Rows::of(x)).with_int(rows / x.count()).with_int(split_columns);
        let launch = if on_tensor_cores { launch.with(norm.map_or(0, |norm| address(&norm.weight))) } else { launch };
        // SAFETY: `Ops` has checked every adapter against the matmul, and `low` has room for the widest.
        unsafe { self.launch(launch) };
        Shrunk { adapters, layout, ranks, tiles, eps: norm.map(|norm| norm.eps), _low: low }
    }

    /// `base` has the base model's results for each row. The epilogue is that of `out`, which may be `base` itself.
    fn lora_expand(&self, shrunk: &Shrunk<'_>, base: &HiddenStates, epilogue: Epilogue, out: &HiddenStates) {
        let Shrunk { adapters, layout, tiles, eps, .. } = *shrunk;
        let Rows { data, stride } = Rows::of(base);
        let base = BaseResults { data, stride: stride as u32, is_f32: (base.dtype() == Dtype::F32).into() };
        let (module, run) = self.expand_module(adapters, &epilogue);
        let grid =
            [out.width().div_ceil(run * THREADS), tiles, layout.most_groups(adapters, true, EXPANDED_GROUP_SIZE)];
        let launch = self.kernels.get(&module, c"lora_expand").over(grid, THREADS).with(layout);
        let launch = launch.with(base).with_int(eps.is_some()).with(eps.unwrap_or(0.0)).with(epilogue);
        // SAFETY: each adapter's spans cover the columns of `base`, which has a row for each of `out`.
        unsafe { self.launch(launch) };
    }

    /// With the columns that a thread takes.
    fn expand_module(&self, adapters: &Adapters<'_>, epilogue: &Epilogue) -> (Module, usize) {
        let are_aligned = self.dtype != Dtype::F32 && adapters.set.iter().all(has_aligned_spans);
        let run = if are_aligned && epilogue.takes_runs(4) { 4 } else { 1 };
        (epilogue.specialize_fully(for_format("lora_expand.cu", &adapters.set[0].down)).with("RUN", run), run)
    }
}

/// Whether its B matrices can be read four columns at a time.
fn has_aligned_spans(lora: &Lora) -> bool {
    lora.spans.iter().all(|span| span.outputs.end.is_multiple_of(4) && optional_address(&span.up).is_multiple_of(8))
}

/// Whether the adapters are as `cpp/cuda/fused_adapters.cuh` asks.
fn suits_fused(linear: &Linear, out: &HiddenStates) -> bool {
    let is_plain = |lora: &Lora| lora.scale.is_none() && lora.bias.is_none() && has_aligned_spans(lora);
    let mut widths = linear.parts.iter().map(Matrix::rows).chain([out.width()]);
    linear.lora.iter().all(is_plain) && widths.all(|width| width.is_multiple_of(4))
}

impl LoraLayout {
    /// In one tile, with up to `size` rows in a group. Those of the base model count only `with_base`.
    fn most_groups(&self, adapters: &Adapters<'_>, with_base: bool, size: usize) -> usize {
        let is_alone = self.experts != 0 && self.grouping[0] == 0;
        let rows = if is_alone { 1 } else { TILE_SIZE.min(self.rows as usize) };
        let in_tile = if self.experts == 0 { adapters.tile_kinds.min(rows) } else { rows };
        let kinds = in_tile.min(adapters.count + usize::from(with_base && adapters.has_base));
        kinds + (rows - kinds) / size
    }
}
