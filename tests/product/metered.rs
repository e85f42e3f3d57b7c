//! The CPU posing as a GPU, with a count of the bytes that are allocated on it at once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::*;

use crate::support::cpu;

pub struct Metered {
    cpu: Arc<dyn Device>,
    info: DeviceInfo,
    live: Arc<AtomicUsize>,
    pub peak: AtomicUsize,
    /// All the bytes that it has allocated in RAM.
    pub in_ram: AtomicUsize,
}

/// One of the CPU's objects, which counts until it is dropped.
struct Counted<T> {
    inner: T,
    bytes: usize,
    live: Arc<AtomicUsize>,
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.live.fetch_sub(self.bytes, Relaxed);
    }
}

fn own(buffer: &Buffer) -> &Buffer {
    &buffer.handle.get::<Counted<Buffer>>().unwrap().inner
}

fn own_staging(buffer: &StagingBuffer) -> &StagingBuffer {
    &buffer.0.get::<Counted<StagingBuffer>>().unwrap().inner
}

fn own_launch(launch: &Launch) -> Launch {
    Launch::new(launch.kernel.clone(), launch.buffers.iter().map(own).cloned().collect())
}

impl Metered {
    pub fn open() -> (Arc<Self>, Arc<dyn Device>) {
        let cpu = cpu();
        let info = DeviceInfo { kind: DeviceKind::Discrete, ..cpu.info().clone() };
        let metered =
            Arc::new(Self { cpu, info, live: Arc::default(), peak: 0.into(), in_ram: 0.into() });
        (metered.clone(), metered)
    }

    fn count<T: Send + Sync + 'static>(&self, inner: T, bytes: usize) -> Handle {
        self.peak.fetch_max(self.live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Handle::new(Counted { inner, bytes, live: self.live.clone() })
    }

    fn counted(&self, buffer: Buffer) -> Buffer {
        let bytes = buffer.bytes;
        Buffer { handle: self.count(buffer, bytes), bytes }
    }

    fn cpu_bus(&self) -> &dyn Bus {
        self.cpu.bus().unwrap()
    }
}

impl wrapper::Wrapper for Metered {
    fn inner(&self) -> &dyn Device {
        &*self.cpu
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn bus(&self) -> Option<&dyn Bus> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(self.counted(self.cpu.allocate(bytes)?))
    }

    fn allocate_in_ram(&self, bytes: usize) -> Result<Buffer> {
        self.in_ram.fetch_add(bytes, Relaxed);
        Ok(Buffer { handle: self.count(self.cpu.allocate(bytes)?, 0), bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        Ok(self.counted(self.cpu.load_weight(weight)?))
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.cpu.write(own(to), offset, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.cpu.copy(own(from), own(to), len)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.cpu.read(own(from), offset, len)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.cpu.launch(&own_launch(launch))
    }

    /// The recording keeps its buffers alive, and so counted, as one of a real GPU does.
    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        Ok(Recording(Handle::new(launches.to_vec())))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.launch_all(recording.0.get::<Vec<Launch>>()?)
    }
}

impl Bus for Metered {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        Ok(self.counted(self.cpu_bus().allocate_stack(spec)?))
    }

    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(self.count(self.cpu_bus().allocate_staging_buffer(bytes)?, bytes)))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        self.cpu_bus().send(from, experts, own_staging(to))
    }

    fn place(
        &self,
        from: &StagingBuffer,
        moves: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()> {
        self.cpu_bus().place(own_staging(from), moves, own(to), spec)
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        self.cpu_bus().scatter(rows, own(to))
    }
}
