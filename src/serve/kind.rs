//! What a request asks of a model, and which kinds of model can do it.

use strata_models::EncoderModel;

use crate::Settings;
use crate::serve::error::{ApiError, Result};

/// What a route asks of its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

/// What a model is, as far as that is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelKind {
    /// Its files are damaged, or have not been downloaded.
    Unknown,
    Language,
    /// An embedding model or a cross-encoder, whose files do not yet tell which.
    Encoder,
    Embedding,
    CrossEncoder,
}

impl ModelKind {
    /// Recognizes a model by those of its files that are on disk. It does not use the network.
    pub fn of(settings: &Settings) -> Self {
        if !settings.is_language_model() {
            return Self::Embedding;
        }
        match EncoderModel::is_on_disk(&settings.model) {
            None => Self::Unknown,
            Some(false) => Self::Language,
            Some(true) => EncoderModel::open_from_disk(&settings.model)
                .map_or(Self::Encoder, |model| Self::of_encoder(model.pipeline.dimensions())),
        }
    }

    /// Returns the kind of an encoder whose embeddings have this length, if it gives any.
    pub fn of_encoder(dimensions: Option<usize>) -> Self {
        if dimensions.is_some() { Self::Embedding } else { Self::CrossEncoder }
    }

    /// Returns false if a request for `task` is certain to be refused.
    pub fn may_do(self, task: Task) -> bool {
        match self {
            Self::Unknown => true,
            Self::Language => task == Task::Generate,
            Self::Encoder => task != Task::Generate,
            Self::Embedding => task == Task::Embed,
            Self::CrossEncoder => task == Task::Rerank,
        }
    }

    /// Refuses a task that the model called `name` cannot do.
    pub fn check(self, task: Task, name: &str) -> Result<()> {
        let problem = match task {
            _ if self.may_do(task) => return Ok(()),
            Task::Generate => "generates no text; use /v1/embeddings or /v1/rerank",
            Task::Embed if self == Self::Language => "is a language model, and gives no embeddings",
            Task::Embed => "is a cross-encoder, and gives no embeddings; use /v1/rerank",
            Task::Rerank => "cannot rerank; only a cross-encoder can",
        };
        Err(ApiError::invalid("model", format!("`{name}` {problem}")))
    }
}
