use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::task::{Access, Operand, Task};
use crate::{
    Buffer, Device, DeviceInfo, DeviceKind, Handle, Kernel, Launch, Readback, Recording, Result,
    Tensor,
};

/// The reference as a [`Device`], so that all that drives a backend can drive it too.
pub struct ReferenceDevice(DeviceInfo);

/// Shared, so that a launch reads a large cache without copying it.
type Memory = Mutex<Arc<Vec<u8>>>;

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
        Ok(Buffer { handle: Handle::new(Memory::new(Arc::new(vec![0; bytes]))), bytes })
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        Ok(Buffer { handle: Handle::new(weight.clone()), bytes: weight.spec().bytes() })
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        Arc::make_mut(&mut *memory(to)?)[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        let bytes = memory(from)?.clone();
        self.write(to, 0, &bytes[..len])
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        Ok(Box::new(memory(from)?[offset..][..len].to_vec()))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        Ok((choice == 0).then(|| Kernel {
            handle: Handle::new(task.clone()),
            name: "reference".into(),
            scratch: Vec::new(),
            rounds_to_8_bits: false,
        }))
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let task: &Task = launch.kernel.handle.get()?;
        let operands = || task.operands.iter().zip(&launch.buffers);
        let mut tensors: Vec<_> =
            operands().map(|(operand, buffer)| tensor(operand, buffer)).collect::<Result<_>>()?;
        super::run_task(task, &mut tensors)?;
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
    Ok(buffer.handle.get::<Memory>()?.lock().unwrap_or_else(PoisonError::into_inner))
}

fn tensor(operand: &Operand, buffer: &Buffer) -> Result<Tensor> {
    match operand.access {
        Access::Weight => buffer.handle.get().cloned(),
        _ => Tensor::view(operand.spec.clone(), memory(buffer)?.clone(), 0),
    }
}
