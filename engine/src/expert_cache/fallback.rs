//! The fallback device, which computes the missed experts that are not streamed. It is the CPU, or
//! a second GPU's expert cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use strata_core::{Buffer, Device, Error, Launch, Result};

/// Waking a thread takes about as long as an expert does, so a wait spins for this long first.
const SPIN: Duration = Duration::from_millis(3);

/// The fallback device with a thread of its own, so that the caller can feed the GPU meanwhile.
pub(super) struct FallbackWorker {
    pub device: Arc<dyn Device>,
    queue: Sender<(FallbackWork, Sender<Result<FallbackOutput>>)>,
}

/// The fallback device's work at one layer.
pub(super) struct FallbackWork {
    /// The buffers to fill first, each with its bytes.
    pub writes: Vec<(Buffer, Vec<u8>)>,
    pub launches: Vec<Launch>,
    /// The result of the last launch.
    pub output: Buffer,
    /// The byte ranges of `output` to read back.
    pub ranges: Vec<Range<usize>>,
}

/// The rows that the fallback device has computed.
pub(super) struct FallbackOutput {
    /// The runs of neighbouring rows, each with its byte offset.
    pub runs: Vec<(usize, Vec<u8>)>,
    /// The time since the work began.
    pub time: Duration,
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
        Ok(Self { device, queue })
    }

    /// Starts the work, and returns the channel that gets its result.
    pub fn start(&self, work: FallbackWork) -> Receiver<Result<FallbackOutput>> {
        let (replies, receiver) = channel();
        // A thread that has gone drops `replies`, which the receiver reports.
        _ = self.queue.send((work, replies));
        receiver
    }

    /// Waits up to `waited` for the result.
    pub fn finish(
        &self,
        replies: &Receiver<Result<FallbackOutput>>,
        waited: Duration,
    ) -> Result<FallbackOutput> {
        receive(replies, waited).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                Error::Timeout { device: self.device.info().to_string(), waited }
            }
            RecvTimeoutError::Disconnected => Error::Device {
                device: self.device.info().to_string(),
                message: "its thread crashed".into(),
            },
        })?
    }
}

impl FallbackWork {
    fn run(&self, device: &dyn Device, deadline: Duration) -> Result<FallbackOutput> {
        let started = Instant::now();
        self.writes.iter().try_for_each(|(buffer, bytes)| device.write(buffer, 0, bytes))?;
        device.launch_all(&self.launches)?;
        let read = |x: &Range<usize>| Ok((x.start, device.read(&self.output, x.start, x.len())?));
        let reads = self.ranges.iter().map(read).collect::<Result<Vec<_>>>()?;
        let runs = reads.into_iter().map(|(at, read)| Ok((at, read.wait(deadline)?)));
        Ok(FallbackOutput { runs: runs.collect::<Result<_>>()?, time: started.elapsed() })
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
