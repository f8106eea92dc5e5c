//! Hub ids, against a hub on loopback and an empty cache.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    encoders::encoder,
    harness::{fails_saying, model, succeeds, tailrace},
    mock_hub::{MockHub, WEIGHTS, sha256},
};

const ID: &str = "acme/tiny";

struct User {
    hub: MockHub,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        Self { hub: MockHub::start(), home: TempDir::new().unwrap() }
    }

    fn run(&self, command: &str, model: &str) -> Command {
        let mut command = tailrace(&[command, "--model", model]);
        let is_ours = |name: &str| ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"].iter().any(|it| name.starts_with(it));
        for (name, _) in std::env::vars().filter(|(name, _)| is_ours(name)) {
            command.env_remove(name);
        }
        command.env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn download(&self, model: &str) -> PathBuf {
        succeeds(&mut self.run("download", model)).trim_end().into()
    }

    fn generate(&self, model: &str) -> Command {
        let mut command = self.run("generate", model);
        command.args(["--raw", "--max-tokens", "4", "--temperature", "0", "hello"]);
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--acme--tiny").join(path)
    }

    fn weights(&self) -> Vec<u8> {
        self.hub.state().files[WEIGHTS].clone()
    }

    fn assert_whole(&self, folder: &Path) {
        assert!(fs::read(folder.join(WEIGHTS)).unwrap() == self.weights());
    }

    fn leave_partial(&self, bytes: &[u8]) {
        fs::create_dir_all(self.cached("blobs")).unwrap();
        fs::write(self.cached(&format!("blobs/{}.incomplete", sha256(&self.weights()))), bytes).unwrap();
    }

    fn files_read(&self) -> Vec<String> {
        self.hub.state().reads.iter().map(|read| read.0.clone()).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

#[test]
fn an_encoder_comes_with_its_modules_and_is_then_found_without_the_hub() {
    let user = User::new();
    let wanted = [
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
        "config.json",
        "config_sentence_transformers.json",
        WEIGHTS,
        "modules.json",
        "sentence_bert_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    let files = wanted.map(|name| (name.into(), fs::read(encoder("bert-dense/") + name).unwrap()));
    user.hub.state().files.extend(files);
    let folder = user.download(ID);
    assert_eq!(user.files_read(), wanted);
    assert!(wanted.iter().all(|name| folder.join(name).is_file()));
    let requests = user.hub.state().requests;
    fails_saying(&mut user.generate(ID), &["generates no text"]);
    assert_eq!(user.hub.state().requests, requests);
}

#[test]
fn only_the_needed_files_land_in_the_standard_layout() {
    let user = User::new();
    let commit = "a".repeat(40);
    let folder = user.download(ID);
    assert_eq!(folder, user.cached(&format!("snapshots/{commit}")));
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), commit);
    assert_eq!(fs::read_link(folder.join(WEIGHTS)).unwrap(), Path::new("../../blobs").join(sha256(&user.weights())));
    assert_eq!(user.files_read(), ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"]);
    user.assert_whole(&folder);
}

#[test]
fn tekken_is_fetched_only_where_there_is_no_other_tokenizer() {
    let user = User::new();
    user.hub.state().files.insert("tekken.json".into(), "{}".into());
    assert!(!user.download(ID).join("tekken.json").exists());
    user.hub.state().files.remove("tokenizer.json");
    user.hub.state().commit = "b".repeat(40);
    assert_eq!(fs::read(user.download(ID).join("tekken.json")).unwrap(), b"{}");
}

#[test]
fn an_index_chooses_the_shards() {
    let user = User::new();
    let index = json!({ "weight_map": { "a": "1.safetensors", "b": "2.safetensors" } });
    user.hub.state().files.insert("model.safetensors.index.json".into(), index.to_string().into());
    user.hub.state().files.extend(["1.safetensors", "2.safetensors"].map(|name| (name.into(), name.into())));
    assert_eq!(fs::read(user.download(ID).join("2.safetensors")).unwrap(), b"2.safetensors");
    assert_eq!((user.hub.reads_of("1.safetensors").len(), user.hub.reads_of(WEIGHTS).len()), (1, 0));
}

#[test]
fn a_whole_copy_starts_without_the_hub_until_it_is_updated() {
    let user = User::new();
    let expected = succeeds(&mut user.generate(&model("llama")));
    assert_eq!(succeeds(&mut user.generate(ID)), expected);
    user.hub.state().requests = 0;
    user.hub.state().commit = "b".repeat(40);
    assert_eq!(succeeds(&mut user.generate(ID)), expected);
    assert_eq!(user.hub.state().requests, 0);
    assert!(user.download(ID).ends_with("b".repeat(40)));
    assert_eq!(user.hub.reads_of(WEIGHTS).len(), 1, "the commits share their blobs");
}

#[test]
fn another_programs_copy_is_completed_if_the_hub_answers_and_used_if_not() {
    let user = User::new();
    let folder = user.download(ID);
    fs::remove_dir_all(user.cached(".no_exist")).unwrap();
    user.hub.state().is_down = true;
    user.hub.state().requests = 0;
    succeeds(&mut user.generate(ID));
    assert_eq!(user.hub.state().requests, 1, "a usable copy does not wait for retries");
    succeeds(user.generate(ID).env("HF_HUB_OFFLINE", "1"));
    user.hub.state().is_down = false;
    fs::remove_file(folder.join("tokenizer_config.json")).unwrap();
    succeeds(&mut user.generate(ID));
    assert!(folder.join("tokenizer_config.json").is_file());
}

#[test]
fn an_interrupted_download_resumes() {
    for ignores_ranges in [false, true] {
        let user = User::new();
        let last = user.weights().len() - 1;
        user.leave_partial(&user.weights()[..1000]);
        user.hub.state().ignores_ranges = ignores_ranges;
        user.hub.state().hangs_up_after = Some(5000);
        user.assert_whole(&user.download(ID));
        let second = if ignores_ranges { 5000 } else { 6000 };
        assert_eq!(user.hub.reads_of(WEIGHTS), [Some([1000, last]), Some([second, last])]);
    }
}

#[test]
fn wrong_bytes_never_reach_the_snapshot() {
    let user = User::new();
    user.hub.state().spoils_weights = true;
    fails_saying(&mut user.run("download", ID), &[WEIGHTS, "checksum"]);
    assert!(!user.cached(&format!("blobs/{}", sha256(&user.weights()))).exists());
    user.hub.state().spoils_weights = false;
    user.leave_partial(b"left by a crash");
    let folder = user.download(ID);
    user.assert_whole(&folder);
    fs::write(folder.join(WEIGHTS), b"cut short").unwrap();
    user.assert_whole(&user.download(ID));
}

#[test]
fn processes_that_start_together_download_once() {
    let user = User::new();
    let processes =
        [(); 4].map(|()| user.run("download", ID).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    for output in processes.map(|process| process.wait_with_output().unwrap()) {
        user.assert_whole(Path::new(String::from_utf8(output.stdout).unwrap().trim_end()));
    }
    assert_eq!(user.hub.reads_of(WEIGHTS), [None]);
}

#[test]
fn inspect_reads_headers_alone() {
    for ignores_ranges in [false, true] {
        let user = User::new();
        user.hub.state().ignores_ranges = ignores_ranges;
        let plan = |model| serde_json::from_str::<Value>(&succeeds(user.run("inspect", model).arg("--json"))).unwrap();
        assert_eq!(plan(ID)["weights"].as_u64().unwrap(), plan(&model("llama"))["weights"]);
        let header = usize::from_le_bytes(user.weights()[..8].try_into().unwrap());
        assert_eq!(user.hub.reads_of(WEIGHTS), [Some([0, 7]), Some([8, 7 + header])]);
        assert_eq!(user.cached("blobs").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_model_that_cannot_be_loaded_is_refused_before_its_weights() {
    for (config, cause) in [
        (json!({ "model_type": "opt" }), "\"opt\" is unknown"),
        (json!({ "model_type": "idefics3", "text_config": { "model_type": "opt" } }), "\"opt\" is unknown"),
        (json!({ "model_type": "llama", "quantization_config": { "quant_method": "hqq" } }), "\"hqq\""),
    ] {
        let user = User::new();
        user.hub.state().files.insert("config.json".into(), config.to_string().into());
        fails_saying(&mut user.run("download", ID), &[ID, cause]);
        assert_eq!(user.files_read(), ["config.json"]);
    }
}

fn gguf_folder(name: &str) -> String {
    format!("{}/tests/fixtures/gguf/models/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A repository of GGUF files, with the config that such repositories often keep.
fn gguf_user() -> User {
    let user = User::new();
    let read = |folder, name| fs::read(format!("{}/{name}", gguf_folder(folder))).unwrap();
    let files = [
        ("config.json", b"{}".to_vec()),
        ("mmproj-Q4_K_M.gguf", b"a tower".to_vec()),
        ("tiny-UD-Q4_K_M.gguf", b"another mix".to_vec()),
        ("tiny-Q4_K_M.gguf", read("llama-k", "model-Q4_K_M.gguf")),
        ("tiny.Q4_0-00001-of-00002.gguf", read("mixtral", "model-Q4_0-00001-of-00002.gguf")),
        ("tiny.Q4_0-00002-of-00002.gguf", read("mixtral", "model-Q4_0-00002-of-00002.gguf")),
    ];
    user.hub.state().files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
    user
}

#[test]
fn a_tag_fetches_one_gguf_model_which_then_starts_without_the_hub() {
    let user = gguf_user();
    let split = succeeds(&mut user.generate(&gguf_folder("mixtral")));
    assert_eq!(succeeds(&mut user.generate("acme/tiny:q4_0")), split);
    assert_eq!(user.files_read(), ["tiny.Q4_0-00001-of-00002.gguf", "tiny.Q4_0-00002-of-00002.gguf"]);
    let usual = succeeds(&mut user.generate(&(gguf_folder("llama-k") + "/model-Q4_K_M.gguf")));
    assert_eq!(succeeds(&mut user.generate(ID)), usual);
    assert_eq!(user.files_read().len(), 3);
    user.hub.state().requests = 0;
    assert_eq!(succeeds(&mut user.generate(ID)), usual);
    assert_eq!(succeeds(&mut user.generate("acme/tiny:Q4_0")), split);
    assert_eq!(user.hub.state().requests, 0);
    fails_saying(&mut user.run("download", "acme/tiny:Q4_K"), &["tagged Q4_K", "tiny-Q4_K_M.gguf"]);
}

#[test]
fn a_gguf_is_inspected_or_refused_from_its_header_alone() {
    let user = gguf_user();
    let name = "tiny-Q4_K_M.gguf";
    user.hub.state().files.get_mut(name).unwrap().extend([0; 1 << 18]);
    let plan =
        |model: &str| serde_json::from_str::<Value>(&succeeds(user.run("inspect", model).arg("--json"))).unwrap();
    assert_eq!(plan(ID)["weights"].as_u64().unwrap(), plan(&gguf_folder("llama-k"))["weights"]);
    let good = user.hub.state().files[name].clone();
    for (landmark, offset, byte, cause) in [("ffn_up.weight", 33, 11, "Q3_K"), ("gpt-2", 4, b'9', "\"gpt-9\"")] {
        let mut bytes = good.clone();
        bytes[good.windows(landmark.len()).position(|it| it == landmark.as_bytes()).unwrap() + offset] = byte;
        user.hub.state().files.insert(name.into(), bytes);
        fails_saying(&mut user.run("download", ID), &[cause, "fetch"]);
    }
    assert_eq!(user.hub.reads_of(name), [Some([0, 65_535]); 3]);
}

#[test]
fn a_gated_model_takes_its_token_from_the_variable_or_the_file() {
    let user = User::new();
    user.hub.state().token = Some("secret");
    fails_saying(&mut user.run("download", ID), &["gated", "HF_TOKEN"]);
    succeeds(user.run("download", ID).env("HF_TOKEN", "secret"));
    fs::write(user.home.path().join("token"), "secret\r\n").unwrap();
    let folder = succeeds(user.run("download", ID).env("HF_HOME", "~"));
    assert!(Path::new(&folder).starts_with(user.home.path().join("hub")));
}

#[test]
fn an_expired_token_is_dropped_for_a_public_model_and_named_for_any_other() {
    let user = User::new();
    user.hub.state().token = Some("secret");
    fails_saying(user.run("download", ID).env("HF_TOKEN", "expired"), &["gated", "replace the token"]);
    fails_saying(user.run("download", "acme/private").env("HF_TOKEN", "expired"), &["replace the token"]);
    user.hub.state().token = None;
    user.hub.state().tokens.clear();
    user.assert_whole(Path::new(succeeds(user.run("download", ID).env("HF_TOKEN", "expired")).trim_end()));
    assert_eq!(user.hub.state().tokens, ["expired"]);
}

#[test]
fn a_withheld_token_is_never_sent() {
    let user = User::new();
    user.hub.state().token = Some("secret");
    let variables = [("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
    fails_saying(user.run("download", ID).envs(variables), &["gated", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    assert!(user.hub.state().tokens.is_empty());
}

#[test]
fn every_kind_of_request_is_tried_again() {
    for (command, path) in [("download", "revision"), ("download", "cursor=2"), ("download", "cdn"), ("inspect", "cdn")]
    {
        let user = User::new();
        user.hub.state().refusals = vec![(path, "503 Unavailable")];
        succeeds(&mut user.run(command, ID));
        assert!(user.hub.state().refusals.is_empty(), "{command} never asked for {path}");
    }
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let user = User::new();
    user.hub.state().refusals = vec![("tree", "429 Too Many Requests\r\nratelimit: \"api\";r=0;t=0")];
    let start = Instant::now();
    user.download(ID);
    assert!(start.elapsed().as_secs() >= 1);
    user.hub.state().refusals = vec![("tree", "429 Too Many Requests\r\nretry-after: 7200")];
    fails_saying(&mut user.run("download", ID), &["try again in 2h", "429", "HF_TOKEN"]);
}

#[test]
fn a_huge_file_is_asked_for_in_ranges_and_a_refusal_names_xet() {
    let user = User::new();
    user.hub.state().huge_size = Some(60_000_000_000);
    fails_saying(&mut user.run("download", ID), &["400", "Xet", "hf download acme/tiny model.safetensors"]);
    assert_eq!(user.hub.reads_of(WEIGHTS), [Some([0, 9_999_999_999])]);
}

#[test]
fn a_socks_proxy_carries_every_request() {
    let user = User::new();
    let proxy = user.hub.endpoint.replace("http", "socks5");
    succeeds(user.run("download", ID).env("HTTP_PROXY", proxy).env_remove("NO_PROXY").env_remove("no_proxy"));
    let state = user.hub.state();
    assert_eq!(state.tunnels, state.requests);
}

#[test]
fn names_are_folders_or_ids_with_revisions() {
    let user = User::new();
    std::os::unix::fs::symlink(model("llama"), user.home.path().join("my model@2")).unwrap();
    assert_eq!(user.download("~/my model@2/"), user.home.path().join("my model@2"));
    assert_eq!(user.download("acme/tiny@refs/pr/1"), user.download(&format!("acme/tiny/@{}", "a".repeat(40))));
    assert!(user.cached("refs/refs/pr/1").is_file());
    for (name, cause) in [
        ("./absent", "no folder"),
        ("~/absent", "no folder"),
        ("acme/absent", "no such model"),
        ("acme/tiny@v9", "no such branch"),
        ("acme/tiny@../..", "not a branch"),
        ("~/my model@2/config.json", "is a file"),
    ] {
        fails_saying(&mut user.run("download", name), &[cause]);
    }
    fails_saying(user.run("download", ID).env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE"]);
}
