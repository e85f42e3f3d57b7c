//! The options of an expert cache, and the sizes that follow from them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strata_core::offload::StagingBuffer;
use strata_core::{Options, Spec, Watchdog};

/// The most staging buffers, which are enough to keep the bus busy while a layer's attention runs.
const MAX_STAGING_BUFFERS: usize = 12;
/// How many times as large the staging buffers are for a step that borrows memory. They should hold
/// most of a layer, so that the bus stays busy while the GPU runs the rest of it.
const LOAN_STAGING_FACTOR: usize = 5;
/// The bytes of staging buffers for any other step, by default.
const STAGING_BYTES: usize = 192 << 20;
/// With this many batches in a stack, the staging buffers hold all three stacks of a layer.
const BATCHES_PER_STACK: usize = MAX_STAGING_BUFFERS / 3;
/// The default bus share for pinned experts, a few of which upload somewhat slower than the CPU
/// reads them.
const PINNED_BUS_SHARE: f64 = 0.4;
/// The default bus share for other experts, which that same CPU has to copy before they can upload.
const STAGED_BUS_SHARE: f64 = 0.1;

/// How large an expert cache is, and how it handles misses.
#[derive(Clone, Debug)]
pub struct ExpertCacheOptions {
    /// The part of each layer's experts that the device holds, from 0 to 1.
    pub share: f64,
    /// Whether experts are copied to pinned RAM, where the device has such. Otherwise they are read
    /// from their file's mapping, and need not fit in RAM.
    pub pin: bool,
    /// The bus's rate, as a part of the sum of its own and the fallback device's. If it is `None`,
    /// both are measured.
    pub bus_share: Option<f64>,
    /// Where measured [costs](super::Costs) are stored. Without a folder nothing is measured, so
    /// that runs agree.
    pub costs_folder: Option<PathBuf>,
    /// The bytes of device memory for staging buffers.
    pub staging_bytes: usize,
    /// The most rows of a step that needs no [loan](strata_core::offload::ExpertCacheControl::lend).
    /// Without a limit, none does.
    pub reserved_rows: Option<usize>,
    /// Whether experts may have to be read from a disk, so that it pays to ask for them ahead.
    pub is_on_disk: bool,
    /// A saved profile of expert usage, to start from.
    pub profile: Option<PathBuf>,
    /// For an expert cache that is the fallback of another: that one's share, which it need not
    /// repeat.
    pub held_elsewhere: f64,
    /// The longest that a wait for either device may take.
    pub deadline: Duration,
    /// What stops a stack from loading if it would leave too little RAM.
    pub watchdog: Option<Arc<dyn Watchdog>>,
}

impl Default for ExpertCacheOptions {
    fn default() -> Self {
        Self {
            share: 0.0,
            pin: true,
            bus_share: None,
            costs_folder: None,
            staging_bytes: STAGING_BYTES,
            reserved_rows: None,
            is_on_disk: false,
            profile: None,
            held_elsewhere: 0.0,
            deadline: Options::default().deadline,
            watchdog: None,
        }
    }
}

impl ExpertCacheOptions {
    /// Returns the bus share that is set, or else the default.
    pub fn bus_share(&self) -> f64 {
        self.bus_share.unwrap_or(if self.pin { PINNED_BUS_SHARE } else { STAGED_BUS_SHARE })
    }

    /// Returns options whose buffers are those that a loan adds: larger staging, and no slots.
    pub fn for_loan(&self) -> Self {
        Self { share: 0.0, staging_bytes: self.staging_bytes * LOAN_STAGING_FACTOR, ..self.clone() }
    }

    pub(super) fn holds_all(&self) -> bool {
        self.share >= 1.0
    }

    /// Returns how many experts of a stack are cached.
    pub(super) fn slots(&self, stack: &Spec) -> usize {
        part(stack, self.share)
    }

    /// Returns the most experts of a stack in one upload. Uploads run at most a layer ahead, so the
    /// staging buffers outgrow the default only until they hold one.
    pub(super) fn batch_len(&self, stack: &Spec) -> usize {
        let experts = stack.shape[0];
        let fitting = |bytes: usize| bytes / MAX_STAGING_BUFFERS / StagingBuffer::stride(stack);
        let useful = experts.div_ceil(BATCHES_PER_STACK).max(fitting(STAGING_BYTES));
        fitting(self.staging_bytes).min(useful).clamp(1, experts)
    }

    /// Returns the size of a staging buffer that holds one upload from a stack.
    pub(super) fn batch_bytes(&self, stack: &Spec) -> usize {
        self.batch_len(stack) * StagingBuffer::stride(stack)
    }

    /// Returns how many staging buffers of `bytes` each to allocate.
    pub(super) fn staging_buffers(&self, bytes: usize) -> usize {
        (self.staging_bytes / bytes).clamp(2, MAX_STAGING_BUFFERS)
    }

    /// Shrinks the staging buffers to fit the device's largest buffer.
    pub(super) fn fit_staging_buffers(&mut self, max_buffer: usize) {
        self.staging_bytes = self.staging_bytes.min(max_buffer.saturating_mul(MAX_STAGING_BUFFERS));
    }
}

/// Returns how many experts make up `share` of a stack. A share that came from a division must not
/// lose a slot to rounding.
pub(super) fn part(stack: &Spec, share: f64) -> usize {
    (stack.shape[0] as f64 * share + 1e-6) as usize
}
