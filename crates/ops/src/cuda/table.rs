//! The table in device memory that describes a step, as `cpp/cuda/step.cuh` declares it.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::Array;

use super::memory::address;
use crate::Batch;

const SPAN_TOKENS: usize = 64;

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
struct Slot {
    first: u64,
    second: u64,
    capacity: u32,
    kv_len: u32,
    row: u32,
    count: u32,
}

/// The addresses of the tokens, of one layer's slots and of the spans.
pub type Step = [u64; 3];

#[derive(Clone, Copy, Default)]
pub struct Table {
    start: u64,
    tokens: usize,
    sequences: usize,
    pub spans: usize,
}

impl Table {
    pub fn of(batch: &Batch<'_>, array: &Array) -> Self {
        let spans = batch.sequences.iter().map(|sequence| sequence.rows.len().div_ceil(SPAN_TOKENS)).sum();
        Self { start: address(array), tokens: batch.token_count(), sequences: batch.sequences.len(), spans }
    }

    pub fn at_layer(&self, layer: usize) -> Step {
        assert!(self.start != 0, "an op that takes a batch must be called inside `step`");
        let spans = self.tokens * size_of::<Token>();
        let slots = spans + self.spans * size_of::<[u32; 2]>() + layer * self.sequences * size_of::<Slot>();
        [0, slots, spans].map(|offset| self.start + offset as u64)
    }
}

/// The table's bytes. Every array of the batch must be in this back end's memory.
pub fn describe(batch: &Batch<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut spans = Vec::new();
    for (index, sequence) in batch.sequences.iter().enumerate() {
        for row in sequence.rows.clone() {
            let (sampled, id) = match (batch.tokens.get(row), &batch.last_sampled) {
                (Some(&crate::Token::Id(id)), _) => (0, id),
                (Some(&crate::Token::Sampled(at)), Some(sampled)) if at < sampled.size() => {
                    (address(sampled) + 4 * at as u64, 0)
                }
                _ => (0, 0),
            };
            let token = Token { sampled, id, sequence: index as u32, position: batch.positions[row], padding: 0 };
            bytes.extend_from_slice(bytemuck::bytes_of(&token));
        }
        spans.extend((0..sequence.rows.len()).step_by(SPAN_TOKENS).map(|offset| [index as u32, offset as u32]));
    }
    bytes.extend_from_slice(bytemuck::cast_slice(&spans));

    let layers = batch.sequences.iter().map(|sequence| sequence.layers.len()).min().unwrap_or(0);
    for layer in 0..layers {
        for sequence in &batch.sequences {
            let (first, second) = sequence.layers[layer].arrays();
            let [capacity, kv_len, row, count] =
                [first.dim(2), sequence.kv_len, sequence.rows.start, sequence.rows.len()];
            let [capacity, kv_len, row, count] = [capacity, kv_len, row, count].map(|value| value as u32);
            let slot = Slot { first: address(first), second: second.map_or(0, address), capacity, kv_len, row, count };
            bytes.extend_from_slice(bytemuck::bytes_of(&slot));
        }
    }
    bytes
}
