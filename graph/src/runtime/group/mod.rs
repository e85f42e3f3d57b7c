//! Presents several devices as one, so that programs, the gate and the engine need not count them.
//!
//! Each buffer and kernel of a [`Group`] remembers its member, and each call is passed to that
//! member's thread through [`queue`]. The group itself runs the transfers between members. A
//! session uses [`GroupMember`] to allocate and compile on a particular one.

mod expert_caches;
mod joined_read;
mod peer;
mod queue;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use joined_read::JoinedRead;
use queue::Queues;

use crate::offload::ExpertCacheControl;
use crate::task::Task;
use crate::{
    Buffer, Device, DeviceInfo, Error, Handle, Kernel, Launch, Readback, Recording, Result, Tensor,
};

/// Devices of any backends, each with a thread and a queue of its own. A [`crate::Session`] splits
/// its graph among them. Calls take effect as if in order, but members run side by side wherever
/// no transfer joins them. The first failure of a member ends all work.
pub struct Group {
    info: DeviceInfo,
    queues: Queues,
}

/// A buffer of the group: a member's buffer, with that member's index.
struct MemberBuffer {
    member: usize,
    buffer: Buffer,
}

/// A kernel of the group: a member's kernel, or a transfer between two members.
enum GroupKernel {
    OnMember { member: usize, kernel: Kernel },
    Transfer { len: usize, may_be_direct: bool },
}

/// A step of a list of launches. A segment is all of a member's launches between two of its
/// transfers, or a recording of them.
enum GroupStep<T> {
    Segment { member: usize, work: T },
    Transfer(Launch),
}

/// Returns the device as a group, if it is one.
fn as_group(device: &dyn Device) -> Option<&Group> {
    (device as &dyn Any).downcast_ref()
}

/// Returns the members of a group, or else the device itself.
pub fn members(device: &Arc<dyn Device>) -> &[Arc<dyn Device>] {
    as_group(&**device).map_or(std::slice::from_ref(device), |group| &group.queues.shared.members)
}

impl Group {
    pub const MAX_MEMBERS: usize = 64;

    /// Joins devices into a group. A single device is returned as it is. `deadline` is the longest
    /// that a member waits for another.
    pub fn of(devices: Vec<Arc<dyn Device>>, deadline: Duration) -> Result<Arc<dyn Device>> {
        if let [device] = &devices[..] {
            return Ok(device.clone());
        }
        let devices = Vec::from_iter(devices.iter().flat_map(members).cloned());
        if !(1..=Self::MAX_MEMBERS).contains(&devices.len()) {
            let count = devices.len();
            let most = Self::MAX_MEMBERS;
            return Err(Error::Input(format!("a split takes 1 to {most} devices, not {count}")));
        }
        let info = describe(&Vec::from_iter(devices.iter().map(|device| device.info())));
        Ok(Arc::new(Self { info, queues: Queues::start(devices, deadline)? }))
    }

    /// Calls a member directly, bypassing its queue, and puts the member's name in any error.
    fn on<T>(&self, member: usize, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        let shared = &self.queues.shared;
        call(&*shared.members[member]).map_err(|error| shared.name_member(member, error))
    }

    /// Divides launches into transfers and the members' segments.
    fn steps(&self, launches: &[Launch]) -> Result<Vec<GroupStep<Vec<Launch>>>> {
        let mut open: Vec<Vec<Launch>> = vec![Vec::new(); self.queues.shared.members.len()];
        let close = |member: usize, open: &mut [Vec<Launch>]| {
            let work = std::mem::take(&mut open[member]);
            (!work.is_empty()).then_some(GroupStep::Segment { member, work })
        };
        let mut steps = Vec::new();
        for launch in launches {
            if let GroupKernel::OnMember { member, kernel } = launch.kernel.handle.get()? {
                open[*member].push(member_launch(kernel, launch)?);
                continue;
            }
            for buffer in &launch.buffers {
                steps.extend(close(member_buffer(buffer)?.0, &mut open));
            }
            steps.push(GroupStep::Transfer(launch.clone()));
        }
        steps.extend((0..open.len()).filter_map(|member| close(member, &mut open)));
        Ok(steps)
    }

    /// Copies between any two buffers: directly if that is allowed and possible, or else through
    /// the host.
    fn transfer(&self, from: &Buffer, to: &Buffer, len: usize, may_be_direct: bool) -> Result<()> {
        let (source, from) = member_buffer(from)?;
        let (target, to) = member_buffer(to)?;
        let queues = &self.queues;
        if source == target {
            return queues.submit(source, move |device| device.copy(&from, &to, len));
        }
        if may_be_direct && queues.may_copy_from_peer(target, &from) {
            return queues.copy_from_peer((source, from), (target, to), len);
        }
        let read = queues.request(source, move |device| device.read(&from, 0, len))?;
        let bytes = move || read.read_by(target);
        queues.submit(target, move |device| device.write_on_arrival(&to, Box::new(bytes)))
    }
}

impl Device for Group {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn expert_cache(&self) -> Option<&dyn ExpertCacheControl> {
        self.queues.expert_caches().next().and(Some(&self.queues))
    }

    /// Allocates on the first member, which also gets weights and kernels that no session places.
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        GroupMember(self, 0).allocate(bytes)
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        GroupMember(self, 0).load_weight(weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (member, to) = member_buffer(to)?;
        let bytes = bytes.to_vec();
        self.queues.submit(member, move |device| device.write(&to, offset, &bytes))
    }

    /// Copies through the host, because the gate checks only the direct copies of a plan.
    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.transfer(from, to, len, false)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        let (member, from) = member_buffer(from)?;
        Ok(Box::new(self.queues.request(member, move |device| device.read(&from, offset, len))?))
    }

    fn read_parts(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Box<dyn Readback>> {
        Ok(Box::new(JoinedRead::queue(&self.queues, parts)?))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        GroupMember(self, 0).compile(task, choice)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        match (launch.kernel.handle.get::<GroupKernel>()?, &launch.buffers[..]) {
            (&GroupKernel::OnMember { member, ref kernel }, _) => {
                let launch = member_launch(kernel, launch)?;
                self.queues.submit(member, move |device| device.launch(&launch))
            }
            (&GroupKernel::Transfer { len, may_be_direct }, [from, to]) => {
                self.transfer(from, to, len, may_be_direct)
            }
            _ => Err(Error::Input("a transfer takes two buffers".into())),
        }
    }

    fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        self.steps(launches)?.into_iter().try_for_each(|step| match step {
            GroupStep::Segment { member, work } => {
                self.queues.submit(member, move |device| device.launch_all(&work))
            }
            GroupStep::Transfer(launch) => self.launch(&launch),
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let steps = self.steps(launches)?.into_iter().map(|step| match step {
            GroupStep::Segment { member, work } => {
                Ok(GroupStep::Segment { member, work: self.on(member, |x| x.record(&work))? })
            }
            GroupStep::Transfer(launch) => Ok(GroupStep::Transfer(launch)),
        });
        Ok(Recording(Handle::new(steps.collect::<Result<Vec<_>>>()?)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<GroupStep<Recording>>>()?.iter().try_for_each(|step| match step {
            GroupStep::Segment { member, work } => {
                let recording = work.clone();
                self.queues.submit(*member, move |device| device.replay(&recording))
            }
            GroupStep::Transfer(launch) => self.launch(launch),
        })
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        self.queues.wait(deadline)
    }
}

/// One of the [`members`] of a device, by index. The buffers and kernels that it makes are for use
/// with that device as a whole.
#[derive(Clone, Copy)]
pub(crate) struct GroupMember<'a>(pub &'a dyn Device, pub usize);

impl<'a> GroupMember<'a> {
    pub fn device(self) -> &'a dyn Device {
        as_group(self.0).map_or(self.0, |x| &*x.queues.shared.members[self.1])
    }

    pub fn name(self) -> String {
        as_group(self.0).map_or_else(|| self.0.info().to_string(), |x| x.queues.shared.name(self.1))
    }

    pub fn max_buffer(self) -> usize {
        self.device().info().max_buffer
    }

    pub fn allocate(self, bytes: usize) -> Result<Buffer> {
        self.buffer(|device| device.allocate(bytes))
    }

    pub fn allocate_in_ram(self, bytes: usize) -> Result<Buffer> {
        self.buffer(|device| device.allocate_in_ram(bytes))
    }

    pub fn load_weight(self, weight: &Tensor) -> Result<Buffer> {
        self.buffer(|device| device.load_weight(weight))
    }

    /// Compiles a task on this member. A transfer's first kernel is direct where the driver offers
    /// that, and its second always goes through the host.
    pub fn compile(self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let Some(group) = as_group(self.0) else { return self.0.compile(task, choice) };
        if task.is_transfer() {
            let compiled =
                GroupKernel::Transfer { len: task.spec(0).bytes(), may_be_direct: choice == 0 };
            let name = ["transfer", "transfer through the host"].get(choice);
            return Ok(name.map(|name| Kernel::named(name, Handle::new(compiled))));
        }
        Ok(group.on(self.1, |device| device.compile(task, choice))?.map(|kernel| Kernel {
            handle: Handle::new(GroupKernel::OnMember { member: self.1, kernel: kernel.clone() }),
            ..kernel
        }))
    }

    fn buffer(self, make: impl FnOnce(&dyn Device) -> Result<Buffer>) -> Result<Buffer> {
        let Some(group) = as_group(self.0) else { return make(self.0) };
        let buffer = group.on(self.1, make)?;
        Ok(Buffer {
            bytes: buffer.bytes,
            handle: Handle::new(MemberBuffer { member: self.1, buffer }),
        })
    }
}

fn member_buffer(buffer: &Buffer) -> Result<(usize, Buffer)> {
    let MemberBuffer { member, buffer } = buffer.handle.get()?;
    Ok((*member, buffer.clone()))
}

fn member_launch(kernel: &Kernel, launch: &Launch) -> Result<Launch> {
    let own = |buffer: &Buffer| member_buffer(buffer).map(|(_, own)| own);
    Ok(Launch {
        kernel: kernel.clone(),
        buffers: launch.buffers.iter().map(own).collect::<Result<_>>()?,
        host_step: launch.host_step.as_ref().map(|step| step.try_map(own)).transpose()?,
    })
}

/// Describes a group, which takes the backend and the kind of its first member.
fn describe(members: &[&DeviceInfo]) -> DeviceInfo {
    let joined = |word: &dyn Fn(&DeviceInfo) -> String| {
        Vec::from_iter(members.iter().map(|member| word(member))).join(" + ")
    };
    let is_mixed = members.iter().any(|member| member.backend != members[0].backend);
    let name = |x: &DeviceInfo| {
        if is_mixed { format!("{} by {}", x.name, x.backend) } else { x.name.clone() }
    };
    let mut features = Vec::from_iter(members.iter().flat_map(|member| member.features.clone()));
    features.sort();
    features.dedup();
    DeviceInfo {
        name: joined(&name),
        driver: joined(&|member| member.driver.clone()),
        features,
        memory: members.iter().map(|member| member.memory).sum(),
        max_buffer: members.iter().map(|member| member.max_buffer).fold(usize::MAX, usize::min),
        ..members[0].clone()
    }
}
