//! A model that is in memory, and the hold that a request has on it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::graph::Function;
use crate::serve::api::openai::embeddings::Embedder;
use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::Generator;
use crate::serve::kind::ModelKind;
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;
use crate::serve::pool::User;
use crate::{Encoder, Model};

/// A model that has passed the gate. A handler gets the one that its request names.
pub struct LoadedModel {
    pub served: ServedModel,
    pub monitor: Arc<Monitor>,
    pub queue: Queue,
}

/// What a model computes.
pub enum ServedModel {
    Language(Box<Generator>),
    Embedding(Box<Embedder>),
}

impl ServedModel {
    /// Loads a language model's weights, checks every kernel and recording, and starts its thread.
    pub fn language(
        model: Model,
        options: &Options,
        monitor: &Arc<Monitor>,
    ) -> crate::Result<Self> {
        let (checkpoint, engine, defaults) = model.into_parts();
        monitor.watch(engine.files_in_use());
        Ok(Self::Language(Generator::new(checkpoint, engine, defaults, options, monitor)?.into()))
    }

    /// Loads and checks a graph that turns a text into a vector.
    pub fn graph(function: Function, monitor: &Monitor) -> crate::Result<Self> {
        monitor.watch(function.files().clone());
        Ok(Self::Embedding(Embedder::new(function)?.into()))
    }

    /// Loads and checks an embedding model or a cross-encoder.
    pub fn encoder(encoder: Encoder, monitor: &Monitor) -> crate::Result<Self> {
        monitor.watch(encoder.function.files().clone());
        Ok(Self::Embedding(Embedder::of_encoder(encoder)?.into()))
    }
}

impl LoadedModel {
    /// Returns the most tokens in a sequence, if it is a language model.
    pub fn context(&self) -> Option<usize> {
        self.generator().ok().map(|generator| generator.context)
    }

    pub fn kind(&self) -> ModelKind {
        match &self.served {
            ServedModel::Language(_) => ModelKind::Language,
            ServedModel::Embedding(x) if x.cross_encoder().is_some() => ModelKind::CrossEncoder,
            ServedModel::Embedding(_) => ModelKind::Embedding,
        }
    }

    pub fn generator(&self) -> Result<&Generator> {
        match &self.served {
            ServedModel::Language(generator) => Ok(generator),
            ServedModel::Embedding(_) => Err(ApiError::invalid(
                "model",
                "this model generates no text; use /v1/embeddings or /v1/rerank",
            )),
        }
    }

    /// Takes a place in the queue for each of `replies`, or refuses with a 429.
    pub fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        self.queue.admit(replies)
    }
}

/// The server's queue, which has a place for each reply that may run or wait.
#[derive(Clone)]
pub struct Queue {
    places: Arc<Semaphore>,
    capacity: usize,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(capacity)), capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes a place for each of `replies`, or refuses with a 429.
    pub fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            ApiError::busy(format!("the queue is full at {} replies; try again", self.capacity))
        })
    }
}

/// A model that stays loaded until this and its clones are dropped.
#[derive(Clone)]
pub struct HeldModel {
    pub model: Arc<LoadedModel>,
    /// It is dropped after the model, so a model with no users is held by no request.
    _user: Option<Arc<User>>,
}

impl HeldModel {
    /// Holds a model. One that is never unloaded needs no `user`.
    pub fn new(model: Arc<LoadedModel>, user: Option<User>) -> Self {
        Self { model, _user: user.map(Arc::new) }
    }
}

/// A request's places in the queue. Its model stays loaded until this is dropped.
pub struct Lease {
    places: OwnedSemaphorePermit,
    _model: HeldModel,
}

impl Lease {
    pub fn new(model: HeldModel, places: OwnedSemaphorePermit) -> Self {
        Self { places, _model: model }
    }

    /// Adds the places of more replies.
    pub fn merge(&mut self, places: OwnedSemaphorePermit) {
        self.places.merge(places);
    }
}
