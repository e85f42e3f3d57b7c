//! Downloads into the cache that Hugging Face's own tools use.
//!
//! A [`HubRepository`] looks for a file in the [`cache`] first. Otherwise the [`client`] asks the
//! Hub for it, and [`transfer`] fetches it, resuming after a break and verifying its [`checksum`].
//! Before that, [`choice`] turns a name without a file into a folder or one [`quantization`],
//! with its [`companions`].

mod cache;
mod checksum;
mod choice;
mod client;
mod companions;
mod disk;
mod environment;
mod manage;
mod proxy;
mod quantization;
mod transfer;

use std::io::Write;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::formats::source::{Download, FileSource, HubAddress};
use cache::HubCache;
pub(super) use choice::{Choice, Lookup, choose_file};
use client::{HubClient, HubError, RemoteFile};
use companions::Companions;
pub use manage::{CachedModel, cached_models, pull, remove_cached};

const MAIN: &str = "main";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// One model in a repository: its folder, or one file with its other parts.
pub(super) struct HubRepository<'a> {
    address: HubAddress,
    /// All of a model's files come from one commit. It is the one at which the cache holds the
    /// model, or else the one that the Hub names in its first answer.
    commit: Option<String>,
    /// What the Hub lists beside the model. Without that, what the cache has beside it counts.
    pub companions: Option<Companions>,
    cache: HubCache,
    client: HubClient,
    /// Why the Hub is not to be asked any more.
    offline: Option<String>,
    progress: &'a mut dyn FnMut(Download),
}

impl<'a> HubRepository<'a> {
    pub fn from_env(address: HubAddress, progress: &'a mut dyn FnMut(Download)) -> Result<Self> {
        let failed = |problem: &str| Error::Download {
            file: address.to_string(),
            problem: problem.to_owned(),
        };
        let client = HubClient::new(&environment::endpoint(), environment::token())
            .ok_or_else(|| failed("HF_ENDPOINT is not an http or https URL"))?;
        let mut caches: Vec<_> =
            environment::caches().iter().map(|folder| HubCache::new(folder, &address)).collect();
        if caches.is_empty() {
            return Err(failed("there is no home folder for the cache; set HF_HOME"));
        }
        let with_model = caches.iter().position(|cache| cache.commit_of_model().is_some());
        let cache = caches.swap_remove(with_model.unwrap_or(0));
        let commit = cache.commit_of_model();
        let offline = environment::is_offline().then(|| "HF_HUB_OFFLINE is set".to_owned());
        Ok(Self { address, commit, companions: None, cache, client, offline, progress })
    }

    fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache.get(self.commit.as_ref()?, file)
    }

    /// Asks the Hub about `file`. Returns `None` if the model has no such file.
    fn describe(&mut self, file: &str) -> Result<Option<RemoteFile>> {
        if self.commit.as_ref().is_some_and(|commit| self.cache.is_known_absent(commit, file)) {
            return Ok(None);
        }
        if let Some(reason) = &self.offline {
            return self.allow_missing(file, reason).map(|()| None);
        }
        let revision = self.commit.as_deref().or(self.address.revision.as_deref()).unwrap_or(MAIN);
        let reason = match self.client.describe(&self.address.repository, revision, file) {
            Ok(remote) => {
                self.commit = Some(remote.commit.clone());
                return Ok(Some(remote));
            }
            Err(HubError::Absent) => {
                self.commit.iter().for_each(|commit| self.cache.remember_absence(commit, file));
                return Ok(None);
            }
            Err(HubError::NoRevision) if self.commit.is_some() => format!(
                "the server no longer has the commit of the model's other files; delete {} to \
                 fetch the model again",
                self.cache.root().display()
            ),
            Err(failure) if failure.is_transient() => failure.to_string(),
            Err(failure) => return Err(self.failed(file, failure)),
        };
        self.offline = Some(reason);
        self.describe(file)
    }

    /// Returns the files that come along with the model, by the Hub's listing or else by the cache.
    fn known_companions(&self) -> Option<Companions> {
        self.companions.clone().or_else(|| {
            let files = self.cache.files_at(self.commit.as_ref()?);
            Some(Companions::of(self.address.file.as_ref()?, &files))
        })
    }

    /// Asks the Hub which commit the revision is at now.
    fn newest_commit(&mut self) -> Result<String> {
        let file = self.address.file.as_deref().unwrap_or("config.json");
        if let Some(reason) = &self.offline {
            return Err(self.failed(file, reason));
        }
        let revision = self.address.revision.as_deref().unwrap_or(MAIN);
        let remote = self.client.describe(&self.address.repository, revision, file);
        Ok(remote.map_err(|failure| self.failed(file, failure))?.commit)
    }

    fn download(&mut self, remote: &RemoteFile) -> Result<PathBuf, HubError> {
        let _lock = self.cache.lock()?;
        // The commit is recorded first, so that it is known whenever the weights are there.
        self.cache.record_commit(&remote.commit)?;
        // Another process may have fetched the file while this one waited for the lock.
        if let Some(path) = self.cached(&remote.file) {
            return Ok(path);
        }
        let mut report =
            |done| (self.progress)(Download { file: &remote.file, done, total: remote.size });
        transfer::save(&mut self.client, remote, &self.cache.blob(&remote.etag), &mut report)?;
        Ok(self.cache.link(remote)?)
    }

    /// Decides whether a model can open without `file` while the Hub is out of reach. A cache that
    /// another tool filled may not record which optional files do not exist.
    fn allow_missing(&self, file: &str, reason: &str) -> Result<()> {
        let is_sharded = self.cached(WEIGHTS_INDEX).is_some();
        let is_optional = match file {
            WEIGHTS => is_sharded,
            _ => !file.ends_with(".safetensors") && !file.ends_with(".gguf"),
        };
        if !is_optional || !(is_sharded || self.cached(WEIGHTS).is_some()) {
            return Err(self.failed(file, reason));
        }
        tracing::warn!("going on without {file}, which {} may have: {reason}", self.address);
        Ok(())
    }

    fn failed(&self, file: &str, problem: impl ToString) -> Error {
        Error::Download { file: format!("{}/{file}", self.address), problem: problem.to_string() }
    }
}

impl FileSource for HubRepository<'_> {
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        let Some(remote) = self.describe(file)? else { return Ok(None) };
        self.download(&remote).map(Some).map_err(|failure| self.failed(file, failure))
    }

    fn needs_download(&self, file: &str) -> bool {
        self.cached(file).is_none()
    }

    fn fetch_companions(&mut self) -> Result<()> {
        let companions = self.companions.clone().unwrap_or_default();
        companions.files().try_for_each(|file| self.find(file).map(drop))
    }

    fn draft_head(&self) -> Option<String> {
        self.known_companions()?.head
    }

    fn projectors(&self, _model: &str) -> Vec<String> {
        self.known_companions().and_then(|companions| companions.projector).into_iter().collect()
    }

    /// Fetches the start of a file. These bytes cannot be checked against the file's hash, so they
    /// are not cached.
    fn peek(&mut self, file: &str, len: usize, start: &mut Vec<u8>) -> Result<Option<u64>> {
        let Some(remote) = self.describe(file)? else { return Ok(None) };
        let range = start.len() as u64..remote.size.min(len as u64);
        transfer::fetch(&mut self.client, &remote, range, &mut |bytes| start.write_all(bytes))
            .map_err(|failure| self.failed(file, failure))?;
        Ok(Some(remote.size))
    }
}
