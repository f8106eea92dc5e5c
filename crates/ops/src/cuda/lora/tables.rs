//! What the LoRA kernels look up on the device: each row's adapter, and each adapter's weights in a matmul.

use std::cell::{OnceCell, RefCell};

use bytemuck::{Pod, Zeroable};
use tailrace_mlx::{Array, Dtype};
use tailrace_types::AdapterId;

use super::TILE_SIZE;
use crate::{
    Batch, Lora, LoraSet, LoraSpan,
    cuda::{
        device::Cuda,
        memory::{address, optional_address},
    },
    lora::AdapterRows,
};

/// Far more rows than a step in a CUDA graph has.
const REPLAYED_ROWS: usize = 4096;

/// The small numbers by which kernels know adapters. The base model's is zero.
#[derive(Default)]
pub struct AdapterSlots {
    /// From slot one on, in the order that they were first met.
    adapters: RefCell<Vec<AdapterId>>,
    /// The slot of each row of the graph that is replayed next.
    replayed: OnceCell<Array>,
}

/// These two are declared in `cpp/cuda/lora.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Adapter {
    down: u64,
    scale: u64,
    bias: u64,
    ranks: u32,
    first_span: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    up: u64,
    outputs: [u32; 2],
    first_rank: u32,
    ranks: u32,
}

impl AdapterSlots {
    fn of(&self, adapter: AdapterId) -> usize {
        let mut adapters = self.adapters.borrow_mut();
        let known = adapters.iter().position(|&it| it == adapter);
        1 + known.unwrap_or_else(|| {
            adapters.push(adapter);
            adapters.len() - 1
        })
    }

    fn by_row(&self, rows: &AdapterRows, count: usize) -> Vec<u32> {
        let mut slots = vec![0; count];
        for (adapter, rows) in &rows.groups {
            let slot = self.of(*adapter) as u32;
            rows.iter().for_each(|&row| slots[row] = slot);
        }
        slots
    }
}

impl Span {
    fn of(span: &LoraSpan) -> Self {
        Self {
            up: optional_address(&span.up),
            outputs: [span.outputs.start as u32, span.outputs.end as u32],
            first_rank: span.first_rank as u32,
            ranks: span.up.as_ref().map_or(0, |up| up.dim(-2) as u32),
        }
    }
}

impl Cuda {
    /// Must come before each replay. The rows that pad the batch keep older slots, which do them no harm.
    pub(in crate::cuda) fn write_replayed_adapters(&self, batch: &Batch<'_>) {
        if batch.has_adapters() {
            let slots = self.adapter_slots.by_row(&AdapterRows::of(&batch.sequences), batch.token_count());
            self.write(self.replayed_slots(), 0, bytemuck::cast_slice(&slots));
        }
    }

    /// The address of the slots of these `count` rows, and the most runs of one slot in a tile.
    pub(super) fn row_slots(&self, rows: &AdapterRows, count: usize) -> (u64, usize) {
        if self.is_recording() {
            assert!(!rows.is_selection && count <= REPLAYED_ROWS, "a CUDA graph can adapt only its batch's own rows");
            return (address(self.replayed_slots()), TILE_SIZE);
        }
        let (slots, tile_kinds) = rows.on_device.get_or_init(|| {
            let slots = self.adapter_slots.by_row(rows, count);
            let runs = |tile: &[u32]| tile.chunk_by(u32::eq).count();
            (self.upload_table(&slots), slots.chunks(TILE_SIZE).map(runs).max().unwrap_or(0))
        });
        (address(slots), *tile_kinds)
    }

    /// The adapters by slot, and all their spans.
    pub(super) fn adapter_tables<'a>(&self, set: &'a LoraSet) -> &'a [Array; 2] {
        if self.is_recording() {
            // A graph keeps alive the arrays whose addresses it took, and the tables may be older than it.
            set.iter().flat_map(Lora::arrays).for_each(|array| _ = address(array));
        }
        set.on_device.get_or_init(|| {
            let mut adapters = Vec::new();
            let mut spans = Vec::new();
            for lora in set.iter() {
                let slot = self.adapter_slots.of(lora.adapter);
                adapters.resize(adapters.len().max(slot + 1), Adapter::zeroed());
                adapters[slot] = Adapter {
                    down: address(lora.down.arrays()[0]),
                    scale: optional_address(&lora.scale),
                    bias: optional_address(&lora.bias),
                    ranks: lora.down.rows() as u32,
                    first_span: spans.len() as u32,
                };
                spans.extend(lora.spans.iter().map(Span::of));
            }
            [self.upload_table(&adapters), self.upload_table(&spans)]
        })
    }

    fn replayed_slots(&self) -> &Array {
        self.adapter_slots.replayed.get_or_init(|| self.zeroed(&[REPLAYED_ROWS], Dtype::U32))
    }

    /// With a row of bytes for each entry.
    fn upload_table<T: Pod>(&self, entries: &[T]) -> Array {
        let table = self.allocator.array(&[entries.len(), size_of::<T>()], Dtype::U8);
        self.write(&table, 0, bytemuck::cast_slice(entries));
        table
    }
}
