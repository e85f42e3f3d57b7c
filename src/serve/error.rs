//! Why a request was refused or has failed, in the shape of either API.

use std::fmt::Display;
use std::path::{Path, is_separator};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::{Cancel, Error, ErrorKind};

/// A result whose error is sent to the client.
pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// An error response: its status, its message, and OpenAI's `param` and `code`.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    /// Makes a 400. `param` is the path of the field at fault, such as `messages[2].content`.
    pub fn invalid(param: impl Display, problem: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format!("`{param}`: {problem}"));
        Self { param: Some(param.to_string()), ..error }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Makes a 429, which tells the client that the server has no room now.
    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
    }

    /// Ends the work for a client that has disconnected. No one receives this error.
    pub fn if_cancelled(cancel: &Cancel) -> Result<()> {
        let error = || Self::new(StatusCode::BAD_REQUEST, "the client has disconnected");
        if cancel.is_cancelled() { Err(error()) } else { Ok(()) }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Makes a 400 for a mistake in the request, and a 500 for any other error.
    pub fn from_engine(error: &Error) -> Self {
        let cause = crate::diagnose(error).map(|cause| format!("; likely cause: {cause}"));
        let message = public_message(error) + &cause.unwrap_or_default();
        match error.kind() {
            ErrorKind::Input => Self::new(StatusCode::BAD_REQUEST, message),
            ErrorKind::Wrong => Self::internal(message).with_code("wrong_results"),
            _ => Self::internal(message).with_code("device_failed"),
        }
    }

    pub fn for_openai(&self) -> Value {
        let Self { message, param, code, status } = self;
        let kind = if status.is_server_error() { "server_error" } else { self.kind() };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }

    pub fn for_anthropic(&self) -> Value {
        json!({"type": "error", "error": {"type": self.kind(), "message": self.message}})
    }

    fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }
}

/// Returns an error's message for a client, which names files without their directories.
pub fn public_message(error: &Error) -> String {
    use strata_models::Error::{Changed, Encoder, Invalid, Io, Unsupported};
    let place = match error {
        Error::Model(Io { path, .. } | Changed { path }) => path.display().to_string(),
        Error::Model(Invalid { place, .. } | Unsupported { place, .. } | Encoder { place }) => {
            place.clone()
        }
        _ => String::new(),
    };
    // The place's directory may be relative, or have spaces, so it is removed by name.
    let directory = place.trim_end_matches(is_separator).trim_end_matches(|c| !is_separator(c));
    let message = error.to_string();
    let message = message.strip_prefix(directory).unwrap_or(&message);
    message.split(' ').map(without_directory).collect::<Vec<_>>().join(" ")
}

/// Shortens a word that is an absolute path, perhaps in quotes, to the file's name.
fn without_directory(word: &str) -> String {
    let path = word.trim_start_matches(['"', '\'', '`', '(']);
    match path.rsplit_once(is_separator) {
        // A word with a single slash, such as `/think`, shows no directory.
        Some((directory, name)) if Path::new(path).has_root() && !directory.is_empty() => {
            [&word[..word.len() - path.len()], name].concat()
        }
        _ => word.into(),
    }
}

impl<E: Into<Error>> From<E> for ApiError {
    fn from(error: E) -> Self {
        Self::from_engine(&error.into())
    }
}

/// The response carries the error, so that Anthropic's routes can give it their own shape.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_busy = self.status == StatusCode::TOO_MANY_REQUESTS;
        let status = self.status;
        let body = Json(self.for_openai());
        (status, is_busy.then_some([("retry-after", "1")]), Extension(self), body).into_response()
    }
}

/// Cuts a message to 400 characters. One that quotes the request could be as long as the request.
pub fn abbreviate(message: impl Display) -> String {
    let mut message = message.to_string();
    if let Some((end, _)) = message.char_indices().nth(400) {
        message.replace_range(end.., "...");
    }
    message
}
