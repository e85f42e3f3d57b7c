//! The state that the handlers of all requests share.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::serve::api::openai::responses::store::ResponseStore;
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::http::pressure::Pressure;
use crate::serve::lease::{LoadedModel, Queue};
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;

/// The state that all requests share.
pub struct AppState {
    pub options: Options,
    pub model: Arc<LoadedModel>,
    pub queue: Queue,
    pub body_budget: Arc<Semaphore>,
    pub pressure: Pressure,
    pub responses: Arc<ResponseStore>,
    /// Whether the server listens on a loopback address.
    pub is_loopback: bool,
    pub monitor: Arc<Monitor>,
    pub started: u64,
}

impl AppState {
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
            "max_model_len": self.model.generator().ok().map(|generator| generator.context),
        })
    }
}
