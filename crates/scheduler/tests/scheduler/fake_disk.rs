//! A disk cache in memory, which answers when it is told to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tailrace_scheduler::{Digest, DiskReply, DiskRequest};

#[derive(Default)]
pub struct FakeDisk {
    /// A damaged file has no bytes.
    pub files: BTreeMap<Digest, Option<Vec<u8>>>,
    pub requests: VecDeque<DiskRequest>,
    pub reads: usize,
    pub writes: usize,
    wanted: BTreeSet<Digest>,
}

impl FakeDisk {
    pub fn damage(&mut self, index: usize) {
        let count = self.files.len().max(1);
        self.files.values_mut().nth(index % count).map(Option::take);
    }

    /// What a killed process leaves.
    pub fn restart(&mut self) {
        self.requests.clear();
        self.wanted.clear();
    }

    pub fn answer(&mut self, request: DiskRequest) -> Option<DiskReply> {
        match request {
            DiskRequest::Probe(id, probe) => {
                Some(DiskReply::Probed(id, probe.run(|key| self.files.contains_key(&key))))
            }
            DiskRequest::Read { key, .. } => {
                self.reads += 1;
                let bytes = self.files.get(&key).cloned().flatten();
                if bytes.is_none() {
                    self.files.remove(&key);
                }
                Some(DiskReply::Read { key, bytes: bytes.map(Into::into) })
            }
            DiskRequest::Offer(mut keys) => {
                keys.retain(|key| !self.files.contains_key(key) && self.wanted.insert(*key));
                Some(DiskReply::Wanted(keys))
            }
            DiskRequest::Write { key, bytes } => {
                assert!(self.wanted.remove(&key), "a write was not asked for");
                let len = bytes.as_ref()?.len();
                self.writes += 1;
                self.files.insert(key, bytes);
                Some(DiskReply::Written(len))
            }
        }
    }

    pub fn is_settled(&self) -> bool {
        self.requests.is_empty() && self.wanted.is_empty()
    }
}
