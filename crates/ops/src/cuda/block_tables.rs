//! The device's copies of the sequences' block tables. A step uploads only the part of a table that has changed.

use std::{collections::HashMap, mem, sync::Arc};

use tailrace_mlx::{Array, Dtype};
use tailrace_types::{BlockId, LayerGroup, SequenceId};

use super::{device::Cuda, memory::address};
use crate::BatchSequence;

const SMALLEST_CAPACITY: usize = 64;

/// Those of the last step. A sequence that sits a step out has its tables uploaded again.
#[derive(Default)]
pub struct DeviceTables {
    by_sequence: HashMap<(SequenceId, LayerGroup), DeviceTable>,
    /// Ids are only hints, so a step may use one twice.
    displaced: Vec<DeviceTable>,
}

struct DeviceTable {
    blocks: Arc<Vec<BlockId>>,
    array: Array,
}

impl DeviceTables {
    /// Returns the addresses of each sequence's full and sliding table, which hold until the next call.
    pub fn update(&mut self, cuda: &Cuda, sequences: &[BatchSequence]) -> Vec<[u64; 2]> {
        let mut previous = mem::take(self).by_sequence;
        let mut update = |sequence: &BatchSequence, group| {
            let blocks = sequence.tables.of(group);
            if blocks.is_empty() {
                return 0;
            }
            let key = (sequence.id, group);
            let table = DeviceTable::updated(cuda, previous.remove(&key), blocks);
            let address = address(&table.array);
            self.displaced.extend(self.by_sequence.insert(key, table));
            address
        };
        sequences.iter().map(|it| [LayerGroup::Full, LayerGroup::Sliding].map(|group| update(it, group))).collect()
    }
}

impl DeviceTable {
    fn updated(cuda: &Cuda, old: Option<Self>, blocks: &Arc<Vec<BlockId>>) -> Self {
        let (array, unchanged) = match old.filter(|old| old.array.size() >= blocks.len()) {
            Some(old) if Arc::ptr_eq(&old.blocks, blocks) => return old,
            Some(old) => (old.array, old.blocks.iter().zip(blocks.iter()).take_while(|(a, b)| a == b).count()),
            None => (cuda.allocator.array(&[blocks.len().next_power_of_two().max(SMALLEST_CAPACITY)], Dtype::U32), 0),
        };
        cuda.write(&array, unchanged * size_of::<BlockId>(), bytemuck::cast_slice(&blocks[unchanged..]));
        Self { blocks: blocks.clone(), array }
    }
}
