//! Filters that break lines at a width, as Python's `textwrap` and `pprint` do.

use minijinja::{State, Value};

use super::super::values::{checked, reserve};
use super::text::is_word;
use super::{Result, bind, count_or, failure, optional, python, text_or};

const PPRINT_WIDTH: usize = 80;

pub(super) fn wordwrap(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [width, breaks_words, separator, breaks_hyphens] =
        bind(arguments, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let wrapper = TextWrapper {
        width: count_or(width, 79)?,
        breaks_words: breaks_words.is_none_or(|flag| flag.is_true()),
        breaks_hyphens: breaks_hyphens.is_none_or(|flag| flag.is_true()),
    };
    if wrapper.width == 0 {
        return Err(failure("the width for wordwrap must be above 0"));
    }
    let separator = text_or(state, optional(separator), "\n")?;
    let text = python::text(state, value)?;
    state.consume_fuel(text.len() as u64)?;
    let lines: Vec<String> = python::lines(&text).flat_map(|line| wrapper.wrap(line)).collect();
    reserve(state, lines.len().saturating_mul(separator.len()))?;
    Ok(lines.join(&separator).into())
}

/// The options of Python's `textwrap` that `wordwrap` offers.
struct TextWrapper {
    width: usize,
    breaks_words: bool,
    breaks_hyphens: bool,
}

impl TextWrapper {
    /// Returns at least one line.
    fn wrap(&self, paragraph: &str) -> Vec<String> {
        let characters: Vec<char> = paragraph.chars().collect();
        let is_blank = |chunk: &mut &[char]| chunk.iter().copied().all(python::is_space);
        let mut rest = self.chunks(&characters);
        rest.reverse();
        let mut lines = Vec::new();
        while !rest.is_empty() {
            if !lines.is_empty() {
                rest.pop_if(is_blank);
            }
            let mut line = Vec::new();
            let mut room = self.width;
            while let Some(chunk) = rest.pop_if(|chunk| chunk.len() <= room) {
                room -= chunk.len();
                line.push(chunk);
            }
            if let Some(long) = rest.last_mut().filter(|chunk| chunk.len() > self.width) {
                if self.breaks_words {
                    let (start, end) = long.split_at(self.cut(&long[..room]));
                    line.push(start);
                    *long = end;
                } else if line.is_empty() {
                    line.extend(rest.pop());
                }
            }
            line.pop_if(is_blank);
            if !line.is_empty() {
                lines.push(String::from_iter(line.concat()));
            }
        }
        lines.resize(lines.len().max(1), String::new());
        lines
    }

    /// Returns how much of the start of a long word stays on the line.
    fn cut(&self, start: &[char]) -> usize {
        let hyphen = start.iter().rposition(|&character| character == '-');
        let hyphen =
            hyphen.filter(|&at| self.breaks_hyphens && start[..at].iter().any(|&c| c != '-'));
        hyphen.map_or(start.len(), |at| at + 1)
    }

    /// Splits text into words, runs of spaces and dashes, at every place where a line may end.
    fn chunks<'a>(&self, text: &'a [char]) -> Vec<&'a [char]> {
        let is = |at: Option<usize>, test: fn(char) -> bool| {
            at.and_then(|at| text.get(at)).is_some_and(|&character| test(character))
        };
        let is_space = |at| is(Some(at), |c| matches!(c, ' ' | '\t'));
        let is_hyphen = |at| is(at, |c| c == '-');
        let is_letter = |at| is(at, |c| is_word(c) && !c.is_numeric());
        let ends_prefix = |at: usize| {
            let back = |count| at.checked_sub(count);
            is_hyphen(back(1))
                && is_letter(back(2))
                && (is_letter(back(3)) || (is_hyphen(back(3)) && is_letter(back(4))))
                && is_letter(Some(at))
                && is_letter(Some(at + 1 + usize::from(is_hyphen(Some(at + 1)))))
        };
        let dash_len = |at: usize| {
            let follows_word = is(at.checked_sub(1), |c| is_word(c) || "!\"'&.,?".contains(c));
            let len = text[at..].iter().take_while(|&&c| follows_word && c == '-').count();
            if len >= 2 && is(Some(at + len), is_word) { len } else { 0 }
        };
        let mut chunks = Vec::new();
        let mut start = 0;
        while start < text.len() {
            let ends = |&at: &usize| {
                is_space(at) != is_space(start)
                    || (self.breaks_hyphens && (ends_prefix(at) || dash_len(at) > 0))
            };
            let end = match dash_len(start) {
                len if len > 0 && self.breaks_hyphens => start + len,
                _ => (start + 1..text.len()).find(ends).unwrap_or(text.len()),
            };
            chunks.push(&text[start..end]);
            start = end;
        }
        chunks
    }
}

pub(super) fn pprint(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    Ok(pretty(state, &checked(state, value)?, 0, 0)?.into())
}

/// Prints a value that starts at `column`, and is followed on its last line by `after` characters.
fn pretty(state: &State, value: &Value, column: usize, after: usize) -> Result<String> {
    let flat = python::repr(value, true)?;
    state.consume_fuel(flat.len() as u64)?;
    if column + flat.chars().count() + after <= PPRINT_WIDTH {
        return Ok(flat);
    }
    if let Some(text) = value.as_str().filter(|text| !text.is_empty()) {
        // A string that stands alone needs parentheses around its parts.
        let margin = usize::from(column == 0);
        let parts = string_parts(text, column + margin, after + margin);
        reserve(state, parts.len().saturating_mul(column))?;
        let joined = parts.join(&format!("\n{}", " ".repeat(column + margin)));
        return Ok(if column == 0 && parts.len() > 1 { format!("({joined})") } else { joined });
    }
    let Some(([open, close], entries)) = python::entries(value, true)? else { return Ok(flat) };
    reserve(state, entries.len().saturating_mul(column))?;
    let lines = entries.iter().enumerate().map(|(index, (key, item))| {
        let after = if index + 1 == entries.len() { after + close.len() } else { 1 };
        Ok(key.clone() + &pretty(state, item, column + 1 + key.chars().count(), after)?)
    });
    let lines = lines.collect::<Result<Vec<_>>>()?;
    Ok([open, &lines.join(&format!(",\n{}", " ".repeat(column + 1))), close].concat())
}

/// Cuts a string after each line break, and between words where a line is too long.
fn string_parts(text: &str, column: usize, after: usize) -> Vec<String> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut end = 0;
    while end < text.len() {
        let word = text[end..].trim_start_matches(|character| !python::is_space(character));
        let rest =
            word.trim_start_matches(|character| character != '\n' && python::is_space(character));
        let next = text.len() - rest.strip_prefix('\n').unwrap_or(rest).len();
        let after = if next == text.len() { after } else { 0 };
        let width = || column + python::quoted(&text[start..next]).chars().count() + after;
        if start < end && (text[..end].ends_with('\n') || width() > PPRINT_WIDTH) {
            parts.push(python::quoted(&text[start..end]));
            start = end;
        }
        end = next;
    }
    parts.push(python::quoted(&text[start..]));
    parts
}
