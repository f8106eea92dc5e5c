//! Matmuls of quantised weights with tens or hundreds of tokens, or with experts, on Hopper.

use std::slice;

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::{
    device::Cuda,
    format::{Format, bits, for_format},
    kernels::Module,
    layout::{self, Epilogue, Rows},
    matmul::by_part,
    memory::address,
};
use crate::{HiddenStates, Linear, Matrix, Norm};

/// The most tokens in a job.
const TILE_SIZES: [usize; 3] = [32, 64, 128];
/// These three are as in `cpp/cuda/hopper_matmul.cu`. The last is for its scales and biases, and for alignment.
const ROWS: usize = 192;
pub const STEP: usize = 128;
const FIXED_SHARED_BYTES: usize = 4 * ROWS * 36 + 1024;
/// About what starting and finishing a job costs, in steps.
const JOB_OVERHEAD: usize = 3;

/// `HopperMatmul` in `cpp/cuda/hopper_matmul.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HopperMatmul {
    matrix: layout::Matrix,
    arranged: u64,
    out: u64,
    /// Tiles and order.
    grouping: [u64; 2],
    tokens: u32,
    out_stride: u32,
    tile_count: u32,
    splits: u32,
    split_steps: u32,
    swiglu: u32,
}

/// Assignments in order of expert, cut into tiles.
pub struct Grouping {
    pub order: Array,
    pub tiles: Array,
    pub tile_size: usize,
}

/// Inputs in the layout that the kernel reads.
pub struct Arranged<'a> {
    array: Array,
    tokens: usize,
    tile_size: usize,
    grouping: Option<&'a Grouping>,
}

/// For about this many tokens.
pub fn tile_size(tokens: usize) -> usize {
    TILE_SIZES.into_iter().find(|&size| tokens <= size).unwrap_or(128)
}

impl Cuda {
    /// Given that the matrices suit tensor cores at all. They must read their inputs in the same order.
    pub(super) fn suits_hopper(&self, parts: &[Matrix]) -> bool {
        let suits = |part: &Matrix| is_readable(part) && bits(part) == bits(&parts[0]);
        self.gpu.is_hopper() && self.dtype != Dtype::F32 && parts.iter().all(suits)
    }

    pub(super) fn prepare_hopper_matmuls(&self, matrix: &Matrix) {
        let inputs = for_hopper("hopper_inputs.cu", matrix);
        if self.suits_hopper(slice::from_ref(matrix)) && self.formats.borrow_mut().insert(inputs.clone()) {
            self.kernels.prepare(&inputs);
            TILE_SIZES.into_iter().for_each(|size| self.kernels.prepare(&self.hopper_module(matrix, size).0));
        }
    }

    /// `norm` is an RMS norm with no bias, whose weights are aligned.
    pub(super) fn arrange_tokens(&self, x: &HiddenStates, norm: Option<&Norm>, matrix: &Matrix) -> Arranged<'static> {
        let tokens = x.count();
        let steps = x.width().div_ceil(STEP);
        let tile_size = tile_size(tokens);
        let array = self.scratch(&[tokens.div_ceil(tile_size), tile_size, steps * STEP], self.dtype);
        let (norm_weight, eps) = norm.map_or((0, 0.0), |norm| (address(&norm.weight), norm.eps));
        let kernel = self.kernels.get(&for_hopper("hopper_inputs.cu", matrix), c"arrange_tokens");
        let launch = kernel.over([tokens, (4 * steps).div_ceil(128), 1], 128).with(Rows::of(x)).with_int(steps);
        let launch = launch.with_int(tile_size).with(norm_weight).with(eps).with(address(&array));
        // SAFETY: the rows of `x` are aligned, and `array` has whole tiles and steps of them.
        unsafe { self.launch(launch.with_int(x.width())) };
        Arranged { array, tokens, tile_size, grouping: None }
    }

    /// Assignment `i` reads row `i / top_k` of `x`.
    pub(super) fn arrange_assignments<'a>(
        &self,
        x: &HiddenStates,
        top_k: usize,
        grouping: &'a Grouping,
        matrix: &Matrix,
    ) -> Arranged<'a> {
        let Grouping { order, tiles, tile_size } = grouping;
        let steps = x.width().div_ceil(STEP);
        let array = self.scratch(&[tiles.dim(0), *tile_size, steps * STEP], self.dtype);
        let kernel = self.kernels.get(&for_hopper("hopper_inputs.cu", matrix), c"arrange_assignments");
        let launch = kernel.over([tiles.dim(0), (tile_size * steps).div_ceil(256), 1], 256).with(Rows::of(x));
        let launch = launch.with_int(steps).with_int(*tile_size).with(address(tiles)).with(address(order));
        // SAFETY: as for tokens, and the grouping is of `top_k` assignments for each row of `x`.
        unsafe { self.launch(launch.with_int(top_k).with(address(&array)).with_int(x.width())) };
        Arranged { array, tokens: order.size(), tile_size: *tile_size, grouping: Some(grouping) }
    }

    /// The epilogue is that of `out`.
    pub(super) fn hopper_linear(&self, inputs: &Arranged<'_>, linear: &Linear, epilogue: Epilogue, out: &HiddenStates) {
        let steps = linear.inputs().div_ceil(STEP);
        let split_steps = if inputs.grouping.is_some() { steps } else { self.split_steps(inputs, linear) };
        let splits = steps.div_ceil(split_steps);
        match &linear.parts[..] {
            [whole] if splits == 1 && (epilogue.is_bare_f32() || epilogue.is_bare_swiglu()) => {
                self.hopper_matmul(inputs, whole, steps, out);
            }
            _ => {
                let partials = self.output(splits * inputs.tokens, linear.outputs(), Dtype::F32);
                for (part, columns) in by_part(linear, &partials) {
                    self.hopper_matmul(inputs, part, split_steps, &columns);
                }
                self.finish_splits(&partials, epilogue, out);
            }
        }
    }

    /// An f32 `out` takes the bare results, with a block of rows for each split. Any other takes SwiGLU of them.
    pub(super) fn hopper_matmul(&self, inputs: &Arranged<'_>, matrix: &Matrix, split_steps: usize, out: &HiddenStates) {
        let tile_count = inputs.array.dim(0);
        let splits = matrix.columns().div_ceil(STEP * split_steps);
        let matmul = HopperMatmul {
            matrix: layout::Matrix::of(matrix),
            arranged: address(&inputs.array),
            out: Rows::of(out).data,
            grouping: inputs.grouping.map_or([0; 2], |it| [&it.tiles, &it.order].map(address)),
            tokens: inputs.tokens as u32,
            out_stride: Rows::of(out).stride as u32,
            tile_count: tile_count as u32,
            splits: splits as u32,
            split_steps: split_steps as u32,
            swiglu: (out.dtype() != Dtype::F32).into(),
        };
        let blocks = (matrix.rows().div_ceil(ROWS) * splits * tile_count).min(self.gpu.multiprocessors);
        let (module, shared_bytes) = self.hopper_module(matrix, inputs.tile_size);
        let launch = self.kernels.get(&module, c"hopper_matmul").over([blocks, 1, 1], 512).shared_bytes(shared_bytes);
        // SAFETY: the kernel is compiled for this format, and `out` has the results' shape.
        unsafe { self.launch(launch.with(matmul)) };
    }

    /// The columns are split so that a short matrix still fills the GPU.
    fn split_steps(&self, inputs: &Arranged<'_>, linear: &Linear) -> usize {
        let steps = linear.inputs().div_ceil(STEP);
        let jobs = linear.parts[0].rows().div_ceil(ROWS) * inputs.array.dim(0);
        let unit = if linear.parts.iter().any(|part| copied_columns(part) > STEP) { 2 } else { 1 };
        let duration = |&length: &usize| {
            let splits = steps.div_ceil(length);
            (jobs * splits).div_ceil(self.gpu.multiprocessors) * (length + JOB_OVERHEAD) + splits / 2
        };
        let lengths = (1..=16).map(|splits| steps.div_ceil(splits).next_multiple_of(unit));
        // Once the GPU is full, the partial results would cost more than the evener waves save.
        lengths.take(if jobs >= self.gpu.multiprocessors { 1 } else { 16 }).min_by_key(duration).unwrap_or(steps)
    }

    /// With its shared memory.
    fn hopper_module(&self, matrix: &Matrix, tile_size: usize) -> (Module, usize) {
        let stage_bytes = STEP * (2 * tile_size + ROWS * bits(matrix) / 8);
        // A little is left for the kernel's barriers, and for the small kernels that run just before and after it.
        let stages = ((self.gpu.shared_bytes - FIXED_SHARED_BYTES - 2560) / stage_bytes).min(8);
        let module = for_hopper("hopper_matmul.cu", matrix).with("TOKENS", tile_size).with("STAGES", stages);
        (module, FIXED_SHARED_BYTES + stages * stage_bytes)
    }
}

/// A source file, compiled for the matrix's format and for how its rows end.
fn for_hopper(file: &'static str, matrix: &Matrix) -> Module {
    for_format(file, matrix).with("RAGGED", is_ragged(matrix).into())
}

fn is_readable(matrix: &Matrix) -> bool {
    let format = Format::of(matrix);
    // Weights are copied 16 bytes at a time.
    let has_whole_units = (matrix.columns() * format.bits).is_multiple_of(128);
    // The ragged kernel has not been timed against `tiled_matmul` and cuBLASLt. Experts lack the second of those.
    let is_left_out = is_ragged(matrix) && format.is_paired() && matrix.count() == 1;
    format.bits > 0 && has_whole_units && (2 * STEP).is_multiple_of(copied_columns(matrix)) && !is_left_out
}

fn is_ragged(matrix: &Matrix) -> bool {
    !matrix.columns().is_multiple_of(STEP.max(copied_columns(matrix)))
}

/// The fewest columns whose scales are copied together. A job starts on a multiple of them.
fn copied_columns(matrix: &Matrix) -> usize {
    let format = Format::of(matrix);
    if format.is_paired() { 2 * format.group } else { format.record_columns() }
}
