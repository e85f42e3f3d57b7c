//! The cache of checks that have passed on one device, with one driver, in one build.
//!
//! Failures are not kept. They are found again, so no file can make a sound device be refused.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::{DeviceInfo, fingerprint};

/// A file with more verdicts than this is started afresh, which keeps it quick to read.
const MAX_VERDICTS: usize = 20_000;

/// The keys of the checks that have passed, and the file in which they persist.
pub(super) struct Verdicts {
    file: Option<PathBuf>,
    /// The file's first line. Under any other, its verdicts are void.
    heading: String,
    passed: Mutex<HashSet<u64>>,
}

impl Verdicts {
    pub fn open(folder: Option<PathBuf>, device: &DeviceInfo) -> Self {
        let DeviceInfo { backend, name, driver, features, max_buffer, .. } = device;
        let name = format!("gate-{backend}-{:016x}.txt", fingerprint((name, features, max_buffer)));
        let build = build().ok();
        let file = folder.filter(|_| build.is_some()).map(|folder| folder.join(name));
        let heading = format!("{:016x}", fingerprint((driver, build)));
        let verdicts = Self { file, heading, passed: Mutex::default() };
        verdicts.passed.lock().extend(verdicts.stored());
        verdicts
    }

    pub fn has_passed(&self, key: u64) -> bool {
        self.passed.lock().contains(&key)
    }

    pub fn remember(&self, keys: &[u64]) {
        self.passed.lock().extend(keys);
        if let Some(file) = self.file.as_ref().filter(|_| !keys.is_empty())
            && let Err(error) = self.store(file, keys)
        {
            tracing::info!("gate: cannot keep verdicts in {}: {error}", file.display());
        }
    }

    fn stored(&self) -> Vec<u64> {
        let text = self.file.as_ref().and_then(|file| std::fs::read_to_string(file).ok());
        let keys = text.as_ref().and_then(|text| text.strip_prefix(&self.heading));
        keys.unwrap_or_default().lines().filter_map(|x| u64::from_str_radix(x, 16).ok()).collect()
    }

    fn store(&self, file: &Path, keys: &[u64]) -> io::Result<()> {
        // Another process may have added to the file since it was opened.
        let earlier = Some(self.stored()).filter(|keys| keys.len() < MAX_VERDICTS);
        let lines = earlier.iter().flatten().chain(keys).map(|key| format!("{key:016x}\n"));
        let folder = file.parent().unwrap_or(file);
        std::fs::create_dir_all(folder)?;
        let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
        temporary
            .write_all(format!("{}\n{}", self.heading, String::from_iter(lines)).as_bytes())?;
        temporary.persist(file)?;
        Ok(())
    }
}

/// Returns `STRATA_CACHE_DIR`, or else a folder in the user's cache folder.
pub(crate) fn default_cache_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("STRATA_CACHE_DIR").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("strata-graph")))
}

/// Returns a hash that changes with the source of the gate and the reference, and whenever the
/// running program is built or installed again. The program may wrap a device in code that no
/// fingerprint covers.
fn build() -> io::Result<u64> {
    let program = std::env::current_exe()?.metadata()?;
    Ok(fingerprint((env!("SOURCE_DIGEST"), program.len(), program.modified()?)))
}
