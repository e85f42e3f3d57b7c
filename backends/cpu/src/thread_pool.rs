//! A pool of threads that runs one parallel loop at a time.
//!
//! A step has hundreds of loops of a few microseconds each, so idle threads spin before they sleep.
//! A loop ends when its items are done, and does not wait for every thread to join it. So a thread
//! that the system has preempted delays the others only if it is in the middle of an item.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::memory::{SharedSlice, Workspace};

/// After this many looks at a flag, a waiting thread offers its core to others.
const SPINS: usize = 256;
/// How long an idle thread stays awake. Beside a GPU, the CPU may get no work for most of a step,
/// and waking the threads can take milliseconds.
const IDLE_SPIN: Duration = Duration::from_millis(20);
/// Fewer elements than this are not worth handing to another thread.
pub(super) const GRAIN: usize = 8192;

/// The body of a loop. It is given an item's index and the thread's workspace.
type LoopBody<'a> = dyn Fn(usize, &mut Workspace) + Sync + 'a;

/// A parallel loop over `items` indices.
struct ParallelLoop<'a> {
    items: usize,
    work: &'a LoopBody<'a>,
}

/// A value on cache lines of its own, for a counter that threads contend for.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// The state that the caller and the worker threads share.
#[derive(Default)]
struct PoolState {
    /// The items that no thread has started. A thread claims one by decrementing this from a
    /// positive value.
    unclaimed: CachePadded<AtomicIsize>,
    unfinished: CachePadded<AtomicUsize>,
    current: AtomicPtr<()>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// The worker threads, and the workspace of the calling thread.
pub(super) struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    workspace: Workspace,
}

impl ThreadPool {
    /// Starts a pool. The caller counts as one of its `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool =
            Self { state: Arc::default(), workers: Vec::new(), workspace: Workspace::default() };
        for index in 1..threads {
            let state = pool.state.clone();
            let name = format!("strata-cpu-{index}");
            pool.workers.push(thread::Builder::new().name(name).spawn(move || state.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once for each item, starting them in order.
    pub fn run(&mut self, items: usize, work: &LoopBody) {
        if items <= 1 || self.workers.is_empty() {
            return (0..items).for_each(|item| work(item, &mut self.workspace));
        }
        let state = &*self.state;
        let current = ParallelLoop { items, work };
        state.current.store((&raw const current).cast_mut().cast(), Relaxed);
        state.unfinished.0.store(items, Relaxed);
        state.unclaimed.0.store(items as isize, SeqCst);
        if state.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        state.take_items(&mut self.workspace);
        while !spin_until(|| state.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        if state.panicked.load(Relaxed) {
            state.panicked.store(false, Relaxed);
            resume_unwind(Box::new(()));
        }
    }

    /// Calls `work` for each of `rows` rows that cost about `cost` elements' work each.
    pub fn for_rows(&mut self, rows: usize, cost: usize, work: &LoopBody) {
        let batch = GRAIN.div_ceil(cost);
        self.run(rows.div_ceil(batch), &|item, workspace| {
            (item * batch..rows.min((item + 1) * batch)).for_each(|row| work(row, workspace));
        });
    }

    /// Has `work` write each row of `len` elements of an output.
    pub fn fill<T: Pod + Send>(
        &mut self,
        output: SharedSlice<T>,
        len: usize,
        cost: usize,
        work: impl Fn(usize, &mut [T], &mut Workspace) + Sync,
    ) {
        self.for_rows(output.len() / len, cost, &|row, workspace| {
            // SAFETY: each row is given out once.
            work(row, unsafe { output.part(row * len..(row + 1) * len) }, workspace);
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Panics are caught item by item, so there is none to report here.
            _ = worker.join();
        }
    }
}

impl PoolState {
    /// Runs a worker thread until the pool is dropped.
    fn serve(&self) {
        let mut workspace = Workspace::default();
        while !self.closed.load(SeqCst) {
            self.wait_for_items();
            self.take_items(&mut workspace);
        }
    }

    fn wait_for_items(&self) {
        let is_called = || self.unclaimed.0.load(SeqCst) > 0 || self.closed.load(SeqCst);
        let start = Instant::now();
        while !spin_until(is_called) {
            if start.elapsed() < IDLE_SPIN {
                thread::yield_now();
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            if !is_called() {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
            return;
        }
    }

    /// Claims and runs items until none is left.
    fn take_items(&self, workspace: &mut Workspace) {
        let mut finished = 0;
        while let left @ 1.. = self.unclaimed.0.fetch_sub(1, AcqRel) {
            // SAFETY: `run` keeps the loop alive until every claimed item is counted as finished.
            let current = unsafe { &*self.current.load(Relaxed).cast::<ParallelLoop>() };
            let item = current.items - left as usize;
            if catch_unwind(AssertUnwindSafe(|| (current.work)(item, workspace))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }
}

/// Polls `condition` up to [`SPINS`] times, and returns whether it came true.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}
