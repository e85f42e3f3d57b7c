//! The run-time compilers, NVRTC and hiprtc. They need no GPU.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr;

use strata_core::{Error, Result};
use strata_shaders::CSource;

use super::architecture::GpuArchitecture;
use super::driver::{DriverHandle, text};
use super::library::{NEWEST, VendorLibrary, function_table};
use super::options::CudaHipOptions;
use super::vendor::Vendor;
use crate::native::kernel_cache;

type Strings = *const *const c_char;

function_table!(Functions {
    version(*mut i32, *mut i32) = "hiprtcVersion" | "nvrtcVersion";
    create(*mut DriverHandle, *const c_char, *const c_char, i32, Strings, Strings) = "hiprtcCreateProgram" | "nvrtcCreateProgram";
    compile(DriverHandle, i32, Strings) = "hiprtcCompileProgram" | "nvrtcCompileProgram";
    log_size(DriverHandle, *mut usize) = "hiprtcGetProgramLogSize" | "nvrtcGetProgramLogSize";
    log(DriverHandle, *mut u8) = "hiprtcGetProgramLog" | "nvrtcGetProgramLog";
    binary_size(DriverHandle, *mut usize) = "hiprtcGetCodeSize" | "nvrtcGetCUBINSize";
    binary(DriverHandle, *mut u8) = "hiprtcGetCode" | "nvrtcGetCUBIN";
    destroy(*mut DriverHandle) = "hiprtcDestroyProgram" | "nvrtcDestroyProgram";
});

/// NVRTC or hiprtc, which turns printed kernels into machine code and caches that on disk.
pub struct Compiler {
    call: Functions,
    /// The library's path, its version and the runtime's, for cache keys and fingerprints.
    pub(super) identity: String,
    cache: Option<PathBuf>,
}

impl Compiler {
    /// Loads the newest compiler of a vendor.
    pub fn load(vendor: Vendor, options: &CudaHipOptions) -> Result<Self> {
        Self::for_runtime(vendor, [NEWEST, 0], options)
    }

    /// Loads the newest compiler that suits a driver, which cannot load the code of a compiler from
    /// a later major version.
    pub(super) fn for_runtime(
        vendor: Vendor,
        runtime: [u32; 2],
        options: &CudaHipOptions,
    ) -> Result<Self> {
        let (stem, oldest, remedy) = match vendor {
            Vendor::Amd => ("hiprtc", 6, "install ROCm's hiprtc, or set ROCM_PATH"),
            Vendor::Nvidia => (
                "nvrtc",
                12,
                "install NVRTC: it comes with this program's `cuda` extra in pip, or with the \
                 CUDA toolkit (set CUDA_PATH to the folder above its lib)",
            ),
        };
        let absent = |why| vendor.unavailable(format!("{why}; {remedy}"));
        let library =
            VendorLibrary::find(vendor, stem, oldest..=runtime[0], options.root.as_deref());
        let library = library.map_err(absent)?;
        let call = Functions::load(&library, vendor).map_err(absent)?;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it writes two integers.
        unsafe { (call.version)(&mut major, &mut minor) };
        match vendor {
            Vendor::Nvidia if cfg!(windows) => {
                library.preload(&format!("nvrtc-builtins64_{major}{minor}.dll"))
            }
            Vendor::Nvidia => library.preload(&format!("libnvrtc-builtins.so.{major}.{minor}")),
            Vendor::Amd if cfg!(windows) => {
                let own = library.path.file_name().unwrap_or_default().to_string_lossy();
                library.preload(&own.replace("hiprtc", "hiprtc-builtins"))
            }
            Vendor::Amd => {}
        }
        tracing::debug!("compiling with {}", library.path.display());
        let identity = format!("{} {major}.{minor} {runtime:?}", library.path.display());
        Ok(Self { call, identity, cache: options.cache.clone() })
    }

    /// Returns the kernel as a cubin or an AMD code object. Several threads may call this at once.
    pub fn compile(&self, source: &CSource, architecture: &GpuArchitecture) -> Result<Vec<u8>> {
        let name = &architecture.name;
        let flags = architecture.flags();
        let cache: Option<&Path> = self.cache.as_deref();
        kernel_cache::cached(cache, (&self.identity, &flags, &source.text), || {
            self.run(source, &flags).map_err(|log| {
                let log: Vec<_> = log.lines().take(12).collect();
                Error::Unsupported(format!(
                    "{} does not compile for {name}; update the compiler, or use --backend wgpu\n{}",
                    source.entry,
                    log.join("\n")
                ))
            })
        })
    }

    /// Runs the compiler, and returns the binary or else the compiler's log.
    fn run(&self, source: &CSource, flags: &str) -> Result<Vec<u8>, String> {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let code = c_string(&source.text);
        let name = c_string(&format!("{}.cu", source.entry));
        let flags: Vec<_> = flags.split(' ').map(c_string).collect();
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let call = &self.call;
        let mut program = DriverHandle::default();
        let none = ptr::null();
        // SAFETY: the strings outlive the program, and each result has the room that it asks for.
        unsafe {
            if (call.create)(&mut program, code.as_ptr(), name.as_ptr(), 0, none, none) != 0 {
                return Err("the compiler does not start".into());
            }
            let compiled = (call.compile)(program, flags.len() as i32, flags.as_ptr()) == 0;
            let (size, get) =
                if compiled { (call.binary_size, call.binary) } else { (call.log_size, call.log) };
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0; len + 1];
            let is_whole = get(program, bytes.as_mut_ptr()) == 0 && len > 0;
            (call.destroy)(&mut program);
            if compiled && is_whole { Ok(bytes[..len].to_vec()) } else { Err(text(&bytes)) }
        }
    }
}
