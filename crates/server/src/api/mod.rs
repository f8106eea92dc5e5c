//! The routes. Each protocol translates a request for the pipeline, and its updates back.

mod chat;
mod completions;
mod custom_tools;
mod encoders;
mod envelope;
mod fields;
mod format;
mod history;
mod ids;
mod infill;
mod logprobs;
mod messages;
mod ollama;
mod openai;
mod openapi;
mod page;
mod refused;
mod respond;
mod responses;
mod status;
mod tokenize;
mod tool_choice;

use std::sync::Arc;

use axum::{
    Router,
    routing::{get, post},
};

use crate::app::App;
pub(crate) use format::UNENFORCED_HEADER;
pub(crate) use ids::new_id;
pub(crate) use ollama::error_body as ollama_error_body;
pub(crate) use openapi::intended_route;
pub(crate) use page::is_page;
pub(crate) use responses::ResponseStore;

pub(crate) fn routes() -> Router<Arc<App>> {
    page::routes()
        .merge(ollama::routes())
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::count_tokens))
        .route("/v1/responses/{id}", get(responses::stored::retrieve).delete(responses::stored::delete))
        .route("/v1/responses/{id}/input_items", get(responses::stored::input_items))
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/embeddings", post(encoders::embeddings::create))
        .route("/v1/rerank", post(encoders::rerank::create))
        .route("/v2/rerank", post(encoders::rerank::create))
        .route("/rerank", post(encoders::rerank::create))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*model}", get(status::model))
        .route("/infill", post(infill::create))
        .route("/tokenizer_info", get(tokenize::info))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .route("/version", get(status::version))
        .route("/openapi.json", get(openapi::document))
}
