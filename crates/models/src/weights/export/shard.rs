//! Writing one safetensors file, a piece at a time.
//!
//! The library's writer wants each tensor whole and in turn, where quantising makes three at once.

use std::{cmp::Reverse, fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::Result;
use rayon::prelude::*;
use serde_json::json;
use tailrace_mlx::Dtype;

use super::Entry;
use crate::weights::{Rows, tensor::Tensor};

const COPY_BYTES: usize = 8 << 20;

struct Stored {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    bytes: usize,
    /// From the start of the data.
    offset: usize,
}

/// Returns the names of its tensors.
pub(super) fn write(
    path: &Path,
    entries: &[Entry],
    dtype: Dtype,
    written: &(dyn Fn(usize) + Sync),
) -> Result<Vec<String>> {
    let mut tensors: Vec<Vec<Stored>> = entries.iter().map(|entry| entry.tensors(dtype)).collect();
    let mut in_order: Vec<&mut Stored> = tensors.iter_mut().flatten().collect();
    // The format allows no gaps, so only the widest elements coming first keeps them all aligned.
    in_order.sort_by_key(|tensor| Reverse(tensor.bytes / tensor.shape.iter().product::<usize>().max(1)));
    let mut header = json!({ "__metadata__": { "format": "mlx" } });
    let mut end = 0;
    for tensor in in_order {
        tensor.offset = end;
        end += tensor.bytes;
        header[&tensor.name] =
            json!({ "dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [tensor.offset, end] });
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let file = File::create_new(path)?;
    file.write_all_at(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat(), 0)?;
    let put = |offset: usize, bytes: &[u8]| {
        file.write_all_at(bytes, (8 + header.len() + offset) as u64)?;
        written(bytes.len());
        Ok(())
    };
    entries.par_iter().zip(&tensors).try_for_each(|(entry, stored)| match entry {
        Entry::Copy { tensor, .. } => copy(tensor, stored[0].offset, &put),
        Entry::Matrix { rows, .. } => quantize(rows, stored, dtype, &put),
    })?;
    Ok(tensors.into_iter().flatten().map(|tensor| tensor.name).collect())
}

fn copy(tensor: &Tensor, offset: usize, put: &impl Fn(usize, &[u8]) -> Result<()>) -> Result<()> {
    for start in (0..tensor.bytes.len()).step_by(COPY_BYTES) {
        let mut bytes = vec![0; COPY_BYTES.min(tensor.bytes.len() - start)];
        match tensor.float_dtype() {
            Some(dtype) => tensor.read_as(start / dtype.size(), dtype, &mut bytes)?,
            None => tensor.read_bytes(start, &mut bytes)?,
        }
        put(offset + start, &bytes)?;
    }
    Ok(())
}

fn quantize(
    runs: &[Rows],
    stored: &[Stored],
    dtype: Dtype,
    put: &(impl Fn(usize, &[u8]) -> Result<()> + Sync),
) -> Result<()> {
    let mut pieces = Vec::new();
    let mut total = 0;
    for rows in runs {
        let step = rows.rows_per_read();
        let piece = |first| (total + first, rows.slice(first, step.min(rows.count() - first)));
        pieces.extend((0..rows.count()).step_by(step).map(piece));
        total += rows.count();
    }
    pieces.par_iter().try_for_each(|(first, rows)| {
        let mut buffers: Vec<Vec<u8>> = stored.iter().map(|it| vec![0; it.bytes / total * rows.count()]).collect();
        rows.read_into(dtype, &mut buffers.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
        stored.iter().zip(&buffers).try_for_each(|(it, bytes)| put(it.offset + it.bytes / total * first, bytes))
    })
}

impl Entry {
    pub(super) fn bytes(&self, dtype: Dtype) -> usize {
        self.tensors(dtype).iter().map(|tensor| tensor.bytes).sum()
    }

    fn tensors(&self, dtype: Dtype) -> Vec<Stored> {
        match self {
            Self::Copy { name, tensor } => {
                let Tensor { stored, shape, bytes, .. } = tensor;
                vec![Stored {
                    name: name.clone(),
                    dtype: stored.to_string(),
                    shape: shape.clone(),
                    bytes: bytes.len(),
                    offset: 0,
                }]
            }
            Self::Matrix { module, shape, rows } => {
                let arrays = rows[0].scheme.arrays(rows[0].columns, dtype);
                let tensors = arrays.into_iter().zip(["weight", "scales", "biases"]).map(|((width, dtype), part)| {
                    let shape = [&shape[..shape.len() - 1], &[width]].concat();
                    let bytes = shape.iter().product::<usize>() * dtype.size();
                    Stored {
                        name: format!("{module}.{part}"),
                        dtype: dtype.to_string().to_uppercase(),
                        shape,
                        bytes,
                        offset: 0,
                    }
                });
                tensors.collect()
            }
        }
    }
}
