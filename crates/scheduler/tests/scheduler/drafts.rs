//! Steps that verify drafts. `World` checks that no reply changes.

use tailrace_types::Request;

use crate::world::{BLOCK_BYTES, IsWrong, World, config, hybrid, model, request, text, windowed};

#[test]
fn right_drafts_save_steps_and_wrong_ones_keep_no_blocks() {
    let drafters: [(IsWrong, _, _); 3] = [(|_| false, 80, 20), (|_| true, 0, 100), (|place| place % 4 == 0, 75, 25)];
    for model in [model(), hybrid(), windowed(30)] {
        for (is_wrong, accepted, steps) in drafters {
            let mut world = World::new(config(), model.clone());
            world.look_ahead = false;
            world.wrong_drafts = Some(is_wrong);
            world.add(request(text(1, 28), 101));
            while world.clients[0].reply.tokens.len() < 36 {
                world.step();
            }
            assert!(accepted > 0 || model != self::model() || world.scheduler.stats().kv_cache_bytes == BLOCK_BYTES);
            world.finish();
            let decodes = world.plans.iter().flat_map(|plan| &plan.chunks).filter(|chunk| chunk.start >= 28);
            assert_eq!((world.scheduler.stats().accepted_draft_tokens, decodes.count()), (accepted, steps));
            let usage = world.clients[0].usage;
            let verified = usage.accepted_draft_tokens + usage.rejected_draft_tokens;
            assert_eq!(usage.accepted_draft_tokens as u64, accepted);
            assert_eq!(verified as u64, world.scheduler.stats().draft_tokens);
        }
    }
}

#[test]
fn a_stop_token_among_the_drafts_ends_the_reply_and_spoils_no_later_one() {
    let mut world = World::new(config(), hybrid());
    world.look_ahead = false;
    world.wrong_drafts = Some(|_| false);
    for topic in 1..20 {
        let usage = world.ask(Request { stop_tokens: (0..20).collect(), ..request(text(topic, 30), 500) });
        assert!(usage.completion_tokens < 500);
        let whole = [text(topic, 30), world.clients.last().unwrap().reply.tokens.clone(), vec![400, 401]].concat();
        assert!(world.ask(request(whole, 5)).cached_tokens >= 29);
    }
}

#[test]
fn a_lone_request_outlives_a_failed_step_with_drafts_and_has_no_more() {
    let mut world = World::new(config(), hybrid());
    world.look_ahead = false;
    world.wrong_drafts = Some(|_| false);
    world.add(request(text(1, 28), 60));
    while world.clients[0].reply.tokens.len() < 2 {
        world.step();
    }
    world.glitch = true;
    world.finish();
    assert!(!world.clients[0].failed);
    assert_eq!(world.clients[0].usage.accepted_draft_tokens, 4);
}

#[test]
fn drafts_take_only_the_rows_of_logits_that_sequences_leave() {
    let mut world = World::new(config(), model());
    world.look_ahead = false;
    world.wrong_drafts = Some(|_| true);
    for topic in 0..8 {
        world.add(request(text(topic, 5), 20));
    }
    world.finish();
    let rows = world.plans.iter().map(|plan| plan.chunks.iter().map(|chunk| chunk.sampled_rows()).sum::<usize>());
    assert_eq!(rows.max(), Some(16));
}
