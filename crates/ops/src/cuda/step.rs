//! Running a step: eagerly, or by replaying the CUDA graph of its kind and size.

use std::{collections::BTreeMap, rc::Rc};

use tailrace_mlx::{Array, Dtype, catch, raise};

use super::{attention::DevicePlan, captured::CapturedStep, device::Cuda, table::Table};
use crate::{Batch, GraphKind, HiddenStates, KvCache};

pub type Forward<'a> = &'a mut dyn FnMut(&mut Batch<'_>) -> HiddenStates;

/// What a step must have in common with a graph to replay it. It may have fewer rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GraphKey {
    kind: GraphKind,
    has_adapters: bool,
    /// Last, so that graphs which differ only in it are neighbours.
    rows: usize,
}

/// The graphs of one KV cache.
type Graphs = BTreeMap<GraphKey, Rc<CapturedStep>>;

/// A larger step runs long enough to hide the cost of launching each kernel.
fn most_rows(kind: GraphKind) -> usize {
    match kind {
        GraphKind::Decode => 256,
        GraphKind::Ragged => 128,
    }
}

/// The largest graph that a step is padded to. Padding costs most where a row reads its own experts or is a large share
/// of the work, so small buckets are close together. Ragged ones are fewer, since drafts can fill a bucket.
fn bucket(kind: GraphKind, rows: usize) -> usize {
    let per_doubling = if kind == GraphKind::Decode { 4 } else { 2 };
    if rows <= 8 { rows } else { rows.next_multiple_of(rows.next_power_of_two() / 2 / per_doubling) }
}

/// Largest first, so that the others find their activations' memory in the reserve.
pub fn graph_sizes(kind: GraphKind, rows: usize) -> Vec<usize> {
    let smallest = if kind == GraphKind::Decode { 1 } else { 2 };
    let largest = rows.min(most_rows(kind));
    (smallest..=largest).rev().filter(|&rows| rows == largest || rows == bucket(kind, rows)).collect()
}

fn graphs(cache: &mut KvCache) -> &mut Graphs {
    let graphs = cache.graphs.get_or_insert_with(|| Box::new(Graphs::new()));
    graphs.downcast_mut().expect("only this form keeps graphs")
}

impl Cuda {
    pub(super) fn run_step(&self, batch: &mut Batch<'_>, forward: Forward<'_>) -> HiddenStates {
        self.allocator.trim();
        batch.last_sampled = batch.last_sampled.as_ref().map(|array| self.own(array));
        let block_tables = self.block_tables.borrow_mut().update(self, &batch.sequences);
        let wanted =
            GraphKey { kind: batch.graph_kind(), has_adapters: batch.has_adapters(), rows: batch.token_count() };
        if !batch.allow_cuda_graph || !(1..=most_rows(wanted.kind)).contains(&wanted.rows) {
            let table = self.new_table(batch);
            self.write(&table, 0, &Table::of(batch).describe(batch, &block_tables));
            return self.with_table(&table, batch, forward).0.unwrap_or_else(|error| raise(error));
        }

        let padded = GraphKey { rows: bucket(wanted.kind, wanted.rows), ..wanted };
        let found = graphs(batch.cache).range(wanted..=padded).next().map(|(&key, step)| (key, step.clone()));
        let (key, step) = found.unwrap_or_else(|| {
            let is_largest = graphs(batch.cache).range(wanted..GraphKey { rows: usize::MAX, ..wanted }).count() == 0;
            let step = Rc::new(CapturedStep::capture(self, batch, forward, is_largest));
            graphs(batch.cache).insert(wanted, step.clone());
            (wanted, step)
        });
        let number = self.last_replay.get().map_or(0, |(number, _)| number + 1);
        self.last_replay.set(Some((number, key)));
        step.replay(self, batch, &block_tables, number)
    }

    pub(super) fn run_replay_commit(&self, batch: &mut Batch<'_>, replay: u64) {
        let last = self.last_replay.get().filter(|&(number, _)| number == replay);
        let step = last.and_then(|(_, key)| graphs(batch.cache).get(&key).cloned());
        step.expect("commit: a later graph has overwritten what the step kept").commit(self, batch);
    }

    pub(super) fn new_table(&self, batch: &Batch<'_>) -> Array {
        self.allocator.array(&[Table::of(batch).bytes()], Dtype::U8)
    }

    pub(super) fn with_table(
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_has_a_graph_within_its_bucket() {
        assert_eq!(graph_sizes(GraphKind::Decode, 256).len(), 28);
        assert_eq!(graph_sizes(GraphKind::Ragged, 256), [128, 96, 64, 48, 32, 24, 16, 12, 8, 7, 6, 5, 4, 3, 2]);
        for kind in [GraphKind::Decode, GraphKind::Ragged] {
            for most in 2..=most_rows(kind) {
                let sizes = graph_sizes(kind, most);
                assert!((2..=most).all(|rows| sizes.iter().any(|size| (rows..=bucket(kind, rows)).contains(size))));
            }
        }
    }
}
