//! An open wgpu device, and the errors that name it.

use std::sync::Arc;
use std::time::Duration;

use strata_core::{Error, Result};
use wgpu::{BufferUsages, ErrorFilter, MapMode, PollType};

/// wgpu's device and queue, which stay open for as long as this lives.
pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub name: String,
}

impl Gpu {
    pub fn new(adapter: &wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Arc<Self> {
        Arc::new(Self { device, queue, name: format!("{} (wgpu)", adapter.get_info().name) })
    }

    /// Runs `work`, and returns what wgpu reports meanwhile as an error. Outside an error scope,
    /// wgpu would panic.
    pub fn capture_errors<T>(
        &self,
        doing: impl FnOnce() -> String,
        work: impl FnOnce(&wgpu::Device) -> T,
    ) -> Result<T> {
        let scopes = [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let result = work(&self.device);
        let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        match errors.fold(None, Option::or) {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(Error::OutOfMemory { device: self.name.clone(), doing: doing() })
            }
            Some(error) => Err(self.failure(format!("while {}: {error}", doing()))),
        }
    }

    pub fn failure(&self, message: impl ToString) -> Error {
        Error::Device { device: self.name.clone(), message: message.to_string() }
    }

    pub fn lost(&self) -> Error {
        self.failure("the device was lost")
    }

    pub fn timeout(&self, waited: Duration) -> Error {
        // Closing a device waits for its work, so one that has hung is never closed.
        std::mem::forget((self.device.clone(), self.queue.clone()));
        Error::Timeout { device: self.name.clone(), waited }
    }

    /// Creates a buffer of whole 16-byte vectors, which is how kernels read.
    pub fn create_buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let size = bytes.max(1).next_multiple_of(16) as u64;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.capture_errors(
            || format!("allocating {bytes} bytes"),
            |device| device.create_buffer(&descriptor),
        )
    }

    /// Maps a buffer that no submission still uses.
    pub fn map(&self, buffer: &wgpu::Buffer) -> Result<()> {
        let is_read = buffer.usage().contains(BufferUsages::MAP_READ);
        let mode = if is_read { MapMode::Read } else { MapMode::Write };
        let (sender, mapped) = std::sync::mpsc::channel();
        let map = |_: &_| buffer.map_async(mode, .., move |result| _ = sender.send(result));
        self.capture_errors(|| "mapping a buffer".into(), map)?;
        self.poll(PollType::Poll)?;
        mapped.recv().ok().and_then(Result::ok).ok_or_else(|| self.lost())
    }

    /// Has wgpu look at its submissions. Returns `None` if the timeout of a wait passed.
    pub fn poll(&self, wait: PollType) -> Result<Option<wgpu::PollStatus>> {
        let poll = |device: &wgpu::Device| {
            // wgpu reports a device that is lost during a wait by panicking.
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.poll(wait)))
        };
        match self.capture_errors(|| "waiting".into(), poll)? {
            Ok(Ok(status)) => Ok(Some(status)),
            Ok(Err(wgpu::PollError::Timeout)) => Ok(None),
            Ok(Err(error)) => Err(self.failure(error)),
            Err(_) => Err(self.lost()),
        }
    }
}
