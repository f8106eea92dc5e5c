//! What every handler shares.

use std::{
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use tokio::sync::SetOnce;

use crate::{
    ApiError, Encoder, Generator, Kind, Loaded, ModelStatus, ServerConfig, api::ResponseStore, blocking::BlockingPool,
    budget::Budget, metrics, pipeline::Ticket, registry::Registry,
};

const PARSER_THREADS: usize = 2;
const BODY_BUDGET: usize = 512 << 20;

pub(crate) type AppState = axum::extract::State<Arc<App>>;

pub(crate) struct App {
    pub config: ServerConfig,
    /// Empty until the checkpoints have been downloaded and opened.
    pub registry: OnceLock<Arc<Registry>>,
    /// Set once the default model has loaded, or never will.
    pub load_ended: SetOnce<Result<(), String>>,
    pub responses: metrics::Responses,
    pub stored: ResponseStore,
    pub started: SystemTime,
    /// Requests reach the engine's queue only once they are prepared, so its limit does not bound their bodies.
    pub bodies: Budget,
    pub parsers: BlockingPool,
}

impl App {
    pub fn new(config: ServerConfig) -> Self {
        Self {
            bodies: Budget::new(config.max_body_bytes.saturating_mul(2).max(BODY_BUDGET)),
            stored: ResponseStore::new(config.response_store_bytes),
            config,
            registry: OnceLock::new(),
            load_ended: SetOnce::new(),
            responses: metrics::Responses::default(),
            started: SystemTime::now(),
            parsers: BlockingPool::new(PARSER_THREADS),
        }
    }

    /// Waits for the server's start, which outlasts the retries of most clients.
    pub async fn started(&self) -> Result<&Arc<Registry>, ApiError> {
        self.load_ended.wait().await.clone().map_err(ApiError::unavailable)?;
        Ok(self.registry.get().expect("the registry loaded the default model"))
    }

    /// Waits for the model's load. It stays loaded while the generator, or a generation from it, lives.
    pub async fn generator(&self, name: Option<&str>) -> Result<Generator, ApiError> {
        match self.started().await?.acquire(name, Kind::Generate).await? {
            (Loaded::Generator(generator), ticket) => Ok(generator.with_ticket(ticket)),
            (Loaded::Encoder(_), _) => Err(ApiError::internal("the model generates no text")),
        }
    }

    /// Waits for the model's load. It stays loaded while the ticket lives.
    pub async fn encoder(&self, name: Option<&str>, kind: Kind) -> Result<(Encoder, Ticket), ApiError> {
        match self.started().await?.acquire(name, kind).await? {
            (Loaded::Encoder(encoder), ticket) => Ok((encoder, ticket)),
            (Loaded::Generator(_), _) => Err(ApiError::internal("the model only generates text")),
        }
    }

    /// The default comes first. Nothing is loaded to answer.
    pub async fn models(&self) -> Result<Vec<ModelStatus>, ApiError> {
        Ok(self.started().await?.statuses())
    }

    pub fn unload(&self, name: Option<&str>) {
        self.registry.get().inspect(|registry| registry.unload(name));
    }

    pub async fn model(&self, name: &str) -> Result<Option<ModelStatus>, ApiError> {
        Ok(self.started().await?.status(name))
    }
}
