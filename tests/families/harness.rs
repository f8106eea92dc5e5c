//! Fixtures, engines over them, and comparisons.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value;
use tailrace_engine::{Config, DiskCache, Engine, EventStream, Health, Runner, Worker};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, LoadOptions};
use tailrace_ops::Form;
use tailrace_prompt::{Chat, Detail, Image, Limit, Message, Part, Processor};
use tailrace_runner::{MemoryPlan, ModelRunner, Settings, Speculation};
use tailrace_types::{EngineError, Event, Prompt, Request, Sampled, Sampling, TokenId, Usage};
use tempfile::TempDir;

/// In log-probability, in f32.
pub const TOLERANCE: f32 = 0.01;

pub type Top = Vec<(TokenId, f32)>;

#[derive(Deserialize)]
pub struct Reference {
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<f32>,
    pub top: BTreeMap<usize, Top>,
    pub image: Option<ImageCase>,
    #[serde(default)]
    pub images: Vec<ImageCase>,
}

#[derive(Deserialize)]
pub struct ImageCase {
    pub file: String,
    pub text: String,
    pub detail: Option<String>,
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<f32>,
    pub top: Top,
}

pub struct Fixture {
    pub name: String,
    pub folder: PathBuf,
    pub reference: Reference,
}

/// Relative, so that the test binary also runs from a copy of the tree on another machine.
pub fn fixtures_folder() -> &'static Path {
    Path::new("tests/fixtures")
}

pub fn read_json<T: for<'a> Deserialize<'a>>(file: &Path) -> T {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

pub fn fixture(name: &str) -> Fixture {
    let folder = fixtures_folder().join("models").join(name);
    Fixture { name: name.into(), reference: read_json(&folder.join("reference.json")), folder }
}

pub fn each_fixture(check: impl Fn(&Fixture)) {
    let name = |folder: &Path| folder.file_name().unwrap().to_str().unwrap().to_owned();
    each_folder(&fixtures_folder().join("models"), 50, |folder| check(&fixture(&name(folder))));
}

/// Runs `check` on each folder in `parent`, or those whose names hold `TAILRACE_TEST_FIXTURE`. Reports every failure.
pub fn each_folder(parent: &Path, fewest: usize, check: impl Fn(&Path)) {
    let entries = fs::read_dir(parent).unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert!(names.len() >= fewest, "fixtures are missing");
    names.retain(|name| name.contains(&std::env::var("TAILRACE_TEST_FIXTURE").unwrap_or_default()));
    assert!(!names.is_empty(), "TAILRACE_TEST_FIXTURE names no fixture");
    let failure =
        |name: &String| tailrace_mlx::catch(|| check(&parent.join(name))).err().map(|error| format!("{name}: {error}"));
    let failures: Vec<String> = names.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} fixtures fail:\n{}", failures.len(), failures.join("\n"));
}

/// For checks of the KV cache, which is the same whatever layout the weights were stored in.
pub fn each_architecture(check: impl Fn(&Fixture)) {
    each_fixture(|fixture| {
        let twin = |suffix| fixture.name.strip_suffix(suffix).map(|name| fixture.folder.with_file_name(name));
        if !["-mlx", "-fp8"].into_iter().filter_map(twin).any(|folder| folder.exists()) {
            check(fixture);
        }
    });
}

pub fn settings() -> Settings {
    Settings {
        device: Device::best(),
        form: Form::Tuned,
        dtype: Some(Dtype::F32),
        // Tests run side by side, and a helper thread would spin on the core that another test needs.
        threads: 1,
        load: LoadOptions::default(),
        memory_limit: Some(8 << 30),
        shared_limit: None,
        prefill_chunk_size: 1024,
        max_sequences: Some(16),
        max_kv_size: None,
        kv_bits: None,
        quantizes_activations: false,
        speculation: Speculation::Off,
    }
}

pub fn plan(folder: &Path, settings: &Settings) -> MemoryPlan {
    MemoryPlan::new(&Checkpoint::open(folder).unwrap(), settings).unwrap()
}

/// Metal has no tuned form.
pub fn may_be_portable(runner: &ModelRunner) -> bool {
    runner.ops().device() == Device::Metal
}

pub fn portable() -> Settings {
    Settings { form: Form::Portable, ..settings() }
}

pub fn chunked(prefill_chunk_size: usize) -> Settings {
    Settings { prefill_chunk_size, ..settings() }
}

pub fn config(settings: &Settings) -> Config {
    Config {
        max_model_len: None,
        prefill_chunk_size: settings.prefill_chunk_size,
        max_queue: 64,
        max_kv_size: None,
        prefix_cache_bytes: Some(0),
        stall_timeout: Duration::ZERO,
    }
}

/// Stops with the test, so that no worker outlives the process's MLX.
struct TestWorker(Worker);

impl Drop for TestWorker {
    fn drop(&mut self) {
        self.0.shutdown();
    }
}

thread_local! {
    /// One for all of a test's engines. MLX keeps a thread for each worker there has been, and thousands slow every op.
    static WORKER: TestWorker = TestWorker(Worker::start(Duration::ZERO, || {}));
}

/// An engine that has been unloaded, with its disk cache written, by the time that it is dropped.
pub struct Running(pub Engine);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lease().stop();
        while !matches!(self.0.health(), Health::Dead(_)) {
            thread::sleep(Duration::from_millis(1));
        }
        self.0.lease().worker().call(|| ());
    }
}

#[derive(Debug, Default)]
pub struct Reply {
    pub prompt_logprobs: Vec<f32>,
    pub sampled: Vec<Sampled>,
    pub usage: Usage,
}

impl Running {
    pub fn new(folder: &Path, settings: Settings) -> Self {
        Self::with(folder, config(&settings), settings, |runner| runner)
    }

    pub fn with(
        folder: &Path,
        config: Config,
        settings: Settings,
        change: impl FnOnce(ModelRunner) -> ModelRunner + Send + 'static,
    ) -> Self {
        Self::of(Checkpoint::open(folder).unwrap(), config, None, settings, change)
    }

    /// With the prefix cache on, and kept in `disk`.
    pub fn on_disk(folder: &Path, settings: Settings, disk: &Path) -> Self {
        let config = Config { prefix_cache_bytes: Some(1 << 28), ..config(&settings) };
        let disk = DiskCache::open(disk, 1 << 30, b"a fixture").unwrap();
        Self::of(Checkpoint::open(folder).unwrap(), config, Some(disk), settings, |runner| runner)
    }

    pub fn of(
        checkpoint: Checkpoint,
        config: Config,
        disk: Option<DiskCache>,
        settings: Settings,
        change: impl FnOnce(ModelRunner) -> ModelRunner + Send + 'static,
    ) -> Self {
        let settings = Settings { max_kv_size: config.max_kv_size, ..settings };
        let worker = WORKER.with(|worker| worker.0.clone());
        let engine = Engine::start_on(&worker, config, disk, move || {
            let runner = ModelRunner::load(&checkpoint, &settings).map_err(|error| format!("{error:#}"))?;
            // A silent fall-back would leave the tuned form untested.
            assert!(runner.ops().form() == settings.form || may_be_portable(&runner));
            Ok(Box::new(change(runner)) as Box<dyn Runner>)
        });
        engine.blocking_ready().unwrap();
        Self(engine)
    }

    pub fn ask_all(&self, requests: Vec<Request>) -> Vec<Result<Reply, EngineError>> {
        self.0.submit(requests).unwrap().into_iter().map(collect).collect()
    }

    pub fn ask(&self, request: Request) -> Reply {
        self.ask_all(vec![request]).remove(0).unwrap()
    }

    /// The log-probability of each token of the prompt after the first, and the likeliest next tokens.
    pub fn prompt_logprobs(&self, prompt: impl Into<Prompt>) -> Reply {
        self.ask(Request { prompt_logprobs: Some(0), ..request(prompt, 1) })
    }
}

/// Greedy, with enough of the likeliest tokens that a reference's five are among them.
pub fn request(prompt: impl Into<Prompt>, max_tokens: usize) -> Request {
    Request { prompt: Arc::new(prompt.into()), max_tokens: Some(max_tokens), logprobs: Some(20), ..Request::default() }
}

/// Sampling in which each token depends on the seed, its place and all the tokens before it.
pub fn penalized() -> Sampling {
    Sampling {
        temperature: 0.9,
        top_k: 40,
        presence_penalty: 0.7,
        frequency_penalty: 0.3,
        repetition_penalty: 1.2,
        seed: 5,
        ..Sampling::default()
    }
}

pub fn collect(mut stream: EventStream) -> Result<Reply, EngineError> {
    let mut reply = Reply::default();
    loop {
        match stream.blocking_recv().unwrap() {
            Event::Progress { .. } => {}
            Event::PromptLogprobs(logprobs) => reply.prompt_logprobs.extend(logprobs.iter().map(|it| it.chosen)),
            Event::Token(sampled, _) => reply.sampled.push(sampled),
            Event::Finished(_, usage) => return Ok(Reply { usage, ..reply }),
            Event::Failed(error) => return Err(error),
        }
    }
}

impl Reply {
    pub fn tokens(&self) -> Vec<TokenId> {
        self.sampled.iter().map(|sampled| sampled.token).collect()
    }

    pub fn top(&self, index: usize) -> &Top {
        &self.sampled[index].logprobs.as_ref().unwrap().top
    }

    /// Compares token after token, until a near-tie sends the two replies different ways.
    pub fn assert_like(&self, other: &Self, what: &str) {
        assert_eq!(self.sampled.len(), other.sampled.len(), "{what}");
        for index in 0..self.sampled.len() {
            assert_top(self.top(index), &other.top(index)[..5], TOLERANCE, &format!("{what}, token {index}"));
            if self.sampled[index].token != other.sampled[index].token {
                assert!(other.top(index)[0].1 - other.top(index)[1].1 < TOLERANCE, "{what}: token {index} differs");
                return;
            }
        }
    }
}

pub fn assert_top(actual: &[(TokenId, f32)], expected: &[(TokenId, f32)], tolerance: f32, what: &str) {
    for &(token, wanted) in expected {
        let got = actual.iter().find(|it| it.0 == token).map(|it| it.1);
        assert!(
            got.is_some_and(|got| (got - wanted).abs() <= tolerance),
            "{what}: token {token} has {got:?}, not {wanted}"
        );
    }
}

/// Returns the largest difference.
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, what: &str) -> f32 {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let errors = actual.iter().zip(expected).map(|(got, wanted)| (got - wanted).abs());
    let (at, worst) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    assert!(worst <= tolerance, "{what}: token {at} has {}, not {}", actual[at], expected[at]);
    worst
}

impl ImageCase {
    /// Made by our own processor from the picture's file.
    pub fn prompt(&self, folder: &Path) -> Prompt {
        let detail = if self.detail.as_deref() == Some("low") { Detail::Low } else { Detail::High };
        let image = Image { bytes: fs::read(fixtures_folder().join(&self.file)).unwrap().into(), detail };
        let message =
            Message { content: vec![Part::Image(image), Part::Text(self.text.clone())], ..Message::default() };
        let processor = Processor::load(folder, &tailrace_prompt::Options::default()).unwrap();
        let limit = Limit::default();
        let prompt = processor.prepare(&Chat { messages: vec![message], ..Chat::default() }, limit).unwrap().prompt;
        assert_eq!(prompt.tokens, self.tokens[..prompt.tokens.len()]);
        Prompt { tokens: self.tokens.clone(), ..prompt }
    }
}

impl Fixture {
    pub fn tokens(&self, count: usize) -> Vec<TokenId> {
        self.reference.tokens[..count].to_vec()
    }

    /// Whether rounding can change which few entries a query sees, and so move one token's logprob by any amount.
    pub fn is_very_sparse(&self) -> bool {
        self.name == "qwen4"
    }

    /// A copy with a changed config.
    pub fn edited(&self, edit: impl FnOnce(&mut Value)) -> TempDir {
        edited(&self.folder, edit)
    }
}

/// A copy of a checkpoint with a changed config.
pub fn edited(folder: &Path, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let mut config = read_json(&copy.path().join("config.json"));
    edit(&mut config);
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    copy
}
