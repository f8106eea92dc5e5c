//! Starts a server, and talks to it.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use reqwest::{Client, Method, RequestBuilder, header::HeaderMap};
use serde_json::{Value, json};
use tailrace_engine::{
    SampleRow,
    testing::{self, FakeRunner, Next},
};
use tailrace_server::{Catalog, Generator, GeneratorConfig, Loaded, ModelSpec, SamplingOptions, ServerConfig};
use tailrace_types::Sampling;
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle};

use crate::checkpoint::{self, END, VOCABULARY};

pub const CHAT: &str = "/v1/chat/completions";
pub const CONTEXT: usize = 1024;

/// The prompt and the sampling of every sequence that has drawn a token.
type Seen = Arc<Mutex<Vec<(String, Sampling)>>>;

pub struct Setup {
    pub server: ServerConfig,
    pub generator: GeneratorConfig,
    pub engine: tailrace_engine::Config,
    pub runner: FakeRunner,
    /// Holds the load back until it is sent to.
    pub loaded: Option<oneshot::Receiver<()>>,
    seen: Seen,
}

/// The next token of a model that says `text` and ends its turn.
pub fn say(text: &str, row: &SampleRow<'_>) -> Next {
    Next::Token(text.as_bytes().get(row.generated.len()).map_or(END, |&byte| byte.into()))
}

impl Setup {
    pub fn saying(text: &'static str) -> Self {
        Self::scripted(move |row| say(text, row))
    }

    pub fn scripted(mut script: impl FnMut(&SampleRow<'_>) -> Next + Send + 'static) -> Self {
        let seen = Seen::default();
        let record = seen.clone();
        let mut runner = FakeRunner::new(move |row| {
            if row.generated.is_empty() {
                record.lock().unwrap().push((checkpoint::spell(row.prompt), row.sampling.clone()));
            }
            script(row)
        });
        (runner.info.vocab_size, runner.info.context_length) = (VOCABULARY, CONTEXT);
        let server = ServerConfig {
            api_key: None,
            cors_origins: Vec::new(),
            max_body_bytes: 16 << 20,
            response_store_bytes: 16 << 20,
            client_timeout: Duration::from_secs(60),
            progress_interval: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(60),
            backend: "scripted".into(),
        };
        let generator = GeneratorConfig {
            model_name: "tiny/bytes".into(),
            sampling: SamplingOptions::default(),
            max_images: 4,
            max_image_bytes: 1000,
            image_timeout: Duration::from_secs(60),
            allow_private_image_urls: false,
            progress_interval: Duration::from_secs(60),
            prepare_threads: 2,
        };
        Self { server, generator, engine: testing::config(), runner, loaded: None, seen }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub async fn start(self) -> Server {
        let engine = self.runner.start(self.engine);
        let worker = engine.lease().worker().clone();
        let name = self.generator.model_name.clone();
        let generator = Generator::new(engine, checkpoint::processor(), self.generator).unwrap();
        let model = ModelSpec::new(name, Ok(Box::new(move || Ok(Loaded::Generator(generator.clone())))));
        Server::start(self.server, Catalog { worker, models: vec![model], room: 0 }, self.loaded, self.seen).await
    }
}

impl Server {
    pub async fn start(
        config: ServerConfig,
        catalog: Catalog,
        loaded: Option<oneshot::Receiver<()>>,
        seen: Seen,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (waits, (stop, stopped)) = (loaded.is_some(), oneshot::channel());
        let load = async move {
            if let Some(loaded) = loaded {
                loaded.await.map_err(|_| "the download failed")?;
            }
            Ok(catalog)
        };
        let task = tokio::spawn(tailrace_server::serve(listener, config, load, async { _ = stopped.await }));
        #[allow(deprecated, reason = "the provider that the server uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let server = Server { address, client, seen, stop: Some(stop), task };
        if !waits {
            server.until_healthy().await;
        }
        server
    }
}

pub struct Server {
    pub address: SocketAddr,
    pub task: JoinHandle<Result<(), String>>,
    client: Client,
    seen: Seen,
    stop: Option<oneshot::Sender<()>>,
}

impl Server {
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    /// Returns once the headers have come.
    pub async fn open(&self, path: &str, body: Value) -> reqwest::Response {
        self.request(Method::POST, path).body(body.to_string()).send().await.unwrap()
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::read(self.open(path, body).await).await
    }

    /// Sends "Hi", with `fields` added.
    pub async fn chat(&self, fields: Value) -> Reply {
        self.post(CHAT, hi(fields)).await
    }

    pub fn last_prompt(&self) -> String {
        self.seen.lock().unwrap().last().unwrap().0.clone()
    }

    /// The sampling of each sequence since the last call.
    pub fn take_samplings(&self) -> Vec<Sampling> {
        self.seen.lock().unwrap().drain(..).map(|(_, sampling)| sampling).collect()
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").await.text;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    pub async fn until_metric(&self, name: &str, value: f64) {
        eventually(async || self.metric(name).await == value).await;
    }

    pub async fn until_healthy(&self) {
        eventually(async || self.get("/health").await.status == 200).await;
    }

    pub fn signal_shutdown(&mut self) {
        self.stop = None;
    }
}

pub async fn eventually(holds: impl AsyncFn() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting).await.expect("the condition never held");
}

pub fn merged(mut base: Value, fields: Value) -> Value {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    base
}

pub fn hi(fields: Value) -> Value {
    merged(json!({"model": "any", "messages": [{"role": "user", "content": "Hi"}]}), fields)
}

/// The strings at `pointer` in each of `values`, joined.
pub fn joined(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::read(request.send().await.unwrap()).await
    }

    pub async fn read(response: reqwest::Response) -> Self {
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        Self { status, headers, text: String::from_utf8(response.bytes().await.unwrap().into()).unwrap() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The first choice's text.
    #[track_caller]
    pub fn content(&self) -> Value {
        self.json()["choices"][0]["message"]["content"].take()
    }

    /// Checks the status and OpenAI's error shape, and returns the error.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        assert_eq!(self.headers["content-type"], "application/json");
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        assert!(["message", "type", "code"].iter().all(|field| error[field].is_string()), "{error}");
        error
    }

    /// The JSON of each `data:` line.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        assert_eq!(self.headers["content-type"], "text/event-stream");
        let payloads = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        payloads.filter(|&data| data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The names of the events, with repeats folded.
    pub fn event_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.text.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
        names.dedup();
        names
    }
}
