//! The HTTP layer's settings. Their defaults live in `config/default.toml` alone.

use std::time::Duration;

/// What the HTTP layer needs, all of it known before the model is. It has no `Debug`, which would print the key.
#[derive(Clone)]
pub struct ServerConfig {
    /// Guards every route but `/health` and the page.
    pub api_key: Option<String>,
    /// Origins whose pages may call the server, or `*` for all. Empty turns CORS off.
    pub cors_origins: Vec<String>,
    pub max_body_bytes: usize,
    /// For the responses that later requests may refer to. Zero stores none.
    pub response_store_bytes: usize,
    /// How long a client may take to send its headers, to send its body, or to read any of a waiting reply.
    pub client_timeout: Duration,
    /// How long a stream may be silent before it gets a comment.
    pub progress_interval: Duration,
    /// How long running requests may go on after the shutdown signal.
    pub drain_timeout: Duration,
    /// MLX's version and the device, for `/version`.
    pub backend: String,
}
