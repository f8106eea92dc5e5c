//! A runner that follows a script, for testing whatever sits on the engine.

use std::{
    sync::{Arc, Condvar, Mutex},
    thread,
    time::Duration,
};

use tailrace_types::{BLOCK_SIZE, Chunk, KvCacheSpec, Logprobs, ModelInfo, Plan, PoolSize, Sampled, TokenId};

use crate::{Config, DraftRow, Drafting, Engine, MemoryUse, Runner, SampleRow, StepError, StepOutput, Worker};

/// What happens when a token is sampled.
#[derive(Debug, Clone)]
pub enum Next {
    /// This token is sampled, or the lowest allowed one if a constraint forbids it.
    Token(TokenId),
    /// The logits are not numbers.
    Nothing,
    /// The whole step fails.
    Fail(StepError),
    Panic,
    /// The step blocks until the gate opens, then samples the token.
    Stall(Gate, TokenId),
}

/// Holds a step back until a test lets it go.
#[derive(Debug, Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn wait(&self) {
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |open| !*open));
    }
}

type Script = dyn FnMut(&SampleRow<'_>) -> Next + Send;

/// A chosen token's log-probability is always -0.5; its rivals are the ids that follow it, each less likely by 1.
pub struct FakeRunner {
    pub info: ModelInfo,
    /// How long each step takes.
    pub step_time: Duration,
    /// Whether to act like a GPU, which makes the worker look ahead.
    pub asynchronous: bool,
    pub drafting: Drafting,
    /// For each step so far, how many drafts it had, and whether it was submitted before the last was waited for.
    pub steps: Arc<Mutex<Vec<(usize, bool)>>>,
    script: Box<Script>,
    submitted: Vec<Chunk>,
    sampled: Option<Result<StepOutput, StepError>>,
}

impl FakeRunner {
    /// Asks `script` for every token. It may be asked again for the same one after a failed step.
    pub fn new(script: impl FnMut(&SampleRow<'_>) -> Next + Send + 'static) -> Self {
        let info = ModelInfo {
            vocab_size: 1 << 16,
            context_length: 4096,
            short_context: None,
            bidirectional_tokens: 0,
            takes_images: true,
            kv_cache: KvCacheSpec { full_block_bytes: 1024 * BLOCK_SIZE, ..KvCacheSpec::default() },
            pool: PoolSize { full_blocks: 15 << 10, encoding_bytes: 64 << 20, ..PoolSize::default() },
            has_own_memory: false,
            max_sequences: 8,
            bytes_per_feature: 64,
            tokens_per_feature: 1,
        };
        Self {
            info,
            step_time: Duration::ZERO,
            asynchronous: false,
            drafting: Drafting::Off,
            steps: Arc::default(),
            script: Box::new(script),
            submitted: Vec::new(),
            sampled: None,
        }
    }

    /// Answers each prompt with the tokens that `reply` gives, and then repeats the last of them.
    pub fn replying(reply: impl Fn(&[TokenId]) -> Vec<TokenId> + Send + 'static) -> Self {
        Self::new(move |row| {
            let tokens = reply(row.prompt);
            tokens.get(row.generated.len()).or(tokens.last()).map_or(Next::Nothing, |&token| Next::Token(token))
        })
    }

    pub fn with_max_sequences(mut self, max_sequences: usize) -> Self {
        self.info.max_sequences = max_sequences;
        self
    }

    /// Starts an engine on this runner, and waits until it is ready.
    pub fn start(self, config: Config) -> Engine {
        self.start_on(&Worker::start(config.stall_timeout, || {}), config)
    }

    /// The same, beside the worker's other models.
    pub fn start_on(self, worker: &Worker, config: Config) -> Engine {
        let engine = Engine::start_on(worker, config, None, move || Ok(Box::new(self)));
        engine.blocking_ready().expect("the configuration is valid");
        engine
    }

    fn logprobs(&self, token: TokenId, top: usize) -> Logprobs {
        let rival = |rank| ((token + rank) % self.info.vocab_size as TokenId, -0.5 - rank as f32);
        Logprobs { chosen: -0.5, top: (0..top as TokenId).map(rival).collect() }
    }

    fn sample_row(&mut self, row: &SampleRow<'_>) -> Result<Option<Sampled>, StepError> {
        let wanted = match (self.script)(row) {
            Next::Token(token) => token,
            Next::Nothing => return Ok(None),
            Next::Fail(error) => return Err(error),
            Next::Panic => panic!("the script asked for a panic"),
            Next::Stall(gate, token) => {
                gate.wait();
                token
            }
        };
        let allowed = |token: &TokenId| {
            row.allowed.is_none_or(|mask| mask.get(*token as usize / 32).is_some_and(|w| w >> (token % 32) & 1 == 1))
        };
        let token = std::iter::once(wanted).chain(0..self.info.vocab_size as TokenId).find(allowed);
        Ok(token.map(|token| Sampled { token, logprobs: row.logprobs.map(|top| self.logprobs(token, top)) }))
    }

    fn prompt_logprobs(&self, chunk: &Chunk) -> Option<Vec<Logprobs>> {
        let top = chunk.prompt_logprobs?;
        let following = chunk.prompt.tokens.iter().skip(chunk.start + 1).take(chunk.input.token_count());
        Some(following.map(|&token| self.logprobs(token, top)).collect())
    }
}

impl Runner for FakeRunner {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn submit(&mut self, plan: &Plan) -> Result<(), StepError> {
        self.submitted.clone_from(&plan.chunks);
        let drafts = plan.chunks.iter().map(|chunk| chunk.drafts.len()).sum();
        self.steps.lock().unwrap().push((drafts, self.sampled.is_some()));
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow<'_>]) -> Result<(), StepError> {
        assert!(self.sampled.is_none(), "the step before was not waited for");
        assert_eq!(rows.len(), self.submitted.iter().map(Chunk::sampled_rows).sum::<usize>());
        let prompt_logprobs = self.submitted.iter().filter_map(|chunk| self.prompt_logprobs(chunk)).collect();
        let sampled: Result<_, _> = rows.iter().map(|row| self.sample_row(row)).collect();
        self.sampled = Some(sampled.map(|sampled| StepOutput { sampled, prompt_logprobs, exported: Vec::new() }));
        Ok(())
    }

    fn is_ready(&self) -> bool {
        !self.asynchronous
    }

    fn wait(&mut self) -> Result<StepOutput, StepError> {
        thread::sleep(self.step_time);
        self.sampled.take().expect("a step was sampled")
    }

    fn memory(&self) -> MemoryUse {
        MemoryUse { weights: 1 << 20, active: 2 << 20, pooled: 1 << 10, peak: 3 << 20, limit: 2 << 30, offload: None }
    }

    fn drafting(&self) -> Drafting {
        self.drafting
    }

    /// The draft model follows the same script.
    fn draft(&mut self, rows: &[DraftRow<'_>]) -> Result<Vec<Option<Sampled>>, StepError> {
        assert!(self.sampled.is_none(), "a step is in flight");
        rows.iter().map(|row| self.sample_row(&row.next)).collect()
    }
}

/// A roomy configuration, for tests to adjust.
pub fn config() -> Config {
    Config {
        prefill_chunk_size: 64,
        max_queue: 64,
        max_kv_size: None,
        max_model_len: None,
        prefix_cache_bytes: Some(1 << 28),
        stall_timeout: Duration::from_secs(60),
    }
}
