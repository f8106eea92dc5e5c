//! The scheduler's side of the disk cache: what it asks of the disk, and the blocks that wait to be written.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tailrace_kv_cache::{Digest, KvAllocator, StoredUnit, longest_stored};
use tailrace_types::{Action, KvCacheSpec, SequenceId};

use crate::history::{History, Position};

/// The most host memory in units being read, and in units being written. One unit always goes, whatever its size.
pub(crate) const TRANSFER_BYTES: usize = 16 << 20;

/// Each is answered in its own time, and no step waits for it.
#[derive(Debug)]
pub enum DiskRequest {
    Probe(SequenceId, Probe),
    Read {
        key: Digest,
        len: usize,
    },
    /// The units of one prefix, first block first. Those that are stored already count as used.
    Offer(Vec<Digest>),
    /// Each key that was `Wanted` comes back once. It has no bytes if its unit has been overwritten.
    Write {
        key: Digest,
        bytes: Option<Vec<u8>>,
    },
}

#[derive(Debug)]
pub enum DiskReply {
    Probed(SequenceId, Option<StoredPrefix>),
    /// No bytes if the file was missing or damaged.
    Read {
        key: Digest,
        bytes: Option<Arc<[u8]>>,
    },
    /// For the oldest offer: the keys that are neither stored nor wanted already.
    Wanted(Vec<Digest>),
    /// A write of this many bytes has ended, well or not.
    Written(usize),
}

/// A search for the longest prefix of a prompt that the disk has.
#[derive(Debug)]
pub struct Probe {
    pub(crate) history: History,
    pub(crate) spec: KvCacheSpec,
    pub(crate) limit: usize,
}

#[derive(Debug)]
pub struct StoredPrefix(pub(crate) Position);

impl Probe {
    pub fn run(&self, exists: impl Fn(Digest) -> bool) -> Option<StoredPrefix> {
        self.history.resumable(self.limit).find_map(|(end, least)| {
            let symbols = self.history.entries(end);
            let entries = longest_stored(self.spec, self.history.root(end.trims), &symbols, least - 1, &exists)?;
            Some(StoredPrefix(self.history.position(entries, end.trims)))
        })
    }
}

#[derive(Debug)]
pub(crate) enum Read {
    /// For this many bytes.
    Waiting(usize),
    Done(Arc<[u8]>),
    Failed,
}

impl Read {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Waiting(len) => *len,
            Self::Done(bytes) => bytes.len(),
            Self::Failed => 0,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self, Self::Waiting(_))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Disk {
    pub requests: Vec<DiskRequest>,
    pub reads: HashMap<Digest, Read>,
    offers: VecDeque<Vec<StoredUnit>>,
    /// Nothing is pinned for the disk's sake. A unit that is overwritten before its turn is not stored.
    unwritten: VecDeque<StoredUnit>,
    writing_bytes: usize,
}

impl Disk {
    pub fn offer(&mut self, units: Vec<StoredUnit>) {
        if !units.is_empty() {
            self.requests.push(DiskRequest::Offer(units.iter().map(|unit| unit.key).collect()));
            self.offers.push_back(units);
        }
    }

    pub fn want(&mut self, keys: &[Digest]) {
        let offered = self.offers.pop_front().expect("only an offer is answered so");
        let units: HashMap<_, _> = offered.into_iter().map(|unit| (unit.key, unit)).collect();
        self.unwritten.extend(keys.iter().map(|key| units[key]));
    }

    /// Plans the next exports, and returns their keys and sizes.
    pub fn export(&mut self, allocator: &mut KvAllocator, spec: KvCacheSpec) -> Vec<(Digest, usize)> {
        let mut exports = Vec::new();
        while self.writing_bytes < TRANSFER_BYTES
            && let Some(stored) = self.unwritten.pop_front()
        {
            if allocator.is_intact(&stored) {
                allocator.actions.push(Action::Export { unit: stored.unit });
                self.writing_bytes += spec.unit_bytes(stored.unit);
                exports.push((stored.key, spec.unit_bytes(stored.unit)));
            } else {
                self.requests.push(DiskRequest::Write { key: stored.key, bytes: None });
            }
        }
        exports
    }

    /// Passes on what a step exported, or nothing if it failed.
    pub fn write(&mut self, exports: Vec<(Digest, usize)>, exported: Vec<Vec<u8>>) {
        let mut exported = exported.into_iter();
        for (key, len) in exports {
            let bytes = exported.next();
            if bytes.is_none() {
                self.written(len);
            }
            self.requests.push(DiskRequest::Write { key, bytes });
        }
    }

    pub fn is_writing(&self) -> bool {
        !self.offers.is_empty() || !self.unwritten.is_empty() || self.writing_bytes > 0
    }

    pub fn written(&mut self, len: usize) {
        self.writing_bytes -= len;
    }
}
