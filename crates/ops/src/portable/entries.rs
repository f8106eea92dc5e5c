//! Reading and writing rows of the KV cache with stock ops.

use std::ops::Range;

use tailrace_mlx::Array;

use super::arrays::indices;
use crate::Storage;

/// Rows to write.
pub enum Target {
    From(usize),
    /// `[1, 1, rows, 1]`.
    Scattered(Array),
}

/// Rows to read.
pub enum Source {
    /// A view, which copies nothing.
    Slice(Range<usize>),
    /// `[batch, heads, entries]`, counting the rows of all the heads one after another.
    Gathered(Array),
}

impl Target {
    pub fn new(runs: &[Range<usize>]) -> Self {
        if let [run] = runs {
            return Self::From(run.start);
        }
        let rows: Vec<u32> = runs.iter().cloned().flatten().map(|row| row as u32).collect();
        Self::Scattered(Array::from_slice(&rows, &[1, 1, rows.len(), 1]))
    }

    /// MLX reuses the buffer if no other handle to it is left, and no queued op still reads it.
    pub fn write(&self, array: &mut Array, rows: &Array) {
        *array = match self {
            Self::From(row) => array.with_slice(2, *row, rows),
            Self::Scattered(places) => array.put_along(places, rows, 2),
        };
    }
}

impl Source {
    /// Of each sequence's runs in arrays shaped as `like`. A short sequence is padded with its own last row: masking
    /// gives a row no weight, but another sequence's row, or an unwritten one, could still bring in a NaN.
    pub fn gathered(sequences: &[Vec<Range<usize>>], like: &Array) -> Self {
        let heads = like.dim(1);
        let longest = sequences.iter().map(|runs| runs.iter().map(Range::len).sum()).max().unwrap_or(0);
        let mut rows = Vec::with_capacity(sequences.len() * heads * longest);
        for runs in sequences {
            for first in (0..heads).map(|head| head * like.dim(2)) {
                let end = rows.len() + longest;
                runs.iter().for_each(|run| rows.extend((first + run.start) as u32..(first + run.end) as u32));
                rows.resize(end, rows[rows.len() - 1]);
            }
        }
        Self::Gathered(Array::from_slice(&rows, &[sequences.len(), heads, longest]))
    }

    /// `[batch, heads, entries, dim]`, as floats.
    pub fn read(&self, storage: &Storage, dim: usize) -> Array {
        let rows = storage.map(|array| match self {
            Self::Slice(rows) => array.slice(2, rows.clone()),
            // Metal's fast gather is the one along the first axis.
            Self::Gathered(rows) => array.reshape(&[array.dim(1) * array.dim(2), array.dim(3)]).take(rows, 0),
        });
        decoded(&rows).slice(3, 0..dim)
    }
}

/// Floats `[.., dim]` in the format of `like`.
pub fn encoded(x: &Array, like: &Storage) -> Storage {
    let Storage::Quantized(format) = like else { return Storage::Dense(x.clone()) };
    let padding = x.dim(3).next_multiple_of(format.group) - x.dim(3);
    let zeros = (padding > 0).then(|| Array::zeros(&[x.dim(0), x.dim(1), x.dim(2), padding], x.dtype()));
    let padded = Array::concatenate(&std::iter::once(x.clone()).chain(zeros).collect::<Vec<_>>(), 3);
    Storage::Quantized(padded.quantize(format.bits, format.group))
}

/// With any padding that the format has.
pub fn decoded(storage: &Storage) -> Array {
    match storage {
        Storage::Dense(array) => array.clone(),
        Storage::Quantized(quantized) => quantized.dequantize(),
        Storage::BlockScaled(_) => unreachable!("a KV cache is dense or affine"),
    }
}

pub fn read_rows(arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array> {
    let rows = indices(runs.iter().cloned().flatten());
    let copies: Vec<_> = arrays.iter().map(|array| array.take(&rows, 2).contiguous()).collect();
    // While a queued op still reads an array, the next update would copy all of it.
    tailrace_mlx::evaluate(&copies);
    tailrace_mlx::device::synchronize();
    copies
}

pub fn write_rows(arrays: &mut [&mut Array], runs: &[Range<usize>], sources: &[Array]) {
    let target = Target::new(runs);
    arrays.iter_mut().zip(sources).for_each(|(array, rows)| target.write(array, rows));
    tailrace_mlx::start(arrays.iter().map(|array| &**array));
}
