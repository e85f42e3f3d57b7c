//! llama.cpp's two ways to end a code completion at a line: by its indentation, and by the time.

use std::time::{Duration, Instant};

use crate::serve::error::Result;
use crate::serve::request::fields::JsonFields;

/// The limits of one reply, and how far it has come. The default limits nothing.
#[derive(Clone, Default)]
pub struct LineLimits {
    /// The reply ends before the text of a line that has less indentation.
    least_indent: usize,
    /// The reply ends with the first line break that comes this long after its first text.
    time: Option<Duration>,
    started: Option<Instant>,
    /// The blanks since the last line break, until anything else follows them.
    indent: Option<usize>,
}

impl LineLimits {
    pub fn read(fields: &mut JsonFields) -> Result<Self> {
        let millis =
            fields.integer("t_max_predict_ms", -1..=i32::MAX)?.filter(|&millis| millis > 0);
        Ok(Self {
            least_indent: fields.integer("n_indent", 0..=i32::MAX)?.unwrap_or(0) as usize,
            time: millis.map(|millis| Duration::from_millis(millis as u64)),
            ..Self::default()
        })
    }

    /// Reads more of the reply. If the reply ends within `text`, returns how many bytes to keep.
    pub fn end_in(&mut self, text: &str) -> Option<usize> {
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        for (at, byte) in text.bytes().enumerate() {
            self.indent = match (self.indent, byte) {
                (Some(indent), b' ' | b'\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.least_indent => return Some(at),
                (_, b'\n') if self.time.is_some_and(|time| elapsed > time) => return Some(at + 1),
                (_, b'\n') => Some(0),
                _ => None,
            };
        }
        None
    }
}
