//! `list` and `rm`, over a cache laid out as `huggingface_hub` does it.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{fails_saying, succeeds, tailrace};

const CONFIG: &str = r#"{"model_type": "llama"}"#;

struct Cache(TempDir);

impl Cache {
    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn write(&self, relative: &str, content: &str) {
        fs::write(with_parent(&self.path(relative)), content).unwrap();
    }

    /// The commit is one digit, repeated.
    fn add(&self, name: &str, (revision, digit): (&str, &str), file: &str, blob: &str, content: &str) {
        let commit = digit.repeat(40);
        self.write(&format!("models--owner--{name}/refs/{revision}"), &commit);
        self.write(&format!("models--owner--{name}/blobs/{blob}"), content);
        let link = self.path(&format!("models--owner--{name}/snapshots/{commit}/{file}"));
        symlink(format!("../../blobs/{blob}"), with_parent(&link)).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = tailrace(arguments);
        command.env("HF_HUB_CACHE", self.0.path()).env("HF_HUB_OFFLINE", "1");
        command
    }

    fn listed(&self) -> Value {
        let rows = succeeds(&mut self.command(&["list", "--json"]));
        let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        rows.map(|row| json!([row["name"], row["bytes"], row["complete"]])).collect()
    }

    fn freed_by(&self, name: &str) -> String {
        succeeds(&mut self.command(&["rm", name])).trim().split_once("freed ").unwrap().1.into()
    }
}

fn with_parent(path: &Path) -> &Path {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

fn cache() -> Cache {
    let cache = Cache(TempDir::new().unwrap());
    for (revision, weights) in [(("main", "a"), "1".repeat(100)), (("v1", "b"), "2".repeat(200))] {
        cache.add("dense", revision, "config.json", "config", CONFIG);
        cache.add("dense", revision, "model.safetensors", revision.1, &weights);
    }
    for file in ["m-Q8_0.gguf", "m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"] {
        cache.add("dense-GGUF", ("main", "c"), file, file, &"3".repeat(50));
    }
    cache.add("cut", ("main", "d"), "config.json", "config", CONFIG);
    cache.write("models--owner--cut/blobs/e.incomplete", "1234567");
    cache.write("datasets--owner--dense/blobs/data", "kept");
    cache
}

#[test]
fn list_names_each_model_and_rm_removes_only_the_one_named() {
    assert_eq!(Cache(TempDir::new().unwrap()).listed(), json!([]));
    let cache = cache();
    let expected = json!([
        ["owner/cut", 30, false],
        ["owner/dense", 123, true],
        ["owner/dense-GGUF:m-Q4_0-00001-of-00002.gguf", 100, true],
        ["owner/dense-GGUF:m-Q8_0.gguf", 50, true],
        ["owner/dense@v1", 223, true],
    ]);
    assert_eq!(cache.listed(), expected);
    let table = succeeds(&mut cache.command(&["list"]));
    assert!(
        table.lines().any(|row| row.starts_with("owner/dense@v1") && row.contains("223 B") && row.ends_with("llama"))
    );

    assert_eq!(cache.freed_by("owner/dense@v1"), "200 B");
    assert_eq!(cache.freed_by("owner/dense-GGUF:Q4_0"), "100 B");
    assert_eq!(cache.listed(), json!([expected[0], expected[1], expected[3]]));
    // The last 40 bytes are its ref.
    assert_eq!(cache.freed_by("owner/dense"), "163 B");
    assert_eq!(cache.listed(), json!([expected[0], expected[3]]));
    assert!(!cache.path("models--owner--dense").exists() && cache.path("datasets--owner--dense/blobs/data").exists());
}

#[test]
fn rm_refuses_whatever_is_not_plainly_a_downloaded_model() {
    let cache = cache();
    let before = cache.listed();
    let folder = cache.path("models--owner--dense");
    for (name, words) in [
        ("owner/dens", "tailrace list"),
        ("owner--dense", "tailrace list"),
        ("owner/dense@v2", "revision v2"),
        ("owner/dense-GGUF:Q5_0", "m-Q8_0.gguf"),
        (folder.to_str().unwrap(), "of your own"),
    ] {
        fails_saying(&mut cache.command(&["rm", "owner/cut", name]), &[name, words]);
    }
    fails_saying(cache.command(&["rm"]).env("TAILRACE_MODEL", "owner/dense"), &["MODEL"]);
    let download = File::create(with_parent(&cache.path(".locks/models--owner--cut/e.lock"))).unwrap();
    download.lock().unwrap();
    fails_saying(&mut cache.command(&["rm", "owner/cut"]), &["downloading"]);
    assert_eq!(cache.listed(), before);
}

#[test]
fn a_file_that_two_models_share_goes_with_the_second() {
    let cache = Cache(TempDir::new().unwrap());
    let shared = format!("blobs/ff/{}", "f".repeat(64));
    cache.write("blobs/.huggingface-shared-blobs", "1\n");
    cache.write(&shared, &"1".repeat(500));
    cache.write(&format!("{shared}.refs"), "models--owner--one/blobs/w\nmodels--owner--two/blobs/w\n");
    for name in ["one", "two"] {
        cache.add(name, ("main", "a"), "model.safetensors", "w", "");
        let blob = cache.path(&format!("models--owner--{name}/blobs/w"));
        fs::remove_file(&blob).unwrap();
        symlink(format!("../../{shared}"), blob).unwrap();
    }
    assert_eq!(cache.freed_by("owner/one"), "40 B");
    assert_eq!(cache.listed(), json!([["owner/two", 500, true]]));
    assert_eq!(cache.freed_by("owner/two"), "540 B");
    assert!(!cache.path(&shared).exists());
}
