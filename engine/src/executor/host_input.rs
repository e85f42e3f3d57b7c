//! Fills the input that some models need the host to compute from the tokens.

use std::sync::Arc;

use strata_models::{Checkpoint, HOST_INPUT, HostInput};

use crate::images::{Images, is_image_key};
use crate::kv_cache::{KvCache, SlotMapping};

/// A model's [`HostInput`], if it has one.
pub(crate) struct HostRows(Option<Arc<dyn HostInput>>);

impl HostRows {
    pub fn of(model: &Checkpoint) -> Self {
        Self(model.host_input().cloned())
    }

    /// Returns whether the model has such an input. If so, the host must see each token before it
    /// can queue the token's step, and every step reads the weights files.
    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// Describes how the rows are computed, apart from the weights.
    pub fn settings(&self) -> String {
        format!("{:?}", self.0)
    }

    /// Returns the input's name and its values for the rows of a step, whose tokens `kv_cache` has.
    pub fn compute(
        &self,
        kv_cache: &KvCache,
        rows: &SlotMapping,
        images: Option<&Images>,
    ) -> Option<(&'static str, Vec<f32>)> {
        let input = self.0.as_ref()?;
        let row_token = images.map_or(0, Images::row_token);
        let so_far = rows.sequences.iter().zip(&rows.positions).map(|(&sequence, &position)| {
            let ids = &kv_cache.tokens(sequence as usize)[..=position as usize];
            let latest = ids[ids.len().saturating_sub(input.history())..].iter();
            Vec::from_iter(latest.map(|&id| if is_image_key(id) { row_token } else { id }))
        });
        let so_far = Vec::from_iter(so_far);
        Some((HOST_INPUT, input.rows(&Vec::from_iter(so_far.iter().map(Vec::as_slice)))))
    }
}
