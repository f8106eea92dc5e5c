//! The memory budget and trimming.

use tailrace_scheduler::{Config, Limits};
use tailrace_types::{Action, EngineError, FinishReason, ModelInfo, Overflow, Prompt, Request};

use crate::world::{ENTRY_BYTES, World, config, model, request, text};

fn with_room_for(entries: usize) -> ModelInfo {
    ModelInfo { state_budget: entries * ENTRY_BYTES, ..model() }
}

fn too_long(prompt_tokens: usize, limit: usize, memory: Option<(usize, usize)>) -> EngineError {
    EngineError::ContextExceeded(Overflow { prompt_tokens, exact: true, limit, memory })
}

#[test]
fn the_longest_admissible_prompt_is_exact() {
    let capped = |cap| Config { max_kv_size: Some(cap), ..config() };
    for (config, model, longest, refusal) in [
        (config(), model(), 8191, too_long(8192, 8192, None)),
        (config(), with_room_for(300), 300, too_long(301, 300, Some((3010, 3000)))),
        (capped(400), with_room_for(300), 300, too_long(301, 300, Some((3010, 3000)))),
        (Config { max_model_len: Some(500), ..config() }, model(), 499, too_long(500, 500, None)),
        (Config { max_model_len: Some(500), ..capped(400) }, model(), 499, too_long(500, 500, None)),
    ] {
        assert_eq!(Limits::new(config, model.clone()).max_prompt_tokens(), longest);
        let mut world = World::new(config, model);
        assert_eq!(world.try_add(request(text(1, longest + 1), 9)), Err(refusal));
        assert_eq!(world.ask(request(text(1, longest), 9)).completion_tokens, 1);
    }
    assert_eq!(Limits::new(capped(300), with_room_for(300)).max_prompt_tokens(), usize::MAX);
}

#[test]
fn a_sequence_that_outgrows_the_whole_budget_ends_with_length() {
    let mut world = World::new(config(), with_room_for(600));
    let usage = world.ask(Request { max_tokens: None, ..request(text(1, 100), 0) });
    assert_eq!((usage.completion_tokens, world.clients[0].reply.finish), (501, Some(FinishReason::Length)));
    assert_eq!(world.count_actions(|action| matches!(action, Action::Resize { .. })), 2);
}

#[test]
fn the_newest_is_pre_empted_and_resumes_from_what_was_left_of_it() {
    let mut world = World::new(config(), with_room_for(1024));
    world.add(request(text(1, 200), 100));
    world.add(request(text(2, 600), 100));
    world.finish();
    assert_eq!(world.scheduler.stats().preemptions, 1);
    let resumed = world.plans.iter().flat_map(|plan| &plan.chunks).filter(|chunk| chunk.start == 0);
    assert_eq!(resumed.count(), 2, "neither prompt was read from its start again");
    assert!(world.tokens_read() < 1000 + 256);
}

#[test]
fn a_large_prompt_that_waits_for_memory_is_not_overtaken() {
    let mut world = World::new(config(), with_room_for(1024));
    world.add(request(text(1, 10), 30));
    let large = world.add(request(text(2, 900), 1));
    let small = world.add(request(text(3, 10), 1));
    while world.clients[large].reply.finish.is_none() {
        assert!(world.clients[small].reply.finish.is_none());
        world.step();
    }
    world.finish();
    assert_eq!(world.scheduler.stats().preemptions, 0);
}

#[test]
fn trimming_spares_the_preamble_and_drops_whole_blocks() {
    for (preamble, kept, block) in [(0, 4, 128), (224, 224, 100), (900, 512, 64)] {
        let mut world = World::new(Config { max_kv_size: Some(1024), ..config() }, model());
        let usage = world.ask(request(Prompt { preamble, ..text(1, 9000).into() }, 500));
        let trims = (9499 - 1024usize).div_ceil(block);
        assert_eq!((usage.completion_tokens, usage.trimmed_tokens), (500, trims * block));
        assert_eq!(world.count_actions(|action| matches!(action, Action::Trim { keep, .. } if *keep == kept)), trims);
    }
}

#[test]
fn a_cap_beyond_the_context_trims_at_the_context() {
    let model = ModelInfo { context_length: 100, ..model() };
    let mut world = World::new(Config { max_kv_size: Some(5000), ..config() }, model);
    let usage = world.ask(Request { max_tokens: None, ..request(text(1, 101), 0) });
    assert_eq!((usage.completion_tokens, usage.trimmed_tokens), (100, 108));
}
