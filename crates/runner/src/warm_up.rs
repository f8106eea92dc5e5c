//! The steps that a runner takes before its first request.

use std::sync::Arc;

use tailrace_engine::{Runner, SampleRow, StepError, give_way};
use tailrace_mlx::device::Device;
use tailrace_ops::GraphKind;
use tailrace_types::{Action, BlockTables, Chunk, Input, Plan, Prompt, Sampling};

use crate::{ModelRunner, Settings, SingleSequence};

/// Shows that the model runs at all. On a GPU it also has kernels compiled and graphs captured, so that no request
/// waits for one.
pub(crate) fn warm_up(runner: &mut ModelRunner, settings: &Settings) -> Result<(), StepError> {
    if settings.device == Device::Cpu {
        let mut sequence = SingleSequence::new(runner);
        return sequence.step(&[0, 0]).and_then(|_| sequence.draft());
    }
    // Steps that load experts are never captured.
    if runner.loaded().offload.is_none() {
        // Any adapter stands for them all.
        let adapter = runner.loaded().adapters.first().copied();
        for adapter in [None].into_iter().chain(adapter.map(Some)) {
            let prompt = Arc::new(Prompt { adapter, ..Prompt::default() });
            capture_decode_graphs(runner, &prompt)?;
            capture_verifying_graphs(runner, settings, &prompt)?;
        }
    }
    runner.capture_draft_model()?;
    let longest = runner.plan().longest_sequence().min(settings.prefill_chunk_size);
    for length in [longest, 300, 100, 48, 24, 12, 4].into_iter().filter(|&length| length <= longest) {
        SingleSequence::new(runner).step(&vec![0; length])?;
        give_way();
    }
    let mut sequence = SingleSequence::new(runner);
    sequence.step(&[0; 4])?;
    sequence.step(&[0])?;
    sequence.draft()?;
    sequence.trim(1, 1);
    sequence.sampling = Sampling { temperature: 1.0, top_k: 2, top_p: 0.5, ..Sampling::default() };
    sequence.logprobs = Some(1);
    sequence.step(&[0])?;
    let tile = runner.loaded().tower.as_ref().map(|tower| tower.blank_tile());
    let actions = tile
        .into_iter()
        .flat_map(|tile| [Action::Encode { tile: tile.clone() }, Action::FreeEncoding { key: tile.key }]);
    runner.submit(&Plan { actions: actions.collect(), chunks: Vec::new() })?;
    runner.sample(&[])?;
    runner.wait().map(drop)
}

/// Decodes a first token for each size of batch that has a CUDA graph. What the tokens are does not matter.
fn capture_decode_graphs(runner: &mut ModelRunner, prompt: &Arc<Prompt>) -> Result<(), StepError> {
    let has_slots = !runner.info().kv_cache.can_rewind();
    let most = runner.info().max_sequences.min(runner.plan().streams(1));
    for size in runner.ops().graph_sizes(GraphKind::Decode, most) {
        let chunk = |index: u32| Chunk {
            sequence: index.into(),
            tables: BlockTables { full: Arc::new(vec![index]), sliding: Arc::new(vec![index]) },
            recurrent: has_slots.then_some(index),
            prompt: prompt.clone(),
            start: 0,
            trimmed: 0..0,
            is_short: false,
            input: Input::Tokens(vec![0]),
            drafts: Vec::new(),
            sample: true,
            prompt_logprobs: None,
        };
        runner.submit(&Plan { actions: Vec::new(), chunks: (0..size as u32).map(chunk).collect() })?;
        let greedy = Sampling::default();
        let row = SampleRow { sampling: &greedy, prompt: &[], generated: &[], allowed: None, logprobs: None };
        runner.sample(&vec![row; size])?;
        runner.wait()?;
        give_way();
    }
    Ok(())
}

/// One sequence with many drafts stands for any step of as many rows.
fn capture_verifying_graphs(
    runner: &mut ModelRunner,
    settings: &Settings,
    prompt: &Arc<Prompt>,
) -> Result<(), StepError> {
    let plan = runner.plan();
    let longest = plan.longest_sequence();
    for rows in plan.drafter.verifying_graphs(settings, runner.ops(), runner.info().max_sequences) {
        SingleSequence::new(runner).verify(prompt, rows.min(longest) - 1)?;
        give_way();
    }
    Ok(())
}
