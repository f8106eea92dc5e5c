//! Panels of bytes for Arm's i8mm, which multiplies two rows by two tokens over two words at once.

use bytemuck::{cast, cast_slice_mut};

use super::block::INTEGER_TILE_ROWS as ROWS;
use crate::{
    panel::PANEL,
    simd::{IntLanes, LANES, Lanes, Vector},
};

/// Rearranges each two steps of a panel for [`part_sums`].
#[inline(always)]
pub(super) fn pair_steps<V: Vector>(panel: &mut [f32]) {
    for [first, second] in cast_slice_mut::<_, [[[f32; LANES]; PANEL / LANES]; 2]>(panel) {
        for (first, second) in first.iter_mut().zip(second) {
            [*first, *second] = cast(V::pair_steps(cast([*first, *second])));
        }
    }
}

/// The products of one of the `PARTS` of a block in each row with each token's values.
///
/// # Safety
/// The pointers must be to the start of a block, in a slab with [`ROWS`] rows `stride` apart and in a panel.
#[inline(always)]
pub(super) unsafe fn part_sums<V: Lanes, const PARTS: usize, const VECTORS: usize>(
    codes: *const f32,
    stride: usize,
    values: *const f32,
    part: usize,
) -> [[V::Int; VECTORS]; ROWS] {
    let zero = V::Int::splat(0);
    let mut paired = [[[zero; 2]; VECTORS]; ROWS / 2];
    // The even values are in four words, and the odd ones in the next four.
    for step in 0..4 / PARTS {
        let word = step % 2 * 4 + (step / 2 + part) * 2;
        for (pair, sums) in paired.iter_mut().enumerate() {
            for (vector, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    let codes = codes.add(2 * pair * stride + word);
                    let values = values.add(word * PANEL + vector * V::COUNT);
                    let steps = [V::load(values).bits(), V::load(values.add(PANEL)).bits()];
                    *sums = V::add_dot_pairs(*sums, [*codes.cast(), *codes.add(stride).cast()], steps);
                }
            }
        }
    }
    let mut by_row = [[zero; VECTORS]; ROWS];
    for (pair, sums) in paired.into_iter().enumerate() {
        for (vector, sums) in sums.into_iter().enumerate() {
            [by_row[2 * pair][vector], by_row[2 * pair + 1][vector]] = V::sums_by_row(sums);
        }
    }
    by_row
}
