//! The cache of compiled kernels on disk.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use strata_core::Result;

use crate::atomic_file;

/// Returns `kernels` in the cache folder, beside the gate's verdicts.
pub(crate) fn default_folder() -> Option<PathBuf> {
    strata_core::Options::default().cache.map(|root| root.join("kernels"))
}

/// Returns the stored binary for `key`, or else compiles and stores it. The key must hold all that
/// `compile` depends on.
///
/// An entry ends in a digest of its name and contents, since drivers crash on a damaged binary.
pub(crate) fn cached(
    folder: Option<&Path>,
    key: impl Hash,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return compile() };
    let name = format!("{:032x}", digest(key));
    let path = folder.join(&name);
    let seal = |binary: &[u8]| digest((&name, binary)).to_le_bytes();
    if let Ok(entry) = std::fs::read(&path) {
        match entry.split_last_chunk() {
            Some((binary, found)) if *found == seal(binary) => return Ok(binary.to_vec()),
            _ => tracing::warn!("{} is damaged; compiling that kernel again", path.display()),
        }
    }
    let binary = compile()?;
    if let Err(error) = atomic_file::write(&path, &[&binary[..], &seal(&binary)].concat()) {
        static WARNING: std::sync::Once = std::sync::Once::new();
        WARNING.call_once(|| {
            let folder = folder.display();
            tracing::warn!("cannot keep kernels in {folder}: {error}; set STRATA_CACHE_DIR");
        });
    }
    Ok(binary)
}

fn digest(value: impl Hash) -> u128 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    let high = hasher.finish();
    hasher.write_u8(0);
    u128::from(high) << 64 | u128::from(hasher.finish())
}
