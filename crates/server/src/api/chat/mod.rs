//! `POST /v1/chat/completions`

pub(super) mod reply;
pub(super) mod request;

use axum::{extract::State, response::Response};

use super::{
    envelope::EnvelopeWriter,
    fields::{Truncation, token_limit},
    openai::{Common, top_logprobs},
    refused,
    respond::respond,
};
use crate::{ApiError, Input, app::AppState, body::JsonBody};
use reply::ChatSpelling;
use request::{ChatFields, ChatOptions};

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    refused::check(&body, refused::CHAT)?;
    let Common { mut options, stream, include_usage, grammar_field } = Common::parse(&body, 1)?;
    let (mut input, calls) = body.fields::<ChatFields>()?.translate()?;
    let chat: ChatOptions = body.fields()?;
    let model = body.model();
    let _share = body.into_share();

    let top = top_logprobs("top_logprobs", chat.top_logprobs.unwrap_or(0))?;
    options.logprobs = chat.logprobs.unwrap_or(top > 0).then_some(top);
    options.truncate = chat.truncation == Some(Truncation::Auto);
    options.rules.single_tool_call = calls.legacy || chat.parallel_tool_calls == Some(false);
    options.rules.thinking_budget = token_limit("thinking_budget", chat.thinking_budget, 0)?;
    let choice = chat.tool_choice.or(chat.function_call);
    options.rules.tool_choice = super::tool_choice::resolve(choice, &mut input.chat.tools, str::to_owned)?;

    let generator = app.generator(model.as_deref()).await?;
    let spelling = ChatSpelling { generator: generator.clone(), has_logprobs: options.logprobs.is_some(), calls };
    let writer = EnvelopeWriter::new(spelling, generator.name(), include_usage);
    let started = generator.start(Input::Chat(input), options).await;
    respond(&app, started.map_err(|error| error.blaming("messages", grammar_field))?, writer, stream).await
}
