//! The bind groups that launches have used. Eager mode and the expert cache bind the same buffers
//! in every step, and making a bind group takes longer than encoding its dispatch.
//!
//! A bind group keeps its buffers alive. So all are let go whenever one of our buffers is dropped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use strata_core::Result;

/// The most that are kept, which is several times what a large model needs.
const MAX_GROUPS: usize = 1 << 15;

/// A layout, and the buffer, offset and size of each binding.
type Key = (wgpu::BindGroupLayout, Vec<(wgpu::Buffer, u64, Option<wgpu::BufferSize>)>);
type Groups = Mutex<HashMap<Key, wgpu::BindGroup>>;

#[derive(Default)]
pub(super) struct BindGroups(Arc<Groups>);

/// A part of each buffer that may be bound. Dropping it lets go of the bind groups.
#[derive(Default)]
pub(super) struct Unbinder(Weak<Groups>);

impl BindGroups {
    pub fn unbinder(&self) -> Unbinder {
        Unbinder(Arc::downgrade(&self.0))
    }

    /// Returns the bind group for these bindings, and calls `create` unless it has one.
    pub fn get(
        &self,
        layout: &wgpu::BindGroupLayout,
        buffers: &[wgpu::BufferBinding],
        create: impl FnOnce() -> Result<wgpu::BindGroup>,
    ) -> Result<wgpu::BindGroup> {
        let bindings = buffers.iter().map(|x| (x.buffer.clone(), x.offset, x.size));
        let key = (layout.clone(), bindings.collect());
        if let Some(group) = self.0.lock().get(&key) {
            return Ok(group.clone());
        }
        let group = create()?;
        let mut groups = self.0.lock();
        if groups.len() == MAX_GROUPS {
            groups.clear();
        }
        groups.insert(key, group.clone());
        Ok(group)
    }
}

impl Drop for Unbinder {
    fn drop(&mut self) {
        // They are dropped after the lock is released.
        self.0.upgrade().map(|groups| std::mem::take(&mut *groups.lock()));
    }
}
