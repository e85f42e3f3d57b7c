//! One card and its streams, and the objects that the driver keeps for it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use strata_core::{Error, Result};

use super::driver::{Driver, Functions, NOT_READY, OUT_OF_MEMORY, Object, Own, Status};
use crate::common::lock;
use crate::native::{PATIENCE, Queue};

/// A wait spins this long before it sleeps, which covers a step of decoding.
const SPIN: Duration = Duration::from_millis(20);
/// After one of these, a card does no more work for this process.
const FAULTS: [Status; 6] = [700, 702, 714, 715, 716, 719];
pub(super) const NON_BLOCKING: u32 = 1;
pub(super) const NO_TIMING: u32 = 2;

pub(super) struct Gpu {
    pub driver: Driver,
    pub stream: Object,
    /// For uploads that run beside the work.
    copies: Object,
    pub spare_events: Mutex<Vec<Object>>,
    name: String,
    pub id: i32,
    pub context: Object,
    /// For each card that has been asked about, whether this one can read its memory.
    pub peers: Mutex<HashMap<i32, bool>>,
    /// Whether the last wait timed out. Freeing anything would then block, so it leaks instead.
    is_stalled: AtomicBool,
}

impl Gpu {
    pub fn open(driver: Driver, id: i32, name: String) -> Result<Arc<Self>> {
        let (stream, copies, spare_events, context, peers) = Default::default();
        let mut gpu = Self {
            driver,
            stream,
            copies,
            spare_events,
            name,
            id,
            context,
            peers,
            is_stalled: true.into(),
        };
        if let Own::Cuda { retain_context, .. } = gpu.driver.own {
            // It is never released, since making it again takes a large part of a second.
            // SAFETY: it writes one handle.
            let status = unsafe { retain_context(&mut gpu.context, id) };
            gpu.check("starting", status)?;
        }
        // SAFETY: it writes one handle.
        let create =
            || gpu.make("starting", |f, to| unsafe { (f.create_stream)(to, NON_BLOCKING) });
        (gpu.stream, gpu.copies) = (create()?, create()?);
        gpu.is_stalled = false.into();
        Ok(Arc::new(gpu))
    }

    pub fn stream_of(&self, queue: Queue) -> Object {
        if queue == Queue::Work { self.stream } else { self.copies }
    }

    pub fn out_of_memory(&self, doing: &str) -> Error {
        Error::OutOfMemory { device: self.name.clone(), doing: doing.into() }
    }

    /// Every call goes through here, since the drivers keep the current card per thread.
    pub fn status(&self, call: impl FnOnce(&Functions) -> Status) -> Status {
        // SAFETY: the device and its context stay valid.
        let entered = unsafe {
            match self.driver.own {
                Own::Hip { set_device, .. } => set_device(self.id),
                Own::Cuda { set_context, .. } => set_context(self.context),
            }
        };
        if entered == 0 { call(&self.driver.call) } else { entered }
    }

    pub fn call(&self, doing: &str, call: impl FnOnce(&Functions) -> Status) -> Result<()> {
        self.check(doing, self.status(call))
    }

    /// A call that gives its result through a pointer.
    pub fn make<T: Default>(
        &self,
        doing: &str,
        call: impl FnOnce(&Functions, *mut T) -> Status,
    ) -> Result<T> {
        let mut made = T::default();
        self.call(doing, |functions| call(functions, &mut made))?;
        Ok(made)
    }

    fn check(&self, doing: &str, status: Status) -> Result<()> {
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

    pub fn is_done(&self, query: impl Fn(&Functions) -> Status) -> Result<bool> {
        match self.status(query) {
            NOT_READY => Ok(false),
            status => self.check("running", status).map(|()| true),
        }
    }

    /// The drivers' own waits have no deadline, so this polls.
    pub fn poll(&self, deadline: Duration, query: impl Fn(&Functions) -> Status) -> Result<()> {
        let start = Instant::now();
        while !self.is_done(&query)? {
            match start.elapsed() {
                waited if waited >= deadline => {
                    self.is_stalled.store(true, Ordering::Relaxed);
                    return Err(Error::Timeout { device: self.name.clone(), waited: deadline });
                }
                waited if waited < SPIN => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(100)),
            }
        }
        Ok(())
    }

    /// Waits for what is queued now. Other threads may keep the stream busy for ever.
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

    /// Has `later` wait for all that `earlier` holds now.
    pub fn order(&self, earlier: Object, later: Object) -> Result<()> {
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
    pub fn release(&self, call: impl FnOnce(&Functions) -> Status) {
        let is_stalled = self.is_stalled.load(Ordering::Relaxed);
        if self.wait(if is_stalled { Duration::ZERO } else { PATIENCE }).is_ok() {
            self.status(call);
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: all that uses the streams or an event holds `self`.
        self.release(|f| unsafe {
            lock(&self.spare_events).drain(..).for_each(|event| _ = (f.destroy_event)(event));
            (f.destroy_stream)(self.copies) | (f.destroy_stream)(self.stream)
        });
    }
}
