//! Loaded kernels, their launches, and CUDA or HIP graphs of launches.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use strata_core::{Launch, Result};
use strata_shaders::{CSource, Dispatch};

use super::driver::{Address, CudaLaunch, DriverHandle, VendorFunctions};
use super::gpu::{CudaHipGpu, NON_BLOCKING};

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, set to 1.
const OVERLAP: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];
/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MOST_WORKGROUP_BYTES: i32 = 8;
/// The capture mode in which other threads may go on using the driver.
const RELAXED: i32 = 2;

/// A loaded module with one kernel.
pub(super) struct CudaHipModule {
    gpu: Arc<CudaHipGpu>,
    module: DriverHandle,
    function: DriverHandle,
    doing: String,
    workgroup: [u32; 3],
    workgroup_bytes: u32,
}

impl CudaHipModule {
    pub fn load(gpu: &Arc<CudaHipGpu>, source: &CSource, binary: &[u8]) -> Result<Arc<Self>> {
        let doing = format!("loading {}", source.entry);
        let bytes = source.launch_bytes;
        let entry = CString::new(source.entry.as_str()).unwrap_or_default();
        // SAFETY: the binary is whole, as the vendor's compiler made it.
        let module = gpu.make(&doing, |f, to| unsafe { (f.load_module)(to, binary.as_ptr()) })?;
        // SAFETY: the module is alive.
        let function =
            gpu.make(&doing, |f, to| unsafe { (f.function)(to, module, entry.as_ptr()) })?;
        if let (VendorFunctions::Cuda { set_function_attribute: set, .. }, 1..) =
            (&gpu.driver.vendor_functions, bytes)
        {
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

    /// Launches the kernel with `buffers`, the addresses of the dispatch's bindings. With an
    /// `overlap`, it may start while the one before it runs, and waits for it in its own code.
    /// Meanwhile it prefetches so many bytes of each binding.
    pub fn launch(
        &self,
        dispatch: &Dispatch,
        buffers: &[Address],
        stream: DriverHandle,
        overlap: Option<&[u32]>,
    ) -> Result<()> {
        if dispatch.grid.contains(&0) {
            return Ok(());
        }
        let buffers = buffers.iter().map(|address| ptr::from_ref(address).cast::<c_void>());
        let rows = dispatch.rows.iter().map(|rows| ptr::from_ref(rows).cast());
        // Only a kernel for CUDA has these last parameters, and HIP does not look past the others.
        let prefetched = (0..buffers.len()).map(|index| {
            ptr::from_ref(overlap.and_then(|bytes| bytes.get(index)).unwrap_or(&0)).cast()
        });
        let mut parameters: Vec<_> =
            buffers.chain(rows).chain(prefetched).map(<*const _>::cast_mut).collect();
        let parameters = parameters.as_mut_ptr();
        let none = ptr::null_mut();
        let Self { function, workgroup, workgroup_bytes, .. } = self;
        let grid = dispatch.grid;
        // SAFETY: the parameters are those that the printer declares, and the driver copies them.
        self.gpu.call(&self.doing, |f| unsafe {
            match self.gpu.driver.vendor_functions {
                VendorFunctions::Cuda { launch, .. } if overlap.is_some() => {
                    let workgroup = *workgroup;
                    let workgroup_bytes = *workgroup_bytes;
                    let attributes = ptr::from_ref(&OVERLAP);
                    let attribute_count = 1;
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
                    let [x, y, z] = grid;
                    let [i, j, k] = *workgroup;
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

impl Drop for CudaHipModule {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and idle.
        self.gpu.release(|f| unsafe { (f.unload_module)(self.module) });
    }
}

/// An instantiated CUDA or HIP graph, which is this backend's recording.
pub(super) struct CapturedGraph {
    gpu: Arc<CudaHipGpu>,
    instance: DriverHandle,
    /// The launches keep the graph's kernels and buffers alive.
    _launches: Vec<Launch>,
}

impl CapturedGraph {
    /// Captures what `issue` launches on the two streams that it is given. The second stream must
    /// begin by waiting for the first, and the first must end by waiting for the second.
    pub fn capture(
        gpu: &Arc<CudaHipGpu>,
        launches: &[Launch],
        issue: impl FnOnce([DriverHandle; 2]) -> Result<()>,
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

impl Drop for CapturedGraph {
    fn drop(&mut self) {
        // SAFETY: the instance is ours, and idle.
        self.gpu.release(|f| unsafe { (f.destroy_instance)(self.instance) });
    }
}
