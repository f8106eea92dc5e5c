//! Moving rows of the KV cache, on which copies, trims, exports and imports are built.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Array;

use super::{
    device::Cuda,
    kernels::Module,
    layout::{self, stored_bits},
    memory::address,
};
use crate::{Rope, Storage};

/// The lengths of the lists of `RowCopy`.
const LISTED_ARRAYS: usize = 96;
const LISTED_RUNS: usize = 64;
/// A block copies about this much of each head.
const BLOCK_BYTES: usize = 8192;

/// These three are declared in `cpp/cuda/copies.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ArrayPair {
    pool: u64,
    copy: u64,
    heads: u32,
    row_bytes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Run {
    pool_row: usize,
    copy_row: u32,
    count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowCopy {
    arrays: [ArrayPair; LISTED_ARRAYS],
    runs: [Run; LISTED_RUNS],
    pool_rows: usize,
    copy_rows: usize,
}

impl Cuda {
    pub(super) fn run_read_rows(&self, arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array> {
        let rows = runs.iter().map(Range::len).sum();
        let copy = |array: &&Array| self.allocator.array(&[1, array.dim(1), rows, array.dim(3)], array.dtype());
        let copies: Vec<_> = arrays.iter().map(copy).collect();
        self.copy_rows(arrays, runs, &copies, false);
        copies
    }

    /// Between arrays of the pool, which all have as many rows, and their copies. One launch takes every layer.
    pub(super) fn copy_rows(&self, arrays: &[&Array], runs: &[Range<usize>], copies: &[Array], into_pool: bool) {
        let Some(pool_rows) = arrays.first().map(|array| array.dim(2)) else { return };
        let mut copy_rows = 0;
        let run = |rows: &Range<usize>| {
            assert!(rows.end <= pool_rows, "{rows:?} are outside a pool of {pool_rows} rows");
            let run = Run { pool_row: rows.start, copy_row: copy_rows as u32, count: rows.len() as u32 };
            copy_rows += rows.len();
            run
        };
        let runs: Vec<_> = runs.iter().map(run).collect();
        let pair = |(pool, copy): (&&Array, &Array)| {
            let row_bytes = pool.dim(3) * pool.dtype().size();
            let fits = pool.dim(2) == pool_rows && copy.bytes() == pool.dim(1) * copy_rows * row_bytes;
            assert!(fits, "{copy:?} is not {copy_rows} rows of {pool:?}");
            ArrayPair {
                pool: address(pool),
                copy: address(copy),
                heads: pool.dim(1) as u32,
                row_bytes: row_bytes as u32,
            }
        };
        let pairs: Vec<_> = arrays.iter().zip(copies).map(pair).collect();

        let kernel = self.kernels.get(&Module::new("copies.cu"), c"copy_rows");
        for pairs in pairs.chunks(LISTED_ARRAYS) {
            for runs in runs.chunks(LISTED_RUNS) {
                let mut copy = RowCopy { pool_rows, copy_rows, ..RowCopy::zeroed() };
                copy.arrays[..pairs.len()].copy_from_slice(pairs);
                copy.runs[..runs.len()].copy_from_slice(runs);
                let widest = pairs.iter().map(|pair| pair.row_bytes as usize).max().unwrap_or(0);
                let longest = runs.iter().map(|run| run.count as usize).max().unwrap_or(0);
                let grid = [(widest * longest).div_ceil(BLOCK_BYTES), runs.len(), pairs.len()];
                // SAFETY: the runs lie inside the pool, and the copies hold just as many rows.
                unsafe { self.launch(kernel.clone().over(grid, 256).with(copy).with_int(into_pool)) };
            }
        }
    }

    pub(super) fn run_shift_keys(&self, keys: Storage, rope: &Rope, shift: i32) -> Storage {
        let first = keys.arrays()[0];
        let rows = first.dim(1) * first.dim(2);
        let bits = stored_bits(&keys);
        let mut module = Module::new("shift_keys.cu").with("KV_BITS", bits);
        module = match &keys {
            Storage::Dense(array) => module.with("WIDTH", array.dim(3)).with("GROUP", 32),
            Storage::Quantized(it) => module.with("WIDTH", it.scales.dim(3) * it.group).with("GROUP", it.group),
            Storage::BlockScaled(_) => unreachable!("a KV cache is dense or affine"),
        };
        let launch = self.kernels.get(&module, c"shift_keys").over([rows.div_ceil(4), 1, 1], 128);
        let launch = launch.with(layout::entries(&keys)).with_int(rows).with(layout::Rope::of(rope)).with(shift);
        // SAFETY: the keys have this many rows of this width, and the trim has checked that the rotation fits one.
        unsafe { self.launch(launch) };
        keys
    }
}
