//! How `fused_linear` divides a matrix among blocks and warps. Hopper's figures are the best of a search on an H200.

use super::{
    format::{Format, Kind},
    gpu::Gpu,
    kernels::Module,
};
use crate::Matrix;

/// The matrix instruction has this many columns.
pub const MOST_TOKENS: usize = 8;
const MOST_COLUMNS: usize = 20480;
/// Of one row. The scales and biases of a block's rows must fit in shared memory.
const MOST_AFFINE_BYTES: usize = 2560;
/// A kernel may declare 48 KiB of shared memory.
const MOST_DECLARED_BYTES: usize = 47 << 10;
/// On a multiprocessor, at 80 registers a thread.
const RESIDENT_WARPS: usize = 24;

#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    /// Of 16 rows, in a block.
    pub tiles: usize,
    pub warps: usize,
    /// The steps of weights that a warp keeps in flight.
    depth: usize,
    /// The blocks that a multiprocessor must have registers for.
    resident: usize,
    scales_sums: bool,
}

/// What the choice depends on.
pub struct Problem {
    gpu: Gpu,
    format: Format,
    columns: usize,
    /// Tiles of 16 rows, with as many experts as a token usually has.
    tiles: usize,
    /// Of one row.
    affine_bytes: usize,
}

impl Tiling {
    pub fn define(self, module: Module) -> Module {
        let module = module.with("WARPS", self.warps).with("TILES", self.tiles).with("DEPTH", self.depth);
        module.with("RESIDENT", self.resident).with("SCALES_SUMS", self.scales_sums.into())
    }
}

impl Problem {
    pub fn new(gpu: Gpu, matrix: &Matrix) -> Self {
        Self {
            gpu,
            format: Format::of(matrix),
            columns: matrix.columns(),
            tiles: (matrix.rows() * matrix.count().min(8)).div_ceil(16),
            affine_bytes: matrix.arrays()[1..].iter().map(|array| array.dim(-1) * array.dtype().size()).sum(),
        }
    }

    /// Every block copies all the inputs to shared memory, so with more tokens another kernel is faster. `has_fp8` says
    /// that FP8 matrices have one that multiplies in FP8.
    pub fn suits(&self, tokens: usize, has_fp8: bool) -> bool {
        let most_inputs = match self.format {
            Format { bits: 0, .. } if tokens <= 4 => 32768,
            Format { bits: 0, .. } => 16384,
            Format { kind: Kind::Fp8ByRow, .. } if has_fp8 => 16384,
            _ if self.gpu.is_hopper() && self.tiles_each() == 1 => 32768,
            _ => 24576,
        };
        let fits = self.columns <= MOST_COLUMNS && self.affine_bytes <= MOST_AFFINE_BYTES;
        fits && tokens <= MOST_TOKENS && tokens * self.columns <= most_inputs
    }

    /// The columns that a warp takes at a time.
    pub fn step(&self) -> usize {
        if self.format.bits == 0 { 32 } else { 128 }
    }

    /// There are at most two for a matrix: that of one token, and that of [`MOST_TOKENS`].
    pub fn tiling(&self, tokens: usize) -> Tiling {
        let special = match self.most_with_scaled_sums() {
            0 => None,
            most if tokens <= most => self.for_few_tokens().or_else(|| self.for_several_tokens()),
            _ => self.for_several_tokens(),
        };
        special.unwrap_or_else(|| self.general())
    }

    /// `MOST_TOKENS` in `cpp/cuda/fused_inputs.cuh`, or zero where sums cannot be scaled.
    fn most_with_scaled_sums(&self) -> usize {
        match self.format {
            _ if !self.gpu.is_hopper() => 0,
            Format { kind: Kind::Fp8ByRow, .. } => MOST_TOKENS,
            Format { bits: 4 | 8, group: group @ 32.., .. } => (group / 16).min(MOST_TOKENS),
            _ => 0,
        }
    }

    fn general(&self) -> Tiling {
        let is_dense = self.format.bits == 0;
        // With short rows, a block takes twice as many so that it has enough work.
        let tiles = if !is_dense && self.columns <= 2048 && self.tiles >= 768 { 2 } else { 1 };
        let wanted = (32 * self.gpu.multiprocessors * tiles).div_ceil(self.tiles).clamp(4, 8);
        let warps = self.evened(wanted).max(self.columns.div_ceil(2048));
        Tiling { tiles, warps, depth: if is_dense { 16 } else { 4 / tiles }, resident: 1, scales_sums: false }
    }

    /// All the blocks run at once where they can, since a later wave would start with no weights on their way.
    fn for_few_tokens(&self) -> Option<Tiling> {
        let tiling = |tiles, warps, depth, resident| Tiling { tiles, warps, depth, resident, scales_sums: true };
        // Tiles that share their inputs save instructions, unless the rows are long.
        let several = match (self.format.bits, self.tiles_each()) {
            _ if self.columns > 4096 => None,
            (_, 2) => Some(tiling(2, self.evened(16), 2, 1)),
            (4, 3) => Some(tiling(3, self.evened(8), 2, 2)),
            (8, 3) => Some(tiling(2, self.evened(8), 2, 2)),
            (4, 9..) => Some(tiling(3, self.evened(4), 2, 4)),
            _ => None,
        };
        let fewest = if self.format.bits == 4 { 3 } else { 8 };
        let wanted = (RESIDENT_WARPS / self.tiles_each()).max(self.columns.div_ceil(1024)).clamp(fewest, 12);
        let warps = self.evened(wanted);
        let single = tiling(1, warps, 16 / self.format.bits, RESIDENT_WARPS / warps);
        several.into_iter().chain([single]).find(|&tiling| self.fits(tiling))
    }

    /// Each block prepares all the inputs, so with several tokens it must take more rows.
    fn for_several_tokens(&self) -> Option<Tiling> {
        let most_tiles = self.tiles_each().min(if self.format.bits == 4 { 3 } else { 2 });
        let tiling = |tiles: usize| {
            let warps = self.evened(if self.tiles_each() <= tiles { 16 } else { 8 });
            Tiling { tiles, warps, depth: 2, resident: if warps > 8 { 1 } else { 2 }, scales_sums: false }
        };
        (1..=most_tiles).rev().map(tiling).find(|&tiling| self.fits(tiling))
    }

    /// For each multiprocessor.
    fn tiles_each(&self) -> usize {
        self.tiles.div_ceil(self.gpu.multiprocessors)
    }

    /// At most so many warps, with the fewest idle in the last round.
    fn evened(&self, warps: usize) -> usize {
        let steps = self.columns.div_ceil(self.step());
        steps.div_ceil(steps.div_ceil(warps))
    }

    /// Whether what the kernel declares does: scales and biases, the warps' sums, and the sums of the inputs.
    fn fits(&self, Tiling { tiles, warps, .. }: Tiling) -> bool {
        let affines = 16 * tiles * (self.affine_bytes + 96);
        let sums = 4 * MOST_TOKENS * warps * (16 * tiles + 5);
        affines + sums + (self.columns + warps * self.step()) / 4 <= MOST_DECLARED_BYTES
    }
}
