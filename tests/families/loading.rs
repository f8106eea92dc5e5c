//! Checkpoints as they really arrive, broken ones too, and the memory that loading takes.

use std::{fs, path::Path};

use serde_json::{Map, Value, json};
use tailrace_engine::Runner;
use tailrace_mlx::Dtype;
use tailrace_models::{Checkpoint, LoadOptions};
use tailrace_ops::Form;
use tailrace_prompt::{Chat, Detail, Image, Limit, Message, Options, Part, Processor};
use tailrace_runner::{ModelRunner, Settings};

use crate::harness::{
    Running, TOLERANCE, assert_close, chunked, each_fixture, fixture, fixtures_folder, plan, request, settings,
};

#[test]
fn without_bf16_a_model_runs_in_f16_unless_that_overflows() {
    for (name, dtype) in [("qwen3", Dtype::F16), ("gemma3_text", Dtype::F32)] {
        let checkpoint = Checkpoint::open(&fixture(name).folder).unwrap();
        assert_eq!([checkpoint.dtype(), checkpoint.dtype_without_bf16()], [Dtype::Bf16, dtype], "{name}");
    }
}

pub fn assert_refused(folder: &Path, words: &[&str]) {
    let error =
        Checkpoint::open(folder).and_then(|checkpoint| ModelRunner::load(&checkpoint, &settings())).err().unwrap();
    assert!(words.iter().all(|word| format!("{error:#}").contains(word)), "{error:#} should say {words:?}");
}

pub fn assert_still_right(name: &str, folder: &Path) {
    let fixture = fixture(name);
    let reply = Running::new(folder, settings()).prompt_logprobs(fixture.tokens(50));
    assert_close(&reply.prompt_logprobs, &fixture.reference.logprobs[..49], TOLERANCE, name);
}

/// Rewrites the header of the folder's one safetensors file.
pub fn edit_header(folder: &Path, edit: impl FnOnce(&mut Map<String, Value>)) {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header = serde_json::from_slice(&bytes[8..end]).unwrap();
    edit(&mut header);
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(
        folder.join("model.safetensors"),
        [&(header.len() as u64).to_le_bytes(), &header[..], &bytes[end..]].concat(),
    )
    .unwrap();
}

#[test]
fn every_tensor_is_used_or_ignored_on_purpose() {
    each_fixture(|fixture| {
        let unexplained = plan(&fixture.folder, &settings()).footprint.unexplained;
        assert!(unexplained.is_empty(), "{unexplained:?}");
    });
    let shortened = fixture("qwen3").edited(|config| config["num_hidden_layers"] = json!(1));
    assert!(
        plan(shortened.path(), &settings()).footprint.unexplained.contains(&"model.layers.1.mlp.up_proj.weight".into())
    );
}

#[test]
fn a_wrong_config_is_refused_by_name() {
    let cases: [(&str, Value, &[&str]); 8] = [
        ("model_type", json!("gpt2"), &["gpt2", "supported", "qwen3_moe"]),
        ("rope_scaling", json!({"rope_type": "spiral"}), &["spiral", "yarn"]),
        ("quantization", json!({"bits": 4, "group_size": 32, "mode": "mxfp8"}), &["mxfp8", "affine"]),
        ("quantization_config", json!({"quant_method": "hqq"}), &["hqq", "FP8"]),
        ("hidden_size", json!("wide"), &["hidden_size"]),
        ("num_attention_heads", json!(0), &["num_attention_heads"]),
        ("intermediate_size", json!(96), &["mlp.gate_proj", "[128", "[96"]),
        ("hidden_act", json!("relu2"), &["relu2"]),
    ];
    for (key, value, words) in cases {
        assert_refused(fixture("llama").edited(|config| config[key] = value).path(), words);
    }
}

#[test]
fn what_a_family_does_not_implement_is_refused_by_name() {
    let cases = [
        ("llama4_text", "num_experts_per_tok", json!(2)),
        ("nemotron_h", "mamba_hidden_act", json!("gelu")),
        ("jamba", "hidden_act", json!("gelu")),
        ("glm4_moe_lite", "mlp_layer_types", json!(["dense"])),
        ("smollm3", "no_rope_layers", json!([1])),
    ];
    for (name, key, value) in cases {
        assert_refused(fixture(name).edited(|config| config[key] = value).path(), &[key]);
    }
    let cases = [
        ("use_bidirectional_attention", json!("all")),
        ("num_kv_shared_layers", json!(3)),
        ("per_layer_config", json!({"1": {"sliding_window": 4}})),
    ];
    for (key, value) in cases {
        assert_refused(fixture("gemma4-e").edited(|config| config["text_config"][key] = value).path(), &[key]);
    }
}

#[test]
fn a_soft_cap_is_planned_as_a_second_array_of_logits() {
    let capped = fixture("gemma4");
    let uncapped = capped.edited(|config| config["text_config"]["final_logit_softcapping"] = Value::Null);
    let extra = plan(&capped.folder, &settings()).scratch - plan(uncapped.path(), &settings()).scratch;
    let row = 320 * Dtype::F32.size();
    assert!(extra >= 16 * row && extra.is_multiple_of(row), "{extra} bytes for 16 sequences");
}

#[test]
fn a_pixel_budget_scales_an_image_down_and_shrinks_the_scratch() {
    let fixture = fixture("qwen3_vl");
    let image_pixel_budget = Some(1024);
    let processor = Processor::load(&fixture.folder, &Options { image_pixel_budget, ..Options::default() }).unwrap();
    let bytes = fs::read(fixtures_folder().join("images/house-512x512.png")).unwrap().into();
    let content = vec![Part::Image(Image { bytes, detail: Detail::High })];
    let chat = Chat { messages: vec![Message { content, ..Message::default() }], ..Chat::default() };
    let prompt = processor.prepare(&chat, Limit::default()).unwrap().prompt;
    assert_eq!((prompt.tiles[0].width, prompt.tiles[0].height), (32, 32));

    let budgeted = Settings { load: LoadOptions { image_pixel_budget, ..LoadOptions::default() }, ..chunked(16) };
    assert!(plan(&fixture.folder, &budgeted).scratch < plan(&fixture.folder, &chunked(16)).scratch);
    assert_eq!(Running::new(&fixture.folder, budgeted).ask(request(prompt, 1)).sampled.len(), 1);
}

#[test]
fn a_config_from_windows_or_python_is_read() {
    let copy = fixture("granitemoehybrid").edited(|config| config["time_step_limit"] = json!([0.0, "INF"]));
    let text = fs::read_to_string(copy.path().join("config.json")).unwrap();
    fs::write(
        copy.path().join("config.json"),
        format!("\u{feff}{}", text.replace("\"INF\"", "Infinity").replace(",\"", ",\r\n\"")),
    )
    .unwrap();
    assert_still_right("granitemoehybrid", copy.path());
}

#[test]
fn broken_files_are_named() {
    let copy = fixture("llama").edited(|_| {});
    let file = copy.path().join("model.safetensors");
    let whole = fs::read(&file).unwrap();
    for (bytes, cause) in
        [(&whole[..whole.len() - 1], "cut short"), (&whole[..100], "cut short"), (b"version https://", "LFS")]
    {
        fs::write(&file, bytes).unwrap();
        assert_refused(copy.path(), &["model.safetensors", cause]);
    }
    fs::remove_file(&file).unwrap();
    assert_refused(copy.path(), &["no .safetensors file"]);

    let sharded = fixture("mistral").edited(|_| {});
    let mut shards =
        fs::read_dir(sharded.path()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let lost = shards.find(|name| name.ends_with(".safetensors")).unwrap();
    fs::remove_file(sharded.path().join(&lost)).unwrap();
    assert_refused(sharded.path(), &[&lost]);
}

#[test]
fn a_header_with_extras_loads_and_one_with_a_wrong_length_is_named() {
    let copy = fixture("llama").edited(|_| {});
    edit_header(copy.path(), |header| {
        header.insert("__metadata__".into(), json!({"format": "pt", "step": 7}));
        header.insert("extra.ids".into(), json!({"dtype": "I64", "shape": [2], "data_offsets": [0, 16]}));
        header.insert("extra.novel".into(), json!({"dtype": "F3_E1M1", "shape": [8], "data_offsets": [0, 3]}));
    });
    assert_still_right("llama", copy.path());
    edit_header(copy.path(), |header| header["model.norm.weight"]["shape"] = json!([usize::MAX, 3]));
    assert_refused(copy.path(), &["model.safetensors", "the tensor model.norm.weight has the wrong length"]);
}

#[test]
fn a_stale_index_beside_a_complete_set_loads() {
    let copy = fixture("llama").edited(|_| {});
    let index = json!({"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}});
    fs::write(copy.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_still_right("llama", copy.path());
}

#[test]
fn the_weights_decide_whether_the_head_is_tied() {
    assert_still_right("llama", fixture("llama").edited(|config| config["tie_word_embeddings"] = json!(true)).path());
    assert_refused(
        fixture("qwen3").edited(|config| config["tie_word_embeddings"] = json!(false)).path(),
        &["lm_head.weight"],
    );

    let repeated = fixture("qwen3").edited(|_| {});
    edit_header(repeated.path(), |header| {
        drop(header.insert("lm_head.weight".into(), header["model.embed_tokens.weight"].clone()))
    });
    assert_eq!(plan(repeated.path(), &settings()).weights(), plan(&fixture("qwen3").folder, &settings()).weights());
}

#[test]
fn a_missing_expert_is_named() {
    let copy = fixture("mixtral").edited(|_| {});
    let name = "model.layers.1.block_sparse_moe.experts.2.w3.weight";
    edit_header(copy.path(), |header| drop(header.remove(name).unwrap()));
    assert_refused(copy.path(), &[name]);
}

#[test]
fn stacked_experts_outlive_their_file() {
    let copy = fixture("mixtral").edited(|_| {});
    let fixture = fixture("mixtral");
    let engine = Running::new(copy.path(), settings());
    fs::write(copy.path().join("model.safetensors"), []).unwrap();
    assert_close(
        &engine.prompt_logprobs(fixture.tokens(80)).prompt_logprobs,
        &fixture.reference.logprobs[..79],
        TOLERANCE,
        "emptied",
    );
}

#[test]
fn quantising_at_load_shrinks_the_weights_and_stays_close() {
    let fixture = fixture("mixtral");
    let stored = plan(&fixture.folder, &settings()).weights();
    for (bits, share, tolerance) in [(8, 0.35, 0.1), (4, 0.23, 1.2)] {
        let settings = Settings { load: LoadOptions { quantize: Some(bits), ..LoadOptions::default() }, ..settings() };
        assert!((plan(&fixture.folder, &settings).weights() as f32) < share * stored as f32);
        let logprobs = Running::new(&fixture.folder, settings).prompt_logprobs(fixture.tokens(200)).prompt_logprobs;
        let mut errors: Vec<f32> =
            logprobs.iter().zip(&fixture.reference.logprobs).map(|(a, b)| (a - b).abs()).collect();
        errors.sort_by(f32::total_cmp);
        assert!(0.0 < errors[100] && errors[100] < tolerance, "{bits} bits are off by {}", errors[100]);
    }
}

#[test]
fn draft_heads_and_unwanted_towers_are_skipped() {
    let text_only = Settings { load: LoadOptions { text_only: true, ..LoadOptions::default() }, ..settings() };
    let folder = fixture("qwen3_5").folder;
    let whole = plan(&folder, &settings()).footprint;
    let text = plan(&folder, &text_only).footprint;
    assert!(!whole.skipped.is_empty() && whole.skipped.iter().all(|(name, _)| name.starts_with("mtp.")));
    assert!(text.skipped.iter().any(|(name, _)| name.starts_with("model.visual.")) && text.unexplained.is_empty());
    assert_eq!((text.tower, text.resident), (0, whole.resident - whole.tower));
    assert!(!Running::new(&fixture("ministral3-no-vision").folder, settings()).0.info().unwrap().takes_images);
}

#[test]
fn the_planned_kv_cache_is_exact() {
    each_fixture(|fixture| {
        let settings = Settings { dtype: Some(Dtype::Bf16), ..settings() };
        let runner = ModelRunner::load(&Checkpoint::open(&fixture.folder).unwrap(), &settings).unwrap();
        let info = runner.info();
        let pool_bytes = info.kv_cache.pool_bytes(&info.pool);
        assert!(pool_bytes <= runner.plan().kv_cache_budget());
        let bytes: usize = runner.kv_cache().arrays().iter().map(|array| array.bytes()).sum();
        // The portable form, which a Mac falls back to, allocates as it goes.
        assert!(bytes + info.pool.encoding_bytes == pool_bytes || runner.ops().form() == Form::Portable);
    });
}

#[test]
fn the_number_of_sequences_follows_from_memory_only_on_a_gpu_with_its_own() {
    let sequences =
        |max_sequences| plan(&fixture("llama").folder, &Settings { max_sequences, ..settings() }).demand.max_sequences;
    assert_eq!(sequences(None), if settings().device == tailrace_mlx::device::Device::Cuda { 256 } else { 32 });
    assert_eq!(sequences(Some(5)), 5);
}

#[test]
fn the_limit_that_a_plan_names_is_just_enough() {
    for name in ["llama", "gemma3_text", "granitemoehybrid-dense", "qwen3_5"] {
        let folder = fixture(name).folder;
        let streams = |limit| plan(&folder, &Settings { memory_limit: Some(limit), ..settings() }).streams(2000);
        let limit = plan(&folder, &settings()).limit_for(12, 2000).unwrap();
        assert!(streams(limit) >= 12 && streams(limit - (1 << 20)) < 12, "{name} in {limit} bytes");
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_remedies() {
    let settings = Settings { memory_limit: Some(1 << 20), ..settings() };
    let error = ModelRunner::load(&Checkpoint::open(&fixture("idefics3").folder).unwrap(), &settings)
        .err()
        .unwrap()
        .to_string();
    assert!(["--memory-limit", "--quantize 4", "--text-only"].iter().all(|flag| error.contains(flag)), "{error}");
}

#[test]
fn a_cpu_keeps_headroom_and_room_for_images_out_of_the_kv_cache_budget() {
    let held_back = |name: &str, spare: usize| {
        let cpu = Settings { device: tailrace_mlx::device::Device::Cpu, ..settings() };
        let mut plan = plan(&fixture(name).folder, &cpu);
        plan.limit = plan.total(spare);
        spare - plan.kv_cache_budget()
    };
    assert_eq!(held_back("llama", 64 << 10), 0);
    assert_eq!(held_back("llama", 320 << 20), 64 << 20);
    assert_eq!(held_back("idefics3", 320 << 20), (64 + 20 + 40) << 20);
    assert_eq!(held_back("idefics3", 8 << 30), (64 + 256 + 1024) << 20);
}
