//! `--speculate` and `--draft-model`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Server, copy_of, fails_saying, model, succeeds, tailrace};

#[test]
fn a_seed_gives_one_reply_however_it_is_drafted() {
    let request =
        json!({"prompt": "Once upon a time", "max_tokens": 40, "ignore_eos": true, "seed": 3, "temperature": 1});
    let ask = |flags: &[&str], prediction: &Value| {
        let server = Server::start(&model("llama"), &[&["--dtype", "f32"], flags].concat());
        let mut request = request.clone();
        request["prediction"] = json!({"type": "content", "content": prediction});
        (server.post("/v1/completions", &request)["choices"][0]["text"].clone(), server.metric("draft_tokens_total"))
    };
    let (plain, drafted) = ask(&["--speculate", "off"], &json!("Once upon a time"));
    assert_eq!(drafted, 0.0);
    for (flags, prediction) in [(&[][..], &plain), (&["--draft-model", &model("qwen3")], &Value::Null)] {
        let (text, drafted) = ask(flags, prediction);
        assert!(text == plain && drafted > 0.0, "{flags:?}: {drafted} drafts, and {text}");
    }
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    let draft = copy_of("qwen3");
    let file = draft.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    let one = vocabulary["a"].take();
    vocabulary["a"] = std::mem::replace(&mut vocabulary["b"], one);
    fs::write(file, tokenizer.to_string()).unwrap();
    let mut generate = tailrace(&["generate", "-m", &model("llama"), "Hi", "--draft-model"]);
    fails_saying(generate.arg(draft.path()), &["--draft-model", "another vocabulary", r#""a""#, r#""b""#]);
}

#[test]
fn inspect_counts_a_draft_model() {
    let inspect = |name: &str, flags: &[&str]| -> Value {
        serde_json::from_str(&succeeds(tailrace(&["inspect", "--json", "-m", &model(name)]).args(flags))).unwrap()
    };
    let both = inspect("llama", &["--draft-model", &model("qwen3")]);
    let [target, draft] = ["llama", "qwen3"].map(|name| inspect(name, &[]));
    assert_eq!((&target["drafter"], &both["drafter"]), (&json!("lookup"), &json!("draft model")));
    assert_eq!(both["drafter_weights"], draft["weights"]);
    for key in ["weights", "state_per_token"] {
        assert_eq!(both[key], target[key].as_u64().unwrap() + draft[key].as_u64().unwrap(), "{key}");
    }
}
