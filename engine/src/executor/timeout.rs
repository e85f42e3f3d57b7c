//! Keeps each launch of a prefill step well within the time after which a driver resets the GPU.
//!
//! A backend can submit launches one at a time, but cannot divide one. Attention's work grows with
//! the rows times the keys before them, so deep in a long prompt a step takes fewer rows.

use strata_core::task::Task;
use strata_core::{Cost, Device, DriverLimits, Session, members};

use crate::{Bucket, Config, ModelLayout, Result};

/// One of each kind of task in a prefill step, with the most work that its device takes at once.
#[derive(Default)]
pub(crate) struct LaunchLimits(Vec<(Task, Cost)>);

impl LaunchLimits {
    /// Finds the tasks in a step of `chunk` rows, on the devices that have a limit.
    pub fn new(
        session: &Session,
        layout: &ModelLayout,
        config: &Config,
        chunk: usize,
    ) -> Result<Self> {
        let limits = members(session.device()).iter().map(|device| limit_of(&**device, config));
        let limits = Vec::from_iter(limits);
        let mut kinds = Self::default();
        if limits.iter().all(Option::is_none) {
            return Ok(kinds);
        }
        let bucket = Bucket::ending_prompt(chunk);
        let plan = session.outline(&bucket.sizes(layout.sequences), &layout.outputs(bucket))?;
        for stage in plan.stages {
            let Some(limit) = limits[stage.device] else { continue };
            let cost = stage.task.worst_cost();
            let is_alike = |(task, own): &(Task, Cost)| (task.worst_cost(), *own) == (cost, limit);
            // Fewer rows would not shorten a task without arithmetic, as far as its cost tells.
            if cost.flops > 0.0 && cost.share_of(limit) > 1.0 && !kinds.0.iter().any(is_alike) {
                kinds.0.push((stage.task, limit));
            }
        }
        Ok(kinds)
    }

    /// Returns the most rows, up to `chunk`, that a step may have after `depth` tokens. Below
    /// `chunk` it is a power of two, so that few buckets are needed.
    pub fn most_rows(&self, chunk: usize, depth: usize) -> usize {
        let fits = |rows: usize| {
            let padded = Bucket::ending_prompt(rows).rows;
            self.0.iter().all(|(task, limit)| task.cost(padded, depth).share_of(*limit) <= 1.0)
        };
        let mut rows = chunk;
        while rows > 1 && !fits(rows) {
            rows = rows.next_power_of_two() / 2;
        }
        rows
    }
}

/// Returns the most work in one launch on a device, under the timeout that `config` sets.
pub(crate) fn limit_of(device: &dyn Device, config: &Config) -> Option<Cost> {
    let seconds = config.driver_timeout.map_or(DriverLimits::TIMEOUT_SECONDS, f64::from);
    let usual = device.driver_limits().submission.filter(|_| seconds > 0.0)?;
    Some(usual.times(seconds / DriverLimits::TIMEOUT_SECONDS))
}
