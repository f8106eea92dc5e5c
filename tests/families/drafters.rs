//! Draft models and multi-token prediction heads guess what their references do, and change no reply.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc, thread, time::Duration};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailrace_engine::{Config, DraftRow, Runner, SampleRow};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, LanguageModel, LoadOptions, ModelSpec, MtpHead, dry_run, export};
use tailrace_ops::{Batch, Form, HiddenStates, Ops};
use tailrace_runner::{DrafterKind, ModelRunner, Settings, Speculation};
use tailrace_types::{Chunk, Input, Plan, Request, Sampling, TokenId};
use tempfile::TempDir;

use crate::{
    harness::{
        Fixture, Running, TOLERANCE, assert_close, config, fixture, fixtures_folder, penalized, plan, portable,
        read_json, request, settings,
    },
    plans::{allowing_only, chunk, force, load, prefill},
};

const HEADS: [&str; 6] = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5_moe", "qwen3_5_text", "qwen3_next"];
const DEPTH: usize = 3;

#[derive(Deserialize)]
struct HeadReference {
    /// The prefix of a layer's tensors, and the one that the head's copy of them has.
    block: [String; 2],
    guesses: BTreeMap<usize, Vec<f32>>,
}

/// A copy of a fixture with its head. The folder lasts as long as the last value.
fn with_head(name: &str) -> (Fixture, HeadReference, TempDir) {
    let source = fixtures_folder().join("mtp").join(name);
    let reference: HeadReference = read_json(&source.join("reference.json"));
    let fixture = fixture(name);
    let copy = fixture.edited(|_| {});
    let single = copy.path().join("model.safetensors");
    let bytes = fs::read(&single).unwrap();
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let mut entries: Map<String, Value> = serde_json::from_slice(header).unwrap();
    let [layer, block] = &reference.block;
    for (name, entry) in entries.clone() {
        entries.extend(name.strip_prefix(layer).map(|rest| (format!("{block}{rest}"), entry)));
    }
    let header = json!(entries).to_string();
    let body = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    fs::write(copy.path().join("body.safetensors"), body).unwrap();
    fs::copy(source.join("model.safetensors"), copy.path().join("head.safetensors")).unwrap();
    fs::remove_file(single).unwrap();
    (Fixture { folder: copy.path().into(), ..fixture }, reference, copy)
}

fn auto(settings: Settings) -> Settings {
    Settings { speculation: Speculation::Auto, ..settings }
}

fn drafted_by(folder: &Path, settings: Settings) -> Settings {
    Settings { speculation: Speculation::DraftModel(Arc::new(Checkpoint::open(folder).unwrap())), ..settings }
}

/// For sequences that have computed this many of the reference's tokens, the logprobs that the drafter gives to those
/// after the next, one pass at a time.
fn guess(runner: &mut ModelRunner, fixture: &Fixture, starts: &[usize]) -> Vec<Vec<f32>> {
    let tokens = &fixture.reference.tokens;
    let sampling = Sampling::default();
    let mut logprobs = vec![Vec::new(); starts.len()];
    for depth in 0..DEPTH {
        let of_sequence = |(index, &start): (usize, &usize)| {
            let drafts = tokens[start + 1..][..depth].to_vec();
            (chunk(runner, index, start, Input::LastSampled, drafts), allowing_only(tokens[start + 1 + depth]))
        };
        let chunks: Vec<(Chunk, _)> = starts.iter().enumerate().map(of_sequence).collect();
        let rows = chunks.iter().map(|(chunk, mask)| {
            let (prompt, generated) = tokens[..chunk.start + 1 + depth].split_at(1);
            DraftRow {
                chunk,
                next: SampleRow { sampling: &sampling, prompt, generated, allowed: Some(mask), logprobs: Some(0) },
            }
        });
        for (own, sampled) in logprobs.iter_mut().zip(runner.draft(&rows.collect::<Vec<_>>()).unwrap()) {
            own.push(sampled.unwrap().logprobs.unwrap().chosen);
        }
    }
    logprobs
}

/// Two sequences cross into a new block by steps that accept some drafts, none or all.
fn guesses_as(fixture: &Fixture, settings: &Settings, expected: impl Fn(usize) -> Vec<f32>) {
    let tokens = &fixture.reference.tokens;
    let mut runner = load(fixture, settings);
    let mut starts = [58, 61];
    let mut first = prefill(&runner, fixture, &[30, 40]);
    for chunk in &mut first.chunks {
        chunk.sample = false;
        chunk.prompt = Arc::new(tokens.clone().into());
    }
    force(&mut runner, fixture, &first);
    let rest = |(index, from): (usize, usize)| {
        chunk(&runner, index, from, Input::Tokens(tokens[from..starts[index]].into()), Vec::new())
    };
    let second = Plan { actions: Vec::new(), chunks: [(0, 30), (1, 40)].map(rest).into() };
    force(&mut runner, fixture, &second);
    for accepted in [[1, 0], [3, 2], [0, 3], [0, 0]] {
        for (logprobs, start) in guess(&mut runner, fixture, &starts).iter().zip(starts) {
            assert_close(logprobs, &expected(start), TOLERANCE, &format!("{} after {start} tokens", fixture.name));
        }
        let verify = |index: usize| {
            let spoil = |(place, token): (usize, &TokenId)| token ^ TokenId::from(place == accepted[index]);
            let drafts = tokens[starts[index] + 1..][..DEPTH].iter().enumerate().map(spoil).collect();
            chunk(&runner, index, starts[index], Input::LastSampled, drafts)
        };
        let step = Plan { actions: Vec::new(), chunks: [0, 1].map(verify).into() };
        force(&mut runner, fixture, &step);
        starts = [0, 1].map(|index| starts[index] + 1 + accepted[index]);
    }
}

#[test]
fn a_head_guesses_as_in_transformers() {
    for name in HEADS {
        let (fixture, reference, _folder) = with_head(name);
        for settings in [settings(), portable()] {
            guesses_as(&fixture, &auto(settings), |start| reference.guesses[&start].clone());
        }
    }
}

/// With full attention, windows, latents and recurrent states, for a target that has none of the last three.
#[test]
fn a_draft_model_guesses_as_it_would_answer() {
    for (name, settings) in [
        ("llama", portable()),
        ("gemma3_text", settings()),
        ("deepseek_v3", settings()),
        ("qwen3_5_text", settings()),
        ("granitemoehybrid", portable()),
    ] {
        let draft = fixture(name);
        let settings = drafted_by(&draft.folder, settings);
        let logprobs = draft.reference.logprobs.clone();
        guesses_as(&Fixture { folder: fixture("qwen3").folder, ..draft }, &settings, |start| {
            logprobs[start..][..DEPTH].into()
        });
    }
}

/// A step that is captured or launched op by op calls its ops, and of these models only the head has no recurrent one.
#[test]
fn on_cuda_drafting_verifying_and_committing_only_replay_graphs_from_the_start() {
    if Device::best() != Device::Cuda {
        return;
    }
    let (fixture, _, _folder) = with_head("qwen3_5_text");
    let tokens = &fixture.reference.tokens;
    for settings in [auto(settings()), drafted_by(&fixture.folder, settings())] {
        let mut runner = load(&fixture, &settings);
        let mut starts = [3, 4];
        let first = prefill(&runner, &fixture, &starts);
        force(&mut runner, &fixture, &first);
        assert!(runner.ops().take_times().ops.contains_key("gated_delta"));
        for drafts in [[0, 0], [2, 0], [3, 4]] {
            guess(&mut runner, &fixture, &starts);
            let verify = |index: usize| {
                let drafts = tokens[starts[index] + 1..][..drafts[index]].to_vec();
                chunk(&runner, index, starts[index], Input::LastSampled, drafts)
            };
            let step = Plan { actions: Vec::new(), chunks: [0, 1].map(verify).into() };
            force(&mut runner, &fixture, &step);
            starts = [0, 1].map(|index| starts[index] + 1 + drafts[index]);
        }
        assert!(!runner.ops().take_times().ops.contains_key("gated_delta"));
    }
}

/// Makes any drafter seem cheap.
struct Slow(Box<dyn LanguageModel>);

impl LanguageModel for Slow {
    fn spec(&self) -> &ModelSpec {
        self.0.spec()
    }

    fn embed(&self, ops: &Ops, batch: &Batch<'_>) -> HiddenStates {
        thread::sleep(Duration::from_millis(5));
        self.0.embed(ops, batch)
    }

    fn forward(&self, ops: &Ops, x: HiddenStates, batch: &mut Batch<'_>, logit_rows: Option<&[usize]>) -> HiddenStates {
        self.0.forward(ops, x, batch, logit_rows)
    }

    fn logits(&self, ops: &Ops, hidden: &HiddenStates) -> HiddenStates {
        self.0.logits(ops, hidden)
    }

    fn mtp_head(&self) -> Option<&MtpHead> {
        self.0.mtp_head()
    }
}

/// Two sampled replies on a shared prefix, then one after an image if the model takes them. Returns how many drafts
/// were accepted, and how many verified.
fn changes_no_reply(fixture: &Fixture, drafting: Settings, max_kv_size: Option<usize>) -> (u64, u64) {
    let start = |settings: Settings| {
        let config = Config { max_kv_size, prefix_cache_bytes: None, ..config(&settings) };
        Running::with(&fixture.folder, config, settings, |runner| runner.wrap_model(|model| Box::new(Slow(model))))
    };
    let replies = |engine: &Running| {
        let sampled =
            |prompt, seed| Request { sampling: Sampling { seed, ..penalized() }, prompt, ..request(vec![], 30) };
        let text = |length| Arc::new(fixture.tokens(length).into());
        let mut replies = engine.ask_all(vec![sampled(text(110), 1), sampled(text(120), 2)]);
        let image = fixture.reference.image.as_ref().map(|case| sampled(Arc::new(case.prompt(&fixture.folder)), 3));
        replies.extend(image.map(|request| Ok(engine.ask(request))));
        replies.into_iter().map(|reply| reply.unwrap().tokens()).collect::<Vec<_>>()
    };
    let plain = replies(&start(Settings { speculation: Speculation::Off, ..drafting.clone() }));
    let engine = start(drafting);
    assert_eq!(replies(&engine), plain, "{}", fixture.name);
    (engine.0.stats().accepted_draft_tokens, engine.0.stats().draft_tokens)
}

#[test]
fn a_model_that_drafts_for_itself_has_its_own_noise_and_penalties_and_is_right() {
    for name in ["llama", "qwen3_5_text"] {
        let fixture = fixture(name);
        let (accepted, verified) = changes_no_reply(&fixture, drafted_by(&fixture.folder, settings()), None);
        // The odd draft comes from lookup, and is wrong.
        assert!(2 * accepted > verified, "{name}: {accepted} of {verified} drafts were right");
    }
}

#[test]
fn drafters_change_no_reply_with_trims_images_or_offloaded_experts() {
    let offloaded = Settings { load: LoadOptions { expert_slots: Some(2), ..LoadOptions::default() }, ..settings() };
    let (with_head, _, _folder) = with_head("qwen3_5_moe");
    let draft = fixture("qwen3").folder;
    for (fixture, settings) in [
        (&with_head, auto(settings())),
        (&with_head, drafted_by(&draft, offloaded)),
        (&fixture("gemma3"), drafted_by(&draft, settings())),
    ] {
        assert!(changes_no_reply(fixture, settings, Some(128)).1 > 0);
    }
}

#[test]
fn a_head_is_planned_for_and_left_out_where_memory_is_short_or_it_is_incomplete() {
    let (whole, _, _folder) = with_head("deepseek_v3");
    let without = plan(&whole.folder, &Settings { speculation: Speculation::Off, ..auto(settings()) });
    let runner = load(&whole, &auto(settings()));
    let with = runner.plan();
    assert_eq!(with.drafter.kind, DrafterKind::Head);
    assert_eq!(runner.loaded().footprint.skipped, []);
    assert_eq!(with.weights(), runner.loaded().footprint.weights(None));
    assert_eq!(runner.info().kv_cache, runner.kv_cache().spec());
    assert!(with.weights() > without.weights());

    let tight = Settings { memory_limit: without.limit_for(1, 256), ..auto(settings()) };
    assert_eq!(plan(&whole.folder, &tight).drafter.kind, DrafterKind::Lookup);
    assert_eq!(plan(&fixture("qwen3_5").folder, &auto(settings())).drafter.kind, DrafterKind::Lookup);
}

#[test]
fn a_converted_copy_keeps_its_head() {
    for name in ["qwen3_5_moe", "glm4_moe"] {
        let (_, _, source) = with_head(name);
        let ops = Ops::new(Device::Cpu, Form::Portable, Dtype::Bf16, 1);
        let copy = TempDir::new().unwrap();
        export(&Checkpoint::open(source.path()).unwrap(), &ops, 4).unwrap().write(copy.path(), &|_| {}).unwrap();
        let options = LoadOptions { mtp_head: true, text_only: true, ..LoadOptions::default() };
        let loaded = dry_run(&Checkpoint::open(copy.path()).unwrap(), &ops, &options).unwrap();
        assert!(loaded.model.mtp_head().is_some() && loaded.footprint.unexplained.is_empty(), "{name}");
    }
}
