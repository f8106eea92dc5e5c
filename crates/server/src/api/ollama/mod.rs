//! Ollama's API.

pub(super) mod chat;
mod context;
pub(super) mod embed;
pub(super) mod generate;
pub(super) mod models;
pub(super) mod options;
pub(super) mod reply;

use std::sync::Arc;

use axum::{
    Router,
    http::StatusCode,
    routing::{any, get, post},
};
use serde_json::{Value, json};

use crate::{ApiError, app::App};

pub(super) fn routes() -> Router<Arc<App>> {
    let refused = ["/api/create", "/api/copy", "/api/delete", "/api/push", "/api/blobs/{digest}"];
    refused
        .into_iter()
        .fold(Router::new(), |router, path| router.route(path, any(refuse)))
        .route("/api/chat", post(chat::create))
        .route("/api/generate", post(generate::create))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::loaded))
        .route("/api/show", post(models::show))
        .route("/api/pull", post(models::pull))
        .route("/api/version", get(models::version))
}

async fn refuse() -> ApiError {
    let message = "a request cannot add, change or remove a model here. Name the models when the server starts, with \
        --model and --add-model, and manage their files with `tailrace download`, `tailrace convert` and `tailrace rm`";
    ApiError::new(StatusCode::BAD_REQUEST, "unsupported_route", message)
}

/// A whole body, or the last line of a stream.
pub(crate) fn error_body(error: &ApiError) -> Value {
    json!({"error": error.message})
}

/// Ollama's names always have a tag, and its clients add this one before they look a name up in the list.
fn tagged(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}:latest") }
}

/// The model's name as the request spelled it, unless that was another model's.
fn reply_name(asked: Option<&str>, name: &str) -> String {
    if asked == Some(name) { name.into() } else { tagged(name) }
}
