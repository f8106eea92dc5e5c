//! One open file of weights, which refuses to be read once its contents have changed.
//!
//! Offloaded experts are read for as long as the server runs. A file that is deleted, or replaced by a rename, stays
//! open and intact. One that is overwritten in place, as `cp` does, would mix the weights of two models.

use std::{
    fs::{File, Metadata},
    hash::{DefaultHasher, Hasher},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::Mutex,
};

use anyhow::{Context, Result};

/// A digest covers this many evenly spaced samples of this many bytes.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 256;

#[derive(Debug, thiserror::Error)]
#[error("the file has changed since it was opened")]
pub struct FileChanged;

#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    /// Absent when only the header is known.
    open: Option<OpenFile>,
}

#[derive(Debug)]
struct OpenFile {
    file: File,
    /// As of the time before the header was read.
    metadata: Metadata,
    /// The digest, and the last ctime at which the file was known to have it. The first read sets them.
    verified: Mutex<Option<(u64, [i64; 2])>>,
}

impl Shard {
    pub fn open(path: PathBuf, file: File, metadata: Metadata) -> Self {
        Self { path, open: Some(OpenFile { file, metadata, verified: Mutex::default() }) }
    }

    pub fn header_only(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Fails with [`FileChanged`] unless the bytes are those of the file that was opened.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.read_each([(offset, into)])
    }

    /// As [`Self::read_at`] for several pieces, with one check for them all.
    pub fn read_each<'a>(&self, pieces: impl IntoIterator<Item = (usize, &'a mut [u8])>) -> Result<()> {
        let open = self.open.as_ref().context("only its header is here")?;
        let read = pieces.into_iter().try_for_each(|(offset, into)| open.file.read_exact_at(into, offset as u64));
        // A write updates the timestamps before the data, so a check after the read also catches a write during it.
        if !open.is_unchanged()? {
            return Err(FileChanged.into());
        }
        Ok(read?)
    }
}

impl OpenFile {
    fn is_unchanged(&self) -> io::Result<bool> {
        let now = self.file.metadata()?;
        if now.len() != self.metadata.len() || now.modified()? != self.metadata.modified()? {
            return Ok(false);
        }
        // `cp -p` can put the same mtime back, but never the ctime. A rename, a link or a chmod changes the ctime
        // too, so only the contents can tell which it was.
        let ctime = [now.ctime(), now.ctime_nsec()];
        let mut verified = self.verified.lock().expect("nothing panics under this lock");
        if verified.is_some_and(|(_, known)| known == ctime) {
            return Ok(true);
        }
        let Some(digest) = self.digest()? else { return Ok(false) };
        if verified.is_some_and(|(known, _)| known != digest) {
            return Ok(false);
        }
        *verified = Some((digest, ctime));
        Ok(true)
    }

    /// `None` if the file has become shorter.
    fn digest(&self) -> io::Result<Option<u64>> {
        let length = self.metadata.len();
        let mut sample = vec![0; SAMPLE_BYTES.min(length) as usize];
        let mut hasher = DefaultHasher::new();
        for index in 0..SAMPLES {
            match self.file.read_exact_at(&mut sample, (length - SAMPLE_BYTES.min(length)) * index / (SAMPLES - 1)) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                read => read?,
            }
            hasher.write(&sample);
        }
        Ok(Some(hasher.finish()))
    }
}
