//! Finds the models that `serve`'s arguments name, and gives each a name.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

/// How many levels of a folder are searched, which is enough for `owner/repository/file.gguf`.
const MAX_DEPTH: usize = 3;
/// Several files may have this name, so each takes the name of its folder.
const GENERIC_NAME: &str = "model.toml";

/// A model, and the name by which requests ask for it.
pub struct NamedModel {
    pub name: String,
    pub path: PathBuf,
    /// Whether it was found in a folder, rather than given as an argument.
    pub was_found: bool,
}

/// Returns the models of the arguments in order. A folder that is not itself a model stands for
/// the models in it, in the order of their names.
pub fn expand(arguments: &[&Path]) -> Result<Vec<NamedModel>> {
    let mut models = Vec::new();
    for &path in arguments {
        let unreadable = |why| Failure::input(format!("{}: {why}", path.display()));
        if arguments.len() > 1 && repository(path).is_none() {
            path.metadata().map_err(unreadable)?;
        }
        if !path.is_dir() || is_checkpoint(path) {
            let name = match arguments.len() {
                1 => Some(name_of(path)),
                _ => name_among(path, arguments),
            };
            models.extend(name.map(|name| NamedModel {
                name,
                path: path.into(),
                was_found: false,
            }));
            continue;
        }
        let mut found = BTreeMap::new();
        search(path, &[], &mut found).map_err(unreadable)?;
        if found.is_empty() {
            let sought = "a .gguf file, a .toml file, or a folder with a config.json";
            let problem = format!("no model was found in {}; a model is {sought}", path.display());
            return Err(Failure::input(problem));
        }
        if path.join(GENERIC_NAME).is_file() {
            found.remove("model");
            found.insert(name_of(path), path.join(GENERIC_NAME));
        }
        let found = found.into_iter();
        models.extend(found.map(|(name, path)| NamedModel { name, path, was_found: true }));
    }
    Ok(models)
}

/// Returns the name of one of several arguments, or `None` for a file that only goes with another
/// of them, as a shell's `*.gguf` brings along.
fn name_among(path: &Path, arguments: &[&Path]) -> Option<String> {
    let stem_of = |path: &Path| {
        let file = path.file_name()?.to_str().filter(|_| repository(path).is_none())?;
        stem(file, "gguf").map(str::to_owned)
    };
    if path.ends_with(GENERIC_NAME) {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        return Some(name_of(folder.unwrap_or(Path::new("."))));
    }
    let Some(own) = stem_of(path) else { return Some(name_of(path)) };
    if let Some(name) = model_started_by(&own) {
        return Some(name.into());
    }
    let neighbours = arguments.iter().filter(|other| other.parent() == path.parent());
    let has_model = neighbours.filter_map(|other| stem_of(other)).any(|other| {
        model_started_by(&other).is_some_and(|name| is_projector(&own) || name == shard(&own).0)
    });
    (!has_model).then_some(own)
}

/// Adds the models in `folder`, which `parents` lead to. Each is named by its path from there.
fn search(
    folder: &Path,
    parents: &[&str],
    found: &mut BTreeMap<String, PathBuf>,
) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let Some(file) = path.file_name().and_then(|name| name.to_str()) else { continue };
        let named = |last: &str| [parents, &[last]].concat().join("/");
        if file.starts_with('.') {
            continue;
        }
        if !path.is_dir() {
            // A model.toml says how to run the weights of the same name, so it takes their place.
            if let Some(stem) = stem(file, "toml") {
                found.insert(named(stem), path.clone());
            } else if let Some(stem) = stem(file, "gguf").and_then(model_started_by) {
                found.entry(named(stem)).or_insert(path.clone());
            }
        } else if path.join(GENERIC_NAME).is_file() {
            found.insert(named(file), path.join(GENERIC_NAME));
        } else if is_checkpoint(&path) {
            found.entry(named(file)).or_insert(path.clone());
        } else if parents.len() + 1 < MAX_DEPTH
            && let Err(why) = search(&path, &[parents, &[file]].concat(), found)
        {
            tracing::warn!("passing over {}: {why}", path.display());
        }
    }
    Ok(())
}

/// Returns whether a folder is one model, in Hugging Face's layout. A repository of GGUFs may have
/// a config.json too.
fn is_checkpoint(folder: &Path) -> bool {
    let has = |extension| {
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        entries.any(|entry| stem(&entry.file_name().to_string_lossy(), extension).is_some())
    };
    folder.join("config.json").symlink_metadata().is_ok() && (has("safetensors") || !has("gguf"))
}

/// Returns a file's name without `extension`, if it has that in upper or lower case.
fn stem<'a>(file: &'a str, extension: &str) -> Option<&'a str> {
    let (stem, own) = file.rsplit_once('.')?;
    own.eq_ignore_ascii_case(extension).then_some(stem)
}

/// Returns the name of the model that a GGUF with this stem starts. A later shard starts none, and
/// neither does a projector for images.
fn model_started_by(stem: &str) -> Option<&str> {
    let (name, is_first) = shard(stem);
    (is_first && !is_projector(stem)).then_some(name)
}

fn is_projector(stem: &str) -> bool {
    stem.contains("mmproj")
}

/// Returns a GGUF's stem without its shard numbers, and whether it is its model's first file.
fn shard(stem: &str) -> (&str, bool) {
    let is_number = |part: &str| part.len() == 5 && part.bytes().all(|x| x.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", shard, name] if is_number(count) && is_number(shard) => {
            (name, shard == "00001")
        }
        _ => (stem, true),
    }
}

fn repository(model: &Path) -> Option<String> {
    strata_models::hub_name(model)
}

/// Returns the model's default name: its repository, or its file or folder without the path.
fn name_of(model: &Path) -> String {
    if let Some(repository) = repository(model) {
        return repository;
    }
    // `.` and `..` do not spell their folder's name.
    let model = match model.file_name() {
        Some(_) => model.to_owned(),
        None => model.canonicalize().unwrap_or_default(),
    };
    let name = if model.is_dir() { model.file_name() } else { model.file_stem() };
    name.map_or("model".into(), |name| name.to_string_lossy().into_owned())
}
