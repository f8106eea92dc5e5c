//! Running a step: eagerly, or as a CUDA graph that is captured once for a bucket of batch sizes.

use tailrace_mlx::{Array, Dtype, catch, raise};

use super::{
    attention::{DevicePlan, Plan},
    device::Cuda,
    graph::{CudaGraph, Recording, Variant},
    memory::{address, addressed_by},
    table::{Table, describe},
    transfer::with_backing,
};
use crate::{Batch, HiddenStates};

/// A larger batch runs long enough to hide the cost of launching each kernel.
pub const MAX_GRAPH_BATCH_SIZE: usize = 256;

type Forward<'a> = &'a mut dyn FnMut(&mut Batch<'_>) -> HiddenStates;

/// A decode step of some batch size, with what it takes to replay it safely.
pub struct CapturedStep {
    unshared: CudaGraph,
    /// The same step with cascade attention, if it can have any.
    shared: Option<CudaGraph>,
    /// The step's description on the device. It is rewritten before each replay, and so are the plans of `shared`.
    table: Array,
    plans: Vec<DevicePlan>,
    output: HiddenStates,
    /// Tells which KV cache it reads and writes. Its address cannot come back while this keeps it.
    first_cache_array: Option<Array>,
    /// The graphs hold their addresses.
    _weights: Vec<Array>,
}

/// The largest graph that a batch is padded to. Padding costs most where a row reads its own experts or is a large share
/// of the work, so small buckets are close together.
pub fn bucket(size: usize) -> usize {
    size.next_multiple_of(match size {
        0..=8 => 1,
        9..=16 => 2,
        17..=32 => 4,
        33..=64 => 8,
        65..=128 => 16,
        _ => 32,
    })
}

impl Cuda {
    pub(super) fn run_step(&self, batch: &mut Batch<'_>, forward: Forward<'_>) -> HiddenStates {
        self.allocator.trim();
        batch.last_sampled = batch.last_sampled.as_ref().map(|array| self.own(array));
        let block_tables = self.block_tables.borrow_mut().update(self, &batch.sequences);
        let size = batch.sequences.len();
        if !batch.allow_cuda_graph || !(1..=MAX_GRAPH_BATCH_SIZE).contains(&size) {
            let table = self.new_table(batch);
            self.write(&table, 0, &describe(batch, &block_tables, 0));
            return self.with_table(&table, batch, forward).0.unwrap_or_else(|error| raise(error));
        }

        let cache = batch.cache.arrays().first().map(|array| address(array));
        let mut steps = self.captured_steps.borrow_mut();
        steps.retain(|_, step| step.first_cache_array.as_ref().map(address) == cache);
        let has_adapters = batch.has_adapters();
        let fitting = (has_adapters, size)..=(has_adapters, bucket(size));
        let captured_size = steps.range(fitting).next().map_or(size, |(key, _)| key.1);
        let step = steps.entry((has_adapters, captured_size)).or_insert_with(|| self.capture(batch, forward));
        self.write_replayed_adapters(batch);
        self.write(&step.table, 0, &describe(batch, &block_tables, captured_size - size));
        let graph = self.choose_graph(step, batch);
        // SAFETY: `Ops::step` has checked the batch against the KV cache that the graph was captured with, and the table
        // and plans describe that batch. The reserve keeps the activations, and `step` the weights.
        unsafe { graph.replay(&self.gpu) };
        // The rows after these only padded the batch.
        self.view_of(&step.output, size.min(step.output.count()))
    }

    /// Uploads the plans if they are needed.
    fn choose_graph<'a>(&self, step: &'a CapturedStep, batch: &Batch<'_>) -> &'a CudaGraph {
        let Some(shared) = &step.shared else { return &step.unshared };
        let plans: Vec<_> = step.plans.iter().map(|room| Plan::new(&batch.sequences, &room.geometry)).collect();
        if plans.iter().all(|plan| plan.items.is_empty()) {
            return &step.unshared;
        }
        step.plans.iter().zip(&plans).for_each(|(room, plan)| room.write(self, plan));
        shared
    }

    fn view_of(&self, output: &HiddenStates, rows: usize) -> HiddenStates {
        with_backing(output, self.allocator.shared_view(output.backing().0, rows))
    }

    fn new_table(&self, batch: &Batch<'_>) -> Array {
        self.allocator.array(&[Table::of(batch).bytes()], Dtype::U8)
    }

    fn with_table(
        &self,
        table: &Array,
        batch: &mut Batch<'_>,
        forward: Forward<'_>,
    ) -> (Result<HiddenStates, tailrace_mlx::Error>, Vec<DevicePlan>) {
        let output = catch(|| {
            self.table.set(Table::of(batch).at(table));
            self.own_tokens(&forward(batch))
        });
        self.table.take();
        (output, self.plans.take())
    }

    /// The work is recorded first and captured afterwards: a capture forbids allocating memory and loading kernels.
    fn capture(&self, batch: &mut Batch<'_>, forward: Forward<'_>) -> CapturedStep {
        let table = self.new_table(batch);
        self.recording.replace(Some(Recording::default()));
        let ((output, plans), weights) = addressed_by(|| self.with_table(&table, batch, forward));
        let recording = self.recording.take().unwrap_or_default();
        let output = output.unwrap_or_else(|error| raise(error));
        let can_share = plans.iter().any(|plan| plan.items > 0);
        CapturedStep {
            unshared: CudaGraph::capture(&self.gpu, &recording, Variant::Unshared),
            shared: can_share.then(|| CudaGraph::capture(&self.gpu, &recording, Variant::Shared)),
            table,
            plans,
            output: self.view_of(&output, output.count()),
            first_cache_array: batch.cache.arrays().first().copied().cloned(),
            _weights: weights,
        }
    }
}
