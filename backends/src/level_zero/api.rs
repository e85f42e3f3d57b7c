//! The part of `ze_api.h` that is used, from a loader that is found at run time.
//!
//! The test driver is compiled against Intel's header, and asserts the same sizes and tags.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;

use strata_core::Result;

use crate::Backend;

/// A `ze_result_t`. Zero is success.
pub(super) type ZeResult = u32;
/// An address in the device's memory or the host's, which share one address space.
pub(super) use crate::native::Address;

pub(super) const NOT_READY: ZeResult = 1;
pub(super) const DEVICE_LOST: ZeResult = 0x7000_0001;
pub(super) const OUT_OF_HOST_MEMORY: ZeResult = 0x7000_0002;
pub(super) const OUT_OF_DEVICE_MEMORY: ZeResult = 0x7000_0003;
pub(super) const BUILD_FAILURE: ZeResult = 0x7000_0004;
pub(super) const REQUIRES_RESET: ZeResult = 0x7000_0006;
pub(super) const DEPENDENCY_UNAVAILABLE: ZeResult = 0x7002_0000;
/// What the loader answers for a function that the driver lacks, depending on the loader's version.
pub(super) const MISSING_FUNCTION: [ZeResult; 2] = [0x7800_0001, 0x7800_0003];

/// Any of the driver's handles. The default is null.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct ZeHandle(usize);

/// A descriptor or a set of properties, behind the header that they all have.
#[repr(C)]
pub(super) struct ZeStruct<T> {
    tag: u32,
    pub next: *mut c_void,
    pub fields: T,
}

/// The fields of a Level Zero structure that come after its header.
pub(super) trait ZeFields: Sized {
    const TAG: u32;

    fn tagged(self) -> ZeStruct<Self> {
        ZeStruct { tag: Self::TAG, next: ptr::null_mut(), fields: self }
    }

    fn blank() -> Self;
}

/// Defines structures, given the `stype` of each and its size in C with the header.
macro_rules! structures {
    ($($name:ident = $tag:literal, $bytes:literal { $($field:ident: $ty:ty),* })*) => {$(
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $ty),* }

        impl ZeFields for $name {
            const TAG: u32 = $tag;

            fn blank() -> Self {
                // SAFETY: every field is an integer or a raw pointer.
                unsafe { std::mem::zeroed() }
            }
        }

        #[cfg(target_pointer_width = "64")]
        const _: () = assert!(size_of::<ZeStruct<$name>>() == $bytes);
    )*};
}

structures! {
    DriverProperties = 0x1, 40 { uuid: [u8; 16], version: u32 }
    DeviceProperties = 0x3, 368 {
        kind: u32, vendor: u32, id: u32, flags: u32, before: [u32; 2], max_allocation: u64,
        between: [u64; 8], name: [u8; 256]
    }
    ComputeProperties = 0x4, 88 {
        max_threads: u32, per_axis: [u32; 6], local_bytes: u32, subgroup_count: u32,
        subgroups: [u32; 8]
    }
    QueueGroupProperties = 0x6, 40 { flags: u32, max_pattern: usize, queues: u32 }
    MemoryProperties = 0x7, 296 { before: [u32; 3], bytes: u64, name: [u8; 256] }
    IpVersion = 0x1000f, 24 { version: u32 }
    UsableMemory = 0x20041, 24 { bytes: u64 }

    ContextDescriptor = 0xd, 24 { flags: u32 }
    QueueDescriptor = 0xe, 40 { group: u32, index: u32, flags: u32, mode: u32, priority: u32 }
    ListDescriptor = 0xf, 24 { group: u32, flags: u32 }
    PoolDescriptor = 0x10, 24 { flags: u32, count: u32 }
    EventDescriptor = 0x11, 32 { index: u32, signal_scope: u32, wait_scope: u32 }
    DeviceMemoryDescriptor = 0x15, 24 { flags: u32, ordinal: u32 }
    HostMemoryDescriptor = 0x16, 24 { flags: u32 }
    ModuleDescriptor = 0x1b, 56 {
        format: u32, len: usize, input: *const u8, flags: *const c_char, constants: *const c_void
    }
    KernelDescriptor = 0x1d, 32 { flags: u32, name: *const c_char }
}

/// Defines [`Api`], the table of the loader's functions.
macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> ZeResult,)*
            /// Loaders before 1.17 lack it, and only graph mode needs it.
            pub execute: Option<Execute>,
        }

        impl Api {
            /// Looks up every function. The error is the name of one that is missing.
            fn bind(library: &'static libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: the types are those of the header, and the library stays loaded.
                unsafe {
                    let execute = library.get(EXECUTE).ok().map(|found| *found);
                    Ok(Self { $($field: *library.get($name).map_err(|_| $name)?,)* execute })
                }
            }
        }
    };
}

type In<T> = *const ZeStruct<T>;
type Out<T> = *mut ZeStruct<T>;
type HandleOut = *mut ZeHandle;
type HandleList = *const ZeHandle;

/// The function that appends closed command lists to an immediate one.
const EXECUTE: &str = "zeCommandListImmediateAppendCommandListsExp";
type Execute =
    unsafe extern "C" fn(ZeHandle, u32, HandleList, ZeHandle, u32, HandleList) -> ZeResult;

functions! {
    init = "zeInit"(u32);
    drivers = "zeDriverGet"(*mut u32, HandleOut);
    driver_properties = "zeDriverGetProperties"(ZeHandle, Out<DriverProperties>);
    devices = "zeDeviceGet"(ZeHandle, *mut u32, HandleOut);
    device_properties = "zeDeviceGetProperties"(ZeHandle, Out<DeviceProperties>);
    compute_properties = "zeDeviceGetComputeProperties"(ZeHandle, Out<ComputeProperties>);
    memories = "zeDeviceGetMemoryProperties"(ZeHandle, *mut u32, Out<MemoryProperties>);
    queue_groups = "zeDeviceGetCommandQueueGroupProperties"(ZeHandle, *mut u32, Out<QueueGroupProperties>);
    can_reach = "zeDeviceCanAccessPeer"(ZeHandle, ZeHandle, *mut u8);
    create_context = "zeContextCreate"(ZeHandle, In<ContextDescriptor>, HandleOut);
    destroy_context = "zeContextDestroy"(ZeHandle);

    allocate = "zeMemAllocDevice"(ZeHandle, In<DeviceMemoryDescriptor>, usize, usize, ZeHandle, *mut Address);
    allocate_host = "zeMemAllocHost"(ZeHandle, In<HostMemoryDescriptor>, usize, usize, *mut Address);
    free = "zeMemFree"(ZeHandle, Address);

    create_immediate_list = "zeCommandListCreateImmediate"(ZeHandle, ZeHandle, In<QueueDescriptor>, HandleOut);
    create_list = "zeCommandListCreate"(ZeHandle, ZeHandle, In<ListDescriptor>, HandleOut);
    close_list = "zeCommandListClose"(ZeHandle);
    destroy_list = "zeCommandListDestroy"(ZeHandle);
    // These end in an event to signal, and a count and a list of events to wait for.
    barrier = "zeCommandListAppendBarrier"(ZeHandle, ZeHandle, u32, HandleList);
    copy = "zeCommandListAppendMemoryCopy"(ZeHandle, Address, Address, usize, ZeHandle, u32, HandleList);
    fill = "zeCommandListAppendMemoryFill"(ZeHandle, Address, *const u32, usize, usize, ZeHandle, u32, HandleList);
    launch = "zeCommandListAppendLaunchKernel"(ZeHandle, ZeHandle, *const [u32; 3], ZeHandle, u32, HandleList);

    create_pool = "zeEventPoolCreate"(ZeHandle, In<PoolDescriptor>, u32, HandleList, HandleOut);
    destroy_pool = "zeEventPoolDestroy"(ZeHandle);
    create_event = "zeEventCreate"(ZeHandle, In<EventDescriptor>, HandleOut);
    await_event = "zeEventHostSynchronize"(ZeHandle, u64);
    reset_event = "zeEventHostReset"(ZeHandle);
    destroy_event = "zeEventDestroy"(ZeHandle);

    create_module = "zeModuleCreate"(ZeHandle, ZeHandle, In<ModuleDescriptor>, HandleOut, HandleOut);
    native_binary = "zeModuleGetNativeBinary"(ZeHandle, *mut usize, *mut u8);
    destroy_module = "zeModuleDestroy"(ZeHandle);
    log_text = "zeModuleBuildLogGetString"(ZeHandle, *mut usize, *mut u8);
    destroy_log = "zeModuleBuildLogDestroy"(ZeHandle);
    create_kernel = "zeKernelCreate"(ZeHandle, In<KernelDescriptor>, HandleOut);
    set_workgroup = "zeKernelSetGroupSize"(ZeHandle, u32, u32, u32);
    set_argument = "zeKernelSetArgumentValue"(ZeHandle, u32, usize, *const c_void);
    destroy_kernel = "zeKernelDestroy"(ZeHandle);
}

impl Api {
    /// Returns the table, and loads the loader on first use.
    pub fn get() -> Result<&'static Self> {
        static API: LazyLock<Result<Api, String>> = LazyLock::new(|| {
            let name = if cfg!(windows) { "ze_loader.dll" } else { "libze_loader.so.1" };
            let advice = "install the Level Zero loader (libze1, or level-zero)";
            let library = open_library(name).map_err(|why| format!("{why}; {advice}"))?;
            Api::bind(library).map_err(|missing| format!("{name} lacks {missing}; {advice}"))
        });
        API.as_ref().map_err(|why| Backend::LevelZero.unavailable(why))
    }
}

/// Loads a library for good, since GPU runtimes do not survive being unloaded.
pub(super) fn open_library(name: &str) -> Result<&'static libloading::Library, String> {
    // SAFETY: it is Intel's library, whose initializers any program may run.
    match unsafe { libloading::Library::new(name) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

/// Returns the string in a buffer that ends in a NUL.
pub(super) fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}
