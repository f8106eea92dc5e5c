//! Few tokens and float weights: dot products along the rows, which stream each weight from memory once and never store it.
//!
//! A block is read as four distant streams, a row of each at a time. The processor then keeps more requests in flight
//! than it does for one stream, and reads up to half as fast again.

use super::{
    block::Block,
    formats::{Dense, Fp8, Row, Weights},
    tiles::STRIP_ROWS,
};
use crate::{
    CodeKind, Floats, Matrix,
    floats::with_slice,
    matrix::Values,
    quantized::BLOCK,
    rows::pieces,
    scratch::Scratch,
    simd::{LANES, Lanes, Vector, prefetch},
};

const STREAMS: usize = 4;
/// The most tokens in a register tile.
const TILE_TOKENS: usize = 4;
/// About how many bytes of weights one task reads.
const BLOCK_BYTES: usize = 256 << 10;
/// How many bytes ahead each stream is prefetched.
const LEAD: usize = 512;
/// About how many scales of a stream are widened at a time.
const RUN_GROUPS: usize = 128;

/// How many of `width` outputs one task computes, so that tasks divide evenly among `threads`.
pub(super) fn block_rows(matrix: &Matrix, width: usize, threads: usize) -> usize {
    let wanted = (BLOCK_BYTES * 8 / (matrix.cols * matrix.bits())).clamp(32, 512);
    width.div_ceil(width.div_ceil(wanted).next_multiple_of(threads)).next_multiple_of(STRIP_ROWS)
}

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, tokens: usize, sums: &mut [f32]) {
    let layout = block.layout;
    let rows = block.rows.clone();
    let span = rows.start * layout.cols..rows.end * layout.cols;
    match &block.matrix.values {
        Values::Dense(values) if layout.cols.is_multiple_of(LANES) => {
            with_slice!(Floats, values.slice(span), values => {
                let weights = Dense { values, cols: layout.cols };
                if V::Widest::COUNT > LANES && layout.cols.is_multiple_of(V::Widest::COUNT) {
                    strips::<V, V::Widest, _>(weights, block, tokens, sums);
                } else {
                    strips::<V, V, _>(weights, block, tokens, sums);
                }
            });
        }
        Values::Quantized(weights) if weights.kind == CodeKind::E4m3 => {
            // A group that is no power of two is the whole row.
            let group_shift = (weights.group / BLOCK).next_power_of_two().ilog2();
            let weights = &weights.slice(span.start..weights.codes.len());
            let weights = Fp8 { weights, cols: layout.cols, groups: block.matrix.groups(), group_shift };
            strips::<V, V, _>(weights, block, tokens, sums);
        }
        _ => {
            let mut values = Scratch::zeroed(rows.len() * layout.words);
            block.matrix.widen::<V>(rows, 0..layout.cols, &mut values, layout.words);
            strips::<V, V, _>(Dense { values: &values, cols: layout.words }, block, tokens, sums);
        }
    }
}

#[inline(always)]
fn strips<V: Vector, L: Lanes, W: Weights<L>>(weights: W, block: &Block, tokens: usize, sums: &mut [f32]) {
    let &Block { encoded, sums_stride, .. } = block;
    let words = block.layout.words;
    let count = block.rows.len();
    assert!(encoded.len() >= tokens * words);
    let steps = block.layout.cols.div_ceil(W::STEP_VALUES);
    let length = count.div_ceil(STREAMS);
    let groups = block.matrix.groups().max(1);
    let run_rows = RUN_GROUPS.div_ceil(groups);
    let run_words = run_rows * groups;
    let factors = &mut *Scratch::new(STREAMS * run_words);
    V::enter(
        #[inline(always)]
        move || {
            // Where the rows do not divide evenly, the last streams overlap.
            let indices = std::array::from_fn(|stream| (stream * length).min(count - length));
            let mut strip = Strip { weights, indices, rows: [Row::default(); STREAMS], steps, words, sums_stride };
            for run in pieces(0..length, run_rows) {
                for (stream, factors) in factors.chunks_mut(run_words).enumerate() {
                    strip.rows[stream] = weights.run(strip.indices[stream], factors);
                }
                for _ in run {
                    for token in (0..tokens).step_by(TILE_TOKENS) {
                        let first = encoded[token * words..].as_ptr();
                        let sums = &mut sums[token * sums_stride..];
                        // SAFETY: the rows are below `count`, and no tile takes more tokens than are left.
                        unsafe {
                            match tokens - token {
                                1 => strip.multiply::<L, 1>(first, sums),
                                2 => strip.multiply::<L, 2>(first, sums),
                                3 => strip.multiply::<L, 3>(first, sums),
                                _ => strip.multiply::<L, 4>(first, sums),
                            }
                        }
                    }
                    for stream in 0..STREAMS {
                        strip.rows[stream] = weights.next(strip.rows[stream]);
                        strip.indices[stream] += 1;
                    }
                }
            }
        },
    );
}

/// One row of each stream.
struct Strip<W> {
    weights: W,
    indices: [usize; STREAMS],
    rows: [Row; STREAMS],
    steps: usize,
    /// The distances between tokens, in the input and in the output.
    words: usize,
    sums_stride: usize,
}

impl<W> Strip<W> {
    /// # Safety
    /// As for [`Weights::add`], with `TOKENS` tokens from `first`.
    #[inline(always)]
    unsafe fn multiply<V: Lanes, const TOKENS: usize>(&self, first: *const f32, out: &mut [f32])
    where
        W: Weights<V>,
    {
        // SAFETY: the contract is the same.
        unsafe {
            if const { 4 * TOKENS <= W::SUMS } {
                self.in_tiles::<V, 4, TOKENS>(first, out);
            } else if const { 2 * TOKENS <= W::SUMS } {
                self.in_tiles::<V, 2, TOKENS>(first, out);
            } else {
                self.in_tiles::<V, 1, TOKENS>(first, out);
            }
        }
    }

    /// # Safety
    /// As for [`Self::multiply`].
    #[inline(always)]
    unsafe fn in_tiles<V: Lanes, const ROWS: usize, const TOKENS: usize>(&self, first: *const f32, out: &mut [f32])
    where
        W: Weights<V>,
    {
        let tokens: [_; TOKENS] = std::array::from_fn(|token| first.wrapping_add(token * self.words));
        let mut all = [[V::zero(); TOKENS]; STREAMS];
        for (rows, all) in self.rows.as_chunks::<ROWS>().0.iter().zip(all.as_chunks_mut::<ROWS>().0) {
            let mut sums = [[V::zero(); TOKENS]; ROWS];
            for step in 0..self.steps {
                for (sums, &row) in sums.iter_mut().zip(rows) {
                    prefetch(self.weights.address(row, step).wrapping_add(LEAD));
                    // SAFETY: the caller's promise.
                    unsafe { self.weights.add(row, step, &tokens, sums) };
                }
            }
            *all = sums;
        }
        for token in 0..TOKENS {
            let sums = V::sums([all[0][token], all[1][token], all[2][token], all[3][token]]);
            for (&index, &sum) in self.indices.iter().zip(&sums) {
                out[token * self.sums_stride + index] = sum;
            }
        }
    }
}
