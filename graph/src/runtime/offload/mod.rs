//! What devices offer for mixture-of-experts models whose experts do not all fit in their memory.
//!
//! A backend implements [`Bus`], which uploads single experts. The engine's expert cache builds on
//! that, and implements [`ExpertCacheControl`] so that the gate can take a [`Snapshot`] of it and
//! callers can read its [`Activity`]. A plan tells it of each layer of experts in a [`HostStep`].

mod bus;
mod expert_cache;
mod host_step;
mod snapshot;

pub use bus::{Bus, DeferredRows, HostStack, SlotCopy, StagingBuffer};
pub use expert_cache::{Activity, ExpertCacheControl};
pub use host_step::{HostStep, NextLayer};
pub use snapshot::Snapshot;
