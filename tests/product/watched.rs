//! A device that passes work on, while it poses as a GPU and keeps count.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::task::Task;
use strata_core::*;

pub struct Watched {
    inner: Arc<dyn Device>,
    pub info: DeviceInfo,
    /// Calls that allocate, compile or record.
    pub preparations: AtomicUsize,
    pub allocated: AtomicUsize,
    pub writes: AtomicUsize,
    pub replays: AtomicUsize,
    pub compiled: Mutex<Vec<Task>>,
    /// While set, no read ever ends.
    pub is_hung: AtomicBool,
    /// While set, a launch or a replay does nothing.
    pub skips_launches: AtomicBool,
    pub skips_replays: AtomicBool,
}

impl Watched {
    pub fn new(inner: Arc<dyn Device>) -> Self {
        Self {
            info: DeviceInfo { kind: DeviceKind::Discrete, ..inner.info().clone() },
            inner,
            preparations: 0.into(),
            allocated: 0.into(),
            writes: 0.into(),
            replays: 0.into(),
            compiled: Mutex::default(),
            is_hung: false.into(),
            skips_launches: false.into(),
            skips_replays: false.into(),
        }
    }

    pub fn share(self) -> (Arc<Self>, Arc<dyn Device>) {
        let shared = Arc::new(self);
        (shared.clone(), shared)
    }

    fn prepare(&self, bytes: usize) -> &dyn Device {
        self.preparations.fetch_add(1, Relaxed);
        self.allocated.fetch_add(bytes, Relaxed);
        &*self.inner
    }
}

struct Hung;

impl Readback for Hung {
    fn wait(self: Box<Self>, waited: Duration) -> Result<Vec<u8>> {
        Err(Error::Timeout { device: "the hung card".into(), waited })
    }
}

impl wrapper::Wrapper for Watched {
    fn inner(&self) -> &dyn Device {
        &*self.inner
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.prepare(bytes).allocate(bytes)
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        self.prepare(weight.spec().bytes()).load_weight(weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.writes.fetch_add(1, Relaxed);
        self.inner.write(to, offset, bytes)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        if self.is_hung.load(Relaxed) {
            Ok(Box::new(Hung))
        } else {
            self.inner.read(from, offset, len)
        }
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.compiled.lock().unwrap().push(task.clone());
        self.prepare(0).compile(task, choice)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        if self.skips_launches.load(Relaxed) { Ok(()) } else { self.inner.launch(launch) }
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        self.prepare(0).record(launches)
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.replays.fetch_add(1, Relaxed);
        if self.skips_replays.load(Relaxed) { Ok(()) } else { self.inner.replay(recording) }
    }
}
