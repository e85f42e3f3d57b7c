//! Decides who may call the server, by the API key and the `Host` and `Origin` headers.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::page;
use crate::serve::state::AppState;

/// Names for this machine that no public DNS server can give out. Containers use the last two.
const LOCAL_NAMES: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];

/// Refuses a request that lacks the API key or, without a key, comes from a foreign host or origin.
pub async fn check(
    State(app): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    let path = request.uri().path();
    // A web page does not have the key, so with a key it does not matter where a request is from.
    match &app.options.api_key {
        Some(_) if path == "/health" || page::has_file(path) => {}
        Some(key) => check_key(headers, key)?,
        None => {
            check_host(&app, headers)?;
            check_origin(&app, headers)?;
        }
    }
    Ok(next.run(request).await)
}

/// Returns the layer that answers a browser's preflight requests, and lets pages from the allowed
/// origins read responses. It goes outside [`check`], because a preflight carries no key.
pub fn cors(app: Arc<AppState>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| allows_origin(&app, origin)))
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
}

/// Refuses a request that has the key in neither of the two headers. The comparison takes constant
/// time.
fn check_key(headers: &HeaderMap, key: &str) -> Result<()> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let scheme_and_token = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = scheme_and_token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let mut given = bearer.map(|(_, token)| token.trim()).into_iter().chain(text("x-api-key"));
    if given.any(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) {
        return Ok(());
    }
    let message = "give the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Stops DNS rebinding, in which a web page points its own name at the loopback address.
fn check_host(app: &AppState, headers: &HeaderMap) -> Result<()> {
    let Some(host) = headers.get(header::HOST).filter(|_| app.is_loopback) else { return Ok(()) };
    if Authority::try_from(host.as_bytes()).is_ok_and(|host| allows_host(app, host.host())) {
        return Ok(());
    }
    let advice = "start the server with --allow-host NAME, or with --api-key";
    let message = format!("the host {} is not allowed; {advice}", abbreviate(format!("{host:?}")));
    Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("host_not_allowed"))
}

fn allows_host(app: &AppState, name: &str) -> bool {
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let address = name.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| ip.to_canonical());
    address.is_ok_and(|address| address.is_loopback() || address.is_unspecified())
        || LOCAL_NAMES.contains(&name.as_str())
        || name.ends_with(".localhost")
        || app.options.hosts.iter().any(|host| host == "*" || host.eq_ignore_ascii_case(&name))
}

/// Stops a web page's `text/plain` POST, which a browser sends without asking the server first.
fn check_origin(app: &AppState, headers: &HeaderMap) -> Result<()> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    // A proxy may serve a page and this API under one name.
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    let hosts = authority.zip(headers.get(header::HOST));
    if hosts.is_some_and(|((_, authority), host)| host == authority) || allows_origin(app, origin) {
        return Ok(());
    }
    let advice = "start the server with --allow-origin ORIGIN";
    let message =
        format!("the origin {} is not allowed; {advice}", abbreviate(format!("{origin:?}")));
    Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
}

fn allows_origin(app: &AppState, origin: &HeaderValue) -> bool {
    let mut allowed = app.options.origins.iter().map(|allowed| allowed.trim_end_matches('/'));
    allowed
        .any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
}
