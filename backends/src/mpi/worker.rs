//! What a rank other than 0 does: the calls of rank 0, in order, on its own device.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::channel;

use strata_core::{Buffer, Device, Error, Kernel, Launch, Recording, Result, Tensor};

use super::link::Link;
use super::message::{
    DeviceCall, ObjectId, OpenRequest, RemoteError, RemoteInfo, RemoteLaunch, RpcRequest,
    RpcResponse, decode, encode,
};
use crate::Selection;

/// Carries out calls until rank 0 says to stop.
pub fn serve(link: &Arc<Link>) -> Result<()> {
    let (sender, messages) = channel();
    link.listen(move |message| drop(sender.send(message)))?;
    let mut worker = RankWorker::default();
    // A call without a response cannot report its failure, so the later calls do.
    let mut failure = None;
    for message in messages {
        let ((number, request), bytes): (RpcRequest, _) = decode(&message)?;
        let result = match (request, &failure) {
            (DeviceCall::Stop, _) => break,
            (_, Some(error)) => Err(RemoteError::clone(error)),
            (request, None) => worker.execute(link, request, bytes).map_err(RemoteError::from),
        };
        let Some(number) = number else {
            failure = result.err();
            continue;
        };
        let response: RpcResponse = (number, result.as_ref().map(drop).map_err(RemoteError::clone));
        link.send(0, &encode(&response, &result.unwrap_or_default())?);
    }
    Ok(())
}

/// Opens a device of this process.
pub fn open_local(request: &OpenRequest) -> Result<Arc<dyn Device>> {
    let mut selection =
        Selection::parse(request.backend.as_deref(), Some(&request.device), request.threads)?;
    selection.deadline = Some(request.deadline);
    crate::open(selection)
}

/// This rank's device, and the objects that rank 0 has made on it.
#[derive(Default)]
struct RankWorker {
    buffers: HashMap<ObjectId, Buffer>,
    kernels: HashMap<ObjectId, Kernel>,
    recordings: HashMap<ObjectId, Recording>,
    /// The chunks so far of the weight that is being sent.
    weight: Vec<u8>,
    device: Option<Arc<dyn Device>>,
}

impl RankWorker {
    /// Carries out one call, and returns the raw bytes of its response.
    fn execute(&mut self, link: &Link, request: DeviceCall, bytes: &[u8]) -> Result<Vec<u8>> {
        let device = match (&request, &self.device) {
            (DeviceCall::Open(request), _) => return self.open(link, request),
            (_, Some(device)) => device.clone(),
            (_, None) => return Err(Error::Internal("no device is open".into())),
        };
        let buffer = |id| find(&self.buffers, id);
        match request {
            DeviceCall::Allocate(id, bytes) => _ = self.buffers.insert(id, device.allocate(bytes)?),
            DeviceCall::WeightChunk => self.weight.extend_from_slice(bytes),
            DeviceCall::LoadWeight(id, spec) => {
                let weight =
                    Tensor::new(spec.dtype, &spec.shape, std::mem::take(&mut self.weight))?;
                let loaded = self.buffers.entry(id).or_insert(device.load_weight(&weight)?);
                return encode(&loaded.bytes, &[]);
            }
            DeviceCall::Write { to, offset } => device.write(&buffer(to)?, offset, bytes)?,
            DeviceCall::Copy { from, to, len } => device.copy(&buffer(from)?, &buffer(to)?, len)?,
            DeviceCall::Read { from, offset, len } => {
                return device.read(&buffer(from)?, offset, len)?.wait(link.deadline());
            }
            DeviceCall::Compile(id, task, choice) => {
                let kernel = device.compile(&task, choice)?;
                self.kernels.extend(kernel.clone().map(|kernel| (id, kernel)));
                return encode(
                    &kernel.map(|x| (x.name, x.scratch, x.rounding, x.fingerprint)),
                    &[],
                );
            }
            DeviceCall::Launch(launch) => device.launch(&self.launch(launch)?)?,
            DeviceCall::Record(id, launches) => {
                let launches = launches.into_iter().map(|launch| self.launch(launch));
                let recording = device.record(&launches.collect::<Result<Vec<_>>>()?)?;
                self.recordings.insert(id, recording);
            }
            DeviceCall::Replay(id) => device.replay(&find(&self.recordings, id)?)?,
            DeviceCall::Wait(deadline) => device.wait(deadline)?,
            DeviceCall::Free(id) => {
                drop((
                    self.buffers.remove(&id),
                    self.kernels.remove(&id),
                    self.recordings.remove(&id),
                ));
            }
            DeviceCall::Open(_) | DeviceCall::Stop => {}
        }
        Ok(Vec::new())
    }

    fn open(&mut self, link: &Link, request: &OpenRequest) -> Result<Vec<u8>> {
        link.set_deadline(request.deadline);
        let device = self.device.insert(open_local(request)?);
        let info = device.info().clone();
        let remote_info = RemoteInfo {
            backend: info.backend.into(),
            name: info.name,
            driver: info.driver,
            kind: info.kind,
            features: info.features,
            memory: info.memory,
            max_buffer: info.max_buffer,
            memory_info: device.memory_info(),
            driver_limits: device.driver_limits(),
        };
        encode(&remote_info, &[])
    }

    fn launch(&self, (kernel, buffers): RemoteLaunch) -> Result<Launch> {
        let buffers = buffers.into_iter().map(|id| find(&self.buffers, id));
        Ok(Launch {
            host_step: None,
            kernel: find(&self.kernels, kernel)?,
            buffers: buffers.collect::<Result<_>>()?,
        })
    }
}

fn find<T: Clone>(objects: &HashMap<ObjectId, T>, id: ObjectId) -> Result<T> {
    objects
        .get(&id)
        .cloned()
        .ok_or_else(|| Error::Internal(format!("this rank has no object {id}")))
}
