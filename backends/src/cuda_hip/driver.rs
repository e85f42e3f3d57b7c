//! The table of functions that HIP and CUDA both fill, and the few calls in which they differ.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;

use strata_core::{Error, Result};

use super::Vendor;
use super::library::{Library, NEWEST, function_table};
pub(super) use crate::native::Address;

pub(super) type Status = i32;

pub(super) const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
pub(super) const NOT_READY: Status = 600;

/// A stream, event, module, function, graph or context. The drivers let any thread use them.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Object(usize);

type Parameters = *mut *mut c_void;

function_table!(Functions {
    init(u32) = "hipInit" | "cuInit";
    version(*mut i32) = "hipRuntimeGetVersion" | "cuDriverGetVersion";
    describe_status(Status, *mut *const c_char) = "hipDrvGetErrorString" | "cuGetErrorString";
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
    fill(Address, u8, usize, Object) = "hipMemsetD8Async" | "cuMemsetD8Async";
    upload(Address, *const u8, usize, Object) = "hipMemcpyHtoDAsync" | "cuMemcpyHtoDAsync_v2";
    download(*mut u8, Address, usize, Object) = "hipMemcpyDtoHAsync" | "cuMemcpyDtoHAsync_v2";
    copy(Address, Address, usize, Object) = "hipMemcpyDtoDAsync" | "cuMemcpyDtoDAsync_v2";

    create_stream(*mut Object, u32) = "hipStreamCreateWithFlags" | "cuStreamCreate";
    destroy_stream(Object) = "hipStreamDestroy" | "cuStreamDestroy_v2";
    create_event(*mut Object, u32) = "hipEventCreateWithFlags" | "cuEventCreate";
    record_event(Object, Object) = "hipEventRecord" | "cuEventRecord";
    await_event(Object, Object, u32) = "hipStreamWaitEvent" | "cuStreamWaitEvent";
    query_event(Object) = "hipEventQuery" | "cuEventQuery";
    destroy_event(Object) = "hipEventDestroy" | "cuEventDestroy_v2";

    load_module(*mut Object, *const u8) = "hipModuleLoadData" | "cuModuleLoadData";
    function(*mut Object, Object, *const c_char) = "hipModuleGetFunction" | "cuModuleGetFunction";
    unload_module(Object) = "hipModuleUnload" | "cuModuleUnload";
    launch(Object, u32, u32, u32, u32, u32, u32, u32, Object, Parameters, Parameters) = "hipModuleLaunchKernel" | "cuLaunchKernel";

    begin_capture(Object, i32) = "hipStreamBeginCapture" | "cuStreamBeginCapture_v2";
    end_capture(Object, *mut Object) = "hipStreamEndCapture" | "cuStreamEndCapture";
    instantiate(*mut Object, Object, u64) = "hipGraphInstantiateWithFlags" | "cuGraphInstantiateWithFlags";
    replay(Object, Object) = "hipGraphLaunch" | "cuGraphLaunch";
    destroy_graph(Object) = "hipGraphDestroy" | "cuGraphDestroy";
    destroy_instance(Object) = "hipGraphExecDestroy" | "cuGraphExecDestroy";
});

pub(super) enum Own {
    Hip {
        properties: unsafe extern "C" fn(*mut HipProperties, i32) -> Status,
        set_device: unsafe extern "C" fn(i32) -> Status,
        enable_peer: unsafe extern "C" fn(i32, u32) -> Status,
    },
    Cuda {
        attribute: unsafe extern "C" fn(*mut i32, i32, i32) -> Status,
        retain_context: unsafe extern "C" fn(*mut Object, i32) -> Status,
        set_context: unsafe extern "C" fn(Object) -> Status,
        enable_peer: unsafe extern "C" fn(Object, u32) -> Status,
        set_function_attribute: unsafe extern "C" fn(Object, i32, i32) -> Status,
        launch: unsafe extern "C" fn(*const CudaLaunch, Object, Parameters, Parameters) -> Status,
    },
}

/// `hipDeviceProp_tR0600`.
#[repr(C, align(8))]
pub(super) struct HipProperties {
    before: [u8; 396],
    integrated: i32,
    between: [u8; 760],
    architecture: [u8; 256],
    after: [u8; 56],
}

const _: () = assert!(size_of::<HipProperties>() == 1472);

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct CudaLaunch {
    pub grid: [u32; 3],
    pub workgroup: [u32; 3],
    pub workgroup_bytes: u32,
    pub stream: Object,
    pub attributes: *const [u64; 9],
    pub attribute_count: u32,
}

/// What a driver says of a device.
pub(super) struct Card {
    pub id: i32,
    pub name: String,
    pub memory: u64,
    pub is_integrated: bool,
    /// Its multiprocessors. Only CUDA is asked.
    pub cores: Option<usize>,
    /// Such as `gfx1100` or `sm_90`.
    pub architecture: String,
}

pub(super) struct Driver {
    pub vendor: Vendor,
    pub call: Functions,
    pub own: Own,
    /// Major and minor.
    pub version: [u32; 2],
}

impl Driver {
    pub fn load(vendor: Vendor, root: Option<&Path>) -> Result<Self> {
        let (library, needs) = match vendor {
            Vendor::Amd => (Library::find(vendor, "amdhip64", 5..=NEWEST, root), "ROCm 6 or later"),
            Vendor::Nvidia => {
                (Library::find(vendor, "cuda", 1..=1, root), "NVIDIA's driver, 535 or later")
            }
        };
        let absent = |why| vendor.absent(format!("{why}; install {needs}"));
        let driver = library.and_then(|library| Self::bind(vendor, &library)).map_err(absent)?;
        // SAFETY: it takes only flags.
        match unsafe { (driver.call.init)(0) } {
            0 => Ok(driver),
            NO_DEVICE => Err(vendor.no_card()),
            status => Err(vendor.absent(format!("its driver fails: {}", driver.describe(status)))),
        }
    }

    fn bind(vendor: Vendor, library: &Library) -> Result<Self, String> {
        // SAFETY: the types are those of the vendors' headers.
        let own = unsafe {
            match vendor {
                Vendor::Amd => Own::Hip {
                    properties: (library.function("hipGetDevicePropertiesR0600"))
                        .map_err(|_| format!("{} is too old", library.path.display()))?,
                    set_device: library.function("hipSetDevice")?,
                    enable_peer: library.function("hipDeviceEnablePeerAccess")?,
                },
                Vendor::Nvidia => Own::Cuda {
                    attribute: library.function("cuDeviceGetAttribute")?,
                    retain_context: library.function("cuDevicePrimaryCtxRetain")?,
                    set_context: library.function("cuCtxSetCurrent")?,
                    enable_peer: library.function("cuCtxEnablePeerAccess")?,
                    set_function_attribute: library.function("cuFuncSetAttribute")?,
                    launch: library.function("cuLaunchKernelEx")?,
                },
            }
        };
        let (call, mut number) = (Functions::load(library, vendor)?, 0);
        // SAFETY: it writes one integer.
        unsafe { (call.version)(&mut number) };
        let version = match (vendor, number as u32) {
            (Vendor::Amd, number) => [number / 10_000_000, number / 100_000 % 100],
            (Vendor::Nvidia, number) => [number / 1000, number / 10 % 100],
        };
        if vendor == Vendor::Nvidia && version < [12, 2] {
            return Err(format!("the driver is for CUDA {}.{}", version[0], version[1]));
        }
        Ok(Self { vendor, call, own, version })
    }

    pub fn cards(&self) -> Result<Vec<Card>> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        match unsafe { (self.call.device_count)(&mut count) } {
            0 | NO_DEVICE if count == 0 => Err(self.vendor.no_card()),
            status => self.ask(status).and_then(|()| (0..count).map(|i| self.card(i)).collect()),
        }
    }

    fn card(&self, ordinal: i32) -> Result<Card> {
        let (mut id, mut name, mut memory) = (0, [0; 256], 0);
        // SAFETY: each call writes to a place of the size that it expects, and zeros are valid
        // properties.
        let (is_integrated, cores, architecture) = unsafe {
            self.ask((self.call.device)(&mut id, ordinal))?;
            self.ask((self.call.device_name)(name.as_mut_ptr(), 255, id))?;
            self.ask((self.call.device_memory)(&mut memory, id))?;
            match self.own {
                Own::Hip { properties, .. } => {
                    let mut found = std::mem::zeroed();
                    self.ask(properties(&mut found, id))?;
                    // Options such as `:xnack-` follow the name.
                    let name = text(&found.architecture).split(':').take(1).collect();
                    (found.integrated != 0, None, name)
                }
                Own::Cuda { attribute, .. } => {
                    let [integrated, cores, major, minor] = [18, 16, 75, 76].map(|which| {
                        let mut value = 0;
                        self.ask(attribute(&mut value, which, id)).map(|()| value)
                    });
                    (integrated? != 0, Some(cores? as usize), format!("sm_{}{}", major?, minor?))
                }
            }
        };
        Ok(Card {
            id,
            name: text(&name),
            memory: memory as u64,
            is_integrated,
            cores,
            architecture,
        })
    }

    fn ask(&self, status: Status) -> Result<()> {
        let failure = || Error::Device {
            device: format!("the {} driver", self.vendor.backend()),
            message: self.describe(status),
        };
        if status == 0 { Ok(()) } else { Err(failure()) }
    }

    pub fn describe(&self, status: Status) -> String {
        let mut words = ptr::null();
        // SAFETY: it gives a static string, or leaves null.
        let words = unsafe {
            (self.call.describe_status)(status, &mut words);
            if words.is_null() { c"unknown" } else { CStr::from_ptr(words) }
        };
        format!("{} (error {status})", words.to_string_lossy())
    }
}

pub(super) fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}
