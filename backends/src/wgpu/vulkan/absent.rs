//! The same types for a system without Vulkan, where none of them can be made.

use std::sync::Arc;
use std::time::Duration;

use strata_core::Storage;

use super::CopyBatch;

pub enum Allocator {}
pub enum CopyQueue {}
pub enum Timeline {}

#[derive(Clone)]
pub enum VulkanBuffer {}

impl Allocator {
    pub fn new(_: &wgpu::Device, _: Option<&CopyQueue>) -> Option<Self> {
        None
    }

    pub fn owns(&self, _: &VulkanBuffer) -> bool {
        match *self {}
    }

    pub fn on_device(&self, _: usize) -> Option<VulkanBuffer> {
        match *self {}
    }

    pub fn in_ram(&self, _: usize) -> Option<VulkanBuffer> {
        match *self {}
    }

    pub fn pin(&self, _: usize, _: &dyn Fn(&mut [u8])) -> Option<(VulkanBuffer, Arc<dyn Storage>)> {
        match *self {}
    }
}

impl VulkanBuffer {
    pub fn wgpu(&self) -> &wgpu::Buffer {
        match *self {}
    }
}

impl CopyQueue {
    pub fn open(
        _: &wgpu::Adapter,
        _: &wgpu::DeviceDescriptor,
    ) -> Option<(wgpu::Device, wgpu::Queue, Self)> {
        None
    }

    pub fn copied(&self) -> &Arc<Timeline> {
        match *self {}
    }

    pub fn used(&self) -> &Timeline {
        match *self {}
    }

    pub fn submit(&mut self, _: Vec<CopyBatch>) -> Result<(), String> {
        match *self {}
    }

    pub fn around_main<T>(&self, _: &wgpu::Queue, _: [u64; 2], _: impl FnOnce() -> T) -> (T, bool) {
        match *self {}
    }

    pub fn retire(&mut self) {
        match *self {}
    }
}

impl Timeline {
    pub fn has_reached(&self, _: u64) -> bool {
        match *self {}
    }

    pub fn wait(&self, _: u64, _: Duration) -> Result<bool, String> {
        match *self {}
    }
}
