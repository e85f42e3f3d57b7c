//! Where a model's files are: on disk, or on the Hugging Face Hub.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result};
use crate::formats::metadata::Metadata;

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
    source: Box<dyn Source + 'a>,
}

/// What a folder's files come from.
pub(super) trait Source {
    /// Returns the path of a file on disk, or `None` if there is no such file.
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>>;

    /// Returns whether [`Self::find`] would have to fetch the file.
    fn needs_download(&self, _name: &str) -> bool {
        false
    }

    /// Extends `start` to the first `len` bytes of a file on the Hub, and returns the file's size.
    fn peek(&mut self, _name: &str, _len: usize, _start: &mut Vec<u8>) -> Result<Option<u64>> {
        Ok(None)
    }
}

struct Directory(PathBuf);

impl Source for Directory {
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.0.join(name);
        // A dangling link counts as present, so that reading it reports the damage.
        Ok(path.symlink_metadata().is_ok().then_some(path))
    }
}

impl<'a> Folder<'a> {
    /// The folder that `location` is or lies in, and the file's name in the second case.
    pub fn locate(
        location: &'a Path,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<(Self, Option<String>)> {
        if let Some(address) = hub_address(location) {
            let address = Address::parse(address)?;
            let folder = Self { place: address.to_string(), source: on_hub(address, progress)? };
            return Ok((folder, address.file.map(str::to_owned)));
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
        let shown = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        Self { place: shown.display().to_string(), source: Box::new(Directory(path.to_owned())) }
    }

    pub fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        self.check_name(name)?;
        self.source.find(name)
    }

    pub fn require(&mut self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| self.missing(name))
    }

    /// See [`Source::needs_download`].
    pub fn needs_download(&self, name: &str) -> bool {
        self.source.needs_download(name)
    }

    /// As [`Source::peek`], for a file that must exist.
    pub fn peek(&mut self, name: &str, len: usize, start: &mut Vec<u8>) -> Result<usize> {
        self.check_name(name)?;
        let size = self.source.peek(name, len, start)?.ok_or_else(|| self.missing(name))?;
        Ok(usize::try_from(size).unwrap_or(usize::MAX))
    }

    /// Names also come from index files, which must not reach the rest of the disk.
    fn check_name(&self, name: &str) -> Result<()> {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::invalid(&self.place, format!("`{name}` lies outside the model")));
        }
        Ok(())
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid(&self.place, format!("{name} is missing"))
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

/// A model on the Hub: `owner/name`, then an optional `@revision`, then an optional `/file`.
#[derive(Clone, Copy)]
pub(super) struct Address<'a> {
    pub repository: &'a str,
    /// A branch, a tag, a commit, or a pull request such as `refs/pr/1`.
    pub revision: Option<&'a str>,
    pub file: Option<&'a str>,
}

impl<'a> Address<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        // The revision of a pull request has two slashes of its own.
        let is_pull_request = text.split('/').nth(1).is_some_and(|name| name.ends_with("@refs"));
        let slash = text.match_indices('/').nth(if is_pull_request { 3 } else { 1 });
        let (folder, file) = slash.map_or((text, ""), |(at, _)| (&text[..at], &text[at + 1..]));
        let (repository, revision) = split_revision(folder);
        let (file, revision) = match split_revision(file) {
            (name, last @ Some(_)) if revision.is_none() && name.ends_with(".gguf") => (name, last),
            _ => (file, revision),
        };
        // These become names of files in the cache.
        let is_name = |part: &str| {
            part.starts_with(|c: char| c != '.')
                && part.chars().all(|c| c.is_alphanumeric() || "-_.+".contains(c))
        };
        let is_valid = repository.split_once('/').is_some_and(|(a, b)| is_name(a) && is_name(b))
            && revision.is_none_or(|revision| revision.split('/').all(is_name));
        if !is_valid {
            let expected = "expected hf:owner/name[@revision][/file.gguf]";
            return Err(Error::invalid(format!("hf:{text}"), expected));
        }
        Ok(Self { repository, revision, file: Some(file).filter(|file| !file.is_empty()) })
    }
}

fn split_revision(text: &str) -> (&str, Option<&str>) {
    text.split_once('@').map_or((text, None), |(name, revision)| (name, Some(revision)))
}

/// Shows the repository and the revision, without the file.
impl fmt::Display for Address<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hf:{}", self.repository)?;
        self.revision.map_or(Ok(()), |revision| write!(f, "@{revision}"))
    }
}

#[cfg(feature = "download")]
fn on_hub<'a>(
    address: Address<'a>,
    progress: &'a mut dyn FnMut(Download),
) -> Result<Box<dyn Source + 'a>> {
    Ok(Box::new(super::hub::Repository::from_env(address, progress)?))
}

#[cfg(not(feature = "download"))]
fn on_hub<'a>(
    address: Address<'a>,
    _: &'a mut dyn FnMut(Download),
) -> Result<Box<dyn Source + 'a>> {
    let problem = "this build lacks the `download` feature; give a local path".to_owned();
    Err(Error::Download { file: address.to_string(), problem })
}
