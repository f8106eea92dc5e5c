//! The quantised blocks of GGUF files.

use std::{array::from_fn, ops::Range};

use anyhow::{Result, ensure};
use half::f16;
use tailrace_gguf::BlockType;
use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

use super::{
    codes::{Codes, Grid, Repack, pack},
    fp4,
    module::Module,
};
use crate::weights::tensor::{Tensor, from_e8m0};

#[derive(Debug)]
pub struct GgmlBlocks {
    data: Tensor,
    kind: BlockType,
    columns: usize,
}

impl GgmlBlocks {
    pub fn open(module: &Module, data: Tensor, kind: BlockType) -> Result<Self> {
        data.check_shape(module.shape)?;
        let blocks = Self { data, kind, columns: module.columns() };
        ensure!(
            blocks.data.rewrite.columns.is_none_or(|order| order.width.is_multiple_of(blocks.grid().group)),
            "the tensor {} has heads that are narrower than its groups, which cannot be read",
            blocks.data.name
        );
        Ok(blocks)
    }

    fn read_stored(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let (block_weights, block_bytes) = self.kind.block();
        let row_bytes = self.columns / block_weights * block_bytes;
        self.data.read_range(rows.start * row_bytes..rows.end * row_bytes)
    }

    fn decode_all(&self, bytes: &[u8]) -> Codes {
        let (block_weights, block_bytes) = self.kind.block();
        let weights = bytes.len() / block_bytes * block_weights;
        let [scales, biases] = [(); 2].map(|()| Vec::with_capacity(weights / self.grid().group));
        let mut out = Codes { codes: Vec::with_capacity(weights), scales, biases };
        bytes.chunks_exact(block_bytes).for_each(|block| decode(self.kind, block, &mut out));
        out
    }
}

impl Repack for GgmlBlocks {
    fn grid(&self) -> Grid {
        // A K type's scale is an f16 times a small integer, which has too many bits for an f16.
        let (bits, group, exact_in) = match self.kind {
            BlockType::Q4_0 | BlockType::Q4_1 => (4, 32, Dtype::F16),
            BlockType::Q5_0 | BlockType::Q5_1 => (5, 32, Dtype::F16),
            BlockType::Q8_0 => (8, 32, Dtype::F16),
            BlockType::Q4_K => (4, 32, Dtype::F32),
            BlockType::Q5_K => (5, 32, Dtype::F32),
            BlockType::Q6_K => (6, 16, Dtype::F32),
            BlockType::MXFP4 => return fp4::MXFP4,
        };
        Grid { bits, group, exact_in }
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        let out = self.decode_all(&self.read_stored(rows)?);
        let group = self.grid().group;
        let Some(order) = self.data.rewrite.columns else { return Ok(out) };
        let [scales, biases] = [out.scales, out.biases].map(|factors| order.apply(&factors, self.columns, group));
        Ok(Codes { codes: order.apply(&out.codes, self.columns, 1), scales, biases })
    }

    fn block_format(&self) -> Option<BlockFormat> {
        let Grid { bits, group, .. } = self.grid();
        match self.kind {
            // Its groups are reordered, and no longer lie in their blocks.
            _ if self.data.rewrite.columns.is_some() => None,
            BlockType::Q4_1 | BlockType::Q5_1 => None,
            BlockType::Q4_0 | BlockType::Q5_0 | BlockType::Q8_0 => Some(BlockFormat::Symmetric { bits }),
            BlockType::Q4_K | BlockType::Q5_K => Some(BlockFormat::Superblocks { bits, group, has_biases: true }),
            BlockType::Q6_K => Some(BlockFormat::Superblocks { bits, group, has_biases: false }),
            BlockType::MXFP4 => Some(BlockFormat::Mxfp4),
        }
    }

    fn read_blocks(&self, rows: Range<usize>, arrays: &mut [&mut [u8]]) -> Result<()> {
        let bytes = self.read_stored(rows)?;
        let blocks = bytes.chunks_exact(self.kind.block().1);
        match self.kind {
            BlockType::MXFP4 => {
                pack(&blocks.clone().flat_map(|it| nibbles(&it[1..])).collect::<Vec<_>>(), 4, arrays[0])
            }
            _ => pack(&self.decode_all(&bytes).codes, self.grid().bits, arrays[0]),
        }
        for (which, array) in arrays[1..].iter_mut().enumerate() {
            let records = array.chunks_mut(array.len() / blocks.len());
            blocks.clone().zip(records).for_each(|(block, record)| copy_factors(self.kind, block, which, record));
        }
        Ok(())
    }
}

/// Writes a block's scales, or if `which` is 1 its biases, as its [`BlockFormat`] has them.
fn copy_factors(kind: BlockType, block: &[u8], which: usize, record: &mut [u8]) {
    match kind {
        BlockType::Q4_K | BlockType::Q5_K => {
            record[..2].copy_from_slice(&block[2 * which..][..2]);
            for (group, byte) in record[2..].iter_mut().enumerate() {
                let [times, minimum_times] = multipliers(&block[4..16], group);
                *byte = if which == 0 { times } else { minimum_times.wrapping_neg() };
            }
        }
        BlockType::Q6_K => {
            record[..2].copy_from_slice(&block[208..]);
            record[2..].copy_from_slice(&block[192..208]);
        }
        _ => record.copy_from_slice(&block[..record.len()]),
    }
}

fn decode(kind: BlockType, block: &[u8], out: &mut Codes) {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let mut push = |codes: &[u8], scale: f32, bias: f32| {
        out.codes.extend_from_slice(codes);
        out.scales.push(scale);
        out.biases.push(bias);
    };
    match kind {
        BlockType::Q4_0 => push(&nibbles(&block[2..]), half(0), -8.0 * half(0)),
        BlockType::Q4_1 => push(&nibbles(&block[4..]), half(0), half(2)),
        BlockType::Q5_0 => push(&five_bits(&block[2..]), half(0), -16.0 * half(0)),
        BlockType::Q5_1 => push(&five_bits(&block[4..]), half(0), half(2)),
        BlockType::Q8_0 => push(&run(&block[2..]).map(|code| code ^ 0x80), half(0), -128.0 * half(0)),
        BlockType::MXFP4 => {
            let scale = from_e8m0(block[0]) / 2.0;
            push(&nibbles(&block[1..]).map(|it| fp4::CODES[usize::from(it)]), scale, -f32::from(fp4::ZERO) * scale);
        }
        // Two scales, 12 bytes of multipliers, for Q5_K 32 bytes of top bits, and 128 bytes of nibbles.
        BlockType::Q4_K | BlockType::Q5_K => {
            let tops = if kind == BlockType::Q5_K { run(&block[16..]) } else { [0; 32] };
            let [scale, minimum] = [half(0), half(2)];
            for group in 0..8 {
                let lows = run(&block[block.len() - 128 + group / 2 * 32..]);
                let codes: [u8; 32] = from_fn(|at| lows[at] >> (group % 2 * 4) & 15 | (tops[at] >> group & 1) << 4);
                let [times, minimum_times] = multipliers(&block[4..16], group).map(f32::from);
                push(&codes, scale * times, -minimum * minimum_times);
            }
        }
        // 128 bytes of nibbles, 64 of top bits, 16 signed multipliers and a scale.
        BlockType::Q6_K => {
            for pair in 0..8 {
                let lows = run(&block[pair / 4 * 64 + pair % 2 * 32..]);
                let tops = run(&block[128 + pair / 4 * 32..]);
                let place = pair % 4;
                let codes: [u8; 32] =
                    from_fn(|at| lows[at] >> (place / 2 * 4) & 15 | (tops[at] >> (2 * place) & 3) << 4);
                for (codes, &times) in codes.chunks(16).zip(&block[192 + 2 * pair..]) {
                    let scale = half(208) * f32::from(times as i8);
                    push(codes, scale, -32.0 * scale);
                }
            }
        }
    }
}

fn run(bytes: &[u8]) -> [u8; 32] {
    *bytes.first_chunk().expect("a block is whole")
}

/// The low nibbles of 16 bytes, and then their high ones.
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    let bytes: [u8; 16] = *bytes.first_chunk().expect("a block is whole");
    bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
}

/// From four bytes of top bits and then the nibbles.
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    let tops = u32::from_le_bytes(*bytes.first_chunk().expect("a block is whole"));
    let lows = nibbles(&bytes[4..]);
    from_fn(|at| lows[at] | ((tops >> at & 1) as u8) << 4)
}

/// A group's six-bit multipliers of the scale and of the minimum. The last four groups keep their top bits in the bytes
/// of the first four.
fn multipliers(bytes: &[u8], group: usize) -> [u8; 2] {
    match group {
        0..4 => [bytes[group] & 63, bytes[group + 4] & 63],
        _ => [bytes[group + 4] & 15 | bytes[group - 4] >> 6 << 4, bytes[group + 4] >> 4 | bytes[group] >> 6 << 4],
    }
}
