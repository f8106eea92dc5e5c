//! The routes. Each protocol translates a request for the pipeline, and its updates back.

mod chat;
mod completions;
mod envelope;
mod fields;
mod format;
mod messages;
mod openai;
mod openapi;
mod page;
mod refused;
mod respond;
mod responses;
mod status;
mod tokenize;
mod tool_choice;

use std::{sync::Arc, time::SystemTime};

use axum::{
    Router,
    routing::{get, post},
};

use crate::http::App;
pub(crate) use format::UNENFORCED_HEADER;
pub(crate) use page::is_page;

type AppState = axum::extract::State<Arc<App>>;

pub(crate) fn routes() -> Router<Arc<App>> {
    page::routes()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*model}", get(status::model))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .route("/version", get(status::version))
        .route("/openapi.json", get(openapi::document))
}

pub(crate) fn new_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
