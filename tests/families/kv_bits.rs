//! The 8-bit KV cache, against the references and against the cache in f32.

use std::path::Path;

use tailrace_engine::Config;
use tailrace_mlx::Dtype;
use tailrace_models::Checkpoint;
use tailrace_ops::RouterTap;
use tailrace_runner::{MemoryPlan, Settings};
use tailrace_types::Prompt;

use crate::harness::{
    Fixture, Running, assert_close, assert_top, config, each_architecture, each_fixture, fixture, portable, request,
    settings,
};

/// In log-probability, for every token.
const MAX_ERROR: f32 = 0.3;

fn eight_bits(settings: Settings) -> Settings {
    Settings { kv_bits: Some(8), ..settings }
}

/// A changed code may tip a router's near-tie, so the run in f32 records its routes and the others follow them.
fn tapped(fixture: &Fixture, config: Config, settings: Settings, tap: &RouterTap) -> Running {
    let tap = tap.clone();
    Running::with(&fixture.folder, config, settings, move |runner| {
        runner.ops().tap_routers(tap);
        runner
    })
}

#[test]
fn eight_bits_stay_near_the_reference() {
    each_fixture(|fixture| {
        if fixture.is_very_sparse() {
            return;
        }
        let tap = RouterTap::default();
        let logprobs = |settings: Settings, count| {
            tapped(fixture, config(&settings), settings, &tap).prompt_logprobs(fixture.tokens(count)).prompt_logprobs
        };
        logprobs(settings(), 200);
        tap.pin();
        for (settings, count) in [(settings(), 200), (portable(), 70)] {
            let what = format!("{:?}", settings.form);
            let quantised = logprobs(eight_bits(settings), count);
            let worst = assert_close(&quantised, &fixture.reference.logprobs[..count - 1], MAX_ERROR, &what);
            assert!(worst > 1e-3, "{what} did not quantise");
        }
    });
}

#[test]
fn eight_bits_work_in_batches_trimmed_and_cached() {
    each_architecture(|fixture| {
        if fixture.is_very_sparse() {
            return;
        }
        let tap = RouterTap::default();
        let start = |settings: Settings| {
            let config = Config { max_kv_size: Some(72), prefix_cache_bytes: Some(1 << 28), ..config(&settings) };
            tapped(fixture, config, settings, &tap)
        };
        let prompt = |length| Prompt { boundaries: vec![length - 1], ..fixture.tokens(length).into() };
        let requests = || [9, 67, 85].map(|length| request(prompt(length), 1)).into();
        let exact: Vec<_> = start(settings()).ask_all(requests()).into_iter().map(Result::unwrap).collect();
        assert!(exact[2].usage.trimmed_tokens > 0);
        tap.pin();
        for settings in [settings(), portable()] {
            let what = format!("{:?}", settings.form);
            let engine = start(eight_bits(settings));
            for is_cached in [false, true] {
                for (reply, exact) in engine.ask_all(requests()).into_iter().zip(&exact) {
                    let reply = reply.unwrap();
                    assert!(!is_cached || reply.usage.cached_tokens > 0, "{what}: {:?}", reply.usage);
                    assert_top(reply.top(0), &exact.top(0)[..5], MAX_ERROR, &format!("{what}: {:?}", reply.usage));
                }
            }
        }
    });
}

#[test]
fn eight_bits_hold_nearly_twice_the_tokens_of_sixteen() {
    let checkpoint = Checkpoint::random(Path::new("tests/bench/shapes/qwen3-0.6b")).unwrap();
    let bf16 = Settings { dtype: Some(Dtype::Bf16), memory_limit: Some(4 << 30), ..settings() };
    let blocks = |settings| MemoryPlan::new(&checkpoint, &settings).unwrap().pool_size().full_blocks;
    let [floats, codes] = [bf16.clone(), eight_bits(bf16)].map(blocks);
    assert!(floats > 100 && codes as f64 > 1.85 * floats as f64, "{codes} blocks against {floats}");
}

/// By the median, since rounding changes a few tokens' selections.
#[test]
fn an_indexer_chooses_well_from_eight_bits() {
    let fixture = fixture("qwen4");
    for settings in [settings(), portable()] {
        let reply = Running::new(&fixture.folder, eight_bits(settings)).prompt_logprobs(fixture.tokens(200));
        let errors = reply.prompt_logprobs.iter().zip(&fixture.reference.logprobs).map(|(a, b)| (a - b).abs());
        assert!(errors.filter(|&error| error < 0.05).count() > 100);
    }
}
