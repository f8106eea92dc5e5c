//! Weight matrices, read in place in MLX's row-major layouts.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use crate::{
    Cpu, Floats,
    simd::{Integers, LANES, Unpacker, Vector, math, vectorised},
};

/// The values in a block of quantised activations. A group of weights is whole blocks, or half of one.
pub(crate) const BLOCK: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) values: Values<'a>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Values<'a> {
    Dense(Floats<'a>),
    Quantized(Quantized<'a>),
}

/// Affine quantisation: a weight is `scale * code + bias`, with a scale and a bias for each `group` along a row.
#[derive(Debug, Clone, Copy)]
pub struct Quantized<'a> {
    /// A little-endian stream of codes of `bits` each.
    pub codes: &'a [u8],
    pub scales: Floats<'a>,
    pub biases: Floats<'a>,
    pub bits: usize,
    pub group: usize,
}

impl Cpu {
    /// Writes the given rows of `table`, times `scale`.
    pub fn embed(&self, table: &Matrix, rows: &[usize], scale: f32, out: &mut [f32]) {
        self.for_rows(out, table.cols, &|token, out| {
            assert!(rows[token] < table.rows, "token {} is outside a vocabulary of {}", rows[token], table.rows);
            vectorised!(self.isa, V => table.widen::<V>(rows[token]..rows[token] + 1, 0..table.cols, out, table.cols));
            math::scale(out, scale);
        });
    }
}

impl<'a> Matrix<'a> {
    pub fn dense(values: Floats<'a>, cols: usize) -> Self {
        assert!(cols > 0 && values.len().is_multiple_of(cols), "the weights are not whole rows of {cols}");
        Self { rows: values.len() / cols, cols, values: Values::Dense(values) }
    }

    pub fn quantized(values: Quantized<'a>, cols: usize) -> Self {
        let Quantized { codes, scales, biases, bits, group } = values;
        assert!((1..=8).contains(&bits), "{bits}-bit weights are not supported");
        assert!(matches!(group, 16 | 32 | 64 | 128), "groups of {group} weights are not supported");
        assert!(cols > 0 && cols.is_multiple_of(group.max(BLOCK)), "rows of {cols} do not suit groups of {group}");
        let rows = scales.len() * group / cols;
        assert!(
            codes.len() * 8 == rows * cols * bits
                && scales.len() * group == rows * cols
                && biases.len() == scales.len(),
            "the codes, scales and biases disagree in size"
        );
        Self { rows, cols, values: Values::Quantized(values) }
    }

    /// One of `count` matrices whose rows follow one another.
    pub(crate) fn member(&self, index: usize, count: usize) -> Self {
        let rows = index * (self.rows / count)..(index + 1) * (self.rows / count);
        let start = rows.start * self.cols;
        let end = rows.end * self.cols;
        let values = match self.values {
            Values::Dense(values) => Values::Dense(values.slice(start..end)),
            Values::Quantized(q) => Values::Quantized(Quantized {
                codes: &q.codes[start * q.bits / 8..end * q.bits / 8],
                scales: q.scales.slice(start / q.group..end / q.group),
                biases: q.biases.slice(start / q.group..end / q.group),
                ..q
            }),
        };
        Self { rows: rows.len(), cols: self.cols, values }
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

    /// The bits and the group size, if it is quantised.
    pub(crate) fn quantization(&self) -> Option<(usize, usize)> {
        match self.values {
            Values::Dense(_) => None,
            Values::Quantized(q) => Some((q.bits, q.group)),
        }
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

    /// Writes part of each of `rows` as f32, `stride` apart. In a quantised matrix the part must be whole groups.
    #[inline(always)]
    pub(crate) fn widen<V: Vector>(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [f32], stride: usize) {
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

impl Quantized<'_> {
    /// The codes of a stretch of weights, which must be whole groups.
    #[inline(always)]
    pub(crate) fn reader(&self, weights: Range<usize>) -> CodeReader<'_> {
        static BY_WIDTH: LazyLock<[Unpacker; 8]> = LazyLock::new(|| std::array::from_fn(|at| Unpacker::new(at + 1)));
        let start = weights.start * self.bits / 8;
        let end = weights.end * self.bits / 8;
        let step = 2 * self.bits;
        let bytes = match self.codes.get(start..end + 16 - step) {
            Some(bytes) => Cow::Borrowed(bytes),
            None => Cow::Owned([&self.codes[start..end], &[0; 16]].concat()),
        };
        CodeReader { bytes, step, unpacker: BY_WIDTH[self.bits - 1] }
    }

    #[inline(always)]
    fn widen<V: Vector>(&self, start: usize, out: &mut [f32]) {
        let reader = self.reader(start..start + out.len());
        let mut index = 0;
        let mut scales = [0.0; LANES];
        let mut biases = [0.0; LANES];
        for (stretch, out) in out.chunks_mut(LANES * self.group).enumerate() {
            let first = start / self.group + stretch * LANES;
            let groups = out.len() / self.group;
            self.scales.widen::<V>(first, &mut scales[..groups]);
            self.biases.widen::<V>(first, &mut biases[..groups]);
            for ((out, scale), bias) in out.chunks_mut(self.group).zip(scales).zip(biases) {
                for out in out.as_chunks_mut::<16>().0 {
                    let codes: [i16; 16] = bytemuck::cast(reader.read::<V>(index));
                    for (weight, code) in out.iter_mut().zip(codes) {
                        *weight = scale * f32::from(code) + bias;
                    }
                    index += 1;
                }
            }
        }
    }
}

/// Codes of any width, 16 at a time.
pub(crate) struct CodeReader<'a> {
    /// Every read takes 16 bytes, however narrow the codes, so the end of a matrix is copied and padded.
    pub bytes: Cow<'a, [u8]>,
    /// The bytes in 16 codes.
    pub step: usize,
    pub unpacker: Unpacker,
}

impl CodeReader<'_> {
    /// The codes from `16 * index` on, as i16.
    #[inline(always)]
    pub fn read<V: Vector>(&self, index: usize) -> V::Int {
        V::Int::unpack(*self.bytes[index * self.step..].first_chunk().expect("the bytes are padded"), &self.unpacker)
    }
}
