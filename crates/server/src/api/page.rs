//! The chat page, embedded in the binary.

use axum::{Router, http::header, routing::get};

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page can reach nothing but this server, and no script can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! asset {
    ($name:literal, $kind:expr) => {
        (concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name)))
    };
}

/// Each file's path, content type and text.
const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("../../page/index.html")),
    asset!("icon.svg", "image/svg+xml"),
    asset!("layout.css", CSS),
    asset!("messages.css", CSS),
    asset!("marked-license.txt", "text/plain; charset=utf-8"),
    asset!("api.js", SCRIPT),
    asset!("chats.js", SCRIPT),
    asset!("composer.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("images.js", SCRIPT),
    asset!("main.js", SCRIPT),
    asset!("markdown.js", SCRIPT),
    asset!("marked.js", SCRIPT),
    asset!("messages.js", SCRIPT),
    asset!("panels.js", SCRIPT),
    asset!("reply.js", SCRIPT),
    asset!("settings.js", SCRIPT),
    asset!("sidebar.js", SCRIPT),
    asset!("status.js", SCRIPT),
    asset!("storage.js", SCRIPT),
    asset!("transcript.js", SCRIPT),
];

pub(crate) fn is_page(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

pub(super) fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "same-origin"),
            // The files must change together when the server is upgraded.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
