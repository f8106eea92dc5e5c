//! The request fields that Chat Completions and Completions share.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tailrace_prompt::{Rules, TextOptions};

use super::{
    fields::{TextOr, seed, token_limit},
    format::FormatFields,
    refused,
};
use crate::{ApiError, Options, body::JsonBody};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct CommonFields {
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Wins over `max_tokens`.
    max_completion_tokens: Option<i64>,
    /// Absent or -1, the reply goes as far as context and memory allow.
    max_tokens: Option<i64>,
    n: Option<usize>,
    /// Absent or -1, a random one.
    seed: Option<i128>,
    stop: Option<TextOr<Vec<String>>>,
    /// Whether the text ends after its stop string.
    include_stop_str_in_output: Option<bool>,
    /// False keeps special tokens in the text.
    skip_special_tokens: Option<bool>,
    /// Nothing but a limit or a grammar ends the reply sooner.
    min_tokens: Option<usize>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    /// From token id to a number from -100 to 100.
    logit_bias: Option<BTreeMap<String, f32>>,
    /// Keeps this request's cached prefixes apart from those with another salt, or none.
    cache_salt: Option<String>,
    /// `{"type": "content", "content": ...}`, with text or text parts that the reply is expected to repeat.
    prediction: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// The shared fields, translated.
pub(super) struct Common {
    pub options: Options,
    pub stream: Option<bool>,
    pub include_usage: bool,
    /// The field to blame if the grammar does not compile.
    pub grammar_field: &'static str,
}

impl Common {
    pub fn parse(body: &JsonBody, least_tokens: i64) -> Result<Self, ApiError> {
        refused::check(body, refused::SAMPLERS)?;
        let fields: CommonFields = body.fields()?;
        let (grammar_field, format) = body.fields::<FormatFields>()?.into_format()?;
        let max_tokens = match fields.max_completion_tokens {
            Some(limit) => token_limit("max_completion_tokens", Some(limit), least_tokens)?,
            None => token_limit("max_tokens", fields.max_tokens, least_tokens)?,
        };
        let text = TextOptions {
            stop: fields.stop.map(TextOr::into_list).unwrap_or_default(),
            include_stop: fields.include_stop_str_in_output == Some(true),
            keep_special_tokens: fields.skip_special_tokens == Some(false),
            min_tokens: fields.min_tokens.unwrap_or(0),
        };
        let options = Options {
            sampling: body.fields()?,
            seed: seed(fields.seed),
            logit_bias: logit_bias(fields.logit_bias.unwrap_or_default())?,
            choices: fields.n.unwrap_or(1),
            max_tokens,
            text,
            stop_tokens: fields.stop_token_ids.unwrap_or_default(),
            ignore_eos: fields.ignore_eos.unwrap_or(false),
            rules: Rules { format, ..Rules::default() },
            prediction: predicted_text(&fields.prediction.unwrap_or_default()["content"]),
            cache_salt: fields.cache_salt.unwrap_or_default().into(),
            ..Options::default()
        };
        let include_usage = fields.stream_options.is_some_and(|options| options.include_usage == Some(true));
        Ok(Self { options, stream: fields.stream, include_usage, grammar_field })
    }
}

/// A prediction never changes the reply, so one of another shape is ignored rather than refused.
fn predicted_text(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().into(),
    }
}

fn logit_bias(biases: BTreeMap<String, f32>) -> Result<Vec<(u32, f32)>, ApiError> {
    let parse = |(id, bias): (String, f32)| match id.parse() {
        Ok(id) => Ok((id, bias)),
        Err(_) => Err(ApiError::invalid("logit_bias", format!("the key {id:?} is not a token id"))),
    };
    biases.into_iter().map(parse).collect()
}

pub(super) fn top_logprobs(field: &str, count: usize) -> Result<usize, ApiError> {
    if count > MAX_TOP_LOGPROBS {
        return Err(ApiError::invalid(field, format!("must be from 0 to {MAX_TOP_LOGPROBS}, not {count}")));
    }
    Ok(count)
}
