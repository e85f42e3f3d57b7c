//! Uploads of weights, whole or an expert at a time. Their bytes cross as the file has them, and a
//! kernel then repacks them into the device's layout.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use strata_core::offload::{Bus, HostStack, SlotCopy, StagingBuffer};
use strata_core::{Buffer, Handle, Readback, Result, Spec, Tensor};
use strata_shaders::{Dispatch, Shaders, Target, WeightLayout};

use super::device_staging::DeviceStaging;
use super::driver::{Address, GpuEvent, MemoryKind, NativeGpu, QueueKind};
use super::memory::{NativeAllocation, NativeBuffer, address_of, allocate};
use super::staging::StagingPool;
use crate::common::{self, OnceMap, SlotCopies};

/// The room for a list of slots at first, which is enough for 1,024 experts.
const SLOT_LIST_BYTES: usize = 8 << 10;

/// A function that queues a loaded kernel, with the address of each binding.
pub(crate) type RepackFn = Arc<dyn Fn(&Dispatch, &[Address]) -> Result<()> + Send + Sync>;
/// A function that compiles and loads the kernel of a dispatch.
type LoadFn = Box<dyn Fn(&Dispatch) -> Result<RepackFn> + Send + Sync>;

/// The uploader of one GPU's weights. It is also that GPU's [`Bus`], for the expert cache.
pub(crate) struct WeightUploader<G: NativeGpu> {
    pub(super) gpu: Arc<G>,
    pub(super) staging_pool: Arc<StagingPool<G>>,
    pub(super) shaders: Shaders,
    pub(super) load: LoadFn,
    /// The kernel that copies experts into slots, for each kind of stack.
    slot_copy_kernels: OnceMap<Spec, (WeightLayout, Dispatch, RepackFn)>,
    /// The kernel that scatters rows, for each length of row.
    pub(super) scatter_kernels: OnceMap<usize, (Dispatch, RepackFn)>,
    /// The kernel that joins buffers, for each list of their lengths.
    pub(super) join_kernels: OnceMap<Vec<usize>, (Dispatch, RepackFn)>,
    /// The latest list of slots, and its copy on the device. The stacks of a layer use the same one.
    slot_list: Mutex<Option<(Vec<[u32; 2]>, Buffer)>>,
    /// Two staging buffers, which the chunks of whole weights use alternately.
    device_staging: Mutex<VecDeque<DeviceStaging<G>>>,
}

/// A stack of experts in memory that is pinned for one GPU.
struct PinnedStack<G>(Arc<G>, Tensor);

/// An empty read that ends when an upload has.
struct UploadDone<M>(Arc<M>);

impl<M: GpuEvent> Readback for UploadDone<M> {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        self.0.wait(deadline).map(|()| Vec::new())
    }
}

impl<G: NativeGpu> WeightUploader<G> {
    pub fn new(
        gpu: &Arc<G>,
        staging_pool: &Arc<StagingPool<G>>,
        target: &Target,
        load: impl Fn(&Dispatch) -> Result<RepackFn> + Send + Sync + 'static,
    ) -> Self {
        let gpu = gpu.clone();
        let staging_pool = staging_pool.clone();
        let load = Box::new(load);
        let shaders = Shaders::new(target.clone());
        Self {
            gpu,
            staging_pool,
            shaders,
            load,
            slot_copy_kernels: OnceMap::new(),
            scatter_kernels: OnceMap::new(),
            join_kernels: OnceMap::new(),
            slot_list: Mutex::default(),
            device_staging: Mutex::default(),
        }
    }

    /// Uploads a weight, and returns its buffer.
    pub fn load(&self, weight: &Tensor) -> Result<Buffer> {
        let layout = WeightLayout::new(weight.spec(), self.shaders.target())?;
        let slabs = layout.cut(weight)?.into_iter().map(|slab| self.load_slab(&layout, &slab));
        let slabs = NativeBuffer(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(weight.spec().rows()) })
    }

    /// Uploads one slab in chunks. Threads fill one pinned buffer while the GPU repacks the other.
    /// The host gives up each chunk's pages as it goes, so there is one copy even where the GPU
    /// shares its memory.
    fn load_slab(&self, layout: &WeightLayout, slab: &Tensor) -> Result<NativeAllocation<G>> {
        let rows = slab.spec().rows();
        let memory = NativeAllocation::new(&self.gpu, MemoryKind::Device, layout.bytes(rows))?;
        for rows in common::row_chunks(layout, rows, self.staging_pool.chunk_bytes()) {
            let chunk = slab.narrow(rows.clone())?;
            let dispatch = self.shaders.repack(layout, rows.len())?;
            let repack = (self.load)(&dispatch)?;
            let to = memory.address + layout.bytes(rows.start);
            self.with_staged(&chunk.read(), |from| repack(&dispatch, &[from, to]))?;
            chunk.release();
        }
        Ok(memory)
    }

    /// Puts `bytes` where the kernels that `work` queues can read them.
    fn with_staged(&self, bytes: &[u8], work: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        let gpu = &self.gpu;
        let len = bytes.len();
        if gpu.shares_memory() {
            return self
                .staging_pool
                .with_staged(QueueKind::Compute, &[bytes], |from, _| work(from));
        }
        let oldest = {
            let mut device_staging = self.device_staging.lock();
            let both_exist = device_staging.len() >= 2;
            device_staging.pop_front_if(|_| both_exist).filter(|staging| staging.bytes() >= len)
        };
        let create = || {
            DeviceStaging::new(
                &self.staging_pool.progress,
                len.max(self.staging_pool.chunk_bytes()),
            )
        };
        let staging = oldest.map_or_else(create, Ok)?;
        let upload = |to| self.staging_pool.write_spaced(QueueKind::Copy, to, &[bytes], 0);
        staging.fill(len, upload)?;
        staging.read(len, work)?;
        self.device_staging.lock().push_back(staging);
        Ok(())
    }

    /// Puts `list` where the kernels that `work` queues can read it.
    fn with_slot_list(
        &self,
        list: Vec<[u32; 2]>,
        work: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        let mut latest = self.slot_list.lock();
        let bytes = size_of_val(&list[..]);
        let (held, buffer) = match latest.take().filter(|(_, buffer)| buffer.bytes >= bytes) {
            Some(latest) => latest,
            None => (Vec::new(), allocate(&self.gpu, bytes.max(SLOT_LIST_BYTES))?),
        };
        if held != list {
            let entries = (0..).step_by(8).zip(list.iter().map(bytemuck::bytes_of));
            self.scatter_rows(&Vec::from_iter(entries), &buffer)?;
        }
        work(address_of(&self.gpu, &latest.insert((list, buffer)).1, 0, bytes)?)
    }

    /// Uploads experts straight from a pinned stack, in one copy for each run of neighbours.
    fn upload(&self, stack: &Tensor, experts: &[usize], to: Address) -> Result<()> {
        let stride = StagingBuffer::stride(stack.spec());
        let is_dense = stride * stack.shape()[0] == stack.spec().bytes();
        let mut copies = Vec::new();
        let mut to = to;
        for run in experts.chunk_by(|a, b| is_dense && a + 1 == *b) {
            let part = stack.narrow(run[0]..run[0] + run.len())?;
            copies.push([to, part.bytes().as_ptr().expose_provenance(), part.bytes().len()]);
            to += run.len() * stride;
        }
        // SAFETY: the staging buffer is checked, and neither place is freed before the queues are idle.
        unsafe {
            if self.gpu.upload_batch(&copies) {
                return Ok(());
            }
            // Where a batch is refused, the single copies work or tell why.
            copies
                .iter()
                .try_for_each(|&[to, from, len]| self.gpu.upload(QueueKind::Copy, to, from, len))
        }
    }
}

impl<G: NativeGpu> Bus for WeightUploader<G> {
    fn can_pin(&self) -> bool {
        true
    }

    fn pin(&self, stack: &Tensor) -> Result<HostStack> {
        let spec = stack.spec();
        let experts = common::expert_tensors(&stack.clone().into(), 0..spec.shape[0])?;
        let storage = self.gpu.pin(spec.bytes(), &|bytes| common::join_experts(&experts, bytes))?;
        experts.iter().for_each(Tensor::release);
        let tensor = Tensor::view(spec.clone(), storage, 0)?;
        Ok(HostStack {
            pin: Some(Handle::new(PinnedStack(self.gpu.clone(), tensor.clone()))),
            tensor,
        })
    }

    fn allocate_stack(&self, spec: &Spec) -> Result<Buffer> {
        let layout = WeightLayout::new(spec, self.shaders.target())?;
        let slabs = layout
            .slabs()
            .map(|rows| NativeAllocation::zeroed(&self.gpu, layout.bytes(rows.len())));
        let slabs = NativeBuffer(slabs.collect::<Result<_>>()?);
        Ok(Buffer { handle: Handle::new(slabs), bytes: layout.bytes(spec.rows()) })
    }

    fn allocate_staging_buffer(&self, bytes: usize) -> Result<StagingBuffer> {
        Ok(StagingBuffer(Handle::new(DeviceStaging::new(&self.staging_pool.progress, bytes)?)))
    }

    fn send(
        &self,
        from: &HostStack,
        experts: &[usize],
        to: &StagingBuffer,
    ) -> Result<Box<dyn Readback>> {
        let staging = DeviceStaging::of(to, &self.gpu)?;
        let stride = StagingBuffer::stride(from.tensor.spec());
        let pinned = from.pin.as_ref().and_then(|pin| pin.get::<PinnedStack<G>>().ok());
        let upload = |to| match pinned {
            Some(PinnedStack(gpu, stack))
                if Arc::ptr_eq(gpu, &self.gpu) && stack.spec() == from.tensor.spec() =>
            {
                self.upload(stack, experts, to)
            }
            _ => {
                let experts = common::expert_tensors(from, experts.iter().copied())?;
                let sources = Vec::from_iter(experts.iter().map(Tensor::bytes));
                self.staging_pool.write_spaced(QueueKind::Copy, to, &sources, stride)
            }
        };
        let end = staging.fill(experts.len() * stride, upload)?;
        Ok(Box::new(UploadDone(end)))
    }

    fn scatter(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        self.scatter_rows(rows, to)
    }

    fn read_quickly(&self, parts: &[(&Buffer, usize, usize)]) -> Result<Option<Box<dyn Readback>>> {
        self.join_parts(parts)
    }

    fn place(
        &self,
        from: &StagingBuffer,
        copies: &[SlotCopy],
        to: &Buffer,
        spec: &Spec,
    ) -> Result<()> {
        let (layout, dispatch, repack) =
            self.slot_copy_kernels.get_or_init(spec.clone(), || {
                let layout = WeightLayout::new(spec, self.shaders.target())?;
                let dispatch = self.shaders.place(&layout, spec)?;
                (self.load)(&dispatch).map(|repack| (layout, dispatch, repack))
            })?;
        let NativeBuffer::<G>(slabs) = to.handle.get()?;
        let staging = DeviceStaging::of(from, &self.gpu)?;
        let len = common::staged_bytes(copies, StagingBuffer::stride(spec));
        common::check_stack(slabs, &layout, spec)?;
        let SlotCopies { list, dispatches } = SlotCopies::new(&layout, &dispatch, copies, spec)?;
        self.with_slot_list(list, |list| {
            let queue_copies = |source: Address| {
                dispatches.iter().try_for_each(|(dispatch, slab)| {
                    repack(dispatch, &[source, slabs[*slab].address_of(&self.gpu, 0, 0)?, list])
                })
            };
            staging.read(len, queue_copies)
        })
    }
}
