//! Few tokens and integer codes: each block of a tile is unpacked into registers once, and meets every token there.
//!
//! A token's result does not depend on how many others there are.

use std::{array::from_fn, ops::Range};

use super::{
    block::Block,
    encode::Layout,
    unpack::{PART, Unpack, unrolled, with_unpack},
};
use crate::{
    Quantized,
    interleave::{TILE, Tile, Tiles},
    quantized::BLOCK,
    rows::pieces,
    scratch::Scratch,
    simd::{IntLanes, LINE, Vector, prefetch},
};

/// Tiles that are read in turn, from distant places. The processor then keeps more requests in flight.
const STREAMS: usize = 2;
/// Rows in a tile from each stream.
pub(super) const STRIP_ROWS: usize = STREAMS * TILE;
/// The blocks whose scales are widened together: whole superblocks.
const RUN: usize = 32;
/// Floats in a stream's widened scales, which may be two to a block.
const RUN_FLOATS: usize = 2 * RUN * TILE;
/// How many bytes ahead each stream is prefetched.
const LEAD: usize = 1024;

#[inline(always)]
pub(super) fn multiply<V: Vector>(block: &Block, weights: &Quantized, tokens: usize, out: &mut [f32]) {
    let layout = block.layout;
    assert!(block.encoded.len() >= tokens * layout.words);
    let tiles = Tiles::new::<V>(block.matrix, *weights, block.rows.clone());
    let mut scratch = Scratch::new(STREAMS * (2 * RUN_FLOATS + tokens * TILE));
    let (scales, rest) = scratch.split_at_mut(STREAMS * RUN_FLOATS);
    let (biases, sums) = rest.split_at_mut(STREAMS * RUN_FLOATS);
    let length = tiles.indices.len().div_ceil(STREAMS);
    let group_shift = weights.group.ilog2();
    for step in 0..length {
        // Where the tiles do not divide evenly, the last streams overlap.
        let indices: [_; STREAMS] =
            from_fn(|stream| (tiles.indices.start + stream * length).min(tiles.indices.end - length) + step);
        let mut strip = [tiles.get(indices[0]); STREAMS];
        for stream in 1..STREAMS {
            strip[stream] = tiles.get(indices[stream]);
        }
        sums.fill(0.0);
        for blocks in pieces(0..layout.cols / BLOCK, RUN) {
            let groups = (blocks.start * BLOCK) >> group_shift..(blocks.end * BLOCK) >> group_shift;
            for (stream, tile) in strip.iter().enumerate() {
                let own = stream * RUN_FLOATS..stream * RUN_FLOATS + groups.len() * TILE;
                weights.scales.widen_tile::<V>(tile.scales, groups.start, &mut scales[own.clone()]);
                if let Some(stored) = weights.biases {
                    stored.widen_tile::<V>(tile.biases, groups.start, &mut biases[own]);
                }
            }
            match weights.biases {
                Some(_) => add_biases::<V>(block, biases, 1.0, groups, sums),
                None => add_biases::<V>(block, scales, weights.implied_bias(), groups, sums),
            }
            let run = Run { block, strip: &strip, blocks, scales, group_shift };
            with_unpack!(weights, U => run.add_to::<V, U>(sums));
        }
        for (stream, &index) in indices.iter().enumerate() {
            let units = tiles.units::<V>(index);
            let rows = (index * TILE).max(block.rows.start)..((index + 1) * TILE).min(block.rows.end);
            for (token, sums) in sums.chunks(STRIP_ROWS).enumerate() {
                let result = V::read(&sums[stream * TILE..]) * units;
                let out = &mut out[token * block.sums_stride + rows.start - block.rows.start..];
                match rows.len() {
                    TILE => result.write(out),
                    len => out[..len].copy_from_slice(&result.lanes()[rows.start % TILE..][..len]),
                }
            }
        }
    }
}

/// Adds `factor` times the share of these groups' biases. `sums` has a vector for each stream of each token.
#[inline(always)]
fn add_biases<V: Vector>(block: &Block, biases: &[f32], factor: f32, groups: Range<usize>, sums: &mut [f32]) {
    assert!(biases.len() == STREAMS * RUN_FLOATS && groups.len() * TILE <= RUN_FLOATS);
    let tokens = block.encoded.chunks(block.layout.words);
    for (sums, token) in sums.as_chunks_mut::<STRIP_ROWS>().0.iter_mut().zip(tokens) {
        let mut terms = [V::zero(); STREAMS];
        for (group, &total) in token[block.layout.sums..][groups.clone()].iter().enumerate() {
            for (stream, term) in terms.iter_mut().enumerate() {
                // SAFETY: the assertion covers every group of every stream.
                let biases = unsafe { V::load(biases.as_ptr().add(stream * RUN_FLOATS + group * TILE)) };
                *term = biases.mul_add(V::splat(total), *term);
            }
        }
        for (sums, term) in sums.as_chunks_mut::<TILE>().0.iter_mut().zip(terms) {
            term.mul_add(V::splat(factor), V::read(sums)).write(sums);
        }
    }
}

/// Some blocks of a tile from each stream, with their widened scales.
struct Run<'a> {
    block: &'a Block<'a>,
    strip: &'a [Tile<'a>; STREAMS],
    blocks: Range<usize>,
    scales: &'a [f32],
    /// Takes the index of a weight to that of its group.
    group_shift: u32,
}

impl Run<'_> {
    #[inline(always)]
    fn add_to<V: Vector, U: Unpack>(&self, sums: &mut [f32]) {
        V::enter(
            #[inline(always)]
            || match sums.as_chunks_mut().0 {
                // A lone token's sums stay in registers.
                [lone] => {
                    let mut held = [*lone];
                    self.add_blocks::<V, U>(&mut held);
                    [*lone] = held;
                }
                sums => self.add_blocks::<V, U>(sums),
            },
        );
    }

    #[inline(always)]
    fn add_blocks<V: Vector, U: Unpack>(&self, sums: &mut [[f32; STRIP_ROWS]]) {
        let Layout { words, scales: token_scales, .. } = *self.block.layout;
        let Self { strip, scales, group_shift, .. } = *self;
        let encoded = self.block.encoded.as_ptr();
        let block_bytes = U::BITS * BLOCK;
        let streams = strip.map(|tile| tile.codes[..self.blocks.end * block_bytes].as_ptr());
        for (own, block) in self.blocks.clone().enumerate() {
            unrolled!(stream < STREAMS => {
                let stored = streams[stream].wrapping_add(block * block_bytes);
                (0..block_bytes).step_by(LINE).for_each(|line| prefetch(stored.wrapping_add(LEAD + line)));
                unrolled!(part < U::PARTS => {
                    let group = (own * BLOCK + part * BLOCK / 2) >> group_shift;
                    // SAFETY: the tile has this block, the run has its scales, and each token was encoded for it.
                    unsafe {
                        let codes = U::part::<V>(stored, part);
                        let scale = V::load(scales.as_ptr().add(stream * RUN_FLOATS + group * TILE));
                        for (token, sums) in sums.iter_mut().enumerate() {
                            let token = encoded.add(token * words);
                            let dot = dot::<V, U>(&codes, token.add(block * U::WORDS), part);
                            let sums = &mut sums[stream * TILE..];
                            dot.mul_add(scale * V::splat(*token.add(token_scales + block)), V::read(sums)).write(sums);
                        }
                    }
                });
            });
        }
    }
}

/// Sums of bytes may stay in i16, which 16 products of at most 15 * 127 just fit.
///
/// # Safety
/// `values` must be a token's block.
#[inline(always)]
unsafe fn dot<V: Vector, U: Unpack>(codes: &[V::Int; PART], values: *const f32, part: usize) -> V {
    // Two chains, for processors whose fused dot products are slow to finish.
    let mut sums = [V::Int::splat(0); 2];
    for (vector, &codes) in codes[..U::VECTORS].iter().enumerate() {
        // SAFETY: the caller's promise.
        let values = V::splat(unsafe { *values.add(U::word(part, vector)) }).bits();
        let sum = &mut sums[vector % 2];
        *sum = if U::BYTES { V::add_dot_bytes(*sum, codes, values) } else { V::add_dot_i16(*sum, codes, values) };
    }
    match U::BYTES {
        true if !V::FUSES_DOTS => V::byte_sums(sums[0].add_i16(sums[1])),
        _ => V::from_i32(sums[0].add_i32(sums[1])),
    }
}
