//! The routes, and the steps that a request takes before it reaches the model.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::anthropic::{self, Messages};
use super::chat::ChatCompletions;
use super::completions::Completions;
use super::error::{Refusal, Result};
use super::fields::{Fields, brief};
use super::job::Generator;
use super::replies::Replies;
use super::wire::{self, Wire};
use super::{App, Served, access};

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

type Body = Result<Bytes, BytesRejection>;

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
        .layer(DefaultBodyLimit::max(app.options.max_body))
        .layer(middleware::from_fn_with_state(app.clone(), access::control))
        .with_state(app)
}

async fn generate<W: Wire>(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let (arrived, keep_alive) = (Instant::now(), app.options.keep_alive);
    let (wire, mut replies, streams) = work_on(app, body, move |app, fields, model, mut places| {
        let (generator, streams) = (app.generator()?, fields.flag("stream")?);
        let (job, wire) = W::read(fields, generator, model)?;
        let (count, capacity) = (job.prompts.len() * job.copies, app.capacity);
        if count > capacity {
            let problem = format!("that is {count} replies, and the server holds {capacity}");
            return Err(Refusal::invalid("n", problem));
        }
        places.merge(app.admit(count - 1)?);
        let replies = Replies::start(generator, &job, places, app.monitor.clone(), arrived);
        Ok((wire, replies, streams))
    })
    .await?;
    replies.accepted().await?;
    if streams {
        return Ok(wire::stream(wire, replies, keep_alive));
    }
    let whole = replies.whole().await?;
    Ok(Json(wire.whole(whole, replies.usage)).into_response())
}

async fn count_tokens(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>> {
    work_on(app, body, |app, fields, _, _| {
        let generator = app.generator()?;
        let conversation = anthropic::conversation(fields, generator)?;
        let turn = generator.turn(conversation.chat, conversation.is_unfinished)?;
        Ok(Json(json!({"input_tokens": turn.prompt.len()})))
    })
    .await
}

async fn embeddings(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>> {
    work_on(app, body, |app, fields, model, _place| match &app.served {
        Served::Embedding(embedder) => embedder.answer(fields, &model, &app.monitor).map(Json),
        Served::Language(_) => {
            Err(Refusal::invalid("model", "a language model gives no embeddings"))
        }
    })
    .await
}

/// Takes a place in the queue, and does `work` on a thread where it may take its time.
async fn work_on<T: Send + 'static>(
    app: Arc<App>,
    body: Body,
    work: impl FnOnce(&App, &mut Fields, String, OwnedSemaphorePermit) -> Result<T> + Send + 'static,
) -> Result<T> {
    let body = body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            let limit = app.options.max_body;
            Refusal::new(status, format!("the body is over the limit of {limit} bytes"))
        }
        status => Refusal::new(status, rejection.body_text()),
    })?;
    app.monitor.refuse_if_broken()?;
    let place = app.admit(1)?;
    let task = tokio::task::spawn_blocking(move || {
        let mut fields = Fields::parse(&body)?;
        let model = app.model_named(fields.take("model")?)?;
        let result = work(&app, &mut fields, model, place)?;
        let unknown = fields.values.keys().filter(|key| !WITHOUT_EFFECT.contains(&key.as_str()));
        unknown.for_each(|key| app.monitor.note_unknown_field(key));
        Ok(result)
    });
    task.await.map_err(Refusal::internal)?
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
        self.places.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            let message = format!("the queue is full at {} replies; try again", self.capacity);
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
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
