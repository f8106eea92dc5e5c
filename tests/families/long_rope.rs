//! LongRoPE, whose frequencies depend on the length of the whole sequence.

use tailrace_engine::Config;
use tailrace_runner::Settings;

use crate::harness::{Running, TOLERANCE, assert_top, config, fixture, portable, request, settings};

/// The fixture's `original_max_position_embeddings`.
const ORIGINAL: usize = 32;

fn cached(settings: Settings) -> Running {
    let config = Config { prefix_cache_bytes: Some(1 << 28), ..config(&settings) };
    Running::with(&fixture("phi3").folder, config, settings, |runner| runner)
}

#[test]
fn short_and_long_sequences_share_no_prefix() {
    let fixture = fixture("phi3");
    let engine = cached(settings());
    for (length, cached_tokens) in [(7, 0), (63, 0), (7, 6), (64, 63)] {
        let reply = engine.ask(request(fixture.tokens(length), 1));
        assert_eq!(reply.usage.cached_tokens, cached_tokens);
        assert_top(reply.top(0), &fixture.reference.top[&length], TOLERANCE, &format!("{length} tokens"));
    }
}

#[test]
fn a_reply_that_outgrows_the_original_context_is_computed_again() {
    let fixture = fixture("phi3");
    let fresh = Running::new(&fixture.folder, settings());
    for settings in [settings(), portable()] {
        let lengths = [ORIGINAL - 4, ORIGINAL, 50];
        let replies = cached(settings).ask_all(lengths.map(|length| request(fixture.tokens(length), 8)).into());
        for (length, reply) in lengths.into_iter().zip(replies.into_iter().map(Result::unwrap)) {
            for index in 0..8 {
                let prompt = [&fixture.reference.tokens[..length], &reply.tokens()[..index]].concat();
                let expected = fresh.ask(request(prompt, 1));
                assert_top(
                    reply.top(index),
                    &expected.top(0)[..5],
                    TOLERANCE,
                    &format!("token {index} after {length}"),
                );
            }
        }
    }
}

#[test]
fn a_cap_within_the_original_context_keeps_the_short_frequencies() {
    let fixture = fixture("phi3");
    let capped = Config { max_kv_size: Some(ORIGINAL), ..config(&settings()) };
    let one_layer = fixture.edited(|config| config["num_hidden_layers"] = 1.into());
    let trimmed =
        Running::with(one_layer.path(), capped, settings(), |runner| runner).ask(request(fixture.tokens(90), 1));
    let kept =
        [&fixture.reference.tokens[..4], &fixture.reference.tokens[4 + trimmed.usage.trimmed_tokens..90]].concat();
    trimmed.assert_like(&Running::new(one_layer.path(), settings()).ask(request(kept, 1)), "trimmed");
}
