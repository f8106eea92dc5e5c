//! Which model a request's `model` means.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use tailrace_types::AdapterId;

use super::catalog::{Kind, ModelSpec};
use crate::ApiError;

/// Clients choose these names, so neither their number nor their length may grow without end.
const MOST_LOGGED_NAMES: usize = 256;
const MOST_LOGGED_CHARS: usize = 200;

/// A name that is listed.
pub(super) struct Name {
    pub text: String,
    /// Its place in the catalog.
    pub model: usize,
    pub adapter: Option<AdapterId>,
    /// `None` if the model's files could not be read.
    kind: Option<Kind>,
    source: Option<String>,
}

pub(super) struct Names {
    /// The default comes first, and adapters follow their model.
    pub listed: Vec<Name>,
    logged: Mutex<HashSet<String>>,
}

impl Names {
    pub fn new(models: &[ModelSpec]) -> Self {
        let mut listed = Vec::new();
        for (model, spec) in models.iter().enumerate() {
            let kind = spec.loader.is_ok().then_some(spec.kind);
            listed.push(Name {
                text: spec.name.clone(),
                model,
                adapter: None,
                kind,
                source: Some(spec.source.clone()),
            });
            for (text, adapter) in &spec.adapters {
                listed.push(Name { text: text.clone(), model, adapter: Some(*adapter), kind, source: None });
            }
        }
        Self { listed, logged: Mutex::default() }
    }

    /// Ollama's clients add `:latest` to a name with no tag.
    pub fn find(&self, text: &str) -> Option<&Name> {
        let text = text.trim();
        self.find_whole(text).or_else(|| self.find_whole(text.strip_suffix(":latest")?))
    }

    /// The hub ignores case, so people do too.
    fn find_whole(&self, text: &str) -> Option<&Name> {
        let first = |matches: &dyn Fn(&Name) -> bool| self.listed.iter().find(|name| matches(name));
        first(&|name| name.text == text)
            .or_else(|| first(&|name| name.text.eq_ignore_ascii_case(text)))
            .or_else(|| first(&|name| name.source.as_ref().is_some_and(|source| source.eq_ignore_ascii_case(text))))
    }

    /// Clients send names of their own, such as `gpt-4o`, so one that is not known gets the first model of the kind.
    pub fn resolve(&self, text: Option<&str>, kind: Kind) -> Result<&Name, ApiError> {
        let wanted = kind.description();
        match text.and_then(|text| self.find(text)) {
            Some(name) if name.kind.is_none_or(|own| own == kind) => return Ok(name),
            // A client of embeddings often sends the name of its chat model, but the reverse is a mistake.
            Some(name) if kind == Kind::Generate => {
                return Err(ApiError::invalid("model", format!("{} is not a {wanted}", name.text)));
            }
            _ => {}
        }
        let first = self.listed.iter().find(|name| name.kind == Some(kind)).ok_or_else(|| {
            let advice = match self.listed.iter().find(|name| name.kind.is_none()) {
                Some(failed) => format!("{} could not be opened, and /v1/models says why", failed.text),
                None => "start it with one, using --add-model".into(),
            };
            ApiError::invalid("model", format!("this server has no {wanted}; {advice}"))
        })?;
        if let Some(text) = text.filter(|_| self.listed.len() > 1) {
            let asked: String = text.chars().take(MOST_LOGGED_CHARS).collect();
            let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
            if logged.len() < MOST_LOGGED_NAMES && logged.insert(asked.clone()) {
                tracing::warn!("no {wanted} is named {asked:?}, so {} answers to that name", first.text);
            }
        }
        Ok(first)
    }
}
