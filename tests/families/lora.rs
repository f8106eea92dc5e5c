//! LoRA adapters, against PEFT and mlx-lm.

use std::{
    cell::Cell,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use serde_json::{Value, json};
use tailrace_engine::{Config, DiskCache};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Adapter, Checkpoint, LoadOptions};
use tailrace_runner::{MemoryPlan, ModelRunner, Settings};
use tailrace_types::{AdapterId, Input, Plan, Prompt, Request};
use tempfile::TempDir;

use crate::{
    decode::{Counted, MAX_ERROR},
    harness::{
        Fixture, Reference, Running, TOLERANCE, assert_close, assert_top, chunked, config, fixture, fixtures_folder,
        portable, read_json, request, settings,
    },
    plans::{chunk, force, logprobs, prefill},
};

/// All of them are for the fixture `llama`.
const LLAMA_ADAPTERS: [&str; 4] = ["llama", "llama-patterns", "llama-biases", "llama-dora"];

fn folder(name: &str) -> PathBuf {
    fixtures_folder().join("adapters").join(name)
}

fn reference(name: &str) -> Reference {
    read_json(&folder(name).join("reference.json"))
}

fn base_of(name: &str) -> PathBuf {
    fixtures_folder().join(read_json::<Value>(&folder(name).join("reference.json"))["base"].as_str().unwrap())
}

fn id(name: &str) -> Option<AdapterId> {
    Some(Adapter::open(&folder(name)).unwrap().id())
}

fn checkpoint(names: &[&str]) -> Checkpoint {
    let adapters = names.iter().map(|name| Arc::new(Adapter::open(&folder(name)).unwrap()));
    Checkpoint::open(&base_of(names[0])).unwrap().with_adapters(adapters.collect())
}

fn start(names: &[&str], settings: Settings) -> Running {
    Running::of(checkpoint(names), config(&settings), None, settings, |runner| runner)
}

fn prompt(name: &str) -> Prompt {
    Prompt { adapter: id(name), ..reference(name).tokens.into() }
}

#[test]
fn every_adapter_matches_the_library_that_made_it() {
    let entries = fs::read_dir(folder("")).unwrap();
    let names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert!(names.len() >= 20);
    for name in &names {
        let reference = reference(name);
        for settings in [settings(), portable()] {
            let what = format!("{name} in the {:?} form", settings.form);
            let engine = start(&[name], settings);
            let worst = assert_close(
                &engine.prompt_logprobs(prompt(name)).prompt_logprobs,
                &reference.logprobs,
                TOLERANCE,
                &what,
            );
            println!("{what}: {worst}");
            let base = engine.prompt_logprobs(reference.tokens.clone()).prompt_logprobs;
            assert!(
                base.iter().zip(&reference.logprobs).any(|(a, b)| (a - b).abs() > 0.2),
                "{what} changes too little"
            );
        }
    }
}

#[test]
fn adapters_and_the_base_model_share_a_batch() {
    let llama = fixture("llama");
    let adapted = LLAMA_ADAPTERS.iter().chain(&["llama"]).map(|name| (prompt(name), reference(name).top[&70].clone()));
    let mut cases: Vec<_> = adapted.collect();
    cases.insert(2, (llama.tokens(63).into(), llama.reference.top[&63].clone()));
    for settings in [settings(), chunked(45), portable()] {
        let what = format!("{:?} in chunks of {}", settings.form, settings.prefill_chunk_size);
        let engine = start(&LLAMA_ADAPTERS, settings);
        let replies = engine.ask_all(cases.iter().map(|(prompt, _)| request(prompt.clone(), 6)).collect());
        for ((prompt, top), reply) in cases.iter().zip(replies.into_iter().map(Result::unwrap)) {
            assert_top(reply.top(0), top, TOLERANCE, &what);
            // Decoding among the others, against a prefill alone.
            let tokens = [prompt.tokens.clone(), reply.tokens()].concat();
            let reread = engine.prompt_logprobs(Prompt { tokens, ..prompt.clone() }).prompt_logprobs;
            let chosen: Vec<f32> = (0..6).map(|index| reply.top(index)[0].1).collect();
            assert_close(&chosen, &reread[prompt.tokens.len() - 1..], TOLERANCE, &what);
        }
    }
}

#[test]
fn adapters_decode_in_bf16_and_in_the_graphs_that_were_captured_while_loading() {
    const LENGTHS: [usize; 3] = [2, 20, 40];
    const STEPS: usize = 6;
    for names in [&["llama-dora", "llama"][..], &["mlx-llama"], &["qwen3_moe"]] {
        let name = names[0];
        let fixture = Fixture { name: name.into(), folder: base_of(name), reference: reference(name) };
        let runner = ModelRunner::load(&checkpoint(names), &Settings { dtype: Some(Dtype::Bf16), ..settings() });
        let forward_passes = Rc::<Cell<usize>>::default();
        let mut runner = runner.unwrap().wrap_model(|model| Box::new(Counted(model, forward_passes.clone())));
        let adapted = Arc::new(Prompt { adapter: id(name), ..Prompt::default() });
        let mut plan = prefill(&runner, &fixture, &LENGTHS);
        for step in 0..=STEPS {
            // The sequence between them is the base model's.
            for index in [0, 2] {
                plan.chunks[index].prompt = adapted.clone();
            }
            let got = logprobs(&force(&mut runner, &fixture, &plan));
            let expected = [0, 2].map(|index| fixture.reference.logprobs[LENGTHS[index] + step - 1]);
            assert_close(&[got[0], got[2]], &expected, MAX_ERROR, name);
            let decode = |(index, length)| chunk(&runner, index, length + step, Input::LastSampled, Vec::new());
            plan = Plan { actions: Vec::new(), chunks: LENGTHS.into_iter().enumerate().map(decode).collect() };
        }
        assert_eq!(forward_passes.get(), if Device::best() == Device::Cuda { 1 } else { 1 + STEPS }, "{name}");
    }
}

#[test]
fn adapted_experts_share_a_batch_but_cannot_be_offloaded() {
    let name = "qwen3_moe";
    let base = fixture(name);
    for settings in [settings(), portable()] {
        let engine = start(&[name], settings);
        let prompts = [base.tokens(7).into(), prompt(name), base.tokens(63).into()];
        let replies = engine.ask_all(prompts.iter().map(|prompt| request(prompt.clone(), 4)).collect());
        let tops = [&base.reference.top[&7], &reference(name).top[&70], &base.reference.top[&63]];
        for ((prompt, top), reply) in prompts.iter().zip(tops).zip(replies.into_iter().map(Result::unwrap)) {
            assert_top(reply.top(0), top, TOLERANCE, name);
            let tokens = [&prompt.tokens, &reply.tokens()[..3]].concat();
            let reread = engine.ask(request(Prompt { tokens, ..prompt.clone() }, 1));
            assert_top(reply.top(3), &reread.top(0)[..5], TOLERANCE, "decoded");
        }
    }
    let offloaded = Settings { load: LoadOptions { expert_slots: Some(2), ..LoadOptions::default() }, ..settings() };
    assert!(load(&base.folder, &folder(name), &offloaded).unwrap_err().contains("offloaded"));
}

#[test]
fn an_adapted_head_follows_each_sampled_row_and_each_prompts_logprobs() {
    let name = "llama-tied-head";
    let base = fixture("llama-tied");
    let scored = |prompt: Prompt| Request { prompt_logprobs: Some(0), ..request(prompt, 1) };
    let engine = start(&[name], settings());
    let replies =
        engine.ask_all(vec![scored(base.tokens(7).into()), scored(prompt(name)), request(base.tokens(63), 1)]);
    let replies: Vec<_> = replies.into_iter().map(Result::unwrap).collect();
    assert_close(&replies[0].prompt_logprobs, &base.reference.logprobs[..6], TOLERANCE, "the base");
    assert_close(&replies[1].prompt_logprobs, &reference(name).logprobs, TOLERANCE, "the adapter");
    assert_top(replies[1].top(0), &reference(name).top[&70], TOLERANCE, "the adapter");
    assert_top(replies[2].top(0), &base.reference.top[&63], TOLERANCE, "the base");
}

#[test]
fn adapters_share_no_prefix_in_memory_or_on_disk() {
    let disk = TempDir::new().unwrap();
    let start = |names: &[&str]| {
        let config = Config { prefix_cache_bytes: Some(1 << 28), ..config(&settings()) };
        let disk = DiskCache::open(disk.path(), 1 << 30, b"a fixture").unwrap();
        Running::of(checkpoint(names), config, Some(disk), settings(), |runner| runner)
    };
    let is_cached = |engine: &Running, name: &str| {
        let reply = engine.ask(request(prompt(name), 1));
        assert_top(reply.top(0), &reference(name).top[&70], TOLERANCE, name);
        reply.usage.cached_tokens > 0
    };
    let engine = start(&LLAMA_ADAPTERS);
    engine.ask(request(reference("llama").tokens, 1));
    assert_eq!(["llama", "llama-dora", "llama"].map(|name| is_cached(&engine, name)), [false, false, true]);
    drop(engine);
    let engine = start(&["llama-biases", "llama-dora"]);
    assert_eq!(["llama-biases", "llama-dora"].map(|name| is_cached(&engine, name)), [false, true]);
}

/// A copy of an adapter with these keys in its config.
fn edited(name: &str, keys: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(folder(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let file = copy.path().join("adapter_config.json");
    let mut config: Value = read_json(&file);
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    fs::write(file, config.to_string()).unwrap();
    copy
}

/// Changes the bytes of its weights' file.
fn patched(copy: TempDir, patch: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let file = copy.path().join("adapter_model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    patch(&mut bytes);
    fs::write(file, bytes).unwrap();
    copy
}

fn renamed(copy: TempDir, from: &str, to: &str) -> TempDir {
    patched(copy, |bytes| {
        let end = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let header = str::from_utf8(&bytes[8..end]).unwrap().replace(from, to);
        bytes.splice(..end, header.len().to_le_bytes().into_iter().chain(header.into_bytes()));
    })
}

#[test]
fn an_adapters_id_is_its_content() {
    let id_of = |copy: TempDir| Some(Adapter::open(copy.path()).unwrap().id());
    assert_eq!(id_of(edited("llama", json!({ "lora_dropout": 0.5 }))), id("llama"));
    assert_ne!(id_of(edited("llama", json!({ "lora_alpha": 4 }))), id("llama"));
    assert_ne!(id_of(patched(edited("llama", json!({})), |bytes| *bytes.last_mut().unwrap() ^= 1)), id("llama"));
}

fn load(base: &Path, adapter: &Path, settings: &Settings) -> Result<(), String> {
    let loaded = Adapter::open(adapter).and_then(|adapter| {
        ModelRunner::load(&Checkpoint::open(base)?.with_adapters(vec![Arc::new(adapter)]), settings)
    });
    loaded.map(drop).map_err(|error| format!("{error:#}"))
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let copy = |name| edited(name, json!({}));
    let options = json!({
        "peft_type": "IA3", "init_lora_weights": "pissa_niter_4", "layer_replication": [[0, 2]], "use_qalora": true,
        "target_parameters": ["conv1d.bias"], "trainable_token_indices": [3], "alora_invocation_tokens": [1],
        "use_bdlora": {}, "rank_pattern": { "q_proj": 3 }, "alpha_pattern": { "(": 1 },
    });
    let by_key = options
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| ("llama", edited("llama", json!({ key: value })), key.as_str()));
    let saved = edited("llama-tied-head", json!({ "modules_to_save": ["lm_head"] }));
    let fill_end = |bytes: &mut Vec<u8>| bytes.iter_mut().rev().take(4).for_each(|byte| *byte = 255);
    let others = [
        ("llama", edited("llama", json!({ "use_dora": true })), "DoRA"),
        ("llama-mlx", edited("mlx-llama", json!({ "fine_tune_type": "full" })), "fine_tune_type"),
        ("llama-tied", renamed(saved, "base_layer.", ""), "modules_to_save"),
        ("llama-tied", renamed(copy("llama-tied-head"), "base_layer.", ""), "lm_head.weight is no LoRA weight"),
        ("llama", renamed(copy("llama"), "lora_A.weight", "lora_embedding_A"), "the embeddings"),
        ("llama", renamed(copy("llama"), "1.mlp.up_proj", "1.mlp.experts.0.up_proj"), "no routed experts"),
        ("gpt_oss", edited("gpt_oss", json!({ "r": 1 })), "experts; was it"),
        ("llama", renamed(copy("llama"), "layers.1.", "layers.2."), "layers.2.mlp.down_proj, but the model has no"),
        ("llama", renamed(copy("llama"), "1.mlp.up_proj.lora_B", "3.mlp.up_proj.lora_B"), "lacks one"),
        ("llama", patched(copy("llama"), fill_end), "NaN"),
        ("llama", patched(copy("llama"), |bytes| bytes.truncate(9000)), "cut short"),
        ("phi3", copy("llama"), "another model"),
        (
            "llama",
            renamed(copy("llama-tied-head"), "self_attn", "audio"),
            "lm_head.base_layer.weight is not the model's",
        ),
        ("deepseek_v3", renamed(copy("deepseek_v3"), "o_proj", "kv_b_proj"), "latent attention"),
    ];
    for (base, adapter, words) in by_key.chain(others) {
        let error = load(&fixture(base).folder, adapter.path(), &settings()).unwrap_err();
        assert!(error.contains(words) && error.contains(adapter.path().to_str().unwrap()), "{words}: {error}");
    }
}

#[test]
fn a_trained_tower_is_refused_unless_the_tower_is_left_out() {
    let adapter = renamed(edited("qwen3_5", json!({})), "language_model.layers.1.mlp", "visual.blocks.9.mlp");
    let base = fixture("qwen3_5").folder;
    assert!(load(&base, adapter.path(), &settings()).unwrap_err().contains("--text-only"));
    let text_only = Settings { load: LoadOptions { text_only: true, ..LoadOptions::default() }, ..settings() };
    assert_eq!(load(&base, adapter.path(), &text_only), Ok(()));
}

#[test]
fn the_memory_plan_counts_adapters_once_each() {
    let plan = |checkpoint: Checkpoint| MemoryPlan::new(&checkpoint, &settings()).unwrap();
    let base = plan(Checkpoint::open(&base_of("llama")).unwrap());
    let adapted = plan(checkpoint(&["llama", "llama"]));
    // Two layers of rank 5 in f32, over the inputs and outputs of their seven matrices.
    assert_eq!(adapted.weights() - base.weights(), 2 * 5 * 4 * (2 * 128 + 2 * 96 + 3 * 192));
    assert!(adapted.scratch > base.scratch);
}
