//! One step along a row of weights in each format, for the dot form.

use crate::{
    Quantized,
    factors::e4m3,
    floats::Element,
    quantized::BLOCK,
    simd::{LANES, LINE, Lanes, Vector, prefetch},
};

/// Where a row's weights lie and, if they are quantised, their scales as f32.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    weights: *const u8,
    scales: *const f32,
    /// The stored scales that lie as far into the next run.
    next_run: *const u8,
}

/// A block's weights, in one format, summed in vectors of `V`.
pub(super) trait Weights<V: Lanes>: Copy {
    /// How many sums fit in the registers beside a step's other values.
    const SUMS: usize;
    /// The values that a step takes of each row.
    const STEP_VALUES: usize;

    /// Readies a run of rows from this one on, which lasts while `factors` is left alone.
    fn run(self, first: usize, factors: &mut [f32]) -> Row;

    fn next(self, row: Row) -> Row;

    /// Where a step's weights lie.
    fn address(self, row: Row, step: usize) -> *const u8;

    /// Adds one step along a row to vectors whose lanes will add up to its product with each token.
    ///
    /// # Safety
    /// The row must be in the block and the step in the row, and each token must point to one that was encoded for it.
    unsafe fn add<const TOKENS: usize>(
        self,
        row: Row,
        step: usize,
        tokens: &[*const f32; TOKENS],
        sums: &mut [V; TOKENS],
    );
}

#[derive(Clone, Copy)]
pub(super) struct Dense<'a, E> {
    pub values: &'a [E],
    /// Whole vectors.
    pub cols: usize,
}

impl<V: Lanes, E: Element> Weights<V> for Dense<'_, E> {
    const SUMS: usize = V::COUNT;
    const STEP_VALUES: usize = V::COUNT;

    #[inline(always)]
    fn run(self, first: usize, _: &mut [f32]) -> Row {
        Row { weights: self.values.as_ptr().wrapping_add(first * self.cols).cast(), ..Row::default() }
    }

    #[inline(always)]
    fn next(self, row: Row) -> Row {
        Row { weights: row.weights.wrapping_add(self.cols * size_of::<E>()), ..row }
    }

    #[inline(always)]
    fn address(self, row: Row, step: usize) -> *const u8 {
        row.weights.wrapping_add(step * V::COUNT * size_of::<E>())
    }

    #[inline(always)]
    unsafe fn add<const TOKENS: usize>(
        self,
        row: Row,
        step: usize,
        tokens: &[*const f32; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        // SAFETY: rows and tokens both have `cols` values.
        unsafe {
            let weights = E::load::<V>(Weights::<V>::address(self, row, step).cast());
            for (sum, token) in sums.iter_mut().zip(tokens) {
                *sum = weights.mul_add(V::load(token.add(step * V::COUNT)), *sum);
            }
        }
    }
}

/// E4M3 codes, one block at a step.
#[derive(Clone, Copy)]
pub(super) struct Fp8<'a> {
    /// From the block's first row to the end of the matrix.
    pub weights: &'a Quantized<'a>,
    pub cols: usize,
    /// In a row.
    pub groups: usize,
    /// Takes a block's index to its group's.
    pub group_shift: u32,
}

impl<V: Vector> Weights<V> for Fp8<'_> {
    const SUMS: usize = 4;
    const STEP_VALUES: usize = BLOCK;

    /// Scales are widened a run at a time: doing a whole block's first would stall on memory with nothing to compute.
    #[inline(always)]
    fn run(self, first: usize, scales: &mut [f32]) -> Row {
        let start = first * self.groups;
        let count = scales.len().min(self.weights.codes.len() / self.weights.group - start);
        self.weights.widen_scales::<V>(start, &mut scales[..count]);
        let next_run = self.weights.scales.bytes().as_ptr().wrapping_add(self.weights.scales.size_of(start + count));
        Row { weights: self.weights.codes.as_ptr().wrapping_add(first * self.cols), scales: scales.as_ptr(), next_run }
    }

    #[inline(always)]
    fn next(self, row: Row) -> Row {
        let stored_bytes = self.weights.scales.size_of(self.groups);
        for line in 0..stored_bytes.div_ceil(LINE) {
            prefetch(row.next_run.wrapping_add(line * LINE));
        }
        Row {
            weights: row.weights.wrapping_add(self.cols),
            scales: row.scales.wrapping_add(self.groups),
            next_run: row.next_run.wrapping_add(stored_bytes),
        }
    }

    #[inline(always)]
    fn address(self, row: Row, step: usize) -> *const u8 {
        row.weights.wrapping_add(step * BLOCK)
    }

    #[inline(always)]
    unsafe fn add<const TOKENS: usize>(
        self,
        row: Row,
        step: usize,
        tokens: &[*const f32; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        // SAFETY: for every step a row has 32 bytes and a scale, and a token as many values.
        unsafe {
            let [first, second] = *Weights::<V>::address(self, row, step).cast::<[[i8; 16]; 2]>();
            let [a, b] = e4m3::<V>(first);
            let [c, d] = e4m3::<V>(second);
            let scale = V::splat(*row.scales.add(step >> self.group_shift));
            for (sum, token) in sums.iter_mut().zip(tokens) {
                let values = token.add(step * BLOCK);
                let mut block = a * V::load(values);
                for (vector, weights) in [(1, b), (2, c), (3, d)] {
                    block = weights.mul_add(V::load(values.add(vector * LANES)), block);
                }
                *sum = block.mul_add(scale, *sum);
            }
        }
    }
}
