//! Memory as the operating system measures it.

use std::{fs, io::Write};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::harness::{Server, copy_of, model, succeeds, tailrace};

const MIB: f64 = (1 << 20) as f64;

/// A fixture of zeros, with every axis of length `from` in the tensors whose name has `part` made `to` long.
fn enlarged(name: &str, part: &str, [from, to]: [u64; 2], edit: impl Fn(&mut Value)) -> TempDir {
    let copy = copy_of(name);
    let mut config = serde_json::from_slice(&fs::read(copy.path().join("config.json")).unwrap()).unwrap();
    edit(&mut config);
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();

    let bytes = fs::read(copy.path().join("model.safetensors")).unwrap();
    let length = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: Map<String, Value> = serde_json::from_slice(&bytes[8..8 + length]).unwrap();
    header.remove("__metadata__");
    let mut end = 0;
    for (tensor, entry) in &mut header {
        let axes = entry["shape"].as_array().unwrap().iter().map(|axis| axis.as_u64().unwrap());
        let shape: Vec<u64> = axes.map(|axis| if axis == from && tensor.contains(part) { to } else { axis }).collect();
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        *entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = Value::from(header).to_string();
    let mut file = fs::File::create(copy.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    copy
}

fn start(folder: &TempDir, flags: &[&str]) -> Server {
    Server::start(folder.path().to_str().unwrap(), &[&["--device", "cpu", "--threads", "2"], flags].concat())
}

fn proc_field(server: &Server, file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{}/{file}", server.process.id())).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

fn resident(server: &Server) -> f64 {
    proc_field(server, "status", "VmRSS:") * 1024.0
}

#[test]
fn loading_experts_peaks_within_fifteen_percent_of_the_final_size() {
    let folder = enlarged("mixtral", "experts", [32, 65_536], |config| config["intermediate_size"] = json!(65_536));
    for flags in [&[][..], &["--quantize", "8"], &["--dtype", "f32"]] {
        let server = start(&folder, flags);
        let peak = proc_field(&server, "status", "VmHWM:") * 1024.0;
        let weights = server.metric("memory_weights_bytes");
        assert!(weights > 100.0 * MIB && peak < 1.15 * resident(&server), "{peak} at the peak, with {flags:?}");
        assert!(resident(&server) < weights + 200e6);
    }
}

#[test]
fn an_unwanted_tower_is_neither_read_nor_resident() {
    let folder = enlarged("idefics3", "mlp.fc", [64, 1 << 18], |config| {
        config["vision_config"]["intermediate_size"] = json!(1 << 18)
    });
    let whole = start(&folder, &[]);
    let text_only = start(&folder, &["--text-only"]);
    let tower = whole.metric("memory_weights_bytes") - text_only.metric("memory_weights_bytes");
    assert!(tower > 60.0 * MIB && resident(&whole) - resident(&text_only) > 0.95 * tower);
    assert!(proc_field(&whole, "io", "rchar:") - proc_field(&text_only, "io", "rchar:") > 0.95 * tower);
}

#[test]
fn the_planned_weights_are_the_bytes_that_mlx_holds() {
    for name in ["llama-mlx-mixed", "qwen2_moe", "mistral3"] {
        let plan: Value = serde_json::from_str(&succeeds(&mut tailrace(&[
            "inspect",
            "--json",
            "--device",
            "cpu",
            "-m",
            &model(name),
        ])))
        .unwrap();
        let extra = Server::start(&model(name), &["--device", "cpu"]).metric("memory_active_bytes")
            - plan["weights"].as_f64().unwrap();
        // The warm-up wrote one block of the KV cache, and the rotary frequencies are not weights.
        let extra = extra - 64.0 * plan["state_per_token"].as_f64().unwrap();
        assert!((0.0..=256.0).contains(&extra), "{name} holds {extra} bytes more than its plan");
    }
}
