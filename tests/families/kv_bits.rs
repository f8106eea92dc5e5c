//! The 8-bit KV cache, against the references and against itself.

use tailrace_engine::Config;
use tailrace_mlx::Dtype;
use tailrace_runner::Settings;
use tailrace_types::Prompt;

use crate::harness::{Reply, Running, config, each_fixture, plan, portable, request, settings};

/// In log-probability, by the median, since a changed code may flip a router on a few tokens.
const MAX_MEDIAN_ERROR: f32 = 0.05;

fn eight_bits(settings: Settings) -> Settings {
    Settings { kv_bits: Some(8), ..settings }
}

fn median(mut errors: Vec<f32>) -> f32 {
    assert!(errors.iter().all(|error| error.is_finite()));
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

/// How far the likeliest first tokens of one reply are from their logprobs in the other.
fn differences(reply: &Reply, expected: &Reply) -> Vec<f32> {
    let found = |token| reply.top(0).iter().find(|it| it.0 == token).map_or(f32::MIN, |it| it.1);
    expected.top(0)[..5].iter().map(|&(token, logprob)| (found(token) - logprob).abs()).collect()
}

#[test]
fn eight_bits_stay_near_the_reference() {
    each_fixture(|fixture| {
        for (settings, count) in [(settings(), 600), (portable(), 70)] {
            let form = settings.form;
            let reply = Running::new(&fixture.folder, eight_bits(settings)).prompt_logprobs(fixture.tokens(count));
            let errors =
                reply.prompt_logprobs.iter().zip(&fixture.reference.logprobs).map(|(got, wanted)| (got - wanted).abs());
            let error = median(errors.collect());
            assert!(error < MAX_MEDIAN_ERROR, "{form:?} is off by {error}");
        }
    });
}

#[test]
fn eight_bits_work_in_batches_trimmed_and_cached() {
    each_fixture(|fixture| {
        for (settings, lengths) in [(settings(), [30, 100, 300]), (portable(), [9, 30, 80])] {
            let form = settings.form;
            let prompt = |length| Prompt { boundaries: vec![length - 1], ..fixture.tokens(length).into() };
            let requests = || lengths.map(|length| request(prompt(length), 2)).into();
            let start = |settings: Settings| {
                let config = Config { max_kv_size: Some(64), prefix_cache_bytes: Some(1 << 28), ..config(&settings) };
                Running::with(&fixture.folder, config, settings, |runner| runner)
            };
            let exact = start(crate::harness::settings()).ask_all(requests());
            let engine = start(eight_bits(settings));
            for is_cached in [false, true] {
                let mut errors = Vec::new();
                for (reply, exact) in engine.ask_all(requests()).into_iter().zip(&exact) {
                    let reply = reply.unwrap();
                    assert!(!is_cached || reply.usage.trimmed_tokens > 0 || reply.usage.cached_tokens > 0);
                    errors.extend(differences(&reply, exact.as_ref().unwrap()));
                }
                let error = median(errors);
                assert!(error < MAX_MEDIAN_ERROR, "{form:?}, cached {is_cached}: off by {error}");
            }
        }
    });
}

#[test]
fn eight_bits_hold_nearly_twice_the_tokens_of_sixteen() {
    let folder = std::path::Path::new("tests/bench/shapes/qwen3-0.6b");
    let bf16 = Settings { dtype: Some(Dtype::Bf16), memory_limit: Some(4 << 30), ..settings() };
    let [floats, codes] =
        [bf16.clone(), eight_bits(bf16)].map(|settings| plan(folder, &settings).pool_size().full_blocks);
    assert!(floats > 100 && codes as f64 > 1.85 * floats as f64, "{codes} blocks against {floats}");
}
