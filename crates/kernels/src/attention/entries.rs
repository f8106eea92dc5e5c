//! Keys or values as the KV cache stores them: `[kv_heads, rows, dim]`, as floats or as 8-bit codes.

use std::ops::Range;

use tailrace_types::{BLOCK_SIZE, BlockId};

use crate::{
    FloatsMut, Matrix, Quantized,
    matrix::Values,
    scratch::Scratch,
    simd::{LANES, Vector},
};

const HIGHEST_CODE: f32 = u8::MAX as f32;

#[derive(Debug)]
pub enum Entries<'a> {
    Dense(FloatsMut<'a>),
    /// A value is `scale * code + bias`, with a scale and a bias for each `group`. Rows are padded to whole groups.
    Quantized {
        codes: &'a mut [u8],
        scales: FloatsMut<'a>,
        biases: FloatsMut<'a>,
        group: usize,
    },
}

impl Entries<'_> {
    /// Cuts it into its heads.
    pub(super) fn split(&mut self, heads: usize) -> Vec<Entries<'_>> {
        match self {
            Self::Dense(values) => values.split(heads).into_iter().map(Entries::Dense).collect(),
            Self::Quantized { codes, scales, biases, group } => {
                let size = codes.len() / heads;
                let heads = codes.chunks_mut(size).zip(scales.split(heads)).zip(biases.split(heads));
                heads
                    .map(|((codes, scales), biases)| Entries::Quantized { codes, scales, biases, group: *group })
                    .collect()
            }
        }
    }

    /// With the heads' rows one after another.
    pub(super) fn matrix(&self, dim: usize) -> Matrix<'_> {
        match self {
            Self::Dense(values) => Matrix::dense(values.as_floats(), dim),
            Self::Quantized { codes, scales, biases, group } => {
                let scales = scales.as_floats();
                let biases = biases.as_floats();
                Matrix::quantized(Quantized::affine(codes, scales, biases, 8, *group), dim.next_multiple_of(*group))
            }
        }
    }

    #[inline(always)]
    pub(super) fn write<V: Vector>(&mut self, row: usize, entry: &[f32]) {
        match self {
            Self::Dense(values) => values.narrow(row * entry.len(), entry),
            Self::Quantized { codes, scales, biases, group } => {
                for (index, values) in (row * entry.len().div_ceil(*group)..).zip(entry.chunks(*group)) {
                    // The range includes zero, which the padding must read as.
                    let lowest = values.iter().copied().fold(0.0, f32::min);
                    let highest = values.iter().copied().fold(0.0, f32::max);
                    // `min` and `max` skip a NaN, which must still reach the logits.
                    let lowest = if values.iter().any(|value| value.is_nan()) { f32::NAN } else { lowest };
                    // Codes are chosen for the bias and scale as stored, so that rounding those costs little.
                    let bias = store::<V>(biases, index, lowest);
                    let scale = store::<V>(scales, index, (highest - bias) / HIGHEST_CODE);
                    let per_unit = if scale > 0.0 { scale.recip() } else { 0.0 };
                    let code = |value: f32| ((value - bias) * per_unit + 0.5) as u8;
                    let (own, padding) = codes[index * *group..][..*group].split_at_mut(values.len());
                    own.iter_mut().zip(values).for_each(|(out, &value)| *out = code(value));
                    padding.fill(code(0.0));
                }
            }
        }
    }
}

/// Returns the value as it was rounded.
#[inline(always)]
fn store<V: Vector>(floats: &mut FloatsMut, index: usize, value: f32) -> f32 {
    let mut value = [value];
    floats.narrow(index, &value);
    floats.as_floats().widen::<V>(index, &mut value);
    value[0]
}

/// Writes the first `dim` values of each of `rows` as f32, `stride` apart.
#[inline(always)]
pub(super) fn widen<V: Vector>(matrix: &Matrix, rows: Range<usize>, dim: usize, out: &mut [f32], stride: usize) {
    let Values::Quantized(Quantized { codes, scales, biases: Some(biases), group, .. }) = matrix.values else {
        return matrix.widen::<V>(rows, 0..dim, out, stride);
    };
    let groups = matrix.cols / group;
    let mut factors = Scratch::new(2 * rows.len() * groups);
    let (row_scales, row_biases) = factors.split_at_mut(rows.len() * groups);
    scales.widen::<V>(rows.start * groups, row_scales);
    biases.widen::<V>(rows.start * groups, row_biases);
    let codes = &codes[rows.start * matrix.cols..rows.end * matrix.cols];
    let vectors_shift = (group / LANES).ilog2();
    V::enter(
        #[inline(always)]
        || {
            for (row, (codes, out)) in codes.chunks(matrix.cols).zip(out.chunks_mut(stride)).enumerate() {
                let vectors = codes.as_chunks::<LANES>().0.iter().zip(out[..dim].chunks_mut(LANES));
                for (vector, (codes, out)) in vectors.enumerate() {
                    let index = row * groups + (vector >> vectors_shift);
                    let codes = V::from_i32(bytemuck::cast(codes.map(i32::from)));
                    codes.mul_add(V::splat(row_scales[index]), V::splat(row_biases[index])).write_some(out);
                }
            }
        },
    );
}

/// The row that holds a sequence's entry.
#[inline(always)]
pub(super) fn row_of(table: &[BlockId], entry: usize) -> usize {
    table[entry / BLOCK_SIZE] as usize * BLOCK_SIZE + entry % BLOCK_SIZE
}

/// The runs of consecutive rows that hold `entries`, each with how many of those entries come before it.
#[inline(always)]
pub(super) fn runs(table: &[BlockId], entries: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut next = entries.start;
    std::iter::from_fn(move || {
        let start = next;
        if start >= entries.end {
            return None;
        }
        let row = row_of(table, start);
        next = (start + 1).next_multiple_of(BLOCK_SIZE);
        while next < entries.end && row_of(table, next) == row + next - start {
            next += BLOCK_SIZE;
        }
        Some((start - entries.start, row..row + next.min(entries.end) - start))
    })
}
