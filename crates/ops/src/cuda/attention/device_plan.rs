//! A plan in device memory.

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};

use super::plan::{Geometry, Plan, TokenPlan, WorkItem};
use crate::cuda::{device::Cuda, memory::address};

/// `Plan` in `cpp/cuda/attention_plan.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PlanLayout {
    /// Tokens, order and items.
    lists: [u64; 3],
    partials: u64,
    decode_splits: u32,
    capacity: u32,
    item_count: usize,
}

impl PlanLayout {
    /// For sequences that all decode and share nothing.
    pub fn decodes_only(partials: &Array, decode_splits: usize) -> Self {
        Self {
            partials: address(partials),
            decode_splits: decode_splits as u32,
            capacity: partials.dim(1) as u32,
            ..Self::zeroed()
        }
    }
}

/// Room for a plan of up to this size.
#[derive(Clone)]
pub struct DevicePlan {
    pub geometry: Geometry,
    pub items: usize,
    pub partials: usize,
    tokens: usize,
    buffer: Array,
}

impl DevicePlan {
    pub fn new(cuda: &Cuda, geometry: Geometry, tokens: usize, items: usize, partials: usize) -> Self {
        let [.., bytes] = offsets(tokens, items);
        Self { geometry, items, partials, tokens, buffer: cuda.allocator.array(&[bytes], Dtype::U8) }
    }

    /// The room that is left over becomes empty items, and tokens with no partial results.
    pub fn write(&self, cuda: &Cuda, plan: &Plan) {
        let fits = plan.tokens.len() <= self.tokens && plan.items.len() <= self.items && plan.partials <= self.partials;
        assert!(fits, "an attention plan outgrew its limits");
        let lists: [&[u8]; 3] =
            [bytemuck::cast_slice(&plan.tokens), bytemuck::cast_slice(&plan.order), bytemuck::cast_slice(&plan.items)];
        let mut bytes = vec![0; self.buffer.bytes()];
        for (list, offset) in lists.into_iter().zip(offsets(self.tokens, self.items)) {
            bytes[offset..][..list.len()].copy_from_slice(list);
        }
        cuda.write(&self.buffer, 0, &bytes);
    }

    pub fn layout(&self, partials: &Array) -> PlanLayout {
        let [tokens, order, items, _] = offsets(self.tokens, self.items).map(|at| address(&self.buffer) + at as u64);
        PlanLayout {
            lists: [tokens, order, items],
            item_count: self.items,
            ..PlanLayout::decodes_only(partials, self.geometry.decode_splits)
        }
    }
}

/// Of the three lists, and of their end.
fn offsets(tokens: usize, items: usize) -> [usize; 4] {
    let order = tokens * size_of::<TokenPlan>();
    let first_item = order + tokens * size_of::<u32>();
    [0, order, first_item, first_item + items * size_of::<WorkItem>()]
}
