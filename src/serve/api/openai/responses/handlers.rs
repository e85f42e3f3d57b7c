//! The handlers that create, retrieve and delete a response.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response, Sse};
use serde_json::{Value, json};

use crate::serve::api::endpoint::Endpoint;
use crate::serve::api::openai::responses::response::Responses;
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::replies::{Replies, TokenUsage};
use crate::serve::http::body::RequestBody;
use crate::serve::routes::{respond, work_on};
use crate::serve::state::AppState;

pub async fn create(State(app): State<Arc<AppState>>, body: RequestBody) -> Result<Response> {
    let arrived = Instant::now();
    let keep_alive = app.options.keep_alive;
    let store = app.responses.clone();
    let (response, replies, streams) = work_on(app, body, move |loaded, fields, admitted| {
        let generator = loaded.generator()?;
        let (mut params, mut response) = Responses::read(fields, generator, admitted.model)?;
        let replies = match response.read_conversation(fields, generator, &mut params, store) {
            Ok(()) => {
                let monitor = loaded.monitor.clone();
                Ok(Replies::start(generator, &params, admitted.permit, monitor, arrived))
            }
            // Older versions of Codex recognize this error only inside the stream.
            Err(error) if params.streams && error.code == Some("context_length_exceeded") => {
                fields.values.clear();
                Err(error)
            }
            Err(error) => return Err(error),
        };
        Ok((response, replies, params.streams))
    })
    .await?;
    match replies {
        Ok(replies) => respond(response, replies, streams, keep_alive).await,
        Err(error) => Ok(failed_stream(response, &error)),
    }
}

/// Returns a stream that fails as soon as it has begun.
fn failed_stream(mut response: Responses, error: &ApiError) -> Response {
    let mut events = response.first_events(TokenUsage::default());
    events.extend(response.error_events(error));
    Sse::new(tokio_stream::iter(events.into_iter().map(Ok::<_, Infallible>))).into_response()
}

pub async fn retrieve(
    State(app): State<Arc<AppState>>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Response> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        let error = ApiError::invalid("stream", "a stored response cannot be streamed again");
        return Err(error.with_code("unsupported_parameter"));
    }
    let stored = app.responses.get(&id).ok_or_else(|| not_stored(&id))?;
    Ok(Json(&stored.body).into_response())
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    match app.responses.remove(&id) {
        true => Ok(Json(json!({"id": id, "object": "response", "deleted": true}))),
        false => Err(not_stored(&id)),
    }
}

fn not_stored(id: &str) -> ApiError {
    let message = format!("the response `{}` is not stored, or no longer", abbreviate(id));
    ApiError::new(StatusCode::NOT_FOUND, message)
}
