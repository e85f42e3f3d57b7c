//! Downloads into the cache that Hugging Face's own tools use.

mod client;
#[cfg(test)]
mod tests;

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo};

use crate::error::{Error, Result};
use crate::files::folder::Download;
use client::{Client, Failure, Version};

/// How often a transfer that breaks off is taken up again.
const RETRIES: usize = 3;

pub(super) struct Repository {
    name: String,
    cache: CacheRepo,
    /// The repository's folder in the cache.
    root: PathBuf,
    client: Client,
    /// Why the Hub is not to be asked any more.
    offline: Option<String>,
}

impl Repository {
    pub fn from_env(name: &str) -> Result<Self> {
        Self::new(name, |variable| env::var(variable).ok().filter(|value| !value.is_empty()))
    }

    fn new(name: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let home = variable("HF_HOME").map(PathBuf::from);
        let Some(home) = home.or_else(|| Some(env::home_dir()?.join(".cache/huggingface"))) else {
            let problem = "there is no home folder for the cache; set HF_HOME".to_owned();
            return Err(Error::Download { file: format!("hf:{name}"), problem });
        };
        let cache = Cache::new(variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from));
        let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let offline = variable("HF_HUB_OFFLINE")
            .filter(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
            .map(|_| "HF_HUB_OFFLINE is set".to_owned());
        let repo = Repo::model(name.to_owned());
        Ok(Self {
            name: name.to_owned(),
            root: cache.path().join(repo.folder_name()),
            cache: cache.repo(repo),
            client: Client::new(&endpoint, token),
            offline,
        })
    }

    /// The path of `file` in the cache, or `None` if the repository has no such file.
    pub fn find(
        &mut self,
        file: &str,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cache.get(file) {
            return Ok(Some(path));
        }
        if self.absence_marker(file).is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        if let Some(reason) = &self.offline {
            return self.missing_while_offline(file, reason);
        }
        match self.client.version(&self.name, file) {
            Ok(version) => self
                .download(file, &version, progress)
                .map(Some)
                .map_err(|why| self.failed(file, why)),
            Err(Failure::Absent) => {
                self.remember_absence(file);
                Ok(None)
            }
            Err(Failure::Network(reason)) => {
                self.offline = Some(reason);
                self.find(file, progress)
            }
            Err(why) => Err(self.failed(file, why)),
        }
    }

    /// A file is stored under its etag, and linked into the snapshot of each commit that has it.
    fn download(
        &self,
        file: &str,
        version: &Version,
        progress: &mut dyn FnMut(Download),
    ) -> Result<PathBuf, Failure> {
        let blob = self.root.join("blobs").join(&version.etag);
        let pointer = self.root.join("snapshots").join(&version.commit).join(file);
        for folder in [blob.parent(), pointer.parent()].into_iter().flatten() {
            fs::create_dir_all(folder)?;
        }
        let lock = File::create(self.root.join(".strata-graph.lock"))?;
        if lock.try_lock().is_err() {
            tracing::warn!("waiting for another download of hf:{}", self.name);
            lock.lock()?;
        }
        if !pointer.exists() {
            if !blob.exists() {
                self.transfer(file, version, &blob, progress)?;
            }
            link(&blob, &pointer, file)?;
        }
        // Writing the reference is not atomic, so other processes are spared it where possible.
        if self.cache.get(file).as_ref() != Some(&pointer) {
            self.cache.create_ref(&version.commit)?;
        }
        Ok(pointer)
    }

    fn transfer(
        &self,
        file: &str,
        version: &Version,
        blob: &Path,
        progress: &mut dyn FnMut(Download),
    ) -> Result<(), Failure> {
        let partial_path = blob.with_extension("part");
        // Not opened to append: Windows could then not shorten it.
        let partial =
            File::options().write(true).create(true).truncate(false).open(&partial_path)?;
        let mut report = |done| progress(Download { file, done, total: version.size });
        for attempt in 0.. {
            match self.client.resume(&self.name, file, version, &partial, &mut report) {
                Ok(()) => break,
                Err(Failure::Network(why)) if attempt < RETRIES => {
                    tracing::warn!("resuming {file}: {why}")
                }
                Err(why) => return Err(why),
            }
        }
        drop(partial);
        Ok(fs::rename(partial_path, blob)?)
    }

    /// A cache that another tool filled may not record which optional files do not exist.
    fn missing_while_offline(&self, file: &str, reason: &str) -> Result<Option<PathBuf>> {
        let cached = |file| self.cache.get(file).is_some();
        let is_sharded = cached("model.safetensors.index.json");
        let is_optional = match file {
            "model.safetensors" => is_sharded,
            _ => !file.ends_with(".safetensors") && !file.ends_with(".gguf"),
        };
        if !is_optional || !(is_sharded || cached("model.safetensors")) {
            return Err(self.failed(file, reason));
        }
        tracing::warn!("going on without {file}, which hf:{} may have: {reason}", self.name);
        Ok(None)
    }

    /// The empty file by which the cache records a 404, so that the next run needs no network.
    fn absence_marker(&self, file: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.root.join("refs/main")).ok()?;
        Some(self.root.join(".no_exist").join(commit.trim()).join(file))
    }

    /// Only for a model's side files: a GGUF that is missing today may be uploaded tomorrow.
    fn remember_absence(&self, file: &str) {
        if let Some(marker) = self.absence_marker(file).filter(|_| !file.ends_with(".gguf"))
            && let Some(folder) = marker.parent()
        {
            // A read-only cache only costs the same request next time.
            let _ = fs::create_dir_all(folder).and_then(|()| fs::write(&marker, ""));
        }
    }

    fn failed(&self, file: &str, problem: impl ToString) -> Error {
        Error::Download { file: format!("hf:{}/{file}", self.name), problem: problem.to_string() }
    }
}

/// The link is relative, so that the cache can be moved.
#[cfg(unix)]
fn link(blob: &Path, pointer: &Path, file: &str) -> std::io::Result<()> {
    let up = "../".repeat(1 + Path::new(file).components().count());
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    match std::os::unix::fs::symlink(target, pointer) {
        // The link outlived its blob, and is now whole again.
        Err(_) if pointer.exists() => Ok(()),
        result => result,
    }
}

#[cfg(not(unix))]
fn link(blob: &Path, pointer: &Path, _: &str) -> std::io::Result<()> {
    fs::rename(blob, pointer)
}
