//! Single experts. wgpu has one queue, and reads only memory of its own, so threads copy them to a
//! staging buffer first.

use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Device, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::Layout;

use super::{Slabs, WgpuDevice, check_span};
use crate::common::{self, lock};

/// Up to this many rows, writing each costs less than staging them for a kernel.
const PLAIN_WRITES: usize = 16;

impl Bus for WgpuDevice {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = Layout::new(spec, self.shaders.target())?;
        let slabs = layout.slabs().map(|rows| self.queue.storage(layout.bytes(rows.len())));
        let slabs = Slabs(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(spec.rows()) })
    }

    fn flush(&self) -> Result<()> {
        self.submit()
    }

    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(Handle::new(self.queue.storage(bytes)?)))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let experts = common::experts(from, experts.iter().copied())?;
        let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
        let stride = StagingBuffer::stride(from.tensor.spec());
        check_span(to.0.get()?, 0, experts.len() * stride)?;
        lock(&self.uploader).send(&self.queue, &sources, stride, to.0.get()?)?;
        Ok(Box::new(Vec::new()))
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        if rows.len() <= PLAIN_WRITES {
            return rows.iter().try_for_each(|&(offset, row)| self.write(to, offset, row));
        }
        lock(&self.uploader).scatter(self, rows, to)
    }

    fn place(
        &self,
        from: &StagingBuffer,
        moves: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()> {
        let (layout, dispatch, pipeline) = self.placers.get(spec.clone(), || {
            let layout = Layout::new(spec, self.shaders.target())?;
            let dispatch = self.shaders.place(&layout, spec)?;
            self.pipelines.get(&self.queue, &dispatch).map(|pipeline| (layout, dispatch, pipeline))
        })?;
        let (buffer, Slabs(slabs)) = (from.0.get()?, to.handle.get()?);
        common::check_stack(slabs, &layout, spec)?;
        check_span(buffer, 0, common::dock_bytes(moves, StagingBuffer::stride(spec)))?;
        common::each_placement((&layout, dispatch), moves, spec, |dispatch, offset, slab| {
            let source = wgpu::BufferBinding { buffer, offset: offset as u64, size: None };
            let buffers =
                vec![wgpu::BindingResource::Buffer(source), slabs[slab].as_entire_binding()];
            let ready = self.pipelines.bind(&self.queue, &pipeline, dispatch, buffers)?;
            self.queue.dispatch_and_flow(vec![ready])
        })
    }
}
