//! What goes out with the binary: its version, its completions and the dashboard.

#[allow(dead_code, reason = "the build script uses the rest")]
#[path = "../../build/package.rs"]
mod package;

use serde_json::{Value, json};

use crate::harness::{Server, fails_saying, model, succeeds, tailrace};

#[test]
fn the_version_names_mlx_and_the_device() {
    let served: Value =
        serde_json::from_str(&Server::start(&model("llama"), &[]).call("GET", "/version", "").1).unwrap();
    let backend = served["backend"].as_str().unwrap();
    assert!(backend.starts_with("MLX 0."), "{backend}");
    assert_eq!(
        succeeds(&mut tailrace(&["--version"])),
        format!("tailrace {} ({backend})\n", env!("CARGO_PKG_VERSION"))
    );
    fails_saying(&mut tailrace(&[]), &["Usage", "serve"]);
}

#[test]
fn the_build_takes_the_mlx_package_that_the_driver_can_run() {
    for (backend, driver, expected) in [
        (None, None, "mlx-cpu"),
        (None, Some(12020), "mlx-cpu"),
        (None, Some(12040), "mlx-cuda-12"),
        (None, Some(12090), "mlx-cuda-12"),
        (None, Some(13000), "mlx-cuda-13"),
        (Some("cuda"), None, "mlx-cuda-13"),
        (Some("cuda"), Some(12080), "mlx-cuda-12"),
        (Some("cuda12"), Some(13000), "mlx-cuda-12"),
        (Some("cuda13"), Some(12080), "mlx-cuda-13"),
        (Some("cpu"), Some(13000), "mlx-cpu"),
    ] {
        assert_eq!(package::choose(backend, false, driver).unwrap().name, expected, "{backend:?} {driver:?}");
    }
    assert_eq!(package::choose(None, true, None).unwrap().name, "mlx-metal");
    assert!(package::choose(Some("rocm"), false, None).is_err());
}

#[test]
fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = succeeds(&mut tailrace(&["completions", shell]));
        assert!(script.contains("inspect") && script.contains("memory-limit"), "{shell}");
    }
}

#[test]
fn every_metric_on_the_dashboard_is_exported() {
    let server = Server::start(&model("mixtral"), &["--expert-slots", "2"]);
    server.post("/v1/completions", &json!({ "prompt": [1, 2, 3], "max_tokens": 2 }));
    let exported = server.call("GET", "/metrics", "").1;
    let exported: Vec<&str> = exported.lines().filter_map(|line| line.split([' ', '{']).next()).collect();

    let dashboard: Value = serde_json::from_str(include_str!("../../config/grafana.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    for query in targets.map(|target| &target["expr"]).chain([&dashboard["templating"]["list"][1]["query"]]) {
        let words = query.as_str().unwrap().split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
        let names: Vec<&str> = words.filter(|word| word.starts_with("tailrace_") || word.contains(':')).collect();
        assert!(!names.is_empty() && names.iter().all(|name| exported.contains(name)), "{query}");
    }
}
