//! `POST /api/embed`, and the older `POST /api/embeddings`.

use std::time::Instant;

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_prompt::EmbedInput;

use super::{options::KeepAlive, reply::nanoseconds, reply_name};
use crate::{
    ApiError, Kind,
    api::fields::TextOr,
    app::{App, AppState},
    body::JsonBody,
    pipeline::{EmbedRequest, Truncate},
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct OllamaEmbedFields {
    /// With none, the model is only loaded.
    #[serde(alias = "prompt")]
    input: Option<TextOr<Vec<String>>>,
    /// Cuts a text that is too long. True by default.
    truncate: Option<bool>,
    /// Zero is all of them.
    dimensions: Option<usize>,
    /// Zero unloads the model afterwards.
    keep_alive: Option<KeepAlive>,
}

/// Durations are in nanoseconds.
#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct OllamaEmbeddings {
    model: String,
    /// Each of length one.
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct OllamaEmbedding {
    /// As the model gives it.
    embedding: Vec<f32>,
}

pub(super) async fn embed(State(app): AppState, body: JsonBody) -> Result<Json<OllamaEmbeddings>, ApiError> {
    run(&app, body, true).await.map(Json)
}

pub(super) async fn embed_one(State(app): AppState, body: JsonBody) -> Result<Json<OllamaEmbedding>, ApiError> {
    if body.get("input").is_some() || body.get("prompt").is_some_and(|prompt| !prompt.is_string()) {
        return Err(ApiError::invalid("prompt", "expected one string here; /api/embed takes `input`, and lists"));
    }
    let embedding = run(&app, body, false).await?.embeddings.pop().unwrap_or_default();
    Ok(Json(OllamaEmbedding { embedding }))
}

async fn run(app: &App, body: JsonBody, normalizes: bool) -> Result<OllamaEmbeddings, ApiError> {
    let arrived = Instant::now();
    let asked = body.model();
    let fields: OllamaEmbedFields = body.fields()?;
    let mut share = body.into_share();
    let input = fields.input.filter(|input| !matches!(input, TextOr::Text(text) if text.is_empty()));
    let inputs: Vec<_> = input.into_iter().flat_map(TextOr::into_list).map(EmbedInput::Text).collect();

    let (encoder, ticket) = app.encoder(asked.as_deref(), Kind::Embed).await?;
    let mut reply = OllamaEmbeddings {
        model: reply_name(asked.as_deref(), ticket.name()),
        embeddings: Vec::new(),
        total_duration: 0,
        load_duration: nanoseconds(arrived.elapsed()),
        prompt_eval_count: 0,
    };
    if !inputs.is_empty() {
        let request = EmbedRequest {
            inputs,
            truncate: if fields.truncate == Some(false) { Truncate::Never } else { Truncate::ToFit },
            dimensions: fields.dimensions.filter(|&dimensions| dimensions > 0),
            normalizes,
            ..EmbedRequest::default()
        };
        let encoded = encoder.embed(request, &mut share).await?;
        reply.embeddings = encoded.outputs;
        reply.prompt_eval_count = encoded.prompt_tokens;
    }
    if fields.keep_alive.is_some_and(|keep_alive| keep_alive.is_zero()) {
        app.unload(Some(ticket.name()));
    }
    reply.total_duration = nanoseconds(arrived.elapsed());
    Ok(reply)
}
