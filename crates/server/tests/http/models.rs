//! Several models behind one server. Each says its own name.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use serde_json::{Value, json};
use tailrace_engine::{
    Engine, Worker, give_way,
    testing::{FakeRunner, Next, config},
};
use tailrace_server::{Catalog, Generator, Kind, Loaded, ModelSpec};

use crate::{
    checkpoint::{self, VOCABULARY},
    harness::{CHAT, Reply, Server, Setup, eventually, hi, joined, say},
};

/// A prompt with this token is answered without end.
const ENDLESS: u32 = b'~' as u32;
const PANIC: u32 = b'^' as u32;

/// `+a` for a load of `a`, and `-a` when its memory is freed.
type History = Arc<Mutex<Vec<String>>>;

struct Memory(&'static str, History);

impl Drop for Memory {
    fn drop(&mut self) {
        self.1.lock().unwrap().push(format!("-{}", self.0));
    }
}

struct Shelf {
    worker: Worker,
    history: History,
    /// Holds loads back while it is set.
    is_slow: Arc<AtomicBool>,
}

impl Shelf {
    fn new() -> Self {
        Self { worker: Worker::start(Duration::ZERO, || {}), history: History::default(), is_slow: Arc::default() }
    }

    /// It takes one byte of the room.
    fn model(&self, name: &'static str) -> ModelSpec {
        let (worker, history, is_slow) = (self.worker.clone(), self.history.clone(), self.is_slow.clone());
        let load = move || {
            let (history, is_slow) = (history.clone(), is_slow.clone());
            let engine = Engine::start_on(&worker, config(), None, move || {
                history.lock().unwrap().push(format!("+{name}"));
                let memory = Memory(name, history);
                while is_slow.load(SeqCst) {
                    give_way();
                }
                if name == "damaged" {
                    return Err("a tensor is missing".into());
                }
                let mut runner = FakeRunner::new(move |row| match &memory {
                    _ if row.prompt.contains(&ENDLESS) => Next::Token(97),
                    _ if row.prompt.contains(&PANIC) => Next::Panic,
                    Memory(name, _) => say(name, row),
                });
                (runner.info.vocab_size, runner.info.context_length) = (VOCABULARY, 1 << 19);
                runner.step_time = Duration::from_millis(1);
                Ok(Box::new(runner))
            });
            Ok(Loaded::Generator(Generator::new(engine, checkpoint::processor(), Setup::saying("").generator).unwrap()))
        };
        ModelSpec { memory_bytes: 1, ..ModelSpec::new(name.into(), Ok(Box::new(load))) }
    }

    async fn serve(&self, room: usize, models: Vec<ModelSpec>) -> Server {
        let catalog = Catalog { worker: self.worker.clone(), models, room };
        Server::start(Setup::saying("").server, catalog, None, Arc::default()).await
    }

    fn history(&self) -> String {
        self.history.lock().unwrap().join(" ")
    }
}

async fn ask(server: &Server, model: &str) -> Reply {
    server.chat(json!({"model": model})).await
}

fn saying(model: &str, text: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": text}], "stream": text == "~"})
}

async fn states(server: &Server) -> Value {
    server.get("/health").await.json()["models"].take()
}

#[tokio::test]
async fn every_route_takes_the_model_that_it_names() {
    let shelf = Shelf::new();
    let embedder = ModelSpec { kind: Kind::Embed, ..shelf.model("vectors") };
    let b = ModelSpec { source: "org/b".into(), ..shelf.model("b") };
    let server = shelf.serve(1, vec![shelf.model("a"), b, embedder]).await;
    let list = server.get("/v1/models").await.json();
    let cards = list["data"].as_array().unwrap().iter().map(|card| json!([card["id"], card["kind"], card["state"]]));
    let expected =
        json!([["a", "generate", "loaded"], ["b", "generate", "unloaded"], ["vectors", "embed", "unloaded"]]);
    assert_eq!((cards.collect::<Value>(), &list["last_id"]), (expected, &json!("vectors")));
    assert_eq!(server.get("/v1/models/org/b").await.json()["id"], "b");
    assert_eq!(shelf.history(), "+a");

    for (path, text) in [
        (CHAT, "/choices/0/message/content"),
        ("/v1/completions", "/choices/0/text"),
        ("/v1/responses", "/output/0/content/0/text"),
        ("/v1/messages", "/content/0/text"),
    ] {
        for (asked, name) in [("b", "b"), ("gpt-4o", "a"), ("B:latest", "b"), ("", "a"), ("org/b", "b")] {
            let prompt = (path == "/v1/completions").then_some("Hi");
            let reply = server.post(path, hi(json!({"model": asked, "input": "Hi", "prompt": prompt}))).await.json();
            assert_eq!((reply.pointer(text).unwrap(), &reply["model"]), (&json!(name), &json!(name)), "{path} {asked}");
        }
    }
    for path in ["/tokenize", "/detokenize", "/infill", "/v1/messages/count_tokens", "/v1/responses/input_tokens"] {
        ask(&server, "a").await.json();
        server.post(path, hi(json!({"model": "b", "input": "a", "tokens": [1], "input_prefix": "a"}))).await.json();
        assert_eq!(states(&server).await["b"], "loaded", "{path}");
    }
    server.get("/tokenizer_info?model=a").await.json();
    assert_eq!(states(&server).await["a"], "loaded");
    assert_eq!(ask(&server, "vectors").await.error(400)["param"], "model");
}

#[tokio::test]
async fn the_least_recently_used_makes_room_and_its_counts_go_on() {
    let shelf = Shelf::new();
    let server = shelf.serve(2, ["a", "b", "c\"\\"].map(|name| shelf.model(name)).into()).await;
    for name in ["b", "a", "c\"\\", "a", "b"] {
        // Long enough for the last model to stop lingering.
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert_eq!(ask(&server, name).await.content(), name);
    }
    assert_eq!(shelf.history(), r#"+a +b -b +c"\ -c"\ +b"#);
    for (name, value) in [
        (r#"tailrace_generated_tokens_total{model="b"}"#, 4.0),
        (r#"tailrace_generated_tokens_total{model="c\"\\"}"#, 4.0),
        (r#"tailrace_first_token_seconds_count{model="b"}"#, 2.0),
        (r#"tailrace_model_loads_total{model="b"}"#, 2.0),
        (r#"tailrace_model_loaded{model="c\"\\"}"#, 0.0),
        ("tailrace_memory_limit_bytes", 2147483648.0),
        ("vllm:num_requests_running", 0.0),
    ] {
        assert_eq!(server.metric(name).await, value, "{name}");
    }
}

#[tokio::test]
async fn requests_wait_for_one_load_while_another_model_answers() {
    let shelf = Shelf::new();
    let server = shelf.serve(2, vec![shelf.model("a"), shelf.model("b")]).await;
    shelf.is_slow.store(true, SeqCst);
    let meanwhile = async {
        server.until_metric(r#"tailrace_requests_waiting{model="b"}"#, 2.0).await;
        eventually(async || shelf.history() == "+a +b").await;
        assert_eq!(ask(&server, "a").await.content(), "a");
        assert_eq!(states(&server).await, json!({"a": "loaded", "b": "loading"}));
        shelf.is_slow.store(false, SeqCst);
    };
    let (first, second, ()) = tokio::join!(ask(&server, "b"), ask(&server, "b"), meanwhile);
    assert_eq!([first.content(), second.content()], ["b", "b"]);
    assert_eq!(shelf.history(), "+a +b");
}

#[tokio::test]
async fn a_busy_model_ends_its_stream_before_it_makes_room_and_takes_no_more() {
    let shelf = Shelf::new();
    let server = shelf.serve(1, vec![shelf.model("a"), shelf.model("b")]).await;
    let mut stream = server.open(CHAT, saying("a", "~")).await;
    let waiting = |model: &str| format!(r#"tailrace_requests_waiting{{model="{model}"}}"#);
    let until_closed = async || {
        server.until_metric(&waiting("b"), 1.0).await;
        eventually(async || tokio::time::timeout(Duration::from_millis(300), ask(&server, "a")).await.is_err()).await;
    };

    // A request that gives up no longer keeps the others out.
    tokio::select! {
        _ = ask(&server, "b") => panic!("there was no room"),
        () = until_closed() => {}
    }
    assert_eq!(ask(&server, "a").await.content(), "a");

    let later = async {
        until_closed().await;
        assert!(stream.chunk().await.unwrap().is_some());
        let end_stream = async {
            server.until_metric(&waiting("a"), 1.0).await;
            assert_eq!(shelf.history(), "+a");
            drop(stream);
        };
        tokio::join!(ask(&server, "a"), end_stream).0
    };
    let (earlier, later) = tokio::join!(ask(&server, "b"), later);
    assert_eq!([earlier.content(), later.content()], ["b", "a"]);
    assert_eq!(shelf.history(), "+a -a +b -b +a");
}

#[tokio::test]
async fn a_failed_load_or_a_panic_fails_only_its_own_requests() {
    let shelf = Shelf::new();
    let absent = ModelSpec::new("absent".into(), Err("there is no such folder".into()));
    let server = shelf.serve(3, vec![shelf.model("a"), shelf.model("damaged"), absent, shelf.model("b")]).await;
    let stream = server
        .open(CHAT, hi(json!({"stream": true, "max_tokens": 200, "messages": saying("", "~")["messages"]})))
        .await;
    for (name, cause) in [("damaged", "a tensor is missing"), ("absent", "there is no such folder")].repeat(2) {
        let error = ask(&server, name).await.error(503);
        assert_eq!(error["message"], format!("cannot load {name}: {cause}"));
        assert_eq!(server.get(&format!("/v1/models/{name}")).await.json()["load_error"], cause);
    }
    server.post(CHAT, saying("b", "^")).await.error(503);
    let expected = json!({"a": "loaded", "damaged": "failed", "absent": "failed", "b": "unloaded"});
    eventually(async || states(&server).await == expected).await;
    assert_eq!(ask(&server, "b").await.content(), "b");
    assert_eq!(joined(&Reply::read(stream).await.events(), "/choices/0/delta/content").len(), 200);
    assert_eq!(shelf.history(), "+a +damaged -damaged +b -b +b");
}

#[tokio::test]
async fn an_idle_model_is_unloaded_even_if_it_is_the_only_one() {
    let shelf = Shelf::new();
    let idle_timeout = Some(Duration::from_millis(30));
    let server = shelf.serve(1, vec![ModelSpec { idle_timeout, ..shelf.model("a") }]).await;
    eventually(async || shelf.history() == "+a -a").await;
    assert_eq!(server.get("/health").await.json(), json!({"status": "ok"}));
    let long = server.chat(json!({"max_tokens": 100, "messages": saying("", "~")["messages"]})).await;
    assert_eq!(long.content(), "a".repeat(100));
    eventually(async || shelf.history() == "+a -a +a -a").await;
    assert_eq!(server.metric("tailrace_generated_tokens_total").await, 100.0);
}
