//! One step along a row of weights in each format, for the dot form.

use crate::{
    Floats,
    floats::Element,
    matrix::BLOCK,
    simd::{IntLanes, Integers, LANES, LINE, Lanes, Unpacker, Vector, prefetch},
};

/// Where a row's weights lie and, if they are quantised, their scales and biases as f32.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    weights: *const u8,
    scales: *const f32,
    /// The stored scales and biases that lie as far into the next run.
    next_run: [*const u8; 2],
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

    /// What the sums of a row start from.
    ///
    /// # Safety
    /// The row must be in the block, and each token must point to one that was encoded for it.
    #[inline(always)]
    unsafe fn start<const TOKENS: usize>(self, _row: Row, _tokens: &[*const f32; TOKENS]) -> [V; TOKENS] {
        [V::zero(); TOKENS]
    }

    /// Adds one step along a row to vectors whose lanes will add up to its product with each token.
    ///
    /// # Safety
    /// As for `start`, and the step must be inside the row.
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

/// What the quantised formats share.
#[derive(Clone, Copy)]
pub(super) struct Codes<'a> {
    pub bytes: &'a [u8],
    pub row_bytes: usize,
    /// From the block's first row to the end of the matrix.
    pub scales: Floats<'a>,
    pub biases: Floats<'a>,
    /// The size of one stored scale or bias.
    pub factor_bytes: usize,
    pub groups: usize,
    /// From a widened scale to its bias.
    pub biases_offset: usize,
    /// Takes a block's index to its group's.
    pub group_shift: u32,
    /// Where a token's scales and sums start.
    pub token_scales: usize,
    pub token_sums: usize,
}

impl Codes<'_> {
    /// Scales are widened a run at a time: doing a whole block's first would stall on memory with nothing to compute.
    #[inline(always)]
    fn run<V: Vector>(self, first: usize, factors: &mut [f32]) -> Row {
        let start = first * self.groups;
        let half = self.biases_offset;
        for (values, out) in [self.scales, self.biases].into_iter().zip(factors.chunks_mut(half)) {
            let end = values.len().min(start + half);
            values.widen::<V>(start, &mut out[..end - start]);
        }
        let next_run = [self.scales, self.biases]
            .map(|values| values.bytes().as_ptr().wrapping_add((start + half) * self.factor_bytes));
        Row { weights: self.bytes.as_ptr().wrapping_add(first * self.row_bytes), scales: factors.as_ptr(), next_run }
    }

    #[inline(always)]
    fn next(self, row: Row) -> Row {
        let stored_bytes = self.groups * self.factor_bytes;
        for line in 0..stored_bytes.div_ceil(LINE) {
            for stored in row.next_run {
                prefetch(stored.wrapping_add(line * LINE));
            }
        }
        Row {
            weights: row.weights.wrapping_add(self.row_bytes),
            scales: row.scales.wrapping_add(self.groups),
            next_run: row.next_run.map(|at| at.wrapping_add(stored_bytes)),
        }
    }

    /// The biases' share. The tokens' sums end in zeros, which cancel what is read past the end of the row.
    ///
    /// # Safety
    /// As for [`Weights::start`].
    #[inline(always)]
    unsafe fn bias_terms<V: Vector, const TOKENS: usize>(self, row: Row, tokens: &[*const f32; TOKENS]) -> [V; TOKENS] {
        let mut sums = [V::zero(); TOKENS];
        for group in (0..self.groups).step_by(LANES) {
            // SAFETY: the biases have a vector of padding, and the sums are whole vectors.
            unsafe {
                let biases = V::load(row.scales.add(self.biases_offset + group));
                for (sum, token) in sums.iter_mut().zip(tokens) {
                    *sum = biases.mul_add(V::load(token.add(self.token_sums + group)), *sum);
                }
            }
        }
        sums
    }

    /// # Safety
    /// The row and the block must exist.
    #[inline(always)]
    unsafe fn scale<V: Vector>(self, row: Row, block: usize) -> V {
        // SAFETY: the caller's promise.
        V::splat(unsafe { *row.scales.add(block >> self.group_shift) })
    }
}

/// 4-bit codes, two blocks at a step. `SPLIT` says that these are two groups.
#[derive(Clone, Copy)]
pub(super) struct Nibbles<'a, const SPLIT: bool>(pub Codes<'a>);

impl<V: Vector, const SPLIT: bool> Weights<V> for Nibbles<'_, SPLIT> {
    const SUMS: usize = 4;
    const STEP_VALUES: usize = 2 * BLOCK;

    #[inline(always)]
    fn run(self, first: usize, factors: &mut [f32]) -> Row {
        self.0.run::<V>(first, factors)
    }

    #[inline(always)]
    fn next(self, row: Row) -> Row {
        self.0.next(row)
    }

    #[inline(always)]
    fn address(self, row: Row, step: usize) -> *const u8 {
        row.weights.wrapping_add(step * BLOCK)
    }

    #[inline(always)]
    unsafe fn start<const TOKENS: usize>(self, row: Row, tokens: &[*const f32; TOKENS]) -> [V; TOKENS] {
        // SAFETY: the caller's promise.
        unsafe { self.0.bias_terms(row, tokens) }
    }

    #[inline(always)]
    unsafe fn add<const TOKENS: usize>(
        self,
        row: Row,
        step: usize,
        tokens: &[*const f32; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let codes = self.0;
        // SAFETY: for every step a row has 32 bytes, and a token has 16 words of values and 8 of scales.
        unsafe {
            let [even, odd] = V::load(Weights::<V>::address(self, row, step).cast()).bits().nibbles();
            let mut scale = codes.scale::<V>(row, 2 * step);
            if SPLIT {
                scale = scale.join_halves(codes.scale(row, 2 * step + 1));
            }
            for (sum, token) in sums.iter_mut().zip(tokens) {
                let values = token.add(2 * step * LANES);
                let pairs = V::add_dot_bytes(V::Int::splat(0), even, V::load(values).bits());
                let pairs = V::add_dot_bytes(pairs, odd, V::load(values.add(LANES)).bits());
                let scale = scale * V::load(token.add(codes.token_scales + step * LANES));
                *sum = V::byte_sums(pairs).mul_add(scale, *sum);
            }
        }
    }
}

/// Codes of any width, one block at a step. The bytes are those of a [`crate::matrix::CodeReader`].
/// `SPLIT` says that a block is two groups.
#[derive(Clone, Copy)]
pub(super) struct AnyWidth<'a, const SPLIT: bool> {
    pub codes: Codes<'a>,
    /// The bytes in half a block.
    pub step: usize,
    pub unpacker: Unpacker,
}

impl<V: Vector, const SPLIT: bool> Weights<V> for AnyWidth<'_, SPLIT> {
    const SUMS: usize = 4;
    const STEP_VALUES: usize = BLOCK;

    #[inline(always)]
    fn run(self, first: usize, factors: &mut [f32]) -> Row {
        self.codes.run::<V>(first, factors)
    }

    #[inline(always)]
    fn next(self, row: Row) -> Row {
        self.codes.next(row)
    }

    #[inline(always)]
    fn address(self, row: Row, step: usize) -> *const u8 {
        row.weights.wrapping_add(2 * step * self.step)
    }

    #[inline(always)]
    unsafe fn start<const TOKENS: usize>(self, row: Row, tokens: &[*const f32; TOKENS]) -> [V; TOKENS] {
        // SAFETY: the caller's promise.
        unsafe { self.codes.bias_terms(row, tokens) }
    }

    #[inline(always)]
    unsafe fn add<const TOKENS: usize>(
        self,
        row: Row,
        step: usize,
        tokens: &[*const f32; TOKENS],
        sums: &mut [V; TOKENS],
    ) {
        let codes = self.codes;
        // SAFETY: the bytes are padded for these reads, and for every step a token has 16 words and a scale.
        unsafe {
            let bytes = Weights::<V>::address(self, row, step);
            let first = V::Int::unpack(*bytes.cast(), &self.unpacker);
            let second = V::Int::unpack(*bytes.add(self.step).cast(), &self.unpacker);
            if SPLIT {
                let scales = [codes.scale::<V>(row, 2 * step), codes.scale::<V>(row, 2 * step + 1)];
                for (sum, token) in sums.iter_mut().zip(tokens) {
                    let values = token.add(2 * step * LANES);
                    let low = V::from_i32(first.dot_i16(V::load(values).bits())) * scales[0];
                    let both = V::from_i32(second.dot_i16(V::load(values.add(LANES)).bits())).mul_add(scales[1], low);
                    *sum = both.mul_add(V::splat(*token.add(codes.token_scales + step)), *sum);
                }
                return;
            }
            let scale = codes.scale::<V>(row, step);
            for (sum, token) in sums.iter_mut().zip(tokens) {
                let values = token.add(2 * step * LANES);
                let pairs = first.dot_i16(V::load(values).bits());
                let pairs = pairs.add_i32(second.dot_i16(V::load(values.add(LANES)).bits()));
                *sum = V::from_i32(pairs).mul_add(scale * V::splat(*token.add(codes.token_scales + step)), *sum);
            }
        }
    }
}
