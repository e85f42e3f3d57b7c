//! Loaded kernels, their launches, and graphs of those.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use strata_core::{Launch, Result};
use strata_shaders::{Dispatch, Source};

use super::driver::{Address, CudaLaunch, Object, Own};
use super::gpu::{Gpu, NON_BLOCKING};

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, set to 1.
const OVERLAP: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];
const MOST_WORKGROUP_BYTES: i32 = 8;
/// Other threads may go on using the driver during a capture.
const RELAXED: i32 = 2;

pub(super) struct Module {
    gpu: Arc<Gpu>,
    module: Object,
    function: Object,
    doing: String,
    workgroup: [u32; 3],
    workgroup_bytes: u32,
}

impl Module {
    pub fn load(gpu: &Arc<Gpu>, source: &Source, binary: &[u8]) -> Result<Arc<Self>> {
        let (doing, bytes) = (format!("loading {}", source.entry), source.launch_bytes);
        let entry = CString::new(source.entry.as_str()).unwrap_or_default();
        // SAFETY: the binary is whole, as the vendor's compiler made it.
        let module = gpu.make(&doing, |f, to| unsafe { (f.load_module)(to, binary.as_ptr()) })?;
        // SAFETY: the module is alive.
        let function =
            gpu.make(&doing, |f, to| unsafe { (f.function)(to, module, entry.as_ptr()) })?;
        if let (Own::Cuda { set_function_attribute: set, .. }, 1..) = (&gpu.driver.own, bytes) {
            // SAFETY: the function is alive.
            gpu.call(&doing, |_| unsafe { set(function, MOST_WORKGROUP_BYTES, bytes as i32) })?;
        }
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            module,
            function,
            doing: format!("launching {}", source.entry),
            workgroup: source.workgroup,
            workgroup_bytes: bytes,
        }))
    }

    /// `buffers` are those of the dispatch's bindings. A kernel that `overlaps` may start while
    /// the one before it runs, and waits for it in its own code.
    pub fn launch(
        &self,
        dispatch: &Dispatch,
        buffers: &[Address],
        stream: Object,
        overlaps: bool,
    ) -> Result<()> {
        if dispatch.grid.contains(&0) {
            return Ok(());
        }
        let buffers = buffers.iter().map(|address| ptr::from_ref(address).cast::<c_void>());
        let rows = dispatch.rows.iter().map(|rows| ptr::from_ref(rows).cast());
        let mut parameters: Vec<_> = buffers.chain(rows).map(<*const _>::cast_mut).collect();
        let (parameters, none) = (parameters.as_mut_ptr(), ptr::null_mut());
        let (Self { function, workgroup, workgroup_bytes, .. }, grid) = (self, dispatch.grid);
        // SAFETY: the parameters are those that the printer declares, and the driver copies them.
        self.gpu.call(&self.doing, |f| unsafe {
            match self.gpu.driver.own {
                Own::Cuda { launch, .. } if overlaps => {
                    let (workgroup, workgroup_bytes) = (*workgroup, *workgroup_bytes);
                    let (attributes, attribute_count) = (ptr::from_ref(&OVERLAP), 1);
                    let how = CudaLaunch {
                        grid,
                        workgroup,
                        workgroup_bytes,
                        stream,
                        attributes,
                        attribute_count,
                    };
                    launch(&how, *function, parameters, none)
                }
                _ => {
                    let ([x, y, z], [i, j, k]) = (grid, *workgroup);
                    (f.launch)(
                        *function,
                        x,
                        y,
                        z,
                        i,
                        j,
                        k,
                        *workgroup_bytes,
                        stream,
                        parameters,
                        none,
                    )
                }
            }
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and idle.
        self.gpu.release(|f| unsafe { (f.unload_module)(self.module) });
    }
}

pub(super) struct Graph {
    gpu: Arc<Gpu>,
    instance: Object,
    /// They keep its kernels and buffers alive.
    _launches: Vec<Launch>,
}

impl Graph {
    /// Records what `issue` launches on the first stream that it is given, and on the second
    /// between a wait for the first and a wait by it.
    pub fn capture(
        gpu: &Arc<Gpu>,
        launches: &[Launch],
        issue: impl FnOnce([Object; 2]) -> Result<()>,
    ) -> Result<Self> {
        let doing = "recording";
        // SAFETY: the streams and the graph are ours alone, and are destroyed after their last use.
        let instance = unsafe {
            let create = || gpu.make(doing, |f, to| (f.create_stream)(to, NON_BLOCKING));
            let destroy = |stream| gpu.call(doing, |f| (f.destroy_stream)(stream));
            let stream = create()?;
            let second = create().inspect_err(|_| _ = destroy(stream))?;
            let begun = gpu.call(doing, |f| (f.begin_capture)(stream, RELAXED));
            let issued = begun.and_then(|()| issue([stream, second]));
            let graph = gpu.make(doing, |f, to| (f.end_capture)(stream, to));
            destroy(second).and(destroy(stream))?;
            let instance = (issued.and(graph.clone()))
                .and_then(|graph| gpu.make(doing, |f, to| (f.instantiate)(to, graph, 0)));
            if let Ok(graph) = graph {
                gpu.call(doing, |f| (f.destroy_graph)(graph))?;
            }
            instance?
        };
        Ok(Self { gpu: gpu.clone(), instance, _launches: launches.to_vec() })
    }

    pub fn replay(&self) -> Result<()> {
        // SAFETY: all that it names is alive.
        self.gpu.call("replaying", |f| unsafe { (f.replay)(self.instance, self.gpu.stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the instance is ours, and idle.
        self.gpu.release(|f| unsafe { (f.destroy_instance)(self.instance) });
    }
}
