//! Logprobs on the device, and reading them once they reach the host.

use tailrace_mlx::Array;
use tailrace_ops::{HiddenStates, Ops};
use tailrace_types::{Logprobs, TokenId};

/// The result of the `logprobs` op.
pub(crate) struct DeviceLogprobs {
    pub array: Array,
    top: usize,
}

impl DeviceLogprobs {
    pub fn new(ops: &Ops, logits: &HiddenStates, targets: &Array, top: usize) -> Self {
        let top = top.min(logits.width());
        Self { array: ops.logprobs(logits, targets, top), top }
    }

    pub fn parse(&self, bits: &[u32]) -> Vec<Logprobs> {
        let row = |row: &[u32]| {
            let (values, tokens) = row[1..].split_at(self.top);
            let top = tokens
                .iter()
                .zip(values)
                .map(|(&token, &value)| (f32::from_bits(token) as TokenId, f32::from_bits(value)));
            Logprobs { chosen: f32::from_bits(row[0]), top: top.collect() }
        };
        bits.chunks(1 + 2 * self.top).map(row).collect()
    }
}
