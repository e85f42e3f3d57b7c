//! One GPU's streams, and the calls, waits and releases that go through them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strata_core::{Error, Result};

use super::driver::{
    Driver, DriverHandle, DriverStatus, Functions, NOT_READY, OUT_OF_MEMORY, VendorFunctions,
};
use crate::common::DEFAULT_DEADLINE;
use crate::native::QueueKind;

/// CUDA reserves a stack of 1 KiB for every thread that the GPU can hold. Our kernels need less, and
/// the driver enlarges it for one that does not.
const STACK_BYTES: usize = 128;
const STACK_SIZE_LIMIT: i32 = 0;
/// A wait spins this long before it sleeps, which covers a step of decoding.
const SPIN: Duration = Duration::from_millis(20);
/// After one of these, a GPU does no more work for this process.
const FAULTS: [DriverStatus; 6] = [700, 702, 714, 715, 716, 719];
pub(super) const NON_BLOCKING: u32 = 1;
pub(super) const NO_TIMING: u32 = 2;

/// An open CUDA or HIP GPU. Everything that the driver creates on it holds a reference to this.
pub(super) struct CudaHipGpu {
    pub driver: Driver,
    /// The stream for kernels.
    pub stream: DriverHandle,
    /// The stream for uploads that run beside the kernels.
    copies: DriverHandle,
    pub spare_events: Mutex<Vec<DriverHandle>>,
    name: String,
    pub id: i32,
    pub context: DriverHandle,
    /// For each GPU that has been asked about, whether this one can read its memory.
    pub peers: Mutex<HashMap<i32, bool>>,
    /// Whether the last wait timed out. Freeing anything would then block, so it leaks instead.
    is_stalled: AtomicBool,
}

impl CudaHipGpu {
    pub fn open(driver: Driver, id: i32, name: String) -> Result<Arc<Self>> {
        let mut gpu = Self {
            driver,
            stream: DriverHandle::default(),
            copies: DriverHandle::default(),
            spare_events: Mutex::default(),
            name,
            id,
            context: DriverHandle::default(),
            peers: Mutex::default(),
            is_stalled: true.into(),
        };
        if let VendorFunctions::Cuda { retain_context, set_limit, .. } = gpu.driver.vendor_functions
        {
            // It is never released, since making it again takes a large part of a second.
            // SAFETY: it writes one handle.
            let status = unsafe { retain_context(&mut gpu.context, id) };
            gpu.check("starting", status)?;
            // SAFETY: it takes no pointer. If it fails, the stacks only stay as large as they were.
            gpu.status(|_| unsafe { set_limit(STACK_SIZE_LIMIT, STACK_BYTES) });
        }
        // SAFETY: it writes one handle.
        let create =
            || gpu.make("starting", |f, to| unsafe { (f.create_stream)(to, NON_BLOCKING) });
        (gpu.stream, gpu.copies) = (create()?, create()?);
        gpu.is_stalled = false.into();
        Ok(Arc::new(gpu))
    }

    pub fn stream_of(&self, queue: QueueKind) -> DriverHandle {
        if queue == QueueKind::Compute { self.stream } else { self.copies }
    }

    pub fn out_of_memory(&self, doing: &str) -> Error {
        Error::OutOfMemory { device: self.name.clone(), doing: doing.into() }
    }

    /// Makes this GPU current, and returns the status of `call`. Every call goes through here,
    /// since the drivers keep the current GPU for each thread.
    pub fn status(&self, call: impl FnOnce(&Functions) -> DriverStatus) -> DriverStatus {
        // SAFETY: the device and its context stay valid.
        let entered = unsafe {
            match self.driver.vendor_functions {
                VendorFunctions::Hip { set_device, .. } => set_device(self.id),
                VendorFunctions::Cuda { set_context, .. } => set_context(self.context),
            }
        };
        if entered == 0 { call(&self.driver.call) } else { entered }
    }

    /// Makes a driver call, and turns a failure into an error that says what it was `doing`.
    pub fn call(&self, doing: &str, call: impl FnOnce(&Functions) -> DriverStatus) -> Result<()> {
        self.check(doing, self.status(call))
    }

    /// Makes a driver call that writes its result through a pointer, and returns that result.
    pub fn make<T: Default>(
        &self,
        doing: &str,
        call: impl FnOnce(&Functions, *mut T) -> DriverStatus,
    ) -> Result<T> {
        let mut made = T::default();
        self.call(doing, |functions| call(functions, &mut made))?;
        Ok(made)
    }

    fn check(&self, doing: &str, status: DriverStatus) -> Result<()> {
        let device = || self.name.clone();
        match status {
            0 => Ok(()),
            OUT_OF_MEMORY => Err(self.out_of_memory(doing)),
            _ => {
                let lost = if FAULTS.contains(&status) { "the device was lost: " } else { "" };
                let message = format!("while {doing}: {lost}{}", self.driver.describe(status));
                Err(Error::Device { device: device(), message })
            }
        }
    }

    pub fn is_done(&self, query: impl Fn(&Functions) -> DriverStatus) -> Result<bool> {
        match self.status(query) {
            NOT_READY => Ok(false),
            status => self.check("running", status).map(|()| true),
        }
    }

    /// Repeats `query` until it succeeds or the deadline passes. The drivers' own waits have no
    /// deadline.
    pub fn poll(
        &self,
        deadline: Duration,
        query: impl Fn(&Functions) -> DriverStatus,
    ) -> Result<()> {
        let start = Instant::now();
        while !self.is_done(&query)? {
            match start.elapsed() {
                waited if waited >= deadline => {
                    self.is_stalled.store(true, Ordering::Relaxed);
                    return Err(Error::Timeout { device: self.name.clone(), waited: deadline });
                }
                // On a busy machine, a thread that yields loses its core for milliseconds.
                waited if waited < SPIN => std::hint::spin_loop(),
                _ => std::thread::sleep(Duration::from_micros(100)),
            }
        }
        Ok(())
    }

    /// Waits for the work that is queued now, and not for an idle stream, since other threads may
    /// keep it busy for ever.
    pub fn wait(&self, deadline: Duration) -> Result<()> {
        // SAFETY: the event is ours alone, and may be destroyed while it is pending.
        unsafe {
            let event = self.make("waiting", |f, to| (f.create_event)(to, NO_TIMING))?;
            let waited = [self.stream, self.copies].into_iter().try_for_each(|stream| {
                self.call("waiting", |f| (f.record_event)(event, stream))?;
                self.poll(deadline, |f| (f.query_event)(event))
            });
            self.status(|f| (f.destroy_event)(event));
            waited?;
        }
        self.is_stalled.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Has the stream `later` wait for all that is now in the stream `earlier`.
    pub fn stream_wait(&self, earlier: DriverHandle, later: DriverHandle) -> Result<()> {
        let doing = "recording";
        // SAFETY: the event is ours alone, and may be destroyed once the wait is queued.
        unsafe {
            let event = self.make(doing, |f, to| (f.create_event)(to, NO_TIMING))?;
            let recorded = self.call(doing, |f| (f.record_event)(event, earlier));
            let ordered =
                recorded.and_then(|()| self.call(doing, |f| (f.await_event)(later, event, 0)));
            self.status(|f| (f.destroy_event)(event));
            ordered
        }
    }

    /// Hands something back to the driver, once no queued work can be using it.
    pub fn release(&self, call: impl FnOnce(&Functions) -> DriverStatus) {
        let is_stalled = self.is_stalled.load(Ordering::Relaxed);
        if self.wait(if is_stalled { Duration::ZERO } else { DEFAULT_DEADLINE }).is_ok() {
            self.status(call);
        }
    }
}

impl Drop for CudaHipGpu {
    fn drop(&mut self) {
        // SAFETY: all that uses the streams or an event holds `self`.
        self.release(|f| unsafe {
            self.spare_events.lock().drain(..).for_each(|event| _ = (f.destroy_event)(event));
            (f.destroy_stream)(self.copies) | (f.destroy_stream)(self.stream)
        });
    }
}
