//! Builds a stand-in for ROCm, which runs kernels on the CPU. It needs Linux and g++ 12 or later.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, io};

/// Each GPU's architecture and fault. The integrated one is last, as the backend lists it.
const GPUS: [&str; 15] = [
    "gfx1100 works",
    "gfx942 works",
    "gfx1201 works",
    "gfx1030 works",
    "gfx1100 hangs",
    "gfx1100 is_lost",
    "gfx1101 has_another_layout",
    "gfx1102 cannot_compile",
    "gfx803 works",
    "gfx950 works",
    "gfx1100 refuses_peers",
    "gfx1100 cannot_record",
    "gfx1200 rejects_matrices",
    "gfx906 works",
    "gfx1036 works",
];

const SOURCES: [(&str, &str); 3] = [
    ("device.h", include_str!("device.h")),
    ("fibers.h", include_str!("fibers.h")),
    ("runtime.cpp", include_str!("runtime.cpp")),
];

/// Returns the index of the first GPU whose entry has that word.
pub fn gpu_index(word: &str) -> usize {
    GPUS.iter().position(|gpu| gpu.split(' ').any(|other| other == word)).unwrap()
}

/// Returns a folder to give as `ROCM_PATH`. It lasts from run to run, with the kernels compiled in
/// it.
pub fn installed() -> Result<&'static Path, String> {
    static FOLDER: LazyLock<io::Result<PathBuf>> = LazyLock::new(build);
    FOLDER.as_deref().map_err(|error| format!("the stand-in for ROCm cannot be built: {error}"))
}

/// Returns how many times this thread's recordings have used a second queue.
#[allow(unsafe_code)]
pub fn branches() -> usize {
    let path = installed().unwrap().join("lib/libamdhip64.so");
    // SAFETY: the library is our own, and that is the function's type.
    unsafe {
        let library = libloading::Library::new(path).unwrap();
        library.get::<extern "C" fn() -> usize>("stand_in_branches").unwrap()()
    }
}

fn build() -> io::Result<PathBuf> {
    let version = Command::new("g++").arg("-dumpversion").output()?.stdout;
    let major = String::from_utf8_lossy(&version).trim().split('.').next().map(str::parse::<u32>);
    if !cfg!(target_os = "linux") || !matches!(major, Some(Ok(12..))) {
        return Err(io::Error::other("it needs Linux and g++ 12 or later"));
    }
    let mut hasher = DefaultHasher::new();
    (GPUS, SOURCES, version).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rocm-{:x}", hasher.finish()));
    fs::create_dir_all(folder.join("lib"))?;
    let lock = fs::File::create(folder.join("lock"))?;
    lock.lock()?;
    let [runtime, compiler] =
        ["libamdhip64.so", "libhiprtc.so"].map(|x| folder.join("lib").join(x));
    if !compiler.exists() {
        fs::write(folder.join("gpus.txt"), GPUS.join("\n"))?;
        SOURCES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        // Fortified, `longjmp` refuses to change stacks. The system's libstdc++ must stay out of
        // the process, where real drivers bring a newer one.
        let flags = "-std=c++17 -O2 -shared -fPIC -U_FORTIFY_SOURCE \
            -static-libstdc++ -Wl,--exclude-libs,ALL runtime.cpp -o";
        let mut gcc = Command::new("g++");
        gcc.current_dir(&folder).arg(format!("-DFOLDER={folder:?}"));
        let built = gcc.args(flags.split(' ')).arg(&runtime).output()?;
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        fs::hard_link(&runtime, folder.join("lib/libamd_comgr.so"))?;
        fs::hard_link(runtime, compiler)?;
    }
    Ok(folder)
}
