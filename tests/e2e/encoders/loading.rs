//! Checkpoints as others have saved them, and those that must be refused.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_close, embeddings, encoder, logits, read_json, reference};
use crate::harness::{Server, fails_saying, succeeds, tailrace};

struct Copy(TempDir);

impl Copy {
    fn of(name: &str) -> Self {
        let folder = TempDir::new().unwrap();
        succeeds(Command::new("cp").args(["-R", &encoder(&format!("{name}/."))]).arg(folder.path()));
        Self(folder)
    }

    fn write(self, file: &str, value: Value) -> Self {
        fs::write(self.0.path().join(file), value.to_string()).unwrap();
        self
    }

    fn set(self, file: &str, pointer: &str, key: &str, value: Value) -> Self {
        let mut whole = read_json(self.0.path().join(file));
        whole.pointer_mut(pointer).unwrap()[key] = value;
        self.write(file, whole)
    }

    fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

#[test]
fn older_spellings_give_the_same_embeddings() {
    let flags =
        json!({"pooling_mode_max_tokens": true, "pooling_mode_cls_token": true, "pooling_mode_lasttoken": false});
    let nomic = json!({
        "model_type": "nomic_bert", "activation_function": "swiglu", "n_embd": 16, "n_head": 2, "n_inner": 32,
        "n_layer": 2, "n_positions": 8192, "max_trained_positions": 160, "layer_norm_epsilon": 1e-12,
        "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "prenorm": false, "qkv_proj_bias": false,
        "vocab_size": read_json(encoder("nomic_bert/config.json"))["vocab_size"],
    });
    for (name, file, value) in [("bert-dense", "1_Pooling/config.json", flags), ("nomic_bert", "config.json", nomic)] {
        let copy = Copy::of(name).write(file, value);
        let server = Server::start(copy.path(), &["--dtype", "f32"]);
        let actual = embeddings(&server, &json!({"input": reference(name)["texts"], "truncate": true}));
        assert_close(&actual, &reference(name)["embeddings"], 0.001, name);
    }
}

#[test]
fn a_flag_gives_the_task_where_the_files_do_not() {
    let copy = Copy::of("qwen3-reranker");
    fs::remove_file(copy.0.path().join("modules.json")).unwrap();
    let server = Server::start(copy.path(), &["--dtype", "f32", "--task", "rerank"]);
    let reference = reference("qwen3-reranker");
    let actual = logits(&server, json!({"query": reference["queries"][0], "documents": reference["documents"]}));
    assert_close(&actual, &reference["logits"], 0.001, "qwen3-reranker");
}

#[test]
fn what_would_give_wrong_vectors_is_refused() {
    let config = |name, key, value| Copy::of(name).set("config.json", "", key, value);
    let module = |key, value: &str| Copy::of("bert-dense").set("modules.json", "/2", key, value.into());
    let dense = |key, value| Copy::of("bert-dense").set("2_Dense/config.json", "", key, value);
    for (copy, words) in [
        (config("bert-dense", "position_embedding_type", json!("alibi")), "only absolute"),
        (config("bert-dense", "model_type", json!("modernbert")), "xlm-roberta"),
        (config("nomic_bert", "moe_every_n_layers", json!(2)), "experts"),
        (module("type", "sentence_transformers.models.LSTM"), "LSTM"),
        (module("path", "../2_Dense"), "outside the model's folder"),
        (dense("activation_function", json!("torch.nn.Mish")), "Mish"),
        (Copy::of("mpnet").set("1_Pooling/config.json", "", "pooling_mode", json!("median")), "median"),
    ] {
        fails_saying(&mut tailrace(&["serve", "--port", "0", "--model", copy.path()]), &[words]);
    }
    let bert = encoder("bert-dense");
    fails_saying(&mut tailrace(&["serve", "--port", "0", "--model", &bert, "--task", "rerank"]), &["gives 12 numbers"]);
    fails_saying(&mut tailrace(&["serve", "--port", "0", "--model", &bert, "--memory-limit", "1MiB"]), &["needs"]);
    fails_saying(&mut tailrace(&["generate", "--model", &bert, "hello"]), &["generates no text"]);
}
