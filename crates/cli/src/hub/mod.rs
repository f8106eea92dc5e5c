//! Finding a model: in a folder, in the Hugging Face cache, or on the hub. Everything here blocks.
//!
//! The `hf-hub` crate is not used: it cannot resume a download, and always builds the Xet client, which takes minutes.

mod cache;
mod environment;
mod gguf;
mod http;
mod inventory;
mod name;
mod remote;
mod removal;
mod retry;
mod transfer;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tailrace_models::{Checkpoint, Header, check_family, is_encoder_family, module_files, shard_names};

use cache::Cache;
pub use environment::expand_home;
use gguf::GgufModel;
pub use inventory::{Downloaded, downloaded};
pub use name::without_url;
use name::{Name, Repository, means_gguf};
use remote::Remote;
pub use removal::Removal;

const CONFIG: &str = "config.json";
const INDEX: &str = "model.safetensors.index.json";
/// sentence-transformers' list of modules, which names further files.
const MODULES: &str = "modules.json";
const TOKENIZER: &str = "tokenizer.json";
/// Fetched only in place of [`TOKENIZER`].
const TEKKEN: &str = "tekken.json";
/// Every other file but the weights that loading may read.
const SMALL_FILES: [&str; 12] = [
    CONFIG,
    INDEX,
    MODULES,
    TOKENIZER,
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

/// The model's folder or GGUF file, downloaded if need be. A complete copy in the cache is used without asking the hub.
pub fn resolve(model: &str) -> Result<PathBuf> {
    locate(model, Ok, |model| match model.cached_weights() {
        Some(folder) if has_tokenizer(&folder) && model.knows_every_small_file() => Ok(folder),
        None if let Some(file) = model.cached_gguf() => Ok(file),
        // Another program may have fetched only some of the files, and only the hub can tell.
        Some(folder) if has_tokenizer(&folder) => {
            if !environment::is_offline()
                && let Err(error) = model.complete_cached()
            {
                tracing::warn!("using the cached {} without checking that it is whole: {error:#}", model.repository);
            }
            Ok(folder)
        }
        _ => model.download(),
    })
}

/// As `resolve`, but follows a branch that has moved, and replaces a file of the wrong size.
pub fn update(model: &str) -> Result<PathBuf> {
    if environment::is_offline() { resolve(model) } else { locate(model, Ok, HubModel::download) }
}

/// The model's config and headers. No weights are downloaded.
pub fn describe(model: &str) -> Result<Checkpoint> {
    let open = |folder: PathBuf| Checkpoint::open(&folder);
    locate(model, open, |model| {
        model.cached_weights().or_else(|| model.cached_gguf()).map_or_else(|| model.read_headers(), open)
    })
}

/// The model's config.json, a folder that holds it, or its GGUF file.
pub fn config(model: &str) -> Result<PathBuf> {
    let file = environment::expand_home(model);
    if file.is_file() {
        return Ok(file);
    }
    locate(model, Ok, |model| {
        if let Some(cached) = model.cached_config().or_else(|| model.cached_gguf()) {
            return Ok(cached);
        }
        let remote = model.connect()?;
        match model.gguf(&remote)? {
            Some(gguf) => gguf.download(),
            None => model.fetch_config(&remote),
        }
    })
}

fn locate<T>(
    model: &str,
    in_folder: impl FnOnce(PathBuf) -> Result<T>,
    on_hub: impl FnOnce(&HubModel) -> Result<T>,
) -> Result<T> {
    match Name::parse(model)? {
        Name::Local(path) => in_folder(path),
        Name::Hub(repository) => {
            let model = HubModel { cache: Cache::of(&repository)?, repository, pauses: retry::PAUSES };
            on_hub(&model).with_context(|| format!("cannot get the model {}", model.repository))
        }
    }
}

struct HubModel {
    repository: Repository,
    cache: Cache,
    pauses: &'static [Duration],
}

impl HubModel {
    /// The snapshot, if it holds the config and no GGUF file is asked for.
    fn cached_config(&self) -> Option<PathBuf> {
        let folder = self.cache.snapshot(&self.cache.commit()?);
        (self.repository.tag.is_none() && folder.join(CONFIG).is_file()).then_some(folder)
    }

    fn cached_gguf(&self) -> Option<PathBuf> {
        gguf::cached(&self.cache, self.repository.tag.as_deref())
    }

    /// The snapshot, if it also holds every shard.
    fn cached_weights(&self) -> Option<PathBuf> {
        let folder = self.cached_config()?;
        let files = folder.read_dir().ok()?.flatten().filter(|entry| entry.path().is_file());
        let present: Vec<String> = files.map(|entry| entry.file_name().to_string_lossy().into()).collect();
        shard_names(&folder, &present).is_ok().then_some(folder)
    }

    fn knows_every_small_file(&self) -> bool {
        let Some(commit) = self.cache.commit() else { return false };
        let folder = self.cache.snapshot(&commit);
        let is_known = |name: &String| folder.join(name).is_file() || self.cache.is_known_absent(&commit, name);
        small_files(&folder).is_ok_and(|names| names.iter().all(is_known))
    }

    fn connect(&self) -> Result<Remote> {
        ensure!(
            !environment::is_offline(),
            "there is no such folder and no whole copy in {}, and HF_HUB_OFFLINE forbids a download",
            environment::cache()?.display()
        );
        Remote::connect(&self.repository, self.pauses)
    }

    fn gguf<'a>(&'a self, remote: &'a Remote) -> Result<Option<GgufModel<'a>>> {
        let tag = self.repository.tag.as_deref();
        means_gguf(&remote.names(), tag).then(|| GgufModel::choose(remote, &self.cache, tag)).transpose()
    }

    /// Refuses a model that could not be loaded, and returns the snapshot.
    fn fetch_config(&self, remote: &Remote) -> Result<PathBuf> {
        ensure!(
            remote.has(CONFIG),
            "it has no {CONFIG}; only safetensors and GGUF models can be read, and an adapter goes in --lora"
        );
        transfer::download(remote, &self.cache, &[CONFIG])?;
        let folder = self.cache.snapshot(&remote.commit);
        let checkpoint = Checkpoint::random(&folder)?;
        if !is_encoder_family(&checkpoint) {
            check_family(&checkpoint)?;
        }
        // An older copy stays in use until the newer one is whole.
        if self.cache.commit().is_none() {
            self.cache.set_commit(&remote.commit)?;
        }
        Ok(folder)
    }

    fn shards(&self, remote: &Remote, folder: &Path) -> Result<Vec<String>> {
        if remote.has(INDEX) {
            transfer::download(remote, &self.cache, &[INDEX])?;
        }
        shard_names(folder, &remote.names())
    }

    fn download(&self) -> Result<PathBuf> {
        let remote = self.connect()?;
        if let Some(gguf) = self.gguf(&remote)? {
            return gguf.download();
        }
        let folder = self.fetch_config(&remote)?;
        let shards = self.shards(&remote, &folder)?;
        ensure!(
            remote.has(TOKENIZER) || remote.has(TEKKEN),
            "it has no {TOKENIZER} or {TEKKEN}; load and save its tokenizer with transformers to get one"
        );
        if remote.has(MODULES) {
            transfer::download(&remote, &self.cache, &[MODULES])?;
        }
        let small_files = small_files(&folder)?;
        let (present, absent): (Vec<_>, Vec<_>) = small_files.iter().map(String::as_str).partition(|it| remote.has(it));
        let tekken = (!remote.has(TOKENIZER)).then_some(TEKKEN);
        let wanted: Vec<&str> = present.into_iter().chain(tekken).chain(shards.iter().map(String::as_str)).collect();
        transfer::download(&remote, &self.cache, &wanted)?;
        // Last, so that these records also say that the download ended.
        absent.into_iter().try_for_each(|name| self.cache.record_absent(&remote.commit, name))?;
        self.cache.set_commit(&remote.commit)?;
        Ok(folder)
    }

    /// Adds whatever the cached commit lacks, even if its branch has moved on.
    fn complete_cached(&self) -> Result<PathBuf> {
        let revision = self.cache.commit().context("it has left the cache")?;
        let repository = Repository { id: self.repository.id.clone(), revision, tag: None };
        // The copy can be used as it is, so a hub that is down must not hold up the start.
        Self { cache: Cache::of(&repository)?, repository, pauses: &[] }.download()
    }

    fn read_headers(&self) -> Result<Checkpoint> {
        let remote = self.connect()?;
        if let Some(gguf) = self.gguf(&remote)? {
            return gguf.read_headers();
        }
        let folder = self.fetch_config(&remote)?;
        let headers = self.shards(&remote, &folder)?.into_iter().map(|file_name| {
            let json = read_header(&remote, &file_name).with_context(|| format!("cannot read {file_name}"))?;
            Ok(Header { file_name, json })
        });
        Checkpoint::from_headers(&folder, headers.collect::<Result<_>>()?)
    }
}

fn small_files(folder: &Path) -> Result<Vec<String>> {
    Ok(SMALL_FILES.into_iter().map(String::from).chain(module_files(folder)?).collect())
}

fn has_tokenizer(folder: &Path) -> bool {
    [TOKENIZER, TEKKEN].iter().any(|name| folder.join(name).is_file())
}

fn read_header(remote: &Remote, name: &str) -> Result<Vec<u8>> {
    /// The format's own limit.
    const LONGEST: u64 = 100_000_000;
    let entry = remote.entry(name)?;
    let read = |start: u64, length: u64| {
        ensure!(length <= LONGEST && start + length <= entry.size, "it is not a safetensors file");
        remote.bytes(entry, start..start + length)
    };
    read(8, u64::from_le_bytes(read(0, 8)?[..].try_into()?))
}
