//! What `--model` names.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tailrace_gguf::{choose_model, is_gguf};

use super::environment::{self, expand_home};

pub enum Name {
    /// A folder of safetensors files, or a GGUF file.
    Local(PathBuf),
    Hub(Repository),
}

pub struct Repository {
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// Which of its GGUF models: a quantisation, or a file's name.
    pub tag: Option<String>,
}

impl Name {
    /// A folder that exists wins over a hub id of the same spelling.
    pub fn parse(model: &str) -> Result<Self> {
        let path = expand_home(model);
        if path.is_dir() {
            return Ok(Self::Local(in_folder(path, None)?));
        }
        if path.exists() {
            ensure!(
                is_gguf(&path),
                "{model} is a file; give a .gguf file, or the folder that holds config.json and the .safetensors files"
            );
            return Ok(Self::Local(path));
        }
        let model = &without_url(model);
        let (untagged, tag) = model.rsplit_once(':').map_or((&model[..], None), |(rest, tag)| (rest, Some(tag)));
        if tag.is_some() && expand_home(untagged).is_dir() {
            return Ok(Self::Local(in_folder(expand_home(untagged), tag)?));
        }
        ensure!(tag.is_some() || !is_gguf(&path) || model.split('/').count() == 2, "there is no file {model:?}");
        let (id, revision) = untagged.split_once('@').unwrap_or((untagged, "main"));
        let id = id.trim_end_matches('/');
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        ensure!(
            id.split('/').count() <= 2
                && id.split('/').all(is_word)
                && tag.is_none_or(|tag| tag.split('/').all(is_word)),
            "there is no folder {model:?}, and that is not a hub id such as owner/name, owner/name@revision or owner/name:Q4_K_M"
        );
        ensure!(stays_inside(revision), "{revision:?} is not a branch, a tag or a commit");
        Ok(Self::Hub(Repository { id: id.into(), revision: revision.into(), tag: tag.map(Into::into) }))
    }
}

/// The folder itself, or the GGUF file in it that is meant.
fn in_folder(folder: PathBuf, tag: Option<&str>) -> Result<PathBuf> {
    let names = files_in(&folder);
    if !means_gguf(&names, tag) {
        let has = |name: &str| names.iter().any(|it| it == name);
        ensure!(
            has("config.json") || !has("adapter_config.json"),
            "{} is a LoRA adapter; give it in --lora, and its base model in --model",
            folder.display()
        );
        return Ok(folder);
    }
    Ok(folder.join(choose_model(&names, tag).with_context(|| format!("cannot use {}", folder.display()))?))
}

/// Without a tag, safetensors come first.
pub fn means_gguf(names: &[String], tag: Option<&str>) -> bool {
    tag.is_some() || (names.iter().any(is_gguf) && !names.iter().any(|name| name.ends_with(".safetensors")))
}

/// The files in a folder, and the GGUF files one level down, where large quantisations are kept.
pub fn files_in(folder: &Path) -> Vec<String> {
    let list = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let nested = list(folder).flat_map(|inner| list(&inner)).filter(|path| is_gguf(path));
    let files = list(folder).chain(nested).filter(|path| path.is_file());
    files.filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_str()?.into())).collect()
}

/// `owner/name@revision` for the address of a model's page, or of one of its files, which as a GGUF file becomes the tag.
/// Anything else stays as it is.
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
    let name = match view.and_then(|view| steps.get(view + 1)) {
        None | Some(&"main") => id,
        Some(revision) => format!("{id}@{}", revision.replace("%2F", "/")),
    };
    match view.and_then(|view| steps.get(view + 2..)).map(|file| file.join("/")) {
        Some(file) if is_gguf(&file) => format!("{name}:{file}"),
        _ => name,
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(formatter, "{}", self.id)?,
            revision => write!(formatter, "{}@{revision}", self.id)?,
        }
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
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
        ("https://huggingface.co/owner/name/blob/main/Q8_0/a.gguf", "owner/name:Q8_0/a.gguf"),
        ("hf.co/owner/name:Q4_K_M", "owner/name:Q4_K_M"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2"),
        ("https://other.example/owner/name", "https://other.example/owner/name"),
        ("owner/name@v2", "owner/name@v2"),
    ] {
        assert_eq!(without_url(address), expected);
    }
}
