//! Many tokens: a slab of weights is unpacked once into the cache, and then broadcast against every panel.

use super::{
    block::{BLOCK_ROWS, Block, next_block},
    encode::Encoding,
};
use crate::{
    panel::{self, Factor, PANEL, WEIGHTS_PER_PREFETCH},
    rows::pieces,
    scratch::Scratch,
    simd::{LANES, Vector},
};

/// Words in a row of a slab. That much of a panel takes half of a 32 KB first-level cache.
pub(super) const DEPTH: usize = 256;
/// Rows a power of two apart would compete for the same cache sets.
pub(super) const STRIDE: usize = DEPTH + 16;

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, tokens: usize, sums: &mut [f32]) {
    through_slab::<V>(
        block,
        tokens,
        sums,
        #[inline(always)]
        |slab, outputs| match block.layout.encoding {
            Encoding::Fixed => super::fixed::multiply::<V>(block, tokens, slab, outputs),
            _ => floats::<V>(block, tokens, slab, outputs),
        },
    );
}

/// Gives `multiply` room for a slab and for a panel of outputs for each panel of tokens, and turns those into `sums`.
#[inline(always)]
pub(super) fn through_slab<V: Vector>(
    block: &Block,
    tokens: usize,
    sums: &mut [f32],
    multiply: impl FnOnce(&mut [f32], &mut [f32]),
) {
    let mut scratch = Scratch::new(BLOCK_ROWS * (STRIDE + tokens.next_multiple_of(PANEL)));
    let (slab, outputs) = scratch.split_at_mut(BLOCK_ROWS * STRIDE);
    multiply(slab, outputs);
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
