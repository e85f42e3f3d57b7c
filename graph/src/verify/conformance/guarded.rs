//! Makes memory faults show: guard bytes after every buffer, and NaN wherever nothing may be read.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::task::{Access, Task};
use crate::{Buffer, Device, Error, Kernel, Options, Place, Program, Result};

/// Bytes that are a NaN as `F32` and as `F16`, and an id past any table yet not [`crate::PADDING`].
pub(super) const POISON: [u8; 4] = 0x7fff_7fff_u32.to_le_bytes();
const GUARD_BYTES: usize = 256;

pub(super) fn poison(bytes: usize) -> Vec<u8> {
    POISON.repeat(bytes / 4)
}

/// Poisons all that a run must write before it reads: scratch and outputs.
pub(super) fn poison_scratch(device: &dyn Device, program: &Program) -> Result<()> {
    let mut written = Vec::new();
    for (stage, launch) in program.plan().stages.iter().zip(program.launches()) {
        let is_written =
            |i: usize| stage.task.operands.get(i).is_none_or(|x| x.access == Access::Write);
        for (i, (place, buffer)) in stage.places.iter().zip(&launch.buffers).enumerate() {
            if is_written(i) && !written.contains(place) {
                written.push(*place);
                device.write(buffer, 0, &poison(buffer.bytes))?;
            }
        }
    }
    Ok(())
}

pub(super) fn buffer(program: &Program, place: Place) -> Result<&Buffer> {
    program.buffer(place).ok_or_else(|| Error::Internal(format!("the plan does not use {place:?}")))
}

pub(super) fn read(device: &dyn Device, from: &Buffer, at: usize, len: usize) -> Result<Vec<u8>> {
    device.read(from, at, len)?.wait(Options::default().deadline)
}

/// A device that puts guard bytes after every buffer, and shifts the choice of kernel by `choice`.
pub(super) struct GuardedDevice {
    inner: Arc<dyn Device>,
    choice: usize,
    /// Each buffer with the size that was requested, where its guard starts.
    buffers: Mutex<Vec<(Buffer, usize)>>,
}

impl GuardedDevice {
    pub fn new(inner: Arc<dyn Device>, choice: usize) -> Self {
        Self { inner, choice, buffers: Mutex::default() }
    }

    pub fn check_guards(&self) -> Result<()> {
        for (buffer, bytes) in self.buffers.lock().iter() {
            if read(&*self.inner, buffer, *bytes, GUARD_BYTES)? != poison(GUARD_BYTES) {
                let message = format!("a kernel wrote past the end of a buffer of {bytes} bytes");
                return Err(Error::Wrong(message));
            }
        }
        Ok(())
    }
}

impl crate::wrapper::Wrapper for GuardedDevice {
    fn inner(&self) -> &dyn Device {
        &*self.inner
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let end = bytes.next_multiple_of(4);
        let buffer = self.inner.allocate(end + GUARD_BYTES)?;
        self.inner.write(&buffer, end, &poison(GUARD_BYTES))?;
        self.buffers.lock().push((buffer.clone(), end));
        Ok(Buffer { bytes, ..buffer })
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        let mut choices = (choice..=choice + self.choice).rev();
        let kernel = choices.find_map(|choice| self.inner.compile(task, choice).transpose());
        // After a refusal a session would take the next kernel, and the case would pass with that.
        kernel.transpose().map_err(|x| if x.is_refusal() { Error::Wrong(x.to_string()) } else { x })
    }
}
