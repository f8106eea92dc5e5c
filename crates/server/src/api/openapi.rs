//! `GET /openapi.json`, generated from the types that the handlers read and write.

use std::{cmp::Reverse, sync::LazyLock};

use axum::Json;
use schemars::{Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::{
    chat::{
        reply::ChatChoice,
        request::{ChatFields, ChatOptions},
    },
    completions::{CompletionFields, TextChoice},
    encoders::{
        TruncationFields,
        embeddings::{EmbeddingFields, EmbeddingList},
        rerank::{Ranking, RerankFields},
    },
    envelope::Envelope,
    format::FormatFields,
    infill::{Infill, InfillFields},
    messages::{MessageOptions, TokenCount, reply::MessageObject, request::MessageFields},
    ollama::{
        chat::OllamaChatFields,
        embed::{OllamaEmbedFields, OllamaEmbedding, OllamaEmbeddings},
        generate::GenerateFields,
        models::{NamedModel, OllamaModels, OllamaVersion, Pulled, ShownModel},
        options::OllamaFields,
        reply::OllamaReply,
    },
    openai::CommonFields,
    responses::{
        InputTokens,
        reply::ResponseObject,
        request::ResponseFields,
        stored::{Deleted, ItemList},
    },
    status::{Healthy, ModelCard, ModelList, Version},
    tokenize::{Detokenized, TextToTokenize, Tokenized, TokenizerInfo, TokensToDecode},
};
use crate::{SamplingOptions, error::ErrorBody};

static DOCUMENT: LazyLock<Value> = LazyLock::new(build);

pub(super) async fn document() -> Json<&'static Value> {
    Json(&DOCUMENT)
}

/// The longest route with which `path` ends, apart from slashes and `/v1`. A wrong base URL adds or drops only a head.
pub(crate) fn intended_route(path: &str) -> Option<&'static str> {
    fn steps(path: &str) -> impl Iterator<Item = &str> {
        path.rsplit('/').filter(|step| !matches!(*step, "" | "v1"))
    }
    let ends_path = |route: &&str| {
        let mut given = steps(path);
        steps(route).all(|step| given.next().is_some_and(|given| given == step || step.starts_with('{')))
    };
    let routes = DOCUMENT["paths"].as_object()?.keys().map(String::as_str).filter(ends_path);
    routes.min_by_key(|route| Reverse(steps(route).count()))
}

fn build() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = SchemaGenerator::new(settings);
    macro_rules! of {
        ($wire:ty) => {
            generator.subschema_for::<$wire>()
        };
    }
    let error = of!(ErrorBody);
    let sampling = of!(SamplingOptions);
    let common = of!(CommonFields);
    let body = |schema: Value| json!({"application/json": {"schema": schema}});
    let operation = |summary: &str, content: Value| {
        let failure = json!({"description": "A refusal or a failure", "content": body(json!(error))});
        json!({"summary": summary, "responses": {"200": {"description": "OK", "content": content}, "default": failure}})
    };
    let get = |summary, reply: Schema| json!({"get": operation(summary, body(reply.into()))});
    let post = |summary, request: Value, reply: Schema| {
        let mut operation = operation(summary, body(reply.into()));
        operation["requestBody"] = json!({"required": true, "content": body(request)});
        json!({"post": operation})
    };
    let generate = |summary, fields: &[Schema], reply| {
        let groups: Vec<_> = fields.iter().chain([&sampling]).collect();
        let mut path = post(summary, json!({"allOf": groups}), reply);
        path["post"]["responses"]["200"]["content"]["text/event-stream"] = json!({"schema": {"type": "string"}});
        path
    };

    let chat = [of!(ChatFields), of!(ChatOptions), common.clone(), of!(FormatFields)];
    let completion = [of!(CompletionFields), common.clone(), of!(FormatFields)];
    let message = [of!(MessageFields), of!(MessageOptions)];
    let embedding = json!({"allOf": [of!(EmbeddingFields), of!(TruncationFields)]});
    let rerank = json!({"allOf": [of!(RerankFields), of!(TruncationFields)]});
    let rerank = post("Rank documents by their relevance to a query", rerank, of!(Ranking));
    let text_or_chat = json!({"anyOf": [of!(TextToTokenize), of!(ChatFields)]});
    let text = json!({"application/openmetrics-text": {"schema": {"type": "string"}}});
    let mut paths = Map::from_iter(
        [
            ("/v1/chat/completions", generate("Reply to a chat", &chat, of!(Envelope<ChatChoice>))),
            ("/v1/completions", generate("Continue text or tokens", &completion, of!(Envelope<TextChoice>))),
            ("/v1/responses", generate("OpenAI's Responses API", &[of!(ResponseFields)], of!(ResponseObject))),
            (
                "/v1/responses/input_tokens",
                post("Count an input's tokens", of!(ResponseFields).into(), of!(InputTokens)),
            ),
            ("/v1/responses/{id}", get("Read a stored response", of!(ResponseObject))),
            ("/v1/responses/{id}/input_items", get("List what a stored response answered", of!(ItemList))),
            ("/v1/messages", generate("Anthropic's Messages API", &message, of!(MessageObject))),
            ("/v1/messages/count_tokens", post("Count a prompt's tokens", of!(MessageFields).into(), of!(TokenCount))),
            ("/v1/embeddings", post("Embed texts or tokens", embedding, of!(EmbeddingList))),
            ("/v1/rerank", rerank.clone()),
            ("/v2/rerank", rerank.clone()),
            ("/rerank", rerank),
            ("/v1/models", get("List the models", of!(ModelList))),
            ("/v1/models/{model}", get("Describe a model", of!(ModelCard))),
            ("/infill", generate("Write what goes between two texts", &[of!(InfillFields), common], of!(Infill))),
            ("/tokenizer_info", get("The tokenizer's special tokens and template", of!(TokenizerInfo))),
            ("/tokenize", post("Turn text or a chat into tokens", text_or_chat, of!(Tokenized))),
            ("/detokenize", post("Turn tokens into text", of!(TokensToDecode).into(), of!(Detokenized))),
            ("/health", get("503 unless the server can take requests", of!(Healthy))),
            ("/metrics", json!({"get": operation("Metrics for Prometheus", text)})),
            ("/version", get("The server's version", of!(Version))),
        ]
        .map(|(path, item)| (path.to_owned(), item)),
    );
    paths["/v1/responses/{id}"]["delete"] = operation("Delete a stored response", body(of!(Deleted).into()));
    for (path, item) in &mut paths {
        if let Some(name) = path.split(['{', '}']).nth(1) {
            item["parameters"] = json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
    }

    let shared = of!(OllamaFields);
    let lines = |summary, fields: Schema, reply| {
        let mut path = post(summary, json!({"allOf": [fields, shared]}), reply);
        path["post"]["responses"]["200"]["content"]["application/x-ndjson"] = json!({"schema": {"type": "string"}});
        path
    };
    let prompt = json!({"type": "object", "properties": {"prompt": {"type": "string"}}});
    let ollama_error = json!({"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]});
    for (path, mut item) in [
        ("/api/chat", lines("Ollama's API: reply to a chat", of!(OllamaChatFields), of!(OllamaReply))),
        ("/api/generate", lines("Ollama's API: reply to a prompt", of!(GenerateFields), of!(OllamaReply))),
        ("/api/embed", post("Ollama's API: embed texts", of!(OllamaEmbedFields).into(), of!(OllamaEmbeddings))),
        ("/api/embeddings", post("Ollama's API: embed one text", prompt, of!(OllamaEmbedding))),
        ("/api/tags", get("Ollama's API: list the models", of!(OllamaModels))),
        ("/api/ps", get("Ollama's API: list the loaded models", of!(OllamaModels))),
        ("/api/show", post("Ollama's API: describe a model", of!(NamedModel).into(), of!(ShownModel))),
        ("/api/pull", post("Ollama's API: check that a model is served", of!(NamedModel).into(), of!(Pulled))),
        ("/api/version", get("Ollama's API: its version", of!(OllamaVersion))),
    ] {
        let method = if item.get("get").is_some() { "get" } else { "post" };
        item[method]["responses"]["default"]["content"] = body(ollama_error.clone());
        paths.insert(path.into(), item);
    }

    let schemes = json!({
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    });
    json!({
        "openapi": "3.1.0",
        "info": {"title": "tailrace", "version": env!("CARGO_PKG_VERSION")},
        "security": [{}, {"bearer": []}, {"header": []}],
        "paths": paths,
        "components": {"schemas": generator.take_definitions(true), "securitySchemes": schemes},
    })
}
