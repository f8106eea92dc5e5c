//! Running a step: eagerly, or as a CUDA graph that is captured once for each batch size.

use tailrace_mlx::{Array, Dtype, catch, raise};

use super::{
    device::Cuda,
    graph::CudaGraph,
    memory::addressed_by,
    table::{Table, describe},
    transfer::with_backing,
};
use crate::{Batch, HiddenStates};

/// A larger batch runs long enough to hide the cost of launching each kernel.
const MAX_GRAPH_BATCH_SIZE: usize = 256;

type Forward<'a> = &'a mut dyn FnMut(&mut Batch<'_>) -> HiddenStates;

impl Cuda {
    pub(super) fn run_step(&self, batch: &mut Batch<'_>, forward: Forward<'_>) -> HiddenStates {
        self.allocator.trim();
        batch.last_sampled = batch.last_sampled.as_ref().map(|array| self.own(array));
        let description = describe(batch);
        let size = batch.sequences.len();
        let new_table = || self.allocator.array(&[description.len()], Dtype::U8);
        if !batch.allow_cuda_graph || !(1..=MAX_GRAPH_BATCH_SIZE).contains(&size) {
            let table = new_table();
            self.write(&table, 0, &description);
            return self.with_table(&table, batch, forward).unwrap_or_else(|error| raise(error));
        }
        if !self.graphs.borrow().contains_key(&size) {
            let graph = self.capture(new_table(), batch, forward);
            self.graphs.borrow_mut().insert(size, graph);
        }
        let graph = &self.graphs.borrow()[&size];
        graph.check_fits(batch);
        self.write(&graph.table, 0, &description);
        // SAFETY: the graph is the one for this size, and its table describes the batch that was just checked.
        unsafe { graph.replay(&self.gpu) };
        graph.output.clone()
    }

    fn with_table(
        &self,
        table: &Array,
        batch: &mut Batch<'_>,
        forward: Forward<'_>,
    ) -> Result<HiddenStates, tailrace_mlx::Error> {
        let output = catch(|| {
            self.table.set(Table::of(batch, table));
            self.own_tokens(&forward(batch))
        });
        self.table.take();
        output
    }

    /// The work is recorded first and captured afterwards: a capture forbids allocating memory and loading kernels.
    fn capture(&self, table: Array, batch: &mut Batch<'_>, forward: Forward<'_>) -> CudaGraph {
        self.recording.replace(Some(Vec::new()));
        let (output, weights) = addressed_by(|| self.with_table(&table, batch, forward));
        let work = self.recording.take().unwrap_or_default();
        let output = output.unwrap_or_else(|error| raise(error));
        let output = with_backing(&output, self.allocator.shared_view(output.backing().0));
        CudaGraph::capture(&self.gpu, &work, batch, table, output, weights)
    }
}
