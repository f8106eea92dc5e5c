//! Recurrent states in the portable form.
//!
//! One table of all slots would not do. A step reads a state and then writes it, and MLX updates in place only when no
//! queued op still reads the buffer, so each step would copy the whole table. Instead, the states of sequences that
//! decode together stay in the one array that their last step made, and the next step takes that array as it is.

use std::{collections::BTreeMap, ops::Range};

use tailrace_mlx::{Array, Dtype};
use tailrace_types::SlotId;

#[derive(Debug)]
pub(crate) struct Stacks {
    shape: Vec<usize>,
    dtype: Dtype,
    /// Each slot's stack, `[states, ..shape]`, and its place there. A slot that is absent holds zeros.
    slots: BTreeMap<SlotId, (Array, usize)>,
}

impl Stacks {
    pub(super) fn new(shape: &[usize], dtype: Dtype) -> Self {
        Self { shape: shape.to_vec(), dtype, slots: BTreeMap::new() }
    }

    /// The elements in one state.
    pub(super) fn size(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(super) fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.slots.values().map(|(stack, _)| stack)
    }

    /// `[slots, ..shape]`. It adds no node if these very slots were stored together.
    pub(crate) fn get(&self, slots: &[SlotId]) -> Array {
        let zeros = || (Array::zeros(&self.stack_shape(1), self.dtype), 0);
        let places: Vec<_> = slots.iter().map(|slot| self.slots.get(slot).cloned().unwrap_or_else(zeros)).collect();
        let runs = places.chunk_by(|a, b| a.0.id() == b.0.id() && a.1 + 1 == b.1);
        Array::concatenate(&runs.map(|run| run[0].0.slice(0, run[0].1..run[0].1 + run.len())).collect::<Vec<_>>(), 0)
    }

    pub(crate) fn set(&mut self, slots: &[SlotId], stack: &Array) {
        self.slots.extend(slots.iter().enumerate().map(|(place, &slot)| (slot, (stack.clone(), place))));
    }

    /// Gives every slot but those just written an array of its own, so that no old stack stays alive for one state.
    pub(crate) fn detach_except(&mut self, written: &[SlotId]) {
        for (slot, (stack, place)) in &mut self.slots {
            if stack.dim(0) > 1 && !written.contains(slot) {
                *stack = stack.slice(0, *place..*place + 1).copied();
                *place = 0;
            }
        }
    }

    /// As if from a `[1, 1, slots, size]` table.
    pub(super) fn read_rows(&self, runs: &[Range<usize>]) -> Array {
        let slots = slots_in(runs);
        self.get(&slots).reshape(&[1, 1, slots.len(), self.size()]).copied()
    }

    pub(super) fn write_rows(&mut self, runs: &[Range<usize>], source: &Array) {
        let slots = slots_in(runs);
        let stack = source.reshape(&self.stack_shape(slots.len()));
        tailrace_mlx::start([&stack]);
        self.set(&slots, &stack);
    }

    fn stack_shape(&self, count: usize) -> Vec<usize> {
        [&[count], &self.shape[..]].concat()
    }
}

fn slots_in(runs: &[Range<usize>]) -> Vec<SlotId> {
    runs.iter().cloned().flatten().map(|slot| slot as SlotId).collect()
}
