//! Several models under one limit.

use std::{fs, process::Command, thread, time::Duration};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Server, copy_of, fails_saying, model, succeeds, tailrace};

fn with_file(folder: &TempDir, arguments: &[&str], contents: &str) -> Command {
    let file = folder.path().join("tailrace.toml");
    let contents = contents.replace("LLAMA", &model("llama")).replace("IDEFICS", &model("idefics3"));
    fs::write(&file, contents).unwrap();
    let mut command = tailrace(arguments);
    command.arg("--config").arg(file);
    command
}

fn shares(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command)).unwrap()
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

const TABLES: &str = "
    max_model_len = 300
    served_model_name = 'mine'
    [[models]]
    name = 'first'
    model = 'LLAMA'
    [[models]]
    name = 'short'
    model = 'LLAMA'
    max-model-len = 100
    [[models]]
    model = 'IDEFICS'
    served_model_name = 'unlimited'
    max_model_len = []
";

#[test]
fn a_table_has_its_own_name_and_settings_and_inherits_the_rest() {
    let folder = TempDir::new().unwrap();
    let inspect =
        |flags: &[&str]| shares(with_file(&folder, &["inspect", "--json"], TABLES).args(flags))["models"].take();
    let models = inspect(&["--max-model-len", "200"]);
    assert_eq!(each(&models, "name"), json!(["first", "short", "unlimited"]));
    assert_eq!((&models[0]["longest_context"], &models[1]["longest_context"]), (&json!(200), &json!(100)));
    assert!(models[2]["longest_context"].as_u64().unwrap() > 300);

    assert_eq!(each(&inspect(&["--model", "short"]), "name"), json!(["short", "first", "unlimited"]));
    let (mixtral, qwen) = (model("mixtral"), model("qwen3"));
    let flags = ["-m", "x", "-m", &mixtral, "--add-model", &qwen, "--add-model", &format!("short, {qwen}")];
    assert_eq!(each(&inspect(&flags), "name"), json!(["mine", "first", "short", "unlimited", qwen]));
}

#[test]
fn a_command_for_one_model_takes_its_table_under_the_flags() {
    let folder = TempDir::new().unwrap();
    let long = "a b ".repeat(60);
    let generate = || with_file(&folder, &["generate", &long, "--max-tokens", "1", "-m", "short"], TABLES);
    fails_saying(&mut generate(), &["maximum context length is 100 tokens"]);
    succeeds(generate().args(["--max-model-len", "1000"]));
    assert_eq!(succeeds(&mut with_file(&folder, &["download", "unlimited"], TABLES)).trim(), model("idefics3"));
}

#[test]
fn ollama_is_told_what_a_model_can_do_before_it_loads() {
    let folder = TempDir::new().unwrap();
    let template = folder.path().join("template.jinja");
    fs::write(&template, "{{ tools }}{{ messages[0].content }}<think>").unwrap();
    let tables = format!(
        "[[models]]\nmodel = 'LLAMA'\n[[models]]\nname = 'able'\nmodel = 'LLAMA'\nchat_template = {template:?}"
    );
    let (server, _log) = Server::spawn(&mut with_file(&folder, &["serve", "--port", "0"], &tables));
    let capabilities = |name: &str| server.post("/api/show", &json!({"model": name}))["capabilities"].take();
    assert_eq!(capabilities("able"), json!(["completion", "tools", "thinking"]));
    assert_eq!(capabilities("the default"), json!(["completion"]));
}

#[test]
fn an_unloaded_model_leaves_its_prefixes_in_the_disk_cache() {
    let cache = TempDir::new().unwrap();
    let flags = ["--idle-timeout", "50ms", "--disk-cache", cache.path().to_str().unwrap()];
    let server = Server::start(&model("llama"), &flags);
    let request = json!({"prompt": Vec::from_iter(1..=200), "max_tokens": 1});
    let cached = || server.post("/v1/completions", &request)["usage"]["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!(cached(), 0);
    while server.metric("model_loaded") > 0.0 {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(cached().as_u64().unwrap() >= 192 && server.metric("disk_cached_tokens_total") >= 192.0);
}

#[test]
fn a_wrong_table_is_named() {
    let folder = TempDir::new().unwrap();
    for (contents, cause) in [
        ("[[models]]\nname = 'a'", "table 1: it needs `model`"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\nquantise = 4", "table 2: `quantise` is not a setting; did"),
        ("[[models]]\nmodel = 'a'\nquantize = 5", "4 or 8"),
        ("[[models]]\nmodel = 'a'\nport = 1", "`port` is for the whole server"),
        ("[[models]]\nmodel = 'a'\nthreads = 1", "`threads` is for the whole server"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\nname = 'a'", "two models are named a"),
        ("[models]\nmodel = 'a'", "[[models]]"),
        ("models = ['a']", "`add_model`"),
    ] {
        fails_saying(&mut with_file(&folder, &["inspect"], contents), &[cause]);
    }
}

#[test]
fn models_take_turns_under_one_limit_and_answer_as_they_do_alone() {
    let names = ["llama", "mixtral", "qwen3"].map(model);
    let request =
        |name: &str| json!({"model": name, "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "logprobs": 0});
    let answer = |server: &Server, name: &str| {
        server.post("/v1/completions", &request(name))["choices"][0]["logprobs"]["tokens"].take()
    };
    let alone = names.clone().map(|name| answer(&Server::start(&name, &[]), &name));

    // Limits of their own make the shares known, whatever the device.
    let folder = TempDir::new().unwrap();
    let table = |name: &String| format!("[[models]]\nmodel = '{name}'\nmemory_limit = '2GiB'\n");
    let removed = copy_of("llama");
    let contents = names.iter().chain([&removed.path().to_str().unwrap().into()]).map(table).collect::<String>();
    let flags = ["serve", "--port", "0", "--memory-limit", "4GiB", "--add-model", "./no/such/folder"];
    let (server, _log) = Server::spawn(&mut with_file(&folder, &flags, &contents));
    for index in [1, 2, 0, 1, 0, 2] {
        assert_eq!(answer(&server, &names[index]), alone[index]);
        let list: Value = serde_json::from_str(&server.call("GET", "/v1/models", "").1).unwrap();
        assert_eq!(list["data"].as_array().unwrap().iter().filter(|card| card["state"] == "loaded").count(), 2);
    }
    assert_eq!(server.metric("memory_limit_bytes"), 4294967296.0);

    let gone = removed.path().to_str().unwrap().to_owned();
    drop(removed);
    for name in [gone.as_str(), "./no/such/folder"] {
        let (status, reply) = server.call("POST", "/v1/completions", &request(name).to_string());
        assert!(status == 503 && reply.contains("model_load_failed"), "{reply}");
    }
    assert_eq!(answer(&server, "any"), alone[0]);
}
