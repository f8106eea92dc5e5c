//! A step that has been captured as CUDA graphs, with what it takes to replay it safely.

use std::mem;

use tailrace_mlx::{Array, raise};

use super::{
    attention::{DevicePlan, Plan},
    device::Cuda,
    graph::{CudaGraph, Recording, Variant},
    memory::addressed_by,
    step::Forward,
    table::Table,
    transfer::with_backing,
};
use crate::{Batch, BatchSequence, GraphKind, HiddenStates, Uncommitted};

pub struct CapturedStep {
    /// It has at least one of these two.
    unplanned: Option<CudaGraph>,
    planned: Option<CudaGraph>,
    /// The recurrent ops of a ragged step once more, over the inputs that it left in the reserve.
    commit: Option<CudaGraph>,
    /// The step's description on the device. It is rewritten before each replay, and so are the plans of `planned`.
    table: Array,
    sizes: Table,
    plans: Vec<DevicePlan>,
    output: HiddenStates,
    hidden_states: Option<HiddenStates>,
    /// The graphs hold their addresses.
    _weights: Vec<Array>,
}

impl CapturedStep {
    /// `is_largest` is among the graphs of its kind so far.
    pub fn capture(cuda: &Cuda, batch: &mut Batch<'_>, forward: Forward<'_>, is_largest: bool) -> Self {
        let kind = batch.graph_kind();
        // Smaller graphs find room for the inputs that they keep in the blocks of this one's.
        let fits_exactly = is_largest && kind == GraphKind::Ragged && !batch.cache.spec().can_rewind();
        let stand_ins = one_for_each_row(&batch.sequences, kind);
        let sequences = mem::replace(&mut batch.sequences, stand_ins);
        let sizes = Table::of(batch);
        let table = cuda.new_table(batch);
        // The work is recorded first and captured afterwards: a capture forbids allocating memory and loading kernels.
        cuda.recording.replace(Some(Recording::default()));
        let ((output, plans), weights) = addressed_by(fits_exactly, || cuda.with_table(&table, batch, forward));
        let recording = cuda.recording.take().unwrap_or_default();
        batch.sequences = sequences;
        batch.uncommitted = Uncommitted::default();
        let output = output.unwrap_or_else(|error| raise(error));

        cuda.kernels.load_wanted();
        let has_items = plans.iter().any(|plan| plan.items > 0);
        let has_commit = recording.iter().any(|(only, _)| *only == Some(Variant::Commit));
        let graph = |variant| CudaGraph::capture(&cuda.gpu, &recording, variant);
        Self {
            unplanned: (kind == GraphKind::Decode || !has_items).then(|| graph(Variant::Unshared)),
            planned: has_items.then(|| graph(Variant::Shared)),
            commit: has_commit.then(|| graph(Variant::Commit)),
            table,
            sizes,
            plans,
            output: first_rows(cuda, &output, usize::MAX),
            hidden_states: batch.hidden_states.take().map(|states| first_rows(cuda, &states, usize::MAX)),
            _weights: weights,
        }
    }

    /// Leaves in the batch what running the step would have. `number` tells this replay from all others.
    pub fn replay(&self, cuda: &Cuda, batch: &mut Batch<'_>, block_tables: &[[u64; 2]], number: u64) -> HiddenStates {
        cuda.write(&self.table, 0, &self.sizes.describe(batch, block_tables));
        cuda.write_replayed_adapters(batch);
        let graph = self.choose_graph(cuda, batch);
        // SAFETY: `Ops::step` has checked the batch against the KV cache that keeps this graph, and the table and plans
        // describe that batch. The reserve keeps the activations, and `self` the weights.
        unsafe { graph.replay(&cuda.gpu) };
        if self.commit.is_some() {
            batch.uncommitted.sequences = batch.sequences.iter().filter(|it| it.has_drafts).cloned().collect();
            batch.uncommitted.replay = Some(number);
        }
        // The rows after these only padded the batch.
        let rows = batch.token_count();
        batch.hidden_states = self.hidden_states.as_ref().map(|states| first_rows(cuda, states, rows));
        first_rows(cuda, &self.output, rows)
    }

    /// The batch has the sequences that had drafts in the last replay, each with its accepted rows of that step.
    pub fn commit(&self, cuda: &Cuda, batch: &Batch<'_>) {
        let graph = self.commit.as_ref().expect("the step has recurrent ops");
        cuda.write(&self.table, 0, &self.sizes.describe(batch, &vec![[0; 2]; batch.sequences.len()]));
        // SAFETY: as for the step. These ops read no block table.
        unsafe { graph.replay(&cuda.gpu) };
    }

    /// Uploads the plans if they are needed.
    fn choose_graph(&self, cuda: &Cuda, batch: &Batch<'_>) -> &CudaGraph {
        let rooms = if self.planned.is_some() { &self.plans[..] } else { &[] };
        let plans: Vec<_> = rooms.iter().map(|room| Plan::new(&batch.sequences, &room.geometry)).collect();
        if let Some(unplanned) = self.unplanned.as_ref().filter(|_| plans.iter().all(|plan| plan.items.is_empty())) {
            return unplanned;
        }
        rooms.iter().zip(&plans).for_each(|(room, plan)| room.write(cuda, plan));
        self.planned.as_ref().expect("a step has one graph or the other")
    }
}

impl Cuda {
    /// Whether a step is being recorded for any division of its rows among sequences. No op may then go by the batch's.
    pub(super) fn is_recording_ragged(&self, batch: &Batch<'_>) -> bool {
        self.is_recording() && batch.graph_kind() == GraphKind::Ragged
    }

    pub(super) fn run_record_commit(&self, commit: &mut dyn FnMut()) {
        let Some(first) = self.recording.borrow().as_ref().map(Vec::len) else { return };
        commit();
        for (only, _) in self.recording.borrow_mut().iter_mut().flatten().skip(first) {
            *only = Some(Variant::Commit);
        }
    }
}

/// With these, every grid has room for the most sequences that the rows can be divided among. In a ragged step they
/// have drafts, so that recurrent ops keep all their inputs.
fn one_for_each_row(sequences: &[BatchSequence], kind: GraphKind) -> Vec<BatchSequence> {
    let rows = sequences.iter().flat_map(|sequence| sequence.rows.clone().map(move |row| (sequence, row)));
    let stand_in = |(sequence, row): (&BatchSequence, usize)| BatchSequence {
        rows: row..row + 1,
        kv_len: sequence.kv_len + row - sequence.rows.start,
        has_drafts: kind == GraphKind::Ragged,
        ..sequence.clone()
    };
    rows.map(stand_in).collect()
}

/// A view of at most so many rows of a recorded step's result.
fn first_rows(cuda: &Cuda, result: &HiddenStates, rows: usize) -> HiddenStates {
    with_backing(result, cuda.allocator.shared_view(result.backing().0, rows.min(result.count())))
}
