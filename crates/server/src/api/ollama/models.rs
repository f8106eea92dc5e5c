//! The routes that describe the models and the server.

use std::time::{Duration, SystemTime};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tagged;
use crate::{
    ApiError, Kind, ModelState, ModelStatus,
    app::{App, AppState},
    body::JsonBody,
};

/// The release of Ollama whose API this is. Clients turn features on by it.
const API_VERSION: &str = "0.32.0";
/// Ollama's command line shows an expiry this far off as "Forever".
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct OllamaModels {
    models: Vec<OllamaModel>,
}

#[derive(Serialize, JsonSchema)]
struct OllamaModel {
    name: String,
    model: String,
    /// When the server started.
    modified_at: String,
    /// The bytes of its weights, or in `/api/ps` its share of the memory limit if it has one.
    size: usize,
    /// Of its name, to tell the models apart.
    digest: String,
    details: OllamaDetails,
    capabilities: Vec<&'static str>,
    #[serde(flatten)]
    residence: Option<Residence>,
}

#[derive(Serialize, JsonSchema)]
struct Residence {
    expires_at: String,
    size_vram: usize,
    context_length: usize,
}

#[derive(Serialize, JsonSchema)]
struct OllamaDetails {
    parent_model: String,
    format: &'static str,
    family: String,
    families: [String; 1],
    parameter_size: &'static str,
    quantization_level: String,
    context_length: usize,
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

impl OllamaModel {
    fn new(app: &App, status: &ModelStatus) -> Self {
        let known = &status.details;
        let capabilities = match status.kind {
            Kind::Generate => vec![
                Some("completion"),
                known.takes_tools.then_some("tools"),
                known.takes_images.then_some("vision"),
                known.reasons.then_some("thinking"),
                known.fills_in.then_some("insert"),
            ],
            Kind::Embed => vec![Some("embedding")],
            Kind::Rerank => Vec::new(),
        };
        let details = OllamaDetails {
            parent_model: status.parent.as_deref().map(tagged).unwrap_or_default(),
            format: "mlx",
            family: known.model_type.clone(),
            families: [known.model_type.clone()],
            parameter_size: "",
            quantization_level: known.precision.clone(),
            context_length: known.max_model_len,
        };
        Self {
            name: tagged(&status.name),
            model: tagged(&status.name),
            modified_at: timestamp(app.started),
            size: known.weight_bytes,
            digest: blake3::hash(status.name.as_bytes()).to_string(),
            details,
            capabilities: capabilities.into_iter().flatten().collect(),
            residence: None,
        }
    }
}

/// Ollama's API has no use for a reranker, and its clients would offer one for chat.
pub(super) async fn tags(State(app): AppState) -> Result<Json<OllamaModels>, ApiError> {
    let all = app.models().await?;
    let usable = all.iter().filter(|status| status.kind != Kind::Rerank);
    Ok(Json(OllamaModels { models: usable.map(|status| OllamaModel::new(&app, status)).collect() }))
}

pub(super) async fn loaded(State(app): AppState) -> Result<Json<OllamaModels>, ApiError> {
    let is_on_gpu = !app.config.backend.ends_with(", CPU");
    let resident = |status: &ModelStatus| {
        // A model that is alone has no share.
        let size = status.memory_bytes.max(status.details.weight_bytes);
        let residence = Residence {
            expires_at: timestamp(status.expires.unwrap_or(app.started + FOREVER)),
            size_vram: if is_on_gpu { size } else { 0 },
            context_length: status.details.max_model_len,
        };
        OllamaModel { size, residence: Some(residence), ..OllamaModel::new(&app, status) }
    };
    let all = app.models().await?;
    let loaded = all.iter().filter(|status| status.state == ModelState::Loaded && status.parent.is_none());
    Ok(Json(OllamaModels { models: loaded.map(resident).collect() }))
}

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct NamedModel {
    model: Option<String>,
    /// The older name for `model`.
    name: Option<String>,
}

impl NamedModel {
    fn read(body: &JsonBody) -> Result<String, ApiError> {
        let Self { model, name } = body.fields()?;
        Ok(model.or(name).unwrap_or_default())
    }
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct ShownModel {
    modified_at: String,
    details: OllamaDetails,
    /// `general.architecture`, and that name's `context_length`.
    model_info: Value,
    capabilities: Vec<&'static str>,
    /// These three are empty: there is no Modelfile.
    modelfile: &'static str,
    parameters: &'static str,
    template: &'static str,
}

/// A name that is not known gets the default model, as it does in a chat.
pub(super) async fn show(State(app): AppState, body: JsonBody) -> Result<Json<ShownModel>, ApiError> {
    let status = match app.model(&NamedModel::read(&body)?).await? {
        Some(status) => status,
        None => app.models().await?.remove(0),
    };
    let OllamaModel { modified_at, details, capabilities, .. } = OllamaModel::new(&app, &status);
    let context_length = format!("{}.context_length", details.family);
    let model_info = json!({
        "general.architecture": details.family,
        "general.basename": status.name,
        context_length: details.context_length,
    });
    Ok(Json(ShownModel { modified_at, details, model_info, capabilities, modelfile: "", parameters: "", template: "" }))
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct Pulled {
    status: &'static str,
}

/// Many programs pull their model as they start, to make sure that it is there.
pub(super) async fn pull(State(app): AppState, body: JsonBody) -> Result<Json<Pulled>, ApiError> {
    let name = NamedModel::read(&body)?;
    if app.model(&name).await?.is_some() {
        return Ok(Json(Pulled { status: "success" }));
    }
    let message = format!(
        "the model {name:?} is not served here, and a request never starts a download. /api/tags lists the models; \
         to add one, start the server with --add-model and its Hugging Face id"
    );
    Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message))
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct OllamaVersion {
    /// The release of Ollama whose API this is.
    version: &'static str,
    /// This server's own version.
    tailrace: &'static str,
}

pub(super) async fn version() -> Json<OllamaVersion> {
    Json(OllamaVersion { version: API_VERSION, tailrace: env!("CARGO_PKG_VERSION") })
}
