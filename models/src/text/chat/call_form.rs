//! A model's own way of writing tool calls, as the pieces of text that its template puts around
//! them.

use super::pattern::{self, ID, INDEX, NAME, markers, units};

/// The calls of a reply are `opener head arguments`, then `separator head arguments` for each
/// further call, and then `closer`.
#[derive(Clone, Debug)]
pub(super) struct CallForm {
    pub opener: String,
    /// The start of the opener that tells a call from prose. It is `None` if the answer opens in
    /// the same way, so that calls can only stand where a part of the reply begins.
    pub trigger: Option<String>,
    /// A [`pattern`] with the function's name. It may be empty before an [`ArgumentForm::Object`].
    pub head: String,
    pub arguments: ArgumentForm,
    /// `None` if the template shows only one call in a message.
    pub separator: Option<String>,
    pub closer: String,
    /// Whether the template writes keys in alphabetical order.
    pub sorts_keys: bool,
    /// The marker that ends a turn with calls, if an answer ends with another.
    pub end_of_call: Option<String>,
}

/// The way in which a call's arguments are written.
#[derive(Clone, Debug)]
pub(super) enum ArgumentForm {
    /// A JSON object.
    Json,
    /// A JSON object within another, which has the name too. These are the [`pattern`]s of the outer
    /// object's text before and after the inner one.
    Object { before: String, after: String },
    /// Keys and values between tags.
    Pairs(PairForm),
    /// `(key='text')` as in Python, or the like with other brackets and quotes.
    Literal(LiteralForm),
}

/// An argument is `key_opener KEY key_closer VALUE value_closer`. A string has no quotes or escapes.
#[derive(Clone, Debug)]
pub(super) struct PairForm {
    pub key_opener: String,
    /// The text between a key and its value, for each of [`VALUE_TYPES`]. Some forms name the type
    /// there.
    pub key_closers: Vec<String>,
    pub value_closer: String,
    /// Whether a string may stand in XML's [`CDATA`] section.
    pub has_cdata: bool,
}

pub(super) const CDATA: [&str; 2] = ["<![CDATA[", "]]>"];

pub(super) const VALUE_TYPES: [&str; 5] = ["string", "number", "boolean", "array", "object"];

/// The punctuation of arguments that are written as in a programming language.
#[derive(Clone, Debug)]
pub(super) struct LiteralForm {
    pub brackets: [char; 2],
    pub assignment: char,
    pub comma: String,
    /// The marker around a string that has no escapes. `None` stands for Python's quotes.
    pub raw_quote: Option<String>,
}

impl CallForm {
    /// Returns every piece of text that the form has.
    pub fn pieces(&self) -> Vec<&str> {
        let mut pieces = vec![&self.opener, &self.head, &self.closer];
        pieces.extend(&self.separator);
        match &self.arguments {
            ArgumentForm::Pairs(pairs) => {
                pieces.extend([&pairs.key_opener, &pairs.value_closer]);
                pieces.extend(&pairs.key_closers);
            }
            ArgumentForm::Literal(literal) => pieces.extend(&literal.raw_quote),
            ArgumentForm::Json | ArgumentForm::Object { .. } => {}
        }
        pieces.into_iter().map(String::as_str).collect()
    }

    /// Returns a call that shows a model the form.
    pub fn example(&self) -> String {
        let json = r#"{"KEY": "VALUE"}"#;
        let arguments = match &self.arguments {
            ArgumentForm::Json => json.into(),
            ArgumentForm::Object { before, after } => format!("{before}{json}{after}"),
            ArgumentForm::Pairs(PairForm { key_opener, key_closers, value_closer, .. }) => {
                format!("{key_opener}KEY{}VALUE{value_closer}", key_closers[0])
            }
            ArgumentForm::Literal(LiteralForm { brackets, assignment, raw_quote, .. }) => {
                let quote = raw_quote.as_deref().unwrap_or("\"");
                format!("{}KEY{assignment}{quote}VALUE{quote}{}", brackets[0], brackets[1])
            }
        };
        let call = format!("{}{}{arguments}{}", self.opener, self.head, self.closer);
        call.replace(NAME, "NAME").replace(ID, "ID").replace(INDEX, "0")
    }

    /// Returns the markers that may follow a call's arguments.
    pub fn end_tags(&self) -> Vec<String> {
        let following = [self.closer.as_str(), self.separator.as_deref().unwrap_or_default()];
        let opens_key = |tag: &str| match &self.arguments {
            ArgumentForm::Pairs(pairs) => pairs.key_opener.trim_start().starts_with(tag),
            _ => false,
        };
        let tags = following.into_iter().flat_map(markers);
        tags.filter(|tag| !opens_key(tag)).map(String::from).collect()
    }

    /// Returns the head, and then the head without its id, which models often leave out.
    pub fn heads(&self) -> Vec<String> {
        let id_marker = self.head.split_once(ID).and_then(|(before, _)| units(before).last());
        let short = id_marker.map(|marker| self.head.replace(&format!("{marker}{ID}"), ""));
        [self.head.clone()].into_iter().chain(short).collect()
    }

    /// Returns the separator, and then what is left of it if the first call is not closed.
    pub fn separators(&self) -> Vec<&str> {
        let Some(separator) = &self.separator else { return Vec::new() };
        let reopener = &separator[pattern::common_prefix(separator, &self.closer).len()..];
        let is_marked = reopener.trim_start().starts_with('<');
        [separator.as_str()].into_iter().chain(is_marked.then_some(reopener)).collect()
    }
}

impl PairForm {
    pub fn names_types(&self) -> bool {
        self.key_closers[0] != self.key_closers[1]
    }

    /// Returns the pattern that follows a key whose value has any type.
    pub fn any_key_closer(&self) -> String {
        let closers = units(&self.key_closers[0]).zip(units(&self.key_closers[1]));
        closers.map(|(unit, other)| if unit == other { unit } else { ID }).collect()
    }
}
