//! What every handler shares.

use std::{
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use tokio::sync::SetOnce;

use crate::{ApiError, Generator, ServerConfig, blocking::BlockingPool, budget::Budget, metrics};

const PARSER_THREADS: usize = 2;
const BODY_BUDGET: usize = 512 << 20;

pub(crate) type AppState = axum::extract::State<Arc<App>>;

pub(crate) struct App {
    pub config: ServerConfig,
    /// Empty until the checkpoint has been downloaded and opened.
    pub generator: OnceLock<Generator>,
    /// Set once the model has loaded, or never will.
    pub load_ended: SetOnce<Result<(), String>>,
    pub responses: metrics::Responses,
    pub started: SystemTime,
    /// Requests reach the engine's queue only once they are prepared, so its limit does not bound their bodies.
    pub bodies: Budget,
    pub parsers: BlockingPool,
}

impl App {
    pub fn new(config: ServerConfig) -> Self {
        Self {
            bodies: Budget::new(config.max_body_bytes.saturating_mul(2).max(BODY_BUDGET)),
            config,
            generator: OnceLock::new(),
            load_ended: SetOnce::new(),
            responses: metrics::Responses::default(),
            started: SystemTime::now(),
            parsers: BlockingPool::new(PARSER_THREADS),
        }
    }

    /// Fails unless the model is ready now.
    pub fn ready(&self) -> Result<&Generator, ApiError> {
        let generator = self.generator.get().ok_or_else(|| ApiError::unavailable("the model is still loading"))?;
        generator.limits().map(|_| generator)
    }

    /// Waits for the load, which outlasts the retries of most clients.
    pub async fn loaded(&self) -> Result<&Generator, ApiError> {
        self.load_ended.wait().await.clone().map_err(ApiError::unavailable)?;
        self.ready()
    }
}
