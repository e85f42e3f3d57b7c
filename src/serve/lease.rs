//! A model that is in memory, and the hold that a request has on it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::serve::api::openai::embeddings::Embedder;
use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::Generator;
use crate::serve::monitor::Monitor;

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

impl LoadedModel {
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

/// A request's places in the queue. Its model stays loaded until this is dropped.
pub struct Lease {
    places: OwnedSemaphorePermit,
    _model: Arc<LoadedModel>,
}

impl Lease {
    pub fn new(model: Arc<LoadedModel>, places: OwnedSemaphorePermit) -> Self {
        Self { places, _model: model }
    }

    /// Adds the places of more replies.
    pub fn merge(&mut self, places: OwnedSemaphorePermit) {
        self.places.merge(places);
    }
}
