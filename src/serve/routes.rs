//! The routes, and the steps that a request takes before it reaches the model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::Cancel;
use crate::serve::api::anthropic::response::AnthropicMessages;
use crate::serve::api::endpoint::{self, Endpoint};
use crate::serve::api::openai::chat::ChatCompletions;
use crate::serve::api::openai::completions::Completions;
use crate::serve::api::openai::responses::handlers as responses;
use crate::serve::api::{anthropic, llama_cpp, rerank, tokenize};
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::generator::Generator;
use crate::serve::generation::replies::Replies;
use crate::serve::http::access;
use crate::serve::http::body::RequestBody;
use crate::serve::kind::Task;
use crate::serve::lease::{HeldModel, Lease, LoadedModel, ServedModel};
use crate::serve::monitor::MAX_UNKNOWN_FIELDS;
use crate::serve::request::fields::JsonFields;
use crate::serve::state::{AppState, Models};
use crate::serve::{page, stats};

/// Fields for billing, logging, caching and speed, or for a feature that is off. They leave a reply
/// as it is.
const WITHOUT_EFFECT: &[&str] = &[
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "n_keep",
    "n_cache_reuse",
    "id_slot",
    "t_max_prompt_ms",
    "mirostat_tau",
    "mirostat_eta",
    "adaptive_decay",
    "cache_control",
    "context_management",
    "inference_geo",
];

/// Returns the routes, inside the access checks, CORS and the shaping of errors.
pub fn router(app: Arc<AppState>) -> Router {
    let mut router = Router::new()
        .route("/v1/chat/completions", post(generate::<ChatCompletions>))
        .route("/v1/completions", post(generate::<Completions>))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(generate::<AnthropicMessages>))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route("/v1/embeddings", post(embeddings))
        .route("/v1/rerank", post(rerank))
        .route("/v2/rerank", post(rerank))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/chat/completions", post(generate::<ChatCompletions>))
        .route("/completions", post(generate::<Completions>))
        .route("/responses", post(responses::create))
        .route("/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/embeddings", post(embeddings))
        .route("/rerank", post(rerank))
        .route("/models", get(models))
        .route("/models/{*name}", get(model))
        .route("/completion", post(generate::<llama_cpp::Completion>))
        .route("/infill", post(generate::<llama_cpp::Infill>))
        .route("/tokenize", post(|app, body| use_tokenizer(app, body, tokenize::tokenize)))
        .route("/detokenize", post(|app, body| use_tokenizer(app, body, tokenize::detokenize)))
        .route("/tokenizer_info", get(tokenizer_info))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/stats", get(stats))
        .merge(page::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), access::check));
    if !app.options.origins.is_empty() {
        router = router.layer(access::cors(app.clone()));
    }
    router.layer(middleware::from_fn_with_state(app.clone(), finish_response)).with_state(app)
}

/// Counts each response, and rewrites an error in Anthropic's shape for a client of that API.
async fn finish_response(
    State(app): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages")
        || request.headers().contains_key("anthropic-version");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get::<ApiError>().filter(|_| is_anthropic) {
        let body = Json(error.for_anthropic()).into_response().into_body();
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body;
    }
    app.monitor.record_response(response.status());
    response
}

/// Handles a request to any of the routes that generate text.
async fn generate<E: Endpoint>(
    State(app): State<Arc<AppState>>,
    body: RequestBody,
) -> Result<Response> {
    let arrived = Instant::now();
    let keep_alive = app.options.keep_alive;
    let (endpoint, replies, streams) = work_on(app, body, move |loaded, fields, admitted| {
        let Admitted { model, mut permit, .. } = admitted;
        let generator = loaded.generator()?;
        let (params, endpoint) = E::read(fields, generator, model)?;
        permit.merge(loaded.admit(params.replies() - 1)?);
        let replies = Replies::start(generator, &params, permit, loaded.monitor.clone(), arrived);
        Ok((endpoint, replies, params.streams))
    })
    .await?;
    respond(endpoint, replies, streams, keep_alive).await
}

/// Sends the replies to a request, whole or as a stream.
pub async fn respond<E: Endpoint>(
    endpoint: E,
    mut replies: Replies,
    streams: bool,
    keep_alive: Duration,
) -> Result<Response> {
    replies.accepted().await?;
    if streams {
        return Ok(endpoint::stream(endpoint, replies, keep_alive));
    }
    let whole = replies.collect().await?;
    blocking(move || Ok(endpoint.response(whole, replies.usage))).await
}

async fn count_tokens(State(app): State<Arc<AppState>>, body: RequestBody) -> Result<Json<Value>> {
    work_on(app, body, |loaded, fields, _admitted| {
        let generator = loaded.generator()?;
        let conversation = anthropic::request::conversation(fields, generator)?;
        conversation.check_size()?;
        let chat_prompt =
            generator.chat_prompt(conversation.chat, conversation.continues_last_message)?;
        Ok(Json(json!({"input_tokens": chat_prompt.tokens.len()})))
    })
    .await
}

/// Handles a request that needs a language model's tokenizer, and generates nothing.
async fn use_tokenizer(
    State(app): State<Arc<AppState>>,
    body: RequestBody,
    answer: fn(&mut JsonFields, &Generator) -> Result<Response>,
) -> Result<Response> {
    work_on(app, body, move |model, fields, _admitted| answer(fields, model.generator()?)).await
}

async fn tokenizer_info(app: State<Arc<AppState>>) -> Result<Response> {
    let mut no_fields = RequestBody::default();
    no_fields.bytes.extend(b"{}");
    use_tokenizer(app, no_fields, tokenize::tokenizer_info).await
}

async fn embeddings(State(app): State<Arc<AppState>>, body: RequestBody) -> Result<Response> {
    work_at(Task::Embed, app, body, |loaded, fields, admitted| {
        let ServedModel::Embedding(embedder) = &loaded.served else {
            return Err(ApiError::invalid("model", "a language model gives no embeddings"));
        };
        let embeddings =
            embedder.answer(fields, admitted.model, &loaded.monitor, &admitted.cancel)?;
        Ok(Json(embeddings).into_response())
    })
    .await
}

async fn rerank(State(app): State<Arc<AppState>>, body: RequestBody) -> Result<Response> {
    work_at(Task::Rerank, app, body, |loaded, fields, admitted| {
        let encoder = match &loaded.served {
            ServedModel::Embedding(embedder) => embedder.cross_encoder(),
            _ => None,
        };
        let refusal = || ApiError::invalid("model", "only a cross-encoder can rerank");
        let encoder = encoder.ok_or_else(refusal)?;
        let ranks =
            rerank::answer(encoder, fields, admitted.model, &loaded.monitor, &admitted.cancel)?;
        Ok(Json(ranks).into_response())
    })
    .await
}

/// What a request has once it is in the queue.
pub struct Admitted {
    /// The name to answer under.
    pub model: String,
    /// The request's place in the queue, which keeps its model loaded.
    pub permit: Lease,
    /// It is set when the client disconnects.
    cancel: Cancel,
}

/// A guard that cancels a request's work when it is dropped. A handler is dropped when its client
/// disconnects, but the thread that works for it is not.
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Does [`work_at`] for a request that needs a language model.
pub async fn work_on<T: Send + 'static>(
    app: Arc<AppState>,
    body: RequestBody,
    work: impl FnOnce(&LoadedModel, &mut JsonFields, Admitted) -> Result<T> + Send + 'static,
) -> Result<T> {
    work_at(Task::Generate, app, body, work).await
}

/// Takes a place in the queue, parses the body, and does `work` with the model that the body
/// names, on a thread that may block.
async fn work_at<T: Send + 'static>(
    task: Task,
    app: Arc<AppState>,
    body: RequestBody,
    work: impl FnOnce(&LoadedModel, &mut JsonFields, Admitted) -> Result<T> + Send + 'static,
) -> Result<T> {
    app.monitor.refuse_if_broken()?;
    let permit = app.queue.admit(1)?;
    let (body, position, held, turn) = hold_model(&app, task, body).await?;
    let cancel = Cancel::default();
    let _guard = CancelOnDrop(cancel.clone());
    blocking(move || {
        let _turn = turn;
        ApiError::if_cancelled(&cancel)?;
        let mut fields = JsonFields::parse(&body.bytes)?;
        drop(body);
        let model = app.name_at(app.position_asked(fields.take("model")?)?.unwrap_or(position));
        held.model.kind().check(task, &model)?;
        let permit = Lease::new(held.clone(), permit);
        let result = work(&held.model, &mut fields, Admitted { model, permit, cancel })?;
        let unknown = fields.values.keys().filter(|key| !WITHOUT_EFFECT.contains(&key.as_str()));
        unknown.take(MAX_UNKNOWN_FIELDS).for_each(|key| app.monitor.record_unknown_field(key));
        Ok(result)
    })
    .await
}

/// Waits until the model that `body` names is loaded, and for a turn at a blocking thread if models
/// share them. A request waits with its body unparsed, since only bodies have a memory budget.
/// It also returns the position of the name to answer under, if the body has none that is served.
async fn hold_model(
    app: &AppState,
    task: Task,
    body: RequestBody,
) -> Result<(RequestBody, usize, HeldModel, Option<OwnedSemaphorePermit>)> {
    let pool = match &app.models {
        Models::One(model) => return Ok((body, 0, HeldModel::new(model.clone(), None), None)),
        Models::Pool(pool) => pool,
    };
    let turn = pool.turn(None).await?;
    let (asked, body) = blocking(move || {
        let _turn = turn;
        let asked = JsonFields::parse(&body.bytes)?.take("model")?;
        Ok((asked, body))
    })
    .await?;
    let (index, held) = match app.position_asked(asked)?.map(|position| pool.index_of(position)) {
        Some(index) => (index, pool.hold(index, task).await?),
        None => pool.hold_first(task).await?,
    };
    Ok((body, index, held, Some(pool.turn(Some(index)).await?)))
}

/// Keeps long computations off the threads that serve the sockets.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    // A panic's message goes to the log, and may hold what a client should not see.
    let panicked = |_| ApiError::internal("an internal error has occurred; see the server's log");
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}

async fn models(State(app): State<Arc<AppState>>) -> Json<Value> {
    let names = &app.options.names;
    let models: Value = names.iter().map(|name| app.describe(name)).collect();
    let first = names.first();
    let last = names.last();
    Json(json!({
        "object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last,
    }))
}

async fn model(State(app): State<Arc<AppState>>, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(app.describe(&app.name_at(app.position_asked(Some(name))?.unwrap_or(0)))))
}

async fn health(State(app): State<Arc<AppState>>) -> Response {
    let (status, report) = app.health();
    (status, Json(report)).into_response()
}

async fn metrics(State(app): State<Arc<AppState>>) -> Result<Response> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], app.metrics()?).into_response())
}

async fn stats(State(app): State<Arc<AppState>>) -> Result<Json<Value>> {
    blocking(move || {
        let loaded = app.loaded().into_iter();
        let models = loaded.filter_map(|(names, x)| Some(x.generator().ok()?.stats.report(&names)));
        Ok(Json(stats::report(models.collect())))
    })
    .await
}

async fn no_route(uri: Uri) -> ApiError {
    let known = "/v1/chat/completions, /v1/responses, /v1/completions, /v1/messages, \
        /v1/embeddings, /v1/rerank, /v1/models, /completion, /infill, /tokenize, /detokenize, \
        /tokenizer_info, /health, /metrics, /stats";
    let message = format!("there is no {}; the routes are {known}", abbreviate(uri.path()));
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", abbreviate(uri.path()));
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
