//! How steps are filled, and what happens when one fails.

use tailrace_scheduler::Config;
use tailrace_types::{Action, Input, ModelInfo, Plan, Prompt, Request};

use crate::world::{FAILS_EARLY, FAILS_LATE, NOT_A_NUMBER, World, config, model, request, text, tile, with_blocks};

#[test]
fn a_stream_gets_a_token_every_step_while_a_long_prompt_with_images_is_prefilled() {
    let mut world = World::new(config(), model());
    let stream = world.add(request(text(1, 5), 200));
    world.steps(3);
    let tiles = (0..5).map(|index| tile(index as u8, Some(index * 100..index * 100 + 90))).collect();
    world.add(request(Prompt { tiles, ..text(2, 4000).into() }, 1));
    for step in 0..60 {
        assert_eq!(world.clients[stream].reply.tokens.len(), 2 + step);
        world.step();
    }
    world.finish();
    let encodes = |action: &&Action| matches!(action, Action::Encode { .. });
    assert_eq!(world.plans.iter().map(|plan| plan.actions.iter().filter(encodes).count()).max(), Some(1));
}

#[test]
fn progress_is_reported_while_a_chunk_waits_for_its_tiles() {
    let mut world = World::new(config(), ModelInfo { tokens_per_feature: 1000, ..model() });
    let tiles = (0..4).map(|index| tile(index as u8, Some(index * 10..index * 10 + 9))).collect();
    let id = world.add(request(Prompt { tiles, ..text(1, 50).into() }, 1));
    world.steps(3);
    assert_eq!((world.tokens_computed(), world.clients[id].progress), (0, 10));
    world.finish();
    assert_eq!(world.clients[id].progress, 50);
}

#[test]
fn a_short_prompt_overtakes_a_long_one() {
    let mut world = World::new(config(), model());
    world.add(request(text(1, 4000), 1));
    world.steps(3);
    let short = world.add(request(text(2, 20), 1));
    world.steps(2);
    assert!(world.clients[short].reply.finish.is_some());
}

#[test]
fn endless_short_prompts_leave_a_long_one_half_the_steps() {
    let mut world = World::new(config(), model());
    let long = world.add(request(text(1, 640), 1));
    for topic in 2..24 {
        world.add(request(text(topic, 64), 1));
        world.step();
    }
    assert!(world.clients[long].reply.finish.is_some());
}

#[test]
fn look_ahead_feeds_the_last_token_and_wastes_no_step() {
    let mut world = World::new(config(), model());
    world.ask(request(text(1, 10), 5));
    let inputs: Vec<_> = world.plans.iter().flat_map(|plan| &plan.chunks).map(|chunk| chunk.input.clone()).collect();
    assert_eq!(inputs, [vec![Input::Tokens(text(1, 10))], vec![Input::LastSampled; 4]].concat());
}

#[test]
fn only_the_request_at_fault_fails() {
    for poison in [FAILS_EARLY, FAILS_LATE, NOT_A_NUMBER] {
        let mut world = World::new(config(), model());
        world.add(request(text(1, 100), 50));
        world.add(request(text(2, 10), 50));
        world.steps(5);
        world.add(request([text(3, 70), vec![poison]].concat(), 5));
        world.add(request(text(4, 90), 5));
        world.finish();
        assert_eq!(world.clients.iter().map(|client| client.failed).collect::<Vec<_>>(), [false, false, true, false]);
    }
}

#[test]
fn a_passing_fault_in_a_batch_fails_nobody_and_repeats_no_logprob() {
    let mut world = World::new(Config { prefill_chunk_size: 7, ..config() }, model());
    world.add(request(text(1, 3), 50));
    world.add(Request { prompt_logprobs: Some(0), ..request(text(2, 100), 5) });
    world.steps(5);
    world.glitch = true;
    world.finish();
    assert!(world.clients.iter().all(|client| !client.failed));
    assert_eq!(world.clients[1].reply.logprobs.len(), 99);
}

#[test]
fn the_worked_case_in_the_docs_holds() {
    let mut world = World::new(config(), model());
    for (topic, length, steps) in [(1, 5, 1), (2, 200, 1), (3, 20, 3)] {
        world.add(request(text(topic, length), 50));
        world.steps(steps);
    }
    let sizes = |plan: &Plan| plan.chunks.iter().map(|chunk| chunk.input.token_count()).collect::<Vec<_>>();
    let steps: Vec<_> = world.plans[1..].iter().map(sizes).collect();
    assert_eq!(steps, [vec![1, 63], vec![1, 20, 43], vec![1, 1, 62], vec![1, 1, 32]]);
}

#[test]
fn one_request_for_many_choices_gives_way_to_another() {
    // Short of seats, and then of memory.
    for blocks in [4096, 4] {
        let mut world = World::new(config(), with_blocks(blocks));
        for _ in 0..256 {
            world.try_add_to(0, request(text(1, 10), 200)).unwrap();
        }
        world.steps(10);
        let other = world.add(request(text(2, 10), 1));
        world.steps(3);
        assert_eq!(world.clients[other].reply.tokens.len(), 1);
        assert_eq!(world.scheduler.stats().preemptions, 1);
        world.finish();
    }
}

#[test]
fn a_failed_step_is_bisected() {
    let mut world =
        World::new(Config { prefill_chunk_size: 512, ..config() }, ModelInfo { max_sequences: 32, ..model() });
    for topic in 0..32 {
        world.add(request([text(topic, 4), Vec::from_iter((topic == 21).then_some(FAILS_LATE))].concat(), 1));
    }
    world.finish();
    assert_eq!(Vec::from_iter((0..32).filter(|id| world.clients[*id].failed)), [21]);
    let sizes: Vec<_> = world.plans.iter().map(|plan| plan.chunks.len()).filter(|size| *size > 0).collect();
    assert_eq!(sizes, [32, 16, 16, 8, 4, 4, 2, 1, 1, 2, 8]);
}
