//! What `--model` names.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::environment::{self, expand_home};

pub enum Name {
    Folder(PathBuf),
    Hub(Repository),
}

pub struct Repository {
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl Name {
    /// A folder that exists wins over a hub id of the same spelling.
    pub fn parse(model: &str) -> Result<Self> {
        let path = expand_home(model);
        if path.is_dir() {
            return Ok(Self::Folder(path));
        }
        ensure!(!path.exists(), "{model} is a file; give the folder that holds config.json and the .safetensors files");
        let model = &without_url(model);
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let id = id.trim_end_matches('/');
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        ensure!(
            id.split('/').count() <= 2 && id.split('/').all(is_word),
            "there is no folder {model:?}, and that is not a hub id such as owner/name or owner/name@revision"
        );
        ensure!(stays_inside(revision), "{revision:?} is not a branch, a tag or a commit");
        Ok(Self::Hub(Repository { id: id.into(), revision: revision.into() }))
    }
}

/// `owner/name@revision` for the address of a model's page, or of one of its files. Anything else stays as it is.
pub fn without_url(model: &str) -> String {
    let address = model.trim().trim_start_matches("https://").trim_start_matches("http://").trim_start_matches("www.");
    let endpoint = environment::endpoint();
    let own_host = endpoint.split_once("://").map_or(&*endpoint, |(_, host)| host).trim_end_matches('/');
    let path =
        ["huggingface.co", "hf.co", own_host].iter().find_map(|host| address.strip_prefix(host)?.strip_prefix('/'));
    let Some(path) = path.and_then(|path| path.split(['?', '#']).next()) else { return model.into() };
    let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
    let is_view = |step: &&str| matches!(*step, "tree" | "blob" | "resolve" | "commit");
    let view = steps.iter().skip(1).take(2).position(is_view).map(|at| at + 1);
    let id = steps[..view.unwrap_or(steps.len().min(2))].join("/");
    match view.and_then(|view| steps.get(view + 1)) {
        None | Some(&"main") => id,
        Some(revision) => format!("{id}@{}", revision.replace("%2F", "/")),
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(formatter, "{}", self.id),
            revision => write!(formatter, "{}@{revision}", self.id),
        }
    }
}

/// Whether joining `path` to a folder gives something inside that folder.
pub fn stays_inside(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A commit, a Git blob or a SHA-256.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[test]
fn a_pasted_address_names_its_model() {
    for (address, expected) in [
        ("https://huggingface.co/owner/name", "owner/name"),
        ("hf.co/owner/name/", "owner/name"),
        ("https://huggingface.co/owner/name/tree/main?library=x#files", "owner/name"),
        ("https://huggingface.co/owner/name/blob/v2/config.json", "owner/name@v2"),
        ("https://huggingface.co/owner/name/tree/refs%2Fpr%2F3", "owner/name@refs/pr/3"),
        ("https://huggingface.co/owner/name/discussions/4", "owner/name"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2"),
        ("https://other.example/owner/name", "https://other.example/owner/name"),
        ("owner/name@v2", "owner/name@v2"),
    ] {
        assert_eq!(without_url(address), expected);
    }
}
