//! The routes of models that embed or rerank, and the fields that they share.

pub(super) mod embeddings;
pub(super) mod rerank;

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::token_limit;
use crate::{ApiError, app::App, blocking::Length, pipeline::Truncate};

/// Each server has its own way to ask.
#[derive(Deserialize, JsonSchema)]
pub(super) struct TruncationFields {
    /// Cut the end off an input that is too long, rather than refuse it.
    truncate: Option<Switch>,
    /// The same.
    truncation: Option<Switch>,
    /// Cut each input to this many tokens, or with -1 to the model's limit.
    truncate_prompt_tokens: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, \"END\" or \"NONE\"")]
enum Switch {
    Flag(bool),
    Side(Side),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
enum Side {
    End,
    None,
}

impl TruncationFields {
    fn translate(self) -> Result<Truncate, ApiError> {
        let is_on = matches!(self.truncate.or(self.truncation), Some(Switch::Flag(true) | Switch::Side(Side::End)));
        Ok(match token_limit("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)? {
            Some(tokens) => Truncate::To(tokens),
            None if is_on || self.truncate_prompt_tokens.is_some() => Truncate::ToFit,
            None => Truncate::Never,
        })
    }
}

#[derive(Serialize, JsonSchema)]
struct EncoderUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl EncoderUsage {
    fn new(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

/// Off the async threads, since a reply may hold millions of numbers.
async fn write_json(app: &App, bytes: usize, reply: impl Serialize + Send + 'static) -> Result<Response, ApiError> {
    let write = move |_: &_| serde_json::to_vec(&reply).map_err(ApiError::internal);
    let json = app.parsers.run(Length::of_text(bytes), write).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}
