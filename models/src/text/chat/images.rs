//! Puts the images of a conversation into its prompt.
//!
//! A message's content is text, in which a *marker* stands for each image. Markers pass through all
//! that is done to a conversation, and through the template. In the rendered prompt, each is then
//! replaced by what the model's processor writes for its image.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::text::tokenizer::Tokenizer;
use crate::vision::processor::ImageProcessor;
use crate::vision::{EncodedPrompt, Image};

/// A marker is the hexadecimal digest of its image between two of Unicode's object replacement
/// characters.
const DELIMITER: char = '\u{fffc}';
const MARKER_BYTES: usize = 64 + 2 * DELIMITER.len_utf8();

impl Image {
    /// Returns the text that stands for this image in a message of a [`super::Chat`].
    pub fn marker(&self) -> String {
        let mut marker = String::from(DELIMITER);
        self.digest().iter().for_each(|byte| _ = write!(marker, "{byte:02x}"));
        marker.push(DELIMITER);
        marker
    }

    /// Returns whether a text has the form of a [`Self::marker`].
    pub fn is_marker(text: &str) -> bool {
        text.len() == MARKER_BYTES && text.starts_with(DELIMITER) && text.ends_with(DELIMITER)
    }
}

/// The images of a conversation, by their markers.
pub(super) struct ChatImages<'a> {
    processor: &'a ImageProcessor,
    by_marker: HashMap<String, &'a Image>,
}

impl<'a> ChatImages<'a> {
    pub fn new(processor: &'a ImageProcessor, images: &'a [Image]) -> Self {
        Self { processor, by_marker: images.iter().map(|image| (image.marker(), image)).collect() }
    }

    /// Returns the text before the first marker, that marker's image, and the text after it.
    fn split<'t>(&self, text: &'t str) -> Option<(&'t str, &'a Image, &'t str)> {
        text.match_indices(DELIMITER).find_map(|(at, _)| {
            let image = self.by_marker.get(text.get(at..at + MARKER_BYTES)?)?;
            Some((&text[..at], *image, &text[at + MARKER_BYTES..]))
        })
    }

    /// Renders a conversation whose user's messages have their images as parts, which is how the
    /// model was trained. Returns `None` if the template does not know such parts. Other messages
    /// keep their markers, because templates refuse or drop the images in those.
    pub fn render_as_parts(
        &self,
        context: &Value,
        render: impl Fn(&Value) -> Option<String>,
    ) -> Option<String> {
        let mut context = context.clone();
        let mut count = 0;
        let messages = context["messages"].as_array_mut()?;
        for message in messages.iter_mut().filter(|message| message["role"] == "user") {
            let mut rest = message["content"].as_str().unwrap_or_default();
            let mut parts = Vec::new();
            let text = |text: &str| json!({"type": "text", "text": text});
            while let Some((before, image, after)) = self.split(rest) {
                parts.extend((!before.is_empty()).then(|| text(before)));
                parts.extend([json!({"type": "image"}), text(&image.marker())]);
                count += 1;
                rest = after;
            }
            if !parts.is_empty() {
                parts.extend((!rest.is_empty()).then(|| text(rest)));
                message["content"] = parts.into();
            }
        }
        let prompt = render(&context)?;
        let placed = format!("{}{DELIMITER}", self.processor.placeholder());
        (prompt.matches(&placed).count() == count)
            .then(|| prompt.replace(&placed, &DELIMITER.to_string()))
    }

    /// Encodes a rendered prompt. The text between two tiles starts and ends at a special token, so
    /// encoding it apart gives the ids that the whole would.
    pub fn encode(
        &self,
        mut text: &str,
        tokenizer: &Tokenizer,
        restore: impl Fn(char) -> char,
    ) -> Result<EncodedPrompt> {
        let mut prompt = EncodedPrompt::default();
        let push_text = |prompt: &mut EncodedPrompt, text: String| {
            let ids = match prompt.tokens.is_empty() {
                true => tokenizer.encode_chat(&text, &restore)?,
                false => tokenizer.encode_chat_part(&text, &restore)?,
            };
            prompt.tokens.extend(ids);
            match prompt.tokens.len() {
                tokens if tokenizer.is_far_past_limit(tokens) => Err(Error::TooLong { tokens }),
                _ => Ok(()),
            }
        };
        let mut pending = String::new();
        while let Some((before, image, after)) = self.split(text) {
            pending += before;
            let mut markup = self.processor.markup(image);
            let last = markup.pop().unwrap_or_default();
            for (tile, opening) in markup.iter().enumerate() {
                push_text(&mut prompt, std::mem::take(&mut pending) + opening)?;
                self.processor.push_tile(&mut prompt, image, tile);
            }
            pending = last;
            text = after;
        }
        push_text(&mut prompt, pending + text)?;
        Ok(prompt)
    }
}
