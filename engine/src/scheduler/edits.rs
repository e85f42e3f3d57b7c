//! Sends the device the penalties, the bias and the masks for the step that it is running.

use std::collections::BTreeMap;

use strata_core::decoder::LOGITS;

use super::batch::Batch;
use crate::executor::head::{SAMPLED, max_edits};
use crate::{Engine, Result};

impl Batch {
    /// Has the latest step sample with its requests' edits, if it waits for them and all the tokens
    /// before its own are known.
    pub(super) fn send_edits(&mut self, engine: &mut Engine) -> Result<()> {
        let Some(queued) = self.in_flight.back_mut().filter(|x| x.sampled.is_none()) else {
            return Ok(());
        };
        if self.running.iter().any(|state| state.pending > 1 && state.edits_logits()) {
            return Ok(());
        }
        let editing = self.running.iter_mut().filter(|state| state.edits_logits());
        let mut editing = BTreeMap::from_iter(editing.map(|state| (state.id, state)));
        let mut rows = Vec::new();
        let mut next_row = 0;
        for entry in queued.scheduled.iter_mut().filter(|entry| entry.wanted > 0) {
            let row = next_row;
            next_row += entry.wanted;
            let Some(state) = editing.remove(&entry.id).filter(|_| !entry.is_on_host) else {
                continue;
            };
            match state.prepare_edits() {
                Some(edits) if edits.entries.len() > max_edits(engine.logits_len()) => {
                    entry.is_on_host = true;
                    entry.logits = Some(engine.rows_later(&queued.step, LOGITS, row..row + 1)?);
                }
                Some(edits) if edits.mask.is_some() || !edits.entries.is_empty() => {
                    rows.push((row, edits));
                }
                _ => {}
            }
        }
        if !rows.is_empty() {
            engine.resample(&queued.step, &rows)?;
        }
        queued.sampled = Some(engine.ids_later(&queued.step, SAMPLED)?);
        Ok(())
    }
}
