//! What can go wrong between a file and a graph.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model, its settings or a prompt could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    /// The input is malformed, inconsistent or past a limit.
    #[error("{place}: {problem}")]
    Invalid { place: String, problem: String },
    /// The input is well formed, but asks for something that is not implemented.
    #[error("{place}: {what} is not supported{}", hint.as_ref().map_or(String::new(), |hint| format!(" ({hint})")))]
    Unsupported { place: String, what: String, hint: Option<String> },
    /// A model that was opened as a language model is an encoder. See [`crate::EncoderModel`].
    #[error(
        "{place}: this model generates no text; `run` and `serve` give its embeddings or scores"
    )]
    Encoder { place: String },
    /// A weights file was written to, was truncated or became unreadable after it was opened.
    #[error(
        "{}: the file was changed or became unreadable while the model was using it; load the \
         model again, and in future replace the file by renaming a new one over it",
        path.display()
    )]
    Changed { path: PathBuf },
    /// A text has far more tokens than the limit that its tokenizer was given.
    #[error("the text is too long: its start alone has about {tokens} tokens")]
    TooLong { tokens: usize },
    /// A file could not be fetched from the Hugging Face Hub.
    #[error("cannot download {file}: {problem}")]
    Download { file: String, problem: String },
    /// The model's graph could not be built.
    #[error(transparent)]
    Graph(#[from] strata_core::Error),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn invalid(place: impl Display, problem: impl Display) -> Self {
        Self::Invalid { place: place.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn unsupported(place: impl Display, what: impl Display, known: &[&str]) -> Self {
        let hint = (!known.is_empty()).then(|| format!("supported: {}", known.join(", ")));
        Self::Unsupported { place: place.to_string(), what: what.to_string(), hint }
    }
}

/// Advice for a name that is not among `known`: the nearest one, or else all of them.
pub(crate) fn suggestion(name: &str, known: &[&str]) -> String {
    let scored = known.iter().map(|known| (strsim::jaro_winkler(name, known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((similarity, nearest)) if similarity > 0.8 => format!("did you mean `{nearest}`?"),
        _ => format!("expected one of {}", known.join(", ")),
    }
}

/// The start of `text`, short enough to quote in a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
