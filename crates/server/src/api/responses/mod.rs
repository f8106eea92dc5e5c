//! OpenAI's Responses API.

mod conversation;
mod items;
pub(super) mod reply;
pub(super) mod request;
mod store;
pub(super) mod stored;
mod tools;

use std::sync::Arc;

use axum::{Json, extract::State, response::Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use tailrace_prompt::Format;

use super::{refused, respond::respond};
use crate::{
    ApiError, ChatInput, Input, Options,
    app::{App, AppState},
    blocking::Length,
    body::JsonBody,
    budget::Share,
};
use reply::ResponseWriter;
use request::ResponseFields;
use store::Item;
pub(crate) use store::ResponseStore;
use tools::ToolNames;

struct Translated {
    input: ChatInput,
    options: Options,
    names: ToolNames,
    to_store: Option<Vec<Arc<Item>>>,
    /// For what was read from the store.
    share: Share,
}

/// It runs off the async threads, because a short request can stand for a long conversation.
async fn translate(app: &App, mut fields: ResponseFields) -> Result<Translated, ApiError> {
    let store = app.stored.clone();
    let mut share = app.bodies.empty_share();
    let work = move |_: &_| {
        let conversation = fields.gather(&store, &mut share)?;
        let (input, options, names) = fields.translate(conversation.entries)?;
        Ok(Translated { input, options, names, to_store: conversation.to_store, share })
    };
    app.parsers.run(Length::Short, work).await
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    check_refused(&body)?;
    let fields: ResponseFields = body.fields()?;
    let stream = fields.stream;
    let Translated { input, mut options, names, to_store, share: _history } = translate(&app, fields).await?;
    options.sampling = body.fields()?;
    let grammar_field = if options.rules.format == Format::Text { "tools" } else { "text.format" };

    let generator = app.generator(body.model().as_deref()).await?;
    let mut writer = ResponseWriter::new(generator.name(), &body, names);
    let _share = body.into_share();
    let started = generator.start(Input::Chat(input), options).await;
    let generation = started.map_err(|error| error.blaming("input", grammar_field))?;
    if let Some(items) = to_store {
        writer.keep_in(&app.stored, items);
    }
    respond(&app, generation, writer, stream).await
}

#[derive(Serialize, JsonSchema)]
pub(super) struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

pub(super) async fn count_tokens(State(app): AppState, body: JsonBody) -> Result<Json<InputTokens>, ApiError> {
    check_refused(&body)?;
    let Translated { mut input, options, share: _history, .. } = translate(&app, body.fields()?).await?;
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
    if let Some(field) = ["conversation", "prompt"].into_iter().find(|field| body.get(field).is_some()) {
        let problem = "this server stores only responses; use `previous_response_id`, or send everything in `input`";
        return Err(ApiError::unsupported(field, problem));
    }
    let included = body.get("include").and_then(Value::as_array);
    if included.is_some_and(|included| included.contains(&"message.output_text.logprobs".into())) {
        return Err(ApiError::unsupported("include", "log-probabilities come only from /v1/chat/completions"));
    }
    refused::check(body, refused::RESPONSES)
}
