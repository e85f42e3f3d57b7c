//! The fallback device, which computes the missed experts that are not streamed. It is the CPU, or
//! a second GPU's expert cache.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use strata_core::offload::DeferredRows;
use strata_core::{Buffer, Device, Error, Launch, Result};

/// Waking a thread can take milliseconds, so a wait spins for as long as a token of decoding lasts.
const SPIN: Duration = Duration::from_millis(20);

/// The fallback device with a thread of its own, so that the caller can feed the GPU meanwhile.
pub(super) struct FallbackWorker {
    pub device: Arc<dyn Device>,
    deadline: Duration,
    queue: Sender<(FallbackWork, Sender<Result<FallbackOutput>>)>,
}

/// The fallback device's work at one layer.
pub(super) struct FallbackWork {
    /// The buffers to fill first, each with its bytes.
    pub writes: Vec<(Buffer, Vec<u8>)>,
    pub launches: Vec<Launch>,
    /// The result of the last launch.
    pub output: Buffer,
    /// The byte offset of each row of `output` to read back, in rising order.
    pub offsets: Vec<usize>,
    pub row_bytes: usize,
}

/// The rows that the fallback device has computed, in runs of neighbours, and the time it took.
type FallbackOutput = (Vec<Vec<u8>>, Duration);

/// Work that the fallback device has been given.
pub(super) struct RunningWork {
    device: Arc<dyn Device>,
    deadline: Duration,
    offsets: Vec<usize>,
    row_bytes: usize,
    reply: Receiver<Result<FallbackOutput>>,
}

impl FallbackWorker {
    pub fn new(device: Arc<dyn Device>, deadline: Duration) -> Result<Self> {
        let (queue, receiver) = channel::<(FallbackWork, Sender<_>)>();
        let own = device.clone();
        let serve = move || {
            while let Ok((work, replies)) = receive(&receiver, Duration::MAX) {
                _ = replies.send(work.run(&*own, deadline));
            }
        };
        let thread = std::thread::Builder::new().name("strata-experts".into()).spawn(serve);
        thread.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
        Ok(Self { device, deadline, queue })
    }

    pub fn start(&self, work: FallbackWork) -> RunningWork {
        let (replies, reply) = channel();
        let (offsets, row_bytes) = (work.offsets.clone(), work.row_bytes);
        // A thread that has gone drops `replies`, which the receiver reports.
        _ = self.queue.send((work, replies));
        RunningWork {
            device: self.device.clone(),
            deadline: self.deadline,
            offsets,
            row_bytes,
            reply,
        }
    }
}

impl RunningWork {
    /// Returns the rows that it computes. Once they have arrived, `count` gets the time it took.
    pub fn rows(self, count: impl FnOnce(Duration) + Send + 'static) -> DeferredRows {
        let Self { device, deadline, offsets, row_bytes, reply } = self;
        let wait = move || {
            let (runs, time) = receive(&reply, deadline).map_err(|error| {
                let device = device.info().to_string();
                match error {
                    RecvTimeoutError::Timeout => Error::Timeout { device, waited: deadline },
                    RecvTimeoutError::Disconnected => {
                        Error::Device { device, message: "its thread crashed".into() }
                    }
                }
            })??;
            count(time);
            Ok(runs)
        };
        DeferredRows { offsets, row_bytes, parts: Box::new(wait) }
    }
}

impl FallbackWork {
    fn run(&self, device: &dyn Device, deadline: Duration) -> Result<FallbackOutput> {
        let started = Instant::now();
        self.writes.iter().try_for_each(|(buffer, bytes)| device.write(buffer, 0, bytes))?;
        device.launch_all(&self.launches)?;
        let runs = self.offsets.chunk_by(|a, b| a + self.row_bytes == *b);
        let reads = runs.map(|run| device.read(&self.output, run[0], run.len() * self.row_bytes));
        let runs = reads.collect::<Result<Vec<_>>>()?.into_iter().map(|read| read.wait(deadline));
        Ok((runs.collect::<Result<_>>()?, started.elapsed()))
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
