//! Many tokens and integer codes: [`super::panels`], with a slab of bytes or of i16.

use std::ops::Range;

use bytemuck::cast;

use super::{
    block::{BLOCK_ROWS, Block, INTEGER_TILE_ROWS as ROWS, next_block},
    encode::Encoding,
    paired,
    panels::{DEPTH, STRIDE, through_slab},
    unpack::{PART, Unpack, byte_word, unrolled, with_unpack},
};
use crate::{
    CodeKind, Quantized,
    interleave::{TILE, Tiles},
    panel::{self, Factor, PANEL},
    quantized::BLOCK,
    rows::pieces,
    scratch::Scratch,
    simd::{Ahead, IntLanes, LANES, Lanes, Vector},
};

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, weights: &Quantized, tokens: usize, sums: &mut [f32]) {
    through_slab::<V>(
        block,
        tokens,
        sums,
        #[inline(always)]
        |slab, outputs| match block.layout.encoding {
            Encoding::I8 => integers::<V, true>(block, weights, tokens, slab, outputs),
            _ => integers::<V, false>(block, weights, tokens, slab, outputs),
        },
    );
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
    let tiles = Tiles::new::<V>(block.matrix, *weights, block.rows.clone());
    let stride = layout.groups.next_multiple_of(LANES);
    let [scales, biases] = &factors::<V>(block, weights, &tiles, stride);
    let biases = Factor::<false> { values: biases, stride };
    let per_word = if BYTES { 4 } else { 2 };
    // The products of a whole block of E2M1 codes would overflow an i16.
    let parts = if layout.splits_blocks() || weights.kind == CodeKind::E2m1 { 2 } else { 1 };
    let group_shift = (weights.group * parts / BLOCK).ilog2();
    let mut ahead = next_block(block, tokens, BLOCK * per_word);
    for cols in pieces(0..layout.cols, DEPTH * per_word) {
        let blocks = cols.start / BLOCK..cols.end / BLOCK;
        with_unpack!(weights, U => if const { U::BYTES == BYTES } { fill_slab::<V, U>(block, &tiles, blocks, slab) });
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
                scales: &scales[cols.start / weights.group..],
                stride,
                group_shift,
                values: &panel[cols.start / per_word * PANEL..cols.end / per_word * PANEL],
                value_scales: &panel[(layout.scales + cols.start / BLOCK) * PANEL..][..cols.len() / BLOCK * PANEL],
            };
            ahead = match parts {
                1 => matmul.add_to::<V, BYTES, 1>(tokens, out, ahead),
                _ => matmul.add_to::<V, BYTES, 2>(tokens, out, ahead),
            };
        }
    }
}

/// Writes each lane of eight vectors to its row, `stride` apart, if that row is in the block.
#[inline(always)]
fn write_rows<V: Vector>(block: &Block, tile: usize, vectors: [V; LANES], out: &mut [f32], stride: usize) {
    for (lane, vector) in V::transpose(vectors).into_iter().enumerate() {
        let row = (tile * TILE + lane).wrapping_sub(block.rows.start);
        if row < block.rows.len() {
            vector.write(&mut out[row * stride..]);
        }
    }
}

/// The scales and the biases, with rows `stride` apart, and zeros to fill a register tile.
#[inline(always)]
fn factors<V: Vector>(block: &Block, weights: &Quantized, tiles: &Tiles, stride: usize) -> [Scratch; 2] {
    let mut both = [(); 2].map(|()| Scratch::zeroed(block.rows.len().next_multiple_of(ROWS) * stride));
    let mut widened = Scratch::zeroed(stride * TILE);
    for index in tiles.indices.clone() {
        let tile = tiles.get(index);
        let units = tiles.units::<V>(index);
        let biases = weights.biases.map_or((weights.scales, weights.implied_bias()), |stored| (stored, 1.0));
        let sources = [((weights.scales, 1.0), tile.scales), (biases, tile.biases)];
        for (((stored, factor), bytes), out) in sources.into_iter().zip(&mut both) {
            stored.widen_tile::<V>(bytes, 0, &mut widened[..block.layout.groups * TILE]);
            for (run, &values) in widened.as_chunks::<{ LANES * TILE }>().0.iter().enumerate() {
                let mut vectors: [V; LANES] = cast(values);
                for vector in &mut vectors {
                    *vector = *vector * units * V::splat(factor);
                }
                write_rows(block, index, vectors, &mut out[run * LANES..], stride);
            }
        }
    }
    both
}

#[inline(always)]
fn fill_slab<V: Vector, U: Unpack>(block: &Block, tiles: &Tiles, blocks: Range<usize>, slab: &mut [f32]) {
    V::enter(
        #[inline(always)]
        || {
            for index in tiles.indices.clone() {
                let stored = tiles.get(index).codes.chunks_exact(U::BITS * BLOCK).skip(blocks.start);
                for (own, codes) in stored.take(blocks.len()).enumerate() {
                    let mut words = [[V::zero(); PART]; 2];
                    unrolled!(part < U::PARTS => {
                        // SAFETY: the chunk is a block.
                        let codes = unsafe { U::part::<V>(codes.as_ptr(), part) };
                        for (vector, &codes) in codes[..U::VECTORS].iter().enumerate() {
                            let word = U::word(part, vector);
                            words[word / PART][word % PART] = cast(codes);
                        }
                    });
                    let runs = U::WORDS / PART;
                    for (run, &words) in words[..runs].iter().enumerate() {
                        write_rows(block, index, words, &mut slab[(own * runs + run) * PART..], STRIDE);
                    }
                }
            }
        },
    );
}

/// A slab of codes and the matching stretch of one panel.
#[derive(Clone, Copy)]
struct IntegerMatmul<'a> {
    slab: &'a [f32],
    scales: &'a [f32],
    /// Between the scales of two rows.
    stride: usize,
    /// Takes the index of a part of a block to that of its group.
    group_shift: u32,
    values: &'a [f32],
    value_scales: &'a [f32],
}

impl IntegerMatmul<'_> {
    /// Each block is summed in this many `PARTS`, which are scaled apart.
    #[inline(always)]
    fn add_to<V: Vector, const BYTES: bool, const PARTS: usize>(
        self,
        tokens: usize,
        out: &mut [f32],
        ahead: Ahead,
    ) -> Ahead {
        if tokens <= LANES {
            self.add_tiles::<V, V, BYTES, PARTS, 1>(out, ahead)
        } else if const { V::Widest::COUNT < PANEL } {
            self.add_tiles::<V, V::Widest, BYTES, PARTS, 2>(out, ahead)
        } else {
            self.add_tiles::<V, V::Widest, BYTES, PARTS, 1>(out, ahead)
        }
    }

    #[inline(always)]
    fn add_tiles<V: Vector, W: Lanes, const BYTES: bool, const PARTS: usize, const VECTORS: usize>(
        self,
        out: &mut [f32],
        ahead: Ahead,
    ) -> Ahead {
        let rows = out.len() / PANEL;
        let blocks = self.value_scales.len() / PANEL;
        let block_words = if BYTES { PART } else { 2 * PART };
        let words = blocks * block_words;
        assert!(words <= STRIDE && rows * STRIDE <= self.slab.len() && words * PANEL <= self.values.len());
        assert!((rows - 1) * self.stride + ((blocks * PARTS - 1) >> self.group_shift) < self.scales.len());
        V::enter(
            #[inline(always)]
            move || {
                let Self { slab, scales, stride, group_shift, values, value_scales } = self;
                let mut ahead = ahead;
                for (tile, out) in out.as_chunks_mut::<{ ROWS * PANEL }>().0.iter_mut().enumerate() {
                    let codes = slab[tile * ROWS * STRIDE..].as_ptr();
                    let scales = scales[tile * ROWS * stride..].as_ptr();
                    for (block, value_scales) in value_scales.as_chunks::<PANEL>().0.iter().enumerate() {
                        ahead.step();
                        if !BYTES {
                            ahead.step();
                        }
                        let start = block * block_words;
                        let values = values.as_ptr().wrapping_add(start * PANEL);
                        for part in 0..PARTS {
                            // SAFETY: the assertions cover every block of every row.
                            let sums = unsafe { part_sums::<W, BYTES, PARTS, VECTORS>(codes.add(start), values, part) };
                            let group = (block * PARTS + part) >> group_shift;
                            for (row, sums) in sums.iter().enumerate() {
                                // SAFETY: as above.
                                let scale = W::splat(unsafe { *scales.add(row * stride + group) });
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
unsafe fn part_sums<V: Lanes, const BYTES: bool, const PARTS: usize, const VECTORS: usize>(
    codes: *const f32,
    values: *const f32,
    part: usize,
) -> [[V::Int; VECTORS]; ROWS] {
    if BYTES && V::PAIRS_STEPS {
        // SAFETY: the contract is the same.
        return unsafe { paired::part_sums::<V, PARTS, VECTORS>(codes, STRIDE, values, part) };
    }
    let mut sums = [[V::Int::splat(0); VECTORS]; ROWS];
    for run in 0..if BYTES { 2 } else { 4 } / PARTS {
        for step in 0..4 {
            let word = if BYTES { byte_word(PARTS, part, run * 4 + step) } else { part * PART + run * 4 + step };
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
