//! The disk cache's files.
//!
//! Each holds one unit's bytes and then their BLAKE3 hash, keyed by the file's name. So a file that is damaged, cut
//! short or renamed fails its check.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tailrace_scheduler::Digest;

/// It names the format, so that no other is ever read as this one.
const FORMAT: &str = "tailrace disk cache, version 1";
const SUFFIX: &str = ".tailrace-kv";

#[derive(Debug, Clone)]
pub(super) struct Folder {
    path: PathBuf,
    namespace: [u8; 32],
}

pub(super) struct Listed {
    pub last_used: SystemTime,
    pub bytes: u64,
    pub path: PathBuf,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let folder = Self { path: path.into(), namespace: blake3::derive_key(FORMAT, &[]) };
        folder.create()?;
        Ok(folder)
    }

    /// The same folder, with files of its own for each `label`.
    pub fn keyed(self, label: &[u8]) -> Self {
        Self { namespace: blake3::keyed_hash(&self.namespace, label).into(), ..self }
    }

    pub fn has(&self, key: Digest) -> bool {
        self.file(key).is_file()
    }

    pub fn read(&self, key: Digest, len: usize) -> io::Result<Arc<[u8]>> {
        let mut file = File::open(self.file(key))?;
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, len).collect();
        let mut checksum = [0; blake3::OUT_LEN];
        file.read_exact(Arc::get_mut(&mut bytes).expect("nothing shares it yet"))?;
        file.read_exact(&mut checksum)?;
        match self.checksum(key, &bytes) == checksum {
            true => Ok(bytes),
            false => Err(io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong")),
        }
    }

    /// The file appears whole or not at all, and only its owner can read it.
    pub fn write(&self, key: Digest, bytes: &[u8], last_used: SystemTime) -> io::Result<()> {
        self.create()?;
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.path)?;
        file.write_all(bytes)?;
        file.write_all(self.checksum(key, bytes).as_bytes())?;
        file.as_file().set_modified(last_used)?;
        file.persist(self.file(key))?;
        Ok(())
    }

    /// Fails if there is no such file.
    pub fn touch(&self, key: Digest, last_used: SystemTime) -> io::Result<()> {
        File::open(self.file(key))?.set_modified(last_used)
    }

    pub fn remove(&self, key: Digest) -> io::Result<()> {
        fs::remove_file(self.file(key))
    }

    /// The files of every model, and any that a killed process left half written. Nothing else in the folder.
    pub fn list(&self) -> Vec<Listed> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().ends_with(SUFFIX.as_bytes()));
        let listed = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some(Listed { last_used: metadata.modified().ok()?, bytes: metadata.len(), path: entry.path() })
        };
        ours.filter_map(listed).collect()
    }

    /// Also after someone has emptied the cache by deleting the folder.
    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    fn name(&self, key: Digest) -> blake3::Hash {
        blake3::keyed_hash(&self.namespace, &key.0)
    }

    fn file(&self, key: Digest) -> PathBuf {
        self.path.join(format!("{}{SUFFIX}", self.name(key)))
    }

    fn checksum(&self, key: Digest, bytes: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.name(key).as_bytes(), bytes)
    }
}
