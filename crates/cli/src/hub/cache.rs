//! One model's part of the Hugging Face cache, laid out and locked as `huggingface_hub` does it:
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION           holds a commit
//!                     snapshots/COMMIT/FILE   links to a blob
//!                     blobs/HASH              with .incomplete while it arrives
//!                     .no_exist/COMMIT/FILE   the commit is known to lack this file
//! .locks/models--OWNER--NAME/HASH.lock
//! ```

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{
    environment,
    name::{Repository, is_hash},
    remote::Entry,
};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub fn of(repository: &Repository) -> Result<Self> {
        let root = environment::cache()?;
        let name = format!("models--{}", repository.id.replace('/', "--"));
        let revision = repository.revision.clone();
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name), revision })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn locks(&self) -> &Path {
        &self.locks
    }

    /// What the revision stood for when it was last downloaded.
    pub fn commit(&self) -> Option<String> {
        if is_hash(&self.revision) {
            return Some(self.revision.clone());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok()?;
        Some(text.trim().to_string()).filter(|commit| is_hash(commit))
    }

    pub fn set_commit(&self, commit: &str) -> Result<()> {
        if self.commit().as_deref() == Some(commit) {
            return Ok(());
        }
        replace(&self.folder.join("refs").join(&self.revision), |path| fs::write(path, commit))
    }

    /// Remembers which GGUF file the commit's bare name stands for, which the snapshot alone cannot tell.
    pub fn record_usual_gguf(&self, commit: &str, name: &str) -> Result<()> {
        replace(&self.usual_gguf_record(commit), |path| fs::write(path, name))
    }

    pub fn usual_gguf(&self, commit: &str) -> Option<String> {
        fs::read_to_string(self.usual_gguf_record(commit)).ok()
    }

    fn usual_gguf_record(&self, commit: &str) -> PathBuf {
        self.absence(commit, ".usual-gguf")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn record_absent(&self, commit: &str, name: &str) -> Result<()> {
        replace(&self.absence(commit, name), |path| fs::write(path, ""))
    }

    pub fn holds(&self, commit: &str, entry: &Entry) -> bool {
        has_size(&self.snapshot(commit).join(&entry.path), entry.size)
    }

    /// Puts the file in the snapshot. If its blob is missing, `complete` must finish the partial file that it is given.
    pub fn add(&self, commit: &str, entry: &Entry, complete: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let _lock = self.lock(entry)?;
        let blob = self.folder.join("blobs").join(entry.hash());
        if !has_size(&blob, entry.size) {
            let partial = blob.with_extension("incomplete");
            let mut file = create(&partial, |path| File::options().create(true).read(true).append(true).open(path))?;
            complete(&mut file)?;
            create(&blob, |blob| file.sync_all().and_then(|()| fs::rename(&partial, blob)))?;
        }
        let target = format!("{}blobs/{}", "../".repeat(entry.path.split('/').count() + 1), entry.hash());
        // Some file systems, such as exFAT and SMB shares, have no links.
        replace(&self.snapshot(commit).join(&entry.path), |path| {
            std::os::unix::fs::symlink(target, path).or_else(|_| fs::copy(&blob, path).map(drop))
        })
    }

    fn lock(&self, entry: &Entry) -> Result<File> {
        create(&self.locks.join(format!("{}.lock", entry.hash())), |path| {
            let file = File::options().create(true).append(true).open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process that is downloading {}", entry.path);
                    file.lock()?;
                }
                locked => locked?,
            }
            Ok(file)
        })
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

fn has_size(file: &Path, size: u64) -> bool {
    fs::metadata(file).is_ok_and(|metadata| metadata.len() == size)
}

fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path));
    made.with_context(|| format!("cannot write {} (HF_HUB_CACHE moves the cache)", path.display()))
}

/// Through a rename, so that another process sees all of it or nothing.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let staging = path.with_file_name(format!(".staging-{:016x}", fastrand::u64(..)));
    create(path, |path| make(&staging).and_then(|()| fs::rename(&staging, path)))
}
