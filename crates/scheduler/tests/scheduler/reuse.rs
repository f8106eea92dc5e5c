//! What the prefix cache saves. `World` checks that every hit equals a cold run.

use tailrace_scheduler::Config;
use tailrace_types::{Action, LayerGroup, ModelInfo, Prompt, Request, Sampling};

use crate::world::{BLOCK_BYTES, World, chat, config, hybrid, model, request, text, tile, windowed};

#[test]
fn every_turn_and_an_edit_hit_even_when_trimmed_windowed_or_recurrent() {
    let models = [model(), hybrid(), windowed(30), windowed(100)];
    for (model, max_kv_size) in models.into_iter().flat_map(|model| [(model.clone(), None), (model, Some(128))]) {
        let mut world = World::new(Config { max_kv_size, ..config() }, model);
        let mut messages = vec![text(1, 40), text(2, 100)];
        let mut usage = world.ask(request(chat(&messages), 60));
        for turn in 3..7 {
            messages.extend([world.last_reply(), text(turn, 100)]);
            let computed_before = usage.prompt_tokens + usage.completion_tokens - 1;
            usage = world.ask(request(chat(&messages), 60));
            assert_eq!(usage.cached_tokens, computed_before);
        }

        // A template that rewrites the last reply, as by leaving out its reasoning.
        let shared = messages.concat().len();
        messages.extend([text(8, 20), text(9, 100)]);
        assert_eq!(world.ask(request(chat(&messages), 60)).cached_tokens, shared);

        *messages.last_mut().unwrap() = text(10, 100);
        assert_eq!(world.ask(request(chat(&messages), 60)).cached_tokens, shared + 20);
        assert_eq!(world.ask(request(chat(&[text(1, 40), text(11, 50)]), 5)).cached_tokens, 40);
    }
}

#[test]
fn a_follow_up_goes_on_in_the_same_blocks() {
    let mut world = World::new(config(), model());
    let mut messages = vec![text(1, 40), text(2, 50)];
    world.ask(request(chat(&messages), 20));
    messages.extend([world.last_reply(), text(3, 50)]);
    world.ask(request(chat(&messages), 20));
    assert_eq!(world.count_actions(|_| true), 0);
    assert_eq!(world.scheduler.stats().prefix_cache_bytes, 3 * BLOCK_BYTES);
    assert_eq!(*world.plans.last().unwrap().chunks[0].tables.full, [0, 1, 2]);
}

#[test]
fn a_step_past_the_stop_token_is_kept_only_for_prompts_that_have_that_token() {
    let mut world = World::new(config(), hybrid());
    let prompt = chat(&[text(1, 40), text(2, 50)]);
    let usage = world.ask(Request { stop_tokens: (0..20).collect(), ..request(prompt.clone(), 500) });
    let whole = [prompt.tokens, world.clients[0].reply.tokens.clone()].concat();
    assert_eq!(world.tokens_computed(), usage.prompt_tokens + usage.completion_tokens);

    assert_eq!(world.ask(request([&whole[..whole.len() - 1], &[400, 401]].concat(), 5)).cached_tokens, 90);
    assert_eq!(world.ask(request([&whole[..], &[400, 401]].concat(), 5)).cached_tokens, whole.len());
}

#[test]
fn choices_share_one_prefill() {
    let plain = Prompt::from(text(1, 500));
    let chat = chat(&[text(1, 97), text(2, 400)]);
    for (model, prompt, shared) in
        [(model(), &chat, 499), (hybrid(), &chat, 497), (hybrid(), &plain, 499), (windowed(100), &chat, 499)]
    {
        let mut world = World::new(config(), model);
        for seed in 0..4 {
            world.add(Request { sampling: Sampling { seed, ..Sampling::default() }, ..request(prompt.clone(), 10) });
        }
        world.finish();
        let cached: Vec<_> = world.clients.iter().map(|client| client.usage.cached_tokens).collect();
        assert_eq!(cached, [0, shared, shared, shared]);
    }
}

#[test]
fn a_cancelled_prefill_is_resumed() {
    for model in [model(), hybrid()] {
        let mut world = World::new(Config { prefix_cache_bytes: Some(16 * BLOCK_BYTES), ..config() }, model);
        let first = world.add(request(text(1, 4000), 5));
        world.steps(10);
        world.cancel(first);
        assert_eq!(world.ask(request(text(1, 4000), 5)).cached_tokens, 640);
    }
}

#[test]
fn images_are_keyed_by_content_and_encoded_once() {
    let mut world = World::new(config(), model());
    let mut ask = |topic, colour| {
        let prompt = Prompt { tiles: vec![tile(colour, Some(20..90))], ..text(topic, 100).into() };
        let cached = world.ask(request(prompt, 5)).cached_tokens;
        (cached, world.count_actions(|action| matches!(action, Action::Encode { .. })))
    };
    let red = 1;
    let blue = 2;
    assert_eq!([ask(1, red), ask(1, blue), ask(1, red), ask(2, red)], [(0, 1), (20, 2), (99, 2), (0, 2)]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted() {
    let mut world = World::new(Config { prefix_cache_bytes: Some(4 * BLOCK_BYTES), ..config() }, model());
    let cached = [1, 2, 1, 3, 1, 2].map(|topic| world.ask(request(text(topic, 100), 9)).cached_tokens);
    assert_eq!(cached, [0, 0, 99, 0, 99, 0]);
}

#[test]
fn nothing_is_reused_with_the_cache_off_across_salts_or_without_the_logprobs_asked_for() {
    for (prefix_cache_bytes, salt, prompt_logprobs) in [(Some(0), "", None), (None, "other", None), (None, "", Some(0))]
    {
        let mut world = World::new(Config { prefix_cache_bytes, ..config() }, model());
        world.ask(request(text(1, 100), 1));
        let second = Request { prompt_logprobs, cache_salt: salt.into(), ..request(text(1, 100), 1) };
        assert_eq!(world.ask(second).cached_tokens, 0);
        assert_eq!(world.tokens_computed(), 200);
    }
}

#[test]
fn running_streams_share_their_prefix_and_copy_one_block_each() {
    for model in [model(), hybrid(), windowed(100)] {
        let is_plain = model == self::model();
        let mut world =
            World::new(Config { prefill_chunk_size: 512, ..config() }, ModelInfo { max_sequences: 24, ..model });
        for topic in 2..26 {
            world.add(request([text(1, 4000), text(topic, 10)].concat(), 20));
        }
        world.finish();
        assert_eq!(
            Vec::from_iter(world.clients[1..].iter().map(|client| client.usage.cached_tokens)),
            [4000; 23],
            "{:?}",
            world.device.model.kv_cache
        );
        assert_eq!(world.device.touched(LayerGroup::Full), 62 + 24);
        assert!(!is_plain || world.count_actions(|_| true) == 23);
    }
}

#[test]
fn where_two_prompts_part_a_third_can_resume() {
    for model in [hybrid(), windowed(100)] {
        let mut world = World::new(config(), model);
        let cached =
            [2, 3, 4].map(|topic| world.ask(request([text(1, 500), text(topic, 300)].concat(), 5)).cached_tokens);
        assert_eq!(cached, [0, 0, 500]);
    }
}

#[test]
fn the_choices_of_a_question_compute_its_context_once() {
    for (model, prefill_chunk_size) in
        [(model(), 7), (model(), 512), (hybrid(), 7), (hybrid(), 512), (windowed(9), 512)]
    {
        let mut world = World::new(Config { prefill_chunk_size, ..config() }, model);
        let choice =
            |topic| Request { prompt_logprobs: Some(0), ..request([text(1, 40), text(topic, 20)].concat(), 0) };
        (2..6).for_each(|topic| drop(world.try_add_to(0, choice(topic))));
        world.finish();
        // The context's last token is computed again, for the log-probability of the one after it.
        assert_eq!(world.tokens_computed(), 60 + 3 * 21);
        assert_eq!(world.ask(choice(7)).cached_tokens, 39);
    }
}

#[test]
fn logprobs_of_a_prompt_cancelled_in_its_last_step_serve_as_far_as_they_go() {
    let mut world = World::new(config(), model());
    let asking = || Request { prompt_logprobs: Some(0), ..request(text(1, 100), 1) };
    let first = world.add(asking());
    world.steps(2);
    world.cancel(first);
    world.finish();
    assert_eq!(world.ask(asking()).cached_tokens, 64);
}

#[test]
fn a_trimmed_sequence_serves_only_its_first_block_to_a_prompt_that_keeps_another() {
    let mut world = World::new(Config { max_kv_size: Some(128), ..config() }, model());
    let mut ask = |preamble, length| world.ask(request(Prompt { preamble, ..text(1, length).into() }, 1)).cached_tokens;
    assert_eq!([ask(40, 300), ask(10, 400), ask(40, 200)], [0, 64, 64]);
}

#[test]
fn a_failed_step_loses_only_the_blocks_that_it_wrote() {
    let mut world = World::new(Config { prefix_cache_bytes: Some(16 * BLOCK_BYTES), ..config() }, model());
    let first = world.add(request(text(1, 4000), 5));
    world.steps(10);
    world.cancel(first);
    world.fail();
    assert_eq!(world.ask(request(text(1, 4000), 5)).cached_tokens, 576);
}
