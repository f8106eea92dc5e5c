//! Gives running sequences room for their next tokens, ahead of any that wait.

use tailrace_types::{Action, SequenceId, Trim};

use crate::{
    scheduler::Scheduler,
    step::{PlanBuilder, Turn},
};

impl Scheduler {
    /// Takes blocks from the cache, then from newer sequences. False if memory is short.
    ///
    /// A sequence with none newer pauses and keeps its blocks. The oldest never has to: its limits assume it is alone.
    pub(crate) fn grow(&mut self, turn: Turn, builder: &mut PlanBuilder) -> bool {
        let ids: Vec<_> = self.running().filter(|(_, sequence)| turn.includes(sequence)).map(|(id, _)| id).collect();
        let mut roomy = true;
        for id in ids {
            while !(self.trim(id, builder) && self.allocate(id)) {
                roomy = false;
                // A sequence that was restored in this very plan may be short of blocks while a step is in flight.
                let Some((_, victim)) = self.victim(id + 1).filter(|_| self.in_flight.is_empty()) else { break };
                self.preempt(victim);
            }
        }
        roomy
    }

    fn allocate(&mut self, id: SequenceId) -> bool {
        let sequence = self.sequences.get_mut(&id).expect("the sequence exists");
        let room = sequence.wanted_room().map(|(_, room)| room);
        let wanted = sequence.running.as_mut().zip(room);
        wanted.is_none_or(|(running, room)| self.cache.allocator.allocate(&mut running.allocation, room))
    }

    /// Drops what must be gone before a sequence's next token. False if there is no room to.
    fn trim(&mut self, id: SequenceId, builder: &mut PlanBuilder) -> bool {
        let sequence = self.sequences.get_mut(&id).expect("the sequence exists");
        if !sequence.needs_trim() {
            return true;
        }
        let history = &sequence.history;
        let window = history.window;
        let running = sequence.running.as_mut().expect("the sequence is running");
        let root = history.root(running.trims + 1);
        let dropped = window.keep..window.keep + window.stride();
        // Other chats begin with the same head.
        let preserved = if running.trims == 0 { running.preserved.max(window.keep) } else { running.preserved };
        let Some(from) = self.cache.allocator.trim(&mut running.allocation, dropped, root, preserved) else {
            return false;
        };
        self.cache.allocator.actions.push(Action::Trim(Trim {
            from,
            to: running.allocation.tables().clone(),
            kv_len: window.cap,
            prompt: history.prompt.clone(),
            keep: window.keep,
            tokens: window.trimmed(running.trims).end..window.trimmed(running.trims + 1).end,
        }));
        running.trims += 1;
        running.preserved = 0;
        builder.record.involved.insert(id);
        true
    }
}
