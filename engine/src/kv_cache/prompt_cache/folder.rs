//! The private folder of the disk tier, and the format of its files.
//!
//! A file is named after its block's key. It holds [`MAGIC`], a CRC-32 of the key and the block,
//! and then the block. It is written under another name and renamed, so no reader sees a part of
//! one. It is not synced: what a power cut damages fails its checksum.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use super::key::BlockKey;
use super::lru::{Lru, now};

/// The start of each file. Its last byte is the version of the format.
const MAGIC: &[u8; 12] = b"strata-kv\0\0\x01";
const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>();
/// The folder that is made within the user's, which may hold other things and be open to others.
const SUBFOLDER: &str = "strata-kv";
const BLOCK_SUFFIX: &str = ".kv";
const PARTIAL_SUFFIX: &str = ".partial";
/// A file takes a whole number of these on most file systems.
const DISK_BLOCK_BYTES: u64 = 4096;

/// Returns the disk space that a block's file takes.
pub(super) fn disk_bytes(block_bytes: usize) -> u64 {
    ((HEADER_BYTES + block_bytes) as u64).next_multiple_of(DISK_BLOCK_BYTES)
}

/// A folder of blocks that only its owner can enter. Several models and processes may share it.
pub(super) struct BlockFolder {
    pub path: PathBuf,
}

impl BlockFolder {
    /// Makes the folder within `parent` if it is absent, and checks that it can be written.
    pub fn open(parent: &Path) -> io::Result<Self> {
        let folder = Self { path: std::path::absolute(parent)?.join(SUBFOLDER) };
        folder.create().map(|()| folder)
    }

    #[cfg(unix)]
    fn create(&self) -> io::Result<()> {
        use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};

        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let user = self.partial_file()?.as_file().metadata()?.uid();
        if [self.path.symlink_metadata()?.uid(), self.path.metadata()?.uid()] != [user; 2] {
            return Err(io::Error::other(format!("its {SUBFOLDER} belongs to another user")));
        }
        fs::set_permissions(&self.path, fs::Permissions::from_mode(0o700))
    }

    #[cfg(not(unix))]
    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).create(&self.path)?;
        self.partial_file().map(drop)
    }

    /// Lists the blocks of every model, and deletes the partial files of writers that have died.
    pub fn scan(&self, limit: u64) -> io::Result<Lru<()>> {
        let mut files = Lru::new(limit);
        let scanned_at = now();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let Some(metadata) = entry.metadata().ok().filter(fs::Metadata::is_file) else {
                continue;
            };
            let name = entry.file_name().into_string().unwrap_or_default();
            if let Some(key) = name.strip_suffix(BLOCK_SUFFIX).and_then(BlockKey::parse) {
                let bytes = metadata.len().next_multiple_of(DISK_BLOCK_BYTES);
                files.insert(key, (), bytes, metadata.modified()?.min(scanned_at));
            } else if name.ends_with(PARTIAL_SUFFIX)
                && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
            {
                _ = fs::remove_file(entry.path());
            }
        }
        Ok(files)
    }

    pub fn write(&self, key: BlockKey, block: &[u8], used_at: SystemTime) -> io::Result<()> {
        if !self.path.exists() {
            self.create()?;
        }
        let mut file = self.partial_file()?;
        file.write_all(&header(key, block))?;
        file.write_all(block)?;
        file.as_file().set_modified(used_at)?;
        file.persist(self.path_of(key))?;
        Ok(())
    }

    /// Returns a block of `len` bytes. A file that is not that block gives
    /// [`ErrorKind::InvalidData`].
    pub fn read(&self, key: BlockKey, len: usize) -> io::Result<Vec<u8>> {
        let invalid = |problem: &str| Err(io::Error::new(ErrorKind::InvalidData, problem));
        let mut file = File::open(self.path_of(key))?;
        if file.metadata()?.len() != (HEADER_BYTES + len) as u64 {
            return invalid("it has the wrong length");
        }
        let mut found = [0; HEADER_BYTES];
        let mut block = vec![0; len];
        file.read_exact(&mut found)?;
        file.read_exact(&mut block)?;
        if !found.starts_with(MAGIC) {
            invalid("it is of another format or version")
        } else if found[..] != header(key, &block)[..] {
            invalid("it fails its checksum")
        } else {
            Ok(block)
        }
    }

    /// Records a use in the file's time, which orders the blocks after a restart.
    pub fn touch(&self, key: BlockKey, used_at: SystemTime) -> io::Result<()> {
        File::options().write(true).open(self.path_of(key))?.set_modified(used_at)
    }

    pub fn remove(&self, key: BlockKey) -> io::Result<()> {
        match fs::remove_file(self.path_of(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub fn path_of(&self, key: BlockKey) -> PathBuf {
        self.path.join(format!("{key}{BLOCK_SUFFIX}"))
    }

    /// Returns a new file that only its owner can read. Its lock shows that its writer lives.
    fn partial_file(&self) -> io::Result<NamedTempFile> {
        let file = tempfile::Builder::new().suffix(PARTIAL_SUFFIX).tempfile_in(&self.path)?;
        // Without the lock, another process may delete the file, which only costs the block.
        _ = file.as_file().try_lock();
        Ok(file)
    }
}

fn header(key: BlockKey, block: &[u8]) -> Vec<u8> {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(key.to_string().as_bytes());
    checksum.update(block);
    [&MAGIC[..], &checksum.finalize().to_le_bytes()[..]].concat()
}
