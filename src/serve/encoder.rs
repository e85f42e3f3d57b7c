//! An embedding model or a cross-encoder that requests share, a batch at a time.

use parking_lot::Mutex;
use strata_models::{EncoderInput, EncoderPipeline};

use crate::serve::error::{ApiError, Result};
use crate::serve::monitor::Monitor;
use crate::{Cancel, Encoder};

/// An encoder behind a lock. Requests tokenize without the lock, and take turns between batches.
pub struct SharedEncoder {
    encoder: Mutex<Encoder>,
    pub pipeline: EncoderPipeline,
}

impl SharedEncoder {
    /// Loads the largest batch and runs a small one, so that a model that does not fit or that
    /// fails the gate is refused before any request.
    pub fn new(mut encoder: Encoder) -> crate::Result<Self> {
        let pipeline = encoder.pipeline.clone();
        encoder.function.program(&pipeline.largest_step())?;
        encoder.run(&[pipeline.single(vec![0])?])?;
        Ok(Self { encoder: encoder.into(), pipeline })
    }

    /// Returns the result of each input. It stops between batches once `cancel` is set.
    pub fn run(
        &self,
        inputs: &[EncoderInput],
        monitor: &Monitor,
        cancel: &Cancel,
    ) -> Result<Vec<Vec<f32>>> {
        let mut results = Vec::new();
        for batch in self.pipeline.batches(inputs) {
            ApiError::if_cancelled(cancel)?;
            let found = self.encoder.lock().run(batch);
            results.extend(found.inspect_err(|error| monitor.record_failure(error))?);
            batch.iter().for_each(|_| monitor.record_embedding());
        }
        Ok(results)
    }
}
