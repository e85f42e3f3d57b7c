//! What surrounds every route: the API key, cross-origin calls, and the shape of an error.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::App;
use super::error::Refusal;

pub async fn control(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (path, headers) = (request.uri().path(), request.headers());
    let is_anthropic =
        path.starts_with("/v1/messages") || headers.contains_key("anthropic-version");
    let origins = &app.options.origins;
    let origin = headers.get(header::ORIGIN).cloned();
    let origin = origin.filter(|origin| origins.iter().any(|x| x == "*" || origin == x.as_str()));
    let asked_headers = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let key = app.options.api_key.as_ref().filter(|_| path != "/health");
    let is_barred = key.is_some_and(|key| !presents(headers, key));

    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let allowed = asked_headers.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        (StatusCode::NO_CONTENT, allowed, ()).into_response()
    } else if is_barred {
        let message = "give the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`";
        Refusal::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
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

fn presents(headers: &HeaderMap, key: &str) -> bool {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let scheme_and_token = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = scheme_and_token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let mut given = bearer.map(|(_, token)| token.trim()).into_iter().chain(text("x-api-key"));
    given.any(|given| is_same(given.as_bytes(), key.as_bytes()))
}

/// Takes as long wherever the first difference is, so that its time tells nothing of the key.
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let differences = a.iter().zip(b).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
    a.len() == b.len() && differences == 0
}
