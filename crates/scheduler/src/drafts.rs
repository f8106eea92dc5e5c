//! Adding drafts to the step last planned. What they are, and how many are worth it, is the caller's choice.

use tailrace_types::{Plan, TokenId, logit_rows};

use crate::{scheduler::Scheduler, step::StepRecord};

impl Scheduler {
    /// Whether each chunk of the step last planned is one token of a reply, and no prompt waits for its turn.
    pub fn only_decodes(&self) -> bool {
        self.in_flight.back().is_some_and(|record| record.only_decodes)
    }

    /// How many more drafts the step last planned could carry. A step that prefills has no arithmetic to spare.
    pub fn spare_rows(&self) -> usize {
        let rows = logit_rows(self.limits.model.max_sequences).min(self.limits.config.prefill_chunk_size);
        let spare = |record: &StepRecord| rows.saturating_sub(record.chunks.iter().map(|it| it.sampled_rows).sum());
        self.in_flight.back().filter(|record| record.only_decodes).map_or(0, spare)
    }

    /// Gives a chunk of the plan the blocks for `wanted` drafts, or as many as it can have, and returns how many.
    /// [`Self::set_drafts`] must follow, unless the step fails.
    ///
    /// No other step may be in flight, since drafts follow a token that is known.
    pub fn reserve_drafts(&mut self, plan: &mut Plan, index: usize, wanted: usize) -> usize {
        assert_eq!(self.in_flight.len(), 1, "a step that was planned ahead has no drafts");
        let wanted = wanted.min(self.spare_rows());
        let record = &mut self.in_flight[0];
        let chunk = &mut plan.chunks[index];
        let sequence = self.sequences.get_mut(&chunk.sequence).expect("the sequence is running");
        let final_target = sequence.final_target();
        let running = sequence.running.as_mut().expect("the sequence is running");
        if wanted == 0 || !sequence.may_draft || sequence.suspect.is_some() {
            return 0;
        }
        let end = final_target.min(sequence.history.window.next_trim(running.trims));
        let wanted = wanted.min(end - running.num_computed_tokens);
        let known = chunk.kv_len() + 1;
        let room = self.cache.allocator.allocate_up_to(&mut running.allocation, known + wanted);
        chunk.tables = running.allocation.tables().clone();
        record.tried_drafts = true;
        plan.actions.append(&mut self.cache.allocator.actions);
        room - known
    }

    /// No more than were just reserved, nor than [`Self::spare_rows`]. The blocks that they do not need go back.
    pub fn set_drafts(&mut self, plan: &mut Plan, index: usize, drafts: Vec<TokenId>) {
        assert!(drafts.len() <= self.spare_rows(), "the step has no rows for {} drafts", drafts.len());
        let chunk = &mut plan.chunks[index];
        let running = self.sequences.get_mut(&chunk.sequence).and_then(|sequence| sequence.running.as_mut());
        let allocation = &mut running.expect("the sequence is running").allocation;
        self.cache.allocator.truncate(allocation, chunk.kv_len() + 1 + drafts.len());
        chunk.tables = allocation.tables().clone();
        chunk.drafts.clone_from(&drafts);

        let record = &mut self.in_flight[0];
        record.chunks[index].sampled_rows = chunk.sampled_rows();
        record.chunks[index].drafts = drafts;
        record.note_entries_written(chunk);
    }
}
