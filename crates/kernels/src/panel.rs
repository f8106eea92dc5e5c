//! The f32 matmul at the heart of prefill.
//!
//! A *panel* holds up to 16 tokens side by side, one to a lane: `[depth, 16]`. Weights are then only ever broadcast,
//! so they can stay row-major, and the matmul of a matrix with a panel is another panel.

use crate::simd::{Ahead, LANES, Lanes, Vector};

/// Tokens in a panel.
pub(crate) const PANEL: usize = 2 * LANES;

/// About how many multiplications of a weight by a panel's step there are for each step of [`Ahead`].
pub(crate) const WEIGHTS_PER_PREFETCH: usize = 6 * UNROLL;
const UNROLL: usize = 4;

/// Whether this many tokens of a panel take two of the widest vectors, rather than one.
#[inline(always)]
pub(crate) fn takes_two<V: Vector>(tokens: usize) -> bool {
    V::Widest::COUNT < PANEL && tokens > V::Widest::COUNT
}

/// A row-major matrix, or with `TRANSPOSED` a column-major one.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a, const TRANSPOSED: bool> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl<const TRANSPOSED: bool> Factor<'_, TRANSPOSED> {
    #[inline(always)]
    fn index(self, row: usize, step: usize) -> usize {
        if TRANSPOSED { step * self.stride + row } else { row * self.stride + step }
    }
}

/// `out = factor * panel`, or `out += factor * panel`. With eight `tokens` or fewer, the upper lanes hold anything.
#[inline(always)]
pub(crate) fn multiply<V: Vector, const TRANSPOSED: bool>(
    factor: Factor<TRANSPOSED>,
    panel: &[f32],
    tokens: usize,
    out: &mut [f32],
    accumulate: bool,
    ahead: &mut Ahead,
) {
    let rows = out.len() / PANEL;
    let depth = panel.len() / PANEL;
    let start = *ahead;
    assert!(rows > 0 && depth > 0);
    assert!(factor.index(rows - 1, depth - 1) < factor.values.len());
    *ahead = V::enter(
        #[inline(always)]
        move || {
            let mut row = 0;
            let mut ahead = start;
            while row < rows {
                let factor = Factor { values: &factor.values[factor.index(row, 0)..], ..factor };
                let out = &mut out[row * PANEL..];
                let ahead = &mut ahead;
                // SAFETY: each tile has no more rows than are left, and the assertion covers those.
                row += unsafe {
                    match (rows - row, takes_two::<V>(tokens)) {
                        (6 | 7 | 9.., true) => {
                            tile::<V::Widest, 6, 2, TRANSPOSED>(factor, panel, out, accumulate, ahead)
                        }
                        (4.., true) => tile::<V::Widest, 4, 2, TRANSPOSED>(factor, panel, out, accumulate, ahead),
                        (_, true) => tile::<V::Widest, 1, 2, TRANSPOSED>(factor, panel, out, accumulate, ahead),
                        (8.., false) => tile::<V::Widest, 8, 1, TRANSPOSED>(factor, panel, out, accumulate, ahead),
                        (4.., false) => tile::<V::Widest, 4, 1, TRANSPOSED>(factor, panel, out, accumulate, ahead),
                        (_, false) => tile::<V::Widest, 1, 1, TRANSPOSED>(factor, panel, out, accumulate, ahead),
                    }
                };
            }
            ahead
        },
    );
}

/// Computes `ROWS` rows of the matmul in registers, and returns that count.
///
/// # Safety
/// `factor` must have `ROWS` rows, as long as the panel is deep.
#[inline(always)]
unsafe fn tile<V: Lanes, const ROWS: usize, const VECTORS: usize, const TRANSPOSED: bool>(
    factor: Factor<TRANSPOSED>,
    panel: &[f32],
    out: &mut [f32],
    accumulate: bool,
    ahead: &mut Ahead,
) -> usize {
    let out = &mut out[..ROWS * PANEL];
    let rows: [_; ROWS] = std::array::from_fn(|row| factor.values.as_ptr().wrapping_add(factor.index(row, 0)));
    // Hide the stride from the compiler, or it computes each row's address from the one before, in a serial chain.
    let rows = if TRANSPOSED { rows } else { std::hint::black_box(rows) };
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    let mut offset = 0;
    let (runs, rest) = panel.as_chunks::<PANEL>().0.as_chunks::<UNROLL>();
    for run in runs {
        ahead.step();
        for step in run {
            // SAFETY: the caller's promise.
            unsafe { add_step(&mut sums, rows, offset, step) };
            offset += factor.index(0, 1);
        }
    }
    for step in rest {
        // SAFETY: the caller's promise.
        unsafe { add_step(&mut sums, rows, offset, step) };
        offset += factor.index(0, 1);
    }
    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            let out = &mut out[row * PANEL + vector * V::COUNT..];
            if accumulate { sum + V::read(out) } else { sum }.write(out);
        }
    }
    ROWS
}

/// # Safety
/// Each row must have a value at `offset`.
#[inline(always)]
unsafe fn add_step<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: [*const f32; ROWS],
    offset: usize,
    step: &[f32; PANEL],
) {
    for (sums, row) in sums.iter_mut().zip(&rows) {
        // SAFETY: the caller's promise.
        let weight = V::splat(unsafe { *row.add(offset) });
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = weight.mul_add(V::read(&step[vector * V::COUNT..]), *sum);
        }
    }
}

/// Transposes an 8 by 8 block between buffers with the given row strides.
#[inline(always)]
pub(crate) fn transpose<V: Vector>(from: &[f32], from_stride: usize, to: &mut [f32], to_stride: usize) {
    assert!(from.len() >= 7 * from_stride + LANES && to.len() >= 7 * to_stride + LANES);
    let mut block = [V::zero(); LANES];
    for (row, vector) in block.iter_mut().enumerate() {
        // SAFETY: the assertion covers eight rows.
        *vector = unsafe { V::load(from.as_ptr().add(row * from_stride)) };
    }
    for (row, vector) in V::transpose(block).into_iter().enumerate() {
        // SAFETY: as above.
        unsafe { vector.store(to.as_mut_ptr().add(row * to_stride)) };
    }
}

/// Turns 16 rows, whose length is a multiple of eight, into a panel.
#[inline(always)]
pub(crate) fn pack<V: Vector>(rows: &[f32], panel: &mut [f32]) {
    let depth = panel.len() / PANEL;
    for token in [0, LANES] {
        for step in (0..depth).step_by(LANES) {
            transpose::<V>(&rows[token * depth + step..], depth, &mut panel[step * PANEL + token..], PANEL);
        }
    }
}

/// Turns a panel, whose depth is a multiple of eight, into 16 rows `stride` apart.
#[inline(always)]
pub(crate) fn unpack<V: Vector>(panel: &[f32], rows: &mut [f32], stride: usize) {
    for token in [0, LANES] {
        for step in (0..panel.len() / PANEL).step_by(LANES) {
            transpose::<V>(&panel[step * PANEL + token..], PANEL, &mut rows[token * stride + step..], stride);
        }
    }
}
