//! Settings. Their defaults live in `config/default.toml` alone.

use std::time::Duration;

use crate::SamplingOptions;

/// What the HTTP layer needs, all of it known before the model is. It has no `Debug`, which would print the key.
#[derive(Clone)]
pub struct ServerConfig {
    /// Guards every route but `/health` and the page.
    pub api_key: Option<String>,
    /// Origins whose pages may call the server, or `*` for all. Empty turns CORS off.
    pub cors_origins: Vec<String>,
    pub max_body_bytes: usize,
    /// How long a client may take to send its headers, to send its body, or to read any of a waiting reply.
    pub client_timeout: Duration,
    /// How long a stream may be silent before it gets a comment.
    pub progress_interval: Duration,
    /// How long running requests may go on after the shutdown signal.
    pub drain_timeout: Duration,
    /// MLX's version and the device, for `/version`.
    pub backend: String,
}

/// What the pipeline needs besides the model.
#[derive(Debug, Clone)]
pub struct GeneratorConfig {
    /// The name that replies give the model.
    pub model_name: String,
    /// Under the request's own values, and over those of `generation_config.json`.
    pub sampling: SamplingOptions,
    /// For each request.
    pub max_images: usize,
    /// For each image fetched by URL.
    pub max_image_bytes: usize,
    pub image_timeout: Duration,
    /// Whether image URLs may lead to loopback and private networks.
    pub allow_private_image_urls: bool,
    /// How often a long prefill is logged.
    pub progress_interval: Duration,
    /// How many requests may be in templating, tokenising, image decoding or grammar compilation at once.
    pub prepare_threads: usize,
}
