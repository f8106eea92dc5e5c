//! Whatever a release offered is still offered.
//!
//! `tests/fixtures/releases/` lists what each had. To add one, run this test with `TAILRACE_RECORD=NAME`, and with
//! `TAILRACE_RECORD_BINARY` if the release is another build than this.

use std::{collections::BTreeSet, env, fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::harness::{Server, model, run, succeeds};

type Surface = BTreeSet<String>;

/// Schemas may refer to themselves.
const SCHEMA_DEPTH: usize = 4;

#[test]
fn nothing_that_a_release_offered_has_gone() {
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/releases");
    let own = env!("CARGO_BIN_EXE_tailrace");
    if let Ok(name) = env::var("TAILRACE_RECORD") {
        let lines = surface(&env::var("TAILRACE_RECORD_BINARY").unwrap_or(own.into())).into_iter();
        fs::write(releases.join(name + ".txt"), lines.map(|line| line + "\n").collect::<String>()).unwrap();
    }
    let offered = surface(own);
    let lists: Vec<_> =
        fs::read_dir(releases).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(!lists.is_empty());
    let gone: Vec<_> = lists.iter().flat_map(|list| list.lines()).filter(|line| !offered.contains(*line)).collect();
    assert!(gone.is_empty(), "these have gone: {gone:#?}");
}

fn surface(binary: &str) -> Surface {
    let mut surface = Surface::new();
    let tailrace = |arguments: &[&str]| run(binary, arguments);
    add_settings(&tailrace, &mut surface);

    let experts = model("mixtral");
    let offloaded = ["--model", &experts, "--expert-slots", "2"];
    for command in [&["inspect", "--json"][..], &["bench", "--json", "--prompt-tokens", "8", "--generate-tokens", "4"]]
    {
        let printed = succeeds(tailrace(command).args(offloaded));
        add_fields(&serde_json::from_str(&printed).unwrap(), &format!("output {} ", command[0]), &mut surface);
    }
    let (server, _log) = Server::spawn(tailrace(&["serve", "--port", "0", "--log-level", "info"]).args(offloaded));
    add_routes(&server, &mut surface);
    add_replies(&server, &mut surface);
    let metrics = server.call("GET", "/metrics", "").1;
    surface.extend(metrics.lines().filter_map(|line| Some(format!("metric {}", line.strip_prefix("# TYPE ")?))));
    surface
}

/// Commands, their flags and variables, and the keys that a config file may have.
fn add_settings(tailrace: &impl Fn(&[&str]) -> Command, surface: &mut Surface) {
    let help = succeeds(&mut tailrace(&["--help"]));
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let help = succeeds(&mut tailrace(&[command, "--help"]));
        // Wrapped descriptions are indented further.
        let usages = help.lines().filter(|line| !line.starts_with("        ")).map(str::trim);
        let usages = usages.filter(|line| line.starts_with('-')).filter_map(|line| line.split("  ").next());
        let flags = usages
            .flat_map(|usage| usage.split([' ', ',', '[']))
            .filter(|word| word.len() > 1 && word.starts_with('-'));
        surface.extend(flags.map(|flag| format!("flag {command} {flag}")));
        let variables = help.split("[env:").skip(1).filter_map(|rest| rest.trim_start().split([']', '=']).next());
        surface.extend(variables.map(|variable| format!("variable {variable}")));
    }

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.toml");
    let is_key = |key: &String| {
        fs::write(&file, format!("{key} = []")).unwrap();
        let output = tailrace(&["inspect", "--model", &model("llama"), "--config"]).arg(&file).output().unwrap();
        !String::from_utf8_lossy(&output.stderr).contains("is not a setting")
    };
    assert!(!is_key(&"no_such_key".into()));
    let keys = surface.iter().filter_map(|line| Some(line.strip_prefix("variable TAILRACE_")?.to_lowercase()));
    surface.extend(keys.filter(is_key).map(|key| format!("key {key}")).collect::<Vec<_>>());
}

/// Every route, with the fields of its request and its reply as the OpenAPI document has them.
fn add_routes(server: &Server, surface: &mut Surface) {
    let document: Value = serde_json::from_str(&server.call("GET", "/openapi.json", "").1).unwrap();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap().iter().filter(|(key, _)| *key != "parameters") {
            let (status, text) = server.call(&method.to_uppercase(), &path.replace(['{', '}'], ""), "{}");
            let is_routed = matches!(status, 200 | 400 | 404) && !text.contains("there is no route");
            assert!(is_routed, "{method} {path} gave {status}");
            surface.insert(format!("route {method} {path}"));
            for (side, body) in [("request", &operation["requestBody"]), ("reply", &operation["responses"]["200"])] {
                let schema = &body["content"]["application/json"]["schema"];
                add_schema(&document, schema, &format!("{side} {path} "), SCHEMA_DEPTH, surface);
            }
        }
    }
}

fn add_schema(document: &Value, schema: &Value, path: &str, depth: usize, surface: &mut Surface) {
    let referred = schema["$ref"].as_str().and_then(|reference| document.pointer(&reference[1..]));
    let alternatives =
        ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    for inner in referred.into_iter().chain(schema.get("items")).chain(alternatives) {
        add_schema(document, inner, path, depth, surface);
    }
    for (name, inner) in schema["properties"].as_object().into_iter().flatten().filter(|_| depth > 0) {
        let path = format!("{path}.{name}");
        add_schema(document, inner, &path, depth - 1, surface);
        surface.insert(path);
    }
}

/// The fields that really come back, in streams and errors too.
fn add_replies(server: &Server, surface: &mut Surface) {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let usage = json!({"include_usage": true});
    for (route, mut body) in [
        (
            "/v1/chat/completions",
            json!({"messages": messages, "logprobs": true, "top_logprobs": 1, "stream_options": usage}),
        ),
        ("/v1/completions", json!({"prompt": "Hello", "logprobs": 1, "stream_options": usage})),
        ("/v1/responses", json!({"input": messages, "max_output_tokens": 16})),
        ("/v1/messages", json!({"messages": messages})),
    ] {
        body["max_tokens"] = json!(16);
        for (kind, stream, temperature) in [("reply", false, 0), ("event", true, 0), ("error", false, -1)] {
            body["stream"] = json!(stream);
            body["temperature"] = json!(temperature);
            let text = server.call("POST", route, &body.to_string()).1;
            for line in text.lines().map(|line| line.trim_start_matches("data: ")).filter(|line| line.starts_with('{'))
            {
                add_fields(&serde_json::from_str(line).unwrap(), &format!("{kind} {route} "), surface);
            }
            surface.extend(
                text.lines().filter_map(|line| Some(format!("event {route} {}", line.strip_prefix("event: ")?))),
            );
        }
    }
}

fn add_fields(value: &Value, path: &str, surface: &mut Surface) {
    value.as_array().into_iter().flatten().for_each(|item| add_fields(item, path, surface));
    // In Completions, the keys of `top_logprobs` are tokens.
    for (name, inner) in value.as_object().into_iter().flatten().filter(|_| !path.ends_with(".logprobs.top_logprobs")) {
        let path = format!("{path}.{name}");
        add_fields(inner, &path, surface);
        surface.insert(path);
    }
}
