//! Driving a runner with no scheduler, one sequence and one step at a time: for warming up, profiles and checks.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use tailrace_engine::{DraftRow, Runner, SampleRow, StepError};
use tailrace_types::{
    Action, BLOCK_SIZE, BlockId, BlockTables, Chunk, Input, Plan, Prompt, Sampled, Sampling, SequenceId, TokenId, Trim,
};

use crate::ModelRunner;

/// One sequence, on the pool's first blocks and slot. It overwrites whatever they held.
pub struct SingleSequence<'a> {
    pub runner: &'a mut ModelRunner,
    pub sampling: Sampling,
    /// How many of the likeliest tokens each step reports.
    pub logprobs: Option<usize>,
    /// Time spent blocked on the device.
    pub waited: Duration,
    actions: Vec<Action>,
    tables: BlockTables,
    num_computed_tokens: usize,
    trimmed: Range<usize>,
}

impl<'a> SingleSequence<'a> {
    pub fn new(runner: &'a mut ModelRunner) -> Self {
        let has_slot = !runner.info().kv_cache.can_rewind();
        Self {
            runner,
            sampling: Sampling::default(),
            logprobs: None,
            waited: Duration::ZERO,
            actions: has_slot.then_some(Action::ResetRecurrent { slot: 0 }).into_iter().collect(),
            tables: BlockTables::default(),
            num_computed_tokens: 0,
            trimmed: 0..0,
        }
    }

    /// Before the next step, removes the `drop` entries that follow the first `keep`. It can be done once.
    pub(crate) fn trim(&mut self, keep: usize, drop: usize) {
        self.trimmed = keep..keep + drop;
        self.actions.push(Action::Trim(Trim {
            from: self.tables.clone(),
            to: self.tables.clone(),
            kv_len: self.num_computed_tokens,
            prompt: Arc::default(),
            keep,
            tokens: self.trimmed.clone(),
        }));
    }

    /// Runs `tokens` as one chunk, and samples the token after them.
    pub fn step(&mut self, tokens: &[TokenId]) -> Result<Sampled, StepError> {
        let chunk = self.next_chunk(tokens, 0)?;
        self.num_computed_tokens += tokens.len();
        self.run(chunk)
    }

    /// Runs a token and this many drafts, all zero. It takes the sequence, whose length then depends on the model.
    pub(crate) fn verify(mut self, prompt: &Arc<Prompt>, drafts: usize) -> Result<(), StepError> {
        let chunk = Chunk { prompt: prompt.clone(), ..self.next_chunk(&[0], drafts)? };
        self.run(chunk).map(drop)
    }

    /// Returns the first token that the chunk samples.
    fn run(&mut self, chunk: Chunk) -> Result<Sampled, StepError> {
        let rows = chunk.sampled_rows();
        self.runner.submit(&Plan { actions: std::mem::take(&mut self.actions), chunks: vec![chunk] })?;
        let row =
            SampleRow { sampling: &self.sampling, prompt: &[], generated: &[], allowed: None, logprobs: self.logprobs };
        self.runner.sample(&vec![row; rows])?;
        let start = Instant::now();
        let sampled = self.runner.wait()?.sampled.remove(0);
        self.waited += start.elapsed();
        sampled.ok_or_else(|| {
            StepError::Failed("the logits are not numbers; if the precision is f16, try --dtype bf16".into())
        })
    }

    /// Has the draft model or head, if there is one, guess after a step. It is told that every token is zero.
    pub(crate) fn draft(&mut self) -> Result<(), StepError> {
        let chunk = &self.next_chunk(&[0], 0)?;
        let prompt = &vec![0; self.num_computed_tokens + 1];
        let next = SampleRow { sampling: &self.sampling, prompt, generated: &[], allowed: None, logprobs: Some(0) };
        self.runner.draft(&[DraftRow { chunk, next }]).map(drop)
    }

    fn next_chunk(&mut self, tokens: &[TokenId], drafts: usize) -> Result<Chunk, StepError> {
        self.make_room(self.num_computed_tokens - self.trimmed.len() + tokens.len() + drafts)?;
        Ok(Chunk {
            sequence: SequenceId::MAX,
            tables: self.tables.clone(),
            recurrent: (!self.runner.info().kv_cache.can_rewind()).then_some(0),
            prompt: Arc::default(),
            start: self.num_computed_tokens,
            trimmed: self.trimmed.clone(),
            is_short: false,
            input: Input::Tokens(tokens.to_vec()),
            drafts: vec![0; drafts],
            sample: true,
            prompt_logprobs: None,
        })
    }

    /// The sliding blocks form a ring, in which a block comes round again only once the window has left it behind.
    fn make_room(&mut self, entries: usize) -> Result<(), StepError> {
        let blocks = entries.div_ceil(BLOCK_SIZE);
        if blocks <= self.tables.full.len() {
            return Ok(());
        }
        let plan = self.runner.plan();
        if plan.streams(entries) == 0 {
            return Err(StepError::Failed(format!(
                "{entries} tokens do not fit in the KV cache; try a larger --memory-limit"
            )));
        }
        let ring = plan.demand.window_blocks;
        let sliding = (0..blocks).filter_map(|index| index.checked_rem(ring)).map(|block| block as BlockId);
        self.tables =
            BlockTables { full: Arc::new((0..blocks as BlockId).collect()), sliding: Arc::new(sliding.collect()) };
        Ok(())
    }
}
