//! Checks a file's bytes against its etag, which on the Hub is a hash of them.

use std::io::{self, Write};

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::RemoteFile;

/// A writer that hashes what it is given.
pub(super) struct Checksum<'a> {
    remote: &'a RemoteFile,
    hasher: Hasher,
    len: u64,
}

/// The hash function that a file's etag was made with.
enum Hasher {
    /// For a file in Git LFS.
    Sha256(Sha256),
    /// For a file in git itself, which hashes a header and then the bytes.
    GitBlob(Sha1),
    /// For a mirror whose etags are not hashes.
    None,
}

impl<'a> Checksum<'a> {
    pub fn new(remote: &'a RemoteFile) -> Self {
        let is_hex = remote.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        let hasher = match remote.etag.len() {
            64 if is_hex => Hasher::Sha256(Sha256::new()),
            40 if is_hex => {
                Hasher::GitBlob(Sha1::new_with_prefix(format!("blob {}\0", remote.size)))
            }
            _ => Hasher::None,
        };
        Self { remote, hasher, len: 0 }
    }

    /// Returns whether the bytes so far are the whole file, undamaged.
    pub fn matches(self) -> bool {
        let RemoteFile { file, etag, size, .. } = self.remote;
        let digest = match self.hasher {
            Hasher::Sha256(hasher) => hasher.finalize().to_vec(),
            Hasher::GitBlob(hasher) => hasher.finalize().to_vec(),
            Hasher::None => {
                tracing::warn!("the server gives no hash for {file}, so only its size is checked");
                return self.len == *size;
            }
        };
        let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        digest.eq_ignore_ascii_case(etag)
    }
}

impl Write for Checksum<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.hasher {
            Hasher::Sha256(hasher) => hasher.update(bytes),
            Hasher::GitBlob(hasher) => hasher.update(bytes),
            Hasher::None => {}
        }
        self.len += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
