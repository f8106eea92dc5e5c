//! The sizes that follow from the configuration and the model.

use std::collections::BTreeMap;

use tailrace_types::{EngineError, ModelInfo, Overflow, Prompt, StateSpec, Tile};

/// Capacity changes in steps of this many entries, because each change copies the state.
pub(crate) const CAPACITY_STEP: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct Config {
    /// The token budget of one step.
    pub prefill_chunk_size: usize,
    pub max_sequences: usize,
    pub max_kv_size: Option<usize>,
    /// The most tokens in a prompt and its reply together, trimmed or not.
    pub max_model_len: Option<usize>,
    /// Zero turns all reuse off.
    pub prefix_cache_bytes: usize,
}

impl Config {
    /// Names a setting with which nothing could run.
    pub fn validate(&self) -> Result<(), String> {
        let sizes = [
            ("prefill_chunk_size", Some(self.prefill_chunk_size)),
            ("max_sequences", Some(self.max_sequences)),
            ("max_kv_size", self.max_kv_size),
            ("max_model_len", self.max_model_len),
        ];
        match sizes.iter().find(|(_, size)| *size == Some(0)) {
            Some((name, _)) => Err(format!("{name} must be at least 1")),
            None => Ok(()),
        }
    }
}

/// Judges a prompt by itself, so any thread can do so before queueing it.
#[derive(Debug, Clone)]
pub struct Limits {
    pub(crate) config: Config,
    pub(crate) model: ModelInfo,
}

impl Limits {
    /// `config` must be valid.
    pub fn new(config: Config, model: ModelInfo) -> Self {
        Self { config, model }
    }

    pub fn model(&self) -> &ModelInfo {
        &self.model
    }

    /// The length to tell clients: what a prompt of text and its reply can reach together. Trimming lets them go on.
    pub fn max_model_len(&self) -> usize {
        let longest = Some(self.longest()).filter(|&longest| longest < usize::MAX);
        longest.unwrap_or(self.model.context_length).min(self.fitting_tokens(0))
    }

    /// The longest text prompt that `check` passes.
    pub fn max_prompt_tokens(&self) -> usize {
        let longest = self.longest();
        self.fitting_tokens(0).min(if longest == usize::MAX { longest } else { longest.saturating_sub(1) })
    }

    /// Refuses a prompt that could not run even alone.
    pub fn check(&self, prompt: &Prompt) -> Result<(), EngineError> {
        let prompt_tokens = prompt.tokens.len();
        let vocab_size = self.model.vocab_size;
        if prompt_tokens == 0 {
            return Err(EngineError::EmptyPrompt);
        }
        // A tokenizer may have more tokens than the model has embeddings.
        if let Some(&id) = prompt.tokens.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(EngineError::UnknownToken { id, vocab_size });
        }
        let encodings = self.encodings_bytes(prompt);
        if prompt_tokens >= self.longest() || prompt_tokens > self.fitting_tokens(encodings) {
            return Err(EngineError::ContextExceeded(self.overflow(prompt_tokens, encodings)));
        }
        Ok(())
    }

    /// Why a prompt of this many tokens, whose images take `encodings` bytes, is too long.
    pub fn overflow(&self, prompt_tokens: usize, encodings: usize) -> Overflow {
        let fitting = self.fitting_tokens(encodings);
        let needed = self.model.state.bytes(prompt_tokens.min(self.cap().unwrap_or(usize::MAX))) + encodings;
        let memory = (fitting < self.longest()).then_some((needed, self.model.state_budget));
        Overflow { prompt_tokens, exact: true, limit: fitting.min(self.max_model_len()), memory }
    }

    /// The most tokens in a prompt and its reply, memory aside.
    fn longest(&self) -> usize {
        let context = if self.cap().is_some() { usize::MAX } else { self.model.context_length };
        context.min(self.config.max_model_len.unwrap_or(usize::MAX))
    }

    /// The most tokens that memory allows beside `encodings` bytes: any number, if a trimmed sequence fits.
    fn fitting_tokens(&self, encodings: usize) -> usize {
        let Some(bytes) = self.model.state_budget.checked_sub(encodings) else { return 0 };
        let fitting = entries_in(self.model.state, bytes);
        if self.cap().is_some_and(|cap| cap <= fitting) { usize::MAX } else { fitting }
    }

    /// Positions are entry indices, so a cap beyond the context trims at the context.
    pub(crate) fn cap(&self) -> Option<usize> {
        self.config.max_kv_size.map(|cap| cap.min(self.model.context_length))
    }

    /// The most entries that this prompt's sequence can hold with the whole budget to itself.
    /// Its encodings count throughout, since resuming after a pre-emption needs them again.
    pub(crate) fn max_entries(&self, prompt: &Prompt) -> usize {
        let fitting =
            entries_in(self.model.state, self.model.state_budget.saturating_sub(self.encodings_bytes(prompt)));
        fitting.min(self.cap().unwrap_or(self.model.context_length))
    }

    /// How many tokens the reply may have. It does not depend on what else is running.
    pub(crate) fn reply_limit(&self, prompt: &Prompt, max_tokens: Option<usize>) -> usize {
        // The last token is sampled but never computed, so it takes no entry.
        let fitting = self.fitting_tokens(self.encodings_bytes(prompt)).saturating_add(1);
        let room = fitting.min(self.longest()) - prompt.tokens.len();
        // Under trimming, nothing else would end a reply that loops.
        room.min(max_tokens.unwrap_or(self.model.context_length))
    }

    pub(crate) fn encoding_bytes(&self, tile: &Tile) -> usize {
        tile.features() * self.model.bytes_per_feature
    }

    fn encodings_bytes(&self, prompt: &Prompt) -> usize {
        let distinct: BTreeMap<_, _> = prompt.tiles.iter().map(|tile| (tile.key, self.encoding_bytes(tile))).collect();
        distinct.values().sum()
    }
}

/// The largest capacity whose state fits in `bytes`.
pub(crate) fn entries_in(spec: StateSpec, bytes: usize) -> usize {
    let Some(left) = bytes.checked_sub(spec.recurrent_bytes) else { return 0 };
    left.checked_div(spec.bytes_per_entry).unwrap_or(usize::MAX)
}
