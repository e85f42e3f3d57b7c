//! Where a model's files are: on disk, or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result};
pub(crate) use crate::formats::hub_name::hub_address;
use crate::formats::hub_name::is_ollama_name;
use crate::formats::metadata::Metadata;
pub use crate::formats::source::{Download, Room};
use crate::formats::source::{FileSource, HubAddress};
use crate::vision::projector;

/// The files of one model, on disk or on the Hub. Files are fetched as they are asked for, so a
/// model that we would refuse for its config.json is refused before its weights are downloaded.
pub(crate) struct Folder<'a> {
    /// The folder or repository, for messages.
    pub place: String,
    source: Box<dyn FileSource + 'a>,
}

/// A folder on disk.
struct Directory(PathBuf);

impl FileSource for Directory {
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.0.join(name);
        // A dangling link counts as present, so that reading it reports the damage.
        Ok(path.symlink_metadata().is_ok().then_some(path))
    }

    fn projectors(&self, model: &str) -> Vec<String> {
        let entries = self.0.join(".").read_dir().into_iter().flatten().flatten();
        projector::candidates(model, entries.filter_map(|x| x.file_name().into_string().ok()))
    }
}

impl<'a> Folder<'a> {
    /// Returns the folder that `location` names. If it names a file, returns the file's folder and
    /// its name.
    pub fn locate(
        location: &'a Path,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<(Self, Option<String>)> {
        Self::locate_within(location, None, progress)
    }

    /// Locates a model on the Hub by what is in the cache. It does not use the network.
    pub fn locate_cached(
        name: &str,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<(Self, Option<String>)> {
        on_hub(HubAddress::parse(name)?, None, false, progress)
    }

    /// Does as [`Self::locate`] does. Among a repository's GGUFs, it takes one that fits `room`.
    pub fn locate_within(
        location: &'a Path,
        room: Option<Room>,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<(Self, Option<String>)> {
        if let Some(name) = hub_address(location) {
            return on_hub(HubAddress::parse(&name)?, room, true, progress);
        }
        if is_ollama_name(location) {
            let problem = "there is no such file; name a model on the Hugging Face Hub with its \
                           owner, as in owner/name:Q4_K_M";
            return Err(Error::invalid(location.display(), problem));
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

    /// Returns the path of a file on disk, downloading it if need be, or `None` if the model has no
    /// such file.
    pub fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        self.check_name(name)?;
        self.source.find(name)
    }

    pub fn require(&mut self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| self.missing(name))
    }

    /// Returns whether [`Self::find`] would have to fetch the file.
    pub fn needs_download(&self, name: &str) -> bool {
        self.source.needs_download(name)
    }

    /// Downloads the files that come along with a GGUF on the Hub. The model runs without them, so
    /// a failure is only a warning.
    pub fn fetch_companions(&mut self) {
        if let Err(error) = self.source.fetch_companions() {
            tracing::warn!("{error}; going on without that file, which `pull` fetches later");
        }
    }

    /// Returns the name of the one among them that holds a draft head.
    pub fn draft_head(&self) -> Option<String> {
        self.source.draft_head()
    }

    /// Returns the names of the files that may hold the vision tower of the GGUF `model`.
    pub fn projectors(&self, model: &str) -> Vec<String> {
        self.source.projectors(model)
    }

    /// Fetches the start of a file that must exist, as [`FileSource::peek`] does.
    pub fn peek(&mut self, name: &str, len: usize, start: &mut Vec<u8>) -> Result<usize> {
        self.check_name(name)?;
        let size = self.source.peek(name, len, start)?.ok_or_else(|| self.missing(name))?;
        Ok(usize::try_from(size).unwrap_or(usize::MAX))
    }

    /// Refuses a name that leads outside the folder. Names also come from index files, which must
    /// not reach the rest of the disk.
    fn check_name(&self, name: &str) -> Result<()> {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::invalid(&self.place, format!("`{name}` lies outside the model")));
        }
        Ok(())
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid(&self.place, format!("{name} is missing"))
    }

    /// Returns the keys of a JSON file, or none at all if there is no such file.
    pub fn optional_json(&mut self, name: &str) -> Result<Metadata> {
        self.find(name)?.map_or(Ok(Metadata::default()), |path| Metadata::read_json(&path))
    }
}

/// Opens a model on the Hub. A GGUF is chosen by the cache alone, unless `may_ask` is true.
#[cfg(feature = "download")]
fn on_hub<'a>(
    mut address: HubAddress,
    room: Option<Room>,
    may_ask: bool,
    progress: &'a mut dyn FnMut(Download),
) -> Result<(Folder<'a>, Option<String>)> {
    use super::hub::{Choice, HubRepository, Lookup, choose_file};

    let lookup = if may_ask { Lookup::CacheFirst } else { Lookup::CacheOnly };
    let Choice { file, companions } = choose_file(&address, room, lookup)?;
    address.file.clone_from(&file);
    let place = address.to_string();
    if file.is_none() && address.quantization.is_some() {
        return Err(Error::invalid(place, "that quantization is not in the cache"));
    }
    let mut repository = HubRepository::from_env(address, progress)?;
    repository.companions = companions;
    Ok((Folder { place, source: Box::new(repository) }, file))
}

#[cfg(not(feature = "download"))]
fn on_hub<'a>(
    address: HubAddress,
    _: Option<Room>,
    _: bool,
    _: &'a mut dyn FnMut(Download),
) -> Result<(Folder<'a>, Option<String>)> {
    let problem = "this build lacks the `download` feature; give a local path".to_owned();
    Err(Error::Download { file: address.to_string(), problem })
}
