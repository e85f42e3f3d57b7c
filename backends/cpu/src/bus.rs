//! The [`Bus`] that lets the CPU take a GPU's place under an expert cache. An upload is a copy
//! within RAM.

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Device, Error, Handle, Readback, Result, Spec, Tensor};

use crate::CpuDevice;

/// The contents of a staging buffer: views of the experts, which are copied only into their slots.
type StagedExperts = Mutex<Vec<Tensor>>;

impl Bus for CpuDevice {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        self.allocate(spec.bytes())
    }

    fn allocate_staging_buffer(&self, _: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(Handle::new(StagedExperts::default())))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let experts = experts.iter().map(|&expert| from.expert(expert)).collect::<Result<_>>()?;
        *to.0.get::<StagedExperts>()?.lock() = experts;
        Ok(Box::new(Vec::new()))
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        rows.iter().try_for_each(|&(offset, row)| self.write(to, offset, row))
    }

    fn place(&self, from: &StagingBuffer, moves: &[SlotCopy], to: &Buffer, _: &Spec) -> Result<()> {
        let staged = from.0.get::<StagedExperts>()?.lock();
        moves.iter().try_for_each(|&SlotCopy { index, slot }| {
            let absent = || Error::Input(format!("the staging buffer has no expert {index}"));
            let bytes = staged.get(index).ok_or_else(absent)?.bytes();
            self.write(to, slot * bytes.len(), bytes)
        })
    }
}
