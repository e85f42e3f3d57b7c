//! Finds the models that `serve`'s arguments name, and gives each a name.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};

/// How many levels of a folder are searched, which is enough for `owner/repository/file.gguf`.
const MAX_DEPTH: usize = 3;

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
        let mut found = BTreeMap::new();
        if path.is_dir() && !is_checkpoint(path) {
            search(path, &[], &mut found).map_err(unreadable)?;
        }
        if found.is_empty() {
            // Several files may be called model.toml, so each takes the name of its folder.
            let is_generic = arguments.len() > 1 && path.ends_with("model.toml");
            let name = name_of(path.parent().filter(|_| is_generic).unwrap_or(path));
            models.push(NamedModel { name, path: path.into(), was_found: false });
        }
        let found = found.into_iter();
        models.extend(found.map(|(name, path)| NamedModel { name, path, was_found: true }));
    }
    Ok(models)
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
            if let Some(stem) = file.strip_suffix(".toml") {
                found.insert(named(stem), path.clone());
            } else if let Some(stem) = gguf_stem(file) {
                found.entry(named(stem)).or_insert(path.clone());
            }
        } else if path.join("model.toml").is_file() {
            found.insert(named(file), path.join("model.toml"));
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

/// Returns whether a folder is one model, in Hugging Face's layout.
fn is_checkpoint(folder: &Path) -> bool {
    folder.join("config.json").symlink_metadata().is_ok()
}

/// Returns the name of the model that a GGUF file starts. A later shard starts none, and neither
/// does a projector for images.
fn gguf_stem(file: &str) -> Option<&str> {
    let stem = file.strip_suffix(".gguf").filter(|stem| !stem.starts_with("mmproj"))?;
    let is_number = |part: &str| part.len() == 5 && part.bytes().all(|x| x.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", shard, name] if is_number(count) && is_number(shard) => {
            (shard == "00001").then_some(name)
        }
        _ => Some(stem),
    }
}

fn repository(model: &Path) -> Option<&str> {
    model.to_str()?.strip_prefix("hf:")
}

/// Returns the model's default name: its repository, or its file or folder without the path.
fn name_of(model: &Path) -> String {
    if let Some(repository) = repository(model) {
        return repository.into();
    }
    let name = if model.is_dir() { model.file_name() } else { model.file_stem() };
    name.map_or("model".into(), |name| name.to_string_lossy().into_owned())
}
