//! Loaded kernels, and closed lists of their launches.

use std::ffi::CString;
use std::path::Path;
use std::ptr;
use std::sync::{Arc, Mutex};

use strata_core::{Launch, Result};
use strata_shaders::{Dispatch, Shader};

use super::api::{Address, Fields, KernelDescriptor, ListDescriptor, Object};
use super::compiler;
use super::gpu::{Gpu, Point};
use crate::common::lock;
use crate::native::{Mark, PATIENCE, Queue};

const IN_ORDER: u32 = 8;

pub(super) struct Module {
    gpu: Arc<Gpu>,
    module: Object,
    /// It holds its arguments until a list copies them, so it takes one thread at a time.
    kernel: Mutex<Object>,
    doing: String,
}

impl Module {
    pub fn build(gpu: &Arc<Gpu>, shader: &Shader, cache: Option<&Path>) -> Result<Arc<Self>> {
        let generation = gpu.card.generation;
        let source = strata_shaders::print(shader, &[], generation.dialect())?;
        let module = compiler::build(gpu, &source, generation.flags(shader), cache)?;
        let doing = format!("launching {}", source.entry);
        let built = Self { gpu: gpu.clone(), module, kernel: Mutex::default(), doing };
        let (name, [x, y, z]) = (CString::new(source.entry).unwrap_or_default(), source.workgroup);
        let how = KernelDescriptor { flags: 0, name: name.as_ptr() }.tagged();
        // SAFETY: the module and the name are alive.
        unsafe {
            let kernel = gpu.make(&built.doing, |f, to| (f.create_kernel)(module, &how, to))?;
            *lock(&built.kernel) = kernel;
            gpu.call(&built.doing, |f| (f.set_workgroup)(kernel, x, y, z))?;
        }
        Ok(Arc::new(built))
    }

    /// `buffers` are those of the dispatch's bindings.
    pub fn append(&self, list: Object, dispatch: &Dispatch, buffers: &[Address]) -> Result<()> {
        if dispatch.grid.contains(&0) {
            return Ok(());
        }
        let (gpu, kernel) = (&self.gpu, lock(&self.kernel));
        let buffers = buffers.iter().map(bytemuck::bytes_of);
        // SAFETY: the arguments are those that the printer declares, and the driver copies them.
        // The kernels are our own, and stay within buffers whose sizes were checked.
        unsafe {
            for (i, value) in (0..).zip(buffers.chain(dispatch.rows.iter().map(bytemuck::bytes_of)))
            {
                let (len, value) = (value.len(), value.as_ptr().cast());
                gpu.call(&self.doing, |f| (f.set_argument)(*kernel, i, len, value))?;
            }
            let (grid, no_event) = (&dispatch.grid, Object::default());
            gpu.call(&self.doing, |f| (f.launch)(list, *kernel, grid, no_event, 0, ptr::null()))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let kernel = *lock(&self.kernel);
        // SAFETY: both are ours, and idle.
        self.gpu.release(|f| unsafe {
            if kernel != Object::default() {
                (f.destroy_kernel)(kernel);
            }
            (f.destroy_module)(self.module)
        });
    }
}

/// A list may not be submitted while it runs. So there are two that take turns, and the host can
/// still queue one step ahead.
pub(super) struct Replay {
    lists: Mutex<[ClosedList; 2]>,
    /// They keep its kernels and buffers alive.
    _launches: Vec<Launch>,
}

struct ClosedList {
    gpu: Arc<Gpu>,
    list: Object,
    last_run: Option<Point>,
}

impl Replay {
    /// Records what `append` adds to the list that it is given.
    pub fn record(
        gpu: &Arc<Gpu>,
        launches: &[Launch],
        append: impl Fn(Object) -> Result<()>,
    ) -> Result<Self> {
        let how = ListDescriptor { group: gpu.card.compute_group, flags: IN_ORDER }.tagged();
        // SAFETY: the list is ours alone.
        let record = || -> Result<_> {
            let list = gpu.make("recording", |f, to| unsafe {
                (f.create_list)(gpu.context, gpu.card.device, &how, to)
            })?;
            let owned = ClosedList { gpu: gpu.clone(), list, last_run: None };
            append(list)?;
            gpu.call("recording", |f| unsafe { (f.close_list)(list) }).map(|()| owned)
        };
        Ok(Self { lists: Mutex::new([record()?, record()?]), _launches: launches.to_vec() })
    }

    pub fn run(&self) -> Result<()> {
        let mut lists = lock(&self.lists);
        let ClosedList { gpu, list, last_run } = &mut lists[0];
        last_run.iter().try_for_each(|mark| mark.wait(PATIENCE))?;
        // SAFETY: the list is idle, and all that it names is alive.
        gpu.call("replaying", |f| unsafe {
            gpu.append(|queue| (f.execute)(queue, 1, list, Object::default(), 0, ptr::null()))
        })?;
        *last_run = Some(gpu.end_of(Queue::Work)?);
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
