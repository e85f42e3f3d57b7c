//! Tells the names that people give to models on the Hub from paths on disk.

use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::formats::source::HubAddress;

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// A bare name with such an ending is a file that is not there.
const FILE_ENDINGS: [&str; 7] = [".gguf", ".toml", ".safetensors", ".json", ".bin", ".onnx", ".pt"];

/// Returns `owner/name[@revision][/file][:QUANT]` if a `MODEL` argument names a model on the Hub,
/// and `None` if it is a path.
pub fn hub_name(model: &Path) -> Option<String> {
    hub_address(model).or_else(|| bare_name(model))
}

/// Does as [`hub_name`] does, for the forms that say so themselves: `hf:` and URLs.
pub(crate) fn hub_address(location: &Path) -> Option<String> {
    let text = location.to_str().filter(|_| !is_on_disk(location))?;
    match text.strip_prefix("hf:") {
        Some(name) => Some(from_url(name).unwrap_or(name.to_owned())),
        None => from_url(text),
    }
}

/// Accepts `owner/name`, unless it looks like a file or starts in a folder that exists.
fn bare_name(model: &Path) -> Option<String> {
    let text = model.to_str()?;
    let (owner, _) = text.split_once('/')?;
    let is_path = is_file_name(text) || text.ends_with('/') || is_on_disk(Path::new(owner));
    (!is_path && HubAddress::parse(text).ok()?.file.is_none()).then(|| text.to_owned())
}

/// Returns whether a name is like `llama3.2:3b`: it has no owner, and is no file.
pub(super) fn is_ollama_name(model: &Path) -> bool {
    let is_bare = |text: &str| !text.contains(std::path::is_separator) && !is_file_name(text);
    model.to_str().is_some_and(is_bare) && !is_on_disk(model)
}

fn is_file_name(text: &str) -> bool {
    FILE_ENDINGS.iter().any(|ending| text.to_lowercase().ends_with(ending))
}

fn is_on_disk(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn from_url(url: &str) -> Option<String> {
    let url = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or(url);
    let (host, path) = url.split_once('/')?;
    HOSTS.iter().find(|known| known.eq_ignore_ascii_case(host))?;
    let path = percent_decode_str(path.split(['?', '#']).next()?).decode_utf8_lossy();
    let path = path.trim_end_matches('/');
    let parts: Vec<_> = path.split('/').collect();
    let [owner, name, view @ ("tree" | "blob" | "resolve"), rest @ ..] = &parts[..] else {
        return Some(path.to_owned());
    };
    // The revision of a pull request has two slashes of its own.
    let revision_parts = if rest.starts_with(&["refs", "pr"]) { 3 } else { 1 };
    let (revision, inside) = rest.split_at(revision_parts.min(rest.len()));
    let repository = format!("{owner}/{name}@{}", revision.join("/"));
    Some(match (*view, inside) {
        (_, []) => repository,
        // A large quantization has a folder of its own.
        ("tree", [.., folder]) => format!("{repository}:{folder}"),
        _ => format!("{repository}/{}", inside.join("/")),
    })
}
