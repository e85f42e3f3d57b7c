//! The device that computes the experts which stay behind. It has a thread of its own, so that
//! the caller can feed the GPU meanwhile.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use strata_core::{Buffer, Device, Error, Launch, Result};

/// Waking a thread takes about as long as an expert does, so a wait spins for this long first.
const SPIN: Duration = Duration::from_millis(3);

pub(super) struct Helper {
    pub device: Arc<dyn Device>,
    jobs: Sender<(Job, Sender<Result<Rows>>)>,
}

pub(super) struct Job {
    pub writes: Vec<(Buffer, Vec<u8>)>,
    /// Each with its output, and the bytes of that to give back.
    pub launches: Vec<(Launch, Buffer, Vec<Range<usize>>)>,
}

/// What one launch gave.
pub(super) struct Rows {
    /// Each with its offset.
    pub runs: Vec<(usize, Vec<u8>)>,
    /// Since the job began.
    pub time: Duration,
}

impl Helper {
    pub fn new(device: Arc<dyn Device>, deadline: Duration) -> Result<Self> {
        let ((jobs, queue), own) = (channel::<(Job, Sender<_>)>(), device.clone());
        let serve = move || {
            while let Ok((job, replies)) = receive(&queue, Duration::MAX) {
                if let Err(error) = job.run(&*own, deadline, &replies) {
                    _ = replies.send(Err(error));
                }
            }
        };
        let thread = std::thread::Builder::new().name("strata-experts".into()).spawn(serve);
        thread.map_err(|error| failure(&*device, format!("cannot start a thread: {error}")))?;
        Ok(Self { device, jobs })
    }

    /// Gives one reply for each launch, in order.
    pub fn start(&self, job: Job) -> Receiver<Result<Rows>> {
        let (replies, receiver) = channel();
        // A thread that has gone drops `replies`, which the receiver reports.
        _ = self.jobs.send((job, replies));
        receiver
    }

    pub fn next(&self, replies: &Receiver<Result<Rows>>, waited: Duration) -> Result<Rows> {
        receive(replies, waited).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                Error::Timeout { device: self.device.info().to_string(), waited }
            }
            RecvTimeoutError::Disconnected => failure(&*self.device, "its thread crashed".into()),
        })?
    }
}

impl Job {
    fn run(
        self,
        device: &dyn Device,
        deadline: Duration,
        replies: &Sender<Result<Rows>>,
    ) -> Result<()> {
        let started = Instant::now();
        self.writes.iter().try_for_each(|(buffer, bytes)| device.write(buffer, 0, bytes))?;
        // Another cache stops once for launches that no read comes between.
        let together = if device.expert_cache().is_some() { self.launches.len() } else { 1 };
        for batch in self.launches.chunks(together) {
            batch.iter().try_for_each(|(launch, ..)| device.launch(launch))?;
            let reads = batch.iter().map(|(_, output, ranges)| {
                let read = |x: &Range<usize>| Ok((x.start, device.read(output, x.start, x.len())?));
                ranges.iter().map(read).collect()
            });
            for reads in reads.collect::<Result<Vec<Vec<_>>>>()? {
                let runs = reads.into_iter().map(|(at, read)| Ok((at, read.wait(deadline)?)));
                let runs = runs.collect::<Result<_>>()?;
                _ = replies.send(Ok(Rows { runs, time: started.elapsed() }));
            }
        }
        Ok(())
    }
}

fn receive<T>(receiver: &Receiver<T>, deadline: Duration) -> Result<T, RecvTimeoutError> {
    let started = Instant::now();
    while started.elapsed() < SPIN {
        match receiver.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            received => return received.map_err(|_| RecvTimeoutError::Disconnected),
        }
    }
    receiver.recv_timeout(deadline)
}

fn failure(device: &dyn Device, message: String) -> Error {
    Error::Device { device: device.info().to_string(), message }
}

/// The helper's copies of biases and norms, which are buffers of the GPU like any other.
#[derive(Default)]
pub(super) struct Mirrors {
    /// By the identity of the GPU's buffer, which is kept so that no other takes it.
    copies: HashMap<usize, [Buffer; 2]>,
    /// Kernels write these, so a copy of one is good only for the moment.
    computed: HashSet<usize>,
}

impl Mirrors {
    pub fn note_allocated(&mut self, buffer: &Buffer) {
        self.computed.remove(&buffer.handle.identity());
    }

    pub fn note_written(&mut self, buffer: &Buffer) {
        self.copies.remove(&buffer.handle.identity());
    }

    pub fn note_computed(&mut self, buffer: &Buffer) {
        self.note_written(buffer);
        self.computed.insert(buffer.handle.identity());
    }

    pub fn forget_copies(&mut self) {
        self.copies.clear();
    }

    pub fn get(
        &mut self,
        buffer: &Buffer,
        copy: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let identity = buffer.handle.identity();
        if let Some([_, known]) = self.copies.get(&identity) {
            return Ok(known.clone());
        }
        let copy = copy()?;
        if !self.computed.contains(&identity) {
            self.copies.insert(identity, [buffer.clone(), copy.clone()]);
        }
        Ok(copy)
    }
}
