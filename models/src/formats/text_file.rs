//! Text files, as editors on any system save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result, excerpt};

const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Reads a UTF-8 file of up to 256 MiB, without its byte-order mark and with `\n` line ends.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    read_text_up_to(path.as_ref(), MAX_TEXT_BYTES)
}

/// Reads a stream as [`read_text`] reads a file. Errors call it `name`.
pub fn read_text_from(stream: impl Read, name: &Path) -> Result<String> {
    read_stream_up_to(stream, name, MAX_TEXT_BYTES)
}

pub(crate) fn read_text_up_to(path: &Path, limit: u64) -> Result<String> {
    let file = File::open(path).map_err(Error::io(path))?;
    if file.metadata().map_err(Error::io(path))?.len() > limit {
        return Err(too_large(path, limit));
    }
    // A pipe reports no length, so the read is bounded too.
    read_stream_up_to(file, path, limit)
}

fn read_stream_up_to(stream: impl Read, name: &Path, limit: u64) -> Result<String> {
    let mut text = String::new();
    if stream.take(limit + 1).read_to_string(&mut text).map_err(Error::io(name))? as u64 > limit {
        return Err(too_large(name, limit));
    }
    Ok(normalize_text(&text))
}

fn too_large(path: &Path, limit: u64) -> Error {
    Error::invalid(path.display(), format!("is over the limit of {} MiB", limit >> 20))
}

/// Removes a byte-order mark, and turns `\r\n` into `\n`.
pub(crate) fn normalize_text(text: &str) -> String {
    text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n")
}

/// Reads token ids separated by commas, spaces or lines, with or without brackets around them.
pub fn read_token_ids(path: impl AsRef<Path>) -> Result<Vec<u32>> {
    let path = path.as_ref();
    let mut ids = Vec::new();
    for (index, line) in read_text(path)?.lines().enumerate() {
        let words = line.split(|c: char| c.is_whitespace() || matches!(c, ',' | '[' | ']'));
        for word in words.filter(|word| !word.is_empty()) {
            ids.push(word.parse().map_err(|_| {
                let place = format!("{}:{}", path.display(), index + 1);
                Error::invalid(place, format!("`{}` is not a token id", excerpt(word)))
            })?);
        }
    }
    if ids.is_empty() {
        return Err(Error::invalid(path.display(), "holds no token ids"));
    }
    Ok(ids)
}
