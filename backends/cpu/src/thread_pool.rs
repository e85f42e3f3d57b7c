//! Threads that share out the items of one job at a time.
//!
//! A step has hundreds of jobs of a few microseconds each, so idle threads spin before they sleep.
//! A job ends when its items are done, not when every thread has shown up: a thread that the
//! system has put aside holds nobody up unless it is in the middle of an item.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::memory::{Shared, Workspace};

/// After this many looks at a flag, a waiting thread offers its core to others.
const SPINS: usize = 256;
/// Longer than the host's work between two steps, so that decoding never has to wake a thread.
const PATIENCE: Duration = Duration::from_millis(2);
/// Fewer elements than this are not worth handing to another thread.
pub(super) const GRAIN: usize = 8192;

type Work<'a> = dyn Fn(usize, &mut Workspace) + Sync + 'a;

struct Job<'a> {
    items: usize,
    work: &'a Work<'a>,
}

/// Keeps a counter that threads fight over on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Board {
    /// Taking it from a positive value claims an item of `job`.
    unclaimed: Apart<AtomicIsize>,
    unfinished: Apart<AtomicUsize>,
    job: AtomicPtr<()>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

pub(super) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    workspace: Workspace,
}

impl Pool {
    /// The caller counts as one of the threads.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool =
            Self { board: Arc::default(), workers: Vec::new(), workspace: Workspace::default() };
        for index in 1..threads {
            let (board, name) = (pool.board.clone(), format!("strata-cpu-{index}"));
            pool.workers.push(thread::Builder::new().name(name).spawn(move || board.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once for each item, starting them in order.
    pub fn run(&mut self, items: usize, work: &Work) {
        if items <= 1 || self.workers.is_empty() {
            return (0..items).for_each(|item| work(item, &mut self.workspace));
        }
        let (board, job) = (&*self.board, Job { items, work });
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.0.store(items, Relaxed);
        board.unclaimed.0.store(items as isize, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        board.take_items(&mut self.workspace);
        while !spin_until(|| board.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        if board.panicked.load(Relaxed) {
            board.panicked.store(false, Relaxed);
            resume_unwind(Box::new(()));
        }
    }

    /// Calls `work` for each of `rows` rows that cost about `cost` elements' work each.
    pub fn for_rows(&mut self, rows: usize, cost: usize, work: &Work) {
        let batch = GRAIN.div_ceil(cost);
        self.run(rows.div_ceil(batch), &|item, workspace| {
            (item * batch..rows.min((item + 1) * batch)).for_each(|row| work(row, workspace));
        });
    }

    /// Has `work` write each row of `len` elements of an output.
    pub fn fill<T: Pod + Send>(
        &mut self,
        output: Shared<T>,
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

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Panics are caught item by item, so there is none to report here.
            _ = worker.join();
        }
    }
}

impl Board {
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
            if start.elapsed() < PATIENCE {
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

    fn take_items(&self, workspace: &mut Workspace) {
        let mut finished = 0;
        while let left @ 1.. = self.unclaimed.0.fetch_sub(1, AcqRel) {
            // SAFETY: `run` keeps the job alive until every claimed item is counted as finished.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            let item = job.items - left as usize;
            if catch_unwind(AssertUnwindSafe(|| (job.work)(item, workspace))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}
