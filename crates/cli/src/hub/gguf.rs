//! One of the GGUF models in a hub repository.

use std::{
    io::{self, Cursor, Read},
    path::PathBuf,
};

use anyhow::{Context, Result};
use tailrace_gguf::{Header, check_tokenizer, choose_model, split_set};
use tailrace_models::{Checkpoint, check_family};

use super::{
    cache::Cache,
    environment,
    name::files_in,
    remote::{Entry, Remote},
    transfer,
};

/// A header does not state its length, so it is fetched in ranges that start at this size and grow with it.
const FIRST_RANGE: u64 = 64 << 10;

/// The first file of the model, if the snapshot holds them all.
pub fn cached(cache: &Cache, tag: Option<&str>) -> Option<PathBuf> {
    let commit = cache.commit()?;
    let folder = cache.snapshot(&commit);
    let names = files_in(&folder);
    let first = match tag {
        None if !environment::is_offline() => cache.usual_gguf(&commit)?,
        _ => choose_model(&names, tag).ok()?,
    };
    split_set(&first).iter().all(|name| names.contains(name)).then(|| folder.join(first))
}

pub struct GgufModel<'a> {
    remote: &'a Remote,
    cache: &'a Cache,
    files: Vec<String>,
    is_tagged: bool,
}

impl<'a> GgufModel<'a> {
    pub fn choose(remote: &'a Remote, cache: &'a Cache, tag: Option<&str>) -> Result<Self> {
        Ok(Self { remote, cache, files: split_set(&choose_model(&remote.names(), tag)?), is_tagged: tag.is_some() })
    }

    /// Refuses a model that could not be loaded.
    pub fn read_headers(&self) -> Result<Checkpoint> {
        let read = |name: &String| {
            let entry = self.remote.entry(name)?;
            let file = RemoteFile { remote: self.remote, entry, fetched: 0, unread: Cursor::default() };
            Ok((name.into(), Header::read(file, entry.size).with_context(|| format!("cannot load {name}"))?))
        };
        let headers: Vec<(PathBuf, Header)> = self.files.iter().map(read).collect::<Result<_>>()?;
        // An unknown architecture is the better reason, so it is given first.
        let tokenizer = check_tokenizer(&headers[0].1.metadata);
        let checkpoint = Checkpoint::from_gguf_headers(headers)?;
        check_family(&checkpoint)?;
        tokenizer.map(|()| checkpoint)
    }

    /// Returns the first file.
    pub fn download(&self) -> Result<PathBuf> {
        let commit = &self.remote.commit;
        self.read_headers()?;
        transfer::download(self.remote, self.cache, &self.files)?;
        if !self.is_tagged {
            self.cache.record_usual_gguf(commit, &self.files[0])?;
        }
        self.cache.set_commit(commit)?;
        Ok(self.cache.snapshot(commit).join(&self.files[0]))
    }
}

struct RemoteFile<'a> {
    remote: &'a Remote,
    entry: &'a Entry,
    fetched: u64,
    unread: Cursor<Vec<u8>>,
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            let end = self.entry.size.min(2 * self.fetched + FIRST_RANGE);
            let bytes = self.remote.bytes(self.entry, self.fetched..end).map_err(io::Error::other)?;
            self.fetched = end;
            self.unread = Cursor::new(bytes);
        }
        self.unread.read(into)
    }
}
