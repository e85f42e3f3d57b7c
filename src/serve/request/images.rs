//! Takes the images out of a request's messages, and leaves each one's marker in its place.
//!
//! This comes before the messages are read, so the readers of all APIs see only text.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine as _};
use parking_lot::Mutex;
use serde_json::{Value, json};
use strata_models::{Image, ImageDigest, Vision};

use crate::serve::api::content;
use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::generation::generator::Generator;
use crate::serve::request::fields::JsonFields;

/// How many digests of checked files are kept. All are forgotten when there are more.
const MAX_KNOWN: usize = 4096;

/// Reads the images of requests for one model.
pub struct ImageReader {
    /// The folder whose files a request may name.
    media_path: Option<PathBuf>,
    /// The files that have decoded before, since an agent sends all of them with every request.
    /// Its lock also lets only one image take memory for its pixels at a time.
    known: Mutex<HashSet<ImageDigest>>,
}

impl ImageReader {
    pub fn new(media_path: Option<PathBuf>) -> Self {
        Self { media_path, known: Mutex::default() }
    }

    fn read(&self, part: &Value) -> Result<Image, String> {
        let data = [&part["source"]["data"], &part["data"]].into_iter().find_map(Value::as_str);
        let urls = [&part["image_url"]["url"], &part["image_url"], &part["source"]["url"]];
        let bytes = match (data, urls.into_iter().find_map(Value::as_str)) {
            (Some(data), _) => from_base64(data)?,
            (None, Some(url)) => self.resolve(url)?,
            (None, None) => return Err("it has neither data nor a URL".into()),
        };
        let mut known = self.known.lock();
        let image = Image::from_bytes_unless_known(bytes, |digest| known.contains(digest));
        let image = image.map_err(|error| match error {
            strata_models::Error::Invalid { problem, .. } => problem,
            error => error.to_string(),
        })?;
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.insert(*image.digest());
        Ok(image)
    }

    /// Returns the file that a URL stands for.
    fn resolve(&self, url: &str) -> Result<Vec<u8>, String> {
        match (url.split_once(':'), &self.media_path) {
            (Some(("data", rest)), _) => {
                from_base64(rest.split_once(";base64,").ok_or("a data URL has to be in base64")?.1)
            }
            (Some(("file", rest)), Some(folder)) => {
                read_within(folder, rest.strip_prefix("//").unwrap_or(rest))
            }
            (Some(("file", _)), None) => {
                Err("the server reads files only with --media-path".into())
            }
            (Some(_), _) => Err("the server fetches no URL; send the image in base64".into()),
            (None, _) => from_base64(url),
        }
    }
}

/// Replaces each image in the list `key` with its marker, and returns those images. A model that
/// takes no images leaves the request as it is.
///
/// An image that cannot be read is refused where [`content::refuse_new_attachment`] would refuse
/// it, and becomes a note anywhere else.
pub fn take(fields: &mut JsonFields, key: &str, generator: &Generator) -> Result<Vec<Image>> {
    let Ok(vision) = generator.checkpoint.vision() else { return Ok(Vec::new()) };
    let newest = content::newest_message(fields, key);
    let mut taker = ImageTaker { generator, vision, key, images: Vec::new(), tokens: 0 };
    let messages = fields.values.get_mut(key).and_then(Value::as_array_mut);
    for (index, message) in messages.into_iter().flatten().enumerate() {
        taker.take_within(message, format!("{key}[{index}]"), newest == Some(index))?;
    }
    Ok(taker.images)
}

/// The images that have been taken from one request so far.
struct ImageTaker<'a> {
    generator: &'a Generator,
    vision: &'a Vision,
    /// The field that holds the messages.
    key: &'a str,
    images: Vec<Image>,
    tokens: usize,
}

impl ImageTaker<'_> {
    /// Takes `value` if it is an image, or else the images in its content or its output.
    fn take_within(&mut self, value: &mut Value, path: String, is_new: bool) -> Result<()> {
        if is_image(value) {
            *value = json!({"type": "text", "text": self.take_one(value, &path, is_new)?});
            return Ok(());
        }
        let is_new = is_new && value["type"] != "tool_result";
        for key in ["content", "output"] {
            match value.get_mut(key) {
                Some(Value::Array(parts)) => {
                    for (index, part) in parts.iter_mut().enumerate().filter(|x| x.1.is_object()) {
                        self.take_within(part, format!("{path}.{key}[{index}]"), is_new)?;
                    }
                }
                Some(part @ Value::Object(_)) => {
                    self.take_within(part, format!("{path}.{key}"), is_new)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns the text that takes an image's place.
    fn take_one(&mut self, part: &Value, path: &str, is_new: bool) -> Result<String> {
        let image = match self.generator.image_reader.read(part) {
            Ok(image) => image,
            Err(why) if is_new => {
                return Err(ApiError::invalid(path, abbreviate(why)).with_code("invalid_image"));
            }
            Err(why) => return Ok(format!("[image left out: {}]", abbreviate(why))),
        };
        // The context bounds how many images a request can have the server decode.
        self.tokens += self.vision.grids(&image).iter().map(|x| x[0] * x[1]).sum::<usize>();
        if self.tokens > self.generator.context {
            let too_long = strata_models::Error::TooLong { tokens: self.tokens };
            return Err(self.generator.encoding_error(self.key, too_long));
        }
        let marker = image.marker();
        self.images.push(image);
        Ok(marker)
    }
}

/// Tells an image from a tool's own data that happens to have such a `type`.
fn is_image(part: &Value) -> bool {
    let kinds = ["image", "image_url", "input_image", "computer_screenshot"];
    kinds.iter().any(|kind| part["type"] == *kind)
        && ["source", "data", "image_url", "file_id"].iter().any(|key| part.get(key).is_some())
}

fn from_base64(text: &str) -> Result<Vec<u8>, String> {
    // Some encoders break their output into lines, and some leave out the padding.
    let compact = Vec::from_iter(text.bytes().filter(|byte| !b"= \t\r\n".contains(byte)));
    BASE64_STANDARD_NO_PAD.decode(compact).map_err(|why| format!("its base64 is invalid: {why}"))
}

/// Reads a file that lies within `folder`, once all links are followed. Every failure has the same
/// message, so that a client learns nothing of other files.
fn read_within(folder: &Path, name: &str) -> Result<Vec<u8>, String> {
    let read = || {
        let folder = folder.canonicalize().ok()?;
        let name = percent_encoding::percent_decode_str(name).decode_utf8().ok()?;
        let path = folder.join(&*name).canonicalize().ok()?;
        (path.starts_with(&folder) && path.is_file()).then(|| Image::read_file(&path).ok())?
    };
    read().ok_or_else(|| "there is no such file under --media-path".into())
}
