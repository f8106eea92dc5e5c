//! `POST /v1/completions`

use std::sync::Arc;

use axum::{extract::State, response::Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    envelope::{EnvelopeWriter, Spelling},
    fields::Prompts,
    logprobs::TextLogprobs,
    openai::{Common, top_logprobs},
    refused,
    respond::respond,
};
use crate::{ApiError, Finish, Generator, Input, RawPrompt, Update, app::AppState, body::JsonBody};

#[derive(Deserialize, JsonSchema)]
pub(super) struct CompletionFields {
    prompt: Prompts,
    /// The model writes what goes between the prompt and this.
    suffix: Option<String>,
    /// Report each token's log-probability, with this many of the likeliest: 0 to 20.
    logprobs: Option<Logprobs>,
    /// Start the reply with the prompt, which has log-probabilities too if `logprobs` is set.
    echo: Option<bool>,
    /// Whether text gets the tokenizer's start token. It does by default.
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number from 0 to 20")]
enum Logprobs {
    Count(usize),
    Flag(bool),
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    refused::check(&body, refused::COMPLETIONS)?;
    let Common { mut options, stream, include_usage, grammar_field } = Common::parse(&body, 0)?;
    let fields: CompletionFields = body.fields()?;
    let model = body.model();
    let _share = body.into_share();

    options.echo = fields.echo.unwrap_or(false);
    options.logprobs = match fields.logprobs {
        None | Some(Logprobs::Flag(false)) => None,
        Some(Logprobs::Flag(true)) => Some(0),
        Some(Logprobs::Count(count)) => Some(top_logprobs("logprobs", count)?),
    };
    let suffix: Option<Arc<str>> = fields.suffix.map(Into::into);
    if suffix.is_some() && (options.echo || !matches!(fields.prompt, Prompts::Text(_) | Prompts::Texts(_))) {
        return Err(ApiError::unsupported("suffix", "it goes only with a prompt of text, and no echo"));
    }
    let text = |text| match &suffix {
        None => RawPrompt::Text { text, add_special: fields.add_special_tokens.unwrap_or(true) },
        Some(suffix) => RawPrompt::Infill { prefix: text, suffix: suffix.clone() },
    };
    let prompts = match fields.prompt {
        Prompts::Text(prompt) => vec![text(prompt)],
        Prompts::Texts(prompts) => prompts.into_iter().map(text).collect(),
        Prompts::Tokens(prompt) => vec![RawPrompt::Tokens(prompt)],
        Prompts::TokenLists(prompts) => prompts.into_iter().map(RawPrompt::Tokens).collect(),
    };

    let generator = app.generator(model.as_deref()).await?;
    let spelling = TextSpelling { generator: generator.clone(), has_logprobs: options.logprobs.is_some() };
    let writer = EnvelopeWriter::new(spelling, generator.name(), include_usage);
    let started = generator.start(Input::Raw(prompts), options).await;
    respond(&app, started.map_err(|error| error.blaming("prompt", grammar_field))?, writer, stream).await
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs>,
    finish_reason: Option<&'static str>,
}

struct TextSpelling {
    generator: Generator,
    /// Whether log-probabilities were asked for.
    has_logprobs: bool,
}

impl Spelling for TextSpelling {
    const ID_PREFIX: &str = "cmpl-";
    const WHOLE_OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Whole = TextChoice;
    type Chunk = TextChoice;

    fn whole(&mut self, reply: Update) -> TextChoice {
        TextChoice {
            index: reply.choice,
            text: reply.content(),
            logprobs: self.has_logprobs.then(|| TextLogprobs::new(reply.logprobs, &self.generator)),
            finish_reason: reply.finish.as_ref().map(Finish::reason),
        }
    }

    fn opening(&self, _: usize) -> Option<TextChoice> {
        None
    }

    fn chunks(&mut self, update: Update) -> Vec<TextChoice> {
        vec![self.whole(update)]
    }
}
