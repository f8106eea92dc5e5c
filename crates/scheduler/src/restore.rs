//! Brings a prompt's prefix from the disk cache into its sequence's blocks, while other sequences go on.

use tailrace_kv_cache::StoredUnit;
use tailrace_types::{Action, SequenceId};

use crate::{
    cache::PrefixCache,
    disk::{Disk, DiskReply, DiskRequest, Probe, Read, TRANSFER_BYTES},
    scheduler::Scheduler,
    sequence::{OnDisk, Restore, Sequence},
    step::{PlanBuilder, Turn},
};

impl Scheduler {
    pub fn take_disk_requests(&mut self) -> Vec<DiskRequest> {
        self.cache.disk.as_mut().map(|disk| std::mem::take(&mut disk.requests)).unwrap_or_default()
    }

    pub fn is_writing_to_disk(&self) -> bool {
        self.cache.disk.as_ref().is_some_and(Disk::is_writing)
    }

    pub fn disk_reply(&mut self, reply: DiskReply) {
        let disk = self.cache.disk.as_mut().expect("only a disk replies");
        match reply {
            DiskReply::Probed(id, prefix) => {
                let found = prefix.map_or(OnDisk::Nothing, |prefix| OnDisk::Prefix(prefix.0));
                self.sequences.entry(id).and_modify(|sequence| sequence.on_disk = found);
            }
            DiskReply::Read { key, bytes } => drop(disk.reads.insert(key, bytes.map_or(Read::Failed, Read::Done))),
            DiskReply::Wanted(keys) => disk.want(&keys),
            DiskReply::Written(len) => disk.written(len),
        }
    }

    /// Holds a waiting sequence back until the disk has said what it has, unless memory has all that it could.
    /// A prompt's log-probabilities are not stored, so one that needs them does not ask.
    pub(crate) fn probe_disk(&mut self, id: SequenceId, limit: usize) {
        let sequence = self.sequences.get_mut(&id).expect("the sequence exists");
        let may_gain = |cache: &PrefixCache| cache.lookup(sequence, limit).1.tokens < limit;
        let asks = self.cache.disk.is_some() && !sequence.needs_prompt_logprobs() && may_gain(&self.cache);
        sequence.on_disk = if asks { OnDisk::Unknown } else { OnDisk::Nothing };
        if let Some(disk) = self.cache.disk.as_mut().filter(|_| asks) {
            let probe = Probe { history: sequence.history.clone(), spec: self.limits.kv_cache(), limit };
            disk.requests.push(DiskRequest::Probe(id, probe));
        }
    }

    /// Asks for the next units of the oldest restores, and forgets those that nobody waits for.
    pub(crate) fn request_reads(&mut self) {
        let Some(disk) = &mut self.cache.disk else { return };
        let mut restores: Vec<_> = self.sequences.values_mut().filter_map(restore_of).collect();
        let is_awaited =
            |key: &_| restores.iter().flat_map(|restore| &restore.reading).any(|stored| stored.key == *key);
        disk.reads.retain(|key, read| read.is_waiting() || is_awaited(key));
        for restore in &mut restores {
            while disk.reads.values().map(Read::bytes).sum::<usize>() < TRANSFER_BYTES
                && let Some(stored) = restore.unread.pop_front()
            {
                let len = self.limits.model.kv_cache.unit_bytes(stored.unit);
                disk.reads.entry(stored.key).or_insert_with(|| {
                    disk.requests.push(DiskRequest::Read { key: stored.key, len });
                    Read::Waiting(len)
                });
                restore.reading.push(stored);
            }
        }
    }

    /// Imports the units that have been read. A sequence that has all of its own goes on to compute.
    pub(crate) fn import_reads(&mut self, turn: Turn, builder: &mut PlanBuilder) {
        let is_restoring = |sequence: &Sequence| sequence.running.as_ref().is_some_and(|it| it.restore.is_some());
        let restoring = self.running().filter(|(_, sequence)| is_restoring(sequence) && turn.includes(sequence));
        for id in restoring.map(|(id, _)| id).collect::<Vec<_>>() {
            let sequence = self.sequences.get_mut(&id).expect("the sequence is running");
            let restore = restore_of(sequence).expect("the sequence is being restored");
            let reads = &self.cache.disk.as_ref().expect("only a disk restores").reads;
            let answers: Vec<_> = restore.reading.extract_if(.., |stored| !reads[&stored.key].is_waiting()).collect();
            let import = |stored: &StoredUnit| match &reads[&stored.key] {
                Read::Done(bytes) => Some(Action::Import { unit: stored.unit, bytes: bytes.clone() }),
                Read::Waiting(_) | Read::Failed => None,
            };
            let Some(imports) = answers.iter().map(import).collect::<Option<Vec<_>>>() else {
                // The disk no longer has that unit, so it will name a shorter prefix.
                let until = restore.until;
                self.cache.free(sequence);
                self.probe_disk(id, until.tokens - 1);
                continue;
            };
            if !imports.is_empty() {
                builder.record.involved.insert(id);
            }
            self.cache.allocator.actions.extend(imports);
            if restore.unread.is_empty() && restore.reading.is_empty() {
                self.finish_restore(id, builder);
            }
        }
    }

    /// Imports come before anything that could read them, so their entries count as computed at once.
    fn finish_restore(&mut self, id: SequenceId, builder: &mut PlanBuilder) {
        let sequence = self.sequences.get_mut(&id).expect("the sequence is running");
        let running = sequence.running.as_mut().expect("the sequence is running");
        let Restore { until, in_memory, .. } = running.restore.take().expect("the sequence is being restored");
        running.num_computed_tokens = until.tokens;
        running.add_mark(until.tokens);
        let imported = sequence.history.entries(until).split_off(running.allocation.committed());
        self.cache.allocator.commit(&mut running.allocation, &imported);
        let limit = sequence.history.len() - 1;
        self.cache.advance(sequence, until.tokens);
        self.count_hit(id, limit, until.tokens - in_memory, builder);
        builder.record.involved.insert(id);
    }
}

fn restore_of(sequence: &mut Sequence) -> Option<&mut Restore> {
    sequence.running.as_mut().filter(|_| !sequence.ended)?.restore.as_mut()
}
