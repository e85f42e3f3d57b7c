//! Files that are mapped into memory as the storage of their tensors, and checked for changes.
#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use memmap2::Mmap;
use strata_core::{Backing, Storage};

use crate::error::{Error, Result};

/// How many samples of a file go into its identity, and the size of each.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 4096;

/// The files that a model's weights are mapped from.
///
/// Writing to such a file changes the weights, and truncating it turns them into zeros. Whoever
/// computes with them calls [`Self::check`] afterwards, and discards the results if that fails.
#[derive(Clone, Debug, Default)]
pub struct WeightFiles(Vec<Arc<MappedFile>>);

impl WeightFiles {
    /// Fails with [`Error::Changed`] if a file has been written to or truncated since it was
    /// opened. Renaming or deleting a file leaves its contents as they were, and is no change.
    pub fn check(&self) -> Result<()> {
        match self.0.iter().find(|file| file.has_changed()) {
            Some(file) => Err(Error::Changed { path: file.path.clone() }),
            None => Ok(()),
        }
    }

    /// Returns bytes that tell these files from any others, and from themselves after a write.
    /// Reading all of a large model would take minutes, so they are what the system records of each
    /// file, and samples of its contents.
    pub fn identity(&self) -> Vec<u8> {
        let mut identity = Vec::new();
        for file in &self.0 {
            identity.extend(format!("{:?} {:?}", file.version, file.inode).bytes());
            let parts = file.map.chunks(file.map.len().div_ceil(SAMPLES).max(1));
            parts.for_each(|part| identity.extend(&part[..part.len().min(SAMPLE_BYTES)]));
        }
        identity
    }

    /// Maps one more file, and returns its bytes.
    pub(super) fn map(&mut self, path: &Path) -> Result<Arc<dyn Storage>> {
        let file = Arc::new(MappedFile::open(path)?);
        self.0.push(file.clone());
        Ok(file)
    }

    /// Adds the files of `other` that are not among these yet.
    pub(crate) fn extend(&mut self, other: &Self) {
        for file in &other.0 {
            if !self.0.iter().any(|own| Arc::ptr_eq(own, file)) {
                self.0.push(file.clone());
            }
        }
    }
}

/// One file that is mapped read-only, with what it takes to notice a change to it.
#[derive(Debug)]
struct MappedFile {
    /// It comes before `map`, so that it is dropped first. Windows truncates no mapped file.
    #[cfg(unix)]
    guard: super::bus_error::BusErrorGuard,
    map: Mmap,
    /// It is kept open because `path` may come to name another file.
    file: File,
    path: PathBuf,
    version: FileVersion,
    inode: Option<InodeVersion>,
    has_changed: AtomicBool,
}

/// A file's length, and the time of the last write to it.
type FileVersion = (u64, Option<SystemTime>);

fn version(metadata: Metadata) -> FileVersion {
    (metadata.len(), metadata.modified().ok())
}

/// A file's number, and the time of its last change in seconds and nanoseconds. No program can set
/// that time, as it can the time of the last write.
type InodeVersion = (u64, i64, i64);

#[cfg(unix)]
fn inode_version(metadata: &Metadata) -> Option<InodeVersion> {
    use std::os::unix::fs::MetadataExt;
    Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
}

#[cfg(not(unix))]
fn inode_version(_: &Metadata) -> Option<InodeVersion> {
    None
}

impl MappedFile {
    fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for ever.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::invalid(path.display(), "is not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        // SAFETY: we only read the mapping. Another process may change it, but any bytes are valid
        // weights, and `WeightFiles::check` rejects what was computed from them.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        Ok(Self {
            // SAFETY: `map` is a whole read-only mapping, and is dropped after the guard.
            #[cfg(unix)]
            guard: unsafe { super::bus_error::BusErrorGuard::new(&map) },
            map,
            file,
            path: path.to_owned(),
            inode: inode_version(&metadata),
            version: version(metadata),
            has_changed: AtomicBool::new(false),
        })
    }

    /// Returns whether the file has changed since it was opened. A change is final even if the file
    /// is restored, since the KV cache may hold its effects.
    fn has_changed(&self) -> bool {
        #[cfg(unix)]
        if self.guard.is_lost() {
            return true;
        }
        if self.file.metadata().is_ok_and(|now| version(now) != self.version) {
            self.has_changed.store(true, Relaxed);
        }
        self.has_changed.load(Relaxed)
    }
}

impl Storage for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    fn backing(&self) -> Backing {
        Backing::File
    }

    #[cfg(unix)]
    fn prefetch(&self, range: std::ops::Range<usize>) {
        /// Linux reads no more than its read-ahead window for one call, and this is the default.
        const WINDOW: usize = 128 << 10;
        let advise = |start: usize| {
            self.map.advise_range(memmap2::Advice::WillNeed, start, WINDOW.min(range.end - start))
        };
        if let Err(error) = range.clone().step_by(WINDOW).try_for_each(advise) {
            tracing::debug!("weights are read as they are touched: {error}");
        }
    }

    #[cfg(unix)]
    fn release(&self, range: std::ops::Range<usize>) {
        if range.is_empty() || range.end > self.map.len() {
            return;
        }
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the range is within a read-only mapping of a file, so a page that is dropped
        // reads back the same.
        let released = unsafe { self.map.unchecked_advise_range(advice, range.start, range.len()) };
        if let Err(error) = released {
            tracing::debug!("weights stay in RAM: {error}");
        }
    }
}
