//! The HTTP server, and the pipeline from a chat to a streamed reply that every protocol shares.
//!
//! `http` carries bytes and guards the door, `api` translates each protocol, `registry` finds and loads the model, and
//! `pipeline` does the work.

mod api;
mod app;
mod blocking;
mod body;
mod budget;
mod config;
mod counters;
mod error;
mod http;
mod json;
mod latencies;
mod metrics;
mod pipeline;
mod registry;

pub use config::ServerConfig;
pub use error::ApiError;
pub use http::serve;
pub use pipeline::{
    CacheMiss, ChatInput, Encoder, Finish, Generation, Generator, GeneratorConfig, Input, LogprobEntry, Options,
    RawPrompt, SamplingOptions, Update, Usage,
};
pub use registry::{Catalog, Kind, Loaded, Loader, ModelDetails, ModelSpec, ModelState, ModelStatus};
