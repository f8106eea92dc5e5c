//! Integer codes with their scales and biases: what every format is repacked through on its way to the affine scheme.

use std::{fmt::Debug, iter::repeat_n, ops::Range};

use anyhow::Result;
use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

use crate::weights::scheme::QuantScheme;

/// A stored matrix that the affine scheme holds with no loss.
pub trait Repack: Debug + Send + Sync {
    fn grid(&self) -> Grid;

    fn read(&self, rows: Range<usize>) -> Result<Codes>;

    /// The fewest rows that are worth reading together.
    fn rows_per_read(&self) -> usize {
        1
    }

    /// A format that holds it in less memory, for the forms of the ops that can read it.
    fn block_format(&self) -> Option<BlockFormat> {
        None
    }

    /// Fills these rows' share of each array of that format.
    fn read_blocks(&self, _rows: Range<usize>, _arrays: &mut [&mut [u8]]) -> Result<()> {
        unreachable!("{self:?} has no block format")
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub bits: usize,
    /// The stored weights that share a scale: a multiple of 16.
    pub group: usize,
    /// The narrowest type that holds every scale and bias exactly.
    pub exact_in: Dtype,
}

/// Whole rows, with a byte for each code.
pub struct Codes {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub biases: Vec<f32>,
}

impl Grid {
    /// In a model of precision `dtype`.
    pub fn scheme(self, dtype: Dtype) -> QuantScheme {
        let group = [128, 64, 32].into_iter().find(|&group| self.group.is_multiple_of(group)).unwrap_or(16);
        QuantScheme::Affine { bits: self.bits, group, scales: if self.exact_in == dtype { dtype } else { Dtype::F32 } }
    }
}

impl Codes {
    /// From weights that are `scale * (code - zero)`.
    pub fn with_zeros(codes: Vec<u8>, scales: Vec<f32>, zeros: impl IntoIterator<Item = u8>) -> Self {
        let biases = scales.iter().zip(zeros).map(|(scale, zero)| -scale * f32::from(zero)).collect();
        Self { codes, scales, biases }
    }

    pub fn floats(&self) -> Vec<f32> {
        let groups = self.codes.chunks(self.codes.len() / self.scales.len()).zip(self.scales.iter().zip(&self.biases));
        groups
            .flat_map(|(codes, (scale, bias))| codes.iter().map(move |&code| scale * f32::from(code) + bias))
            .collect()
    }

    /// The scales and the biases, repeated for smaller groups.
    pub fn factors(&self, group: usize) -> [Vec<f32>; 2] {
        let copies = self.codes.len() / self.scales.len() / group;
        [&self.scales, &self.biases].map(|factors| factors.iter().flat_map(|&it| repeat_n(it, copies)).collect())
    }
}

/// Writes whole runs of eight codes as a little-endian stream of `bits` each.
pub fn pack(codes: &[u8], bits: usize, stream: &mut [u8]) {
    fn pack_as<const BITS: usize>(codes: &[u8], stream: &mut [u8]) {
        for (codes, bytes) in codes.as_chunks::<8>().0.iter().zip(stream.as_chunks_mut::<BITS>().0) {
            let run = codes.iter().rev().fold(0, |run, &code| run << BITS | u64::from(code));
            bytes.copy_from_slice(&run.to_le_bytes()[..BITS]);
        }
    }
    match bits {
        2 => pack_as::<2>(codes, stream),
        3 => pack_as::<3>(codes, stream),
        4 => pack_as::<4>(codes, stream),
        5 => pack_as::<5>(codes, stream),
        6 => pack_as::<6>(codes, stream),
        _ => stream.copy_from_slice(codes),
    }
}

/// The reverse of [`pack`]. A last run may be partial.
pub fn unpack(stream: &[u8], bits: usize) -> Vec<u8> {
    let mut codes = vec![0; stream.len().div_ceil(bits) * 8];
    for (bytes, codes) in stream.chunks(bits).zip(codes.as_chunks_mut::<8>().0) {
        let run = bytes.iter().rev().fold(0, |run, &byte| run << 8 | u64::from(byte));
        *codes = std::array::from_fn(|at| (run >> (at * bits) & ((1 << bits) - 1)) as u8);
    }
    codes
}

/// `[columns, rows]` from `[rows, columns]`.
pub fn transposed<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}
