//! A checkpoint's `config.json`, read key by key so that every error names its key.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tailrace_mlx::Dtype;
use tailrace_ops::Activation;

/// A JSON object in which `null` counts as absent.
#[derive(Debug, Clone, Default)]
pub struct Config {
    fields: Map<String, Value>,
    /// Where this object lies in the file, with a trailing dot.
    path: String,
}

impl Config {
    pub fn read(file: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        // JSON5, because Python writes a bare `Infinity`.
        let fields = json5::from_str(&text).with_context(|| format!("{} is not a JSON object", file.display()))?;
        Ok(Self { fields, path: String::new() })
    }

    pub fn model_type(&self) -> Option<String> {
        self.optional("model_type").ok()?
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).filter(|value| !value.is_null());
        let parsed = value.map(|value| T::deserialize(value)).transpose();
        parsed.with_context(|| format!("the config's `{}{key}` is not valid", self.path))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the config has no `{}{key}`", self.path))
    }

    pub(crate) fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub(crate) fn flag(&self, key: &str) -> Result<bool> {
        self.or(key, false)
    }

    /// A count or a width.
    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        let size: usize = self.get(key)?;
        ensure!((1..=i32::MAX as usize).contains(&size), "the config's `{}{key}` cannot be {size}", self.path);
        Ok(size)
    }

    pub(crate) fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.has(key).then(|| self.size(key)).transpose()
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| !value.is_null())
    }

    /// The first of these keys that is present, for a setting with several names.
    pub(crate) fn spelling<'a>(&self, keys: &[&'a str]) -> &'a str {
        keys.iter().find(|key| self.has(key)).unwrap_or(&keys[0])
    }

    pub(crate) fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(|fields| Self { fields, path: format!("{}{key}.", self.path) }))
    }

    /// Fills in the keys that the file leaves out. An explicit `null` stays.
    pub(crate) fn with_defaults(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            config.fields.entry(key).or_insert_with(|| value.clone());
        }
        config
    }

    /// Replaces keys, for a family that spells them in its own way or ignores them.
    pub(crate) fn with(&self, overrides: Value) -> Self {
        let mut config = self.clone();
        config
            .fields
            .extend(overrides.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
        config
    }

    /// Takes these keys from `other` where this config lacks them.
    pub(crate) fn inheriting(mut self, other: &Self, keys: &[&str]) -> Self {
        for &key in keys {
            if let Some(value) = other.fields.get(key).filter(|_| !self.has(key)) {
                self.fields.insert(key.into(), value.clone());
            }
        }
        self
    }

    pub(crate) fn activation(&self, key: &str, default: &str) -> Result<Activation> {
        Ok(match self.or(key, default.to_string())?.as_str() {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
            other => bail!("`{}{key}` is {other:?}; supported: silu, gelu and gelu_pytorch_tanh", self.path),
        })
    }

    /// For a layer whose activation is part of its op.
    pub(crate) fn expect_silu(&self, key: &str) -> Result<()> {
        ensure!(self.activation(key, "silu")? == Activation::Silu, "`{}{key}` must be silu in this family", self.path);
        Ok(())
    }

    pub(crate) fn declared_dtype(&self) -> Option<Dtype> {
        match self.fields.get(self.spelling(&["dtype", "torch_dtype"]))?.as_str()? {
            "float32" => Some(Dtype::F32),
            "float16" => Some(Dtype::F16),
            _ => Some(Dtype::Bf16),
        }
    }
}
