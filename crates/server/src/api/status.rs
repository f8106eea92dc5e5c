//! The routes that describe the server: models, health, metrics and version.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::header,
    response::IntoResponse,
};
use schemars::JsonSchema;
use serde::Serialize;
use tailrace_engine::Health;

use super::ids::unix_time;
use crate::{
    ApiError, Kind, ModelState, ModelStatus,
    app::{App, AppState},
    metrics,
    registry::Figures,
};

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
    kind: Kind,
    state: ModelState,
    /// An adapter's base model.
    parent: Option<String>,
    /// Why its last load failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    load_error: Option<String>,
}

impl ModelCard {
    fn new(app: &App, model: ModelStatus) -> Self {
        Self {
            id: model.name.clone(),
            object: "model",
            created: unix_time(app.started),
            owned_by: "tailrace",
            max_model_len: model.details.max_model_len,
            takes_images: model.details.takes_images,
            r#type: "model",
            display_name: model.name,
            created_at: humantime::format_rfc3339_seconds(app.started).to_string(),
            lifecycle: "active",
            max_input_tokens: model.details.max_model_len,
            kind: model.kind,
            state: model.state,
            parent: model.parent,
            load_error: model.error,
        }
    }
}

pub(super) async fn models(State(app): AppState) -> Result<Json<ModelList>, ApiError> {
    let data: Vec<_> = app.models().await?.into_iter().map(|model| ModelCard::new(&app, model)).collect();
    let first_id = data[0].id.clone();
    let last_id = data[data.len() - 1].id.clone();
    Ok(Json(ModelList { object: "list", data, has_more: false, first_id, last_id }))
}

/// A name that is not known gets the default, as it does in a request.
pub(super) async fn model(
    State(app): AppState,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    let model = match app.model(&name.map(|name| name.0).unwrap_or_default()).await? {
        Some(model) => model,
        None => app.models().await?.remove(0),
    };
    Ok(Json(ModelCard::new(&app, model)))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Healthy {
    status: &'static str,
    /// If there are several. This route needs no key, so a server that has one keeps the names to itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    models: Option<BTreeMap<String, ModelState>>,
}

/// A model that is unloaded, or has failed to load, is no reason to restart the server.
pub(super) async fn health(State(app): AppState) -> Result<Json<Healthy>, ApiError> {
    if app.load_ended.get().is_none() {
        return Err(ApiError::unavailable(Health::Loading.to_string()));
    }
    let registry = app.started().await?;
    match registry.health() {
        Health::Ready => {}
        health => return Err(ApiError::unavailable(health.to_string())),
    }
    let states = || registry.statuses().into_iter().map(|model| (model.name, model.state)).collect();
    Ok(Json(Healthy { status: "ok", models: (registry.has_several() && app.config.api_key.is_none()).then(states) }))
}

pub(super) async fn metrics(State(app): AppState) -> impl IntoResponse {
    // Until the start has ended, the only request that the registry knows of is the server's own.
    let models = app
        .load_ended
        .get()
        .and(app.registry.get())
        .map_or_else(|| vec![Figures::default()], |registry| registry.figures());
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&app.responses, &models))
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
