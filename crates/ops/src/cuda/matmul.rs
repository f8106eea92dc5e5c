//! The kernels that multiply by weights, and the shapes of their grids.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Dtype;

use super::{
    blas::Gemm,
    device::Cuda,
    format::{bits, for_format},
    kernels::Module,
    layout::{self, Rows},
    memory::address,
};
use crate::{HiddenStates, Linear, Matrix};

/// The tokens in a block of `tiled_matmul`.
const TILE_SIZES: [usize; 3] = [16, 32, 64];
const TILE_ROWS: usize = 128;
const PLAIN_TILE_SIZE: usize = 8;
/// A vocabulary's matrix is dequantised in pieces of this size.
const DEQUANTIZED_BYTES: usize = 256 << 20;

/// `Matmul` in `cpp/cuda/matmul.cuh`, after its matrix.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operands {
    pub x: Rows,
    pub out: u64,
    pub tiles: u64,
    pub order: u64,
    pub tokens: u32,
    pub out_stride: u32,
    pub top_k: u32,
    pub splits: u32,
    pub x_head: u32,
    pub out_head: u32,
}

impl Operands {
    /// `out` is in f32.
    pub fn new(x: &HiddenStates, out: &HiddenStates) -> Self {
        let tokens = x.count() as u32;
        let out = Rows::of(out);
        Self {
            x: Rows::of(x),
            out: out.data,
            tokens,
            out_stride: out.stride as u32,
            top_k: 1,
            splits: 1,
            ..Self::zeroed()
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matmul(layout::Matrix, Operands);

/// The columns of `matmul_out` that each part of the layer writes.
pub fn by_part<'a>(linear: &'a Linear, matmul_out: &HiddenStates) -> impl Iterator<Item = (&'a Matrix, HiddenStates)> {
    linear.parts.iter().scan(matmul_out.clone(), |rest, part| {
        let columns;
        [columns, *rest] = rest.split([part.rows(), rest.width() - part.rows()]);
        Some((part, columns))
    })
}

impl Cuda {
    /// Whether the tensor-core kernels can read both operands. If not, a 16-bit model notes a fallback.
    pub(super) fn suits_tensor_cores(&self, matrix: &Matrix, x: Rows) -> bool {
        let is_aligned = matrix.columns().is_multiple_of(8) && layout::Matrix::of(matrix).is_aligned();
        let suits = is_aligned && x.are_aligned();
        if self.dtype != Dtype::F32 && !suits {
            self.note_fallback(format!("a {}x{} matmul over rows {} apart", matrix.rows(), matrix.columns(), x.stride));
        }
        self.dtype != Dtype::F32 && suits
    }

    /// The block size for about this many tokens, which also chooses the kernel.
    pub(super) fn tile_size(&self, on_tensor_cores: bool, tokens: usize) -> usize {
        let fitting = TILE_SIZES.into_iter().find(|&size| tokens <= size).unwrap_or(64);
        if on_tensor_cores { fitting } else { PLAIN_TILE_SIZE }
    }

    /// Into how many parts to split the columns, so that a short matrix still fills the GPU.
    pub(super) fn splits(&self, matrix: &Matrix, tile_size: usize, tiles: usize) -> usize {
        let blocks = matrix.rows().div_ceil(TILE_ROWS) * tiles;
        let most = if tile_size == PLAIN_TILE_SIZE { 1 } else { matrix.columns().div_ceil(256).min(16) };
        (3 * self.gpu.multiprocessors / blocks).clamp(1, most)
    }

    /// Compiles what other batch sizes will need for this matrix, so that no request waits for it.
    pub(super) fn prepare_matmuls(&self, matrix: &Matrix) {
        let plain = for_format("matrix.cu", matrix);
        if self.formats.borrow_mut().insert(plain.clone()) {
            self.kernels.prepare(&plain);
            for size in TILE_SIZES.into_iter().filter(|_| self.dtype != Dtype::F32) {
                self.kernels.prepare(&tiled_module(matrix, size));
            }
        }
        self.prepare_hopper_matmuls(matrix);
    }

    /// A bare matmul in f32, over this many tiles of tokens and heads.
    pub(super) fn matmul(&self, matrix: &Matrix, operands: Operands, tile_size: usize, tiles: usize, heads: usize) {
        let depth = heads * operands.splits as usize;
        let launch = if tile_size == PLAIN_TILE_SIZE {
            let kernel = self.kernels.get(&for_format("matrix.cu", matrix), c"plain_matmul");
            kernel.over([matrix.rows().div_ceil(4), tiles, depth], 128)
        } else {
            let kernel = self.kernels.get(&tiled_module(matrix, tile_size), c"tiled_matmul");
            // Three stages, of 64 or 128 columns.
            let staged = 3 * tile_size * if bits(matrix) == 0 { 128 } else { 256 };
            kernel.over([matrix.rows().div_ceil(TILE_ROWS), tiles, depth], 128).shared_bytes(staged)
        };
        let launch = launch.with(Matmul(layout::Matrix::of(matrix), operands));
        // SAFETY: the kernel is compiled for this format, and the operands are arrays of the matrix's width and height.
        unsafe { self.launch(launch) };
    }

    /// `out = scale * x Wᵀ + residual`, by cuBLASLt.
    pub(super) fn cublas_matmul(
        &self,
        matrix: &Matrix,
        x: &HiddenStates,
        scale: f32,
        residual: Option<&HiddenStates>,
        out: &HiddenStates,
    ) {
        let rows = matrix.rows();
        let columns = matrix.columns();
        let stored = layout::Matrix::of(matrix);
        let piece_rows = if bits(matrix) == 0 {
            rows
        } else {
            (DEQUANTIZED_BYTES / (columns * self.dtype.size())).next_multiple_of(256)
        };
        for first in (0..rows).step_by(piece_rows) {
            let rows = piece_rows.min(rows - first);
            let dequantized = (bits(matrix) > 0).then(|| {
                let piece = self.scratch(&[rows, columns], self.dtype);
                let octets = rows * columns / 8;
                let launch = self
                    .kernels
                    .get(&for_format("matrix.cu", matrix), c"dequantize")
                    .over([octets.div_ceil(1024), 1, 1], 256);
                let launch = launch.with(stored).with(first * columns / 8).with_int(octets).with(address(&piece));
                // SAFETY: `piece` has room for these rows of the matrix.
                unsafe { self.launch(launch) };
                piece
            });
            let from_first = |x: &HiddenStates| Rows::of(&x.split([first, x.width() - first])[1]);
            let gemm = Gemm {
                weights: dequantized.as_ref().map_or(stored.words, address),
                x: Rows::of(x),
                residual: residual.map(from_first).unwrap_or_default(),
                out: from_first(out),
                scale,
                tokens: x.count(),
                rows,
                columns,
                out_dtype: out.dtype(),
                is_fp8: false,
            };
            // SAFETY: the sizes are those of the arrays, whose memory only later work on this stream can reuse.
            self.enqueue(unsafe { self.blas.prepare(gemm, self.gpu.stream) });
        }
    }
}

fn tiled_module(matrix: &Matrix, tile_size: usize) -> Module {
    for_format("tiled_matmul.cu", matrix).with("TOKENS", tile_size)
}
