//! `POST /v1/responses` and `POST /v1/responses/input_tokens`, with nothing stored between requests.

mod items;
pub(super) mod reply;
pub(super) mod request;
mod tools;

use axum::{Json, extract::State, response::Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tailrace_prompt::Format;

use super::{refused, respond::respond};
use crate::{ApiError, Input, app::AppState, body::JsonBody};
use items::NOTHING_IS_STORED;
use reply::ResponseWriter;
use request::ResponseFields;

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    check_refused(&body)?;
    let fields: ResponseFields = body.fields()?;
    let stream = fields.stream;
    let (input, mut options, names) = fields.translate()?;
    options.sampling = body.fields()?;
    let grammar_field = if options.rules.format == Format::Text { "tools" } else { "text.format" };

    let generator = app.generator(body.model().as_deref()).await?;
    let writer = ResponseWriter::new(generator.name(), &body, names);
    let _share = body.into_share();
    let started = generator.start(Input::Chat(input), options).await;
    respond(&app, started.map_err(|error| error.blaming("input", grammar_field))?, writer, stream).await
}

#[derive(Serialize, JsonSchema)]
pub(super) struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

pub(super) async fn count_tokens(State(app): AppState, body: JsonBody) -> Result<Json<InputTokens>, ApiError> {
    check_refused(&body)?;
    let (mut input, options, _) = body.fields::<ResponseFields>()?.translate()?;
    let model = body.model();
    let _share = body.into_share();
    input.follow(&options.rules.tool_choice);
    let tokens = app
        .generator(model.as_deref())
        .await?
        .tokenize_chat(input)
        .await
        .map_err(|error| error.blaming("input", "tools"))?;
    Ok(Json(InputTokens { object: "response.input_tokens", input_tokens: tokens.len() }))
}

fn check_refused(body: &JsonBody) -> Result<(), ApiError> {
    if let Some(field) = ["previous_response_id", "conversation", "prompt"].into_iter().find(|f| body.get(f).is_some())
    {
        return Err(ApiError::unsupported(field, NOTHING_IS_STORED));
    }
    let included = body.get("include").and_then(Value::as_array);
    if included.is_some_and(|included| included.contains(&"message.output_text.logprobs".into())) {
        return Err(ApiError::unsupported("include", "log-probabilities come only from /v1/chat/completions"));
    }
    refused::check(body, refused::RESPONSES)
}
