//! Another rank's device, as rank 0 sees it.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use strata_backends::Backend;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, Handle, Kernel, Launch, MemoryInfo, Readback, Recording, Result,
    Tensor,
};

use super::link::{Link, MAX_BYTES};
use super::message::{
    Answer, Choice, Compiled, Description, Fault, Id, Launched, Request, decode, encode,
};

const PIECE_BYTES: usize = 16 << 20;

type Reply = Result<Vec<u8>, Fault>;

/// Matches answers with the calls that wait for them.
pub struct Caller {
    pub link: Arc<Link>,
    numbers: AtomicU64,
    waiting: Mutex<HashMap<u64, Sender<Reply>>>,
}

impl Caller {
    pub fn start(link: &Arc<Link>) -> Arc<Self> {
        let (numbers, waiting) = Default::default();
        let caller = Arc::new(Self { link: link.clone(), numbers, waiting });
        let listener = caller.clone();
        link.listen(move |message| match decode::<Answer>(&message) {
            Ok(((number, result), bytes)) => {
                let waiter = lock(&listener.waiting).remove(&number);
                waiter.inspect(|waiter| drop(waiter.send(result.map(|()| bytes.to_vec()))));
            }
            Err(error) => lock(&listener.waiting)
                .drain()
                .for_each(|x| drop(x.1.send(Err(error.clone().into())))),
        });
        caller
    }

    pub fn dismiss(self: &Arc<Self>) {
        let ranks = self.link.peers().map(|rank| Rank { caller: self.clone(), rank });
        ranks.for_each(|rank| drop(rank.tell(Request::Leave, &[])));
    }
}

#[derive(Clone)]
struct Rank {
    caller: Arc<Caller>,
    rank: usize,
}

impl Rank {
    /// If it fails, so does the next call that has an answer.
    fn tell(&self, request: Request, bytes: &[u8]) -> Result<()> {
        self.caller.link.send(self.rank, &encode(&(None::<u64>, request), bytes)?);
        Ok(())
    }

    fn ask_later(&self, request: Request) -> Result<Expected> {
        let (number, (sender, answer)) = (self.caller.numbers.fetch_add(1, Relaxed), channel());
        lock(&self.caller.waiting).insert(number, sender);
        self.caller.link.send(self.rank, &encode(&(Some(number), request), &[])?);
        Ok(Expected { answer, from: self.caller.link.name(self.rank) })
    }

    fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let bytes = Box::new(self.ask_later(request)?).wait(self.caller.link.deadline())?;
        Ok(decode(&bytes)?.0)
    }

    /// Has the rank make an object, which it keeps for as long as the handle lives.
    fn make<T: DeserializeOwned>(
        &self,
        request: impl FnOnce(Id) -> Request,
    ) -> Result<(Handle, T)> {
        let object = Object { id: self.caller.numbers.fetch_add(1, Relaxed), rank: self.clone() };
        let made = self.ask(request(object.id))?;
        Ok((Handle::new(object), made))
    }
}

struct Object {
    id: Id,
    rank: Rank,
}

impl Drop for Object {
    fn drop(&mut self) {
        _ = self.rank.tell(Request::Free(self.id), &[]);
    }
}

struct Expected {
    answer: Receiver<Reply>,
    from: String,
}

impl Readback for Expected {
    fn wait(self: Box<Self>, waited: Duration) -> Result<Vec<u8>> {
        let reply = self.answer.recv_timeout(waited).unwrap_or(Err(Fault::Timeout(waited)));
        reply.map_err(|fault| fault.of(self.from))
    }
}

pub struct Remote {
    rank: Rank,
    info: DeviceInfo,
    room: MemoryInfo,
    /// By task and choice, since layers are alike.
    kernels: Mutex<HashMap<Vec<u8>, Option<Kernel>>>,
    /// Held while the pieces of one weight are sent.
    loading: Mutex<()>,
}

impl Remote {
    pub fn open(caller: &Arc<Caller>, rank: usize, choice: Choice) -> Result<Self> {
        let (place, rank) = (caller.link.name(rank), Rank { caller: caller.clone(), rank });
        let found: Description = rank.ask(Request::Open(choice))?;
        let info = DeviceInfo {
            backend: found.backend.parse::<Backend>()?.name(),
            name: format!("{} of {place}", found.name),
            driver: found.driver,
            kind: found.kind,
            features: found.features,
            memory: found.memory,
            max_buffer: found.max_buffer.min(MAX_BYTES),
        };
        Ok(Self {
            rank,
            info,
            room: MemoryInfo { is_remote: true, ..found.room },
            kernels: Mutex::default(),
            loading: Mutex::default(),
        })
    }
}

impl Device for Remote {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        self.room
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let (handle, ()) = self.rank.make(|id| Request::Allocate(id, bytes))?;
        Ok(Buffer { handle, bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        let _loading = lock(&self.loading);
        let bytes = weight.read();
        let mut pieces = bytes.chunks(PIECE_BYTES);
        pieces.try_for_each(|piece| self.rank.tell(Request::Piece, piece))?;
        weight.release();
        let (handle, bytes) =
            self.rank.make(|id| Request::LoadWeight(id, weight.spec().clone()))?;
        Ok(Buffer { handle, bytes })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.rank.tell(Request::Write { to: id(&to.handle)?, offset }, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.rank.tell(Request::Copy { from: id(&from.handle)?, to: id(&to.handle)?, len }, &[])
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        Ok(Box::new(self.rank.ask_later(Request::Read { from: id(&from.handle)?, offset, len })?))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        // The rank compiles one at a time, and waiting here does not count against the deadline.
        let (key, mut kernels) = (encode(&(task, choice), &[])?, lock(&self.kernels));
        if let Some(known) = kernels.get(&key) {
            return Ok(known.clone());
        }
        let request = |id| Request::Compile(id, task.clone().into(), choice);
        let (handle, compiled): (_, Option<Compiled>) = self.rank.make(request)?;
        let kernel = compiled.map(|(name, scratch, rounding, fingerprint)| Kernel {
            handle,
            name,
            scratch,
            rounding,
            fingerprint,
        });
        Ok(kernels.entry(key).or_insert(kernel).clone())
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.rank.tell(Request::Launch(launched(launch)?), &[])
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let launches = launches.iter().map(launched).collect::<Result<_>>()?;
        let (handle, ()) = self.rank.make(|id| Request::Record(id, launches))?;
        Ok(Recording(handle))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.rank.tell(Request::Replay(id(&recording.0)?), &[])
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        Box::new(self.rank.ask_later(Request::Wait(deadline))?).wait(deadline).map(drop)
    }
}

fn id(handle: &Handle) -> Result<Id> {
    Ok(handle.get::<Object>()?.id)
}

fn launched(launch: &Launch) -> Result<Launched> {
    let buffers = launch.buffers.iter().map(|buffer| id(&buffer.handle));
    Ok((id(&launch.kernel.handle)?, buffers.collect::<Result<_>>()?))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
