//! Where a model's files are: on disk, or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result};
use crate::files::metadata::Metadata;

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes on disk so far. The last report has `done == total`.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// Files are fetched as they are asked for, so a model that we would refuse for its
/// config.json is refused before its weights are downloaded.
pub(crate) struct Folder<'a> {
    /// The folder or repository, for messages.
    pub place: String,
    find: Box<Find<'a>>,
}

type Find<'a> = dyn FnMut(&str) -> Result<Option<PathBuf>> + 'a;

impl<'a> Folder<'a> {
    /// The folder that `location` is or lies in, and the file's name in the second case.
    pub fn locate(
        location: &Path,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<(Self, Option<String>)> {
        if let Some(address) = hub_address(location) {
            let (repository, file) = split_address(address)?;
            let find = hub_finder(repository, progress)?;
            return Ok((Self { place: format!("hf:{repository}"), find }, file.map(str::to_owned)));
        }
        if location.metadata().map_err(Error::io(location))?.is_dir() {
            return Ok((Self::on_disk(location), None));
        }
        match (location.parent(), location.file_name().and_then(|name| name.to_str())) {
            (Some(parent), Some(name)) => Ok((Self::on_disk(parent), Some(name.to_owned()))),
            _ => Err(Error::invalid(location.display(), "the file's name is not valid Unicode")),
        }
    }

    fn on_disk(path: &Path) -> Self {
        let root = path.to_owned();
        let find = move |name: &str| {
            let path = root.join(name);
            // A dangling link counts as present, so that reading it reports the damage.
            Ok(path.symlink_metadata().is_ok().then_some(path))
        };
        let shown = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        Self { place: shown.display().to_string(), find: Box::new(find) }
    }

    pub fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        // Names also come from index files, which must not reach the rest of the disk.
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::invalid(&self.place, format!("`{name}` lies outside the model")));
        }
        (self.find)(name)
    }

    pub fn require(&mut self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| Error::invalid(&self.place, format!("{name} is missing")))
    }

    /// The keys of a JSON file, or none at all if there is no such file.
    pub fn optional_json(&mut self, name: &str) -> Result<Metadata> {
        self.find(name)?.map_or(Ok(Metadata::default()), |path| Metadata::read_json(&path))
    }
}

/// What follows `hf:`, if `location` starts with that.
pub(crate) fn hub_address(location: &Path) -> Option<&str> {
    location.to_str()?.strip_prefix("hf:")
}

/// `owner/name/sub/file.gguf` is the repository `owner/name` and the file `sub/file.gguf`.
fn split_address(address: &str) -> Result<(&str, Option<&str>)> {
    let (repository, file) = match address.match_indices('/').nth(1) {
        Some((at, _)) => (&address[..at], Some(&address[at + 1..]).filter(|file| !file.is_empty())),
        None => (address, None),
    };
    let is_name = |part: &str| {
        part.starts_with(|c: char| c != '.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match repository.split_once('/') {
        Some((owner, name)) if is_name(owner) && is_name(name) => Ok((repository, file)),
        _ => Err(Error::invalid(
            format!("hf:{address}"),
            "expected hf:owner/name or hf:owner/name/file.gguf",
        )),
    }
}

#[cfg(feature = "download")]
fn hub_finder<'a>(name: &str, progress: &'a mut dyn FnMut(Download)) -> Result<Box<Find<'a>>> {
    let mut repository = super::hub::Repository::from_env(name)?;
    Ok(Box::new(move |file| repository.find(file, progress)))
}

#[cfg(not(feature = "download"))]
fn hub_finder<'a>(name: &str, _: &'a mut dyn FnMut(Download)) -> Result<Box<Find<'a>>> {
    let problem = "this build lacks the `download` feature; give a local path".to_owned();
    Err(Error::Download { file: format!("hf:{name}"), problem })
}
