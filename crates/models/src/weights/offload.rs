//! What the layers whose experts are offloaded report to the runner.

use std::cell::Cell;

/// Totals over every layer. An expert counts once for each step that needs it.
#[derive(Debug, Default)]
pub struct ExpertOffload {
    pub hits: Cell<u64>,
    pub misses: Cell<u64>,
    pub bytes_read: Cell<u64>,
    /// Set for good once a read finds that the checkpoint was overwritten: the missing experts are gone.
    pub checkpoint_changed: Cell<bool>,
}
