//! The same types for a system without Vulkan, where none of them can be made.

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Error, Result, Storage};

use super::CopyBatch;
use crate::wgpu::api::Api;
use crate::wgpu::gpu::Gpu;

pub enum Allocator {}
pub enum VulkanApi {}

#[derive(Clone)]
pub enum VulkanBuffer {}

impl Allocator {
    pub fn new(_: &wgpu::Device, _: Option<&VulkanApi>) -> Option<Self> {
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

pub fn open(
    _: &wgpu::Adapter,
    _: &wgpu::DeviceDescriptor,
) -> Option<(wgpu::Device, wgpu::Queue, u32)> {
    None
}

impl VulkanApi {
    pub fn new(_: Arc<Gpu>, _: u32, _: bool) -> Result<Self> {
        Err(Error::Unsupported("this system has no Vulkan".into()))
    }

    pub fn shared(self: &Arc<Self>) -> Arc<dyn Api> {
        match **self {}
    }

    pub fn clear(&self, _: &wgpu::Buffer) {
        match *self {}
    }

    pub fn submitted(&self) -> u64 {
        match *self {}
    }

    pub fn has_computed(&self, _: u64) -> Result<bool> {
        match *self {}
    }

    pub fn await_upload(&self, _: u64) {
        match *self {}
    }

    pub fn awaited_upload(&self) -> Option<u64> {
        match *self {}
    }

    pub fn submit_uploads(&self, _: Vec<CopyBatch>) -> Result<()> {
        match *self {}
    }

    pub fn wait_for_upload(&self, _: u64, _: Duration) -> Result<bool> {
        match *self {}
    }
}
