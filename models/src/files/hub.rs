//! Downloads into the cache that Hugging Face's own tools use.

use std::env;
use std::fs;
use std::path::PathBuf;

use hf_hub::api::Progress;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};

use crate::error::{Error, Result};
use crate::files::folder::Download;

pub(super) struct Repository {
    name: String,
    cache: Cache,
    api: ApiRepo,
    /// Why the Hub is not to be asked any more.
    offline: Option<String>,
}

impl Repository {
    pub fn from_env(name: &str) -> Result<Self> {
        let failed = |problem: String| Error::Download { file: format!("hf:{name}"), problem };
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let home = variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface")))
            .ok_or_else(|| failed("there is no home folder for the cache; set HF_HOME".into()))?;
        let cache = Cache::new(variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from));
        let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
        let mut api = ApiBuilder::from_cache(cache.clone()).with_token(token).with_retries(3);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            api = api.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        let offline = variable("HF_HUB_OFFLINE")
            .filter(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
            .map(|_| "HF_HUB_OFFLINE is set".to_owned());
        let api = api.build().map_err(|error| failed(error.to_string()))?.model(name.to_owned());
        Ok(Self { name: name.to_owned(), cache, api, offline })
    }

    /// The path of `file` in the cache, or `None` if the repository has no such file.
    pub fn find(
        &mut self,
        file: &str,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Option<PathBuf>> {
        loop {
            if let Some(path) = self.cache.model(self.name.clone()).get(file) {
                return Ok(Some(path));
            }
            if self.absence_marker(file).is_some_and(|marker| marker.exists()) {
                return Ok(None);
            }
            if let Some(reason) = &self.offline {
                return self.missing_while_offline(file, reason);
            }
            let reporter = Reporter { state: Download { file, done: 0, total: 0 }, progress };
            match self.api.download_with_progress(file, reporter) {
                Ok(path) => return Ok(Some(path)),
                Err(ApiError::LockAcquisition(_)) => {
                    tracing::warn!("waiting for another process that is downloading {file}");
                }
                Err(ApiError::RequestError(error)) => match *error {
                    ureq::Error::Status(404, _) => return Ok(self.remember_absence(file)),
                    ureq::Error::Status(401 | 403, _) => {
                        let problem =
                            "no such model, or it needs a token: check the name and HF_TOKEN";
                        return Err(self.failed(file, problem));
                    }
                    ureq::Error::Transport(cause) => self.offline = Some(cause.to_string()),
                    status => return Err(self.failed(file, status)),
                },
                Err(error) => return Err(self.failed(file, error)),
            }
        }
    }

    /// A cache that another tool filled may not record which optional files do not exist.
    fn missing_while_offline(&self, file: &str, reason: &str) -> Result<Option<PathBuf>> {
        let cached = |file| self.cache.model(self.name.clone()).get(file).is_some();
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
        let root = self.cache.path().join(Repo::model(self.name.clone()).folder_name());
        let commit = fs::read_to_string(root.join("refs/main")).ok()?;
        Some(root.join(".no_exist").join(commit.trim()).join(file))
    }

    fn remember_absence(&self, file: &str) -> Option<PathBuf> {
        let marker = self.absence_marker(file)?;
        // A read-only cache only costs the same request next time.
        let _ = fs::create_dir_all(marker.parent()?).and_then(|()| fs::write(&marker, ""));
        None
    }

    fn failed(&self, file: &str, problem: impl ToString) -> Error {
        Error::Download { file: format!("hf:{}/{file}", self.name), problem: problem.to_string() }
    }
}

struct Reporter<'a> {
    state: Download<'a>,
    progress: &'a mut dyn FnMut(Download),
}

impl Progress for Reporter<'_> {
    fn init(&mut self, size: usize, _: &str) {
        (self.state.done, self.state.total) = (0, size as u64);
    }

    fn update(&mut self, size: usize) {
        if size > 0 {
            self.state.done += size as u64;
            (self.progress)(self.state);
        }
    }

    fn finish(&mut self) {}
}
