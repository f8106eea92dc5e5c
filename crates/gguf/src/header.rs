//! The start of a GGUF file: its metadata, and where each tensor lies.

use std::{
    io::{BufReader, Read},
    ops::Range,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::{Metadata, TensorType};

/// Real headers take about 10 MB. The limit bounds the memory that a corrupt count can ask for.
const LONGEST_HEADER: u64 = 100_000_000;
const MOST_VALUES: u64 = 8_000_000;
const MOST_AXES: u32 = 4;
const ARRAY: u32 = 9;
const CUT_SHORT: &str = "its header is cut short or broken; download it again";

#[derive(Debug)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

#[derive(Debug)]
pub struct TensorInfo {
    pub name: String,
    pub stored: TensorType,
    /// Row-major, with the columns last. The file lists them first.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub bytes: Range<usize>,
}

impl Header {
    /// Reads little more than the header of a `file` with this `length`, and checks that every tensor lies inside it.
    pub fn read(file: impl Read, length: u64) -> Result<Self> {
        let limit = length.min(LONGEST_HEADER);
        let mut reader = Reader { file: BufReader::new(file), position: 0, limit, values_left: MOST_VALUES };
        let start: [u8; 8] = reader.bytes().context("it is too short to be a GGUF file")?;
        ensure!(&start != b"version ", "it is a Git LFS pointer; run `git lfs pull` to get the weights");
        ensure!(start.starts_with(b"GGUF"), "it is not a GGUF file; the older GGML files cannot be read");
        match start[4..] {
            [2 | 3, 0, 0, 0] => {}
            [0, 0, 0, _] => bail!("it is a big-endian GGUF file; fetch the usual little-endian one"),
            _ => bail!("it is GGUF version {}; supported: 2 and 3", start[4]),
        }
        let tensor_count = reader.count()?;
        let key_count = reader.count()?;
        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = reader.text()?;
            let kind = reader.u32()?;
            let value = reader.value(kind).with_context(|| format!("cannot read its `{key}`"))?;
            metadata.0.insert(key, value);
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment: u32 = metadata.or("general.alignment", 32)?;
        ensure!(alignment.is_power_of_two(), "its `general.alignment` cannot be {alignment}");
        let data_start = reader.position.next_multiple_of(alignment.into()) as usize;
        for TensorInfo { bytes, .. } in &mut tensors {
            *bytes = bytes.start.saturating_add(data_start)..bytes.end.saturating_add(data_start);
        }
        let needed = tensors.iter().map(|tensor| tensor.bytes.end as u64).max().unwrap_or(0);
        ensure!(needed <= length, "it is cut short: it has {length} of {needed} bytes; download it again");
        Ok(Self { metadata, tensors })
    }
}

struct Reader<R> {
    file: BufReader<R>,
    position: u64,
    limit: u64,
    values_left: u64,
}

impl<R: Read> Reader<R> {
    fn advance(&mut self, length: u64) -> Result<()> {
        self.position = self.position.saturating_add(length);
        ensure!(self.position <= self.limit, CUT_SHORT);
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.values_left = self.values_left.checked_sub(count).context(CUT_SHORT)?;
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            // JSON has no infinity.
            6 => f64::from(f32::from_le_bytes(self.bytes()?).clamp(f32::MIN, f32::MAX)).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            ARRAY => {
                let kind = self.u32()?;
                ensure!(kind != ARRAY, "it is an array of arrays");
                (0..self.count()?).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => bail!("it has the unknown type {kind}"),
        })
    }

    /// Its bytes are counted from the start of the data.
    fn tensor(&mut self) -> Result<TensorInfo> {
        let name = self.text()?;
        let axes = self.u32()?;
        ensure!((1..=MOST_AXES).contains(&axes), "the tensor {name} has {axes} axes");
        let mut shape = (0..axes).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let stored = TensorType::from_id(self.u32()?, &name)?;
        let start = self.u64()? as usize;
        let (block_weights, block_bytes) = stored.block();
        let size = shape.iter().try_fold(1usize, |size, &axis| size.checked_mul(axis));
        let size = size.filter(|&size| size > 0 && shape[0].is_multiple_of(block_weights));
        let end = size.and_then(|size| (size / block_weights).checked_mul(block_bytes)?.checked_add(start));
        shape.reverse();
        let end = end.with_context(|| format!("the tensor {name} cannot have the shape {shape:?}"))?;
        Ok(TensorInfo { name, stored, shape, bytes: start..end })
    }
}
