//! Loaded kernels, and closed command lists of their launches.

use std::ffi::CString;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::{Error, Launch, Result};
use strata_shaders::{Dispatch, Shader};

use super::api::{Address, KernelDescriptor, ListDescriptor, MISSING_FUNCTION, ZeFields, ZeHandle};
use super::compiler;
use super::gpu::{LevelZeroGpu, ListEvent};
use crate::common::DEFAULT_DEADLINE;
use crate::native::{GpuEvent, QueueKind};

const IN_ORDER: u32 = 8;

/// A built module with one kernel.
pub(super) struct LevelZeroModule {
    gpu: Arc<LevelZeroGpu>,
    module: ZeHandle,
    /// The kernel holds its arguments until a list copies them, so it takes one thread at a time.
    kernel: Mutex<ZeHandle>,
    doing: String,
}

impl LevelZeroModule {
    pub fn build(
        gpu: &Arc<LevelZeroGpu>,
        shader: &Shader,
        cache: Option<&Path>,
    ) -> Result<Arc<Self>> {
        let generation = gpu.physical.generation;
        let source = strata_shaders::print(shader, &[], generation.dialect())?;
        let module = compiler::build(gpu, &source, generation.flags(shader), cache)?;
        let doing = format!("launching {}", source.entry);
        let built = Self { gpu: gpu.clone(), module, kernel: Mutex::default(), doing };
        let name = CString::new(source.entry).unwrap_or_default();
        let [x, y, z] = source.workgroup;
        let how = KernelDescriptor { flags: 0, name: name.as_ptr() }.tagged();
        // SAFETY: the module and the name are alive.
        unsafe {
            let kernel = gpu.make(&built.doing, |f, to| (f.create_kernel)(module, &how, to))?;
            *built.kernel.lock() = kernel;
            gpu.call(&built.doing, |f| (f.set_workgroup)(kernel, x, y, z))?;
        }
        Ok(Arc::new(built))
    }

    /// Appends a launch to a command list. `buffers` are the addresses of the dispatch's bindings.
    pub fn append(&self, list: ZeHandle, dispatch: &Dispatch, buffers: &[Address]) -> Result<()> {
        if dispatch.grid.contains(&0) {
            return Ok(());
        }
        let gpu = &self.gpu;
        let kernel = self.kernel.lock();
        let buffers = buffers.iter().map(bytemuck::bytes_of);
        // SAFETY: the arguments are those that the printer declares, and the driver copies them.
        // The kernels are our own, and stay within buffers whose sizes were checked.
        unsafe {
            for (i, value) in (0..).zip(buffers.chain(dispatch.rows.iter().map(bytemuck::bytes_of)))
            {
                let len = value.len();
                let value = value.as_ptr().cast();
                gpu.call(&self.doing, |f| (f.set_argument)(*kernel, i, len, value))?;
            }
            let grid = &dispatch.grid;
            let no_event = ZeHandle::default();
            gpu.call(&self.doing, |f| (f.launch)(list, *kernel, grid, no_event, 0, ptr::null()))
        }
    }
}

impl Drop for LevelZeroModule {
    fn drop(&mut self) {
        let kernel = *self.kernel.lock();
        // SAFETY: both are ours, and idle.
        self.gpu.release(|f| unsafe {
            if kernel != ZeHandle::default() {
                (f.destroy_kernel)(kernel);
            }
            (f.destroy_module)(self.module)
        });
    }
}

/// A recording, as two equal command lists. A list may not be submitted while it runs, so they
/// alternate, and the host can still queue one step ahead.
pub(super) struct RecordedLists {
    lists: Mutex<[ClosedList; 2]>,
    /// The launches keep the lists' kernels and buffers alive.
    _launches: Vec<Launch>,
}

/// A closed command list, and the event that ends its last run.
struct ClosedList {
    gpu: Arc<LevelZeroGpu>,
    list: ZeHandle,
    last_run: Option<ListEvent>,
}

impl RecordedLists {
    /// Records what `append` adds to the list that it is given.
    pub fn record(
        gpu: &Arc<LevelZeroGpu>,
        launches: &[Launch],
        append: impl Fn(ZeHandle) -> Result<()>,
    ) -> Result<Self> {
        let how = ListDescriptor { group: gpu.physical.compute_group, flags: IN_ORDER }.tagged();
        // SAFETY: the list is ours alone.
        let record = || -> Result<_> {
            let list = gpu.make("recording", |f, to| unsafe {
                (f.create_list)(gpu.context, gpu.physical.device, &how, to)
            })?;
            let owned = ClosedList { gpu: gpu.clone(), list, last_run: None };
            append(list)?;
            gpu.call("recording", |f| unsafe { (f.close_list)(list) }).map(|()| owned)
        };
        Ok(Self { lists: Mutex::new([record()?, record()?]), _launches: launches.to_vec() })
    }

    pub fn run(&self) -> Result<()> {
        let mut lists = self.lists.lock();
        let ClosedList { gpu, list, last_run } = &mut lists[0];
        last_run.iter().try_for_each(|event| event.wait(DEFAULT_DEADLINE))?;
        // SAFETY: the list is idle, and all that it names is alive.
        let status = gpu.physical.api.execute.map(|execute| unsafe {
            gpu.append(|queue| execute(queue, 1, list, ZeHandle::default(), 0, ptr::null()))
        });
        let status = status.filter(|status| !MISSING_FUNCTION.contains(status)).ok_or_else(|| {
            Error::Unsupported(format!(
                "{} cannot replay a recording, which takes Intel's driver 24.17 and loader 1.17",
                gpu.physical.info
            ))
        })?;
        gpu.call("replaying", |_| status)?;
        *last_run = Some(gpu.end_of(QueueKind::Compute)?);
        lists.swap(0, 1);
        Ok(())
    }
}

impl Drop for ClosedList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and idle.
        self.gpu.release(|f| unsafe { (f.destroy_list)(self.list) });
    }
}
