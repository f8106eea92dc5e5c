//! Recurrent layers under speculation: verify, then commit.
//!
//! A recurrent state cannot rewind, so a step leaves the state of a sequence with drafts as it was, and keeps that
//! sequence's inputs to each recurrent op. Once it is known which drafts were right, the ops run again over those rows.

use crate::{
    Batch, BatchSequence, HiddenStates, KvCache, Ops, Uncommitted,
    uncommitted::{Call, RecurrentOp},
};

impl Ops {
    /// Advances the recurrent state of each sequence that had drafts over all its tokens but the last `rejected`.
    pub fn commit(&self, cache: &mut KvCache, uncommitted: Uncommitted, rejected: &[usize]) {
        let Uncommitted { sequences, calls } = uncommitted;
        if calls.is_empty() {
            return;
        }
        assert_eq!(sequences.len(), rejected.len(), "commit: each sequence with drafts needs a count");
        let mut batch = Batch::new(cache);
        let mut rows = Vec::new();
        let mut first = 0;
        for (sequence, rejected) in sequences.into_iter().zip(rejected) {
            let start = rows.len();
            rows.extend(first..first + sequence.rows.len() - rejected);
            first += sequence.rows.len();
            batch.sequences.push(BatchSequence { rows: start..rows.len(), has_drafts: false, ..sequence });
        }
        batch.positions = vec![[0; 3]; rows.len()];
        self.step(&mut batch, |batch| {
            let outputs = calls.iter().map(|Call { op, layer, inputs }| {
                let inputs: Vec<_> = inputs.iter().map(|input| self.select_rows(input, &rows)).collect();
                match op {
                    RecurrentOp::Conv(conv) => self.conv(&inputs[0], conv, batch, *layer),
                    RecurrentOp::Ssm(ssm) => self.ssm(&inputs[0], &inputs[1], ssm, batch, *layer),
                    RecurrentOp::SelectiveScan(scan) => {
                        self.selective_scan([0, 1, 2].map(|at| &inputs[at]), scan, batch, *layer)
                    }
                    RecurrentOp::GatedDelta(delta) => self.gated_delta(&inputs[0], &inputs[1], delta, batch, *layer),
                }
            });
            outputs.reduce(|_, output| output).expect("there is a call")
        });
    }

    /// Keeps what [`Self::commit`] needs of one call, if any sequence has drafts.
    pub(crate) fn defer(
        &self,
        batch: &mut Batch<'_>,
        layer: usize,
        inputs: &[&HiddenStates],
        op: impl FnOnce() -> RecurrentOp,
    ) {
        let drafting = || batch.sequences.iter().filter(|sequence| sequence.has_drafts);
        let rows: Vec<usize> = drafting().flat_map(|sequence| sequence.rows.clone()).collect();
        if rows.is_empty() {
            return;
        }
        if batch.uncommitted.calls.is_empty() {
            batch.uncommitted.sequences = drafting().cloned().collect();
        }
        let inputs = inputs.iter().map(|input| self.select_rows(input, &rows)).collect();
        batch.uncommitted.calls.push(Call { op: op(), layer, inputs });
    }
}
