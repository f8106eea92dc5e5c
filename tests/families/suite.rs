//! What every family gets from the shared layers: chunking, batching, trimming, the prefix cache and the disk cache.

use serde_json::json;
use tailrace_engine::Config;
use tailrace_runner::Settings;
use tailrace_types::{BLOCK_SIZE, Prompt, Request, Sampling};
use tempfile::TempDir;

use crate::harness::{
    Fixture, Reply, Running, TOLERANCE, assert_close, assert_top, chunked, config, each_architecture, each_fixture,
    fixture, plan, portable, request, settings,
};

/// Around 64, where the experts and the kernels change their paths.
const LENGTHS: [usize; 6] = [1, 7, 63, 64, 65, 600];

/// Each prompt, with the reference for the token after it.
fn cases(fixture: &Fixture) -> Vec<(Prompt, &[(u32, f32)])> {
    let texts = LENGTHS.map(|length| (fixture.tokens(length).into(), &fixture.reference.top[&length][..]));
    let image = fixture.reference.image.iter().map(|image| (image.prompt(&fixture.folder), &image.top[..]));
    texts.into_iter().chain(image).collect()
}

fn with_config(fixture: &Fixture, settings: Settings, change: impl FnOnce(Config) -> Config) -> Running {
    Running::with(&fixture.folder, change(config(&settings)), settings, |runner| runner)
}

#[test]
fn chunked_and_batched_equal_whole() {
    each_fixture(|fixture| {
        let cases = cases(fixture);
        let requests = || cases.iter().map(|(prompt, _)| request(prompt.clone(), 4));
        let whole = Running::new(&fixture.folder, settings());
        let alone: Vec<Reply> = requests().map(|request| whole.ask(request)).collect();
        for ((prompt, expected), reply) in cases.iter().zip(&alone) {
            assert_top(reply.top(0), expected, TOLERANCE, &format!("{} tokens whole", prompt.tokens.len()));
        }
        for size in [1, 7, 64] {
            let engine = Running::new(&fixture.folder, chunked(size));
            for (request, whole) in requests().zip(&alone).filter(|(it, _)| size > 1 || it.prompt.tokens.len() < 600) {
                engine
                    .ask(request)
                    .assert_like(whole, &format!("{} tokens in chunks of {size}", whole.usage.prompt_tokens));
            }
        }
        // Stock MLX is slow on a CPU, and `parity` has it prefill the longest prompt.
        for (settings, longest) in
            [(settings(), 600), (chunked(50), 600), (Settings { prefill_chunk_size: 50, ..portable() }, 599)]
        {
            let what = format!("a {:?} batch in chunks of {}", settings.form, settings.prefill_chunk_size);
            let (requests, alone): (Vec<_>, Vec<_>) =
                requests().zip(&alone).filter(|(it, _)| it.prompt.tokens.len() <= longest).unzip();
            let replies = Running::new(&fixture.folder, settings).ask_all(requests);
            replies.into_iter().zip(alone).for_each(|(reply, whole)| reply.unwrap().assert_like(whole, &what));
        }
    });
}

#[test]
fn a_cache_hit_equals_a_cold_run() {
    each_architecture(|fixture| {
        let cold = Running::new(&fixture.folder, settings());
        let warm = with_config(fixture, settings(), |config| Config { prefix_cache_bytes: Some(1 << 28), ..config });
        for (prompt, _) in cases(fixture) {
            let length = prompt.tokens.len();
            let prompt = Prompt { boundaries: (length > 1).then_some(length - 1).into_iter().collect(), ..prompt };
            let first = warm.ask(request(prompt.clone(), 3));
            let again = warm.ask(request(prompt.clone(), 3));
            assert_eq!(again.usage.cached_tokens, length - 1);
            again.assert_like(&cold.ask(request(prompt.clone(), 3)), &format!("{length} tokens again"));

            let next_turn =
                Prompt { tokens: [prompt.tokens.clone(), first.tokens(), vec![5, 6, 7]].concat(), ..prompt };
            let followed = warm.ask(request(next_turn.clone(), 3));
            assert!(followed.usage.cached_tokens >= length, "{:?}", followed.usage);
            followed.assert_like(&cold.ask(request(next_turn, 3)), &format!("the turn after {length} tokens"));
        }
    });
}

#[test]
fn a_prefix_restored_from_disk_matches_the_reference() {
    each_architecture(|fixture| {
        let disk = TempDir::new().unwrap();
        let mut cases = cases(fixture);
        cases.retain(|(prompt, _)| prompt.tokens.len() > BLOCK_SIZE);
        cases.iter_mut().for_each(|(prompt, _)| prompt.boundaries = vec![prompt.tokens.len() - 1]);
        let requests = || cases.iter().map(|(prompt, _)| request(prompt.clone(), 3));
        let writer = Running::on_disk(&fixture.folder, settings(), disk.path());
        let cold: Vec<Reply> = requests().map(|request| writer.ask(request)).collect();
        drop(writer);
        for settings in [settings(), portable()] {
            let what = format!("restored in the {:?} form", settings.form);
            let replies = Running::on_disk(&fixture.folder, settings, disk.path()).ask_all(requests().collect());
            for ((reply, cold), (prompt, expected)) in replies.into_iter().zip(&cold).zip(&cases) {
                let reply = reply.unwrap();
                assert!(reply.usage.cached_tokens + BLOCK_SIZE >= prompt.tokens.len(), "{what}: {:?}", reply.usage);
                assert_top(reply.top(0), expected, TOLERANCE, &what);
                reply.assert_like(cold, &what);
            }
        }
    });
}

/// Their tables hold the same blocks, which a step reads once for all of them.
#[test]
fn streams_on_a_shared_prefix_each_equal_their_run_alone() {
    each_architecture(|fixture| {
        let cold = Running::new(&fixture.folder, settings());
        let warm = with_config(fixture, settings(), |config| Config { prefix_cache_bytes: Some(1 << 28), ..config });
        let numbered = |index: u32| {
            let tokens = [fixture.tokens(300), (0..=7 * index).map(|at| 10 + index + at).collect()].concat();
            request(Prompt { boundaries: vec![300], ..tokens.into() }, 4)
        };
        warm.ask(numbered(5));
        for (index, reply) in (0..).zip(warm.ask_all((0..4).map(numbered).collect())) {
            let reply = reply.unwrap();
            assert_eq!(reply.usage.cached_tokens, 300);
            reply.assert_like(&cold.ask(numbered(index)), &format!("stream {index}"));
        }
    });
}

#[test]
fn trimming_is_the_same_in_any_chunks_batch_and_form() {
    each_architecture(|fixture| {
        let capped = |settings| with_config(fixture, settings, |config| Config { max_kv_size: Some(64), ..config });
        let cases = cases(fixture);
        let requests = |longest: usize| {
            cases.iter().filter(move |it| it.0.tokens.len() <= longest).map(|it| request(it.0.clone(), 4))
        };
        let engine = capped(settings());
        let alone: Vec<Reply> = requests(600).map(|request| engine.ask(request)).collect();
        for ((prompt, expected), reply) in cases.iter().zip(&alone) {
            let length = prompt.tokens.len();
            let trimmed = reply.usage.trimmed_tokens;
            assert!((length + 3 - trimmed <= 64) && (trimmed == 0) == (length + 3 <= 64), "{:?}", reply.usage);
            if length <= 64 {
                assert_top(reply.top(0), expected, TOLERANCE, "under the cap");
            }
        }
        for (settings, longest) in [(chunked(5), 600), (portable(), 599)] {
            let what = format!("trimmed in a {:?} batch", settings.form);
            let expected = alone.iter().filter(|reply| reply.usage.prompt_tokens <= longest);
            let replies = capped(settings).ask_all(requests(longest).collect());
            replies.into_iter().zip(expected).for_each(|(reply, alone)| reply.unwrap().assert_like(alone, &what));
        }
    });
}

/// The first layer's entries depend on nothing but their own token and position. So with one layer, a trimmed cache
/// must equal a fresh one over the tokens that were kept: a reference that shares no code with trimming.
#[test]
fn a_trimmed_layer_equals_a_fresh_one_over_the_kept_tokens() {
    let dense = ["llama", "qwen3", "mistral", "stablelm", "hunyuan_v1_dense", "qwen4"];
    for name in dense.into_iter().chain(["phimoe", "deepseek_v3", "mistral4"]) {
        let original = fixture(name);
        let one_layer = original.edited(|config| {
            let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
            text["num_hidden_layers"] = json!(1);
        });
        let capped = Config { max_kv_size: Some(200), ..config(&settings()) };
        let trimmed = Running::with(one_layer.path(), capped, settings(), |runner| runner)
            .ask(request(Prompt { preamble: 30, ..original.tokens(600).into() }, 1));
        let kept = [&original.reference.tokens[..30], &original.reference.tokens[30 + trimmed.usage.trimmed_tokens..]]
            .concat();
        assert!(kept.len() <= 200);
        trimmed.assert_like(&Running::new(one_layer.path(), settings()).ask(request(kept, 1)), name);
    }
}

#[test]
fn staggered_requests_with_seeds_penalties_and_images_each_equal_their_run_alone() {
    let fixture = fixture("idefics3");
    let image = fixture.reference.image.as_ref().unwrap().prompt(&fixture.folder);
    let numbered = |index: usize| {
        let prompt = if index.is_multiple_of(4) {
            image.clone()
        } else {
            fixture.reference.tokens[index..][..20 * index].to_vec().into()
        };
        let sampling = Sampling {
            temperature: (index % 3) as f32 * 0.6,
            top_p: 0.9,
            frequency_penalty: (index % 2) as f32,
            repetition_penalty: 1.0 + (index % 5) as f32 / 10.0,
            seed: index as u64,
            ..Sampling::default()
        };
        Request { sampling, ..request(prompt, 10 + index) }
    };
    let engine = Running::new(&fixture.folder, chunked(48));
    for (index, together) in engine.ask_all((0..16).map(numbered).collect()).into_iter().enumerate() {
        assert_eq!(together.unwrap().tokens(), engine.ask(numbered(index)).tokens(), "request {index}");
    }
}

#[test]
fn preempted_requests_resume_as_if_nothing_had_happened() {
    let fixture = fixture("llama");
    let roomy = Running::new(&fixture.folder, settings());
    let plan = plan(&fixture.folder, &settings());
    let limit = plan.total(plan.demand.sequence_bytes(1100));
    let tight = Running::new(&fixture.folder, Settings { memory_limit: Some(limit), ..settings() });
    let numbered = |index: usize| request(fixture.reference.tokens[index * 50..][..240].to_vec(), 40);
    for (index, reply) in tight.ask_all((0..4).map(numbered).collect()).into_iter().enumerate() {
        reply.unwrap().assert_like(&roomy.ask(numbered(index)), "under pressure");
    }
    assert!(tight.0.stats().preemptions > 0);
}

#[test]
fn prompt_logprobs_do_not_depend_on_the_chunks() {
    let fixture = fixture("llama");
    let reply = Running::new(&fixture.folder, chunked(37)).prompt_logprobs(fixture.tokens(600));
    assert_close(&reply.prompt_logprobs, &fixture.reference.logprobs, TOLERANCE, "chunked logprobs");
}
