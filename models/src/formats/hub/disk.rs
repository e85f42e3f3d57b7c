//! What is on the disk, and how much room is left there.

use std::path::Path;

use bytesize::ByteSize;

use super::client::HubError;

/// Refuses to write `bytes` under `path` if its disk is known to lack the room.
pub(super) fn check_space(path: &Path, bytes: u64) -> Result<(), HubError> {
    match path.ancestors().find_map(free_bytes) {
        Some(free) if free < bytes => {
            Err(HubError::DiskFull { needed: ByteSize(bytes), free: ByteSize(free) })
        }
        _ => Ok(()),
    }
}

fn free_bytes(path: &Path) -> Option<u64> {
    // Some network file systems report no size at all.
    let disk = fs4::statvfs(path).ok().filter(|disk| disk.total_space() > 0)?;
    Some(disk.available_space())
}

/// Returns the names in a folder, in order. A folder that cannot be read has none.
pub(super) fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.flat_map(|entry| entry.file_name().into_string()));
    names.sort();
    names
}

/// Returns the relative paths of the files and links under a folder. No link is entered.
pub(super) fn files_under(folder: &Path) -> Vec<String> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|entry| entry.is_dir());
    let files_of = |name: String| match folder.join(&name) {
        path if is_folder(&path) => {
            files_under(&path).iter().map(|file| format!("{name}/{file}")).collect()
        }
        _ => vec![name],
    };
    let names = if is_folder(folder) { names_in(folder) } else { Vec::new() };
    names.into_iter().flat_map(files_of).collect()
}
