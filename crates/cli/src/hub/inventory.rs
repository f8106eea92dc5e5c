//! What the Hugging Face cache holds, whichever program put it there.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use tailrace_gguf::{is_gguf, split_set};
use tailrace_models::{Config, shard_names};

use super::{CONFIG, environment, name::files_in};

/// One revision's safetensors model, or one of its GGUF models.
pub struct Downloaded {
    /// As `--model` takes it.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
    pub modified: SystemTime,
    /// Its `model_type`, or `gguf`.
    pub kind: Option<String>,
    pub is_complete: bool,
}

/// By name.
pub fn downloaded() -> Result<Vec<Downloaded>> {
    let root = environment::cache()?;
    let folders = match fs::read_dir(&root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.with_context(|| format!("cannot list {}", root.display()))?,
    };
    let mut models = Vec::new();
    for folder in folders.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
        if let Some(id) = file_name(&folder).strip_prefix("models--") {
            models.extend(in_repository(&id.replace("--", "/"), &folder));
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}

fn in_repository(id: &str, folder: &Path) -> Vec<Downloaded> {
    let refs = refs(folder);
    let mut models = Vec::new();
    for snapshot in folder.join("snapshots").read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        let commit = file_name(&snapshot);
        let name = match refs.iter().find(|(_, target)| **target == commit) {
            _ if refs.get("main") == Some(&commit) => id.into(),
            Some((revision, _)) => format!("{id}@{revision}"),
            None => format!("{id}@{commit}"),
        };
        if snapshot.is_dir() {
            models.extend(in_snapshot(&name, &snapshot));
        }
    }
    // Interrupted downloads take room too.
    let partial: Vec<_> = files_under(&folder.join("blobs")).into_iter().filter(|it| is_partial(it)).collect();
    if let Some(model) = models.iter_mut().find(|model| !model.is_complete) {
        model.bytes += Downloaded::of(id, folder, &partial).bytes;
    }
    if models.is_empty() {
        models.push(Downloaded::of(id, folder, &files_under(folder)));
    }
    models
}

fn in_snapshot(name: &str, snapshot: &Path) -> Vec<Downloaded> {
    let present = files_in(snapshot);
    let mut sets: Vec<Vec<String>> = present.iter().filter(|name| is_gguf(name)).map(|name| split_set(name)).collect();
    sets.sort();
    sets.dedup();
    let gguf = sets.iter().map(|set| {
        let files: Vec<_> = set.iter().map(|name| snapshot.join(name)).collect();
        let model = Downloaded::of(&format!("{name}:{}", set[0]), &files[0], &files);
        Downloaded { kind: Some("gguf".into()), is_complete: files.iter().all(|file| file.is_file()), ..model }
    });
    let mut models: Vec<_> = gguf.collect();
    let is_complete = shard_names(snapshot, &present).is_ok();
    if is_complete || models.is_empty() {
        let files: Vec<_> = files_under(snapshot).into_iter().filter(|file| !is_gguf(file)).collect();
        let kind = Config::read(&snapshot.join(CONFIG)).ok().and_then(|config| config.model_type());
        models.push(Downloaded { kind, is_complete, ..Downloaded::of(name, snapshot, &files) });
    }
    models
}

impl Downloaded {
    fn of(name: &str, path: &Path, files: &[PathBuf]) -> Self {
        let stored = || files.iter().filter_map(|file| fs::metadata(file).ok());
        Self {
            name: name.into(),
            path: path.into(),
            bytes: stored().map(|file| file.len()).sum(),
            modified: stored().filter_map(|file| file.modified().ok()).fold(SystemTime::UNIX_EPOCH, SystemTime::max),
            kind: None,
            is_complete: false,
        }
    }
}

/// The commit of each branch and tag.
pub(super) fn refs(repository: &Path) -> BTreeMap<String, String> {
    let folder = repository.join("refs");
    let read = |file: PathBuf| {
        Some((file.strip_prefix(&folder).ok()?.to_str()?.into(), fs::read_to_string(&file).ok()?.trim().into()))
    };
    files_under(&folder).into_iter().filter_map(read).collect()
}

/// Files and links at any depth. No link is followed.
pub(super) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_under(&entry.path()),
        _ => vec![entry.path()],
    });
    files.collect()
}

fn is_partial(blob: &Path) -> bool {
    blob.extension().is_some_and(|extension| extension == "incomplete")
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
