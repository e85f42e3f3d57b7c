//! A repository's folder in the cache.
//!
//! | path | holds |
//! |---|---|
//! | `blobs/ETAG` | a file's bytes |
//! | `snapshots/COMMIT/FILE` | a link to the blob |
//! | `.no_exist/COMMIT/FILE` | nothing; it records that the commit has no such file |
//! | `refs/REVISION` | the commit of a branch or a tag |
//! | `refs/strata-graph/REVISION/FILE` | the commit at which one model was fetched |
//!
//! The last kind is ours. A repository may hold many GGUFs, fetched at different commits, and
//! moving the branch's reference for one of them would hide all the others.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::client::RemoteFile;
use super::{MAIN, WEIGHTS, WEIGHTS_INDEX, is_commit};
use crate::formats::source::HubAddress;

/// The folder of one repository in the cache, as one model at one revision sees it.
pub(super) struct HubCache {
    root: PathBuf,
    revision: String,
    /// The file that names the model, or `None` for a folder.
    file: Option<String>,
}

impl HubCache {
    pub fn new(folder: &Path, address: &HubAddress) -> Self {
        Self {
            root: folder.join(format!("models--{}", address.repository.replace('/', "--"))),
            revision: address.revision.unwrap_or(MAIN).to_owned(),
            file: address.file.map(str::to_owned),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the commit whose snapshot holds the model's weights, or their first part.
    pub fn commit_of_model(&self) -> Option<String> {
        let commits = match is_commit(&self.revision) {
            true => vec![self.revision.clone()],
            false => self.references().iter().flat_map(fs::read_to_string).collect(),
        };
        let files = self.file.as_deref().map_or(vec![WEIGHTS, WEIGHTS_INDEX], |file| vec![file]);
        let mut commits = commits.iter().map(|commit| commit.trim().to_owned());
        commits.find(|commit| files.iter().any(|file| self.get(commit, file).is_some()))
    }

    /// Records that the model is at `commit`. The caller holds the lock.
    pub fn record_commit(&self, commit: &str) -> io::Result<()> {
        // huggingface_hub takes a reference without a snapshot for a damaged cache.
        fs::create_dir_all(self.root.join("snapshots").join(commit))?;
        if is_commit(&self.revision) {
            return Ok(());
        }
        let write = |reference: &Path| {
            let temporary = self.root.join(".strata-graph.ref");
            create_parent(reference)?;
            fs::write(&temporary, commit)?;
            fs::rename(temporary, reference)
        };
        let [shared, own] = self.references();
        if !shared.exists() {
            write(&shared)?;
        }
        write(&own)
    }

    /// Returns the files that may name the model's commit. The shared one comes first, so that `hf
    /// download` updates a model.
    fn references(&self) -> [PathBuf; 2] {
        let refs = self.root.join("refs");
        let own = refs.join("strata-graph").join(&self.revision);
        [refs.join(&self.revision), own.join(self.file.as_deref().unwrap_or(WEIGHTS))]
    }

    pub fn get(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.in_snapshot(commit, file)).filter(|path| path.exists())
    }

    fn in_snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join("snapshots").join(commit).join(file)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// Puts a blob into its commit's snapshot, and returns its path there.
    pub fn link(&self, remote: &RemoteFile) -> io::Result<PathBuf> {
        let path = self.in_snapshot(&remote.commit, &remote.file);
        create_parent(&path)?;
        #[cfg(unix)]
        {
            // The link is relative, so that the cache can be moved.
            let up = "../".repeat(1 + Path::new(&remote.file).components().count());
            let target = Path::new(&up).join("blobs").join(&remote.etag);
            // A link that outlived its blob is now whole again.
            if !path.exists() {
                std::os::unix::fs::symlink(target, &path)?;
            }
        }
        #[cfg(not(unix))]
        fs::rename(self.blob(&remote.etag), &path)?;
        Ok(path)
    }

    /// Keeps other processes from writing to this repository until the file is dropped.
    pub fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(self.root.join("blobs"))?;
        let lock = File::create(self.root.join(".strata-graph.lock"))?;
        if lock.try_lock().is_err() {
            tracing::warn!("waiting for another download into {}", self.root.display());
            lock.lock()?;
        }
        Ok(lock)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).exists()
    }

    /// Records a 404, so that the next run needs no network.
    pub fn remember_absence(&self, commit: &str, file: &str) {
        // A mirror that lacks a part of the weights today may have it tomorrow.
        if file == WEIGHTS || !(file.ends_with(".gguf") || file.ends_with(".safetensors")) {
            let marker = self.absence_marker(commit, file);
            // A read-only cache only costs the same request next time.
            let _ = create_parent(&marker).and_then(|()| fs::write(&marker, ""));
        }
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
