//! Filters for HTML and URLs.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use fancy_regex::Regex;
use minijinja::value::ValueKind;
use minijinja::{State, Value, filters};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::super::values::reserve;
use super::{Result, bind, count_or, failure, is_set, items, optional, python, text_or};

fn escaped(text: &str) -> String {
    html_escape::encode_text(text).replace('"', "&#34;").replace('\'', "&#39;")
}

pub(super) fn escape(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    if value.is_safe() { Ok(value.clone()) } else { forceescape(state, value, arguments) }
}

pub(super) fn forceescape(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    Ok(Value::from_safe_string(escaped(&python::text(state, value)?)))
}

pub(super) fn striptags(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    let text = python::text(state, value)?;
    let mut plain = String::new();
    let mut rest = &*text;
    while let Some((before, tag)) = rest.split_once('<')
        && let Some((_, after)) =
            tag.strip_prefix("!--").map_or_else(|| tag.split_once('>'), |x| x.split_once("-->"))
    {
        plain += before;
        rest = after;
    }
    plain += rest;
    let words: Vec<&str> = plain.split(python::is_space).filter(|word| !word.is_empty()).collect();
    Ok(html_escape::decode_html_entities(&words.join(" ")).into_owned().into())
}

fn pairs(state: &State, value: &Value) -> Result<Vec<(Value, Value)>> {
    let pairs = if value.kind() == ValueKind::Map { filters::items(value)? } else { value.clone() };
    let halves = |pair: &Value| match &items(state, pair)?[..] {
        [name, item] => Ok((name.clone(), item.clone())),
        _ => Err(failure("expected a dict or a list of pairs")),
    };
    items(state, &pairs)?.iter().map(halves).collect()
}

pub(super) fn xmlattr(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [starts_with_space] = bind(arguments, ["autospace"])?;
    let mut attributes = String::new();
    for (name, item) in pairs(state, value)? {
        if item.is_none() || item.is_undefined() {
            continue;
        }
        let name = python::text(state, &name)?;
        if name.contains([' ', '\t', '\n', '\x0b', '\x0c', '\r', '/', '>', '=']) {
            return Err(failure("an attribute's name cannot hold whitespace, `/`, `>` or `=`"));
        }
        attributes += &format!(" {}=\"{}\"", escaped(&name), escape(state, &item, &[])?);
    }
    let keeps_space = starts_with_space.is_none_or(|flag| flag.is_true());
    Ok(Value::from(if keeps_space { attributes.as_str() } else { attributes.trim_start() }))
}

pub(super) fn urlencode(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let [] = bind(arguments, [])?;
    let state = &*state;
    let encode = |value: &Value| -> Result<String> {
        Ok(utf8_percent_encode(&python::text(state, value)?, RESERVED).to_string())
    };
    if value.as_object().is_none() {
        return Ok(encode(value)?.replace("%2F", "/").into());
    }
    let pairs = pairs(state, value)?.into_iter();
    let fields = pairs.map(|(name, item)| Ok(format!("{}={}", encode(&name)?, encode(&item)?)));
    Ok(fields.collect::<Result<Vec<_>>>()?.join("&").replace("%20", "+").into())
}

static URL: LazyLock<Regex> = LazyLock::new(|| {
    let hosts = [
        r"(https?://|www\.)([\w%-]+\.)*([a-z]{2,63}|xn--[\w%]{2,59})",
        r"([\w%-]{2,63}\.)+(com|edu|gov|info|int|mil|net|org)",
        r"https?://\d{1,3}(\.\d{1,3}){3}",
        r"https?://\[([\da-f]{0,4}:){2}([\da-f]{0,4}:?){1,6}\]",
    ];
    let pattern = format!(r"(?i)^({})(:\d{{1,5}})?([/?#].*)?$", hosts.join("|"));
    Regex::new(&pattern).expect("the pattern is valid")
});

static EMAIL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^.+@\w[\w.-]*\.\w+$").expect("the pattern is valid"));

pub(super) fn urlize(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [shown, nofollow, target, rel, schemes] =
        bind(arguments, ["trim_url_limit", "nofollow", "target", "rel", "extra_schemes"])?;
    let rel = text_or(state, optional(rel), "")?;
    let mut rel: BTreeSet<&str> = rel.split_whitespace().chain(["noopener"]).collect();
    rel.extend(is_set(&nofollow).then_some("nofollow"));
    let mut attributes = format!(" rel=\"{}\"", escaped(&Vec::from_iter(rel).join(" ")));
    if let Some(target) = target.filter(Value::is_true) {
        attributes += &format!(" target=\"{}\"", escape(state, &target, &[])?);
    }
    let schemes = items(state, &schemes.unwrap_or_default())?;
    let linker = Linker { shown: count_or(shown, usize::MAX)?, attributes, schemes };

    let text = escape(state, value, &[])?.to_string();
    let mut linked = String::new();
    for piece in text.split_inclusive(python::is_space) {
        state.consume_fuel((piece.len() + linker.schemes.len()) as u64)?;
        let (start, end) = link_bounds(piece.trim_end_matches(python::is_space));
        let link = linker.link(&piece[start..end]);
        linked.extend([
            &piece[..start],
            link.as_deref().unwrap_or(&piece[start..end]),
            &piece[end..],
        ]);
        reserve(state, link.map_or(0, |link| link.len()))?;
    }
    Ok(linked.into())
}

/// Returns the part of an escaped word that lies within the brackets and punctuation around it.
fn link_bounds(word: &str) -> (usize, usize) {
    let mut inner = word;
    while let Some(rest) = ["(", "<", "&lt;"].iter().find_map(|mark| inner.strip_prefix(mark)) {
        inner = rest;
    }
    let start = word.len() - inner.len();
    let closers = [")", ">", ".", ",", "&gt;"];
    while let Some(rest) = closers.iter().find_map(|mark| inner.strip_suffix(mark)) {
        inner = rest;
    }
    let mut end = start + inner.len();
    // A bracket that was opened within the link is closed within it.
    for (open, close) in [("(", ")"), ("<", ">"), ("&lt;", "&gt;")] {
        let opened = word[start..end].matches(open).count();
        if opened > word[start..end].matches(close).count() {
            let last = word[end..].match_indices(close).take(opened).last();
            end += last.map_or(0, |(at, _)| at + close.len());
        }
    }
    (start, end)
}

/// The options with which `urlize` turns a word into a link.
struct Linker {
    /// How many characters of a URL are shown.
    shown: usize,
    attributes: String,
    schemes: Vec<Value>,
}

impl Linker {
    fn link(&self, word: &str) -> Option<String> {
        let Self { shown, attributes, schemes } = self;
        if URL.is_match(word).ok()? {
            let has_scheme = word.starts_with("http://") || word.starts_with("https://");
            let scheme = if has_scheme { "" } else { "https://" };
            let cut = word.char_indices().nth(*shown);
            let label = cut.map_or(word.to_owned(), |(at, _)| format!("{}...", &word[..at]));
            return Some(format!("<a href=\"{scheme}{word}\"{attributes}>{label}</a>"));
        }
        let is_bare = !word.contains(':') && !word.starts_with('@') && !word.starts_with("www.");
        if let Some(address) = word.strip_prefix("mailto:").or(is_bare.then_some(word))
            && EMAIL.is_match(address).ok()?
        {
            return Some(format!("<a href=\"mailto:{address}\">{address}</a>"));
        }
        let mut schemes = schemes.iter().filter_map(Value::as_str);
        let is_link = schemes.any(|scheme| word != scheme && word.starts_with(scheme));
        is_link.then(|| format!("<a href=\"{word}\"{attributes}>{word}</a>"))
    }
}
