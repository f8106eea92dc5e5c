//! Reads a request's JSON, within limits, whatever its content type says.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, Request},
    http::{StatusCode, header},
};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ApiError, app::App, blocking::Length, budget::Share, json};

/// Below this, parsing is quicker than a trip to another thread.
const INLINE_BYTES: usize = 16 * 1024;
/// An empty list or text counts as absent, except in these, which are the input itself.
const INPUTS: [&str; 9] =
    ["messages", "input", "prompt", "tokens", "documents", "query", "instruction", "input_prefix", "input_suffix"];
/// Objects whose members are options too.
const OPTION_GROUPS: [&str; 8] = [
    "stream_options",
    "structured_outputs",
    "response_format",
    "text",
    "reasoning",
    "thinking",
    "output_config",
    "options",
];

/// A JSON object, with its share of the budget. Handlers read several groups of fields from it, since
/// `serde(flatten)` loses an error's path.
pub(crate) struct JsonBody(Value, Share);

impl JsonBody {
    pub fn fields<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        json::typed(&self.0, "")
    }

    /// A top-level field, unless it is null or empty.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field).filter(|value| !is_empty(value))
    }

    /// The name in `model`. Whatever else is there means the default, as a name that is not known does.
    pub fn model(&self) -> Option<String> {
        self.get("model")?.as_str().map(str::to_owned)
    }

    /// Frees the JSON. The share stands for whatever the handler has made of it.
    pub fn into_share(self) -> Share {
        self.1
    }

    fn parse(bytes: &[u8], mut share: Share) -> Result<Self, ApiError> {
        let refuse = |problem: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", problem);
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed {
            return Err(refuse(format!("the body is not valid {}; send it as UTF-8", encoding.name())));
        }
        share.grow(json::count_values(&text).map_err(refuse)? * size_of::<Value>())?;
        match serde_json::from_str(&json::mend_surrogates(&text)) {
            Ok(Value::Object(mut fields)) => {
                tidy(&mut fields);
                for (_, group) in fields.iter_mut().filter(|(name, _)| OPTION_GROUPS.contains(&name.as_str())) {
                    group.as_object_mut().into_iter().for_each(tidy);
                }
                Ok(Self(fields.into(), share))
            }
            Ok(_) => Err(refuse("the body must be a JSON object".into())),
            Err(error) => Err(refuse(format!("the body is not valid JSON: {error}"))),
        }
    }
}

fn is_empty(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty) || value.as_str() == Some("")
}

fn tidy(options: &mut Map<String, Value>) {
    options.retain(|name, value| !value.is_null() && (INPUTS.contains(&name.as_str()) || !is_empty(value)));
    options.values_mut().for_each(json::respell_whole_number);
}

impl FromRequest<Arc<App>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let encoding = request.headers().get(header::CONTENT_ENCODING).cloned();
        let timeout = app.config.client_timeout;
        let mut share = app.bodies.empty_share();
        let reading = read(request.into_body(), app.config.max_body_bytes, &mut share);
        let bytes = tokio::time::timeout(timeout, reading).await.map_err(|_| {
            let message = format!("the body did not arrive within the limit of {timeout:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })??;
        let parsed = match bytes.len() {
            ..=INLINE_BYTES => Self::parse(&bytes, share),
            length => app.parsers.run(Length::of_text(length), move |_| Self::parse(&bytes, share)).await,
        };
        // The header is gone if the body was decoded. Some clients put a character set in it, which does no harm.
        parsed.map_err(|error| match encoding {
            Some(name) if error.code == "invalid_json" && name != "identity" => {
                let message = format!("cannot decode the Content-Encoding {name:?}; use gzip, deflate, br or zstd");
                ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", message)
            }
            _ => error,
        })
    }
}

async fn read(body: Body, limit: usize, share: &mut Share) -> Result<Vec<u8>, ApiError> {
    let too_large = || {
        let message = format!("the body is larger than the limit of {limit} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            let message = format!("the body was cut short, or its compression is damaged: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, "incomplete_body", message)
        })?;
        if bytes.len() + chunk.len() > limit {
            return Err(too_large());
        }
        share.grow(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
