//! The disk cache's two threads: one reads and one writes, so that a backlog of writes never delays a request.

mod folder;
mod writer;

use std::{
    collections::HashSet,
    io,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use tailrace_scheduler::{DiskReply, DiskRequest};
use tailrace_types::KvCacheSpec;

use crate::shared::Shared;
use folder::Folder;
use writer::Writer;

/// A folder in which cached prefixes outlive the process. Several processes and models may share it.
#[derive(Debug)]
pub struct DiskCache {
    folder: Folder,
    max_bytes: u64,
}

pub(crate) struct DiskThreads {
    reader: mpsc::Sender<DiskRequest>,
    writer: mpsc::Sender<DiskRequest>,
}

impl DiskCache {
    /// Makes the folder if need be. `model` must differ whenever the same tokens would give other keys and values.
    pub fn open(path: &Path, max_bytes: u64, model: &[u8]) -> io::Result<Self> {
        Ok(Self { folder: Folder::open(path)?.keyed(model), max_bytes })
    }

    pub(crate) fn start(self, spec: KvCacheSpec, shared: &Arc<Shared>) -> io::Result<DiskThreads> {
        let layout = [spec.full_block_bytes, spec.sliding_block_bytes, spec.window, spec.recurrent_bytes];
        let folder = self.folder.keyed(format!("{layout:?}").as_bytes());
        let mut writer = Writer::new(folder.clone(), self.max_bytes);
        let writer = spawn("disk writer", shared, move |request| match request {
            DiskRequest::Offer(keys) => Some(DiskReply::Wanted(writer.offer(&keys))),
            DiskRequest::Write { key, bytes } => {
                writer.write(key, bytes.as_deref());
                bytes.map(|bytes| DiskReply::Written(bytes.len()))
            }
            DiskRequest::Probe(..) | DiskRequest::Read { .. } => unreachable!("these go to the reader"),
        })?;

        // Damaged files that could not be removed, which would otherwise be tried again and again.
        let mut unreadable = HashSet::new();
        let reader = spawn("disk reader", shared, move |request| match request {
            DiskRequest::Probe(id, probe) => {
                Some(DiskReply::Probed(id, probe.run(|key| !unreadable.contains(&key) && folder.has(key))))
            }
            DiskRequest::Read { key, len } => {
                let bytes = folder.read(key, len).inspect_err(|error| {
                    tracing::warn!(%error, "cannot use a file of the disk cache");
                    if folder.remove(key).is_err() && folder.has(key) {
                        unreadable.insert(key);
                    }
                });
                Some(DiskReply::Read { key, bytes: bytes.ok() })
            }
            DiskRequest::Offer(_) | DiskRequest::Write { .. } => unreachable!("these go to the writer"),
        })?;
        Ok(DiskThreads { reader, writer })
    }
}

impl DiskThreads {
    pub fn send(&self, request: DiskRequest) {
        let is_read = matches!(request, DiskRequest::Probe(..) | DiskRequest::Read { .. });
        if is_read { &self.reader } else { &self.writer }
            .send(request)
            .expect("the thread lives as long as its sender");
    }
}

fn spawn(
    name: &str,
    shared: &Arc<Shared>,
    mut handle: impl FnMut(DiskRequest) -> Option<DiskReply> + Send + 'static,
) -> io::Result<mpsc::Sender<DiskRequest>> {
    let (sender, requests) = mpsc::channel();
    let shared = Arc::clone(shared);
    thread::Builder::new().name(name.into()).spawn(move || {
        for reply in requests.into_iter().filter_map(&mut handle) {
            shared.lock().disk_replies.push(reply);
            shared.wake();
        }
    })?;
    Ok(sender)
}
