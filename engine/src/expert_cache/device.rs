//! The expert cache as a [`Device`]: launches of experts become a step on the host, and everything
//! else passes through to the GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::offload::ExpertCacheControl;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, DriverLimits, Handle, Kernel, Kernels, Launch, MemoryInfo,
    Readback, Recording, Result, Tensor,
};

use super::kernel::{ExpertLaunch, WrappedKernel};
use super::state::{ExpertCache, ExpertCacheState, Totals};
use super::weight_copies::WeightCopies;

/// A part of a list of launches.
enum Segment<T> {
    /// The GPU's own launches between two host steps, or its recording of them.
    OnGpu(T),
    /// The one or two launches of experts of a host step.
    Experts(Vec<Launch>),
}

impl ExpertCache {
    /// Runs `work` with the state locked, and counts the time.
    pub(super) fn in_order<T>(
        &self,
        work: impl FnOnce(&mut ExpertCacheState) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.state.lock();
        timed(&self.totals, || work(&mut state))
    }

    /// Queues one of the GPU's reads in order, and counts the wait for it too.
    fn timed_read(
        &self,
        read: impl FnOnce() -> Result<Box<dyn Readback>>,
    ) -> Result<Box<dyn Readback>> {
        Ok(Box::new(TimedRead(self.in_order(|_| read())?, self.totals.clone())))
    }
}

/// Divides launches at their host steps, and notes the buffers that they change.
fn segments(
    weight_copies: &mut WeightCopies,
    launches: &[Launch],
) -> Result<Vec<Segment<Vec<Launch>>>> {
    let mut segments = Vec::new();
    for launch in launches {
        let (changed, own) = match launch.kernel.handle.get()? {
            WrappedKernel::Plain(kernel, changed) => (&changed[..], Some(kernel)),
            WrappedKernel::Experts(kernels) => (std::slice::from_ref(&kernels.output), None),
        };
        changed.iter().for_each(|&id| weight_copies.note_computed(&launch.buffers[id]));
        let own = own.map(|kernel| Launch::new(kernel.clone(), launch.buffers.clone()));
        match (own, segments.last_mut()) {
            (Some(own), Some(Segment::OnGpu(earlier))) => Vec::push(earlier, own),
            (Some(own), _) => segments.push(Segment::OnGpu(vec![own])),
            (None, Some(Segment::Experts(earlier))) if ExpertLaunch::is_second(earlier, launch) => {
                earlier.push(launch.clone());
            }
            (None, _) => segments.push(Segment::Experts(vec![launch.clone()])),
        }
    }
    Ok(segments)
}

impl Device for ExpertCache {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn memory_info(&self) -> MemoryInfo {
        self.gpu.memory_info()
    }

    fn driver_limits(&self) -> DriverLimits {
        self.gpu.driver_limits()
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        self.gpu.kernels()
    }

    fn expert_cache(&self) -> Option<&dyn ExpertCacheControl> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.gpu
            .allocate(bytes)
            .inspect(|buffer| self.state.lock().weight_copies.note_allocated(buffer))
    }

    fn allocate_in_ram(&self, bytes: usize) -> Result<Buffer> {
        self.gpu.allocate_in_ram(bytes)
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        if weight.shape().len() != 3 {
            return self.gpu.load_weight(weight);
        }
        let mut state = self.state.lock();
        // The copies and the costs may belong to a model that has been dropped.
        state.weight_copies.forget_copies();
        state.costs = None;
        self.load_stack(&mut state, weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.in_order(|state| {
            state.weight_copies.note_written(to);
            self.gpu.write(to, offset, bytes)
        })
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.in_order(|state| {
            state.weight_copies.note_written(to);
            self.gpu.copy(from, to, len)
        })
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        self.gpu.reaches(foreign)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        self.timed_read(|| self.gpu.read(from, offset, len))
    }

    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        self.timed_read(|| self.gpu.read_parts(parts))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.compile_task(task, choice)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.launch_all(std::slice::from_ref(launch))
    }

    fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        self.in_order(|state| {
            let segments = segments(&mut state.weight_copies, launches)?;
            segments.iter().try_for_each(|segment| match segment {
                Segment::OnGpu(launches) => self.gpu.launch_all(launches),
                Segment::Experts(launches) => self.step(state, launches),
            })
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let segments = segments(&mut self.state.lock().weight_copies, launches)?;
        let recorded = segments.into_iter().map(|segment| match segment {
            Segment::OnGpu(launches) => self.gpu.record(&launches).map(Segment::OnGpu),
            Segment::Experts(launches) => Ok(Segment::Experts(launches)),
        });
        Ok(Recording(Handle::new(recorded.collect::<Result<Vec<_>>>()?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let segments = recording.0.get::<Vec<Segment<Recording>>>()?;
        self.in_order(|state| {
            segments.iter().try_for_each(|segment| match segment {
                Segment::OnGpu(recording) => self.gpu.replay(recording),
                Segment::Experts(launches) => self.step(state, launches),
            })
        })
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.gpu.wait(deadline)
    }
}

/// A read whose wait counts as time spent in the device.
struct TimedRead(Box<dyn Readback>, Arc<Mutex<Totals>>);

impl Readback for TimedRead {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Self(read, totals) = *self;
        timed(&totals, || read.wait(deadline))
    }
}

fn timed<T>(totals: &Mutex<Totals>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    totals.lock().busy += started.elapsed();
    result
}
