//! Brings a file's bytes over a connection that may break or damage them.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::path::Path;

use super::checksum::Checksum;
use super::client::{Backoff, HubClient, HubError, RemoteFile};
use super::disk;

const BUFFER_BYTES: usize = 1 << 18;
/// How often a file is fetched before a wrong hash is an error.
const ATTEMPTS: usize = 2;

/// Makes `blob` hold the file. Bytes get that name only once they have matched the file's hash.
pub(super) fn save(
    client: &mut HubClient,
    remote: &RemoteFile,
    blob: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<(), HubError> {
    // The file may be the same in an earlier commit.
    if let Ok(earlier) = File::open(blob)
        && checksum_of(&earlier, remote)?.matches()
    {
        return Ok(());
    }
    // Since it is named for the hash, the part of one version is never continued with another.
    let partial_path = blob.with_extension("part");
    for _ in 0..ATTEMPTS {
        let mut partial =
            File::options().read(true).append(true).create(true).open(&partial_path)?;
        let mut checksum = checksum_of(&partial, remote)?;
        let mut done = partial.metadata()?.len();
        disk::check_space(blob, remote.size.saturating_sub(done))?;
        progress(done.min(remote.size));
        fetch(client, remote, done..remote.size, &mut |bytes| {
            partial.write_all(bytes)?;
            checksum.write_all(bytes)?;
            done += bytes.len() as u64;
            progress(done);
            Ok(())
        })?;
        partial.sync_all()?;
        drop(partial);
        if checksum.matches() {
            return Ok(fs::rename(partial_path, blob)?);
        }
        tracing::warn!("discarding {}, which does not match its hash", remote.file);
        fs::remove_file(&partial_path)?;
    }
    Err(HubError::Damaged)
}

fn checksum_of<'a>(file: &File, remote: &'a RemoteFile) -> io::Result<Checksum<'a>> {
    let mut checksum = Checksum::new(remote);
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file), &mut checksum)?;
    Ok(checksum)
}

/// Gives `sink` that range of the file, and resumes for as long as new bytes arrive.
pub(super) fn fetch(
    client: &mut HubClient,
    remote: &RemoteFile,
    mut range: Range<u64>,
    sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), HubError> {
    let mut backoff = Backoff::default();
    while !range.is_empty() {
        let start = range.start;
        match fetch_once(client, remote, &mut range, sink) {
            Ok(()) => {}
            Err(failure) if failure.is_transient() && range.start > start => {
                tracing::debug!("resuming {}: {failure}", remote.file);
                backoff = Backoff::default();
            }
            Err(failure) => backoff.wait(&remote.file, failure)?,
        }
    }
    Ok(())
}

/// Makes one request, and moves the start of `range` past what arrives.
fn fetch_once(
    client: &mut HubClient,
    remote: &RemoteFile,
    range: &mut Range<u64>,
    sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), HubError> {
    let mut body = client.open(remote, range.clone())?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while !range.is_empty() {
        let len = body.read(&mut buffer).map_err(HubError::broken)?;
        if len == 0 {
            return Err(HubError::broken(format!("got {} of {} bytes", range.start, remote.size)));
        }
        sink(&buffer[..len])?;
        range.start += len as u64;
    }
    Ok(())
}
