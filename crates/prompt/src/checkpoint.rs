//! The small files beside a checkpoint's weights.

use std::{
    fs, io,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};
use tailrace_types::{Sampling, TokenId};

use crate::LoadError;

/// A file that is absent reads as `null`.
pub(crate) struct Checkpoint {
    /// `None` for a GGUF file, which takes nothing from the files beside it.
    folder: Option<PathBuf>,
    pub config: Value,
    pub processor: Value,
    pub image_processor: Value,
    generation: Value,
    tokenizer: Value,
    special_tokens: Value,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, LoadError> {
        let processor = read_json(&folder.join("processor_config.json"))?;
        let image_processor = match &processor["image_processor"] {
            Value::Null => read_json(&folder.join("preprocessor_config.json"))?,
            nested => nested.clone(),
        };
        Ok(Self {
            folder: Some(folder.to_owned()),
            config: read_json(&folder.join("config.json"))?,
            processor,
            image_processor,
            generation: read_json(&folder.join("generation_config.json"))?,
            tokenizer: read_json(&folder.join("tokenizer_config.json"))?,
            special_tokens: read_json(&folder.join("special_tokens_map.json"))?,
        })
    }

    /// From what `generation_config.json` and `tokenizer_config.json` would hold.
    pub fn without_files(generation: Value, tokenizer: Value) -> Self {
        let [config, processor, image_processor, special_tokens] = Default::default();
        Self { folder: None, config, processor, image_processor, generation, tokenizer, special_tokens }
    }

    fn read_beside(&self, name: &str) -> Result<Option<String>, LoadError> {
        self.folder.as_ref().map_or(Ok(None), |folder| read_text(&folder.join(name)))
    }

    /// The template called `default` or `tool_use`, from the first file that has it.
    pub fn chat_template(&self, name: &str) -> Result<Option<String>, LoadError> {
        let file = match name {
            "default" => "chat_template.jinja".to_owned(),
            _ => format!("additional_chat_templates/{name}.jinja"),
        };
        if let Some(source) = self.read_beside(&file)? {
            return Ok(Some(source));
        }
        let legacy =
            self.folder.as_ref().map_or(Ok(Value::Null), |folder| read_json(&folder.join("chat_template.json")))?;
        let source =
            [&legacy, &self.processor, &self.tokenizer].into_iter().find_map(|file| match &file["chat_template"] {
                Value::String(source) if name == "default" => Some(source.as_str()),
                Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
                other => other[name].as_str(),
            });
        Ok(source.map(str::to_owned))
    }

    /// `bos_token` and its like, which templates read as variables.
    pub fn named_tokens(&self) -> Map<String, Value> {
        let files = [&self.special_tokens, &self.tokenizer, &self.tokenizer["extra_special_tokens"]];
        let entries = files.into_iter().filter_map(Value::as_object).flatten();
        entries
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.into())))
            .collect()
    }

    pub fn is_mistral_from_transformers_4(&self) -> bool {
        let is_mistral = ["mistral", "mistral3", "ministral"].iter().any(|name| self.config["model_type"] == *name);
        is_mistral && self.config["transformers_version"].as_str().is_none_or(|version| version.starts_with("4."))
    }

    pub fn eos_ids(&self) -> impl Iterator<Item = TokenId> {
        [&self.generation, &self.config, &self.config["text_config"]]
            .into_iter()
            .flat_map(|file| match &file["eos_token_id"] {
                Value::Array(ids) => ids.as_slice(),
                id => std::slice::from_ref(id),
            })
            .filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// The error names a default that cannot be used.
    pub fn sampling(&self) -> Result<Sampling, String> {
        let number = |name: &str, default, range: RangeInclusive<f32>| match &self.generation[name] {
            Value::Null => Ok(default),
            value => {
                let number = value.as_f64().map(|number| number as f32).filter(|number| range.contains(number));
                number.ok_or_else(|| format!("`{name}` cannot be {value}, in generation_config.json or a GGUF header"))
            }
        };
        let repetition_penalty = number("repetition_penalty", 1.0, f32::MIN_POSITIVE..=f32::MAX)?;
        let greedy = Sampling { repetition_penalty, ..Sampling::default() };
        if self.generation["do_sample"] == false {
            return Ok(greedy);
        }
        // llama.cpp takes a negative temperature or top-k for zero.
        Ok(Sampling {
            temperature: number("temperature", 1.0, f32::MIN..=f32::MAX)?.max(0.0),
            top_k: number("top_k", 0.0, f32::MIN..=f32::MAX)? as usize,
            top_p: number("top_p", 1.0, 0.0..=1.0)?,
            min_p: number("min_p", 0.0, 0.0..=1.0)?,
            ..greedy
        })
    }
}

pub(crate) fn read_text(path: &Path) -> Result<Option<String>, LoadError> {
    match fs::read_to_string(path) {
        Ok(text) if text.starts_with("version https://git-lfs") => {
            Err(LoadError::new(path, "it is a Git LFS pointer; run `git lfs pull` to get the file"))
        }
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(LoadError::new(path, error)),
    }
}

/// Python writes a bare `Infinity` or `NaN`, which only JSON5 allows. They read as `null`.
pub(crate) fn read_json(path: &Path) -> Result<Value, LoadError> {
    let Some(text) = read_text(path)? else { return Ok(Value::Null) };
    serde_json::from_str(&text).or_else(|error| json5::from_str(&text).map_err(|_| LoadError::new(path, error)))
}
