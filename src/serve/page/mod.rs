//! The web page at `/`, whose files are built into the binary. docs/web-page.md describes it.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page may load only its own files and attached images, and call only its own server. The last
/// two rules make the browser refuse every call that would parse a string as HTML.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
const SVG: &str = "image/svg+xml";

/// One of the page's files, and the path that it is served at.
struct File {
    path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

/// Embeds a file of this folder, to be served under `/page/`.
macro_rules! embed {
    ($name:literal, $content_type:expr) => {
        File {
            path: concat!("/page/", $name),
            content_type: $content_type,
            text: include_str!($name),
        }
    };
}

const FILES: &[File] = &[
    File { path: "/", content_type: HTML, text: include_str!("index.html") },
    embed!("chevron.svg", SVG),
    embed!("icon.svg", SVG),
    embed!("styles/base.css", CSS),
    embed!("styles/chat.css", CSS),
    embed!("styles/layout.css", CSS),
    embed!("styles/markdown.css", CSS),
    embed!("styles/monitor.css", CSS),
    embed!("scripts/api.js", JAVASCRIPT),
    embed!("scripts/attachments.js", JAVASCRIPT),
    embed!("scripts/bottleneck.js", JAVASCRIPT),
    embed!("scripts/charts.js", JAVASCRIPT),
    embed!("scripts/chat.js", JAVASCRIPT),
    embed!("scripts/clipboard.js", JAVASCRIPT),
    embed!("scripts/dom.js", JAVASCRIPT),
    embed!("scripts/format.js", JAVASCRIPT),
    embed!("scripts/history.js", JAVASCRIPT),
    embed!("scripts/key.js", JAVASCRIPT),
    embed!("scripts/main.js", JAVASCRIPT),
    embed!("scripts/markdown-inline.js", JAVASCRIPT),
    embed!("scripts/markdown.js", JAVASCRIPT),
    embed!("scripts/message.js", JAVASCRIPT),
    embed!("scripts/models.js", JAVASCRIPT),
    embed!("scripts/monitor.js", JAVASCRIPT),
    embed!("scripts/panels.js", JAVASCRIPT),
    embed!("scripts/sidebar.js", JAVASCRIPT),
    embed!("scripts/storage.js", JAVASCRIPT),
];

/// Returns whether `path` is one of the page's files. They hold no secret, so they need no API key.
pub fn has_file(path: &str) -> bool {
    FILES.iter().any(|file| file.path == path)
}

/// Returns a route for each of the page's files.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, file| {
        let headers = [
            (header::CONTENT_TYPE, file.content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "same-origin"),
            // After an upgrade, a browser must not mix old files with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        let response = (headers, file.text);
        router.route(file.path, get(move || std::future::ready(response.clone())))
    })
}
