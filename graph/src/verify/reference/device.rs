//! The reference as a device.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::interpreter::run_task;
use crate::task::{Access, Operand, Task};
use crate::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Handle, Kernel, Launch, Readback, Recording,
    Result, Tensor,
};

/// The reference as a [`Device`], so that whatever drives a backend can drive it too.
pub struct ReferenceDevice(DeviceInfo);

/// A buffer's contents. They are shared, so that a launch reads a large KV cache without copying
/// it.
type BufferBytes = Mutex<Arc<Vec<u8>>>;

impl Default for ReferenceDevice {
    fn default() -> Self {
        Self(DeviceInfo {
            backend: "reference",
            name: "scalar interpreter".into(),
            driver: String::new(),
            kind: DeviceKind::Cpu,
            features: Vec::new(),
            memory: None,
            max_buffer: usize::MAX,
        })
    }
}

impl Device for ReferenceDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer { handle: Handle::new(BufferBytes::new(Arc::new(vec![0; bytes]))), bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        Ok(Buffer { handle: Handle::new(weight.clone()), bytes: weight.spec().bytes() })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut memory = memory(to)?;
        let range = span(&memory, offset, bytes.len())?;
        Arc::make_mut(&mut *memory)[range].copy_from_slice(bytes);
        Ok(())
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let bytes = memory(from)?.clone();
        self.write(to, 0, &bytes[span(&bytes, 0, len)?])
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        let memory = memory(from)?;
        Ok(Box::new(memory[span(&memory, offset, len)?].to_vec()))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        Ok((choice == 0).then(|| Kernel::named("reference", Handle::new(task.clone()))))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let task: &Task = launch.kernel.handle.get()?;
        if launch.buffers.len() < task.operands.len() {
            return Err(Error::Input(format!("{} lacks a buffer", launch.kernel.name)));
        }
        let operands = || task.operands.iter().zip(&launch.buffers);
        let mut tensors: Vec<_> =
            operands().map(|(operand, buffer)| tensor(operand, buffer)).collect::<Result<_>>()?;
        run_task(task, &mut tensors)?;
        for ((operand, buffer), result) in operands().zip(tensors) {
            if matches!(operand.access, Access::Write | Access::Update) {
                self.write(buffer, 0, result.bytes())?;
            }
        }
        Ok(())
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        Ok(Recording(Handle::new(launches.to_vec())))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<Launch>>()?.iter().try_for_each(|launch| self.launch(launch))
    }

    fn wait(&self, _: Duration) -> Result<()> {
        Ok(())
    }
}

fn memory(buffer: &Buffer) -> Result<MutexGuard<'_, Arc<Vec<u8>>>> {
    Ok(buffer.handle.get::<BufferBytes>()?.lock())
}

fn span(memory: &[u8], offset: usize, len: usize) -> Result<Range<usize>> {
    let end = offset.saturating_add(len);
    let size = memory.len();
    let outside = || Error::Input(format!("{len} bytes at {offset} leave a buffer of {size}"));
    (end <= size).then_some(offset..end).ok_or_else(outside)
}

fn tensor(operand: &Operand, buffer: &Buffer) -> Result<Tensor> {
    match operand.access {
        Access::Weight => buffer.handle.get().cloned(),
        _ => Tensor::view(operand.spec.clone(), memory(buffer)?.clone(), 0),
    }
}
