//! The variables of Python's `huggingface_hub`, with its defaults.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::text_file::read_text;

pub fn endpoint() -> String {
    variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into())
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub fn hides_progress() -> bool {
    is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"])
}

/// Even the one in `HF_TOKEN`.
pub fn withholds_token() -> bool {
    is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
}

pub fn cache() -> Result<PathBuf> {
    let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
    cache.context("set HF_HOME or HOME, so that models have somewhere to be kept")
}

pub fn token() -> Option<String> {
    let saved = || read_text(&path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved)?;
    Some(token.trim().to_string()).filter(|token| !token.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn path(names: &[&str]) -> Option<PathBuf> {
    variable(names).as_deref().map(expand_home)
}

/// The first of these that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

/// No shell expands a `~` in a config file, a variable or `--model=~/...`.
pub fn expand_home(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
