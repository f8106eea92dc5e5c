//! The outermost layer: a request id, log lines and a count for every request.

use std::sync::Arc;

use axum::{
    Json,
    body::HttpBody,
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tracing::Instrument;

use crate::{ApiError, api, app::App};

const MAX_LOGGED_CHARS: usize = 200;

pub(super) async fn observe(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let id = request_id(&request);
    // The pattern and not the path, which is the client's own text and has no end of values.
    let route = request.extensions().get::<MatchedPath>().map_or("unmatched", MatchedPath::as_str).to_owned();
    let polled = request.method() == Method::GET;
    let path = request.uri().path().chars().take(MAX_LOGGED_CHARS).collect::<String>();
    let is_anthropic = path.contains("/messages") || request.headers().contains_key("anthropic-version");
    let span = tracing::info_span!("request", id, route, model = tracing::field::Empty);
    if !polled {
        span.in_scope(|| tracing::info!(bytes = request.body().size_hint().exact(), "received"));
    }
    let mut response = next.run(request).instrument(span.clone()).await;

    let status = response.status().as_u16();
    let error = response.extensions_mut().remove::<ApiError>();
    span.in_scope(|| match &error {
        Some(error) if error.status == StatusCode::NOT_FOUND => {
            tracing::info!(status, code = error.code, path, "refused")
        }
        Some(error) if !polled => tracing::info!(status, code = error.code, param = error.param, "refused"),
        _ => tracing::debug!(status, "answered"),
    });
    let respelled = match error {
        Some(error) if is_anthropic => Some(Json(error.anthropic_body()).into_response()),
        Some(error) if path.starts_with("/api/") => Some(Json(api::ollama_error_body(&error)).into_response()),
        _ => None,
    };
    if let Some(respelled) = respelled {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = respelled.into_body();
    }
    app.responses.get_or_create(&[("route", route), ("status", status.to_string())]).inc();
    if let Ok(id) = HeaderValue::try_from(id) {
        // OpenAI's clients read the first, and Anthropic's the second.
        response.headers_mut().insert("x-request-id", id.clone());
        response.headers_mut().insert("request-id", id);
    }
    response
}

/// The client's own id if it is short and plain enough to log, and otherwise a new one.
fn request_id(request: &Request) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    let offered = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    offered
        .filter(|id| (1..=128).contains(&id.len()) && id.bytes().all(is_plain))
        .map_or_else(|| api::new_id("req_"), str::to_owned)
}
