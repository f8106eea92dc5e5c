//! The server's life: routes, the layers around them, loading and shutdown.

mod connections;
mod guard;
mod observe;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
};
use tokio::net::TcpListener;
use tower_http::decompression::RequestDecompressionLayer;

use crate::{ApiError, Catalog, ServerConfig, api, app::App, registry::Registry};

/// How long clients get to hear why the engine has stopped.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Serves until `shutdown` resolves, then lets running requests finish, up to the drain timeout.
///
/// It listens from the start. Until `load` has resolved and the default model is ready, `/health` gives 503 and requests
/// wait. `load` shares a task with the listener, so it must not block. If that first load fails, the device is lost or
/// the only model dies, the reason is returned.
pub async fn serve(
    listener: TcpListener,
    config: ServerConfig,
    load: impl Future<Output = Result<Catalog, String>>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), String> {
    if let Ok(address) = listener.local_addr()
        && !address.ip().to_canonical().is_loopback()
        && config.api_key.is_none()
    {
        tracing::warn!("listening on {address} with no API key: anyone who can reach it can use the model");
    }
    let app = Arc::new(App::new(config));

    let mut outcome = Ok(());
    let stop = async {
        tokio::select! {
            () = shutdown => {}
            reason = run_models(&app, load) => outcome = Err(reason),
        }
    };
    let mut draining = connections::accept_until(listener, router(&app), app.config.client_timeout, stop).await;
    _ = app.load_ended.set(Err("the server stopped before the model had loaded; its log says why".into()));
    if !draining.wait(app.config.drain_timeout).await {
        tracing::warn!("the drain timeout has passed; failing the requests that are still running");
        if let Some(worker) = app.registry.get().map(|registry| registry.worker.clone()) {
            // Not one of the runtime's threads, which would keep the process alive for as long as a step lasts.
            std::thread::spawn(move || worker.shutdown());
        }
        draining.wait(LAST_WORD).await;
    }
    outcome
}

/// Returns only when there is no model left to serve, with the reason.
async fn run_models(app: &App, load: impl Future<Output = Result<Catalog, String>>) -> String {
    let registry = match load.await {
        Ok(catalog) => app.registry.get_or_init(|| Registry::start(catalog)),
        Err(reason) => return reason,
    };
    if let Err(reason) = registry.load_default().await {
        return reason;
    }
    _ = app.load_ended.set(Ok(()));
    let reason = registry.dead().await;
    tokio::time::sleep(LAST_WORD).await;
    reason
}

fn router(app: &Arc<App>) -> Router {
    let mut router = api::routes()
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        // An unknown encoding passes through, to be refused with a reason.
        .layer(RequestDecompressionLayer::new().pass_through_unaccepted(true))
        .layer(from_fn_with_state(app.clone(), guard::admit))
        .layer(from_fn_with_state(app.clone(), observe::observe));
    if !app.config.cors_origins.is_empty() {
        router = router.layer(guard::cors(app.config.cors_origins.clone()));
    }
    router.with_state(app.clone())
}

async fn not_found(uri: Uri) -> ApiError {
    let path = uri.path();
    let message = match api::intended_route(path) {
        Some(route) => format!("there is no route {path}; did you mean {route}? Check the client's base URL"),
        None => format!("there is no route {path}; /openapi.json lists them"),
    };
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("{} does not take {method}", uri.path()),
    )
}
