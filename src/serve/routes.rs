//! The routes, and the steps that a request takes before it reaches the model.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::anthropic::{self, Messages};
use super::chat::ChatCompletions;
use super::completions::Completions;
use super::endpoint::{self, Endpoint};
use super::error::{Refusal, Result};
use super::fields::{Fields, brief};
use super::job::Generator;
use super::monitor::MAX_UNKNOWN_FIELDS;
use super::replies::Replies;
use super::upload::Upload;
use super::{App, Served, access};
use crate::Cancel;

/// Fields for billing, logging, caching and speed, which leave a reply as it is.
const WITHOUT_EFFECT: [&str; 12] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_prompt",
    "cache_control",
    "context_management",
    "inference_geo",
];

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(generate::<ChatCompletions>))
        .route("/v1/completions", post(generate::<Completions>))
        .route("/v1/messages", post(generate::<Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route("/v1/embeddings", post(embeddings))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), access::control))
        .with_state(app)
}

async fn generate<E: Endpoint>(State(app): State<Arc<App>>, body: Upload) -> Result<Response> {
    let (arrived, keep_alive) = (Instant::now(), app.options.keep_alive);
    let (endpoint, mut replies, streams) = work_on(app, body, move |app, fields, admitted| {
        let Admitted { model, mut permit, .. } = admitted;
        let generator = app.generator()?;
        let (job, endpoint) = E::read(fields, generator, model)?;
        permit.merge(app.admit(job.replies() - 1)?);
        let replies = Replies::start(generator, &job, permit, app.monitor.clone(), arrived);
        Ok((endpoint, replies, job.streams))
    })
    .await?;
    replies.accepted().await?;
    if streams {
        return Ok(endpoint::stream(endpoint, replies, keep_alive));
    }
    let whole = replies.whole().await?;
    blocking(move || Ok(endpoint.whole(whole, replies.usage))).await
}

async fn count_tokens(State(app): State<Arc<App>>, body: Upload) -> Result<Json<Value>> {
    work_on(app, body, |app, fields, _admitted| {
        let generator = app.generator()?;
        let conversation = anthropic::conversation(fields, generator)?;
        conversation.check_size()?;
        let turn = generator.turn(conversation.chat, conversation.is_unfinished)?;
        Ok(Json(json!({"input_tokens": turn.prompt.len()})))
    })
    .await
}

async fn embeddings(State(app): State<Arc<App>>, body: Upload) -> Result<Response> {
    work_on(app, body, |app, fields, admitted| {
        let Served::Embedding(embedder) = &app.served else {
            return Err(Refusal::invalid("model", "a language model gives no embeddings"));
        };
        let embeddings = embedder.answer(fields, admitted.model, &app.monitor, &admitted.cancel)?;
        Ok(Json(embeddings).into_response())
    })
    .await
}

/// What a request has once it is in the queue.
struct Admitted {
    /// The name to answer under.
    model: String,
    /// The request's place in the queue.
    permit: OwnedSemaphorePermit,
    /// It is set when the client disconnects.
    cancel: Cancel,
}

/// A handler is dropped when its client disconnects, but the thread that works for it is not.
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Takes a place in the queue, parses the body, and does `work` on a thread that may block.
async fn work_on<T: Send + 'static>(
    app: Arc<App>,
    body: Upload,
    work: impl FnOnce(&App, &mut Fields, Admitted) -> Result<T> + Send + 'static,
) -> Result<T> {
    app.monitor.refuse_if_broken()?;
    let (permit, cancel) = (app.admit(1)?, Cancel::default());
    let _guard = CancelOnDrop(cancel.clone());
    blocking(move || {
        Refusal::if_cancelled(&cancel)?;
        let mut fields = Fields::parse(&body.bytes)?;
        drop(body);
        let model = app.model_named(fields.take("model")?)?;
        let result = work(&app, &mut fields, Admitted { model, permit, cancel })?;
        let unknown = fields.values.keys().filter(|key| !WITHOUT_EFFECT.contains(&key.as_str()));
        unknown.take(MAX_UNKNOWN_FIELDS).for_each(|key| app.monitor.note_unknown_field(key));
        Ok(result)
    })
    .await
}

/// Keeps long computations off the threads that serve the sockets.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    // A panic's message goes to the log, and may hold what a client should not see.
    let panicked = |_| Refusal::internal("an internal error has occurred; see the server's log");
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}

async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let names = &app.options.names;
    let models: Value = names.iter().map(|name| app.describe(name)).collect();
    let (first, last) = (names.first(), names.last());
    Json(json!({
        "object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last,
    }))
}

async fn model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(app.describe(&app.model_named(Some(name))?)))
}

async fn health(State(app): State<Arc<App>>) -> Response {
    let (status, report) = app.monitor.health();
    (status, Json(report)).into_response()
}

async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], app.monitor.metrics()?).into_response())
}

async fn no_route(uri: Uri) -> Refusal {
    let known = "/v1/chat/completions, /v1/completions, /v1/messages, /v1/embeddings, /v1/models";
    let message = format!("there is no {}; the routes are {known}", brief(uri.path()));
    Refusal::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    let message = format!("{} does not take {method}", brief(uri.path()));
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

impl App {
    fn generator(&self) -> Result<&Generator> {
        match &self.served {
            Served::Language(generator) => Ok(generator),
            Served::Embedding(_) => {
                Err(Refusal::invalid("model", "this model generates no text; use /v1/embeddings"))
            }
        }
    }

    fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        self.queue.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            Refusal::busy(format!("the queue is full at {} replies; try again", self.capacity))
        })
    }

    fn model_named(&self, asked: Option<String>) -> Result<String> {
        let names = &self.options.names;
        match asked {
            Some(name) if names.contains(&name) => Ok(name),
            Some(name) if !name.is_empty() && !self.options.answers_any_name => {
                let problem = format!("`{}` is not served, only {}", brief(name), names.join(", "));
                let refusal = Refusal::invalid("model", problem).with_code("model_not_found");
                Err(Refusal { status: StatusCode::NOT_FOUND, ..refusal })
            }
            _ => Ok(names.first().cloned().unwrap_or_default()),
        }
    }

    /// With the fields of OpenAI, of Anthropic, and vLLM's for the context.
    fn describe(&self, name: &str) -> Value {
        json!({
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "strata-graph",
            "type": "model",
            "display_name": name,
            "max_model_len": self.generator().ok().map(|generator| generator.context),
        })
    }
}
