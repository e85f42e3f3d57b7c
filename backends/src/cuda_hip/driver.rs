//! The table of functions that HIP and CUDA both fill, and the few calls in which they differ.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;

use strata_core::{Error, Result};

use super::library::{NEWEST, VendorLibrary, function_table};
use super::vendor::Vendor;
pub(super) use crate::native::Address;

/// A `CUresult` or a `hipError_t`. Zero is success.
pub(super) type DriverStatus = i32;

pub(super) const OUT_OF_MEMORY: DriverStatus = 2;
const NO_DEVICE: DriverStatus = 100;
pub(super) const NOT_READY: DriverStatus = 600;

/// The targets of AMD's integrated GPUs, which ROCm does not always report as such.
const AMD_INTEGRATED: [&str; 9] = [
    "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152",
    "gfx1153",
];

/// A stream, event, module, function, graph or context. The drivers let any thread use them.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct DriverHandle(usize);

type Parameters = *mut *mut c_void;

function_table!(Functions {
    init(u32) = "hipInit" | "cuInit";
    version(*mut i32) = "hipRuntimeGetVersion" | "cuDriverGetVersion";
    describe_status(DriverStatus, *mut *const c_char) = "hipDrvGetErrorString" | "cuGetErrorString";
    device_count(*mut i32) = "hipGetDeviceCount" | "cuDeviceGetCount";
    device(*mut i32, i32) = "hipDeviceGet" | "cuDeviceGet";
    device_name(*mut u8, i32, i32) = "hipDeviceGetName" | "cuDeviceGetName";
    device_memory(*mut usize, i32) = "hipDeviceTotalMem" | "cuDeviceTotalMem_v2";
    can_reach(*mut i32, i32, i32) = "hipDeviceCanAccessPeer" | "cuDeviceCanAccessPeer";
    free_memory(*mut usize, *mut usize) = "hipMemGetInfo" | "cuMemGetInfo_v2";

    allocate(*mut Address, usize) = "hipMalloc" | "cuMemAlloc_v2";
    free(Address) = "hipFree" | "cuMemFree_v2";
    allocate_pinned(*mut usize, usize, u32) = "hipHostMalloc" | "cuMemHostAlloc";
    free_pinned(*mut u8) = "hipHostFree" | "cuMemFreeHost";
    register(*mut u8, usize, u32) = "hipHostRegister" | "cuMemHostRegister_v2";
    unregister(*mut u8) = "hipHostUnregister" | "cuMemHostUnregister";
    fill(Address, u8, usize, DriverHandle) = "hipMemsetD8Async" | "cuMemsetD8Async";
    upload(Address, *const u8, usize, DriverHandle) = "hipMemcpyHtoDAsync" | "cuMemcpyHtoDAsync_v2";
    download(*mut u8, Address, usize, DriverHandle) = "hipMemcpyDtoHAsync" | "cuMemcpyDtoHAsync_v2";
    copy(Address, Address, usize, DriverHandle) = "hipMemcpyDtoDAsync" | "cuMemcpyDtoDAsync_v2";

    create_stream(*mut DriverHandle, u32) = "hipStreamCreateWithFlags" | "cuStreamCreate";
    destroy_stream(DriverHandle) = "hipStreamDestroy" | "cuStreamDestroy_v2";
    create_event(*mut DriverHandle, u32) = "hipEventCreateWithFlags" | "cuEventCreate";
    record_event(DriverHandle, DriverHandle) = "hipEventRecord" | "cuEventRecord";
    await_event(DriverHandle, DriverHandle, u32) = "hipStreamWaitEvent" | "cuStreamWaitEvent";
    query_event(DriverHandle) = "hipEventQuery" | "cuEventQuery";
    destroy_event(DriverHandle) = "hipEventDestroy" | "cuEventDestroy_v2";

    load_module(*mut DriverHandle, *const u8) = "hipModuleLoadData" | "cuModuleLoadData";
    function(*mut DriverHandle, DriverHandle, *const c_char) = "hipModuleGetFunction" | "cuModuleGetFunction";
    unload_module(DriverHandle) = "hipModuleUnload" | "cuModuleUnload";
    launch(DriverHandle, u32, u32, u32, u32, u32, u32, u32, DriverHandle, Parameters, Parameters) = "hipModuleLaunchKernel" | "cuLaunchKernel";

    begin_capture(DriverHandle, i32) = "hipStreamBeginCapture" | "cuStreamBeginCapture_v2";
    end_capture(DriverHandle, *mut DriverHandle) = "hipStreamEndCapture" | "cuStreamEndCapture";
    instantiate(*mut DriverHandle, DriverHandle, u64) = "hipGraphInstantiateWithFlags" | "cuGraphInstantiateWithFlags";
    replay(DriverHandle, DriverHandle) = "hipGraphLaunch" | "cuGraphLaunch";
    destroy_graph(DriverHandle) = "hipGraphDestroy" | "cuGraphDestroy";
    destroy_instance(DriverHandle) = "hipGraphExecDestroy" | "cuGraphExecDestroy";
});

/// The functions that only one of the two drivers has, or whose arguments differ.
pub(super) enum VendorFunctions {
    Hip {
        properties: unsafe extern "C" fn(*mut HipProperties, i32) -> DriverStatus,
        set_device: unsafe extern "C" fn(i32) -> DriverStatus,
        enable_peer: unsafe extern "C" fn(i32, u32) -> DriverStatus,
    },
    Cuda {
        attribute: unsafe extern "C" fn(*mut i32, i32, i32) -> DriverStatus,
        retain_context: unsafe extern "C" fn(*mut DriverHandle, i32) -> DriverStatus,
        set_context: unsafe extern "C" fn(DriverHandle) -> DriverStatus,
        set_limit: unsafe extern "C" fn(i32, usize) -> DriverStatus,
        enable_peer: unsafe extern "C" fn(DriverHandle, u32) -> DriverStatus,
        set_function_attribute: unsafe extern "C" fn(DriverHandle, i32, i32) -> DriverStatus,
        launch: unsafe extern "C" fn(
            *const CudaLaunch,
            DriverHandle,
            Parameters,
            Parameters,
        ) -> DriverStatus,
        /// Drivers before CUDA 13 lack it.
        copy_batch: Option<CopyBatch>,
    },
}

/// CUDA's `cuMemcpyBatchAsync`. It takes the targets, sources and lengths and their number, then
/// attributes, the first copy that each applies to and their number, and then the stream.
type CopyBatch = unsafe extern "C" fn(
    *const Address,
    *const Address,
    *const usize,
    usize,
    *const [u32; 6],
    *const usize,
    usize,
    DriverHandle,
) -> DriverStatus;

/// HIP's `hipDeviceProp_tR0600`, with the fields that are not read left as padding.
#[repr(C, align(8))]
pub(super) struct HipProperties {
    before: [u8; 396],
    integrated: i32,
    between: [u8; 760],
    architecture: [u8; 256],
    after: [u8; 56],
}

const _: () = assert!(size_of::<HipProperties>() == 1472);

/// CUDA's `CUlaunchConfig`.
#[repr(C)]
pub(super) struct CudaLaunch {
    pub grid: [u32; 3],
    pub workgroup: [u32; 3],
    pub workgroup_bytes: u32,
    pub stream: DriverHandle,
    pub attributes: *const [u64; 9],
    pub attribute_count: u32,
}

/// The properties that a driver reports for one GPU.
pub(super) struct GpuProperties {
    pub id: i32,
    pub name: String,
    pub memory: u64,
    pub is_integrated: bool,
    /// Whether the driver resets the GPU when a kernel runs for long. HIP does not tell, and is
    /// taken to.
    pub has_timeout: bool,
    /// The number of multiprocessors. Only CUDA is asked.
    pub cores: Option<usize>,
    /// The compiler's target, such as `gfx1100` or `sm_90`.
    pub architecture: String,
}

/// A loaded and initialized CUDA or HIP driver.
pub(super) struct Driver {
    pub vendor: Vendor,
    pub call: Functions,
    pub vendor_functions: VendorFunctions,
    /// The major and minor version of CUDA or ROCm.
    pub version: [u32; 2],
}

impl Driver {
    /// Loads and initializes a vendor's driver. With a `root`, it is looked for there alone.
    pub fn load(vendor: Vendor, root: Option<&Path>) -> Result<Self> {
        let (library, needs) = match vendor {
            Vendor::Amd => {
                (VendorLibrary::find(vendor, "amdhip64", 5..=NEWEST, root), "ROCm 6 or later")
            }
            Vendor::Nvidia => {
                (VendorLibrary::find(vendor, "cuda", 1..=1, root), "NVIDIA's driver, 535 or later")
            }
        };
        let absent = |why| vendor.unavailable(format!("{why}; install {needs}"));
        let driver = library.and_then(|library| Self::bind(vendor, &library)).map_err(absent)?;
        // SAFETY: it takes only flags.
        match unsafe { (driver.call.init)(0) } {
            0 => Ok(driver),
            NO_DEVICE => Err(vendor.no_gpu()),
            status => {
                Err(vendor.unavailable(format!("its driver fails: {}", driver.describe(status))))
            }
        }
    }

    fn bind(vendor: Vendor, library: &VendorLibrary) -> Result<Self, String> {
        // SAFETY: the types are those of the vendors' headers.
        let vendor_functions = unsafe {
            match vendor {
                Vendor::Amd => VendorFunctions::Hip {
                    properties: (library.function("hipGetDevicePropertiesR0600"))
                        .map_err(|_| format!("{} is too old", library.path.display()))?,
                    set_device: library.function("hipSetDevice")?,
                    enable_peer: library.function("hipDeviceEnablePeerAccess")?,
                },
                Vendor::Nvidia => VendorFunctions::Cuda {
                    attribute: library.function("cuDeviceGetAttribute")?,
                    retain_context: library.function("cuDevicePrimaryCtxRetain")?,
                    set_context: library.function("cuCtxSetCurrent")?,
                    set_limit: library.function("cuCtxSetLimit")?,
                    enable_peer: library.function("cuCtxEnablePeerAccess")?,
                    set_function_attribute: library.function("cuFuncSetAttribute")?,
                    launch: library.function("cuLaunchKernelEx")?,
                    copy_batch: library.function("cuMemcpyBatchAsync_v2").ok(),
                },
            }
        };
        let call = Functions::load(library, vendor)?;
        let mut number = 0;
        // SAFETY: it writes one integer.
        unsafe { (call.version)(&mut number) };
        let version = match (vendor, number as u32) {
            (Vendor::Amd, number) => [number / 10_000_000, number / 100_000 % 100],
            (Vendor::Nvidia, number) => [number / 1000, number / 10 % 100],
        };
        if vendor == Vendor::Nvidia && version < [12, 2] {
            return Err(format!("the driver is for CUDA {}.{}", version[0], version[1]));
        }
        Ok(Self { vendor, call, vendor_functions, version })
    }

    /// Returns the driver's GPUs with the discrete ones first. It is an error if there are none.
    pub fn gpus(&self) -> Result<Vec<GpuProperties>> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        match unsafe { (self.call.device_count)(&mut count) } {
            0 | NO_DEVICE if count == 0 => return Err(self.vendor.no_gpu()),
            status => self.check(status)?,
        }
        let mut gpus = (0..count).map(|i| self.gpu_properties(i)).collect::<Result<Vec<_>>>()?;
        gpus.sort_by_key(|gpu| gpu.is_integrated);
        Ok(gpus)
    }

    fn gpu_properties(&self, ordinal: i32) -> Result<GpuProperties> {
        let mut id = 0;
        let mut name = [0; 256];
        let mut memory = 0;
        // SAFETY: each call writes to a place of the size that it expects, and zeros are valid
        // properties.
        let (is_integrated, has_timeout, cores, architecture) = unsafe {
            self.check((self.call.device)(&mut id, ordinal))?;
            self.check((self.call.device_name)(name.as_mut_ptr(), 255, id))?;
            self.check((self.call.device_memory)(&mut memory, id))?;
            match self.vendor_functions {
                VendorFunctions::Hip { properties, .. } => {
                    let mut found = std::mem::zeroed();
                    self.check(properties(&mut found, id))?;
                    // Options such as `:xnack-` follow the name.
                    let name: String = text(&found.architecture).split(':').take(1).collect();
                    (found.integrated != 0 || AMD_INTEGRATED.contains(&&*name), true, None, name)
                }
                VendorFunctions::Cuda { attribute, .. } => {
                    let [integrated, timeout, cores, major, minor] =
                        [18, 17, 16, 75, 76].map(|which| {
                            let mut value = 0;
                            self.check(attribute(&mut value, which, id)).map(|()| value)
                        });
                    let name = format!("sm_{}{}", major?, minor?);
                    (integrated? != 0, timeout? != 0, Some(cores? as usize), name)
                }
            }
        };
        Ok(GpuProperties {
            id,
            name: text(&name),
            memory: memory as u64,
            is_integrated,
            has_timeout,
            cores,
            architecture,
        })
    }

    fn check(&self, status: DriverStatus) -> Result<()> {
        let failure = || Error::Device {
            device: format!("the {} driver", self.vendor.backend()),
            message: self.describe(status),
        };
        if status == 0 { Ok(()) } else { Err(failure()) }
    }

    /// Returns the driver's message for a status.
    pub fn describe(&self, status: DriverStatus) -> String {
        let mut words = ptr::null();
        // SAFETY: it gives a static string, or leaves null.
        let words = unsafe {
            (self.call.describe_status)(status, &mut words);
            if words.is_null() { c"unknown" } else { CStr::from_ptr(words) }
        };
        format!("{} (error {status})", words.to_string_lossy())
    }
}

/// Returns the string in a buffer that ends in a NUL.
pub(super) fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}
