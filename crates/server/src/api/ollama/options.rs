//! The request fields that `/api/chat` and `/api/generate` share.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Detail, Format, ReasoningEffort, Rules, TextOptions};

use crate::{
    ApiError, Options, SamplingOptions,
    api::{
        fields::{Effort, TextOr, indexed, seed},
        openai::top_logprobs,
    },
    body::JsonBody,
    json,
    pipeline::{Content, ImageSource},
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct OllamaFields {
    /// True by default.
    stream: Option<bool>,
    /// `json`, or a JSON schema.
    format: Option<TextOr<Map<String, Value>>>,
    /// It takes the sampling settings too.
    options: Option<ModelOptions>,
    think: Option<Think>,
    /// Drops the oldest turns of a chat that is too long. True by default.
    truncate: Option<bool>,
    /// Zero unloads the model afterwards.
    keep_alive: Option<KeepAlive>,
    logprobs: Option<bool>,
    /// 0 to 20.
    top_logprobs: Option<usize>,
    /// Keeps this request's cached prefixes apart from those with another salt, or none.
    cache_salt: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ModelOptions {
    /// The most tokens in the reply. Negative is no limit.
    num_predict: Option<i64>,
    seed: Option<i128>,
    stop: Option<TextOr<Vec<String>>>,
    /// Zero turns `repeat_penalty` off. Otherwise it covers the whole prompt and reply.
    repeat_last_n: Option<i64>,
    #[schemars(skip)]
    typical_p: Option<f32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, low, medium, high or max")]
enum Think {
    Flag(bool),
    Level(Effort),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected seconds, or a duration such as 5m")]
pub(super) enum KeepAlive {
    Seconds(f64),
    Duration(String),
}

impl KeepAlive {
    pub fn is_zero(&self) -> bool {
        match self {
            Self::Seconds(seconds) => *seconds == 0.0,
            Self::Duration(text) => humantime::parse_duration(text).is_ok_and(|duration| duration.is_zero()),
        }
    }
}

/// The shared fields, translated.
pub(super) struct Shared {
    pub model: Option<String>,
    pub options: Options,
    pub effort: Option<ReasoningEffort>,
    pub stream: bool,
    pub unloads: bool,
}

impl Shared {
    pub fn parse(body: &JsonBody) -> Result<Self, ApiError> {
        let fields: OllamaFields = body.fields()?;
        let ModelOptions { num_predict, seed: given_seed, stop, repeat_last_n, typical_p } =
            fields.options.unwrap_or_default();
        if typical_p.is_some_and(|share| share != 1.0) {
            let problem = "this server cannot honour it; leave it out, or send 1";
            return Err(ApiError::unsupported("options.typical_p", problem));
        }
        let sampling = body.get("options").map(|options| json::typed(options, "options")).transpose()?;
        let mut sampling: SamplingOptions = sampling.unwrap_or_default();
        if repeat_last_n == Some(0) {
            sampling.repeat_penalty = Some(1.0);
        }
        let top = top_logprobs("top_logprobs", fields.top_logprobs.unwrap_or(0))?;
        let options = Options {
            sampling,
            seed: seed(given_seed),
            max_tokens: num_predict.filter(|&most| most >= 0).map(|most| most.min(u32::MAX.into()) as usize),
            text: TextOptions { stop: stop.map(TextOr::into_list).unwrap_or_default(), ..TextOptions::default() },
            logprobs: (fields.logprobs == Some(true)).then_some(top),
            truncate: fields.truncate != Some(false),
            rules: Rules { format: format(fields.format)?, ..Rules::default() },
            cache_salt: fields.cache_salt.unwrap_or_default().into(),
            ..Options::default()
        };
        let effort = fields.think.map(|think| match think {
            Think::Flag(true) => ReasoningEffort::Medium,
            Think::Flag(false) => ReasoningEffort::None,
            Think::Level(effort) => effort.into(),
        });
        let unloads = fields.keep_alive.is_some_and(|keep_alive| keep_alive.is_zero());
        Ok(Self { model: body.model(), options, effort, stream: fields.stream != Some(false), unloads })
    }
}

fn format(format: Option<TextOr<Map<String, Value>>>) -> Result<Format, ApiError> {
    match format {
        None => Ok(Format::Text),
        Some(TextOr::Other(schema)) => Ok(Format::JsonSchema { schema: schema.into(), strict: false }),
        Some(TextOr::Text(name)) => match name.as_str() {
            "json" => Ok(Format::JsonObject),
            _ => Err(ApiError::invalid("format", format!("expected \"json\" or a JSON schema, not {name:?}"))),
        },
    }
}

/// A message's images and then its text, as Ollama orders them.
pub(super) fn content(images: Option<Vec<String>>, field: &str, text: Option<String>) -> Vec<Content> {
    let image = |(data, field): (String, String)| {
        let source = if data.starts_with("data:") { ImageSource::Url(data) } else { ImageSource::Base64(data) };
        Content::Image { source, detail: Detail::High, field }
    };
    let text = text.filter(|text| !text.is_empty()).map(Content::Text);
    indexed(images.unwrap_or_default(), field).map(image).chain(text).collect()
}
