//! Another rank's device, as rank 0 sees it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, DriverLimits, Handle, Kernel, Launch, MemoryInfo, Readback,
    Recording, Result, Tensor,
};

use super::link::{Link, MAX_BYTES};
use super::message::{
    DeviceCall, ObjectId, OpenRequest, RemoteError, RemoteInfo, RemoteKernel, RemoteLaunch,
    RpcResponse, decode, encode,
};
use crate::Backend;

const WEIGHT_CHUNK_BYTES: usize = 16 << 20;

/// The raw bytes that a call returns, or its error.
type CallResult = Result<Vec<u8>, RemoteError>;

/// Rank 0's end of the link, which matches each response with the call that waits for it.
pub struct RpcClient {
    link: Arc<Link>,
    /// The next number for a call or an object.
    next_id: AtomicU64,
    waiting: Mutex<HashMap<u64, Sender<CallResult>>>,
}

impl RpcClient {
    /// Starts to listen for responses. One that cannot be decoded fails every call that waits.
    pub fn start(link: &Arc<Link>) -> Result<Arc<Self>> {
        let client =
            Arc::new(Self { link: link.clone(), next_id: 0.into(), waiting: Mutex::default() });
        let listener = client.clone();
        link.listen(move |message| match decode::<RpcResponse>(&message) {
            Ok(((number, result), bytes)) => {
                let waiter = listener.waiting.lock().remove(&number);
                waiter.inspect(|waiter| drop(waiter.send(result.map(|()| bytes.to_vec()))));
            }
            Err(error) => {
                for (_, waiter) in listener.waiting.lock().drain() {
                    _ = waiter.send(Err(error.clone().into()));
                }
            }
        })?;
        Ok(client)
    }

    /// Has every other rank return from serving.
    pub fn stop_workers(self: &Arc<Self>) {
        let ranks = self.link.peers().map(|rank| RankClient { client: self.clone(), rank });
        ranks.for_each(|rank| drop(rank.send(DeviceCall::Stop, &[])));
    }
}

/// The client for the calls to one rank.
#[derive(Clone)]
struct RankClient {
    client: Arc<RpcClient>,
    rank: usize,
}

impl RankClient {
    /// Sends a call that has no response. If it fails there, so does every later call.
    fn send(&self, request: DeviceCall, bytes: &[u8]) -> Result<()> {
        self.client.link.send(self.rank, &encode(&(None::<u64>, request), bytes)?);
        Ok(())
    }

    /// Sends a call, and returns without waiting for its response.
    fn start_call(&self, request: DeviceCall) -> Result<PendingResponse> {
        let number = self.client.next_id.fetch_add(1, Relaxed);
        let (sender, response) = channel();
        self.client.waiting.lock().insert(number, sender);
        self.client.link.send(self.rank, &encode(&(Some(number), request), &[])?);
        Ok(PendingResponse { response, from: self.client.link.name(self.rank) })
    }

    /// Sends a call, and waits for the value that it returns.
    fn call<T: DeserializeOwned>(&self, request: DeviceCall) -> Result<T> {
        let bytes = Box::new(self.start_call(request)?).wait(self.client.link.deadline())?;
        Ok(decode(&bytes)?.0)
    }

    /// Has the rank create an object, which it keeps for as long as the handle lives.
    fn create<T: DeserializeOwned>(
        &self,
        request: impl FnOnce(ObjectId) -> DeviceCall,
    ) -> Result<(Handle, T)> {
        let object =
            RemoteObject { id: self.client.next_id.fetch_add(1, Relaxed), rank: self.clone() };
        let made = self.call(request(object.id))?;
        Ok((Handle::new(object), made))
    }
}

/// A buffer, a kernel or a recording on another rank, which is freed there when this is dropped.
struct RemoteObject {
    id: ObjectId,
    rank: RankClient,
}

impl Drop for RemoteObject {
    fn drop(&mut self) {
        _ = self.rank.send(DeviceCall::Free(self.id), &[]);
    }
}

/// A response that has not arrived yet.
struct PendingResponse {
    response: Receiver<CallResult>,
    from: String,
}

impl Readback for PendingResponse {
    fn wait(self: Box<Self>, waited: Duration) -> Result<Vec<u8>> {
        let reply = self.response.recv_timeout(waited).unwrap_or(Err(RemoteError::Timeout(waited)));
        reply.map_err(|error| error.into_error(self.from))
    }
}

/// A [`Device`] that forwards each call to another rank.
pub struct RemoteDevice {
    rank: RankClient,
    info: DeviceInfo,
    memory_info: MemoryInfo,
    driver_limits: DriverLimits,
    /// The kernels compiled so far, by encoded task and index. Layers are alike, so most repeat.
    kernels: Mutex<HashMap<Vec<u8>, Option<Kernel>>>,
    /// A lock that keeps the chunks of two weights from mixing.
    loading: Mutex<()>,
}

impl RemoteDevice {
    /// Has `rank` open a device, and waits for its description.
    pub fn open(client: &Arc<RpcClient>, rank: usize, request: OpenRequest) -> Result<Self> {
        let place = client.link.name(rank);
        let rank = RankClient { client: client.clone(), rank };
        let found: RemoteInfo = rank.call(DeviceCall::Open(request))?;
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
            memory_info: MemoryInfo { is_remote: true, can_bind_ram: false, ..found.memory_info },
            driver_limits: found.driver_limits,
            kernels: Mutex::default(),
            loading: Mutex::default(),
        })
    }
}

impl Device for RemoteDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory_info(&self) -> MemoryInfo {
        self.memory_info
    }

    fn driver_limits(&self) -> DriverLimits {
        self.driver_limits
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let (handle, ()) = self.rank.create(|id| DeviceCall::Allocate(id, bytes))?;
        Ok(Buffer { handle, bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        let _loading = self.loading.lock();
        let bytes = weight.read();
        let mut chunks = bytes.chunks(WEIGHT_CHUNK_BYTES);
        chunks.try_for_each(|chunk| self.rank.send(DeviceCall::WeightChunk, chunk))?;
        weight.release();
        let (handle, bytes) =
            self.rank.create(|id| DeviceCall::LoadWeight(id, weight.spec().clone()))?;
        Ok(Buffer { handle, bytes })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.rank.send(DeviceCall::Write { to: id(&to.handle)?, offset }, bytes)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.rank.send(DeviceCall::Copy { from: id(&from.handle)?, to: id(&to.handle)?, len }, &[])
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        Ok(Box::new(self.rank.start_call(DeviceCall::Read {
            from: id(&from.handle)?,
            offset,
            len,
        })?))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let key = encode(&(task, choice), &[])?;
        // The rank compiles one at a time, and waiting here does not count against the deadline.
        let mut kernels = self.kernels.lock();
        if let Some(known) = kernels.get(&key) {
            return Ok(known.clone());
        }
        let request = |id| DeviceCall::Compile(id, task.clone().into(), choice);
        let (handle, compiled): (_, Option<RemoteKernel>) = self.rank.create(request)?;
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
        self.rank.send(DeviceCall::Launch(remote_launch(launch)?), &[])
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let launches = launches.iter().map(remote_launch).collect::<Result<_>>()?;
        let (handle, ()) = self.rank.create(|id| DeviceCall::Record(id, launches))?;
        Ok(Recording(handle))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.rank.send(DeviceCall::Replay(id(&recording.0)?), &[])
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        Box::new(self.rank.start_call(DeviceCall::Wait(deadline))?).wait(deadline).map(drop)
    }
}

fn id(handle: &Handle) -> Result<ObjectId> {
    Ok(handle.get::<RemoteObject>()?.id)
}

fn remote_launch(launch: &Launch) -> Result<RemoteLaunch> {
    let buffers = launch.buffers.iter().map(|buffer| id(&buffer.handle));
    Ok((id(&launch.kernel.handle)?, buffers.collect::<Result<_>>()?))
}
