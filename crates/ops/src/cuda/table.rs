//! The table in device memory that describes a step, as `cpp/cuda/step.cuh` declares it.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Array;

use super::memory::address;
use crate::Batch;

pub const SPAN_TOKENS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Token {
    sampled: u64,
    id: u32,
    sequence: u32,
    position: [i32; 3],
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sequence {
    tables: [u64; 2],
    kv_len: u32,
    row: u32,
    count: u32,
    slot: u32,
    has_drafts: u32,
    padding: u32,
}

/// The addresses of the tokens, the sequences and the spans.
pub type Step = [u64; 3];

#[derive(Clone, Copy, Default)]
pub struct Table {
    start: u64,
    tokens: usize,
    sequences: usize,
    pub spans: usize,
}

impl Table {
    /// Its sizes, before it has a place.
    pub fn of(batch: &Batch<'_>) -> Self {
        let spans = batch.sequences.iter().map(|sequence| sequence.rows.len().div_ceil(SPAN_TOKENS)).sum();
        Self { start: 0, tokens: batch.token_count(), sequences: batch.sequences.len(), spans }
    }

    pub fn at(self, array: &Array) -> Self {
        Self { start: address(array), ..self }
    }

    pub fn bytes(&self) -> usize {
        self.spans_offset() + self.spans * size_of::<[u32; 2]>()
    }

    pub fn step(&self) -> Step {
        assert!(self.start != 0, "an op that takes a batch must be called inside `step`");
        [0, self.tokens * size_of::<Token>(), self.spans_offset()].map(|offset| self.start + offset as u64)
    }

    /// The table's bytes. `block_tables` are the sequences' addresses on the device.
    ///
    /// Room that the batch leaves is padding: sequences with no token, the last of which owns the spare rows and spans.
    pub fn describe(&self, batch: &Batch<'_>, block_tables: &[[u64; 2]]) -> Vec<u8> {
        let last = self.sequences.saturating_sub(1) as u32;
        let mut tokens = vec![Token { sequence: last, ..Token::zeroed() }; self.tokens];
        let mut sequences = vec![Sequence::zeroed(); self.sequences];
        let mut spans = Vec::new();
        let last_sampled = batch.last_sampled.as_ref().map(|array| (address(array), array.size()));
        for ((sequence, &tables), index) in batch.sequences.iter().zip(block_tables).zip(0..) {
            for row in sequence.rows.clone() {
                let (sampled, id) = match (batch.tokens.get(row), last_sampled) {
                    (Some(&crate::Token::Id(id)), _) => (0, id),
                    (Some(&crate::Token::Sampled(at)), Some((first, count))) if at < count => {
                        (first + 4 * at as u64, 0)
                    }
                    _ => (0, 0),
                };
                tokens[row] = Token { sampled, id, sequence: index, position: batch.positions[row], padding: 0 };
            }
            sequences[index as usize] = Sequence {
                tables,
                kv_len: sequence.kv_len as u32,
                row: sequence.rows.start as u32,
                count: sequence.rows.len() as u32,
                slot: sequence.recurrent.unwrap_or(0),
                has_drafts: sequence.has_drafts.into(),
                padding: 0,
            };
            spans.extend((0..sequence.rows.len() as u32).step_by(SPAN_TOKENS).map(|offset| [index, offset]));
        }
        spans.resize(self.spans, [last, 0]);
        let lists: [&[u8]; 3] =
            [bytemuck::cast_slice(&tokens), bytemuck::cast_slice(&sequences), bytemuck::cast_slice(&spans)];
        lists.concat()
    }

    fn spans_offset(&self) -> usize {
        self.tokens * size_of::<Token>() + self.sequences * size_of::<Sequence>()
    }
}
