//! What a rank other than 0 does: the calls of rank 0, in order, on its own device.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::channel;

use strata_core::{Buffer, Device, Error, Kernel, Launch, Recording, Result, Tensor};

use super::link::Link;
use super::message::{
    Answer, Call, Choice, Description, Fault, Id, Launched, Request, decode, encode,
};

pub fn serve(link: &Arc<Link>) -> crate::failure::Result {
    let (sender, messages) = channel();
    link.listen(move |message| drop(sender.send(message)));
    let (mut server, mut failure) = (Server::default(), None);
    for message in messages {
        let ((number, request), bytes): (Call, _) = decode(&message)?;
        let result = match (request, &failure) {
            (Request::Leave, _) => break,
            (_, Some(fault)) => Err(Fault::clone(fault)),
            (request, None) => server.answer(link, request, bytes).map_err(Fault::from),
        };
        let Some(number) = number else {
            failure = result.err();
            continue;
        };
        let answer: Answer = (number, result.as_ref().map(drop).map_err(Fault::clone));
        link.send(0, &encode(&answer, &result.unwrap_or_default())?);
    }
    Ok(())
}

#[derive(Default)]
struct Server {
    buffers: HashMap<Id, Buffer>,
    kernels: HashMap<Id, Kernel>,
    recordings: HashMap<Id, Recording>,
    /// The pieces so far of the weight that is on its way.
    weight: Vec<u8>,
    device: Option<Arc<dyn Device>>,
}

impl Server {
    fn answer(&mut self, link: &Link, request: Request, bytes: &[u8]) -> Result<Vec<u8>> {
        let device = match (&request, &self.device) {
            (Request::Open(choice), _) => return self.open(link, choice),
            (_, Some(device)) => device.clone(),
            (_, None) => return Err(Error::Input("no device is open".into())),
        };
        let buffer = |id| find(&self.buffers, id);
        match request {
            Request::Allocate(id, bytes) => _ = self.buffers.insert(id, device.allocate(bytes)?),
            Request::Piece => self.weight.extend_from_slice(bytes),
            Request::LoadWeight(id, spec) => {
                let weight =
                    Tensor::new(spec.dtype, &spec.shape, std::mem::take(&mut self.weight))?;
                let loaded = self.buffers.entry(id).or_insert(device.load_weight(&weight)?);
                return encode(&loaded.bytes, &[]);
            }
            Request::Write { to, offset } => device.write(&buffer(to)?, offset, bytes)?,
            Request::Copy { from, to, len } => device.copy(&buffer(from)?, &buffer(to)?, len)?,
            Request::Read { from, offset, len } => {
                return device.read(&buffer(from)?, offset, len)?.wait(link.deadline());
            }
            Request::Compile(id, task, choice) => {
                let kernel = device.compile(&task, choice)?;
                self.kernels.extend(kernel.clone().map(|kernel| (id, kernel)));
                return encode(
                    &kernel.map(|x| (x.name, x.scratch, x.rounding, x.fingerprint)),
                    &[],
                );
            }
            Request::Launch(launch) => device.launch(&self.launch(launch)?)?,
            Request::Record(id, launches) => {
                let launches = launches.into_iter().map(|launch| self.launch(launch));
                let recording = device.record(&launches.collect::<Result<Vec<_>>>()?)?;
                self.recordings.insert(id, recording);
            }
            Request::Replay(id) => device.replay(&find(&self.recordings, id)?)?,
            Request::Wait(deadline) => device.wait(deadline)?,
            Request::Free(id) => {
                drop((
                    self.buffers.remove(&id),
                    self.kernels.remove(&id),
                    self.recordings.remove(&id),
                ));
            }
            Request::Open(_) | Request::Leave => {}
        }
        Ok(Vec::new())
    }

    fn open(&mut self, link: &Link, choice: &Choice) -> Result<Vec<u8>> {
        link.set_deadline(choice.deadline);
        let device = self.device.insert(super::open(choice)?);
        let info = device.info().clone();
        let description = Description {
            backend: info.backend.into(),
            name: info.name,
            driver: info.driver,
            kind: info.kind,
            features: info.features,
            memory: info.memory,
            max_buffer: info.max_buffer,
            room: device.memory_info(),
        };
        encode(&description, &[])
    }

    fn launch(&self, (kernel, buffers): Launched) -> Result<Launch> {
        let buffers = buffers.into_iter().map(|id| find(&self.buffers, id));
        Ok(Launch {
            kernel: find(&self.kernels, kernel)?,
            buffers: buffers.collect::<Result<_>>()?,
        })
    }
}

fn find<T: Clone>(objects: &HashMap<Id, T>, id: Id) -> Result<T> {
    objects.get(&id).cloned().ok_or_else(|| Error::Input(format!("this rank has no object {id}")))
}
