//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`

use axum::{Json, extract::State, http::Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::chat::request::ChatFields;
use crate::{ApiError, app::AppState, body::JsonBody};

#[derive(Deserialize, JsonSchema)]
pub(super) struct TextToTokenize {
    prompt: String,
    /// Whether to add the tokenizer's start token. It is added by default.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    max_model_len: usize,
}

pub(super) async fn tokenize(State(app): AppState, body: JsonBody) -> Result<Json<Tokenized>, ApiError> {
    let generator = app.generator(body.model().as_deref()).await?;
    let tokens = if body.get("messages").is_some() {
        let (input, _) = body.fields::<ChatFields>()?.translate()?;
        let _share = body.into_share();
        generator.tokenize_chat(input).await.map_err(|error| error.blaming("messages", "tools"))?
    } else {
        let TextToTokenize { prompt, add_special_tokens } = body.fields()?;
        let _share = body.into_share();
        let tokens = generator.tokenize_text(prompt, add_special_tokens.unwrap_or(true)).await;
        tokens.map_err(|error| error.blaming("prompt", "prompt"))?
    };
    Ok(Json(Tokenized { count: tokens.len(), tokens, max_model_len: generator.limits()?.max_model_len() }))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct TokensToDecode {
    tokens: Vec<u32>,
    /// They are kept by default.
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Detokenized {
    prompt: String,
}

pub(super) async fn detokenize(State(app): AppState, body: JsonBody) -> Result<Json<Detokenized>, ApiError> {
    let TokensToDecode { tokens, skip_special_tokens } = body.fields()?;
    let text =
        app.generator(body.model().as_deref()).await?.detokenize(tokens, skip_special_tokens.unwrap_or(false)).await;
    Ok(Json(Detokenized { prompt: text.map_err(|error| ApiError::invalid("tokens", error))? }))
}

/// As vLLM gives it, and lm-eval reads it.
#[derive(Serialize, JsonSchema)]
pub(super) struct TokenizerInfo {
    /// `eos_token`, `bos_token`, `pad_token` and any others that the checkpoint names.
    #[serde(flatten)]
    tokens: Map<String, Value>,
    chat_template: Option<String>,
    model_max_length: usize,
}

pub(super) async fn info(State(app): AppState, uri: Uri) -> Result<Json<TokenizerInfo>, ApiError> {
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let model = query.find(|(key, _)| key == "model").map(|(_, name)| name);
    let generator = app.generator(model.as_deref()).await?;
    let mut tokens = Map::from_iter(["bos_token", "eos_token", "pad_token"].map(|name| (name.into(), Value::Null)));
    tokens.extend(generator.processor().named_tokens().clone());
    let chat_template = generator.processor().chat_template().map(Into::into);
    Ok(Json(TokenizerInfo { tokens, chat_template, model_max_length: generator.limits()?.max_model_len() }))
}
