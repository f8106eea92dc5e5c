//! `POST /v1/embeddings`

use axum::{extract::State, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_prompt::EmbedInput;

use super::{EncoderUsage, TruncationFields, write_json};
use crate::{
    ApiError,
    api::fields::Prompts,
    app::AppState,
    body::JsonBody,
    pipeline::{EmbedRequest, Encoded, PromptChoice},
    registry::Kind,
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct EmbeddingFields {
    input: Prompts,
    encoding_format: Option<EncodingFormat>,
    /// Keep this many leading dimensions. A model's unit vectors are scaled to length one again.
    dimensions: Option<usize>,
    /// One of the checkpoint's prompts, to put before each text.
    prompt_name: Option<String>,
    /// Use the checkpoint's prompt for this kind of text, if it has one.
    input_type: Option<InputType>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    /// Of little-endian f32.
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum InputType {
    Query,
    SearchQuery,
    Document,
    SearchDocument,
    Passage,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct EmbeddingList {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: EncoderUsage,
}

#[derive(Serialize, JsonSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(
        #[serde(serialize_with = "as_base64")]
        #[schemars(with = "String")]
        Vec<f32>,
    ),
}

pub(in crate::api) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    let fields: EmbeddingFields = body.fields()?;
    let truncate = body.fields::<TruncationFields>()?.translate()?;
    let model = body.model();
    let mut share = body.into_share();
    let inputs = match fields.input {
        Prompts::Text(text) => vec![EmbedInput::Text(text)],
        Prompts::Texts(texts) => texts.into_iter().map(EmbedInput::Text).collect(),
        Prompts::Tokens(tokens) => vec![EmbedInput::Tokens(tokens)],
        Prompts::TokenLists(lists) => lists.into_iter().map(EmbedInput::Tokens).collect(),
    };
    let prompt = match (fields.prompt_name, fields.input_type) {
        (Some(name), _) => PromptChoice::Named(name),
        (None, Some(InputType::Query | InputType::SearchQuery)) => PromptChoice::Preferred(&["query"]),
        (None, Some(_)) => PromptChoice::Preferred(&["document", "passage", "corpus"]),
        (None, None) => PromptChoice::Usual,
    };
    let request = EmbedRequest { inputs, truncate, prompt, dimensions: fields.dimensions, normalizes: false };

    let (encoder, ticket) = app.encoder(model.as_deref(), Kind::Embed).await?;
    let Encoded { outputs, prompt_tokens } = encoder.embed(request, &mut share).await?;
    let spell = match fields.encoding_format {
        Some(EncodingFormat::Base64) => Vector::Base64,
        Some(EncodingFormat::Float) | None => Vector::Floats,
    };
    let item = |(index, vector)| Embedding { object: "embedding", index, embedding: spell(vector) };
    let data = outputs.into_iter().enumerate().map(item).collect();
    let list =
        EmbeddingList { object: "list", data, model: ticket.name().into(), usage: EncoderUsage::new(prompt_tokens) };
    write_json(&app, share.bytes(), list).await
}

fn as_base64<S: serde::Serializer>(vector: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
    let bytes: Vec<u8> = vector.iter().flat_map(|value| value.to_le_bytes()).collect();
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}
