//! Each format of weights, in files that its own tools wrote, against what those tools make of them.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_mlx::{Array, Dtype, device::Device};
use tailrace_models::{Checkpoint, LoadOptions, load, load_matrix};
use tailrace_ops::{Batch, Form, KvCache, KvFormat, Matrix, Ops, Storage, Token};
use tailrace_runner::Settings;
use tailrace_types::TokenId;
use tempfile::TempDir;

use crate::{
    harness::{
        Running, assert_close, each_folder, edited, fixture, fixtures_folder, plan, portable, read_json, settings,
    },
    loading::{assert_refused, assert_still_right, edit_header},
};

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::Bf16];

#[derive(Deserialize)]
struct Reference {
    tokens: Vec<TokenId>,
    logprobs: Vec<f32>,
    matrices: BTreeMap<String, Dequantized>,
}

#[derive(Deserialize)]
struct Dequantized {
    shape: Vec<usize>,
    /// Of the weights in f32.
    sha256: String,
}

fn folder(name: &str) -> PathBuf {
    fixtures_folder().join("formats").join(name)
}

/// `tolerance` is for f32. In the checkpoint's own 16 bits, rounding may move a router, so the median is judged.
pub fn check_logprobs(model: &Path, reference: &Path, tolerance: f32) {
    let reference: Reference = read_json(reference);
    let widened = Settings { load: LoadOptions { widens_blocks: true, ..LoadOptions::default() }, ..settings() };
    for (settings, dtypes) in [(settings(), 0..2), (portable(), 0..2), (widened, 1..2)] {
        for &dtype in &[Some(Dtype::F32), None][dtypes] {
            let settings = Settings { dtype, ..settings.clone() };
            let footprint = plan(model, &settings).footprint;
            assert_eq!(footprint.unexplained, [""; 0]);
            let what = format!("{:?} in {dtype:?}", settings.form);
            let logprobs = Running::new(model, settings).prompt_logprobs(reference.tokens.clone()).prompt_logprobs;
            if dtype.is_some() {
                let worst = assert_close(&logprobs, &reference.logprobs, tolerance, &what);
                println!("{model:?}, {what}: within {worst:.5}");
            }
            let mut errors: Vec<f32> = logprobs.iter().zip(&reference.logprobs).map(|(a, b)| (a - b).abs()).collect();
            errors.sort_by(f32::total_cmp);
            assert!(errors[errors.len() / 2] < 0.06, "{what}: {errors:?}");
        }
    }
}

/// Whatever the model's precision, codes must stand for the tool's weights bit for bit.
pub fn check_weights(model: &Path, reference: &Path) {
    let checkpoint = Checkpoint::open(model).unwrap();
    for (module, expected) in read_json::<Reference>(reference).matrices {
        let forms = [(Form::Portable, true), (Form::Portable, false), (Form::Tuned, false)];
        for (dtype, (form, widens_blocks)) in DTYPES.into_iter().flat_map(|dtype| forms.map(|form| (dtype, form))) {
            let ops = Ops::new(if form == Form::Tuned { Device::Cpu } else { Device::best() }, form, dtype, 1);
            let options = LoadOptions { widens_blocks, ..LoadOptions::default() };
            let matrix = load_matrix(&checkpoint, &ops, &options, &module, &expected.shape).unwrap();
            let values = match &matrix.storage {
                Storage::Dense(_) if dtype != Dtype::F32 => continue,
                _ if form == Form::Tuned => embedded(&ops, &matrix),
                Storage::BlockScaled(_) if dtype != Dtype::F32 => continue,
                Storage::BlockScaled(_) => embedded(&ops, &matrix),
                storage => values(storage),
            };
            // Adding zero turns -0 into 0.
            let bytes: Vec<u8> = values.into_iter().flat_map(|it| (it + 0.0).to_le_bytes()).collect();
            let hex: String = digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(hex, expected.sha256, "{module} in {dtype}, {form:?}, widened: {widens_blocks}");
        }
    }
}

/// Every row, as the ops read it.
fn embedded(ops: &Ops, matrix: &Matrix) -> Vec<f32> {
    let mut cache = KvCache::new(ops, &[], KvFormat::Float, Default::default());
    let tokens = (0..matrix.rows() as u32).map(Token::Id).collect();
    floats(
        &ops.embed(matrix, 1.0, &Batch { tokens, positions: vec![[0; 3]; matrix.rows()], ..Batch::new(&mut cache) })
            .to_array(),
    )
}

fn floats(array: &Array) -> Vec<f32> {
    array.cast(Dtype::F32).to_vec()
}

fn values(storage: &Storage) -> Vec<f32> {
    let matrix = match storage {
        Storage::Dense(array) => return floats(array),
        Storage::Quantized(matrix) => matrix,
        Storage::BlockScaled(_) => panic!("only the ops read blocks"),
    };
    let words = matrix.words.to_vec::<u32>();
    let [scales, biases] = [&matrix.scales, &matrix.biases].map(floats);
    let bit = |at: usize| words[at / 32] >> (at % 32) & 1;
    let code = |index: usize| (0..matrix.bits).map(|place| bit(index * matrix.bits + place) << place).sum::<u32>();
    let value = |index: usize| scales[index / matrix.group] * code(index) as f32 + biases[index / matrix.group];
    (0..scales.len() * matrix.group).map(value).collect()
}

#[test]
fn every_format_gives_its_own_tools_weights() {
    each_folder(&folder(""), 9, |folder| check_weights(folder, &folder.join("reference.json")));
}

#[test]
fn every_format_runs_as_transformers_runs_those_weights() {
    each_folder(&folder(""), 9, |folder| check_logprobs(folder, &folder.join("reference.json"), 0.001));
}

#[test]
fn scales_are_widened_only_where_16_bits_would_round_them() {
    let scales = |name, dtype| {
        let checkpoint = Checkpoint::open(&folder(name)).unwrap();
        let ops = Ops::new(Device::best(), Form::Portable, dtype, 1);
        let matrix =
            load_matrix(&checkpoint, &ops, &LoadOptions::default(), "model.layers.0.self_attn.q_proj", &[64, 64]);
        matrix.unwrap().arrays()[1].dtype()
    };
    assert_eq!(scales("gptq-symmetric", Dtype::F16), Dtype::F16);
    assert_eq!(scales("gptq-symmetric", Dtype::Bf16), Dtype::F32);
    assert_eq!(scales("awq", Dtype::F16), Dtype::F32);
}

#[test]
fn fp8_and_fp4_stay_as_small_as_they_are_stored() {
    let device = if Device::best() == Device::Metal { Device::Cpu } else { Device::best() };
    let tuned = Settings { device, dtype: None, ..settings() };
    // The matrices have 30,720 weights in 448 rows. The embeddings take 4,096 bytes, and the norms have 192 weights.
    let others = 4096 + 192 * Ops::new(device, Form::Tuned, Dtype::Bf16, 1).vector_dtype().size();
    let weights = |name| plan(&folder(name), &tuned).footprint.resident - others;
    // An f32 for each row of q, k, gate and up, for each 32 weights of v and o, and for three in each row of down.
    assert_eq!(weights("compressed-tensors-fp8"), 30_720 + 4 * (288 + 192 + 192));
    // NVFP4 in q, k, up and down: 18,432 weights in 256 rows. The rest is MXFP4.
    assert_eq!(weights("fp4"), 30_720 / 2 + 18_432 / 16 + 4 * 256 + 12_288 / 32);
}

#[test]
fn a_nan_among_fp8_weights_is_refused() {
    let name = "model.layers.0.mlp.up_proj.weight";
    let copy = with_first_byte("compressed-tensors-fp8", name, 0xff);
    let ops = Ops::new(Device::Cpu, Form::Tuned, Dtype::Bf16, 1);
    let error = load(&Checkpoint::open(copy.path()).unwrap(), &ops, &LoadOptions::default()).err().unwrap();
    assert!(format!("{error:#}").contains(&format!("{name} holds NaN")), "{error:#}");
}

/// A copy of a fixture, with one byte of a tensor changed.
fn with_first_byte(fixture: &str, tensor: &str, byte: u8) -> TempDir {
    let copy = edited(&folder(fixture), |_| {});
    let mut start = 0;
    edit_header(copy.path(), |header| start = header[tensor]["data_offsets"][0].as_u64().unwrap() as usize);
    let file = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let data = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes[data + start] = byte;
    fs::write(&file, bytes).unwrap();
    copy
}

#[test]
fn other_formats_are_refused_from_the_config_with_what_to_fetch() {
    let compressed = |rest: Value| json!({ "quant_method": "compressed-tensors", "config_groups": { "0": rest } });
    let rotations = json!({ "config_groups": { "u": { "apply": [{ "location": "output" }] } } });
    for (section, name) in [
        (json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        (json!({ "load_in_4bit": true }), "bitsandbytes"),
        (json!({ "quant_method": "exl3" }), "exl3"),
        (json!({ "quant_method": "awq", "version": "gemv" }), "gemv"),
        (json!({ "quant_method": "gptq", "checkpoint_format": "marlin" }), "marlin"),
        (json!({ "quant_method": "gptq", "desc_act": true, "group_size": 128 }), "desc_act"),
        (json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }), "W4A8_AWQ"),
        (compressed(json!({ "format": "marlin-24" })), "marlin-24"),
        (compressed(json!({ "weights": { "actorder": "group" } })), "actorder"),
        (json!({ "quant_method": "compressed-tensors", "transform_config": rotations }), "transform"),
    ] {
        let copy = edited(&folder("awq"), |config| config["quantization_config"] = section);
        let error = format!("{:#}", Checkpoint::random(copy.path()).err().unwrap());
        assert!(error.contains(name) && error.contains("fetch"), "{error}");
    }
}

#[test]
fn tensors_that_contradict_their_config_are_named() {
    let copy = edited(&folder("gptq"), |config| config["quantization_config"]["sym"] = json!(true));
    assert_refused(copy.path(), &["qzeros", "symmetric"]);
    let copy = edited(&folder("awq"), |config| config["intermediate_size"] = json!(128));
    assert_refused(copy.path(), &["gate_proj.qweight", "[64, 12]", "[64, 16]"]);

    let name = "model.layers.0.mlp.up_proj.g_idx";
    assert_refused(with_first_byte("gptq", name, 1).path(), &[name, "act-order"]);
}

#[test]
fn gptqs_second_version_does_not_shift_its_zeros() {
    let copy = edited(&folder("gptq"), |config| config["quantization_config"]["checkpoint_format"] = json!("gptq_v2"));
    let ops = Ops::new(Device::best(), Form::Portable, Dtype::F32, 1);
    let [first, second] = [&folder("gptq"), copy.path()].map(|folder| {
        let checkpoint = Checkpoint::open(folder).unwrap();
        let matrix =
            load_matrix(&checkpoint, &ops, &LoadOptions::default(), "model.layers.0.self_attn.q_proj", &[64, 64]);
        let Storage::Quantized(matrix) = matrix.unwrap().storage else { panic!("it is dense") };
        [&matrix.scales, &matrix.biases].map(floats)
    });
    assert_eq!(first[0].iter().zip(&first[1]).map(|(scale, bias)| bias + scale).collect::<Vec<_>>(), second[1]);
}

#[test]
fn searching_for_four_bit_scales_errs_less_than_mlxs_rounding() {
    let checkpoint = Checkpoint::open(&fixture("llama").folder).unwrap();
    let ops = Ops::new(Device::best(), Form::Portable, Dtype::Bf16, 1);
    let [exact, searched] = [None, Some(4)].map(|quantize| {
        let options = LoadOptions { quantize, ..LoadOptions::default() };
        values(&load_matrix(&checkpoint, &ops, &options, "model.layers.0.mlp.up_proj", &[128, 64]).unwrap().storage)
    });
    let rounded = floats(&Array::from_slice(&exact, &[128, 64]).quantize(4, 64).dequantize());
    let error = |values: &[f32]| values.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    assert!(error(&searched) < 0.92 * error(&rounded), "{} against {}", error(&searched), error(&rounded));
}

#[test]
fn a_resaved_qwen3_5_keeps_its_tower_and_its_layers() {
    let whole = plan(&fixture("qwen3_5").folder, &settings()).footprint;
    let copy = fixture("qwen3_5").edited(|_| {});
    edit_header(copy.path(), |header| {
        let resaved = |name: &str| match name.strip_prefix("mtp.") {
            Some(rest) => format!("language_model.mtp.{rest}"),
            None => name
                .replace(".language_model", &".language_model".repeat(3))
                .replace("model.visual", "model.language_model.visual"),
        };
        *header = header.iter().map(|(name, entry)| (resaved(name), entry.clone())).collect();
    });
    assert_eq!(plan(copy.path(), &settings()).footprint, whole);
    assert_still_right("qwen3_5", copy.path());
}
