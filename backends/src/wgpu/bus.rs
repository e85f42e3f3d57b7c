//! Uploads of single experts, for the expert cache. wgpu has one queue and reads only memory of its
//! own, so threads first copy the experts to a mapped buffer.

use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Device, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::WeightLayout;

use super::WgpuDevice;
use super::buffer::{WgpuBuffer, check_range};
use crate::common;

/// Up to this many rows, writing each costs less than staging them for a kernel.
const PLAIN_WRITES: usize = 16;

impl Bus for WgpuDevice {
    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = WeightLayout::new(spec, self.shaders.target())?;
        let slabs = layout.slabs().map(|rows| self.queue.storage(layout.bytes(rows.len())));
        let slabs = WgpuBuffer(slabs.collect::<Result<_>>()?);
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
        let experts = common::expert_tensors(from, experts.iter().copied())?;
        let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
        let stride = StagingBuffer::stride(from.tensor.spec());
        check_range(to.0.get()?, 0, experts.len() * stride)?;
        self.uploader.lock().send(&self.queue, &sources, stride, to.0.get()?)?;
        Ok(Box::new(Vec::new()))
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        if rows.len() <= PLAIN_WRITES {
            return rows.iter().try_for_each(|&(offset, row)| self.write(to, offset, row));
        }
        self.uploader.lock().scatter(&self.queue, &self.shaders, &self.pipelines, rows, to)
    }

    fn place(
        &self,
        from: &StagingBuffer,
        copies: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()> {
        let (layout, dispatch, pipeline) =
            self.slot_copy_kernels.get_or_init(spec.clone(), || {
                let layout = WeightLayout::new(spec, self.shaders.target())?;
                let dispatch = self.shaders.place(&layout, spec)?;
                self.pipelines
                    .get(&self.queue, &dispatch)
                    .map(|pipeline| (layout, dispatch, pipeline))
            })?;
        let buffer = from.0.get()?;
        let WgpuBuffer(slabs) = to.handle.get()?;
        common::check_stack(slabs, &layout, spec)?;
        check_range(buffer, 0, common::staged_bytes(copies, StagingBuffer::stride(spec)))?;
        common::for_each_slot_copy((&layout, dispatch), copies, spec, |dispatch, offset, slab| {
            let source = wgpu::BufferBinding { buffer, offset: offset as u64, size: None };
            let buffers =
                vec![wgpu::BindingResource::Buffer(source), slabs[slab].as_entire_binding()];
            let bound = self.pipelines.bind(&self.queue, &pipeline, dispatch, buffers)?;
            self.queue.dispatch_batched(vec![bound])
        })
    }
}
