//! A Vulkan queue, and the timeline semaphore that counts what it has run.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::slice::from_ref;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use strata_core::{Handle, Result};

use super::commands::{CommandPool, Encoded, Work};
use super::device::RawDevice;
use crate::wgpu::api::Command;

/// How long a drop waits for queued work, before it leaks what that work uses.
const DROP_DEADLINE: Duration = Duration::from_secs(10);

/// A timeline semaphore, whose value only rises.
pub struct Timeline {
    device: Arc<RawDevice>,
    semaphore: vk::Semaphore,
}

/// Work that waits for a value of the other queue's timeline, and then signals one of its own.
pub struct Batch {
    pub wait: u64,
    pub signal: u64,
    pub work: Vec<Work>,
}

/// One of the device's two queues. A GPU that has only one uses it for both, so the owner must keep
/// their submissions apart.
pub struct Queue {
    queue: vk::Queue,
    pool: Arc<CommandPool>,
    own: Arc<Timeline>,
    other: Arc<Timeline>,
    /// The signal of each submitted batch, and the handles of its [`Encoded`] parts.
    in_flight: VecDeque<(u64, Vec<Handle>)>,
}

impl Queue {
    pub fn new(
        device: &Arc<RawDevice>,
        family: u32,
        [own, other]: [&Arc<Timeline>; 2],
    ) -> Result<Self> {
        Ok(Self {
            // SAFETY: the device was opened with one queue of this family.
            queue: unsafe { device.raw.get_device_queue(family, 0) },
            pool: CommandPool::new(device.clone(), family)?,
            own: own.clone(),
            other: other.clone(),
            in_flight: VecDeque::new(),
        })
    }

    /// Submits batches in one call. Their signals must rise, and what they wait for must have been
    /// submitted.
    pub fn submit(&mut self, batches: Vec<Batch>) -> Result<()> {
        let mut encoded = Vec::new();
        for Batch { wait, signal, work } in batches {
            let parts = self.encode(work)?;
            let commands = parts.iter().map(|part| Ok(part.get::<Encoded>()?.commands));
            encoded.push((wait, signal, commands.collect::<Result<Vec<_>>>()?, parts));
        }
        // A wait costs time even if it is over, so a wait for the first value is left out.
        let waits = |wait: u64| usize::from(wait > 0);
        let mut values = Vec::from_iter(encoded.iter().map(|(wait, signal, ..)| {
            vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&from_ref(wait)[..waits(*wait)])
                .signal_semaphore_values(from_ref(signal))
        }));
        let infos = values.iter_mut().zip(&encoded).map(|(values, (wait, _, commands, _))| {
            vk::SubmitInfo::default()
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
                .wait_semaphores(&from_ref(&self.other.semaphore)[..waits(*wait)])
                .command_buffers(commands)
                .signal_semaphores(from_ref(&self.own.semaphore))
                .push_next(values)
        });
        let device = &self.pool.device;
        // SAFETY: no other thread uses the queue, and `in_flight` keeps all that the work uses until
        // it has ended. What the host wrote is in coherent memory, so submitting makes it visible.
        unsafe { device.raw.queue_submit(self.queue, &Vec::from_iter(infos), vk::Fence::null()) }
            .map_err(|error| device.error(error, "submitting work"))?;
        self.in_flight.extend(encoded.into_iter().map(|(_, signal, _, parts)| (signal, parts)));
        self.retire();
        Ok(())
    }

    /// Returns the [`Encoded`] parts of some work. A recording is one already.
    fn encode(&self, work: Vec<Work>) -> Result<Vec<Handle>> {
        let encode = |run: Vec<Work>| {
            let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
            (!run.is_empty()).then(|| self.pool.encode(run, once).map(Handle::new)).transpose()
        };
        let mut parts = Vec::new();
        let mut run = Vec::new();
        for work in work {
            let Work::Command(Command::Replay(recording)) = work else {
                run.push(work);
                continue;
            };
            parts.extend(encode(std::mem::take(&mut run))?);
            parts.push(recording);
        }
        parts.extend(encode(run)?);
        Ok(parts)
    }

    /// Lets go of the batches that have ended, and so of their buffers.
    pub fn retire(&mut self) {
        // A device that is lost is reported by the next wait.
        let reached = self.own.value().unwrap_or(0);
        while self.in_flight.pop_front_if(|(signal, _)| *signal <= reached).is_some() {}
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let last = self.in_flight.back().map_or(0, |(signal, _)| *signal);
        if self.own.wait(last, DROP_DEADLINE).is_ok_and(|has_ended| !has_ended) {
            let timelines = [self.own.clone(), self.other.clone()];
            std::mem::forget((std::mem::take(&mut self.in_flight), timelines));
        }
    }
}

impl Timeline {
    pub fn new(device: &Arc<RawDevice>) -> Result<Arc<Self>> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has timeline semaphores.
        let semaphore = unsafe { device.raw.create_semaphore(&info, None) };
        let semaphore = semaphore.map_err(|error| device.error(error, "opening a queue"))?;
        Ok(Arc::new(Self { device: device.clone(), semaphore }))
    }

    pub fn value(&self) -> Result<u64> {
        // SAFETY: the semaphore is a timeline of this device.
        unsafe { self.device.raw.get_semaphore_counter_value(self.semaphore) }
            .map_err(|error| self.device.error(error, "waiting"))
    }

    /// Returns whether the timeline reached `value` before the timeout.
    pub fn wait(&self, value: u64, timeout: Duration) -> Result<bool> {
        if timeout.is_zero() {
            return Ok(self.value()? >= value);
        }
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(from_ref(&self.semaphore))
            .values(from_ref(&value));
        let nanoseconds = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        // SAFETY: the semaphore is a timeline of this device.
        match unsafe { self.device.raw.wait_semaphores(&info, nanoseconds) } {
            Ok(()) => Ok(true),
            Err(vk::Result::TIMEOUT) => Ok(false),
            Err(error) => Err(self.device.error(error, "waiting")),
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: both queues keep the semaphore until their work has ended.
        unsafe { self.device.raw.destroy_semaphore(self.semaphore, None) };
    }
}
