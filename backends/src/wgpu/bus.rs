//! Single experts. wgpu has one queue, and reads only memory of its own, so threads copy them to a
//! staging buffer first.

use strata_core::offload::{Bus, Dock, HostStack, Move};
use strata_core::{Buffer, Error, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::Layout;

use super::{Slabs, WgpuDevice};
use crate::recipes::{self, lock};

impl Bus for WgpuDevice {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = Layout::new(spec, self.shaders.target())?;
        let slabs = layout.slabs().map(|rows| self.queue.storage(layout.bytes(rows.len())));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(spec.rows()) })
    }

    fn allocate_dock(&self, bytes: usize) -> Result<Dock> {
        Ok(Dock(Handle::new(self.queue.storage(bytes)?)))
    }

    fn send(&self, from: &HostStack, experts: &[usize], to: &Dock) -> Result<Box<dyn Readback>> {
        let experts = recipes::experts(from, experts.iter().copied())?;
        let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
        let stride = Dock::stride(from.tensor.spec());
        lock(&self.uploader).send(&self.queue, &sources, stride, to.0.get()?)?;
        Ok(Box::new(Vec::new()))
    }

    fn place(&self, from: &Dock, moves: &[Move], to: &Buffer, spec: &Spec) -> Result<()> {
        let (layout, mut dispatch, pipeline) = self.placers.get(spec.clone(), || {
            let layout = Layout::new(spec, self.shaders.target())?;
            let dispatch = self.shaders.place(&layout, spec.shape[1])?;
            self.pipelines.get(&self.queue, &dispatch).map(|pipeline| (layout, dispatch, pipeline))
        })?;
        let (buffer, Slabs(slabs)) = (from.0.get()?, to.handle.get()?);
        let ready = moves.iter().map(|&Move { index, slot }| {
            let (slab, within) = layout.locate(slot, spec.shape[1]);
            let absent = || Error::Input(format!("a stack of {spec} has no slot {slot}"));
            let slab = slabs.get(slab).filter(|_| slot < spec.shape[0]).ok_or_else(absent)?;
            let offset = (index * Dock::stride(spec)) as u64;
            let source = wgpu::BufferBinding { buffer, offset, size: None };
            let buffers = vec![wgpu::BindingResource::Buffer(source), slab.as_entire_binding()];
            dispatch.rows = Some(within as u32);
            self.pipelines.bind(&self.queue, &pipeline, &dispatch, buffers)
        });
        self.queue.dispatch_and_flow(ready.collect::<Result<_>>()?)
    }
}
