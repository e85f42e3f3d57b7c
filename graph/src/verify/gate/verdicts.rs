//! What has passed on one device, with one driver, in one build.
//!
//! Failures are not kept. They are found again, so no file can make a sound device be refused.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{DeviceInfo, fingerprint};

/// A fuller file starts again, which keeps it quick to read.
const MAX_VERDICTS: usize = 20_000;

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
        verdicts.lock().extend(verdicts.stored());
        verdicts
    }

    pub fn has_passed(&self, key: u64) -> bool {
        self.lock().contains(&key)
    }

    pub fn remember(&self, keys: &[u64]) {
        self.lock().extend(keys);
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
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(format!("{}\n{}", self.heading, String::from_iter(lines)).as_bytes())?;
        draft.persist(file)?;
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashSet<u64>> {
        self.passed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It changes with the source of the gate and the reference, and whenever the running program is
/// built or installed again. The program may wrap a device in code that no fingerprint covers.
fn build() -> io::Result<u64> {
    let program = std::env::current_exe()?.metadata()?;
    Ok(fingerprint((env!("SOURCE_DIGEST"), program.len(), program.modified()?)))
}
