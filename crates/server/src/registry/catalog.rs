//! The models that a server offers, and what can be said of them without loading them.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::Serialize;
use tailrace_engine::{Lease, Stats, Worker};
use tailrace_prompt::Processor;
use tailrace_types::AdapterId;

use crate::{Encoder, Generator};

pub struct Catalog {
    /// The thread that every model loads on.
    pub worker: Worker,
    /// The default comes first, and there is always one.
    pub models: Vec<ModelSpec>,
    /// The most that the loaded models' `memory_bytes` may add up to. No model's is more.
    pub room: usize,
}

/// Opens a model's files and starts its load on the catalog's worker. It may block, but never downloads.
pub type Loader = Box<dyn Fn() -> Result<Loaded, String> + Send + Sync>;

pub struct ModelSpec {
    pub name: String,
    /// What `--model` would call it. Requests may use this too, unless it is another model's name.
    pub source: String,
    /// Further names, each of which selects an adapter.
    pub adapters: Vec<(String, AdapterId)>,
    pub kind: Kind,
    /// Its share of the memory limit. Zero if it is the only model.
    pub memory_bytes: usize,
    pub idle_timeout: Option<Duration>,
    pub details: ModelDetails,
    /// The error says why it can never be loaded.
    pub loader: Result<Loader, String>,
}

impl ModelSpec {
    /// A generator that takes no room, and is never unloaded for being idle.
    pub fn new(name: String, loader: Result<Loader, String>) -> Self {
        Self {
            source: name.clone(),
            name,
            adapters: Vec::new(),
            kind: Kind::Generate,
            memory_bytes: 0,
            idle_timeout: None,
            details: ModelDetails::default(),
            loader,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Generate,
    Embed,
    Rerank,
}

impl Kind {
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Generate => "model that generates text",
            Self::Embed => "model that makes embeddings",
            Self::Rerank => "model that reranks",
        }
    }
}

/// From the headers, until a load has given the first three exactly.
#[derive(Debug, Clone, Default)]
pub struct ModelDetails {
    pub weight_bytes: usize,
    /// The most tokens in a prompt and its reply.
    pub max_model_len: usize,
    pub takes_images: bool,
    pub model_type: String,
    /// Such as `bf16` or `4-bit`.
    pub precision: String,
    pub takes_tools: bool,
    pub reasons: bool,
    pub fills_in: bool,
}

impl ModelDetails {
    /// Adds what the tokenizer and the chat template tell.
    pub fn learn_from(&mut self, processor: &Processor) {
        self.takes_tools = processor.takes_tools();
        self.reasons = processor.reasons();
        self.fills_in = processor.fills_in();
    }
}

/// A model whose load has begun.
#[derive(Clone)]
pub enum Loaded {
    Generator(Generator),
    Encoder(Encoder),
}

/// Reads a model's figures, without keeping its tokenizer in memory.
pub(super) type StatsReader = Box<dyn Fn() -> Stats + Send>;

impl Loaded {
    pub(super) fn lease(&self) -> &Lease {
        match self {
            Self::Generator(generator) => generator.engine().lease(),
            Self::Encoder(encoder) => encoder.engine().lease(),
        }
    }

    pub(super) fn stats_reader(&self) -> StatsReader {
        match self {
            Self::Generator(generator) => {
                let engine = generator.engine().clone();
                Box::new(move || engine.stats())
            }
            Self::Encoder(encoder) => {
                let engine = encoder.engine().clone();
                Box::new(move || engine.stats())
            }
        }
    }

    /// Called when the load has ended.
    pub(super) fn correct(&self, details: &mut ModelDetails) {
        details.weight_bytes = self.stats_reader()().memory.weights;
        match self {
            Self::Generator(generator) => {
                generator.warn_of_limits();
                details.learn_from(generator.processor());
                if let Ok(limits) = generator.limits() {
                    details.max_model_len = limits.max_model_len();
                    details.takes_images = limits.model().takes_images;
                }
            }
            Self::Encoder(encoder) => details.max_model_len = encoder.engine().info().max_tokens,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ModelState {
    Unloaded,
    Loading,
    Loaded,
    Unloading,
    /// Its last load failed.
    Failed,
}

/// One name that a request can give, as of now.
#[derive(Debug, Clone)]
pub struct ModelStatus {
    pub name: String,
    /// An adapter's base model, whose status it shares.
    pub parent: Option<String>,
    pub kind: Kind,
    pub state: ModelState,
    /// Its share of the memory limit. Zero if it is the only model.
    pub memory_bytes: usize,
    /// When it is unloaded, if no further request comes.
    pub expires: Option<SystemTime>,
    pub error: Option<String>,
    pub details: ModelDetails,
}
