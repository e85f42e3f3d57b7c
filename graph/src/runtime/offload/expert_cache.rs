//! The control interface of an expert cache, and its statistics.

use std::collections::HashMap;
use std::ops::{Add, Sub};
use std::path::Path;
use std::time::Duration;

use crate::{Handle, Result, Rounding};

/// The controls of a device that runs some experts elsewhere. The last bits of a result depend on
/// where each runs, and that depends on the steps so far.
pub trait ExpertCacheControl {
    /// Returns the expert cache's state, as it is after all queued work.
    fn snapshot(&self) -> Result<Handle>;

    /// Restores a snapshot, so that later steps give the bits that they would have given after it.
    fn restore(&self, snapshot: &Handle) -> Result<()>;

    /// Frees cached experts until `bytes` of the device's memory are on loan to a long step, or
    /// none is left. Results stay the same. For a [`crate::Group`], ask its members.
    fn lend(&self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Frees all cached experts, and has [`Self::reclaim`] cache this share of each stack from now
    /// on. Earlier kernels of experts and earlier snapshots no longer fit. For a [`crate::Group`],
    /// ask its members.
    fn resize(&self, _share: f64) -> Result<()> {
        Ok(())
    }

    /// Takes back all that was lent, which the borrower must have freed, and caches the same
    /// experts again.
    fn reclaim(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the experts that another device computed in the latest expert launch, each with the
    /// rounding of that device's kernel. For a [`crate::Group`], ask its members.
    fn offloaded_experts(&self) -> HashMap<usize, Rounding> {
        HashMap::new()
    }

    /// Returns the totals so far.
    fn activity(&self) -> Activity;

    /// Writes how much each expert is used, for a later expert cache to start from.
    fn save_profile(&self, path: &Path) -> Result<()>;
}

/// The statistics of an expert cache. Each count is of one token's choice of one expert. Each time
/// is what the host spent on that part, or waiting for it after the others had ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The choices whose expert was cached on the device.
    pub hits: u64,
    /// The choices whose expert was streamed to the device.
    pub sent: u64,
    /// The choices whose expert the CPU computed.
    pub helped: u64,
    /// The bytes of all uploaded experts.
    pub bus_bytes: u64,
    pub gpu: Duration,
    pub cpu: Duration,
    pub transfer: Duration,
}

impl Activity {
    pub fn choices(&self) -> u64 {
        self.hits + self.sent + self.helped
    }

    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.choices().max(1) as f64
    }

    /// Returns the rest of `elapsed`: the host's own work, during which it waited for nothing.
    pub fn idle(&self, elapsed: Duration) -> Duration {
        elapsed.saturating_sub(self.gpu + self.cpu + self.transfer)
    }

    fn join(
        self,
        other: Self,
        count: fn(u64, u64) -> u64,
        time: fn(Duration, Duration) -> Duration,
    ) -> Self {
        Self {
            hits: count(self.hits, other.hits),
            sent: count(self.sent, other.sent),
            helped: count(self.helped, other.helped),
            bus_bytes: count(self.bus_bytes, other.bus_bytes),
            gpu: time(self.gpu, other.gpu),
            cpu: time(self.cpu, other.cpu),
            transfer: time(self.transfer, other.transfer),
        }
    }
}

impl Add for Activity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.join(other, u64::saturating_add, Duration::saturating_add)
    }
}

impl Sub for Activity {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.join(earlier, u64::saturating_sub, Duration::saturating_sub)
    }
}
