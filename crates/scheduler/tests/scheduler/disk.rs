//! What the disk cache saves. `World` checks that every restored prefix gives the reply of a cold run.

use tailrace_scheduler::Config;
use tailrace_types::{Action, Prompt, Request};

use crate::world::{World, chat, config, hybrid, model, request, text, tile, windowed};

#[test]
fn a_chat_goes_on_after_each_restart() {
    let models = [model(), hybrid(), windowed(30), windowed(100)];
    for (model, max_kv_size) in models.into_iter().flat_map(|model| [(model.clone(), None), (model, Some(128))]) {
        let mut world = World::new(Config { max_kv_size, ..config() }, model);
        world.restart();
        let mut messages = vec![text(1, 40), text(2, 100)];
        let mut usage = world.ask(request(chat(&messages), 60));
        for turn in 3..6 {
            world.restart();
            messages.extend([world.last_reply(), text(turn, 100)]);
            let computed_before = usage.prompt_tokens + usage.completion_tokens - 1;
            usage = world.ask(request(chat(&messages), 60));
            assert_eq!(usage.cached_tokens, computed_before, "{:?} {max_kv_size:?}", world.device.model.kv_cache);
        }
        world.restart();
        let again = world.ask(request(chat(&messages), 60));
        assert!(again.cached_tokens >= usage.prompt_tokens - 3 && again.cache_miss.is_none(), "{again:?}");
        world.restart();
        assert_eq!(world.ask(request(chat(&[text(1, 40), text(11, 50)]), 5)).cached_tokens, 40);
        assert_eq!(world.ask(Request { cache_salt: "salt".into(), ..request(chat(&messages), 5) }).cached_tokens, 0);
    }
}

#[test]
fn a_shared_prefix_is_written_and_read_once_while_a_stream_goes_on() {
    let mut world = World::new(config(), model());
    let ask_all = |world: &mut World, topics: [u64; 4]| {
        topics.map(|topic| world.add(request([text(1, 640), text(topic, 1)].concat(), 1)))
    };
    world.restart();
    ask_all(&mut world, [2, 3, 4, 5]);
    world.finish();
    assert_eq!(world.disk.as_ref().unwrap().writes, 10 + 4);

    world.restart();
    world.disk_speed = 1;
    let stream = world.add(request(text(9, 1), 99));
    world.steps(2);
    let ids = ask_all(&mut world, [6, 7, 8, 9]);
    for step in 1..20 {
        assert_eq!(world.clients[stream].reply.tokens.len(), step);
        world.step();
    }
    world.finish();
    assert_eq!(ids.map(|id| world.clients[id].usage.cached_tokens), [640; 4]);
    assert_eq!(world.disk.unwrap().reads, 10);
}

#[test]
fn a_restored_image_is_not_encoded() {
    let mut world = World::new(config(), model());
    let mut ask = |colour| {
        world.restart();
        let cached = world
            .ask(request(Prompt { tiles: vec![tile(colour, Some(70..90))], ..text(1, 100).into() }, 5))
            .cached_tokens;
        (cached, world.count_actions(|action| matches!(action, Action::Encode { .. })))
    };
    assert_eq!([ask(1), ask(1), ask(2)], [(0, 1), (99, 1), (64, 2)]);
}

#[test]
fn a_damaged_file_costs_only_what_follows_it_and_is_written_again() {
    let mut hits = Vec::new();
    for file in 0..5 {
        let mut world = World::new(config(), model());
        world.restart();
        world.ask(request(text(1, 257), 1));
        world.disk.as_mut().unwrap().damage(file);
        world.restart();
        hits.push(world.ask(request(text(1, 257), 1)).cached_tokens);
        world.restart();
        assert_eq!(world.ask(request(text(1, 257), 1)).cached_tokens, 256);
    }
    hits.sort_unstable();
    assert_eq!(hits, [0, 64, 128, 192, 256]);
}
