//! The encoding of work into Vulkan's command buffers, with the barriers that keep it in order.

#![allow(unsafe_code)]

use std::sync::Arc;

use ash::vk::{self, AccessFlags, PipelineStageFlags as Stages};
use parking_lot::Mutex;
use strata_core::{Error, Result};
use wgpu::BufferUsages;

use super::device::{MAIN_FAMILY, RawDevice, raw_buffer};
use super::hazards::{Access, Hazards};
use super::pipeline::Bound;
use crate::wgpu::api::{Command, Region};

/// The most bytes that Vulkan writes from a command buffer in one command.
const MAX_UPDATE: usize = 64 << 10;

/// One piece of work for a queue. It keeps its buffers alive.
#[derive(Clone)]
pub enum Work {
    Command(Command),
    Clear(wgpu::Buffer),
    /// Bytes that travel in the command buffer, and the offset to which they go.
    Write(wgpu::Buffer, usize, Arc<[u8]>),
}

/// The command buffers of one queue family.
pub struct CommandPool {
    pub device: Arc<RawDevice>,
    /// The pool, and its buffers that nothing uses. Encoding needs the lock too.
    state: Mutex<(vk::CommandPool, Vec<vk::CommandBuffer>)>,
    /// The stages that the family has, and all that they do to buffers.
    scope: (Stages, AccessFlags),
}

/// A command buffer with the work that it holds. It must not be dropped while a queue runs it.
pub struct Encoded {
    pool: Arc<CommandPool>,
    pub commands: vk::CommandBuffer,
    _work: Vec<Work>,
}

impl CommandPool {
    pub fn new(device: Arc<RawDevice>, family: u32) -> Result<Arc<Self>> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family);
        // SAFETY: the device was opened with a queue of this family.
        let pool = unsafe { device.raw.create_command_pool(&info, None) };
        let pool = pool.map_err(|error| device.error(error, "opening a queue"))?;
        let mut scope =
            (Stages::TRANSFER, AccessFlags::TRANSFER_READ | AccessFlags::TRANSFER_WRITE);
        if family == MAIN_FAMILY {
            scope.0 |= Stages::COMPUTE_SHADER;
            scope.1 |= AccessFlags::SHADER_READ | AccessFlags::SHADER_WRITE;
            scope.1 |= AccessFlags::UNIFORM_READ;
        }
        Ok(Arc::new(Self { device, state: Mutex::new((pool, Vec::new())), scope }))
    }

    /// Encodes work, which runs after all that comes before it on its queue.
    pub fn encode(
        self: &Arc<Self>,
        work: Vec<Work>,
        usage: vk::CommandBufferUsageFlags,
    ) -> Result<Encoded> {
        let raw = &self.device.raw;
        let failed = |error| self.device.error(error, "encoding work");
        let (pool, spare) = &mut *self.state.lock();
        let one =
            vk::CommandBufferAllocateInfo::default().command_pool(*pool).command_buffer_count(1);
        let commands = match spare.pop() {
            Some(commands) => commands,
            // SAFETY: the pool is locked.
            None => unsafe { raw.allocate_command_buffers(&one) }.map_err(failed)?[0],
        };
        let begin = vk::CommandBufferBeginInfo::default().flags(usage);
        // SAFETY: the pool is locked, and a spare buffer has ended, so beginning it resets it.
        unsafe { raw.begin_command_buffer(commands, &begin) }.map_err(failed)?;
        let mut encoder = Encoder { pool: self, commands, hazards: Hazards::default() };
        work.iter().try_for_each(|work| encoder.add(work))?;
        if work.iter().any(Work::is_read_by_host) {
            encoder.barrier((Stages::HOST, AccessFlags::HOST_READ));
        }
        // SAFETY: it is open.
        unsafe { raw.end_command_buffer(commands) }.map_err(failed)?;
        Ok(Encoded { pool: self.clone(), commands, _work: work })
    }
}

impl Drop for CommandPool {
    fn drop(&mut self) {
        // SAFETY: each buffer that is in use keeps the pool.
        unsafe { self.device.raw.destroy_command_pool(self.state.get_mut().0, None) };
    }
}

impl Drop for Encoded {
    fn drop(&mut self) {
        self.pool.state.lock().1.push(self.commands);
    }
}

impl Work {
    fn is_read_by_host(&self) -> bool {
        matches!(self, Self::Command(Command::Copy { to, .. }) if to.usage().contains(BufferUsages::MAP_READ))
    }
}

/// An open command buffer, whose pool is locked.
struct Encoder<'a> {
    pool: &'a CommandPool,
    commands: vk::CommandBuffer,
    hazards: Hazards,
}

impl Encoder<'_> {
    fn add(&mut self, work: &Work) -> Result<()> {
        let raw = &self.pool.device.raw;
        match work {
            Work::Command(Command::Dispatch(bound)) => {
                let bound = bound.0.get::<Bound>()?;
                self.order(&bound.accesses);
                // SAFETY: only the main queue is given dispatches, and `Encoded` keeps them.
                unsafe { bound.encode(self.commands) }?;
            }
            Work::Command(Command::Copy { from, to, regions }) => self.copy(from, to, regions)?,
            Work::Command(Command::Replay(_)) => {
                return Err(Error::Internal("a recording cannot be encoded again".into()));
            }
            Work::Clear(buffer) => {
                let all = access(buffer, 0, buffer.size() as usize, true)?;
                self.order(std::slice::from_ref(&all));
                // SAFETY: the buffer has whole words.
                unsafe { raw.cmd_fill_buffer(self.commands, all.buffer, 0, all.bytes.end, 0) };
            }
            Work::Write(buffer, offset, bytes) => {
                let target = access(buffer, *offset, bytes.len(), true)?;
                self.order(std::slice::from_ref(&target));
                for (at, part) in target.bytes.step_by(MAX_UPDATE).zip(bytes.chunks(MAX_UPDATE)) {
                    // SAFETY: the part lies in the buffer, and `VulkanApi::write` checked its alignment.
                    unsafe { raw.cmd_update_buffer(self.commands, target.buffer, at, part) };
                }
            }
        }
        Ok(())
    }

    fn copy(&mut self, from: &wgpu::Buffer, to: &wgpu::Buffer, regions: &[Region]) -> Result<()> {
        let span = |buffer, offset: fn(&Region) -> usize, is_write| {
            let start = regions.iter().map(offset).min().unwrap_or(0);
            let end = regions.iter().map(|x| offset(x).saturating_add(x.len)).max().unwrap_or(0);
            access(buffer, start, end - start, is_write)
        };
        let accesses = [span(from, |x| x.from, false)?, span(to, |x| x.to, true)?];
        self.order(&accesses);
        let regions = Vec::from_iter(regions.iter().map(|x| vk::BufferCopy {
            src_offset: x.from as u64,
            dst_offset: x.to as u64,
            size: x.len as u64,
        }));
        let [from, to] = accesses.map(|access| access.buffer);
        // SAFETY: the regions lie in the two buffers.
        unsafe { self.pool.device.raw.cmd_copy_buffer(self.commands, from, to, &regions) };
        Ok(())
    }

    /// Puts the next command after the earlier ones that its accesses conflict with.
    fn order(&mut self, accesses: &[Access]) {
        if self.hazards.needs_barrier(accesses) {
            self.barrier(self.pool.scope);
        }
    }

    /// Makes all earlier work on the queue visible to these stages and accesses.
    fn barrier(&self, (stages, accesses): (Stages, AccessFlags)) {
        let (earlier, all) = self.pool.scope;
        let writes = all & (AccessFlags::SHADER_WRITE | AccessFlags::TRANSFER_WRITE);
        let memory =
            [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(accesses)];
        let flags = vk::DependencyFlags::empty();
        let raw = &self.pool.device.raw;
        // SAFETY: the queue family has these stages.
        unsafe {
            raw.cmd_pipeline_barrier(self.commands, earlier, stages, flags, &memory, &[], &[])
        };
    }
}

/// Returns the use of `len` bytes at `offset`, or an error if they leave the buffer.
fn access(buffer: &wgpu::Buffer, offset: usize, len: usize, is_write: bool) -> Result<Access> {
    let bytes = offset as u64..offset.saturating_add(len) as u64;
    if bytes.is_empty() || bytes.end > buffer.size() {
        return Err(Error::Internal(format!("a transfer of bytes {bytes:?} leaves its buffer")));
    }
    Ok(Access { buffer: raw_buffer(buffer)?, bytes, is_write })
}
