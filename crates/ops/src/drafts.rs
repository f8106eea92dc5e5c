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
    ///
    /// If the step was replayed as a CUDA graph, no other may have been since.
    pub fn commit(&self, cache: &mut KvCache, uncommitted: Uncommitted, rejected: &[usize]) {
        let Uncommitted { sequences, calls, replay } = uncommitted;
        if sequences.is_empty() {
            return;
        }
        assert_eq!(sequences.len(), rejected.len(), "commit: each sequence with drafts needs a count");
        let mut batch = Batch::new(cache);
        let mut rows = Vec::new();
        let mut first = 0;
        for (sequence, &rejected) in sequences.into_iter().zip(rejected) {
            assert!(rejected < sequence.rows.len(), "commit: a sequence's first token is no draft");
            let accepted = sequence.rows.len() - rejected;
            // A graph reads the rows where its step left them.
            let start = if replay.is_some() { sequence.rows.start } else { rows.len() };
            rows.extend(first..first + accepted);
            first += sequence.rows.len();
            batch.positions.resize(start + accepted, [0; 3]);
            batch.sequences.push(BatchSequence { rows: start..start + accepted, has_drafts: false, ..sequence });
        }
        if let Some(replay) = replay {
            batch.cache.admit(&batch.sequences);
            return self.backend.replay_commit(&mut batch, replay);
        }
        self.step(&mut batch, |batch| {
            let outputs = calls.iter().map(|call| {
                let inputs: Vec<_> = call.inputs.iter().map(|input| self.select_rows(input, &rows)).collect();
                self.call_again(call, &inputs, batch)
            });
            outputs.reduce(|_, output| output).expect("there is a call")
        });
    }

    /// Has the commit of a step that is being recorded for a CUDA graph recorded too, over all its rows.
    pub(crate) fn record_commit(&self, batch: &mut Batch<'_>) {
        self.backend.record_commit(&mut || {
            batch.sequences.iter_mut().for_each(|sequence| sequence.has_drafts = false);
            let calls = std::mem::take(&mut batch.uncommitted.calls);
            // All the inputs are held to the end, or an output could take the place of one that is yet to be read.
            for call in &calls {
                self.call_again(call, &call.inputs, batch);
            }
        });
    }

    fn call_again(&self, call: &Call, inputs: &[HiddenStates], batch: &mut Batch<'_>) -> HiddenStates {
        let layer = call.layer;
        match &call.op {
            RecurrentOp::Conv(conv) => self.conv(&inputs[0], conv, batch, layer),
            RecurrentOp::Ssm(ssm) => self.ssm(&inputs[0], &inputs[1], ssm, batch, layer),
            RecurrentOp::SelectiveScan(scan) => {
                self.selective_scan([0, 1, 2].map(|at| &inputs[at]), scan, batch, layer)
            }
            RecurrentOp::GatedDelta(delta) => self.gated_delta(&inputs[0], &inputs[1], delta, batch, layer),
        }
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
