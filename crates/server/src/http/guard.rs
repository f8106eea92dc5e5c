//! Decides who may use the server: by key if it has one, and otherwise by keeping other sites' pages out.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::{Host, Url};

use crate::{ApiError, api, app::App};

pub(super) async fn admit(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let path = request.uri().path();
    match &app.config.api_key {
        // Probes and the static page hold nothing secret, and start no work.
        _ if path == "/health" || api::is_page(path) => {}
        Some(key) => check_key(request.headers(), key)?,
        None => check_origin(request.headers(), &app.config.cors_origins)?,
    }
    Ok(next.run(request).await)
}

fn check_key(headers: &HeaderMap, key: &str) -> Result<(), ApiError> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
    });
    let offered = [bearer, headers.get("x-api-key").map(HeaderValue::as_bytes)];
    if offered.iter().flatten().any(|offered| offered.ct_eq(key.as_bytes()).into()) {
        return Ok(());
    }
    let message = match offered {
        [None, None] => "this server needs an API key: send `Authorization: Bearer KEY` or `x-api-key: KEY`",
        _ => "the API key is wrong",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// Browsers send `Origin` with every POST and with every read across origins; other clients send none.
fn check_origin(headers: &HeaderMap, allowed: &[String]) -> Result<(), ApiError> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let is_own = origin.to_str().ok().zip(host).is_some_and(|(origin, host)| is_own_page(origin, host));
    if is_own || is_listed(origin, allowed) {
        return Ok(());
    }
    let message = format!("pages from {origin:?} may not use this server; list the origin for CORS, or set an API key");
    Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
}

/// Matching `Host` is not enough: any site can point its own name at this machine. Nobody can do that with an
/// address or with `localhost`.
fn is_own_page(origin: &str, host: &str) -> bool {
    let same_host = origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host));
    same_host
        && Url::parse(origin)
            .is_ok_and(|url| matches!(url.host(), Some(Host::Ipv4(_) | Host::Ipv6(_) | Host::Domain("localhost"))))
}

fn is_listed(origin: &HeaderValue, allowed: &[String]) -> bool {
    let matches = |entry: &String| entry.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    allowed.iter().any(|entry| entry == "*" || matches(entry))
}

pub(super) fn cors(allowed: Vec<String>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_listed(origin, &allowed)))
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([HeaderName::from_static("x-request-id"), header::RETRY_AFTER, api::UNENFORCED_HEADER])
}
