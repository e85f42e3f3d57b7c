//! The compilation of OpenCL C to a module, by the driver itself or else through SPIR-V from
//! Intel's ocloc.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::sync::LazyLock;
use std::{ptr, slice};

use parking_lot::Mutex;
use strata_core::{Error, Result};
use strata_shaders::CSource;

use super::api::{self, ModuleDescriptor, ZeFields, ZeHandle, ZeResult, open_library};
use super::gpu::LevelZeroGpu;
use crate::native::kernel_cache;

const SPIRV: u32 = 0;
const NATIVE: u32 = 1;
/// The module format for source code. It is not in the specification, and Intel's driver takes it
/// from 25.44 on.
const OPENCL_C: u32 = 3;

/// The status and log of a module that the driver did not build.
struct BuildFailure {
    status: ZeResult,
    log: String,
}

/// Builds a module, from the kernel cache if it is there. The caller must destroy it.
pub(super) fn build(
    gpu: &LevelZeroGpu,
    source: &CSource,
    flags: &str,
    cache: Option<&Path>,
) -> Result<ZeHandle> {
    let physical = &gpu.physical;
    let key = (&physical.info.name, &physical.info.driver, physical.version, flags, &source.text);
    let binary = kernel_cache::cached(cache, key, || compile(gpu, source, flags))?;
    create(gpu, NATIVE, &binary, "").map_err(|failed| failure(gpu, source, failed))
}

/// Compiles a kernel, and returns its native binary.
fn compile(gpu: &LevelZeroGpu, source: &CSource, flags: &str) -> Result<Vec<u8>> {
    let text = [source.text.as_bytes(), b"\0"].concat();
    let module = match create(gpu, OPENCL_C, &text, flags) {
        Err(failed) if !is_final(&failed) => create(gpu, SPIRV, &spirv(gpu, &text, flags)?, flags),
        built => built,
    };
    let module = module.map_err(|failed| failure(gpu, source, failed))?;
    // SAFETY: the module is ours, and is not used after it is destroyed.
    unsafe {
        let (status, binary) = sized(|len, to| (gpu.physical.api.native_binary)(module, len, to));
        (gpu.physical.api.destroy_module)(module);
        gpu.call("compiling", |_| status).map(|()| binary)
    }
}

/// Returns whether a failure is final. It is not where the driver may merely be unable to read
/// source code.
fn is_final(BuildFailure { status, log }: &BuildFailure) -> bool {
    match *status {
        api::BUILD_FAILURE => log.contains("error"),
        api::DEVICE_LOST | api::OUT_OF_HOST_MEMORY | api::OUT_OF_DEVICE_MEMORY => true,
        _ => false,
    }
}

fn create(
    gpu: &LevelZeroGpu,
    format: u32,
    input: &[u8],
    flags: &str,
) -> Result<ZeHandle, BuildFailure> {
    let f = gpu.physical.api;
    let options = CString::new(flags).unwrap_or_default();
    let len = input.len();
    let input = input.as_ptr();
    let flags = options.as_ptr();
    let how = ModuleDescriptor { format, len, input, flags, constants: ptr::null() }.tagged();
    let (mut module, mut log) = Default::default();
    // SAFETY: the descriptor's memory outlives the call, and the log is ours to destroy.
    unsafe {
        let status =
            (f.create_module)(gpu.context, gpu.physical.device, &how, &mut module, &mut log);
        let mut words = Vec::new();
        if log != ZeHandle::default() {
            words = sized(|len, to| (f.log_text)(log, len, to)).1;
            (f.destroy_log)(log);
        }
        if status == 0 { Ok(module) } else { Err(BuildFailure { status, log: api::text(&words) }) }
    }
}

/// Returns the bytes from a function that is called once for the length, and again for the bytes.
fn sized(call: impl Fn(*mut usize, *mut u8) -> ZeResult) -> (ZeResult, Vec<u8>) {
    let mut len = 0;
    let status = call(&mut len, ptr::null_mut());
    let mut bytes = vec![0; len];
    (if status == 0 { call(&mut len, bytes.as_mut_ptr()) } else { status }, bytes)
}

fn failure(
    gpu: &LevelZeroGpu,
    source: &CSource,
    BuildFailure { status, log }: BuildFailure,
) -> Error {
    let doing = format!("building {}", source.entry);
    let device = &gpu.physical.info;
    match gpu.call(&doing, |_| status) {
        _ if status == api::DEPENDENCY_UNAVAILABLE => no_compiler(gpu, log.trim()),
        Err(error) if status != api::BUILD_FAILURE => error,
        _ => Error::Unsupported(format!("{device} failed in {doing}: {}", log.trim())),
    }
}

fn no_compiler(gpu: &LevelZeroGpu, why: &str) -> Error {
    Error::Unsupported(format!(
        "{} has no working kernel compiler ({why}); install libigc2 and libigdfcl2 \
         (intel-graphics-compiler), and with a driver older than 25.44 also intel-ocloc",
        gpu.physical.info
    ))
}

/// The files that ocloc makes: a count, and that many contents, lengths and names.
type OclocOutputs = (*mut u32, *mut *mut *mut u8, *mut *mut u64, *mut *mut *mut c_char);

#[rustfmt::skip]
type Invoke = unsafe extern "C" fn(
    u32, *const *const c_char,
    u32, *const *const u8, *const u64, *const *const c_char,
    u32, *const *const u8, *const u64, *const *const c_char,
    *mut u32, *mut *mut *mut u8, *mut *mut u64, *mut *mut *mut c_char,
) -> i32;
type Free =
    unsafe extern "C" fn(*mut u32, *mut *mut *mut u8, *mut *mut u64, *mut *mut *mut c_char) -> i32;

/// Compiles source code to SPIR-V with ocloc. `text` must end in a NUL.
fn spirv(gpu: &LevelZeroGpu, text: &[u8], flags: &str) -> Result<Vec<u8>> {
    // ocloc swaps the process's signal handlers while it runs, so one thread calls it at a time.
    static OCLOC: LazyLock<Result<Mutex<(Invoke, Free)>, String>> = LazyLock::new(|| {
        let library = open_library(if cfg!(windows) { "ocloc64.dll" } else { "libocloc.so" })?;
        // SAFETY: the types are those of `ocloc_api.h`.
        let found = unsafe { (library.get("oclocInvoke"), library.get("oclocFreeOutput")) };
        let (Ok(invoke), Ok(free)) = found else { return Err("ocloc is too old".into()) };
        Ok(Mutex::new((*invoke, *free)))
    });
    let ocloc = OCLOC.as_ref().map_err(|why| no_compiler(gpu, why))?.lock();
    let device = gpu.physical.version.map(|part| part.to_string()).join(".");
    let words = [
        "ocloc",
        "compile",
        "-q",
        "-spv_only",
        "-file",
        "k.cl",
        "-device",
        &device,
        "-options",
        flags,
    ];
    let words = words.map(|word| CString::new(word).unwrap_or_default());
    let arguments = words.each_ref().map(|word| word.as_ptr());
    let mut count = 0;
    let mut data = ptr::null_mut();
    let mut lens = ptr::null_mut();
    let mut names = ptr::null_mut();
    let made: OclocOutputs = (&mut count, &mut data, &mut lens, &mut names);
    // SAFETY: there is one source and no header, and the files are read before they are freed.
    #[rustfmt::skip]
    let (status, binary, log) = unsafe {
        let status = ocloc.0(
            arguments.len() as u32, arguments.as_ptr(),
            1, &text.as_ptr(), &(text.len() as u64), &c"k.cl".as_ptr(),
            0, ptr::null(), ptr::null(), ptr::null(),
            made.0, made.1, made.2, made.3,
        );
        let file = |suffix: &[u8]| {
            let is_it = |&i: &usize| CStr::from_ptr(*names.add(i)).to_bytes().ends_with(suffix);
            let i = (0..count as usize).find(is_it)?;
            Some(slice::from_raw_parts(*data.add(i), *lens.add(i) as usize).to_vec())
        };
        let binary = file(b".spv");
        let log = file(b"stdout.log");
        ocloc.1(made.0, made.1, made.2, made.3);
        (status, binary, log.unwrap_or_default())
    };
    let why = || format!("ocloc gave {status}: {}", String::from_utf8_lossy(&log).trim());
    binary.filter(|_| status == 0).ok_or_else(|| no_compiler(gpu, &why()))
}
