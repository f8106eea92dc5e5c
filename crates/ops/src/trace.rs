//! Records the graph of a step and where its host time goes, for profiles and for tests of its size.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tailrace_mlx::{Array, Node, pending_nodes};

#[derive(Default)]
pub(crate) struct Trace {
    recording: RefCell<Option<Recording>>,
    pub times: RefCell<HostTimes>,
}

/// Time that the worker thread has spent. `steps` includes `forward`, which includes `ops`.
#[derive(Debug, Clone, Default)]
pub struct HostTimes {
    pub steps: Duration,
    /// In model code. A replayed step runs none.
    pub forward: Duration,
    /// In each kind of op: building nodes in the portable form, launching on CUDA, computing on a CPU.
    pub ops: BTreeMap<&'static str, Duration>,
}

#[derive(Default)]
struct Recording {
    nodes: Vec<Node>,
    /// Ids are addresses, so they stay unique only while their arrays live.
    outputs: Vec<Array>,
}

impl Trace {
    pub fn is_on(&self) -> bool {
        self.recording.borrow().is_some()
    }

    pub fn timed<T>(&self, total: impl FnOnce(&mut HostTimes) -> &mut Duration, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        *total(&mut self.times.borrow_mut()) += start.elapsed();
        result
    }

    pub fn timed_op<T>(&self, name: &'static str, op: impl FnOnce() -> T) -> T {
        self.timed(|times| times.ops.entry(name).or_default(), op)
    }

    pub fn around<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Node>) {
        self.recording.replace(Some(Recording::default()));
        let result = tailrace_mlx::catch(work);
        let nodes = self.recording.take().unwrap_or_default().nodes;
        (result.unwrap_or_else(|error| tailrace_mlx::raise(error)), nodes)
    }

    pub fn record_tuned(&self, name: &str, inputs: &[&Array], output: &Array) {
        if let Some(recording) = &mut *self.recording.borrow_mut() {
            let inputs = inputs.iter().map(|input| input.id()).collect();
            recording.nodes.push(Node { id: output.id(), name: name.into(), inputs });
            recording.outputs.push(output.clone());
        }
    }

    /// Call it before the arrays are evaluated, which erases their graph.
    pub fn record_stock<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) {
        if let Some(recording) = &mut *self.recording.borrow_mut() {
            recording.nodes.extend(pending_nodes(arrays));
        }
    }
}
