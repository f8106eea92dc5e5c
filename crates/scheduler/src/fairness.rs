//! Shares the device between groups, so that one request for many choices cannot keep the others waiting.

use std::collections::BTreeMap;

use tailrace_types::SequenceId;

use crate::{scheduler::Scheduler, sequence::OnDisk};

impl Scheduler {
    /// The waiting sequences in the order of their turns: every group's first before any group's second, counting
    /// those that already run. Each comes with that count.
    pub(crate) fn queue(&self) -> Vec<(usize, SequenceId)> {
        let waiting =
            self.sequences.iter().filter(|(_, it)| it.running.is_none() && !it.ended && it.on_disk != OnDisk::Unknown);
        let mut ahead = None;
        let mut queue = Vec::new();
        for (&id, sequence) in waiting {
            let count = ahead.get_or_insert_with(|| self.running_by_group()).entry(sequence.group).or_default();
            queue.push((*count, id));
            *count += 1;
        }
        queue.sort_unstable();
        queue
    }

    /// Whom to preempt for a group that has nothing running and no room: a sequence of one that has several.
    pub(crate) fn displaced(&self) -> Option<SequenceId> {
        let (0, first) = *self.queue().first()? else { return None };
        let (2.., victim) = self.victim(0)? else { return None };
        self.room_for(&self.sequences[&first]).is_none().then_some(victim)
    }

    /// Of the running sequences from `first` on, the newest in the largest group, with that group's size.
    pub(crate) fn victim(&self, first: SequenceId) -> Option<(usize, SequenceId)> {
        let sizes = self.running_by_group();
        self.running().filter(|(id, _)| *id >= first).map(|(id, sequence)| (sizes[&sequence.group], id)).max()
    }

    fn running_by_group(&self) -> BTreeMap<SequenceId, usize> {
        let mut sizes = BTreeMap::new();
        self.running().for_each(|(_, sequence)| *sizes.entry(sequence.group).or_default() += 1);
        sizes
    }
}
