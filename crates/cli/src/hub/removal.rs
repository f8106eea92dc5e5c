//! Removing a model from the Hugging Face cache, and nothing that another model or revision still uses.
//!
//! `huggingface_hub` may keep a large file once for all repositories, as `blobs/XX/HASH` at the top of the cache. A
//! repository's blob is then a link to it, `HASH.refs` lists such links, and `HASH.lock` guards both.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tailrace_gguf::{choose_model, is_gguf, split_set};

use super::{
    cache::Cache,
    environment,
    inventory::{files_under, refs},
    name::{Name, files_in, without_url},
};

const SHARED_STORE_MARKER: &str = "blobs/.huggingface-shared-blobs";

pub struct Removal {
    root: PathBuf,
    repository: PathBuf,
    scope: Scope,
    /// Those of the repository's downloads, held until the end.
    _locks: Vec<File>,
}

enum Scope {
    Repository,
    Commit(String),
    Files(Vec<PathBuf>),
}

impl Removal {
    /// Removes nothing yet.
    pub fn find(model: &str) -> Result<Self> {
        let Name::Hub(name) = Name::parse(model)? else {
            bail!("it is a file or a folder of your own, and only models in the Hugging Face cache are removed");
        };
        let cache = Cache::of(&name)?;
        let root = environment::cache()?;
        let repository = cache.folder().to_path_buf();
        // The cache spells a slash as two dashes, so such an id would name another model's folder.
        let is_there = repository.is_dir() && !name.id.contains("--");
        ensure!(is_there, "it is not in {}; `tailrace list` shows what is", root.display());
        ensure!(!repository.is_symlink(), "{} is a link to a folder outside the cache", repository.display());
        let commit = || {
            let commit = cache.commit().filter(|commit| cache.snapshot(commit).is_dir());
            commit.with_context(|| format!("its revision {} is not in the cache; see `tailrace list`", name.revision))
        };
        let scope = match &name.tag {
            Some(tag) => {
                let snapshot = cache.snapshot(&commit()?);
                Scope::Files(gguf_files(&snapshot, tag)?.iter().map(|file| snapshot.join(file)).collect())
            }
            None if without_url(model).contains('@') => Scope::Commit(commit()?),
            None => Scope::Repository,
        };
        let locks = files_under(cache.locks()).into_iter().map(|path| {
            let file = File::open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another process is downloading it"),
                _ => Ok(file),
            }
        });
        Ok(Self { root, repository, scope, _locks: locks.collect::<Result<_>>()? })
    }

    /// Returns the bytes that it freed.
    pub fn run(self) -> Result<u64> {
        let snapshots = self.repository.join("snapshots");
        let files = match &self.scope {
            Scope::Repository => files_under(&snapshots),
            Scope::Commit(commit) => files_under(&snapshots.join(commit)),
            Scope::Files(files) => files.clone(),
        };
        let blobs = blob_names(&files);
        let mut freed = self.remove(&files)?;
        let left = files_under(&snapshots);
        if left.is_empty() {
            freed += self.remove(&files_under(&self.repository))?;
            fs::remove_dir_all(&self.repository)?;
            return Ok(freed);
        }
        if let Scope::Commit(commit) = &self.scope {
            for (name, _) in refs(&self.repository).iter().filter(|(_, target)| *target == commit) {
                fs::remove_file(self.repository.join("refs").join(name))?;
            }
            fs::remove_dir_all(snapshots.join(commit))?;
            // Its records of absent files would vouch for a later download that was cut short.
            let _ = fs::remove_dir_all(self.repository.join(".no_exist").join(commit));
        }
        let unused = &blobs - &blob_names(&left);
        Ok(freed
            + self.remove(&unused.iter().map(|name| self.repository.join("blobs").join(name)).collect::<Vec<_>>())?)
    }

    fn remove(&self, files: &[PathBuf]) -> Result<u64> {
        let mut freed = 0;
        for file in files {
            let Ok(metadata) = file.symlink_metadata() else { continue };
            let is_blob = file.parent() == Some(&self.repository.join("blobs"));
            let target = file.canonicalize().ok().filter(|_| is_blob && metadata.is_symlink());
            fs::remove_file(file).with_context(|| format!("cannot delete {}", file.display()))?;
            freed += if metadata.is_file() { metadata.len() } else { 0 };
            // When in doubt it stays, and `hf cache prune` can collect it.
            freed += target.map_or(0, |target| self.remove_shared(&target).unwrap_or(0));
        }
        Ok(freed)
    }

    /// Only if it is in the shared store, and no link to it is left.
    fn remove_shared(&self, blob: &Path) -> io::Result<u64> {
        let is_known_layout = fs::read_to_string(self.root.join(SHARED_STORE_MARKER))? == "1\n";
        if !is_known_layout || !blob.starts_with(self.root.join("blobs").canonicalize()?) {
            return Ok(0);
        }
        let lock = File::options().create(true).append(true).open(blob.with_added_extension("lock"))?;
        lock.lock()?;
        let list = blob.with_added_extension("refs");
        for link in fs::read_to_string(&list)?.lines() {
            match self.root.join(link).canonicalize() {
                Ok(target) if target == blob => return Ok(0),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        let bytes = blob.metadata()?.len();
        fs::remove_file(blob)?;
        fs::remove_file(list)?;
        Ok(bytes)
    }
}

/// By its exact name, which may be a vision tower's too, or else as `--model` chooses.
fn gguf_files(snapshot: &Path, tag: &str) -> Result<Vec<String>> {
    let present = files_in(snapshot);
    let is_named = is_gguf(tag) && split_set(tag).iter().any(|name| present.contains(name));
    Ok(split_set(&if is_named { tag.into() } else { choose_model(&present, Some(tag))? }))
}

/// Of the blobs that these files of snapshots link to.
fn blob_names(files: &[PathBuf]) -> BTreeSet<OsString> {
    files.iter().filter_map(|file| Some(file.read_link().ok()?.file_name()?.into())).collect()
}
