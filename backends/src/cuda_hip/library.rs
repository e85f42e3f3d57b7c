//! The search for a vendor's shared libraries.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::vendor::Vendor;

/// The highest major version that is asked of the system's loader by name.
pub(super) const NEWEST: u32 = 24;

/// A library that stays loaded, since GPU runtimes do not survive being unloaded.
#[derive(Clone)]
pub(super) struct VendorLibrary {
    library: &'static libloading::Library,
    pub path: PathBuf,
}

impl VendorLibrary {
    /// Loads the newest of `versions`, from the vendor's folders or else wherever the system looks.
    /// With a `root`, it is looked for there alone.
    pub fn find(
        vendor: Vendor,
        stem: &str,
        versions: RangeInclusive<u32>,
        root: Option<&Path>,
    ) -> Result<Self, String> {
        let names = file_names(stem, versions, cfg!(windows));
        let folders = folders(vendor, root);
        let present = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let mut why = format!("{} was not found", names[names.len() - 1]);
        for path in present.filter(|path| path.exists()) {
            match Self::open(&path) {
                Ok(library) => return Ok(library),
                Err(error) => why = error,
            }
        }
        let system = names.iter().filter(|_| root.is_none());
        system.into_iter().find_map(|name| Self::open(name).ok()).ok_or(why)
    }

    fn open(path: impl AsRef<OsStr>) -> Result<Self, String> {
        let path = PathBuf::from(path.as_ref());
        // SAFETY: it is the vendor's library, whose initializers any program may run.
        let library = unsafe { libloading::Library::new(&path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("{} does not load: {cause}", path.display())
        })?;
        let path = path.canonicalize().unwrap_or(path);
        Ok(Self { library: Box::leak(Box::new(library)), path })
    }

    /// Loads a library that lies beside this one, which this one will ask for by name alone.
    pub fn preload(&self, file: &str) {
        if let Err(why) = Self::open(self.path.with_file_name(file)) {
            tracing::debug!("{why}");
        }
    }

    /// Returns the function of that name.
    ///
    /// # Safety
    /// `F` must be the type of that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller knows the type, and the library is never unloaded.
        let found = unsafe { self.library.get::<F>(name) };
        found.map(|symbol| *symbol).map_err(|_| format!("{} lacks {name}", self.path.display()))
    }
}

fn folders(vendor: Vendor, root: Option<&Path>) -> Vec<PathBuf> {
    let (variables, usual) = match vendor {
        Vendor::Amd => (["ROCM_PATH", "HIP_PATH"], "/opt/rocm"),
        Vendor::Nvidia => (["CUDA_PATH", "CUDA_HOME"], "/usr/local/cuda"),
    };
    let set = variables.into_iter().filter_map(std::env::var_os).filter(|path| !path.is_empty());
    let roots = match root {
        Some(root) => vec![root.to_owned()],
        None => set.map(PathBuf::from).chain(python_roots(vendor)).chain([usual.into()]).collect(),
    };
    let within = ["lib", "lib64", "bin", "bin/x64", "bin/x86_64"];
    roots.iter().flat_map(|root| within.map(|folder| root.join(folder))).collect()
}

/// Returns where NVIDIA's Python packages have NVRTC 13 and 12, if this program is in the `bin` or
/// `Scripts` folder of their environment.
fn python_roots(vendor: Vendor) -> Vec<PathBuf> {
    // pipx and uv start the program through a link.
    let program = std::env::current_exe().map(|path| path.read_link().unwrap_or(path));
    let prefix = program.as_deref().ok().and_then(|program| program.parent()?.parent());
    let Some(prefix) = prefix.filter(|_| vendor == Vendor::Nvidia) else { return Vec::new() };
    let versions = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let versions = versions.filter(|x| x.file_name().to_string_lossy().starts_with("python"));
    let mut libraries = Vec::from_iter(versions.map(|entry| entry.path()));
    libraries.extend([prefix.join("Lib"), prefix.to_owned()]);
    let of_package = |name| {
        libraries.iter().map(move |x| x.join("site-packages").join("nvidia").join::<&str>(name))
    };
    ["cu13", "cuda_nvrtc"].into_iter().flat_map(of_package).collect()
}

/// Returns the file names that a library may have, newest first, and the one without a version
/// last.
fn file_names(stem: &str, versions: RangeInclusive<u32>, is_windows: bool) -> Vec<String> {
    let versions = versions.rev();
    if !is_windows {
        let bare = format!("lib{stem}.so");
        return versions.map(|major| format!("{bare}.{major}")).chain([bare.clone()]).collect();
    }
    let each_minor =
        |major| (0..100).rev().map(move |minor| format!("{stem}{major:02}{minor:02}.dll"));
    let versioned = |major| match stem {
        "nvrtc" => vec![format!("nvrtc64_{major}0_0.dll")],
        "hiprtc" => each_minor(major).collect(),
        "amd_comgr" => each_minor(major).chain([format!("{stem}_{major}.dll")]).collect(),
        _ => vec![format!("{stem}_{major}.dll")],
    };
    let bare = if stem == "cuda" { "nvcuda" } else { stem };
    versions.flat_map(versioned).chain([format!("{bare}.dll")]).collect()
}

/// Defines a struct of functions that return a status, given the name of each in HIP and in CUDA.
macro_rules! function_table {
    ($table:ident { $($field:ident($($argument:ty),*) = $hip:literal | $cuda:literal;)* }) => {
        pub(super) struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> i32,)*
        }

        impl $table {
            fn load(library: &VendorLibrary, vendor: Vendor) -> std::result::Result<Self, String> {
                let is_amd = vendor == Vendor::Amd;
                // SAFETY: the types are those of the vendors' headers.
                unsafe { Ok(Self { $($field: library.function(if is_amd { $hip } else { $cuda })?,)* }) }
            }
        }
    };
}

pub(super) use function_table;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_names_have_minor_versions_of_two_digits_and_the_newest_comes_first() {
        let names = file_names("hiprtc", 6..=7, true);
        let places = ["hiprtc0714.dll", "hiprtc0702.dll", "hiprtc0604.dll"]
            .map(|wanted| names.iter().position(|name| name == wanted).unwrap());
        assert!(places.is_sorted());
    }
}
