//! Uploads of single experts, for the expert cache. On Vulkan, the GPU reads them from pinned
//! memory. Otherwise threads first copy them to a mapped buffer.

use std::time::Duration;

use strata_core::offload::{Bus, DeferredRows, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Error, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::{Dispatch, WeightLayout};

use super::WgpuDevice;
use super::api::Region;
use super::buffer::{DropGuard, check_range};
use super::queue::{INLINE_BYTES, InlineFill};
use super::schedule::StagingUses;
use super::vulkan::VulkanBuffer;
use crate::common::{self, SlotCopies, foreign};

/// The contents of a [`StagingBuffer`]'s handle.
struct Staging {
    buffer: wgpu::Buffer,
    device: wgpu::Device,
    uses: StagingUses,
    _guard: DropGuard,
}

/// A stack of experts in memory that is pinned for one GPU.
struct PinnedStack(VulkanBuffer, Spec);

impl WgpuDevice {
    fn owns(&self, buffer: &VulkanBuffer) -> bool {
        self.allocator.as_ref().is_some_and(|allocator| allocator.owns(buffer))
    }

    /// Returns the contents of a staging buffer, if it has `len` bytes.
    fn staging<'a>(&self, staging: &'a StagingBuffer, len: usize) -> Result<&'a Staging> {
        let staging = staging.0.get::<Staging>()?;
        if staging.device != self.queue.gpu.device {
            return Err(foreign("staging buffer"));
        }
        check_range(&staging.buffer, 0, len).map(|()| staging)
    }

    /// Queues `work` on the main queue, between the earlier and the later uploads to `staging`.
    fn on_main_queue(&self, staging: &Staging, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.queue.order_use(&staging.uses)?;
        let result = work();
        // The work may have submitted a part of itself, and the signal has to follow the rest.
        self.queue.order_use(&staging.uses).and(result)
    }

    /// Scatters rows for which [`fits_inline`] holds. `fill` may rewrite their records at the submission.
    fn scatter_inline(
        &self,
        rows: &[(usize, &[u8])],
        to: &Buffer,
        mut fill: Option<InlineFill>,
    ) -> Result<()> {
        let output = self.raw(to, 0, to.bytes)?;
        let words = rows[0].1.len() / 4;
        let (dispatch, pipeline) = self.scatter_kernels.get_or_init(words, || {
            let dispatch = self.shaders.scatter(words)?;
            self.pipelines.get(&dispatch).map(|pipeline| (dispatch, pipeline))
        })?;
        common::for_each_scatter(dispatch, rows, to, INLINE_BYTES, |dispatch, parts| {
            self.queue.dispatch_inline(parts, fill.take(), |source| {
                let buffers = [source, output.as_entire_buffer_binding()];
                self.pipelines.bind(&pipeline, dispatch, &buffers)
            })
        })
    }
}

impl Bus for WgpuDevice {
    fn can_pin(&self) -> bool {
        self.allocator.is_some()
    }

    /// A stack for which the driver has no room is left where it is.
    fn pin(&self, stack: &Tensor) -> Result<HostStack> {
        let spec = stack.spec();
        let unpinned = HostStack::from(stack.clone());
        let experts = common::expert_tensors(&unpinned, 0..spec.shape[0])?;
        let fill = |bytes: &mut [u8]| common::join_experts(&experts, bytes);
        let pinned = self.allocator.as_ref().filter(|_| spec.bytes() > 0);
        let Some((buffer, storage)) = pinned.and_then(|x| x.pin(spec.bytes(), &fill)) else {
            tracing::debug!("{} cannot pin a stack of {spec}", self.info);
            return Ok(unpinned);
        };
        experts.iter().for_each(Tensor::release);
        Ok(HostStack {
            tensor: Tensor::view(spec.clone(), storage, 0)?,
            pin: Some(Handle::new(PinnedStack(buffer, spec.clone()))),
        })
    }

    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = WeightLayout::new(spec, self.shaders.target())?;
        self.free_dropped()?;
        let slabs = layout.slabs().map(|rows| self.queue.storage(layout.bytes(rows.len())));
        Ok(self.buffer(layout.bytes(spec.rows()), slabs.collect::<Result<_>>()?, false))
    }

    fn launch_time(&self) -> Duration {
        self.queue.api.launch_time()
    }

    fn flush(&self) -> Result<()> {
        self.queue.flush()
    }

    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer> {
        self.free_dropped()?;
        let staging = |buffer| Staging {
            buffer,
            device: self.queue.gpu.device.clone(),
            uses: StagingUses::default(),
            _guard: self.drop_guard(),
        };
        let Some((vulkan, allocator)) = self.vulkan.as_ref().zip(self.allocator.as_ref()) else {
            return Ok(StagingBuffer(Handle::new(staging(self.queue.storage(bytes)?))));
        };
        let buffer = allocator.on_device(bytes).ok_or_else(|| Error::OutOfMemory {
            device: self.info.to_string(),
            doing: format!("allocating a staging buffer of {bytes} bytes"),
        })?;
        let staging = staging(buffer.wgpu().clone());
        vulkan.clear(&staging.buffer);
        self.queue.order_use(&staging.uses)?;
        Ok(StagingBuffer(Handle::new(staging)))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let spec = from.tensor.spec();
        let stride = StagingBuffer::stride(spec);
        let staging = self.staging(to, experts.len() * stride)?;
        if let Some(expert) = experts.iter().find(|&&expert| expert >= spec.shape[0]) {
            return Err(Error::Input(format!("a stack of {spec} has no expert {expert}")));
        }
        let pinned = from.pin.as_ref().and_then(|pin| pin.get::<PinnedStack>().ok());
        let pinned = pinned.filter(|PinnedStack(buffer, own)| self.owns(buffer) && own == spec);
        let expert_bytes = spec.bytes() / spec.shape[0];
        let regions = || regions(experts, expert_bytes, stride);
        match pinned.map(|PinnedStack(source, _)| source.wgpu()) {
            _ if experts.is_empty() => {}
            Some(source) if self.vulkan.is_some() => {
                return self.queue.upload([source, &staging.buffer], regions(), &staging.uses);
            }
            // wgpu copies only whole words.
            Some(source) if expert_bytes.is_multiple_of(4) => {
                self.queue.copy(source, &staging.buffer, regions());
            }
            _ => {
                let experts = common::expert_tensors(from, experts.iter().copied())?;
                let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
                self.on_main_queue(staging, || {
                    self.uploader.lock().send(&self.queue, &sources, stride, &staging.buffer)
                })?;
            }
        }
        Ok(Box::new(Vec::new()))
    }

    /// A kernel copies the rows. A few of them travel with the next submission, and need none of
    /// their own.
    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        let Some(len) = rows.first().map(|(_, row)| row.len()) else { return Ok(()) };
        if !fits_inline(rows.len(), len) {
            let mut uploader = self.uploader.lock();
            let to = (to, self.raw(to, 0, to.bytes)?);
            return uploader.scatter(&self.queue, &self.shaders, &self.pipelines, rows, to);
        }
        self.scatter_inline(rows, to, None)
    }

    /// The wait for the rows is left to the submission, so that the host encodes meanwhile.
    fn scatter_on_arrival(&self, rows: DeferredRows, to: &Buffer) -> Result<()> {
        let record_bytes = 4 + rows.row_bytes;
        if !fits_inline(rows.offsets.len(), rows.row_bytes) {
            return rows.wait(|rows| self.scatter(rows, to));
        }
        let zeros = vec![0; rows.row_bytes];
        let blanks = Vec::from_iter(rows.offsets.iter().map(|&offset| (offset, &zeros[..])));
        let fill = move |records: &mut [u8]| {
            rows.wait(|rows| {
                let each = records.chunks_mut(record_bytes).zip(rows);
                each.for_each(|(record, (_, row))| record[4..].copy_from_slice(row));
                Ok(())
            })
        };
        self.scatter_inline(&blanks, to, Some(Box::new(fill)))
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
                self.pipelines.get(&dispatch).map(|pipeline| (layout, dispatch, pipeline))
            })?;
        let staging =
            self.staging(from, common::staged_bytes(copies, StagingBuffer::stride(spec)))?;
        let slabs = self.slabs(to)?;
        common::check_stack(slabs, &layout, spec)?;
        let SlotCopies { list, dispatches } = SlotCopies::new(&layout, &dispatch, copies, spec)?;
        let queue_copy = |(dispatch, slab): &(Dispatch, usize)| {
            self.queue.dispatch_inline(&[bytemuck::cast_slice(&list)], None, |list| {
                let buffers = [
                    staging.buffer.as_entire_buffer_binding(),
                    slabs[*slab].as_entire_buffer_binding(),
                    list,
                ];
                self.pipelines.bind(&pipeline, dispatch, &buffers)
            })
        };
        self.on_main_queue(staging, || dispatches.iter().try_for_each(queue_copy))
    }
}

/// Returns whether one dispatch can scatter so many rows of `len` bytes, from data that travels with a
/// submission.
fn fits_inline(rows: usize, len: usize) -> bool {
    4 + len <= INLINE_BYTES && (1..=common::rows_in_scatter(len, INLINE_BYTES)).contains(&rows)
}

/// Returns the regions that take `experts` of `len` bytes to every `stride` bytes of a staging
/// buffer. Neighbours share one, if no gap comes between them.
fn regions(experts: &[usize], len: usize, stride: usize) -> Vec<Region> {
    let mut to = 0;
    let runs = experts.chunk_by(|a, b| len == stride && a + 1 == *b).map(|run| {
        let region = Region { from: run[0] * len, to, len: run.len() * len };
        to += run.len() * stride;
        region
    });
    runs.collect()
}
