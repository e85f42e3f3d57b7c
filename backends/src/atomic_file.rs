//! Writes files of the cache folder so that another process never reads half of one.

use std::io::{self, Write};
use std::path::Path;

/// Replaces the file at `path`, and makes its folder if need be.
pub(crate) fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
