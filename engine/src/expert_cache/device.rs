//! The expert cache as a [`Device`]: launches of experts become a step on the host, and everything
//! else passes through to the GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use strata_core::offload::ExpertCacheControl;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, Handle, Kernel, Kernels, Launch, MemoryInfo, Readback, Recording,
    Result, Tensor,
};

use super::kernel::{ExpertLaunch, WrappedKernel};
use super::state::{ExpertCache, ExpertCacheState, Totals};
use super::weight_copies::WeightCopies;

/// A part of the expert cache's recording.
enum RecordedSegment {
    /// Launches without experts, which the GPU has recorded itself.
    Recorded(Recording),
    /// One launch of experts or a pair of them, which need a step on the host.
    Experts(Vec<Launch>),
}

impl ExpertCache {
    /// Runs any deferred launch, and returns the locked state.
    pub(super) fn caught_up(&self) -> Result<MutexGuard<'_, ExpertCacheState>> {
        let mut state = self.state.lock();
        if let Some(deferred) = state.deferred.take() {
            timed(&self.totals, || self.step(&mut state, &[deferred]))?;
        }
        Ok(state)
    }

    /// Runs `work` after all that was queued before it, and counts the time.
    fn in_order<T>(&self, work: impl FnOnce(&mut ExpertCacheState) -> Result<T>) -> Result<T> {
        let mut state = self.caught_up()?;
        timed(&self.totals, || work(&mut state))
    }
}

/// Notes the buffers that a launch changes. Returns the GPU's own launch for it, unless it is a
/// launch of experts.
fn unwrap_launch(weight_copies: &mut WeightCopies, launch: &Launch) -> Result<Option<Launch>> {
    let (changed, kernel) = match launch.kernel.handle.get()? {
        WrappedKernel::Plain(kernel, changed) => (&changed[..], Some(kernel)),
        WrappedKernel::Experts(kernels) => (std::slice::from_ref(&kernels.output), None),
    };
    changed.iter().for_each(|&id| weight_copies.note_computed(&launch.buffers[id]));
    Ok(kernel.map(|kernel| Launch { kernel: kernel.clone(), buffers: launch.buffers.clone() }))
}

/// Returns whether both are launches of experts that can share one step on the host.
fn are_paired(first: &Launch, second: &Launch) -> bool {
    ExpertLaunch::of(first)
        .zip(ExpertLaunch::of(second))
        .is_some_and(|(first, second)| first.leads_to(second))
}

impl Device for ExpertCache {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn memory_info(&self) -> MemoryInfo {
        self.gpu.memory_info()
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

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        if weight.shape().len() != 3 {
            return self.gpu.load_weight(weight);
        }
        let mut state = self.caught_up()?;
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
        let read = self.in_order(|_| self.gpu.read(from, offset, len))?;
        Ok(Box::new(TimedRead(read, self.totals.clone())))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.compile_task(task, choice)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let first_of_pair =
            self.state.lock().deferred.take_if(|deferred| are_paired(deferred, launch));
        self.in_order(|state| {
            match (unwrap_launch(&mut state.weight_copies, launch)?, first_of_pair) {
                (Some(own), _) => self.gpu.launch(&own)?,
                (None, Some(first)) => self.step(state, &[first, launch.clone()])?,
                (None, None) => state.deferred = Some(launch.clone()),
            }
            Ok(())
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let mut segments = Vec::new();
        let mut state = self.state.lock();
        for run in
            launches.chunk_by(|a, b| ExpertLaunch::of(a).is_some() == ExpertLaunch::of(b).is_some())
        {
            let own =
                run.iter().filter_map(|x| unwrap_launch(&mut state.weight_copies, x).transpose());
            let own = own.collect::<Result<Vec<_>>>()?;
            if !own.is_empty() {
                segments.push(RecordedSegment::Recorded(self.gpu.record(&own)?));
                continue;
            }
            for chain in run.chunk_by(are_paired) {
                segments
                    .extend(chain.chunks(2).map(|pair| RecordedSegment::Experts(pair.to_vec())));
            }
        }
        Ok(Recording(Handle::new(segments)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.in_order(|state| {
            recording.0.get::<Vec<RecordedSegment>>()?.iter().try_for_each(
                |segment| match segment {
                    RecordedSegment::Recorded(recording) => self.gpu.replay(recording),
                    RecordedSegment::Experts(launches) => self.step(state, launches),
                },
            )
        })
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        // Another thread's step holds the state for as long as it is stuck in the GPU.
        if self.state.is_locked() {
            self.gpu.wait(deadline)?;
        }
        self.flush_deferred()?;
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
