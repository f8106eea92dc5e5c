//! Many tokens and 16-bit weights: the matmul in 16-bit fixed point, which AVX2 does about 1.5 times as fast as f32.
//!
//! Each stretch of a row or of a token is scaled to a length of just under 2^15 and rounded. By the Cauchy-Schwarz
//! inequality no dot product of two can overflow. The rounding error is about 1.4e-4 of the stretch's root mean square,
//! which is what f16 loses and an eighth of what bf16 does.

use super::{
    block::{BLOCK_ROWS, Block, next_block},
    encode::{STRETCH, encode_stretch},
};
use crate::{
    panel::PANEL,
    rows::pieces,
    simd::{Ahead, IntLanes, LANES, Lanes, Vector},
};

/// Words between the rows of a slab.
const STRIDE: usize = STRETCH / 2 + 16;
/// Rows in a register tile.
const ROWS: usize = 6;
/// Words of a row between prefetches.
const RUN: usize = 4;

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, tokens: usize, slab: &mut [f32], outputs: &mut [f32]) {
    // A register tile is two vectors wide, which with the widest is two panels.
    let panels = 2 * V::Widest::COUNT / PANEL;
    let layout = block.layout;
    let mut ahead = next_block(block, tokens, ROWS * RUN * 2 * panels);
    let mut widened = [0.0; STRETCH];
    let mut scales = [0.0; BLOCK_ROWS];
    for (stretch, cols) in pieces(0..layout.cols, STRETCH).enumerate() {
        for ((row, out), scale) in block.rows.clone().zip(slab.chunks_mut(STRIDE)).zip(&mut scales) {
            block.matrix.widen::<V>(row..row + 1, cols.clone(), &mut widened, STRETCH);
            *scale = encode_stretch::<V>(&widened[..cols.len()], out);
        }
        let panel_words = PANEL * layout.words;
        let out_words = BLOCK_ROWS * PANEL;
        for (encoded, out) in block.encoded.chunks(panels * panel_words).zip(outputs.chunks_mut(panels * out_words)) {
            let matmul = FixedMatmul {
                slab,
                scales: &scales[..block.rows.len().next_multiple_of(ROWS)],
                values: &encoded[cols.start / 2 * PANEL..],
                value_scales: &encoded[(layout.scales + stretch) * PANEL..],
                words: cols.len() / 2,
                gaps: if panels == 2 { [panel_words, out_words] } else { [LANES; 2] },
                accumulates: stretch > 0,
            };
            ahead = match out.len() == panels * out_words {
                true => matmul.add_to::<V, V::Widest, 2>(out, ahead),
                false => matmul.add_to::<V, V::Widest, 1>(out, ahead),
            };
        }
    }
}

/// A slab of weights and the matching stretch of some tokens.
#[derive(Clone, Copy)]
struct FixedMatmul<'a> {
    slab: &'a [f32],
    scales: &'a [f32],
    values: &'a [f32],
    value_scales: &'a [f32],
    /// In the stretch: a multiple of [`RUN`].
    words: usize,
    /// From one vector of tokens to the next, in the input and in the output.
    gaps: [usize; 2],
    /// Otherwise the output is overwritten.
    accumulates: bool,
}

impl FixedMatmul<'_> {
    #[inline(always)]
    fn add_to<V: Vector, W: Lanes, const VECTORS: usize>(self, out: &mut [f32], ahead: Ahead) -> Ahead {
        let Self { slab, scales, values, value_scales, words, gaps: [gap, out_gap], accumulates } = self;
        assert!(words <= STRIDE && (VECTORS - 1) * gap + (words - 1) * PANEL + W::COUNT <= values.len());
        V::enter(
            #[inline(always)]
            move || {
                let mut ahead = ahead;
                let tiles = slab.as_chunks::<{ ROWS * STRIDE }>().0.iter().zip(scales.as_chunks::<ROWS>().0);
                for (tile, (codes, scales)) in tiles.enumerate() {
                    let mut sums = [[W::Int::splat(0); VECTORS]; ROWS];
                    for run in 0..words / RUN {
                        ahead.step();
                        for step in 0..RUN {
                            let word = run * RUN + step;
                            // SAFETY: the assertion covers every word of every row and vector.
                            unsafe {
                                add_word::<W, _>(
                                    &mut sums,
                                    codes.as_ptr().add(word),
                                    values.as_ptr().add(word * PANEL),
                                    gap,
                                )
                            };
                        }
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        for (vector, &sum) in sums.iter().enumerate() {
                            let scale = W::splat(scales[row]) * W::read(&value_scales[vector * gap..]);
                            let out = &mut out[(tile * ROWS + row) * PANEL + vector * out_gap..];
                            W::from_i32(sum)
                                .mul_add(scale, if accumulates { W::read(out) } else { W::zero() })
                                .write(out);
                        }
                    }
                }
                ahead
            },
        )
    }
}

/// # Safety
/// `codes` must have a word for each row of a slab, and `values` a vector at every `gap`.
#[inline(always)]
unsafe fn add_word<W: Lanes, const VECTORS: usize>(
    sums: &mut [[W::Int; VECTORS]; ROWS],
    codes: *const f32,
    values: *const f32,
    gap: usize,
) {
    let mut vectors = sums[0];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { W::load(values.add(index * gap)) }.bits();
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let codes = W::splat(unsafe { *codes.add(row * STRIDE) }).bits();
        let mut terms = vectors;
        if W::FUSES_DOTS {
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = sum.fused_dot_i16(codes, term).pinned();
            }
            continue;
        }
        for term in &mut terms {
            *term = codes.dot_i16(*term).pinned();
        }
        for (sum, term) in sums.iter_mut().zip(terms) {
            *sum = sum.add_i32(term).pinned();
        }
    }
}
