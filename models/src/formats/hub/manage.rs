//! Updates, lists and removes the models in the cache.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::cache::HubCache;
use super::choice::{Lookup, choose_file, only};
use super::companions::Companions;
use super::quantization::{self, Files, Quantization, stem_and_count};
use super::{HubRepository, WEIGHTS, WEIGHTS_INDEX, disk, environment};
use crate::error::{Error, Result};
use crate::formats::hub_name::hub_address;
use crate::formats::source::{FileSource, HubAddress};
use crate::{Checkpoint, Download, EncoderModel, ModelSettings};

/// A model in the Hugging Face cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// A name that opens it.
    pub name: String,
    /// The commit that its files come from.
    pub commit: String,
    /// The size of its files.
    pub bytes: u64,
}

/// Reads a name that can only be meant for the Hub, whatever is on the disk.
fn address_of(model: &Path) -> Result<HubAddress> {
    let text = model.to_string_lossy();
    let name = hub_address(model).unwrap_or(text.trim_start_matches("hf:").to_owned());
    // Elsewhere this tag is the same as none, which here would mean the whole repository.
    if name.to_lowercase().ends_with(":latest") {
        return Err(Error::invalid(text, "give the name that `list` shows, without `:latest`"));
    }
    HubAddress::parse(&name)
}

/// Downloads the newest version of the model that `settings` name, and returns its commit. The
/// name means the old version until the new one is whole, and has been opened.
pub fn pull(settings: &ModelSettings, mut progress: impl FnMut(Download)) -> Result<String> {
    let model = settings.weights.clone().unwrap_or_default();
    let Some(name) = hub_address(&model) else {
        let problem = "this is a path; name a model on the Hub, as in hf:owner/name";
        return Err(Error::invalid(model.display(), problem));
    };
    let mut address = HubAddress::parse(&name)?;
    let choice = choose_file(&address, settings.room, Lookup::HubOnly)?;
    address.file = choice.file;
    let mut unused = |_: Download| {};
    let mut repository = HubRepository::from_env(address.clone(), &mut unused)?;
    let commit = repository.newest_commit()?;

    let mut pinned = settings.clone();
    let file = address.file.as_deref().unwrap_or_default();
    pinned.weights = Some(format!("hf:{}@{commit}/{file}", address.repository).into());
    match Checkpoint::open(&pinned, &mut progress) {
        Err(Error::Encoder { .. }) => drop(EncoderModel::open(&pinned, &mut progress)?),
        checkpoint => drop(checkpoint?),
    }
    let at_commit = HubAddress { revision: Some(commit.clone()), ..address.clone() };
    let mut repository = HubRepository::from_env(at_commit, &mut progress)?;
    repository.companions = choice.companions;
    repository.fetch_companions()?;
    let caches = environment::caches().into_iter().map(|folder| HubCache::new(&folder, &address));
    for cache in caches.filter(|cache| cache.has_model_at(&commit)) {
        cache.move_to(&commit).map_err(Error::io(cache.root()))?;
    }
    Ok(commit)
}

/// Returns the models in the cache, whichever program put them there.
pub fn cached_models() -> Vec<CachedModel> {
    let mut models = Vec::new();
    for folder in environment::caches() {
        for entry in disk::names_in(&folder) {
            let name = entry.strip_prefix("models--").map(|name| name.replacen("--", "/", 1));
            if let Some(Ok(address)) = name.as_deref().map(HubAddress::parse) {
                models.extend(models_of(&HubCache::new(&folder, &address), &address.repository));
            }
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models
}

fn models_of(cache: &HubCache, repository: &str) -> Vec<CachedModel> {
    let mut models = Vec::new();
    let everything = cache.commits().into_iter().flat_map(|commit| cache.files_at(&commit));
    let everything = Quantization::all_in(&everything.collect());
    for commit in cache.commits() {
        let files = cache.files_at(&commit);
        let name_for = |file| match cache.for_file(file).commit_of_model() {
            Some(current) if current == commit => repository.to_owned(),
            _ => format!("{repository}@{commit}"),
        };
        if files.contains_key(WEIGHTS) || files.contains_key(WEIGHTS_INDEX) {
            let bytes = files.iter().filter(|x| !x.0.ends_with(".gguf")).map(|x| x.1).sum();
            models.push(CachedModel { name: name_for(None), commit: commit.clone(), bytes });
        }
        for model in Quantization::all_in(&files).iter().filter(|model| model.is_whole) {
            let name = name_for(Some(model.parts[0].as_str()));
            let namesakes = quantization::named(&everything, &model.label);
            let name = match namesakes.iter().all(|other| other.stem == model.stem) {
                true => format!("{name}:{}", model.label),
                false => format!("hf:{name}/{}", model.parts[0]),
            };
            models.push(CachedModel { name, commit: commit.clone(), bytes: model.bytes });
        }
    }
    models
}

/// Removes a repository, a revision, a quantization or a file from the cache, and returns the
/// bytes freed. A name without a revision means all of them.
pub fn remove_cached(model: &Path) -> Result<u64> {
    let address = address_of(model)?;
    let mut freed = None;
    for folder in environment::caches() {
        let cache = HubCache::new(&folder, &address);
        let root = cache.root();
        if !root.exists() {
            continue;
        }
        let folders = [root.to_owned(), root.join("snapshots"), root.join("blobs")];
        if let Some(link) = folders.iter().find(|folder| folder.is_symlink()) {
            return Err(Error::invalid(link.display(), "nothing is removed through this link"));
        }
        let before = bytes_under(root);
        if (&address.revision, &address.file, &address.quantization) == (&None, &None, &None) {
            // This waits for a download that is under way.
            drop(cache.lock().map_err(Error::io(root))?);
            fs::remove_dir_all(root).map_err(Error::io(root))?;
        } else {
            let files = named_files(&cache, &address)?;
            if files.is_empty() {
                continue;
            }
            remove_files(&cache, &files).map_err(Error::io(root))?;
        }
        *freed.get_or_insert(0) += before.saturating_sub(bytes_under(root));
    }
    freed.ok_or_else(|| Error::invalid(model.display(), "the cache has no such model"))
}

fn bytes_under(folder: &Path) -> u64 {
    let entries = disk::files_under(folder).into_iter().map(|file| folder.join(file));
    entries.flat_map(fs::symlink_metadata).filter(|x| x.is_file()).map(|x| x.len()).sum()
}

/// Returns the entries of the snapshots that `address` names.
fn named_files(cache: &HubCache, address: &HubAddress) -> Result<Vec<PathBuf>> {
    let snapshots = cache.root().join("snapshots");
    let entries = disk::files_under(&snapshots);
    let mut entries = Vec::from_iter(entries.iter().filter_map(|entry| entry.split_once('/')));
    if address.revision.is_some() {
        entries.retain(|(commit, file)| cache.is_at_revision(commit, file));
    }
    let stem_of = |file: &str| stem_and_count(file).map(|(stem, _)| stem.to_owned());
    if let Some(name) = &address.quantization {
        let all = Quantization::all_in(&entries.iter().map(|x| (x.1.to_owned(), 0)).collect());
        let model = only(address, &quantization::named(&all, name))?;
        let Some(model) = model else { return Ok(Vec::new()) };
        entries.retain(|(commit, file)| {
            stem_of(file).as_ref() == Some(&model.stem)
                || serves_only(model, file, &cache.files_at(commit))
        });
    } else if let Some(name) = &address.file {
        let parts = stem_and_count(name);
        entries
            .retain(|(_, file)| file == name || parts.is_some() && stem_and_count(file) == parts);
    }
    Ok(entries.iter().map(|(commit, file)| snapshots.join(commit).join(file)).collect())
}

/// Returns whether `file` came along with `model`, in a snapshot that has no other model.
fn serves_only(model: &Quantization, file: &str, snapshot: &Files) -> bool {
    let models = Quantization::all_in(snapshot);
    let is_alone = !models.is_empty() && models.iter().all(|other| other.stem == model.stem);
    is_alone && Companions::of(&model.parts[0], snapshot).files().any(|other| other == file)
}

/// Removes entries of snapshots, and then the blobs and the references that only they needed.
fn remove_files(cache: &HubCache, files: &[PathBuf]) -> io::Result<()> {
    let _lock = cache.lock()?;
    let snapshots = cache.root().join("snapshots");
    let blobs = cache.root().join("blobs").canonicalize()?;
    let mut unused: BTreeSet<_> = files.iter().flat_map(fs::canonicalize).collect();
    unused.retain(|target| target.parent() == Some(&blobs));
    for file in files {
        fs::remove_file(file)?;
        // Only an empty folder can be removed in this way.
        let mut folders = file.ancestors().skip(1).take_while(|folder| *folder != snapshots);
        let _ = folders.try_for_each(fs::remove_dir);
    }
    let kept = disk::files_under(&snapshots).into_iter().map(|file| snapshots.join(file));
    for target in kept.flat_map(fs::canonicalize) {
        unused.remove(&target);
    }
    unused.iter().try_for_each(fs::remove_file)?;
    // huggingface_hub takes a reference without a snapshot for a damaged cache.
    let refs = cache.root().join("refs");
    for reference in disk::files_under(&refs).iter().map(|name| refs.join(name)) {
        if fs::read_to_string(&reference).is_ok_and(|x| !snapshots.join(x.trim()).exists()) {
            fs::remove_file(reference)?;
        }
    }
    Ok(())
}
