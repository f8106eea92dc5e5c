//! The routes that describe the server: models, health, metrics and version.

use axum::{Json, extract::State, http::header, response::IntoResponse};
use schemars::JsonSchema;
use serde::Serialize;

use super::ids::unix_time;
use crate::{ApiError, app::AppState, metrics};

/// With the fields of both OpenAI's list and Anthropic's.
#[derive(Serialize, JsonSchema)]
pub(super) struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
    has_more: bool,
    first_id: String,
    last_id: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The most tokens in a prompt and its reply: the context length, or less if memory or a setting binds first.
    max_model_len: usize,
    takes_images: bool,
    r#type: &'static str,
    display_name: String,
    created_at: String,
    lifecycle: &'static str,
    max_input_tokens: usize,
}

pub(super) async fn models(app: AppState) -> Result<Json<ModelList>, ApiError> {
    let card = model(app).await?.0;
    let id = card.id.clone();
    Ok(Json(ModelList { object: "list", data: vec![card], has_more: false, first_id: id.clone(), last_id: id }))
}

/// Any name gets the one model, as it does in a request.
pub(super) async fn model(State(app): AppState) -> Result<Json<ModelCard>, ApiError> {
    let generator = app.loaded().await?;
    let limits = generator.limits()?;
    Ok(Json(ModelCard {
        id: generator.name().into(),
        object: "model",
        created: unix_time(app.started),
        owned_by: "tailrace",
        max_model_len: limits.max_model_len(),
        takes_images: limits.model().takes_images,
        r#type: "model",
        display_name: generator.name().into(),
        created_at: humantime::format_rfc3339_seconds(app.started).to_string(),
        lifecycle: "active",
        max_input_tokens: limits.max_model_len(),
    }))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Healthy {
    status: &'static str,
}

pub(super) async fn health(State(app): AppState) -> Result<Json<Healthy>, ApiError> {
    app.ready().map(|_| Json(Healthy { status: "ok" }))
}

pub(super) async fn metrics(State(app): AppState) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&app.responses, app.generator.get()))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Version {
    version: &'static str,
    /// MLX's version and the device.
    backend: String,
}

pub(super) async fn version(State(app): AppState) -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION"), backend: app.config.backend.clone() })
}
