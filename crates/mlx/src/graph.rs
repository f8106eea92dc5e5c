//! Evaluating and inspecting the lazy graph.

use crate::{Array, array::to_list, bridge, error::checked};

/// One operation in a graph. Ids are those of [`Array::id`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub id: usize,
    pub name: String,
    pub inputs: Vec<usize>,
}

/// Computes the arrays and waits for them.
pub fn evaluate<'a>(arrays: impl IntoIterator<Item = &'a Array>) {
    checked(bridge::evaluate(&to_list(arrays), true));
}

/// Queues the arrays' computation on the device. Each has its buffer afterwards.
pub fn start<'a>(arrays: impl IntoIterator<Item = &'a Array>) {
    checked(bridge::evaluate(&to_list(arrays), false));
}

/// The operations that evaluating the arrays would run.
pub fn pending_nodes<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Vec<Node> {
    let nodes = checked(bridge::pending_nodes(&to_list(arrays)));
    nodes.into_iter().map(|node| Node { id: node.id, name: node.name, inputs: node.inputs }).collect()
}

impl Array {
    /// An array of the same shape whose evaluation throws inside MLX, for testing recovery.
    pub fn failing(&self) -> Self {
        Self::wrap(bridge::fail_when_evaluated(&self.0))
    }

    /// As [`Self::failing`], but [`start`] succeeds, and the error comes to whoever first asks for the result.
    pub fn failing_late(&self) -> Self {
        Self::wrap(bridge::fail_on_stream(&self.0))
    }
}
