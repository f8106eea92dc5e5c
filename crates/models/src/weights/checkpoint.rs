//! A model's config and the headers of its weights, from a folder of safetensors files or from a GGUF file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{
    Dtype::F8_E4M3,
    tensor::{Metadata, TensorInfo},
};
use serde::Deserialize;
use tailrace_gguf::is_gguf;
use tailrace_mlx::Dtype;

use super::{
    Adapter,
    formats::declared::Declared,
    gguf::{GgufFiles, Translated},
    rewrite::Rewrite,
    shard::Shard,
    tensor::{Stored, Tensor},
};
use crate::Config;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;
/// Prefixes that saving a fine-tuned Qwen3.5 leaves on its tensors, and the ones that they stand for.
const RESAVED_PREFIXES: [(&str, &str); 5] = [
    ("model.language_model.language_model.language_model.", "model.language_model."),
    ("model.language_model.language_model.", "model.language_model."),
    ("model.language_model.visual.", "model.visual."),
    ("model.language_model.mtp.", "mtp."),
    ("language_model.mtp.", "mtp."),
];

pub struct Checkpoint {
    pub(crate) folder: PathBuf,
    pub(crate) config: Config,
    pub(super) declared: Declared,
    /// Of a GGUF file's metadata, which stands in for the configs.
    pub(super) metadata_digest: Option<blake3::Hash>,
    /// `None` makes up whichever tensors are asked for.
    pub(crate) tensors: Option<BTreeMap<String, Tensor>>,
    pub(crate) adapters: Vec<Arc<Adapter>>,
}

/// The JSON at the start of a safetensors file.
pub struct Header {
    pub file_name: String,
    pub json: Vec<u8>,
}

impl Checkpoint {
    /// Reads the config and the headers, and no weights, from a folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if is_gguf_file(path) { Self::from_gguf(path, GgufFiles::open(path)?) } else { Self::open_folder(path) }
    }

    /// As [`Self::from_headers`], for the files of a GGUF model in their order.
    pub fn from_gguf_headers(headers: Vec<(PathBuf, tailrace_gguf::Header)>) -> Result<Self> {
        let first = headers.first().context("a GGUF model has at least one file")?.0.clone();
        Self::from_gguf(&first, GgufFiles::from_headers(headers))
    }

    fn from_gguf(path: &Path, files: GgufFiles) -> Result<Self> {
        let Translated { config, tensors, digest } =
            files.translate().with_context(|| format!("cannot load {}", path.display()))?;
        let folder = path.parent().unwrap_or(path).into();
        Ok(Self {
            folder,
            declared: Declared::read(&config)?,
            config,
            metadata_digest: Some(digest),
            tensors: Some(tensors),
            adapters: Vec::new(),
        })
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let mut checkpoint = Self::from_headers(folder, Vec::new())?;
        let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
        let entries = entries.flatten().filter(|entry| entry.path().is_file());
        let present: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
        for name in shard_names(folder, &present)? {
            let path = folder.join(name);
            checkpoint.add_file(&path).with_context(|| format!("cannot load {}", path.display()))?;
        }
        Ok(checkpoint)
    }

    /// For weights that are elsewhere. It can be surveyed, but not loaded.
    pub fn from_headers(folder: &Path, headers: Vec<Header>) -> Result<Self> {
        let mut checkpoint = Self { tensors: Some(BTreeMap::new()), ..Self::random(folder)? };
        for Header { file_name, json } in headers {
            let added = checkpoint.add_header(&json, Shard::header_only(folder.join(&file_name)));
            added.with_context(|| format!("cannot load {file_name}"))?;
        }
        Ok(checkpoint)
    }

    /// Random weights in the shape of a config, given as the file, its folder or a GGUF file.
    pub fn random(path: &Path) -> Result<Self> {
        if is_gguf_file(path) {
            return Ok(Self { tensors: None, ..Self::open(path)? });
        }
        let file = if path.is_file() { path.into() } else { path.join("config.json") };
        Self::empty(&file, Config::read(&file)?)
    }

    /// The tensors of any one safetensors file.
    pub(super) fn tensors_in(file: &Path) -> Result<BTreeMap<String, Tensor>> {
        let mut checkpoint = Self::empty(file, Config::default())?;
        checkpoint.add_file(file)?;
        Ok(checkpoint.tensors.unwrap_or_default())
    }

    fn empty(file: &Path, config: Config) -> Result<Self> {
        let declared = Declared::read(&config)?;
        let folder = file.parent().unwrap_or(file).into();
        Ok(Self { folder, config, declared, metadata_digest: None, tensors: None, adapters: Vec::new() })
    }

    /// For a device that has no bf16. Gemma's activations overflow f16.
    pub fn dtype_without_bf16(&self) -> Dtype {
        match self.dtype() {
            Dtype::Bf16 if self.model_type().starts_with("gemma") => Dtype::F32,
            Dtype::Bf16 => Dtype::F16,
            dtype => dtype,
        }
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.metadata_digest.is_some()
    }

    /// The precision that most of its floats are stored in.
    pub fn dtype(&self) -> Dtype {
        let tensors = || self.tensors.iter().flat_map(BTreeMap::values);
        let count = |dtype| tensors().filter(|it| it.float_dtype() == Some(dtype)).map(Tensor::size).sum::<usize>();
        if tensors().any(|tensor| tensor.is(F8_E4M3)) {
            return Dtype::Bf16;
        }
        // The floats of a quantised GGUF are its norms, which are always f32.
        if tensors().any(|tensor| matches!(tensor.stored, Stored::Blocks(_))) {
            return self.config.declared_dtype().unwrap_or(Dtype::F16);
        }
        let commonest = [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().max_by_key(|&dtype| count(dtype));
        commonest.filter(|&dtype| count(dtype) > 0).or(self.config.declared_dtype()).unwrap_or(Dtype::Bf16)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        let length = metadata.len();
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).context("it is too short to be a safetensors file")?;
        ensure!(&prefix != b"version ", "it is a Git LFS pointer; run `git lfs pull` to get the weights");
        let header_length = u64::from_le_bytes(prefix);
        ensure!(header_length <= LONGEST_HEADER.min(length - 8), "it is cut short, or is not a safetensors file");
        let mut json = vec![0; header_length as usize];
        file.read_exact(&mut json)?;
        let needed = self.add_header(&json, Shard::open(path.into(), file, metadata))? as u64;
        ensure!(needed <= length, "it is cut short: it has {length} of {needed} bytes; download it again");
        Ok(())
    }

    /// Returns the length that the file should have.
    ///
    /// The library parses and checks one entry at a time. Given the whole header, it would also refuse tensors that
    /// share their bytes or leave a gap, and metadata that is not a string, none of which stops a model from running.
    fn add_header(&mut self, json: &[u8], shard: Shard) -> Result<usize> {
        let entries: BTreeMap<String, serde_json::Value> =
            serde_json::from_slice(json).context("its header is broken")?;
        let shard = Arc::new(shard);
        let data_start = 8 + json.len();
        let mut length = data_start;
        for (name, entry) in entries.into_iter().filter(|(name, _)| name != "__metadata__") {
            if entry["dtype"].is_string() && safetensors::Dtype::deserialize(&entry["dtype"]).is_err() {
                tracing::warn!("the tensor {name} has the unknown type {}, so it is left out", entry["dtype"]);
                continue;
            }
            let info = TensorInfo::deserialize(entry).with_context(|| name.clone())?;
            let [start, end] = <[usize; 2]>::from(info.data_offsets).map(|offset| offset.saturating_add(data_start));
            let tensor = Tensor {
                name: name.clone(),
                stored: Stored::Plain(info.dtype),
                shape: info.shape.clone(),
                shard: shard.clone(),
                bytes: start..end,
                rewrite: Rewrite::default(),
            };
            let alone = vec![(name.clone(), TensorInfo { data_offsets: (0, tensor.bytes.len()), ..info })];
            ensure!(
                !tensor.is_readable() || Metadata::new(None, alone).is_ok(),
                "the tensor {name} has the wrong length"
            );
            length = length.max(end);
            if let Some(twin) = self.tensors.get_or_insert_default().insert(usual_name(&name), tensor) {
                bail!("the tensor {name} is also in {}", twin.shard.path.display());
            }
        }
        Ok(length)
    }
}

fn is_gguf_file(path: &Path) -> bool {
    is_gguf(path) && !path.is_dir()
}

fn usual_name(name: &str) -> String {
    let renamed =
        RESAVED_PREFIXES.iter().find_map(|(resaved, usual)| Some(format!("{usual}{}", name.strip_prefix(resaved)?)));
    renamed.unwrap_or_else(|| name.into())
}

/// Which of the `present` files hold the weights. The index, if there is one, must be in `folder`.
pub fn shard_names(folder: &Path, present: &[String]) -> Result<Vec<String>> {
    let mut shards: Vec<String> = present.iter().filter(|name| name.ends_with(".safetensors")).cloned().collect();
    // Mistral ships a second copy of its weights under other tensor names.
    shards.retain(|name| !name.starts_with("consolidated") && !name.starts_with('.') && !name.contains('/'));
    shards.sort();
    if shards.iter().any(|name| name == SINGLE) {
        shards = vec![SINGLE.into()];
    }
    if present.iter().any(|name| name == INDEX) {
        let index: BTreeMap<String, String> = Config::read(&folder.join(INDEX))?.get("weight_map").context(INDEX)?;
        let named: BTreeSet<String> = index.into_values().collect();
        let Some(absent) = named.iter().find(|name| !present.contains(name)) else {
            return Ok(named.into_iter().collect());
        };
        // Converters often copy the source's index beside shards of their own.
        let is_stale = !shards.is_empty() && !shards.iter().any(|name| named.contains(name));
        ensure!(is_stale, "{INDEX} names {absent}, which is not in {}", folder.display());
        tracing::warn!("{INDEX} names {absent}, which is absent; using the safetensors files that are here");
    }
    ensure!(
        !shards.is_empty(),
        "{} has no .safetensors file; PyTorch and ONNX files cannot be read, so fetch the model as safetensors or GGUF",
        folder.display()
    );
    Ok(shards)
}
