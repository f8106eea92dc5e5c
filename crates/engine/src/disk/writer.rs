//! Writes the disk cache, and keeps it within its size. A file's modification time is when it was last used.

use std::{
    collections::HashMap,
    fs,
    time::{Duration, Instant, SystemTime},
};

use tailrace_scheduler::Digest;

use super::folder::Folder;

/// Other processes write to the folder too, so its size is measured this often while this one does.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
/// Eviction frees one part in this many beyond what is needed, so that it need not run for every file.
const SLACK_SHARE: u64 = 16;

pub(super) struct Writer {
    folder: Folder,
    max_bytes: u64,
    /// The keys that are on their way, each with its time of use.
    wanted: HashMap<Digest, SystemTime>,
    used_bytes: u64,
    measured: Instant,
    is_failing: bool,
}

impl Writer {
    pub fn new(folder: Folder, max_bytes: u64) -> Self {
        let mut writer = Self {
            folder,
            max_bytes,
            wanted: HashMap::new(),
            used_bytes: 0,
            measured: Instant::now(),
            is_failing: false,
        };
        writer.evict(0, SystemTime::now());
        writer
    }

    /// Returns the keys to send. Later blocks count as older, because they are no use without the earlier ones.
    pub fn offer(&mut self, keys: &[Digest]) -> Vec<Digest> {
        let now = SystemTime::now();
        let is_missing = |(key, index): &(&Digest, u64)| {
            let last_used = now - Duration::from_nanos(*index);
            self.folder.touch(**key, last_used).is_err() && self.wanted.insert(**key, last_used).is_none()
        };
        keys.iter().zip(0..).filter(is_missing).map(|(key, _)| *key).collect()
    }

    /// A failure only costs a later hit. It is logged once, until a write succeeds again.
    pub fn write(&mut self, key: Digest, bytes: Option<&[u8]>) {
        let (Some(last_used), Some(bytes)) = (self.wanted.remove(&key), bytes) else { return };
        let size = (bytes.len() + blake3::OUT_LEN) as u64;
        if self.used_bytes + size > self.max_bytes || self.measured.elapsed() > MEASURE_INTERVAL {
            self.evict(size, last_used);
        }
        if self.used_bytes + size > self.max_bytes {
            return;
        }
        let written = self.folder.write(key, bytes, last_used);
        match &written {
            Ok(()) => self.used_bytes += size,
            Err(error) if !self.is_failing => tracing::warn!(error = %error.kind(), "cannot write to the disk cache"),
            Err(_) => {}
        }
        self.is_failing = written.is_err();
    }

    /// Measures the folder. If `size` more would not fit, removes the oldest of the files last used before `before`.
    fn evict(&mut self, size: u64, before: SystemTime) {
        let mut files = self.folder.list();
        self.used_bytes = files.iter().map(|file| file.bytes).sum();
        self.measured = Instant::now();
        if self.used_bytes + size <= self.max_bytes {
            return;
        }
        // A clock that was once wrong must not make a file immortal.
        let now = SystemTime::now();
        files.retain(|file| file.last_used < before || file.last_used > now);
        files.sort_unstable_by_key(|file| file.last_used);
        for file in files {
            if self.used_bytes + size <= self.max_bytes - self.max_bytes / SLACK_SHARE {
                break;
            }
            if fs::remove_file(&file.path).is_ok() {
                self.used_bytes -= file.bytes;
            }
        }
    }
}
