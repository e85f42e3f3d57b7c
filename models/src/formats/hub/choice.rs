//! Decides which GGUF a name without a file means, if any.

use bytesize::ByteSize;

use super::cache::HubCache;
use super::client::HubError;
use super::companions::Companions;
use super::quantization::{self, Files, Quantization};
use super::{HubRepository, MAIN, WEIGHTS, WEIGHTS_INDEX, disk, environment};
use crate::error::{Error, Result};
use crate::formats::source::{HubAddress, Room};

/// The log target of what a user is told by default, though it is no warning.
const NOTICE: &str = "strata::notice";

/// Where the files to choose from are looked up.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lookup {
    CacheOnly,
    CacheFirst,
    HubOnly,
}

/// The model that a name means.
#[derive(Default)]
pub(crate) struct Choice {
    /// The first file of a GGUF, or `None` for a folder.
    pub file: Option<String>,
    /// What comes along with it, if the Hub was asked for its files.
    pub companions: Option<Companions>,
}

impl Choice {
    fn of(model: &Quantization) -> Self {
        Self { file: Some(model.parts[0].clone()), companions: None }
    }
}

pub(crate) fn choose_file(
    address: &HubAddress,
    room: Option<Room>,
    lookup: Lookup,
) -> Result<Choice> {
    if address.file.is_some() {
        return Ok(Choice { file: address.file.clone(), companions: None });
    }
    let mut progress = |_: crate::Download| {};
    let mut repository = HubRepository::from_env(address.clone(), &mut progress)?;
    let wanted = address.quantization.as_deref();
    if wanted.is_none() && repository.commit.is_some() {
        return Ok(Choice::default());
    }
    let caches = environment::caches();
    let cached = caches.iter().map(|folder| HubCache::new(folder, address).current_files());
    let cached = whole_models(&cached.flatten().collect());
    let earlier = repository.cache.choice().filter(|_| wanted.is_none());
    let known = match wanted {
        Some(name) => only(address, &quantization::named(&cached, name))?,
        None => cached.iter().find(|model| Some(&model.stem) == earlier.as_ref()),
    };
    if lookup == Lookup::CacheOnly || (lookup == Lookup::CacheFirst && known.is_some()) {
        return Ok(known.map(Choice::of).unwrap_or_default());
    }

    let failed = |problem: String| Error::Download { file: address.to_string(), problem };
    let best_cached = known.or(quantization::best(&cached, room).filter(|_| wanted.is_none()));
    let revision = address.revision.as_deref().unwrap_or(MAIN);
    let listed = match &repository.offline {
        Some(reason) => Err(HubError::Unreachable(reason.clone())),
        None => repository.client.list(&address.repository, revision),
    };
    let files = match (listed, best_cached) {
        (Ok(files), _) => files,
        // A mirror that lists no files may still serve a folder.
        (Err(failure), None) if wanted.is_none() && !failure.is_transient() => {
            return Ok(Choice::default());
        }
        (Err(failure), None) => return Err(failed(failure.to_string())),
        (Err(_), Some(model)) => {
            tracing::info!(target: NOTICE, "using {address}:{}, which is cached", model.label);
            return Ok(Choice::of(model));
        }
    };
    let all = whole_models(&files);
    let model = match wanted {
        Some(name) => only(address, &quantization::named(&all, name))?
            .ok_or_else(|| unknown(address, name, &all))?,
        None if is_folder(&files) => return Ok(Choice::default()),
        None => {
            let kept = best_cached.and_then(|old| all.iter().find(|new| new.stem == old.stem));
            let Some(model) = kept.or(quantization::best(&all, room)) else {
                return Ok(Choice::default());
            };
            let reason = match room {
                _ if kept.is_some() => "which is cached",
                Some(room) if model.fits(room.total) => "the best that fits this machine",
                Some(_) => "though it may not fit this machine",
                None => "by default",
            };
            let size = ByteSize(model.bytes);
            tracing::info!(target: NOTICE, "using {address}:{} ({size}), {reason}", model.label);
            repository.cache.remember_choice(&model.stem);
            model
        }
    };
    let companions = Companions::of(&model.parts[0], &files);
    // An update may reuse the old blobs, so each of its files is checked when its turn comes.
    if !cached.iter().any(|old| old.stem == model.stem) {
        let all = Vec::from_iter(model.parts.iter().chain(companions.files()).cloned());
        let bytes = all.iter().map(|file| files[file]).fold(0, u64::saturating_add);
        let missing = bytes.saturating_sub(repository.cache.bytes_towards(&all));
        disk::check_space(repository.cache.root(), missing).map_err(|x| failed(x.to_string()))?;
    }
    Ok(Choice { companions: Some(companions), ..Choice::of(model) })
}

fn is_folder(files: &Files) -> bool {
    let has = |file: &str| files.contains_key(file);
    has("config.json") && (has(WEIGHTS) || has(WEIGHTS_INDEX))
}

/// Returns the models that have all their parts, each once.
fn whole_models(files: &Files) -> Vec<Quantization> {
    let mut models = Quantization::all_in(files);
    models.retain(|model| model.is_whole);
    models.dedup_by(|a, b| a.stem == b.stem);
    models
}

/// Refuses a name that several models have.
pub(super) fn only<'a>(
    address: &HubAddress,
    models: &[&'a Quantization],
) -> Result<Option<&'a Quantization>> {
    if models.iter().all(|model| model.stem == models[0].stem) {
        return Ok(models.first().copied());
    }
    let names = Vec::from_iter(models.iter().map(|x| format!("{address}/{}", x.parts[0])));
    let problem =
        format!("several models have that quantization; give one of {}", names.join(", "));
    Err(Error::invalid(address, problem))
}

fn unknown(address: &HubAddress, name: &str, all: &[Quantization]) -> Error {
    let mut labels = Vec::from_iter(all.iter().map(|model| model.label.as_str()));
    labels.sort_unstable();
    labels.dedup();
    let existing = if labels.is_empty() { "no GGUF model".to_owned() } else { labels.join(", ") };
    Error::invalid(address, format!("there is no quantization `{name}`; it has {existing}"))
}
