//! The memory budget and trimming.

use tailrace_scheduler::{Config, Limits};
use tailrace_types::{Action, EngineError, FinishReason, LayerGroup, ModelInfo, Overflow, PoolSize, Prompt, Request};

use crate::world::{World, config, model, request, text, tile, windowed, with_blocks};

fn too_long(prompt_tokens: usize, limit: usize, memory: Option<(usize, usize)>) -> EngineError {
    EngineError::ContextExceeded(Overflow { prompt_tokens, exact: true, limit, memory })
}

#[test]
fn the_longest_admissible_prompt_is_exact() {
    let capped = |cap| Config { max_kv_size: Some(cap), ..config() };
    for (config, model, longest, refusal) in [
        (config(), model(), 8191, too_long(8192, 8192, None)),
        (config(), with_blocks(5), 320, too_long(321, 320, Some((3840, 3200)))),
        (capped(400), with_blocks(5), 320, too_long(321, 320, Some((3840, 3200)))),
        (Config { max_model_len: Some(500), ..config() }, model(), 499, too_long(500, 500, None)),
        (Config { max_model_len: Some(500), ..capped(400) }, model(), 499, too_long(500, 500, None)),
    ] {
        assert_eq!(Limits::new(config, model.clone()).max_prompt_tokens(), longest);
        let mut world = World::new(config, model);
        assert_eq!(world.try_add(request(text(1, longest + 1), 9)), Err(refusal));
        assert_eq!(world.ask(request(text(1, longest), 9)).completion_tokens, 1);
    }
    assert_eq!(Limits::new(capped(320), with_blocks(5)).max_prompt_tokens(), usize::MAX);
}

#[test]
fn a_sequence_that_outgrows_the_whole_budget_ends_with_length() {
    let mut world = World::new(config(), with_blocks(10));
    let usage = world.ask(Request { max_tokens: None, ..request(text(1, 100), 0) });
    assert_eq!((usage.completion_tokens, world.clients[0].reply.finish), (541, Some(FinishReason::Length)));
}

#[test]
fn the_newest_is_preempted_and_resumes_from_what_was_left_of_it() {
    let mut world = World::new(config(), with_blocks(16));
    world.add(request(text(1, 250), 100));
    world.add(request(text(2, 650), 100));
    world.finish();
    assert_eq!(world.scheduler.stats().preemptions, 1);
    let resumed = world.plans.iter().flat_map(|plan| &plan.chunks).filter(|chunk| chunk.start == 0);
    assert_eq!(resumed.count(), 2, "neither prompt was computed from its start again");
    assert!(world.tokens_computed() < 1100 + 128);
}

#[test]
fn a_large_prompt_that_waits_for_memory_is_not_overtaken() {
    let mut world = World::new(config(), with_blocks(16));
    world.add(request(text(1, 10), 30));
    let large = world.add(request(text(2, 1000), 1));
    let small = world.add(request(text(3, 10), 1));
    while world.clients[large].reply.finish.is_none() {
        assert!(world.clients[small].reply.finish.is_none());
        world.step();
    }
    world.finish();
    assert_eq!(world.scheduler.stats().preemptions, 0);
}

#[test]
fn trimming_spares_the_preamble_and_drops_an_eighth() {
    for (preamble, kept, stride) in [(0, 4, 128), (224, 224, 100), (900, 512, 64)] {
        let mut world = World::new(Config { max_kv_size: Some(1024), ..config() }, model());
        let usage = world.ask(request(Prompt { preamble, ..text(1, 9000).into() }, 500));
        let trims = (9499 - 1024usize).div_ceil(stride);
        assert_eq!((usage.completion_tokens, usage.trimmed_tokens), (500, trims * stride));
        assert_eq!(world.count_actions(|action| matches!(action, Action::Trim(trim) if trim.keep == kept)), trims);
    }
}

#[test]
fn a_cap_beyond_the_context_trims_at_the_context() {
    let model = ModelInfo { context_length: 100, ..model() };
    let mut world = World::new(Config { max_kv_size: Some(5000), ..config() }, model);
    let usage = world.ask(Request { max_tokens: None, ..request(text(1, 101), 0) });
    assert_eq!((usage.completion_tokens, usage.trimmed_tokens), (100, 108));
}

#[test]
fn sliding_layers_hold_only_their_window() {
    let mut world = World::new(config(), windowed(128));
    world.look_ahead = false;
    world.ask(request(text(1, 6000), 500));
    // The window with a chunk, and the one that stays at the prompt's end.
    assert!(world.device.touched(LayerGroup::Sliding) <= 4 + 3);
    assert_eq!(world.device.touched(LayerGroup::Full), 102);
}

#[test]
fn images_that_could_never_be_encoded_together_are_refused() {
    let mut world =
        World::new(config(), ModelInfo { pool: PoolSize { encoding_bytes: 150, ..model().pool }, ..model() });
    let with = |colours: [u8; 2]| Prompt {
        tiles: vec![tile(colours[0], Some(0..50)), tile(colours[1], Some(50..100))],
        ..text(1, 120).into()
    };
    assert_eq!(world.try_add(request(with([1, 2]), 1)), Err(too_long(120, 60, Some((300, 150)))));
    assert_eq!(world.ask(request(with([1, 1]), 1)).completion_tokens, 1);
}

#[test]
fn the_prefix_cache_fills_the_pool_by_default_only_where_memory_is_its_own() {
    for (has_own_memory, blocks) in [(false, 4), (true, 10)] {
        let kv_cache = tailrace_types::KvCacheSpec { full_block_bytes: 1 << 30, ..model().kv_cache };
        let mut world = World::new(config(), ModelInfo { has_own_memory, kv_cache, ..model() });
        world.ask(request(text(1, 640), 1));
        assert_eq!(world.scheduler.stats().prefix_cache_bytes, blocks << 30);
    }
}
