//! Why a prompt missed the prefix cache.

use tailrace_scheduler::Config;
use tailrace_types::{MissReason, Request};

use crate::world::{BLOCK_BYTES, World, chat, config, hybrid, model, request, text, windowed};

fn miss(world: &mut World, request: Request) -> Option<(MissReason, usize)> {
    world.ask(request).cache_miss.map(|miss| (miss.reason, miss.at_token))
}

#[test]
fn only_a_new_or_changed_prompt_misses() {
    for model in [model(), hybrid(), windowed(30)] {
        let mut world = World::new(config(), model);
        let mut messages = vec![text(1, 200), text(2, 100)];
        assert_eq!(miss(&mut world, request(chat(&messages), 9)), Some((MissReason::Cold, 0)));
        assert_eq!(miss(&mut world, request(chat(&messages), 9)), None);
        messages.extend([world.last_reply(), text(3, 50)]);
        assert_eq!(miss(&mut world, request(chat(&messages), 9)), None);

        for (message, token, at_token) in [(1, 70, 270), (0, 128, 128), (0, 5, 5)] {
            messages[message][token] = 777;
            assert_eq!(miss(&mut world, request(chat(&messages), 9)), Some((MissReason::Diverged, at_token)));
        }
        let salted = Request { cache_salt: "salt".into(), ..request(chat(&messages), 9) };
        assert_eq!(miss(&mut world, salted), Some((MissReason::Cold, 0)));
    }
}

#[test]
fn a_prefix_that_made_way_for_others_was_evicted() {
    for (model, other, at_token) in [(model(), 180, 192), (model(), 900, 0), (hybrid(), 900, 0), (windowed(30), 900, 0)]
    {
        let mut world = World::new(Config { prefix_cache_bytes: Some(6 * BLOCK_BYTES), ..config() }, model);
        world.ask(request(text(1, 250), 1));
        world.ask(request(text(2, other), 1));
        assert_eq!(miss(&mut world, request(text(1, 250), 1)), Some((MissReason::Evicted, at_token)));
    }
}
