//! The share of a matmul that one task computes.

use std::ops::Range;

use super::encode::Layout;
use crate::{Matrix, panel::PANEL, simd::Ahead};

/// Output columns in one task of the panel form: a multiple of every register tile's height.
pub(super) const BLOCK_ROWS: usize = 48;
/// Rows in a register tile of the integer matmul.
pub(super) const INTEGER_TILE_ROWS: usize = 4;

/// Some rows of one matrix, and the tokens to multiply them by.
pub(super) struct Block<'a> {
    pub matrix: &'a Matrix<'a>,
    pub rows: Range<usize>,
    pub layout: &'a Layout,
    pub encoded: &'a [f32],
    pub sums_stride: usize,
}

/// Fetches the next block, which this thread will most likely take, over the time that this one takes.
#[inline(always)]
pub(super) fn next_block(block: &Block, tokens: usize, weights_per_prefetch: usize) -> Ahead {
    let bytes = block.matrix.bytes(block.rows.clone());
    let steps = block.rows.len() * block.layout.cols * tokens.div_ceil(PANEL) / weights_per_prefetch;
    Ahead::new(bytes.as_ptr_range().end, bytes.len(), steps)
}
