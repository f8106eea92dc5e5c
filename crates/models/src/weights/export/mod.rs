//! Saving a checkpoint with its matrices quantised, in a layout that mlx-lm reads too.

mod config;
mod plan;
mod shard;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use tailrace_mlx::Dtype;

pub(super) use plan::ExpertStack;

use super::{Rows, tensor::Tensor};

/// A file of weights ends with the matrix that takes it past this size.
const SHARD_BYTES: usize = 5 << 30;

/// What a quantised copy will hold. Nothing has been read yet.
pub struct Export {
    entries: Vec<Entry>,
    dtype: Dtype,
    config: String,
}

/// One tensor, or the three of a quantised matrix.
enum Entry {
    Copy {
        name: String,
        tensor: Tensor,
    },
    /// The rows of a matrix, or of a stack of them, under a module's name. They all have one scheme.
    Matrix {
        module: String,
        shape: Vec<usize>,
        rows: Vec<Rows>,
    },
}

impl Export {
    /// Of the weights.
    pub fn bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.bytes(self.dtype)).sum()
    }

    /// Writes the config and the weights. `written` is told of each piece's bytes, from several threads.
    pub fn write(&self, folder: &Path, written: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let mut bytes = 0;
        let is_last_of_shard = |entry: &Entry| {
            let before = bytes / SHARD_BYTES;
            bytes += entry.bytes(self.dtype);
            bytes / SHARD_BYTES > before
        };
        let shards: Vec<_> = self.entries.split_inclusive(is_last_of_shard).collect();
        let mut weight_map = Map::new();
        for (number, entries) in (1..).zip(&shards) {
            let file = match shards.len() {
                1 => "model.safetensors".into(),
                count => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            let names = shard::write(&folder.join(&file), entries, self.dtype, written);
            let names = names.with_context(|| format!("cannot write {file}"))?;
            weight_map.extend(names.into_iter().map(|name| (name, Value::from(&*file))));
        }
        let index = json!({ "metadata": { "total_size": self.bytes() }, "weight_map": weight_map });
        std::fs::write(folder.join("model.safetensors.index.json"), format!("{index:#}\n"))?;
        Ok(std::fs::write(folder.join("config.json"), &self.config)?)
    }
}
