//! Many tokens: a slab of weights is unpacked once into the cache, and then broadcast against every panel.

use std::ops::Range;

use super::{
    block::{BLOCK_ROWS, Block, INTEGER_TILE_ROWS as ROWS, next_block},
    encode::{Encoding, nibble_block_start},
};
use crate::{
    Quantized,
    matrix::{BLOCK, CodeReader, Values},
    panel::{self, Factor, PANEL, WEIGHTS_PER_PREFETCH},
    rows::pieces,
    scratch::Scratch,
    simd::{Ahead, IntLanes, Integers, LANES, Lanes, Vector},
};

/// Words in a row of a slab. That much of a panel takes half of a 32 KB first-level cache.
const DEPTH: usize = 256;
/// Rows a power of two apart would compete for the same cache sets.
const STRIDE: usize = DEPTH + 16;

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, tokens: usize, sums: &mut [f32]) {
    let mut scratch = Scratch::new(BLOCK_ROWS * (STRIDE + tokens.next_multiple_of(PANEL)));
    let (slab, outputs) = scratch.split_at_mut(BLOCK_ROWS * STRIDE);
    match (&block.matrix.values, block.layout.encoding) {
        (Values::Quantized(weights), Encoding::I8) => integers::<V, true>(block, weights, tokens, slab, outputs),
        (Values::Quantized(weights), Encoding::I16) => integers::<V, false>(block, weights, tokens, slab, outputs),
        (_, Encoding::Fixed) => super::fixed::multiply::<V>(block, tokens, slab, outputs),
        _ => floats::<V>(block, tokens, slab, outputs),
    }
    for (index, output) in outputs.chunks(BLOCK_ROWS * PANEL).enumerate() {
        let output = &output[..block.rows.len().next_multiple_of(LANES) * PANEL];
        panel::unpack::<V>(output, &mut sums[index * PANEL * block.sums_stride..], block.sums_stride);
    }
}

#[inline(always)]
fn floats<V: Vector>(block: &Block, tokens: usize, slab: &mut [f32], outputs: &mut [f32]) {
    let ahead = &mut next_block(block, tokens, WEIGHTS_PER_PREFETCH);
    for cols in pieces(0..block.layout.cols, DEPTH) {
        block.matrix.widen::<V>(block.rows.clone(), cols.clone(), slab, STRIDE);
        let factor = Factor::<false> { values: slab, stride: STRIDE };
        let pairs = block.encoded.chunks(PANEL * block.layout.words).zip(outputs.chunks_mut(BLOCK_ROWS * PANEL));
        for (index, (panel, out)) in pairs.enumerate() {
            let panel = &panel[cols.start * PANEL..cols.end * PANEL];
            let out = &mut out[..block.rows.len() * PANEL];
            panel::multiply::<V, _>(factor, panel, tokens - index * PANEL, out, cols.start > 0, ahead);
        }
    }
}

/// `BYTES` says that the encoding is [`Encoding::I8`].
#[inline(always)]
fn integers<V: Vector, const BYTES: bool>(
    block: &Block,
    weights: &Quantized,
    tokens: usize,
    slab: &mut [f32],
    outputs: &mut [f32],
) {
    let layout = block.layout;
    let both = block.scales_and_biases::<V>(weights);
    let (scales, biases) = both.split_at(both.len() / 2);
    let biases = Factor::<false> { values: biases, stride: layout.groups };
    let per_word = if BYTES { 4 } else { 2 };
    let group_shift = layout.blocks_per_group().ilog2();
    let mut ahead = next_block(block, tokens, BLOCK * per_word);
    for cols in pieces(0..layout.cols, DEPTH * per_word) {
        if BYTES {
            unpack_nibbles::<V>(block, cols.clone(), slab);
        } else {
            let reader = weights.reader(block.rows.start * layout.cols..block.rows.end * layout.cols);
            unpack_codes::<V>(block, &reader, cols.clone(), slab);
        }
        let pairs = block.encoded.chunks(PANEL * layout.words).zip(outputs.chunks_mut(BLOCK_ROWS * PANEL));
        for (index, (panel, out)) in pairs.enumerate() {
            let tokens = tokens - index * PANEL;
            let out = &mut out[..block.rows.len().next_multiple_of(ROWS) * PANEL];
            if cols.start == 0 {
                let sums = &panel[layout.sums * PANEL..][..layout.groups * PANEL];
                panel::multiply::<V, _>(biases, sums, tokens, out, false, &mut Ahead::idle(sums));
            }
            let matmul = IntegerMatmul {
                slab,
                scales: &scales[(cols.start / BLOCK) >> group_shift..],
                groups: layout.groups,
                group_shift,
                values: &panel[cols.start / per_word * PANEL..cols.end / per_word * PANEL],
                value_scales: &panel[(layout.scales + cols.start / BLOCK) * PANEL..][..cols.len() / BLOCK * PANEL],
            };
            ahead = match (tokens > LANES, panel::takes_two::<V>(PANEL)) {
                (true, true) => matmul.add_to::<V, V::Widest, BYTES, 2>(out, ahead),
                (true, false) => matmul.add_to::<V, V::Widest, BYTES, 1>(out, ahead),
                (false, _) => matmul.add_to::<V, V, BYTES, 1>(out, ahead),
            };
        }
    }
}

#[inline(always)]
fn unpack_nibbles<V: Vector>(block: &Block, cols: Range<usize>, slab: &mut [f32]) {
    let rows = block.matrix.bytes(block.rows.clone()).chunks(block.layout.cols / 2);
    for (row, out) in rows.zip(slab.chunks_mut(STRIDE)) {
        for (codes, out) in
            row[cols.start / 2..cols.end / 2].as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<16>().0)
        {
            *out = bytemuck::cast(bytemuck::cast::<_, V::Int>(*codes).nibbles());
        }
    }
}

#[inline(always)]
fn unpack_codes<V: Vector>(block: &Block, reader: &CodeReader, cols: Range<usize>, slab: &mut [f32]) {
    for (row, out) in slab.chunks_mut(STRIDE).take(block.rows.len()).enumerate() {
        let first = (row * block.layout.cols + cols.start) / 16;
        for (step, out) in out[..cols.len() / 2].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            *out = bytemuck::cast(reader.read::<V>(first + step));
        }
    }
}

/// A slab of codes and the matching stretch of one panel.
#[derive(Clone, Copy)]
struct IntegerMatmul<'a> {
    slab: &'a [f32],
    scales: &'a [f32],
    groups: usize,
    group_shift: u32,
    values: &'a [f32],
    value_scales: &'a [f32],
}

impl IntegerMatmul<'_> {
    #[inline(always)]
    fn add_to<V: Vector, W: Lanes, const BYTES: bool, const VECTORS: usize>(
        self,
        out: &mut [f32],
        ahead: Ahead,
    ) -> Ahead {
        let rows = out.len() / PANEL;
        let blocks = self.value_scales.len() / PANEL;
        let words = if BYTES { blocks.next_multiple_of(2) * 8 } else { blocks * 16 };
        assert!(words <= STRIDE && rows * STRIDE <= self.slab.len() && words * PANEL <= self.values.len());
        assert!((rows - 1) * self.groups + ((blocks - 1) >> self.group_shift) < self.scales.len());
        V::enter(
            #[inline(always)]
            move || {
                let Self { slab, scales, groups, group_shift, values, value_scales } = self;
                let mut ahead = ahead;
                for (tile, out) in out.as_chunks_mut::<{ ROWS * PANEL }>().0.iter_mut().enumerate() {
                    let codes = slab[tile * ROWS * STRIDE..].as_ptr();
                    let scales = scales[tile * ROWS * groups..].as_ptr();
                    for (block, value_scales) in value_scales.as_chunks::<PANEL>().0.iter().enumerate() {
                        ahead.step();
                        if !BYTES {
                            ahead.step();
                        }
                        let start = if BYTES { nibble_block_start(block) } else { block * 16 };
                        // SAFETY: the assertions cover every block of every row.
                        let sums = unsafe {
                            block_sums::<W, BYTES, VECTORS>(codes.add(start), values.as_ptr().add(start * PANEL))
                        };
                        for (row, sums) in sums.iter().enumerate() {
                            // SAFETY: as above.
                            let scale = W::splat(unsafe { *scales.add(row * groups + (block >> group_shift)) });
                            for (vector, &sum) in sums.iter().enumerate() {
                                let sum = if BYTES { W::byte_sums(sum) } else { W::from_i32(sum) };
                                let lane = vector * W::COUNT;
                                let scale = scale * Lanes::read(&value_scales[lane..]);
                                let out = &mut out[row * PANEL + lane..];
                                sum.mul_add(scale, Lanes::read(out)).write(out);
                            }
                        }
                    }
                }
                ahead
            },
        )
    }
}

/// With `BYTES` the sums may stay in i16, which 16 products of at most 15 * 127 just fit.
///
/// # Safety
/// The pointers must be to the start of a block, in a slab with [`ROWS`] rows from there and in a panel.
#[inline(always)]
unsafe fn block_sums<V: Lanes, const BYTES: bool, const VECTORS: usize>(
    codes: *const f32,
    values: *const f32,
) -> [[V::Int; VECTORS]; ROWS] {
    if BYTES && V::PAIRS_STEPS {
        // SAFETY: the contract is the same.
        return unsafe { super::paired::block_sums::<V, VECTORS>(codes, STRIDE, values) };
    }
    let mut sums = [[V::Int::splat(0); VECTORS]; ROWS];
    for run in 0..if BYTES { 2 } else { 4 } {
        for step in 0..4 {
            let word = run * if BYTES { LANES } else { 4 } + step;
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                let codes = V::splat(unsafe { *codes.add(row * STRIDE + word) }).bits();
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    let values = unsafe { V::load(values.add(word * PANEL + vector * V::COUNT)) }.bits();
                    *sum =
                        if BYTES { V::add_dot_bytes(*sum, codes, values) } else { V::add_dot_i16(*sum, codes, values) };
                    *sum = sum.pinned();
                }
            }
        }
    }
    sums
}
