//! How `fused_linear` divides a matrix among blocks and warps. The figures are the best of a search on an H200.

use super::{
    format::{Format, Kind},
    gpu::Gpu,
    kernels::{Module, OVERLAPPING_SHARED_BYTES},
};

/// The matrix instruction has this many columns.
const RUN_TOKENS: usize = 8;
/// In a block. Experts may have more, in more blocks.
pub const MOST_TOKENS: usize = 2 * RUN_TOKENS;
/// The driver keeps so much of a multiprocessor's shared memory for each block, and the kernel declares a little.
const RESERVED_BYTES: usize = 1536;
const ADAPTER_WARPS: usize = 2;
/// With more assignments, the blocks cannot all run at once.
const FEW_ASSIGNMENTS: usize = 16;

/// What the choice depends on.
#[derive(Clone, Copy)]
pub struct Problem {
    pub gpu: Gpu,
    pub format: Format,
    pub is_bf16: bool,
    pub rows: usize,
    pub columns: usize,
    /// Of one row.
    pub affine_bytes: usize,
    pub is_normed: bool,
    pub tokens: usize,
    /// Zero without experts.
    pub assignments: usize,
    /// `RANKS` in `cpp/cuda/fused_adapters.cuh`, or zero without adapters.
    pub ranks: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    /// The most that a block takes.
    tokens: usize,
    /// Of 16 rows, in a block.
    pub tiles: usize,
    warps: usize,
    /// Beside those.
    adapter_warps: usize,
    /// The tiles that a warp keeps in flight.
    depth: usize,
    /// The blocks that a multiprocessor must have room for.
    resident: usize,
    scales_sums: bool,
}

impl Tiling {
    pub fn define(self, module: Module) -> Module {
        let module = module.with("TOKENS", self.tokens).with("TILES", self.tiles).with("WARPS", self.warps);
        let module = module.with("ADAPTER_WARPS", self.adapter_warps).with("DEPTH", self.depth);
        module.with("RESIDENT", self.resident).with("SCALES_SUMS", self.scales_sums.into())
    }

    pub fn threads(self) -> usize {
        32 * (self.warps + self.adapter_warps)
    }
}

impl Problem {
    /// The kernel is compiled for up to each of these, in ascending order.
    pub fn token_counts(&self) -> impl Iterator<Item = usize> {
        let most = if self.assignments > 0 { RUN_TOKENS } else { MOST_TOKENS };
        self.scaled_run()
            .filter(|&tokens| tokens < RUN_TOKENS)
            .into_iter()
            .chain((RUN_TOKENS..=most).step_by(RUN_TOKENS))
    }

    /// None if there are too many tokens, or the scales of a tile do not fit in shared memory.
    pub fn tiling(&self) -> Option<Tiling> {
        // An expert's assignments go to as many blocks as they need.
        let wanted = if self.assignments > 0 { self.tokens.min(RUN_TOKENS) } else { self.tokens };
        let tokens = self.token_counts().find(|&most| wanted <= most)?;
        let scales_sums = self.scaled_run().is_some_and(|run| tokens <= run || run == RUN_TOKENS);
        let [tiles, resident, warps] = self.division();
        let steps = self.columns.div_ceil(self.step());
        // With the fewest idle in the last round.
        let warps = steps.div_ceil(steps.div_ceil(warps));
        let adapter_warps = if self.ranks == 0 { 0 } else { ADAPTER_WARPS };
        let fitting = |tiles: usize, room: usize| {
            let deepest = self.depth(tiles, warps * resident, resident).min(tiles * steps.div_ceil(warps));
            let tiling = |depth| Tiling { tokens, tiles, warps, adapter_warps, depth, resident, scales_sums };
            let mut tilings = (deepest.min(tiles).min(2)..=deepest).rev().map(tiling);
            tilings.find(|&tiling| self.shared_bytes(tiling) + RESERVED_BYTES <= room)
        };
        let rooms = [self.gpu.shared_bytes.min(OVERLAPPING_SHARED_BYTES) / resident, self.gpu.shared_bytes];
        (1..=tiles).rev().find_map(|tiles| rooms.into_iter().find_map(|room| fitting(tiles, room)))
    }

    /// At least the size of `Shared` in `cpp/cuda/fused_linear.cu`, and of any norm's weights.
    pub fn shared_bytes(&self, Tiling { tokens, tiles, warps, depth, .. }: Tiling) -> usize {
        let rows = 16 * tiles;
        let ring = depth * self.tile_bytes() + depth.div_ceil(tiles) * tokens * 2 * self.step();
        let sums = 4 * tokens * (rows + 4);
        let affines =
            if self.format.is_paired() { self.affine_bytes.next_multiple_of(32) + 16 } else { self.affine_bytes + 96 };
        let adapters = if self.ranks > 0 { 4 * tokens * (self.ranks + rows) } else { 0 };
        let norm = if self.is_normed { 2 * self.columns.next_multiple_of(self.step()) } else { 0 };
        warps * ring.max(sums) + rows * affines + adapters + norm
    }

    /// `RUN_TOKENS` in `cpp/cuda/fused_sums.cuh` with scaled sums, if those can be had and are quicker than unpacking.
    fn scaled_run(&self) -> Option<usize> {
        match self.format {
            format if !self.gpu.is_hopper() || format.is_paired() && self.is_bf16 => None,
            Format { kind: Kind::Fp8ByRow, .. } => Some(RUN_TOKENS),
            // Small floats are quick to unpack, so they keep one arithmetic for every number of tokens.
            Format { kind: Kind::Fp8 | Kind::Mxfp4, group: ..128, .. } => None,
            Format { bits: 4 | 8, group: group @ 32.., .. } => Some((group / 16).min(RUN_TOKENS)),
            _ => None,
        }
    }

    /// A block's tiles, the blocks on a multiprocessor, and a block's warps. All the blocks run at once where they can,
    /// since a later wave starts with no weights on their way.
    ///
    /// The warps set the order of each sum. Up to [`MOST_TOKENS`] they do not depend on the tokens, so neither do
    /// the results.
    fn division(&self) -> [usize; 3] {
        let is_dense = self.format.bits == 0;
        let each = (self.rows * self.assignments.max(1)).div_ceil(16 * self.gpu.multiprocessors);
        let half = each.div_ceil(2);
        let is_short = self.columns <= 8 * self.step();
        match (self.assignments, each) {
            (1..=FEW_ASSIGNMENTS, _) => [half.min(6), 2, 8],
            (1.., _) if is_dense => [6, 2, 8],
            (1.., _) if self.tokens > MOST_TOKENS => [4, 6, 2],
            (1.., _) if is_short => [8, 3, 8],
            (1.., _) => [6, 2, 8],
            // The others need more shared memory for each warp, or more registers.
            (_, 1) if !is_dense && self.ranks == 0 => [each, 1, 16],
            (_, 2) if (1..=4).contains(&self.format.bits) && self.ranks == 0 => [each, 1, 16],
            (_, 3) if is_dense && self.columns > 1024 => [each, 1, 8],
            (_, ..=3) => [each, 1, 12],
            (_, 4..=6) => [each, 1, 8],
            _ if is_dense => [half.min(6), 2, 8],
            (_, 7..=12) => [half, 2, 24 / half],
            _ => [4, 2, 8],
        }
    }

    /// For this many warps on a multiprocessor. More weights in flight would only hold up the loads of the inputs.
    fn depth(&self, tiles: usize, warps: usize, resident: usize) -> usize {
        let kibibytes: usize = match (self.format.bits, resident) {
            // This leaves room for the blocks of attention to start beside a small model's.
            (0, _) if self.is_normed && tiles <= 2 => 48,
            (0, _) => 104,
            _ if self.assignments > FEW_ASSIGNMENTS => 64,
            (..=4, 1) => 32,
            (..=4, 2) | (_, 1) => 48,
            _ => 64,
        };
        let each = warps * self.tile_bytes();
        ((1024 * kibibytes + each / 2) / each).clamp(2, 8)
    }

    /// The columns that a warp takes at a time.
    fn step(&self) -> usize {
        if self.format.bits == 0 { 32 } else { 128 }
    }

    /// Of one step.
    fn tile_bytes(&self) -> usize {
        2 * self.step() * if self.format.bits == 0 { 16 } else { self.format.bits }
    }
}
