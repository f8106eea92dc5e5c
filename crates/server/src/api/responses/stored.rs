//! The routes under `/v1/responses/{id}`.

use axum::{
    Json,
    extract::{Path, RawQuery, State},
    http::{StatusCode, header},
    response::IntoResponse,
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::{conversation::not_stored, store::Item};
use crate::{
    ApiError,
    app::{App, AppState},
};

const DEFAULT_PAGE: usize = 20;
const LONGEST_PAGE: usize = 100;

pub(in crate::api) async fn retrieve(
    State(app): AppState,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, ApiError> {
    if parameter(query.as_deref(), "stream").is_some_and(|stream| stream == "true") {
        return Err(ApiError::unsupported("stream", "a stored response comes only whole"));
    }
    let response = app.stored.get(&id).ok_or_else(|| not_found(&app, &id))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], response.json.to_string()))
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct Deleted {
    id: String,
    object: &'static str,
    deleted: bool,
}

pub(in crate::api) async fn delete(State(app): AppState, Path(id): Path<String>) -> Result<Json<Deleted>, ApiError> {
    if !app.stored.delete(&id) {
        return Err(not_found(&app, &id));
    }
    Ok(Json(Deleted { id, object: "response.deleted", deleted: true }))
}

#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct ItemList {
    object: &'static str,
    data: Vec<Value>,
    first_id: Option<String>,
    last_id: Option<String>,
    has_more: bool,
}

pub(in crate::api) async fn input_items(
    State(app): AppState,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Json<ItemList>, ApiError> {
    let parameter = |name| parameter(query.as_deref(), name);
    let mut items = app.stored.get(&id).ok_or_else(|| not_found(&app, &id))?.input;
    match parameter("order").as_deref() {
        Some("asc") => {}
        Some("desc") | None => items.reverse(),
        Some(other) => return Err(ApiError::invalid("order", format!("expected asc or desc, not {other:?}"))),
    }
    if let Some(after) = parameter("after") {
        let position = items.iter().rposition(|item| item.id == after);
        items.drain(..=position.ok_or_else(|| ApiError::invalid("after", "the response has no such item"))?);
    }
    let limit = parameter("limit").map_or(Some(DEFAULT_PAGE), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=LONGEST_PAGE).contains(limit));
    let limit = limit.ok_or_else(|| ApiError::invalid("limit", format!("must be from 1 to {LONGEST_PAGE}")))?;
    let page = &items[..limit.min(items.len())];
    Ok(Json(ItemList {
        object: "list",
        data: page.iter().map(|item| listed(item)).collect::<Result<_, _>>()?,
        first_id: page.first().map(|item| item.id.clone()),
        last_id: page.last().map(|item| item.id.clone()),
        has_more: page.len() < items.len(),
    }))
}

/// With the fields that a request may leave out, and a message's text as a part.
fn listed(item: &Item) -> Result<Value, ApiError> {
    let mut value: Value = serde_json::from_str(&item.json).map_err(ApiError::internal)?;
    value["id"] = item.id.as_str().into();
    if value["type"].is_null() {
        value["type"] = "message".into();
    }
    if let Some(text) = value["content"].as_str() {
        value["content"] = match value["role"] == "assistant" {
            true => json!([{"type": "output_text", "text": text, "annotations": []}]),
            false => json!([{"type": "input_text", "text": text}]),
        };
    }
    Ok(value)
}

fn parameter(query: Option<&str>, name: &str) -> Option<String> {
    url::form_urlencoded::parse(query?.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn not_found(app: &App, id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", not_stored("response", id, &app.stored))
}
