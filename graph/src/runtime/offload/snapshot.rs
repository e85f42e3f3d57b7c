//! Saves and restores the expert cache of any device.

use super::expert_cache::ExpertCacheControl;
use crate::{Device, Handle, Result};

/// The state of a device's [`ExpertCacheControl`], if it has one.
pub struct Snapshot(Option<Handle>);

impl Snapshot {
    pub fn of(device: &dyn Device) -> Result<Self> {
        device.expert_cache().map(ExpertCacheControl::snapshot).transpose().map(Self)
    }

    pub fn restore(&self, device: &dyn Device) -> Result<()> {
        device
            .expert_cache()
            .zip(self.0.as_ref())
            .map_or(Ok(()), |(cache, state)| cache.restore(state))
    }
}
