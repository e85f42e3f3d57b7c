//! What surrounds every route: the API key, the `Host` and `Origin` checks, and an error's shape.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::App;
use super::error::{Refusal, Result};
use super::fields::brief;

/// Names for this machine that no public DNS server can give out. Containers use the last two.
const LOCAL_NAMES: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];

pub async fn control(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (path, headers) = (request.uri().path(), request.headers());
    let is_anthropic =
        path.starts_with("/v1/messages") || headers.contains_key("anthropic-version");
    let origin = headers.get(header::ORIGIN).filter(|origin| allows_origin(&app, origin)).cloned();
    let asked_headers = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    // A web page does not have the key, so with a key it does not matter where a request is from.
    let access = match &app.options.api_key {
        Some(_) if path == "/health" => Ok(()),
        Some(key) => check_key(headers, key),
        None => check_host(&app, headers).and_then(|()| check_origin(&app, headers)),
    };

    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let allowed = asked_headers.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        (StatusCode::NO_CONTENT, allowed, ()).into_response()
    } else if let Err(refusal) = access {
        refusal.into_response()
    } else {
        next.run(request).await
    };
    if let Some(refusal) = response.extensions().get::<Refusal>().filter(|_| is_anthropic) {
        let body = Json(refusal.for_anthropic()).into_response().into_body();
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body;
    }
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, header::ORIGIN.into());
    }
    app.monitor.note_response(response.status());
    response
}

fn check_key(headers: &HeaderMap, key: &str) -> Result<()> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let scheme_and_token = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = scheme_and_token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let mut given = bearer.map(|(_, token)| token.trim()).into_iter().chain(text("x-api-key"));
    if given.any(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) {
        return Ok(());
    }
    let message = "give the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`";
    Err(Refusal::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Stops DNS rebinding, in which a web page points its own name at the loopback address.
fn check_host(app: &App, headers: &HeaderMap) -> Result<()> {
    let Some(host) = headers.get(header::HOST).filter(|_| app.is_loopback) else { return Ok(()) };
    if Authority::try_from(host.as_bytes()).is_ok_and(|host| allows_host(app, host.host())) {
        return Ok(());
    }
    let advice = "start the server with --allow-host NAME, or with --api-key";
    let message = format!("the host {} is not allowed; {advice}", brief(format!("{host:?}")));
    Err(Refusal::new(StatusCode::FORBIDDEN, message).with_code("host_not_allowed"))
}

fn allows_host(app: &App, name: &str) -> bool {
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let address = name.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| ip.to_canonical());
    address.is_ok_and(|address| address.is_loopback() || address.is_unspecified())
        || LOCAL_NAMES.contains(&name.as_str())
        || name.ends_with(".localhost")
        || app.options.hosts.iter().any(|host| host == "*" || host.eq_ignore_ascii_case(&name))
}

/// Stops a web page's `text/plain` POST, which a browser sends without asking the server first.
fn check_origin(app: &App, headers: &HeaderMap) -> Result<()> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    // A proxy may serve a page and this API under one name.
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    let hosts = authority.zip(headers.get(header::HOST));
    if hosts.is_some_and(|((_, authority), host)| host == authority) || allows_origin(app, origin) {
        return Ok(());
    }
    let advice = "start the server with --allow-origin ORIGIN";
    let message = format!("the origin {} is not allowed; {advice}", brief(format!("{origin:?}")));
    Err(Refusal::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
}

fn allows_origin(app: &App, origin: &HeaderValue) -> bool {
    let mut allowed = app.options.origins.iter().map(|allowed| allowed.trim_end_matches('/'));
    allowed
        .any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
}
