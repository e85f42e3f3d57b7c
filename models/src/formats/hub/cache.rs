//! A repository's folder in the cache.
//!
//! | path | holds |
//! |---|---|
//! | `blobs/ETAG` | a file's bytes |
//! | `snapshots/COMMIT/FILE` | a link to the blob, or the blob itself where there are no links |
//! | `.no_exist/COMMIT/FILE` | nothing; it records that the commit has no such file |
//! | `refs/REVISION` | the commit of a branch or a tag |
//! | `refs/strata-graph/REVISION/FILE` | the commit at which one model was fetched |
//! | `.strata-graph.choice/REVISION` | the GGUF that a name without a quantization means |
//!
//! The last two are ours. A repository may hold many GGUFs, fetched at different commits, and
//! moving the branch's reference for one of them would hide all the others.

use std::fs::{self, File};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::client::RemoteFile;
use super::quantization::{Files, stem_and_count};
use super::{MAIN, WEIGHTS, WEIGHTS_INDEX, disk, is_commit};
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
            revision: address.revision.as_deref().unwrap_or(MAIN).to_owned(),
            file: address.file.clone(),
        }
    }

    /// Returns the same folder, as the model that `file` is a part of sees it.
    pub fn for_file(&self, file: Option<&str>) -> Self {
        let file = file.and_then(|file| match stem_and_count(file)? {
            (stem, count @ 2..) => Some(format!("{stem}-00001-of-{count:05}.gguf")),
            _ => Some(file.to_owned()),
        });
        Self { root: self.root.clone(), revision: self.revision.clone(), file }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the commit whose snapshot holds the model's weights, or their first part.
    pub fn commit_of_model(&self) -> Option<String> {
        self.referenced_commits().into_iter().find(|commit| self.has_model_at(commit))
    }

    fn referenced_commits(&self) -> Vec<String> {
        if is_commit(&self.revision) {
            return vec![self.revision.clone()];
        }
        let texts = self.references().into_iter().flat_map(fs::read_to_string);
        texts.map(|commit| commit.trim().to_owned()).collect()
    }

    pub fn has_model_at(&self, commit: &str) -> bool {
        let files = self.file.as_deref().map_or(vec![WEIGHTS, WEIGHTS_INDEX], |file| vec![file]);
        files.iter().any(|file| self.get(commit, file).is_some())
    }

    /// Returns the commits that have a snapshot.
    pub fn commits(&self) -> Vec<String> {
        disk::names_in(&self.root.join("snapshots"))
    }

    pub fn files_at(&self, commit: &str) -> Files {
        let names = disk::files_under(&self.root.join("snapshots").join(commit));
        let sized = |name: String| {
            let size = self.in_snapshot(commit, &name).metadata().ok()?.len();
            Some((name, size))
        };
        names.into_iter().filter_map(sized).collect()
    }

    /// Returns whether the revision means `commit`, for the model that `file` is a part of.
    pub fn is_at_revision(&self, commit: &str, file: &str) -> bool {
        let model = self.for_file(Some(file));
        let current = model.commit_of_model().or(model.referenced_commits().into_iter().next());
        current.as_deref() == Some(commit)
    }

    /// Returns the files of all the models at this revision, each from its model's commit.
    pub fn current_files(&self) -> Files {
        let at = |commit: String| {
            self.files_at(&commit).into_iter().filter(move |x| self.is_at_revision(&commit, &x.0))
        };
        self.commits().into_iter().flat_map(at).collect()
    }

    /// Returns at least the bytes of `files` that need no download. Every unfinished blob counts,
    /// because its name does not tell its file.
    pub fn bytes_towards(&self, files: &[String]) -> u64 {
        let whole = self.commits().into_iter().flat_map(|commit| self.files_at(&commit));
        let whole = whole.filter(|(file, _)| files.contains(file)).map(|(_, size)| size);
        let blobs = disk::names_in(&self.root.join("blobs"));
        let partial = blobs.iter().filter(|name| name.ends_with(".part"));
        whole.chain(partial.flat_map(|name| self.blob(name).metadata()).map(|x| x.len())).sum()
    }

    /// Returns the stem of the GGUF that was chosen when no quantization was named.
    pub fn choice(&self) -> Option<String> {
        fs::read_to_string(self.choice_file()).ok()
    }

    pub fn remember_choice(&self, stem: &str) {
        let file = self.choice_file();
        // A read-only cache only costs the same request next time.
        let _ = create_parent(&file).and_then(|()| fs::write(&file, stem));
    }

    fn choice_file(&self) -> PathBuf {
        self.root.join(".strata-graph.choice").join(&self.revision)
    }

    /// Makes the revision mean `commit`, which holds the model. A model that this commit's snapshot
    /// lacks stays at its own.
    pub fn move_to(&self, commit: &str) -> io::Result<()> {
        if is_commit(&self.revision) {
            return Ok(());
        }
        let _lock = self.lock()?;
        for other in self.current_files().keys().map(|file| self.for_file(Some(file))) {
            other.commit_of_model().map_or(Ok(()), |old| other.record_commit(&old))?;
        }
        self.references().iter().try_for_each(|reference| self.write_reference(reference, commit))
    }

    fn write_reference(&self, reference: &Path, commit: &str) -> io::Result<()> {
        let temporary = self.root.join(".strata-graph.ref");
        create_parent(reference)?;
        fs::write(&temporary, commit)?;
        fs::rename(temporary, reference)
    }

    /// Records that the model is at `commit`. The caller holds the lock.
    pub fn record_commit(&self, commit: &str) -> io::Result<()> {
        // huggingface_hub takes a reference without a snapshot for a damaged cache.
        fs::create_dir_all(self.root.join("snapshots").join(commit))?;
        if is_commit(&self.revision) {
            return Ok(());
        }
        let [shared, own] = self.references();
        if !shared.exists() {
            self.write_reference(&shared, commit)?;
        }
        self.write_reference(&own, commit)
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
        // The link is relative, so that the cache can be moved.
        let up = vec![".."; 1 + Path::new(&remote.file).components().count()];
        let target = PathBuf::from_iter(up).join("blobs").join(&remote.etag);
        // This fails for a link that outlived its blob, which is now whole again.
        let _ = symlink(target, &path);
        // Windows lets few users make links, and exFAT has none.
        if !path.exists() {
            fs::rename(self.blob(&remote.etag), &path)?;
        }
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
