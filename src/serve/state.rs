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
use crate::serve::pool::Pool;

/// The state that all requests share.
pub struct AppState {
    pub options: Options,
    pub models: Models,
    pub queue: Queue,
    pub body_budget: Arc<Semaphore>,
    pub pressure: Pressure,
    pub responses: Arc<ResponseStore>,
    /// Whether the server listens on a loopback address.
    pub is_loopback: bool,
    pub monitor: Arc<Monitor>,
    pub started: u64,
}

/// The models that a server runs.
pub enum Models {
    /// One model, which is loaded for as long as the server runs, and shares its monitor.
    One(Arc<LoadedModel>),
    Pool(Pool),
}

/// What `/v1/models` says of a model.
pub struct ModelStatus {
    /// `loaded`, `loading`, `unloaded` or `failed`.
    pub state: &'static str,
    pub context: Option<usize>,
    pub generates_text: bool,
    pub last_failure: Option<String>,
}

impl AppState {
    /// Returns the status and the body of `/health`.
    pub fn health(&self) -> (StatusCode, Value) {
        match &self.models {
            Models::One(model) => model.monitor.health(),
            Models::Pool(pool) => pool.health(),
        }
    }

    /// Returns the body of `/metrics`.
    pub fn metrics(&self) -> Result<String> {
        let samples = match &self.models {
            Models::One(model) => model.monitor.samples(),
            Models::Pool(pool) => pool.samples(),
        };
        self.monitor.metrics(self.health().0.is_success(), samples)
    }

    /// Returns each loaded model with its names, for a report. The caller must let go soon.
    pub fn loaded(&self) -> Vec<(Vec<String>, Arc<LoadedModel>)> {
        let names = &self.options.names;
        let pool = match &self.models {
            Models::One(model) => return vec![(names.clone(), model.clone())],
            Models::Pool(pool) => pool,
        };
        let names_of = |index: usize| {
            let own = (0..names.len()).filter(|&position| pool.index_of(position) == index);
            own.map(|position| names[position].clone()).collect()
        };
        pool.loaded().into_iter().map(|(index, model)| (names_of(index), model)).collect()
    }

    /// Returns the position of a served name among the server's names.
    fn position_of(&self, name: &str) -> usize {
        self.options.names.iter().position(|known| known == name).unwrap_or(0)
    }

    pub fn name_at(&self, position: usize) -> String {
        self.options.names.get(position).cloned().unwrap_or_default()
    }

    /// Returns the position of the name that a request asks for, or `None` if the server may
    /// choose. A name that is not served gets a 404, unless the server answers to any.
    pub fn position_asked(&self, asked: Option<String>) -> Result<Option<usize>> {
        let names = &self.options.names;
        match asked {
            Some(name) if names.contains(&name) => Ok(Some(self.position_of(&name))),
            Some(name) if !name.is_empty() && !self.options.answers_any_name => {
                let problem =
                    format!("`{}` is not served, only {}", abbreviate(name), names.join(", "));
                let error = ApiError::invalid("model", problem).with_code("model_not_found");
                Err(ApiError { status: StatusCode::NOT_FOUND, ..error })
            }
            _ => Ok(None),
        }
    }

    /// Returns an entry of `/v1/models`, with the fields of OpenAI and Anthropic, and vLLM's for
    /// the context.
    pub fn describe(&self, name: &str) -> Value {
        let ModelStatus { state, context, generates_text, last_failure } = match &self.models {
            Models::One(model) => ModelStatus {
                state: "loaded",
                context: model.context(),
                generates_text: model.generator().is_ok(),
                last_failure: model.monitor.last_failure(),
            },
            Models::Pool(pool) => pool.status(pool.index_of(self.position_of(name))),
        };
        json!({
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "strata-graph",
            "type": "model",
            "display_name": name,
            "max_model_len": context,
            "generates_text": generates_text,
            "loaded": state == "loaded",
            "status": state,
            "last_failure": last_failure,
        })
    }
}
