//! The architectures that can be read, and a file's settings under its architecture's name.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_gguf::Metadata;

use crate::weights::tensor::Tensor;

/// Architectures that llama.cpp converts alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lineage {
    Gemma3,
    Gemma4,
    Glm4,
    GptOss,
    Granite,
    Lfm2,
    Llama,
    Nemotron,
    Phi3,
    Qwen,
    Qwen3Next,
    Qwen35,
}

/// `general.architecture`, and the usual `model_type`.
const ARCHITECTURES: [(&str, &str, Lineage); 22] = [
    ("gemma3", "gemma3_text", Lineage::Gemma3),
    ("gemma4", "gemma4_text", Lineage::Gemma4),
    ("glm4moe", "glm4_moe", Lineage::Glm4),
    ("gpt-oss", "gpt_oss", Lineage::GptOss),
    ("granite", "granite", Lineage::Granite),
    ("granitehybrid", "granitemoehybrid", Lineage::Granite),
    ("granitemoe", "granitemoe", Lineage::Granite),
    ("lfm2", "lfm2", Lineage::Lfm2),
    ("lfm2moe", "lfm2_moe", Lineage::Lfm2),
    ("llama", "llama", Lineage::Llama),
    ("mistral3", "llama", Lineage::Llama),
    ("nemotron_h", "nemotron_h", Lineage::Nemotron),
    ("nemotron_h_moe", "nemotron_h", Lineage::Nemotron),
    ("phi3", "phi3", Lineage::Phi3),
    ("qwen2", "qwen2", Lineage::Qwen),
    ("qwen2moe", "qwen2_moe", Lineage::Qwen),
    ("qwen3", "qwen3", Lineage::Qwen),
    ("qwen35", "qwen3_5_text", Lineage::Qwen35),
    ("qwen35moe", "qwen3_5_moe_text", Lineage::Qwen35),
    ("qwen3moe", "qwen3_moe", Lineage::Qwen),
    ("qwen3next", "qwen3_next", Lineage::Qwen3Next),
    ("smollm3", "smollm3", Lineage::Llama),
];

pub struct Model<'a> {
    pub model_type: &'static str,
    pub lineage: Lineage,
    /// Under their names in the file.
    pub tensors: &'a BTreeMap<String, Tensor>,
    architecture: &'static str,
    metadata: &'a Metadata,
}

impl<'a> Model<'a> {
    pub fn new(metadata: &'a Metadata, tensors: &'a BTreeMap<String, Tensor>) -> Result<Self> {
        let kind: &str = metadata.or("general.type", "model")?;
        ensure!(kind == "model", "it holds no model, but the type {kind:?}; give the model's own file");
        let name: &str = metadata.get("general.architecture")?;
        let &(architecture, model_type, lineage) = ARCHITECTURES.iter().find(|it| it.0 == name).with_context(|| {
            let supported = ARCHITECTURES.map(|it| it.0).join(", ");
            format!(
                "the GGUF architecture {name:?} cannot be read (supported: {supported}); fetch the model as safetensors"
            )
        })?;
        Ok(Self { model_type, lineage, tensors, architecture, metadata })
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.optional(&format!("{}.{key}", self.architecture))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A count or a width.
    pub fn size(&self, key: &str) -> Result<usize> {
        let key = format!("{}.{key}", self.architecture);
        let size: usize = self.metadata.get(&key)?;
        ensure!((1..=i32::MAX as usize).contains(&size), "its `{key}` cannot be {size}");
        Ok(size)
    }

    pub fn head_dim(&self) -> Result<usize> {
        self.or("attention.key_length", self.size("embedding_length")? / self.size("attention.head_count")?)
    }

    /// llama.cpp takes zero for a factor that is not set.
    pub fn factor(&self, key: &str, default: f64) -> Result<f64> {
        Ok(self.optional::<f64>(key)?.filter(|&it| it != 0.0).unwrap_or(default))
    }

    /// A setting that is given once, or once for each layer.
    pub fn of_layer<T: DeserializeOwned>(&self, key: &str, layer: usize) -> Result<T> {
        let value = match self.metadata.get(&format!("{}.{key}", self.architecture))? {
            Value::Array(by_layer) => by_layer.get(layer).cloned().unwrap_or_default(),
            value => value,
        };
        serde_json::from_value(value)
            .with_context(|| format!("its `{}.{key}` is wrong for layer {layer}", self.architecture))
    }

    /// The divisors of `pairs` RoPE frequencies. With only the header here, any will do.
    pub fn divisors(&self, name: &str, pairs: usize) -> Result<Option<Vec<f32>>> {
        let Some(tensor) = self.tensors.get(name) else { return Ok(None) };
        ensure!(tensor.size() == pairs, tensor.wrong_shape(&[pairs]));
        Ok(Some(if tensor.shard.is_open() { tensor.read_floats(0..pairs)? } else { vec![1.0; pairs] }))
    }

    pub fn layer_has(&self, layer: usize, name: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{layer}.{name}"))
    }

    /// The last axis of this tensor, in the first layer that has it.
    pub fn width(&self, name: &str) -> Option<usize> {
        let tensor = self.tensors.values().find(|it| it.name.splitn(3, '.').nth(2) == Some(name))?;
        tensor.shape.last().copied()
    }
}
