//! The CPU in the place of a GPU under an expert cache. Its bus is a copy within RAM.

use std::sync::{Mutex, PoisonError};

use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Device, Error, Handle, Readback, Result, Spec, Tensor};

use crate::CpuDevice;

type Held = Mutex<Vec<Tensor>>;

impl Bus for CpuDevice {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        self.allocate(spec.bytes())
    }

    fn allocate_staging_buffer(&self, _: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(Handle::new(Held::default())))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let experts = experts.iter().map(|&expert| from.expert(expert)).collect::<Result<_>>()?;
        *to.0.get::<Held>()?.lock().unwrap_or_else(PoisonError::into_inner) = experts;
        Ok(Box::new(Vec::new()))
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        rows.iter().try_for_each(|&(offset, row)| self.write(to, offset, row))
    }

    fn place(&self, from: &StagingBuffer, moves: &[SlotCopy], to: &Buffer, _: &Spec) -> Result<()> {
        let held = from.0.get::<Held>()?.lock().unwrap_or_else(PoisonError::into_inner);
        moves.iter().try_for_each(|&SlotCopy { index, slot }| {
            let absent = || Error::Input(format!("the dock has no expert {index}"));
            let bytes = held.get(index).ok_or_else(absent)?.bytes();
            self.write(to, slot * bytes.len(), bytes)
        })
    }
}
