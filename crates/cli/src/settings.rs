//! Every setting, as a flag. `config/default.toml` holds the defaults, and `layers` applies them.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{ArgAction, Args, Command, ValueEnum, builder::BoolishValueParser};
use tailrace_prompt::ToolFormat;

use crate::{adapters::NamedAdapter, hub::expand_home};

/// One command with the flags of all the settings, and no others.
pub fn all() -> Command {
    let groups = [
        ModelArgs::augment_args,
        SeveralArgs::augment_args,
        PromptArgs::augment_args,
        HttpArgs::augment_args,
        LogArgs::augment_args,
    ];
    groups.iter().fold(Command::new("tailrace"), |command, add| add(command))
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", value_parser = path)]
    pub config: Option<PathBuf>,
    /// A Hugging Face id, optionally with @revision or a GGUF tag like :Q4_K_M; its URL; a folder; or a .gguf file
    #[arg(long, short)]
    pub model: String,
    /// What the server uses the model for [default: what its files say]
    #[arg(long, ignore_case = true)]
    pub task: Option<TaskChoice>,
    /// Precision of weights and KV cache [default: the checkpoint's, if the device has it]
    #[arg(long, ignore_case = true)]
    pub dtype: Option<Precision>,
    /// Quantise float weights while loading them
    #[arg(long, value_name = "4|8", value_parser = bits)]
    pub quantize: Option<usize>,
    /// Quantise the KV cache, which then holds nearly twice the tokens
    #[arg(long, value_name = "8", value_parser = eight_bits)]
    pub kv_bits: Option<usize>,
    /// Multiply FP8 weights by activations rounded to FP8, which is faster for prompts and batches on a recent GPU
    #[arg(long, value_name = "8", value_parser = eight_bits)]
    pub activation_bits: Option<usize>,
    /// Verify guesses at the next tokens whenever that is faster; the reply stays the same
    #[arg(long, ignore_case = true)]
    pub speculate: SpeculateChoice,
    /// A small model with the same vocabulary, to make such guesses
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Option<String>,
    /// A LoRA adapter in PEFT's or mlx-lm's format, which requests choose by its name; may be repeated
    #[arg(long, value_name = "NAME=DIR", value_parser = NamedAdapter::parse)]
    pub lora: Vec<NamedAdapter>,
    /// Leave the vision tower out
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL")]
    pub text_only: bool,
    /// Scale larger images down to this many pixels, where the model takes images of any size
    #[arg(long, value_name = "PIXELS", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(4096..))]
    pub image_pixel_budget: usize,
    /// Where to run
    #[arg(long, ignore_case = true)]
    pub device: DeviceChoice,
    /// Our own kernels where the device has them, or stock MLX ops alone
    #[arg(long, ignore_case = true)]
    pub ops: OpsChoice,
    /// CPU threads [default: the cores that the process may use, less any efficiency cores]
    #[arg(long)]
    pub threads: Option<NonZeroUsize>,
    /// For weights, KV cache and scratch, such as 1200MiB or 8GiB [default: a safe share of the device or container]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory_limit: Option<usize>,
    /// Experts of each layer to keep in memory [default: as many as the memory limit allows]
    #[arg(long, value_name = "N")]
    pub expert_slots: Option<NonZeroUsize>,
    /// The most prompt tokens in one step [default: 2048 on CUDA, else 512]
    #[arg(long, value_name = "TOKENS")]
    pub prefill_chunk_size: Option<NonZeroUsize>,
    /// How many requests run at once [default: 32, or on CUDA as many as memory has room for]
    #[arg(long, value_name = "N")]
    pub max_sequences: Option<NonZeroUsize>,
    /// How many more may wait
    #[arg(long, value_name = "N")]
    pub max_queue: usize,
    /// Trim each sequence's KV cache to this many tokens, keeping its system prompt [default: never trim]
    #[arg(long, value_name = "TOKENS", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(16..))]
    pub max_kv_size: Option<usize>,
    /// The most tokens in a prompt and its reply; a longer prompt is refused [default: the model's context]
    #[arg(long, value_name = "TOKENS", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(2..))]
    pub max_model_len: Option<usize>,
    /// The most that cached prefixes may take; 0 turns the cache off [default: 4GiB, or on CUDA all that is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub prefix_cache_size: Option<usize>,
    /// A step that takes longer makes /health fail; 0s never does
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub stall_timeout: Duration,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Several models")]
pub struct SeveralArgs {
    /// Another model to offer, which loads when a request names it; repeat it for more
    #[arg(long, value_name = "MODEL", value_delimiter = ',')]
    pub add_model: Vec<String>,
    /// Unload a model that has had no request for this long; 0s never does [default: 15m, but never the default model]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub idle_timeout: Option<Duration>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Prompts and sampling")]
pub struct PromptArgs {
    /// The name that replies give the model [default: --model]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,
    /// A Jinja file to use in place of the checkpoint's template
    #[arg(long, value_name = "FILE", value_parser = path)]
    pub chat_template: Option<PathBuf>,
    /// hermes, qwen-xml, llama3, mistral, deepseek, granite, gemma4, harmony, glm, pythonic, invoke, minicpm, kimi,
    /// phi4 or jamba [default: as the template shows]
    #[arg(long, value_name = "FORMAT")]
    pub tool_format: Option<ToolFormat>,
    /// 0 is greedy. This and the next six give way to a request's own [default: the checkpoint's]
    #[arg(long)]
    pub temperature: Option<f32>,
    /// Keep the likeliest tokens that hold this much probability
    #[arg(long)]
    pub top_p: Option<f32>,
    /// Keep this many tokens; 0 is off
    #[arg(long, allow_negative_numbers = true)]
    pub top_k: Option<i64>,
    /// Keep tokens at least this likely, as a share of the best
    #[arg(long)]
    pub min_p: Option<f32>,
    /// Taken from the logit of each token already generated
    #[arg(long, allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,
    /// Taken from a token's logit for each time that it was generated
    #[arg(long, allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,
    /// Divides the logits of tokens in the prompt or the reply
    #[arg(long)]
    pub repetition_penalty: Option<f32>,
    /// Images in one request
    #[arg(long, value_name = "N")]
    pub max_images: usize,
    /// For an image fetched by URL
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_image_size: usize,
    /// Larger images are refused before they are decoded [default: 67108864, and twice that for a JPEG]
    #[arg(long, value_name = "N")]
    pub max_image_pixels: Option<u64>,
    /// For fetching an image
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    pub image_timeout: Duration,
    /// Let image URLs lead to loopback and private networks
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true, value_name = "BOOL")]
    pub allow_private_image_urls: bool,
    /// Requests that may be tokenised or have images decoded at once
    #[arg(long, value_name = "N")]
    pub prepare_threads: NonZeroUsize,
    /// Keep cached prefixes in this folder too, so that they outlive the process [default: off]
    #[arg(long, value_name = "DIR", value_parser = path)]
    pub disk_cache: Option<PathBuf>,
    /// The most that the folder may hold
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub disk_cache_size: usize,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "HTTP")]
pub struct HttpArgs {
    /// The address to listen on
    #[arg(long)]
    pub host: String,
    /// 0 picks a free port
    #[arg(long)]
    pub port: u16,
    /// Require this key, as a bearer token or in x-api-key
    #[arg(long, value_name = "KEY", hide_default_value = true)]
    pub api_key: Option<String>,
    /// Read the key from a file
    #[arg(long, value_name = "FILE", value_parser = path)]
    pub api_key_file: Option<PathBuf>,
    /// Origins whose pages may call the server, or *
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    pub cors_origins: Vec<String>,
    /// For a request's body
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_body_size: usize,
    /// For the responses that previous_response_id can refer to; 0 stores none
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub response_store_size: usize,
    /// For a client to send its request, or to read any of its reply
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    pub client_timeout: Duration,
    /// A silent stream gets a comment, and a long prefill a log line, this often
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    pub progress_interval: Duration,
    /// How long running requests may go on after SIGTERM
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub drain_timeout: Duration,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Logs")]
pub struct LogArgs {
    /// off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL")]
    pub log_level: tracing::level_filters::LevelFilter,
    /// Lines for people, or one JSON object a line
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    F16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TaskChoice {
    Generate,
    Embed,
    Rerank,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OpsChoice {
    Tuned,
    Portable,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SpeculateChoice {
    Auto,
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn bits(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|bits| [4, 8].contains(bits)).ok_or("it must be 4 or 8")
}

fn eight_bits(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|bits| *bits == 8).ok_or("it must be 8; leave it out to keep the model's precision")
}

/// `disk_cache = true` would otherwise make a folder of that name.
pub fn path(text: &str) -> Result<PathBuf, &'static str> {
    (!matches!(text, "" | "true" | "false"))
        .then(|| expand_home(text))
        .ok_or("it must be a path; leave it out for none")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().map_err(|_| "it must be a size, such as 1200MiB or 8GiB")?;
    Ok(usize::try_from(bytes.as_u64()).unwrap_or(usize::MAX))
}

fn positive_time(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).ok().filter(|time| !time.is_zero()).ok_or("it must be a time, such as 500ms or 30s")
}
