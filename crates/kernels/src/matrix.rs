//! Weight matrices, read in place in MLX's row-major layouts.

use std::ops::Range;

use crate::{
    CodeKind, Cpu, Floats, Quantized,
    simd::{Vector, math, vectorised},
};

#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) values: Values<'a>,
    /// Whether its whole tiles are. See `interleave.rs`.
    pub(crate) is_interleaved: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Values<'a> {
    Dense(Floats<'a>),
    Quantized(Quantized<'a>),
}

impl Cpu {
    /// Writes the given rows of `table`, times `scale`.
    pub fn embed(&self, table: &Matrix, rows: &[usize], scale: f32, out: &mut [f32]) {
        self.for_rows(out, table.cols, &|token, out| {
            assert!(rows[token] < table.rows, "token {} is outside a vocabulary of {}", rows[token], table.rows);
            vectorised!(self.isa, V => table.as_rows::<V>(rows[token]..rows[token] + 1, #[inline(always)] |table, row| {
                table.widen::<V>(row, 0..table.cols, out, table.cols);
            }));
            math::scale(out, scale);
        });
    }
}

impl<'a> Matrix<'a> {
    pub fn dense(values: Floats<'a>, cols: usize) -> Self {
        assert!(cols > 0 && values.len().is_multiple_of(cols), "the weights are not whole rows of {cols}");
        Self { rows: values.len() / cols, cols, values: Values::Dense(values), is_interleaved: false }
    }

    pub fn quantized(values: Quantized<'a>, cols: usize) -> Self {
        Self { rows: values.check(cols), cols, values: Values::Quantized(values), is_interleaved: false }
    }

    /// One of `count` matrices whose rows follow one another.
    pub(crate) fn member(&self, index: usize, count: usize) -> Self {
        let rows = index * (self.rows / count)..(index + 1) * (self.rows / count);
        let start = rows.start * self.cols;
        let end = rows.end * self.cols;
        let values = match self.values {
            Values::Dense(values) => Values::Dense(values.slice(start..end)),
            Values::Quantized(q) => Values::Quantized(q.slice(start..end)),
        };
        Self { rows: rows.len(), values, ..*self }
    }

    /// How many bits a value or a code takes.
    #[inline(always)]
    pub(crate) fn bits(&self) -> usize {
        match self.values {
            Values::Dense(Floats::F32(_)) => 32,
            Values::Dense(_) => 16,
            Values::Quantized(q) => q.bits,
        }
    }

    /// The kind of code, the bits and the group size, if it is quantised.
    #[inline(always)]
    pub(crate) fn quantization(&self) -> Option<(CodeKind, usize, usize)> {
        match self.values {
            Values::Dense(_) => None,
            Values::Quantized(q) => Some((q.kind, q.bits, q.group)),
        }
    }

    /// How many scales a row has.
    #[inline(always)]
    pub(crate) fn groups(&self) -> usize {
        self.quantization().map_or(0, |(.., group)| self.cols / group)
    }

    /// The values or codes of some rows.
    #[inline(always)]
    pub(crate) fn bytes(&self, rows: Range<usize>) -> &'a [u8] {
        let all = match self.values {
            Values::Dense(values) => values.bytes(),
            Values::Quantized(q) => q.codes,
        };
        &all[rows.start * self.cols * self.bits() / 8..rows.end * self.cols * self.bits() / 8]
    }

    /// Writes part of each of `rows` as f32, `stride` apart. A quantised row is cut only at multiples of 256.
    #[inline(always)]
    pub(crate) fn widen<V: Vector>(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [f32], stride: usize) {
        assert!(!self.is_interleaved);
        V::enter(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_mut(stride)) {
                    let start = row * self.cols + cols.start;
                    let out = &mut out[..cols.len()];
                    match &self.values {
                        Values::Dense(values) => values.widen::<V>(start, out),
                        Values::Quantized(values) => values.widen::<V>(start, out),
                    }
                }
            },
        );
    }
}
