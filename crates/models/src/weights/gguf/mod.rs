//! A GGUF file as a checkpoint: the config and tensor names that transformers would have given the same model.

mod architecture;
mod config;
mod lineages;
mod names;

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype::{BF16, F16, F32};
use tailrace_gguf::{Header, Metadata, TensorType, split_set};

use super::{
    rewrite::Rewrite,
    shard::Shard,
    tensor::{Stored, Tensor},
};
use crate::Config;
use architecture::Model;

/// The files of a split set, or the one file, each with its header.
pub struct GgufFiles(Vec<(Header, Shard)>);

pub struct Translated {
    pub config: Config,
    pub tensors: BTreeMap<String, Tensor>,
    /// Of the metadata.
    pub digest: blake3::Hash,
}

impl GgufFiles {
    /// From the path of any of them.
    pub fn open(path: &Path) -> Result<Self> {
        let read = |path: &Path| {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            anyhow::Ok((Header::read(&file, metadata.len())?, Shard::open(path.into(), file, metadata)))
        };
        let names = split_set(&path.file_name().unwrap_or_default().to_string_lossy());
        let paths = names.iter().map(|name| path.with_file_name(name));
        let files = paths.map(|path| read(&path).with_context(|| format!("cannot load {}", path.display())));
        Ok(Self(files.collect::<Result<_>>()?))
    }

    pub fn from_headers(headers: Vec<(PathBuf, Header)>) -> Self {
        Self(headers.into_iter().map(|(path, header)| (header, Shard::header_only(path))).collect())
    }

    pub fn translate(self) -> Result<Translated> {
        let found = self.0.len();
        let mut first_metadata = None;
        let mut tensors = BTreeMap::new();
        for (header, shard) in self.0 {
            first_metadata.get_or_insert(header.metadata);
            let shard = Arc::new(shard);
            for info in header.tensors {
                let stored = match info.stored {
                    TensorType::F32 => Stored::Plain(F32),
                    TensorType::F16 => Stored::Plain(F16),
                    TensorType::Bf16 => Stored::Plain(BF16),
                    TensorType::Blocks(kind) => Stored::Blocks(kind),
                };
                let tensor = Tensor {
                    name: info.name.clone(),
                    stored,
                    shape: info.shape,
                    shard: shard.clone(),
                    bytes: info.bytes,
                    rewrite: Rewrite::default(),
                };
                if let Some(twin) = tensors.insert(info.name, tensor) {
                    bail!("the tensor {} is also in {}", twin.name, twin.shard.path.display());
                }
            }
        }
        let metadata = first_metadata.context("it has no files")?;
        let declared = metadata.or("split.count", 1usize)?.max(1);
        ensure!(
            declared == found,
            "it is one of {declared} files, which must keep names that end in -00001-of-{declared:05}.gguf and so on"
        );
        let model = Model::new(&metadata, &tensors)?;
        let config = config::translate(&model)?;
        let tensors = tensors.values().map(|tensor| names::translate(&model, tensor)).collect::<Result<_>>()?;
        Ok(Translated { config, tensors, digest: digest(&metadata)? })
    }
}

/// The same however the model is split into files.
fn digest(metadata: &Metadata) -> Result<blake3::Hash> {
    let entries: BTreeMap<_, _> = metadata.0.iter().filter(|(key, _)| !key.starts_with("split.")).collect();
    Ok(blake3::hash(&serde_json::to_vec(&entries)?))
}
