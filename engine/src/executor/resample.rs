//! Samples a queued step's tokens again, with penalties, a bias or a mask.
//!
//! These depend on the token before, which the host does not yet know when it queues a step ahead.
//! So it sends them while the step runs, and queues the last two kernels once more behind it.

use strata_core::members;
use strata_core::sampling::{Edits, HEADER_START, SETTINGS_WORDS};
use strata_core::task::Work;

use super::head::{EDITS, SETTINGS, edits_len};
use crate::{Engine, QueuedStep, Result};

impl Engine {
    /// Returns whether [`Self::resample`] can be used. In a split, waiting for it would keep the
    /// devices from working on different steps.
    pub(crate) fn can_resample(&self) -> bool {
        members(self.device()).len() == 1
    }

    /// Samples again from the logits of the latest step, with the edits of some of its wanted rows.
    pub(crate) fn resample(&mut self, step: &QueuedStep, rows: &[(usize, &Edits)]) -> Result<()> {
        let row_len = edits_len(self.logits_len());
        let loaded = self.loaded_mut(step.bucket())?;
        let mut settings = loaded.written(SETTINGS).to_vec();
        let mut queue = || {
            for &(row, edits) in rows {
                settings[row * SETTINGS_WORDS + HEADER_START..][..2]
                    .copy_from_slice(&edits.header());
                loaded.program.write_u32(EDITS, row * row_len, &edits.words())?;
            }
            loaded.set(SETTINGS, &settings)?;
            loaded.program.rerun(|stage| {
                matches!(stage.task.work, Work::EditLogits { .. } | Work::Sample { .. })
            })
        };
        queue().map_err(step.error_context())
    }
}
