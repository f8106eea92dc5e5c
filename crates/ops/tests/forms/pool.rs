//! One layer's pool of blocks, filled and read through its exported bytes by code that shares nothing with the ops.

use std::{ops::Range, sync::Arc};

use half::{bf16, f16};
use tailrace_mlx::Dtype;
use tailrace_ops::{Attention, BatchSequence, KvCache, KvFormat, LayerCacheSpec};
use tailrace_types::{BLOCK_SIZE, BlockId, BlockTables, LayerGroup, NO_BLOCK, PoolSize, Unit};

use crate::harness::{Maker, sequences};

/// How sequences' blocks lie in the pool.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Layout {
    Consecutive,
    /// In descending order, with an unused block between any two.
    Scattered,
    /// Each shares as many of its first blocks as it has filled with the sequence before, up to this many, and the
    /// first two share twice as many.
    Shared(usize),
}

pub struct Pool<'a> {
    make: &'a Maker,
    pub cache: KvCache,
    pub group: LayerGroup,
    window: usize,
    heads: usize,
    /// Of keys, and of values if there are any.
    dims: Vec<usize>,
    format: KvFormat,
}

impl<'a> Pool<'a> {
    pub fn new(make: &'a Maker, spec: &Attention, format: KvFormat, blocks: usize) -> Self {
        let size = PoolSize { full_blocks: blocks, sliding_blocks: blocks, ..PoolSize::default() };
        Self {
            make,
            cache: KvCache::new(&make.ops, &[LayerCacheSpec::of(spec)], format, size),
            group: if spec.window.is_some() { LayerGroup::Sliding } else { LayerGroup::Full },
            window: spec.window.unwrap_or(usize::MAX),
            heads: spec.kv_heads,
            dims: [spec.key_dim].into_iter().chain((!spec.latent).then_some(spec.value_dim)).collect(),
            format,
        }
    }

    /// With random entries for sequences given as `(kv_len, new)`. Every other row holds NaN.
    pub fn with_history(
        make: &'a Maker,
        spec: &Attention,
        format: KvFormat,
        lengths: &[(usize, usize)],
        layout: Layout,
    ) -> (Self, Vec<BatchSequence>) {
        let blocks = 2 * lengths.iter().map(|(kv_len, new)| (kv_len + new).div_ceil(BLOCK_SIZE)).sum::<usize>();
        let mut pool = Self::new(make, spec, format, blocks);
        let mut ids = (0..blocks / 2).map(|id| if layout == Layout::Scattered { blocks - 1 - 2 * id } else { id });
        let mut filled = vec![0; blocks];
        let mut previous: Vec<BlockId> = Vec::new();
        let mut sequences = sequences(lengths);
        for (index, sequence) in sequences.iter_mut().enumerate() {
            let most = if let Layout::Shared(most) = layout { most * if index == 1 { 2 } else { 1 } } else { 0 };
            let mut table = previous[..most.min(previous.len()).min(sequence.kv_len / BLOCK_SIZE)].to_vec();
            table.resize_with(sequence.end().div_ceil(BLOCK_SIZE), || ids.next().unwrap() as BlockId);
            for (place, &block) in table.iter().enumerate() {
                filled[block as usize] = sequence.kv_len.saturating_sub(place * BLOCK_SIZE).min(BLOCK_SIZE);
            }
            previous = table[..sequence.kv_len / BLOCK_SIZE].to_vec();
            table[..pool.first_visible(sequence) / BLOCK_SIZE].fill(NO_BLOCK);
            sequence.tables = tables(table);
        }
        let entry = |rows: usize, row, dim| if row < rows { make.values(dim, 0.0, 1.0) } else { vec![f32::NAN; dim] };
        pool.fill(0..blocks as BlockId, |block, row, dim| entry(filled[block as usize], row, dim));
        (pool, sequences)
    }

    pub fn first_visible(&self, sequence: &BatchSequence) -> usize {
        (sequence.kv_len + 1).saturating_sub(self.window)
    }

    /// `entry` takes a block, a row and a width, and is asked for each head of the keys and of the values.
    pub fn fill(&mut self, blocks: Range<BlockId>, entry: impl Fn(BlockId, usize, usize) -> Vec<f32>) {
        let dtype = self.make.ops.dtype();
        let of_block = |block| {
            let mut bytes = Vec::new();
            for &dim in &self.dims {
                let rows = (0..self.heads * BLOCK_SIZE).map(|row| entry(block, row % BLOCK_SIZE, dim));
                if self.format == KvFormat::Float {
                    bytes.extend(to_bytes(&rows.flatten().collect::<Vec<_>>(), dtype));
                    continue;
                }
                // A scale of 1/128 and a bias of -1 are exact in every type.
                let groups = dim.div_ceil(KvFormat::group(dim));
                let mut scales = Vec::new();
                for mut row in rows {
                    scales.extend(vec![if row[0].is_nan() { f32::NAN } else { 1.0 / 128.0 }; groups]);
                    row.resize(groups * KvFormat::group(dim), 0.0);
                    bytes.extend(row.iter().map(|value| ((value + 1.0) * 128.0) as u8));
                }
                bytes.extend(to_bytes(&scales, dtype));
                bytes.extend(to_bytes(&vec![-1.0; scales.len()], dtype));
            }
            bytes
        };
        let bytes: Vec<Vec<u8>> = blocks.clone().map(of_block).collect();
        let units: Vec<_> = blocks.map(|block| Unit::Block(self.group, block)).collect();
        self.cache.import(&units, &bytes.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }

    /// The keys, and any values, of some of a sequence's entries, as `[entries, heads, dim]`.
    pub fn read(&mut self, table: &[BlockId], entries: Range<usize>) -> Vec<Vec<f32>> {
        let places = entries.start / BLOCK_SIZE..entries.end.div_ceil(BLOCK_SIZE);
        let units: Vec<_> = table[places.clone()].iter().map(|&block| Unit::Block(self.group, block)).collect();
        let blocks: Vec<_> = self.cache.export(&units).wait().iter().map(|bytes| self.decode(bytes)).collect();
        let of_kind = |(kind, &dim): (usize, &usize)| {
            let mut values = Vec::new();
            for (entry, head) in entries.clone().flat_map(|entry| (0..self.heads).map(move |head| (entry, head))) {
                let block = &blocks[entry / BLOCK_SIZE - places.start][kind];
                values.extend(&block[(head * BLOCK_SIZE + entry % BLOCK_SIZE) * dim..][..dim]);
            }
            values
        };
        self.dims.iter().enumerate().map(of_kind).collect()
    }

    /// A block's keys and values, each `[heads, rows, dim]`.
    fn decode(&self, mut bytes: &[u8]) -> Vec<Vec<f32>> {
        let dtype = self.make.ops.dtype();
        let rows = self.heads * BLOCK_SIZE;
        let mut take = |count: usize| bytes.split_off(..count).unwrap();
        let of_kind = |&dim: &usize| {
            if self.format == KvFormat::Float {
                return from_bytes(take(rows * dim * dtype.size()), dtype);
            }
            let group = KvFormat::group(dim);
            let width = dim.next_multiple_of(group);
            let codes = take(rows * width);
            let [scales, biases] = [(); 2].map(|()| from_bytes(take(rows * width / group * dtype.size()), dtype));
            let places = (0..rows * width).filter(|at| at % width < dim);
            places.map(|at| scales[at / group] * f32::from(codes[at]) + biases[at / group]).collect()
        };
        let kinds = self.dims.iter().map(of_kind).collect();
        assert!(bytes.is_empty(), "a block is longer than its arrays");
        kinds
    }
}

/// The same table for both groups.
pub fn tables(table: Vec<BlockId>) -> BlockTables {
    let table = Arc::new(table);
    BlockTables { full: table.clone(), sliding: table }
}

pub fn to_bytes(values: &[f32], dtype: Dtype) -> Vec<u8> {
    match dtype {
        Dtype::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        Dtype::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    }
}

pub fn from_bytes(bytes: &[u8], dtype: Dtype) -> Vec<f32> {
    match dtype {
        Dtype::Bf16 => bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        Dtype::F16 => bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    }
}
