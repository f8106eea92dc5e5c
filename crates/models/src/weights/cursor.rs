//! A cursor over the dotted names of a checkpoint's tensors.

use std::fmt::Display;

use super::{Loader, Precision};

#[derive(Clone)]
pub struct Weights<'a> {
    pub loader: &'a Loader<'a>,
    pub(super) path: String,
    pub(super) precision: Precision,
}

impl<'a> Weights<'a> {
    pub fn root(loader: &'a Loader<'a>) -> Self {
        Self { loader, path: String::new(), precision: Precision::Any }
    }

    pub fn at(&self, name: impl Display) -> Self {
        let path = format!("{}.{name}", self.path);
        Self { path: path.trim_matches('.').into(), ..self.clone() }
    }

    /// The first of several spellings that the checkpoint has, or else the very first.
    pub fn at_any(&self, names: &[&str]) -> Self {
        names.iter().map(|name| self.at(name)).find(Self::exists).unwrap_or_else(|| self.at(names[0]))
    }

    pub fn with_precision(&self, precision: Precision) -> Self {
        Self { precision, ..self.clone() }
    }

    /// Whether a tensor has this name, or lies under it. Never, with random weights.
    pub fn exists(&self) -> bool {
        let is_named = |suffix| self.loader.find(&format!("{}{suffix}", self.path)).is_some();
        // MXFP4 keeps a parameter as `_blocks` and `_scales`.
        is_named("") || is_named("_blocks") || self.loader.has_prefix(&format!("{}.", self.path))
    }

    /// The stored shape of the tensor with this name.
    pub fn shape(&self) -> Option<&'a [usize]> {
        self.loader.find(&self.path).map(|tensor| &tensor.shape[..])
    }

    /// Says that the tensors under this name are left out on purpose.
    pub fn ignore(&self) {
        self.loader.ignore(format!("{}.", self.path));
    }
}
