//! What a step with drafts keeps, so that recurrent states can follow once it is known which drafts were right.

use crate::{BatchSequence, Conv, GatedDelta, HiddenStates, SelectiveScan, Ssm};

/// The recurrent ops of a step, over the rows of its sequences that have drafts.
#[derive(Default)]
pub struct Uncommitted {
    pub(crate) sequences: Vec<BatchSequence>,
    pub(crate) calls: Vec<Call>,
    /// Which replay of a CUDA graph the step was. It then has no calls, since they are a graph too.
    pub(crate) replay: Option<u64>,
}

pub(crate) struct Call {
    pub(crate) op: RecurrentOp,
    pub(crate) layer: usize,
    pub(crate) inputs: Vec<HiddenStates>,
}

pub(crate) enum RecurrentOp {
    Conv(Conv),
    Ssm(Ssm),
    SelectiveScan(SelectiveScan),
    GatedDelta(GatedDelta),
}

impl Uncommitted {
    /// A lazy graph must compute these with the step, or they would keep all its activations alive.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &HiddenStates> {
        self.calls.iter().flat_map(|call| &call.inputs)
    }
}
