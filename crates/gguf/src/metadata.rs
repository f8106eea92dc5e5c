//! A file's keys and values, read so that every error names its key.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Debug, Clone, Default)]
pub struct Metadata(pub Map<String, Value>);

impl Metadata {
    pub fn optional<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.0.get(key).map(T::deserialize).transpose().with_context(|| format!("its `{key}` is not valid"))
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("its metadata has no `{key}`"))
    }

    pub fn or<'a, T: Deserialize<'a>>(&'a self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }
}
