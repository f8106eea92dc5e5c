//! Driving a runner with hand-made plans, and forcing it to sample the reference's tokens.

use std::sync::Arc;

use tailrace_engine::{Runner, SampleRow, StepOutput};
use tailrace_models::Checkpoint;
use tailrace_runner::{ModelRunner, Settings};
use tailrace_types::{Action, BLOCK_SIZE, BlockId, BlockTables, Chunk, Input, NO_BLOCK, Plan, Sampling, TokenId};

use crate::harness::Fixture;

/// The most sequences, and so the distance between the blocks of one.
const STRIDE: usize = 16;

pub fn load(fixture: &Fixture, settings: &Settings) -> ModelRunner {
    ModelRunner::load(&Checkpoint::open(&fixture.folder).unwrap(), settings).unwrap()
}

/// A chunk of sequence `index`, which has the slot of that number and blocks that alternate with the others'.
pub fn chunk(runner: &ModelRunner, index: usize, start: usize, input: Input, drafts: Vec<TokenId>) -> Chunk {
    let spec = runner.info().kv_cache;
    let blocks = (start + input.token_count() + drafts.len()).div_ceil(BLOCK_SIZE);
    let full: Vec<BlockId> = (0..blocks).map(|place| (place * STRIDE + index) as BlockId).collect();
    let mut sliding = Vec::new();
    if spec.window > 0 {
        sliding = full.clone();
        sliding[..(start + 1).saturating_sub(spec.window) / BLOCK_SIZE].fill(NO_BLOCK);
    }
    Chunk {
        sequence: index as u64,
        tables: BlockTables { full: Arc::new(full), sliding: Arc::new(sliding) },
        recurrent: (!spec.can_rewind()).then_some(index as u32),
        prompt: Arc::default(),
        start,
        trimmed: 0..0,
        // As in the reference, which is one sequence of 600 tokens.
        is_short: runner.info().short_context.is_some_and(|original| original >= 600),
        input,
        drafts,
        sample: true,
        prompt_logprobs: None,
    }
}

/// Starts sequence `i` on the reference's first `lengths[i]` tokens.
pub fn prefill(runner: &ModelRunner, fixture: &Fixture, lengths: &[usize]) -> Plan {
    let of_length = |(index, &length)| chunk(runner, index, 0, Input::Tokens(fixture.tokens(length)), Vec::new());
    let chunks: Vec<_> = lengths.iter().enumerate().map(of_length).collect();
    let actions = chunks.iter().filter_map(|chunk| chunk.recurrent).map(|slot| Action::ResetRecurrent { slot });
    Plan { actions: actions.collect(), chunks }
}

/// Runs a step in which each row must sample the token that the reference has at its place.
pub fn force(runner: &mut ModelRunner, fixture: &Fixture, plan: &Plan) -> StepOutput {
    let places =
        plan.chunks.iter().flat_map(|chunk| (chunk.start + chunk.input.token_count()..).take(chunk.sampled_rows()));
    let masks: Vec<_> = places.map(|place| allowing_only(fixture.reference.tokens[place])).collect();
    let sampling = Sampling::default();
    let row =
        |mask| SampleRow { sampling: &sampling, prompt: &[], generated: &[], allowed: Some(mask), logprobs: Some(0) };
    runner.submit(plan).unwrap();
    runner.sample(&masks.iter().map(Vec::as_slice).map(row).collect::<Vec<_>>()).unwrap();
    runner.wait().unwrap()
}

/// Of each row's token.
pub fn logprobs(output: &StepOutput) -> Vec<f32> {
    output.sampled.iter().map(|sampled| sampled.as_ref().unwrap().logprobs.as_ref().unwrap().chosen).collect()
}

pub fn allowing_only(token: u32) -> Vec<u32> {
    (0..=token / 32).map(|word| u32::from(word == token / 32) << (token % 32)).collect()
}
