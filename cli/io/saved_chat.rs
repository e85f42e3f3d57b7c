//! The file of a saved conversation: JSON with a format version, messages in OpenAI's form, and
//! the files of any images in base64.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use strata_graph::{Chat, Image};
use tempfile::NamedTempFile;

use crate::failure::{Failure, Result};

const FORMAT: &str = "strata-graph-chat";
const VERSION: u64 = 1;
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// Returns the conversation in a file.
pub fn read(path: &Path) -> Result<Chat> {
    chat_in(path).map_err(|why| Failure::input(format!("{}: {why}", path.display())))
}

/// Writes the whole file or nothing. It replaces only a saved conversation.
pub fn write(path: &Path, chat: &Chat) -> Result {
    let mut saved = json!({"format": FORMAT, "version": VERSION, "messages": chat.messages});
    if !chat.images.is_empty() {
        saved["images"] = chat.images.iter().map(|x| BASE64_STANDARD.encode(x.bytes())).collect();
    }
    write_whole(path, &saved)
        .map_err(|why| Failure::input(format!("cannot save to {}: {why}", path.display())))
}

fn write_whole(path: &Path, saved: &Value) -> io::Result<()> {
    let exists = path.symlink_metadata().is_ok();
    if exists {
        chat_in(path).map_err(|why| io::Error::other(format!("it exists, and {why}")))?;
    }
    // A link stays, and the file that it points to is replaced.
    let path = if exists { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    let folder = path.parent().filter(|folder| folder.is_dir());
    let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(format!("{saved:#}\n").as_bytes())?;
    file.as_file().sync_all()?;
    match exists {
        true => file.persist(&path)?,
        false => file.persist_noclobber(&path)?,
    };
    Ok(())
}

fn chat_in(path: &Path) -> io::Result<Chat> {
    let foreign = |why: String| io::Error::other(format!("is not a saved conversation: {why}"));
    // Opening a pipe would wait for a writer.
    if !fs::metadata(path)?.is_file() {
        return Err(foreign("it is not a regular file".into()));
    }
    let mut saved: Value = serde_json::from_reader(BufReader::new(File::open(path)?))
        .map_err(|error| foreign(error.to_string()))?;
    if saved["format"] != FORMAT {
        return Err(foreign(format!("its `format` is not `{FORMAT}`")));
    }
    if saved["version"] != VERSION {
        let found = &saved["version"];
        return Err(io::Error::other(format!("has format version {found}, not {VERSION}")));
    }
    let Value::Array(messages) = saved["messages"].take() else {
        return Err(foreign("it has no list of `messages`".into()));
    };
    let is_valid = |message: &Value| {
        ROLES.iter().any(|&role| message["role"] == role) && message["content"].is_string()
    };
    if let Some(index) = messages.iter().position(|message| !is_valid(message)) {
        let problem = format!("messages[{index}] needs a known `role`, and text as `content`");
        return Err(foreign(problem));
    }
    let image = |(index, text): (usize, &Value)| {
        let bytes = text.as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
        let image = bytes.and_then(|bytes| Image::from_bytes(bytes).ok());
        image.ok_or_else(|| foreign(format!("images[{index}] is not an image in base64")))
    };
    let images = saved["images"].as_array().into_iter().flatten().enumerate().map(image);
    Ok(Chat { messages, images: images.collect::<io::Result<_>>()?, ..Chat::default() })
}
