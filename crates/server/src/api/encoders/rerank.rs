//! `POST /v1/rerank`, with the fields of both Cohere's API and Jina's.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{EncoderUsage, TruncationFields, write_json};
use crate::{
    ApiError,
    api::{
        fields::{TextOr, token_limit},
        new_id,
    },
    app::AppState,
    body::JsonBody,
    pipeline::{Encoded, RerankRequest, Truncate},
    registry::Kind,
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct RerankFields {
    query: TextOr<Document>,
    documents: Vec<TextOr<Document>>,
    /// Return only this many of the best. Zero means all.
    top_n: Option<usize>,
    /// Voyage's name for `top_n`.
    top_k: Option<usize>,
    /// Whether each result repeats its text. It does by default.
    return_documents: Option<bool>,
    /// Cut each document to this many tokens, and further if the pair is still too long.
    max_tokens_per_doc: Option<i64>,
    /// What makes a document relevant, for a model that takes instructions.
    instruction: Option<String>,
    /// Give each logit, and not its sigmoid.
    raw_scores: Option<bool>,
    /// Only `text` can be ranked.
    rank_fields: Option<Vec<String>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with a text")]
struct Document {
    text: String,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct Ranking {
    id: String,
    model: String,
    /// The most relevant first.
    results: Vec<Ranked>,
    usage: EncoderUsage,
    meta: Meta,
}

#[derive(Serialize, JsonSchema)]
struct Ranked {
    /// Its place in the request.
    index: usize,
    relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

/// Where Cohere's clients look for the usage.
#[derive(Serialize, JsonSchema)]
struct Meta {
    tokens: MetaTokens,
}

#[derive(Serialize, JsonSchema)]
struct MetaTokens {
    input_tokens: usize,
}

pub(in crate::api) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    let fields: RerankFields = body.fields()?;
    let asked = body.fields::<TruncationFields>()?.translate()?;
    let model = body.model();
    let mut share = body.into_share();
    if fields.rank_fields.is_some_and(|names| names != ["text"]) {
        return Err(ApiError::unsupported("rank_fields", "only text can be ranked; join the fields into one text"));
    }
    let document_tokens = token_limit("max_tokens_per_doc", fields.max_tokens_per_doc, 1)?;
    let truncate =
        if asked == Truncate::Never && fields.max_tokens_per_doc.is_some() { Truncate::ToFit } else { asked };
    let text = |(TextOr::Text(text) | TextOr::Other(Document { text }))| text;
    let documents: Arc<[String]> = fields.documents.into_iter().map(text).collect();
    let query = text(fields.query);
    let instruction = fields.instruction;
    let request = RerankRequest { query, documents: documents.clone(), instruction, truncate, document_tokens };

    let (encoder, ticket) = app.encoder(model.as_deref(), Kind::Rerank).await?;
    let Encoded { outputs, prompt_tokens } = encoder.rerank(request, &mut share).await?;
    let mut logits: Vec<(usize, f64)> = outputs.iter().map(|output| output[0].into()).enumerate().collect();
    logits.sort_by(|a, b| b.1.total_cmp(&a.1));
    logits.truncate(fields.top_n.or(fields.top_k).filter(|&count| count > 0).unwrap_or(usize::MAX));
    let ranked = |(index, logit): (usize, f64)| Ranked {
        index,
        // In f64, so that sure matches do not all round to one.
        relevance_score: if fields.raw_scores == Some(true) { logit } else { (1.0 + (-logit).exp()).recip() },
        document: fields.return_documents.unwrap_or(true).then(|| Document { text: documents[index].clone() }),
    };
    let ranking = Ranking {
        id: new_id("rerank-"),
        model: ticket.name().into(),
        results: logits.into_iter().map(ranked).collect(),
        usage: EncoderUsage::new(prompt_tokens),
        meta: Meta { tokens: MetaTokens { input_tokens: prompt_tokens } },
    };
    write_json(&app, share.bytes(), ranking).await
}
