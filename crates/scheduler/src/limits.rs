//! The sizes that follow from the configuration and the model.

use std::collections::BTreeMap;

use tailrace_types::{BLOCK_SIZE, EngineError, KvCacheSpec, ModelInfo, Overflow, Prompt, Tile};

/// The prefix cache's default where other programs share the memory.
const MODEST_PREFIX_CACHE_BYTES: usize = 4 << 30;

/// Under a cap of fewer windows than this, a trim can bring the kept head back into a sliding layer's view.
const WINDOWS_PAST_THE_HEAD: usize = 3;

#[derive(Debug, Clone, Copy)]
pub struct Config {
    /// The token budget of one step.
    pub prefill_chunk_size: usize,
    pub max_kv_size: Option<usize>,
    /// The most tokens in a prompt and its reply together, trimmed or not.
    pub max_model_len: Option<usize>,
    /// Zero turns all reuse off. `None` is the whole pool on a GPU with its own memory, and otherwise 4 GiB.
    pub prefix_cache_bytes: Option<usize>,
}

impl Config {
    /// Names a setting with which nothing could run.
    pub fn validate(&self) -> Result<(), String> {
        let sizes = [
            ("prefill_chunk_size", Some(self.prefill_chunk_size)),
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
        longest.unwrap_or(self.model.context_length).min(self.fitting_tokens())
    }

    /// The longest text prompt that `check` passes.
    pub fn max_prompt_tokens(&self) -> usize {
        let longest = self.longest();
        self.fitting_tokens().min(if longest == usize::MAX { longest } else { longest.saturating_sub(1) })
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
        if prompt_tokens > self.max_prompt_tokens() {
            return Err(EngineError::ContextExceeded(self.overflow(prompt_tokens)));
        }
        let distinct: BTreeMap<_, _> = prompt.tiles.iter().map(|tile| (tile.key, self.encoding_bytes(tile))).collect();
        let needed = distinct.values().sum();
        let available = self.model.pool.encoding_bytes;
        if needed > available {
            let limit = prompt_tokens * available / needed;
            let memory = Some((needed, available));
            return Err(EngineError::ContextExceeded(Overflow { prompt_tokens, exact: true, limit, memory }));
        }
        Ok(())
    }

    /// Why a prompt of this many tokens is too long.
    pub fn overflow(&self, prompt_tokens: usize) -> Overflow {
        let fitting = self.fitting_tokens();
        let spec = self.model.kv_cache;
        let sliding = if self.holds_a_window() { 0 } else { spec.sliding_block_bytes };
        let bytes = |tokens: usize| tokens.div_ceil(BLOCK_SIZE) * (spec.full_block_bytes + sliding);
        let held = prompt_tokens.min(self.cap().unwrap_or(usize::MAX));
        let memory = (fitting < self.longest()).then(|| (bytes(held), bytes(fitting)));
        Overflow { prompt_tokens, exact: true, limit: self.max_model_len(), memory }
    }

    pub(crate) fn prefix_cache_bytes(&self) -> usize {
        let default = if self.model.has_own_memory { usize::MAX } else { MODEST_PREFIX_CACHE_BYTES };
        self.config.prefix_cache_bytes.unwrap_or(default)
    }

    /// The model's, with the window over which sliding layers must keep their entries.
    pub(crate) fn kv_cache(&self) -> KvCacheSpec {
        let spec = self.model.kv_cache;
        let short_cap = self.cap().filter(|&cap| cap < WINDOWS_PAST_THE_HEAD * spec.window);
        KvCacheSpec { window: short_cap.map_or(spec.window, |cap| cap + 1), ..spec }
    }

    /// The most tokens in a prompt and its reply, memory aside.
    fn longest(&self) -> usize {
        let context = if self.cap().is_some() { usize::MAX } else { self.model.context_length };
        context.min(self.config.max_model_len.unwrap_or(usize::MAX))
    }

    /// The most tokens that memory allows: any number, if a trimmed sequence fits.
    fn fitting_tokens(&self) -> usize {
        let pool = self.model.pool;
        let blocks = if self.holds_a_window() { pool.full_blocks } else { pool.full_blocks.min(pool.sliding_blocks) };
        let fitting = blocks.saturating_mul(BLOCK_SIZE);
        if self.cap().is_some_and(|cap| cap <= fitting) { usize::MAX } else { fitting }
    }

    /// Whether sliding layers set no limit on a sequence's length. A trim needs the old window and the new at once.
    fn holds_a_window(&self) -> bool {
        let spec = self.kv_cache();
        let windows = if self.cap().is_some() { 2 } else { 1 };
        let needed =
            windows * (spec.window.div_ceil(BLOCK_SIZE) + 1) + self.model.bidirectional_tokens.div_ceil(BLOCK_SIZE);
        spec.sliding_block_bytes == 0 || self.model.pool.sliding_blocks >= needed
    }

    /// Positions are entry indices, so a cap beyond the context trims at the context.
    pub(crate) fn cap(&self) -> Option<usize> {
        self.config.max_kv_size.map(|cap| cap.min(self.model.context_length))
    }

    /// How many tokens the reply may have. It does not depend on what else is running.
    pub(crate) fn reply_limit(&self, prompt: &Prompt, max_tokens: Option<usize>) -> usize {
        // The last token is sampled but never computed, so it takes no entry.
        let room = self.fitting_tokens().saturating_add(1).min(self.longest()) - prompt.tokens.len();
        // Under trimming, nothing else would end a reply that loops.
        room.min(max_tokens.unwrap_or(self.model.context_length))
    }

    pub(crate) fn encoding_bytes(&self, tile: &Tile) -> usize {
        tile.features() * self.model.bytes_per_feature
    }
}
