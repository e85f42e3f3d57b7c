//! Turns a body into JSON values, within limits, and repairs characters that a client has cut.

use axum::http::StatusCode;
use serde_json::{Map, Value};

use crate::serve::error::{ApiError, Result, abbreviate};
use crate::serve::request::limits::{MAX_BODY_CONTAINERS, MAX_BODY_VALUES};

/// serde_json parses the string under this key as more JSON, which would evade every limit.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Parses a JSON object. A character that was cut in two, in UTF-8 or in UTF-16, becomes U+FFFD:
/// an agent that has cut a tool's output sends that text again with every later request.
pub fn parse(body: &[u8]) -> Result<Map<String, Value>> {
    let mut text = String::from_utf8_lossy(body).into_owned();
    let JsonCounts { values, containers } = count(&text)?;
    for (count, limit, unit) in [
        (values, MAX_BODY_VALUES, "JSON values and keys"),
        (containers, MAX_BODY_CONTAINERS, "lists and objects"),
    ] {
        if count > limit {
            return Err(invalid(format!("the body is over the limit of {limit} {unit}")));
        }
    }
    replace_lone_surrogates(&mut text);
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        invalid(format!("the body must be a JSON object in UTF-8: {}", abbreviate(error)))
    })
}

fn invalid(problem: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, problem)
}

/// What a JSON text would hold if it were parsed.
#[derive(Default)]
pub struct JsonCounts {
    /// Values and keys.
    pub values: usize,
    /// Lists and objects.
    pub containers: usize,
}

/// Counts by the punctuation outside strings, so it allocates nothing for the values.
pub fn count(json: &str) -> Result<JsonCounts> {
    let bytes = json.as_bytes();
    let mut at = 0;
    let mut counts = JsonCounts::default();
    let mut last_string = "";
    while at < bytes.len() {
        match bytes[at] {
            b'"' => {
                let start = at;
                at += 1;
                while at < bytes.len() && bytes[at] != b'"' {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
                last_string = json.get(start..=at).unwrap_or_default();
            }
            b':' if is_reserved_key(std::mem::take(&mut last_string)) => {
                return Err(invalid(format!("the key `{RESERVED_KEY}` is reserved")));
            }
            b',' | b':' => counts.values += 1,
            b'[' | b'{' => {
                counts.values += 1;
                counts.containers += 1;
            }
            _ => {}
        }
        at += 1;
    }
    Ok(counts)
}

fn is_reserved_key(quoted: &str) -> bool {
    quoted.len() > RESERVED_KEY.len()
        && serde_json::from_str::<String>(quoted).is_ok_and(|key| key == RESERVED_KEY)
}

/// Replaces each `\u` escape that is half of a UTF-16 surrogate pair with that of U+FFFD.
pub fn replace_lone_surrogates(json: &mut String) {
    const ESCAPE_LEN: usize = r"\u0000".len();
    let code_unit = |json: &str, at: usize| {
        u16::from_str_radix(json.get(at..at + ESCAPE_LEN)?.strip_prefix(r"\u")?, 16).ok()
    };
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| rest.find('\\')) {
        at += distance;
        at += match code_unit(json, at) {
            Some(0xd800..0xdc00)
                if matches!(code_unit(json, at + ESCAPE_LEN), Some(0xdc00..0xe000)) =>
            {
                2 * ESCAPE_LEN
            }
            Some(0xd800..0xe000) => {
                json.replace_range(at..at + ESCAPE_LEN, r"\ufffd");
                ESCAPE_LEN
            }
            _ => r"\n".len(),
        };
    }
}
