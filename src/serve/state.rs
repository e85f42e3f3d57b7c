//! The state that the handlers of all requests share.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::serve::api::openai::embeddings::Embedder;
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::generator::Generator;
use crate::serve::http::pressure::Pressure;
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;

/// The state that all requests share.
pub struct AppState {
    pub options: Options,
    pub served: ServedModel,
    /// A semaphore with a permit for each reply that may run or wait, which is `capacity` in all.
    pub queue: Arc<Semaphore>,
    pub capacity: usize,
    pub body_budget: Arc<Semaphore>,
    pub pressure: Pressure,
    /// Whether the server listens on a loopback address.
    pub is_loopback: bool,
    pub monitor: Arc<Monitor>,
    pub started: u64,
}

/// The one model that a server runs.
pub enum ServedModel {
    Language(Box<Generator>),
    Embedding(Box<Embedder>),
}

impl AppState {
    pub fn generator(&self) -> Result<&Generator> {
        match &self.served {
            ServedModel::Language(generator) => Ok(generator),
            ServedModel::Embedding(_) => {
                Err(ApiError::invalid("model", "this model generates no text; use /v1/embeddings"))
            }
        }
    }

    /// Takes a place in the queue for each of `replies`, or refuses with a 429.
    pub fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        self.queue.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            ApiError::busy(format!("the queue is full at {} replies; try again", self.capacity))
        })
    }

    /// Returns the name to answer under, or a 404 if the name that was asked for is not served.
    pub fn model_named(&self, asked: Option<String>) -> Result<String> {
        let names = &self.options.names;
        match asked {
            Some(name) if names.contains(&name) => Ok(name),
            Some(name) if !name.is_empty() && !self.options.answers_any_name => {
                let problem =
                    format!("`{}` is not served, only {}", abbreviate(name), names.join(", "));
                let error = ApiError::invalid("model", problem).with_code("model_not_found");
                Err(ApiError { status: StatusCode::NOT_FOUND, ..error })
            }
            _ => Ok(names.first().cloned().unwrap_or_default()),
        }
    }

    /// Returns an entry of `/v1/models`, with the fields of OpenAI and Anthropic, and vLLM's for
    /// the context.
    pub fn describe(&self, name: &str) -> Value {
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
