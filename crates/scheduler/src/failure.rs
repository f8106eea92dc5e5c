//! Finds the sequence at fault when a step fails, by recomputing its sequences in halves.

use std::collections::BTreeSet;

use tailrace_types::{EngineError, Event, SequenceId};

use crate::{scheduler::Scheduler, step::Turn};

impl Scheduler {
    /// Voids every step in flight. If they served one sequence it fails; otherwise they all become suspects.
    /// Drafts may be at fault too, so their sequences all get another try, without any.
    /// With `cache_lost`, no block holds anything any more.
    pub fn fail(&mut self, cause: &str, cache_lost: bool) -> Option<(SequenceId, Event)> {
        let mut involved = BTreeSet::new();
        let mut ruined = BTreeSet::new();
        let tried_drafts = self.in_flight.iter().any(|record| record.tried_drafts);
        for record in self.in_flight.drain(..) {
            involved.extend(record.involved);
            ruined.extend(record.written);
            record
                .tiles
                .into_iter()
                .for_each(|key| self.cache.encodings.discard(key, &mut self.cache.allocator.actions));
            self.cache.disk.iter_mut().for_each(|disk| disk.write(record.exports.clone(), Vec::new()));
        }
        for (id, sequence) in &mut self.sequences {
            sequence.samples_in_flight = 0;
            sequence.may_draft &= !(tried_drafts && involved.contains(id));
            let mut held = sequence.running.iter().flat_map(|running| running.allocation.units());
            if cache_lost || involved.contains(id) || held.any(|unit| ruined.contains(&unit)) {
                drop(held);
                self.cache.free(sequence);
            }
        }
        ruined.into_iter().for_each(|unit| self.cache.allocator.discard(unit));
        if cache_lost {
            self.cache.allocator.clear();
        }
        self.cache.enforce_budget();

        let involved = Vec::from_iter(involved);
        for half in involved.chunks(involved.len().div_ceil(2).max(1)) {
            for id in half {
                self.sequences.entry(*id).and_modify(|sequence| sequence.suspect = Some(half[0]));
            }
        }
        self.sequences.retain(|_, sequence| !sequence.ended || sequence.running.is_some());
        let (&[culprit], false) = (&involved[..], tried_drafts) else { return None };
        self.sequences.remove(&culprit)?;
        Some((culprit, Event::Failed(EngineError::Failed(cause.into()))))
    }

    /// The turns to try for the next step.
    pub(crate) fn turns(&self) -> Vec<Turn> {
        let mut suspects: Vec<_> =
            self.sequences.values().filter_map(|it| Some((it.running.is_none(), it.suspect?))).collect();
        // Those that run go first, since the others may need their memory.
        suspects.sort_unstable();
        suspects.dedup();
        let suspects = suspects.into_iter().map(|(_, number)| Turn::Suspects(number));
        match (suspects.len(), self.ran_suspects) {
            (0, _) => vec![Turn::Everyone],
            (_, true) => [Turn::Others].into_iter().chain(suspects).collect(),
            (_, false) => suspects.chain([Turn::Others]).collect(),
        }
    }
}
