//! The pipeline's settings. Their defaults live in `config/default.toml` alone.

use std::time::Duration;

use super::options::SamplingOptions;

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
