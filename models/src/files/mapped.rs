//! A file mapped into memory, as the storage of its tensors.
#![allow(unsafe_code)]

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use strata_core::Storage;

use crate::error::{Error, Result};

struct Mapped(Mmap);

pub(super) fn map(path: &Path) -> Result<Arc<dyn Storage>> {
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::invalid(path.display(), "is not a regular file"));
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: we only read the mapping, and the docs require that the file not change while in use.
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
    Ok(Arc::new(Mapped(map)))
}

impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn prefetch(&self, range: std::ops::Range<usize>) {
        if let Err(error) = self.0.advise_range(memmap2::Advice::WillNeed, range.start, range.len())
        {
            tracing::debug!("weights are read as they are touched: {error}");
        }
    }

    #[cfg(unix)]
    fn release(&self, range: std::ops::Range<usize>) {
        if range.is_empty() || range.end > self.0.len() {
            return;
        }
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the range is within a read-only mapping of a file, so a page that is dropped
        // reads back the same.
        let released = unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) };
        if let Err(error) = released {
            tracing::debug!("weights stay in RAM: {error}");
        }
    }
}
