//! Holds a prompt back while an older one computes what the two share, as the first of `n` choices does.

use tailrace_types::{BLOCK_SIZE, SequenceId};

use crate::{scheduler::Scheduler, sequence::Sequence};

/// A prompt waits for another's prefill only if that saves it this many tokens, or all of them.
const WORTH_WAITING: usize = BLOCK_SIZE;
/// The same for prompts of one request, whose client waits for them all anyway.
const WORTH_WAITING_IN_GROUP: usize = 8;

impl Scheduler {
    /// The sequence could start now after `in_memory` tokens, or after `with_disk`. If it waits instead, the older one
    /// is asked to leave a mark where they part.
    pub(crate) fn waits_for_older(&mut self, id: SequenceId, in_memory: usize, with_disk: usize) -> bool {
        let sequence = &self.sequences[&id];
        // What another is about to cache is as good as what the disk has, and is not read twice.
        let reused = in_memory.max(with_disk.saturating_sub(WORTH_WAITING));
        let mut older = self.sequences.range(..id).filter(|_| self.cache.is_on());
        let promise = older.find_map(|(id, older)| Some((*id, self.promised(sequence, older, reused)?)));
        let Some((older, mark)) = promise else { return false };
        let older = self.sequences.get_mut(&older).and_then(|older| older.running.as_mut());
        if let Some(older) = older.filter(|older| mark >= older.num_computed_tokens) {
            older.add_mark(mark);
        }
        true
    }

    /// How many of a sequence's tokens a prefilling one will have cached, if that is worth waiting for.
    fn promised(&self, sequence: &Sequence, older: &Sequence, reused: usize) -> Option<usize> {
        let committed = older.num_committed_tokens();
        let running = older.running.as_ref().filter(|_| committed < older.prompt().tokens.len())?;
        let shared = self.shared_tokens(sequence, older)?;
        let worth = if older.group == sequence.group { WORTH_WAITING_IN_GROUP } else { WORTH_WAITING };
        // Log-probabilities are remembered only once the whole prompt has them, so even what is cached is still to come.
        let needs_logprobs = sequence.needs_prompt_logprobs();

        let marks = running.checkpoints.iter().filter(|_| needs_logprobs).chain(&running.marks);
        let nearest_mark = marks.copied().filter(|mark| *mark <= shared).max().unwrap_or(0);
        let can_mark = shared >= running.num_computed_tokens && shared >= nearest_mark + worth;
        let promised = if self.cache.allocator.resumes_anywhere() || can_mark { shared } else { nearest_mark };

        let is_to_come = needs_logprobs || promised > committed || running.marks.contains(&promised);
        let is_all = shared == sequence.history.len() - 1;
        (is_to_come && promised > reused && (is_all || promised >= reused + worth)).then_some(promised)
    }

    /// How many leading tokens a sequence could take from an older one's prompt.
    fn shared_tokens(&self, sequence: &Sequence, older: &Sequence) -> Option<usize> {
        let mut shared = sequence.history.shared_prompt(&older.history);
        if sequence.needs_prompt_logprobs() {
            let has_the_same = older.prompt_logprobs == sequence.prompt_logprobs && !older.ended;
            shared = shared.min(self.cache.rememberable_logprobs(older)).checked_sub(1).filter(|_| has_the_same)?;
        }
        let to_be_computed = if older.ended { older.num_computed_tokens() } else { usize::MAX };
        Some(shared.min(sequence.history.len() - 1).min(to_be_computed))
    }
}
