//! Few tokens: dot products along the rows, which stream each weight from memory once and never store it.
//!
//! A block is read as four distant streams, a row of each at a time. The processor then keeps more requests in flight
//! than it does for one stream, and reads up to half as fast again.

use super::{
    block::Block,
    encode::Encoding,
    formats::{AnyWidth, Codes, Dense, Nibbles, Row, Weights},
};
use crate::{
    Floats, Matrix,
    floats::with_slice,
    matrix::{BLOCK, CodeReader, Values},
    rows::pieces,
    scratch::Scratch,
    simd::{LANES, LINE, Lanes, Vector, prefetch},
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

#[inline(always)]
fn run_rows(groups: usize) -> usize {
    RUN_GROUPS.div_ceil(groups.max(1))
}

/// The room for a run's scales and then its biases, each with a vector of padding.
#[inline(always)]
fn run_words(groups: usize) -> usize {
    2 * ((run_rows(groups) * groups).next_multiple_of(LANES) + LANES)
}

/// How many of `width` outputs one task computes, so that tasks divide evenly among `threads`.
pub(super) fn block_rows(matrix: &Matrix, width: usize, threads: usize) -> usize {
    let wanted = (BLOCK_BYTES * 8 / (matrix.cols * matrix.bits())).clamp(32, 512);
    width.div_ceil(width.div_ceil(wanted).next_multiple_of(threads)).next_multiple_of(LINE / size_of::<f32>())
}

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, tokens: usize, sums: &mut [f32]) {
    let layout = block.layout;
    let rows = block.rows.clone();
    let span = rows.start * layout.cols..rows.end * layout.cols;
    match (&block.matrix.values, layout.encoding) {
        (Values::Dense(values), _) if layout.cols.is_multiple_of(LANES) => {
            with_slice!(Floats, values.slice(span), values => {
                let weights = Dense { values, cols: layout.cols };
                if V::Widest::COUNT > LANES && layout.cols.is_multiple_of(V::Widest::COUNT) {
                    strips::<V, V::Widest, _>(weights, block, tokens, sums);
                } else {
                    strips::<V, V, _>(weights, block, tokens, sums);
                }
            });
        }
        (Values::Quantized(weights), Encoding::I8 | Encoding::I16) => {
            let onwards = rows.start * layout.groups..weights.scales.len();
            let codes = Codes {
                bytes: block.matrix.bytes(rows),
                row_bytes: layout.cols * weights.bits / 8,
                scales: weights.scales.slice(onwards.clone()),
                biases: weights.biases.slice(onwards),
                factor_bytes: if matches!(weights.scales, Floats::F32(_)) { 4 } else { 2 },
                groups: layout.groups,
                biases_offset: run_words(layout.groups) / 2,
                group_shift: layout.blocks_per_group().ilog2(),
                token_scales: layout.scales,
                token_sums: layout.sums,
            };
            match layout.encoding {
                Encoding::I8 if weights.group == BLOCK => {
                    strips::<V, V, _>(Nibbles::<true>(codes), block, tokens, sums)
                }
                Encoding::I8 => strips::<V, V, _>(Nibbles::<false>(codes), block, tokens, sums),
                _ => {
                    let reader = weights.reader(span);
                    let codes = Codes { bytes: &reader.bytes, ..codes };
                    let CodeReader { step, unpacker, .. } = reader;
                    match layout.splits_blocks() {
                        true => strips::<V, V, _>(AnyWidth::<true> { codes, step, unpacker }, block, tokens, sums),
                        false => strips::<V, V, _>(AnyWidth::<false> { codes, step, unpacker }, block, tokens, sums),
                    }
                }
            }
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
    let run_rows = run_rows(block.layout.groups);
    let run_words = run_words(block.layout.groups);
    let factors = &mut *Scratch::zeroed(STREAMS * run_words);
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
                            match (tokens - token, W::SUMS) {
                                (1, _) => strip.multiply::<L, 4, 1>(first, sums),
                                (2, 8..) => strip.multiply::<L, 4, 2>(first, sums),
                                (2, _) => strip.multiply::<L, 2, 2>(first, sums),
                                (3, 16) => strip.multiply::<L, 4, 3>(first, sums),
                                (3, 8) => strip.multiply::<L, 2, 3>(first, sums),
                                (3, _) => strip.multiply::<L, 1, 3>(first, sums),
                                (_, 16) => strip.multiply::<L, 4, 4>(first, sums),
                                (_, 8) => strip.multiply::<L, 2, 4>(first, sums),
                                _ => strip.multiply::<L, 1, 4>(first, sums),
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
    /// As for [`Weights::start`], with `TOKENS` tokens from `first`.
    #[inline(always)]
    unsafe fn multiply<V: Lanes, const ROWS: usize, const TOKENS: usize>(&self, first: *const f32, out: &mut [f32])
    where
        W: Weights<V>,
    {
        let tokens: [_; TOKENS] = std::array::from_fn(|token| first.wrapping_add(token * self.words));
        let mut all = [[V::zero(); TOKENS]; STREAMS];
        for (rows, all) in self.rows.as_chunks::<ROWS>().0.iter().zip(all.as_chunks_mut::<ROWS>().0) {
            let mut sums = [[V::zero(); TOKENS]; ROWS];
            for (sums, &row) in sums.iter_mut().zip(rows) {
                // SAFETY: the caller's promise.
                *sums = unsafe { self.weights.start(row, &tokens) };
            }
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
