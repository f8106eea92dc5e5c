//! Flags over the environment over a file over the defaults.

use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{fails_saying, model, succeeds, tailrace};

fn with_file(folder: &TempDir, contents: impl AsRef<[u8]>) -> Command {
    let file = folder.path().join("tailrace.toml");
    fs::write(&file, contents).unwrap();
    tailrace(&["inspect", "--json", "-m", &model("idefics3"), "--config", file.to_str().unwrap()])
}

fn plan(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command)).unwrap()
}

#[test]
fn each_layer_overrides_the_one_below() {
    let folder = TempDir::new().unwrap();
    let command = || {
        with_file(&folder, "memory_limit = '1GiB'\ntext_only = true\nport = 1\ncors_origins = ['https://a.example']")
    };
    assert_eq!(
        (&plan(&mut command())["limit"], &plan(&mut command())["vision_weights"]),
        (&(1 << 30).into(), &0.into())
    );
    assert_eq!(plan(command().env("TAILRACE_MEMORY_LIMIT", "2GB"))["limit"], 2_000_000_000);
    assert_eq!(plan(command().env("TAILRACE_MEMORY_LIMIT", ""))["limit"], 1 << 30);
    assert_eq!(
        plan(command().env("TAILRACE_MEMORY_LIMIT", "2GB").args(["--memory-limit", "1.5 gib"]))["limit"],
        3 << 29
    );
    assert_ne!(plan(command().arg("--text-only=false"))["vision_weights"], 0);
    assert_ne!(plan(command().env("TAILRACE_TEXT_ONLY", "0"))["vision_weights"], 0);
}

#[test]
fn a_file_saved_on_windows_is_read() {
    let folder = TempDir::new().unwrap();
    let text = "\u{feff}# für später\r\nmemory-limit = \"900MiB\"\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [text.as_bytes(), &utf16] {
        assert_eq!(plan(&mut with_file(&folder, contents))["limit"], 900 << 20);
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_file() {
    let folder = TempDir::new().unwrap();
    for (contents, cause) in [
        ("memory_limt = '1GiB'", "memory_limt"),
        ("quantize = 5", "4 or 8"),
        ("port = 70000", "port"),
        ("client_timeout = 30", "such as"),
        ("[server]\nport = 1", "top level"),
        ("port = ", "line 1"),
        ("speculate = false", "auto, off"),
        ("disk_cache = true", "must be a path"),
    ] {
        fails_saying(&mut with_file(&folder, contents), &["tailrace.toml", cause]);
    }
    fails_saying(tailrace(&["serve"]).env("TAILRACE_PORT", "tcp://a:1"), &["TAILRACE_PORT: invalid value"]);
    fails_saying(tailrace(&["serve"]).env("TAILRACE_API_KEY", " "), &["API key is empty"]);
}

#[test]
fn the_default_file_and_the_manual_list_every_setting() {
    let defaults = include_str!("../../config/default.toml");
    let manual = include_str!("../../docs/configuration.md");
    let help = succeeds(&mut tailrace(&["serve", "--help"]));
    let variables = help.split("TAILRACE_").skip(1).map(|rest| rest.split(']').next().unwrap().to_lowercase());
    let keys: Vec<String> = variables.filter(|key| key != "config").collect();
    assert!(keys.len() > 30, "{help}");
    for key in keys {
        assert!(defaults.contains(&format!("{key} = ")) && manual.contains(&format!("`{key}`")), "{key} is not listed");
    }
}

#[test]
fn a_misspelt_key_or_variable_gets_a_suggestion() {
    let folder = TempDir::new().unwrap();
    fails_saying(&mut with_file(&folder, "max_model_length = 9"), &["did you mean `max_model_len`?"]);
    let mut command = with_file(&folder, "");
    command.env("TAILRACE_MEMORY_LIMT", "1GiB").env("TAILRACE_URL", "a").env("TAILRACE_TOOLS", "a");
    let warnings = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(warnings.contains("did you mean TAILRACE_MEMORY_LIMIT?") && warnings.lines().count() == 1, "{warnings}");
}

#[test]
fn the_model_may_be_a_plain_argument() {
    assert_eq!(succeeds(&mut tailrace(&["download", &model("llama")])).trim(), model("llama"));
    fails_saying(&mut tailrace(&["serve", "./no/such/folder", "--port", "0"]), &["no/such/folder"]);
    let mut inspect = tailrace(&["inspect", "--json", &model("llama")]);
    assert_eq!(plan(inspect.env("TAILRACE_MODEL", "other"))["model"], model("llama"));
}

#[test]
fn a_path_may_start_from_the_home_folder() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("a.toml"), "disk_cache = '~/kv'\nchat_template = '~/a.jinja'").unwrap();
    fs::write(home.path().join("a.jinja"), "{{ messages[0].content }}").unwrap();
    let mut command = tailrace(&["generate", "a", "--max-tokens", "1", "-m", &model("llama"), "--config=~/a.toml"]);
    succeeds(command.env("HOME", home.path()).current_dir(home.path()));
    assert!(home.path().join("kv").is_dir());
}

#[test]
fn a_file_or_a_model_of_the_wrong_kind_is_named_as_such() {
    let folder = TempDir::new().unwrap();
    let adapter = model("../adapters/llama");
    let embedder = model("../encoders/qwen3-embedding");
    let json = model("llama") + "/tokenizer_config.json";
    let generate = |flags: &[&str]| tailrace(&[&["generate", "a", "-m"], flags].concat());
    fails_saying(&mut generate(&[&adapter]), &["give it in --lora"]);
    fails_saying(&mut generate(&[&embedder]), &["embeds or reranks"]);
    fails_saying(&mut generate(&[&model("llama"), "--chat-template", &json]), &["not a Jinja template"]);
    fails_saying(tailrace(&["convert", &embedder]).arg(folder.path().join("copy")), &["embeds or reranks"]);
}
