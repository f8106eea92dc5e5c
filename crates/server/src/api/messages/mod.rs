//! Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`

mod blocks;
pub(super) mod reply;
pub(super) mod request;
mod tools;

use axum::{Json, extract::State, response::Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_prompt::{Format, TextOptions};

use super::{
    fields::{Truncation, seed, token_limit},
    refused,
    respond::respond,
};
use crate::{ApiError, Input, Options, app::AppState, body::JsonBody};
use reply::MessageWriter;
use request::MessageFields;

#[derive(Deserialize, JsonSchema)]
pub(super) struct MessageOptions {
    stream: Option<bool>,
    max_tokens: Option<i64>,
    stop_sequences: Option<Vec<String>>,
    seed: Option<i128>,
    truncation: Option<Truncation>,
    /// Keeps this request's cached prefixes apart from those with another salt, or none.
    cache_salt: Option<String>,
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    refused::check(&body, refused::MESSAGES)?;
    if body.get("thread").is_some_and(|thread| thread["type"] == "continue") {
        return Err(ApiError::unsupported("thread", "this server stores no threads; send the whole conversation"));
    }
    let (input, rules) = body.fields::<MessageFields>()?.translate()?;
    let fields: MessageOptions = body.fields()?;
    let grammar_field = if rules.format == Format::Text { "tools" } else { "output_config.format" };
    let options = Options {
        sampling: body.fields()?,
        seed: seed(fields.seed),
        max_tokens: token_limit("max_tokens", fields.max_tokens, 0)?,
        text: TextOptions { stop: fields.stop_sequences.unwrap_or_default(), ..TextOptions::default() },
        truncate: fields.truncation == Some(Truncation::Auto),
        rules,
        cache_salt: fields.cache_salt.unwrap_or_default().into(),
        ..Options::default()
    };
    let model = body.model();
    let _share = body.into_share();

    let generator = app.generator(model.as_deref()).await?;
    let started = generator.start(Input::Chat(input), options).await;
    let generation = started.map_err(|error| error.blaming("messages", grammar_field))?;
    respond(&app, generation, MessageWriter::new(generator.name()), fields.stream).await
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TokenCount {
    input_tokens: usize,
}

pub(super) async fn count_tokens(State(app): AppState, body: JsonBody) -> Result<Json<TokenCount>, ApiError> {
    let (mut input, rules) = body.fields::<MessageFields>()?.translate()?;
    input.follow(&rules.tool_choice);
    let model = body.model();
    let _share = body.into_share();
    let tokens = app.generator(model.as_deref()).await?.tokenize_chat(input).await;
    Ok(Json(TokenCount { input_tokens: tokens.map_err(|error| error.blaming("messages", "tools"))?.len() }))
}
