//! What a folder on disk and a repository on the Hub have in common, and how the latter is named.

use std::fmt;
use std::path::PathBuf;

use crate::error::{Error, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes on disk so far. The last report has `done == total`.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// The memory that a model may use, which decides its quantization if its name does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The bytes on the devices that compute. For the CPU, that is the RAM.
    pub device: u64,
    /// Those bytes, and the RAM into which a model can spill.
    pub total: u64,
}

/// A place that a model's files come from: a folder on disk, or a repository on the Hub.
pub(super) trait FileSource {
    /// Returns the path of a file on disk, or `None` if there is no such file.
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>>;

    /// Returns whether [`Self::find`] would have to fetch the file.
    fn needs_download(&self, _name: &str) -> bool {
        false
    }

    /// Downloads the files that come along with a GGUF on the Hub.
    fn fetch_companions(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns the name of the one among them that holds a draft head.
    fn draft_head(&self) -> Option<String> {
        None
    }

    /// Returns the names of the files that may hold the vision tower of the GGUF `model`, likeliest
    /// first.
    fn projectors(&self, model: &str) -> Vec<String>;

    /// Extends `start` to the first `len` bytes of a file on the Hub, and returns the file's size.
    fn peek(&mut self, _name: &str, _len: usize, _start: &mut Vec<u8>) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// A model on the Hub: `owner/name`, then an optional `@revision`, then `/file` or `:QUANT`.
#[derive(Clone)]
#[cfg_attr(not(feature = "download"), allow(dead_code))]
pub(crate) struct HubAddress {
    pub repository: String,
    /// A branch, a tag, a commit, or a pull request such as `refs/pr/1`.
    pub revision: Option<String>,
    pub file: Option<String>,
    pub quantization: Option<String>,
}

impl HubAddress {
    pub fn parse(name: &str) -> Result<Self> {
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains(".gguf"));
        let (text, tag) = tagged.map_or((name, None), |(text, tag)| (text, Some(tag)));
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
            && revision.is_none_or(|revision| revision.split('/').all(is_name))
            && tag.is_none_or(|tag| is_name(tag) && file.is_empty());
        if !is_valid {
            let expected = "expected owner/name[@revision][:QUANT or /file.gguf]";
            return Err(Error::invalid(name, expected));
        }
        Ok(Self {
            repository: repository.to_owned(),
            revision: revision.map(str::to_owned),
            file: (!file.is_empty()).then(|| file.to_owned()),
            // This is Ollama's tag for the default.
            quantization: tag.filter(|tag| !tag.eq_ignore_ascii_case("latest")).map(str::to_owned),
        })
    }
}

fn split_revision(text: &str) -> (&str, Option<&str>) {
    text.split_once('@').map_or((text, None), |(name, revision)| (name, Some(revision)))
}

/// Shows the repository and the revision, without the file.
impl fmt::Display for HubAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hf:{}", self.repository)?;
        self.revision.as_ref().map_or(Ok(()), |revision| write!(f, "@{revision}"))
    }
}
