//! Takes a reply apart while its tokens are still coming: reasoning, text and tool calls.
//!
//! A [`ReplyParser`] takes tokens and gives [`ReplyPart`]s. For gpt-oss it uses [`harmony`]. For
//! other models [`tagged`] separates the reasoning, with [`early_calls`] for calls inside it, and
//! [`answer`] finds the calls in the rest. [`json_call`] and [`xml_call`] each parse one call, and
//! [`json_repair`] mends malformed JSON on the way. A call in the model's own form goes through
//! [`probed_call`], with [`pair_call`] and [`literal_call`] for arguments that are not JSON.

mod answer;
mod early_calls;
mod harmony;
mod json_call;
mod json_repair;
mod literal_call;
mod pair_call;
mod probed_call;
mod tagged;
mod xml_call;

use std::sync::Arc;

use super::markup::{Markup, ToolCallFormat};
use super::prompt::ChatPrompt;
use super::tools::Tool;
use crate::text::tokenizer::{TextStream, Tokenizer};
use answer::AnswerParser;
use harmony::HarmonyParser;
use tagged::TaggedParser;

/// A stretch of a reply that is all of one kind: reasoning, text, or part of a tool call.
#[derive(Clone, Debug, PartialEq)]
pub enum ReplyPart {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// The start of a call, with the function's name.
    Call(String),
    /// More of the latest call's arguments, which add up to a JSON object unless the reply is cut.
    Arguments(String),
}

impl ReplyPart {
    /// Adds it to the last of `parts` if it continues that, and otherwise after it.
    pub fn append_to(self, parts: &mut Vec<Self>) {
        use ReplyPart::{Arguments, Reasoning, Text};
        match (parts.last_mut(), self) {
            (_, Reasoning(more) | Text(more) | Arguments(more)) if more.is_empty() => {}
            (Some(Reasoning(text)), Reasoning(more))
            | (Some(Text(text)), Text(more))
            | (Some(Arguments(text)), Arguments(more)) => text.push_str(&more),
            (_, part) => parts.push(part),
        }
    }
}

/// Turns tokens into [`ReplyPart`]s. It holds back whatever the next tokens could still make into
/// markup or a stop string, so nothing that it gives has to be taken back.
#[derive(Debug)]
pub struct ReplyParser {
    tokenizer: Tokenizer,
    stream: TextStream,
    syntax: ReplySyntax,
    markup: Arc<Markup>,
    stop_strings: Vec<String>,
    /// The end of the answer, while it could be the start of a stop string.
    held: String,
    stopped_by: Option<String>,
    reasoning_seam: Seam,
    text_seam: Seam,
}

/// Keeps the prose after a call apart from the prose before it.
#[derive(Debug, Default)]
struct Seam {
    /// Whether there is prose so far, and it does not end with blank space.
    ends_in_word: bool,
    is_after_call: bool,
}

impl Seam {
    /// Starts `more` with a line break, if it would otherwise run on from the prose before a call.
    fn join(&mut self, more: &mut String) {
        let is_after_call = std::mem::take(&mut self.is_after_call);
        if is_after_call && self.ends_in_word && !more.starts_with(char::is_whitespace) {
            more.insert(0, '\n');
        }
        self.ends_in_word = !more.ends_with(char::is_whitespace);
    }
}

/// The parser for the model's kind of markup, if there is any.
#[derive(Debug)]
enum ReplySyntax {
    Raw,
    Tagged(Box<TaggedParser>),
    Harmony(Box<HarmonyParser>),
}

impl ChatPrompt {
    /// Returns a parser for one reply to this prompt, which repairs malformed calls.
    pub fn parser(&self) -> ReplyParser {
        self.parser_of(false)
    }

    /// Returns a parser for a reply that is held to [`Self::grammar`]. It takes nothing for a call
    /// that the grammar has not checked.
    pub fn constrained_parser(&self) -> ReplyParser {
        self.parser_of(true)
    }

    fn parser_of(&self, is_constrained: bool) -> ReplyParser {
        let syntax = match self.call_format {
            ToolCallFormat::Harmony => ReplySyntax::Harmony(HarmonyParser::new(self).into()),
            _ => ReplySyntax::Tagged(TaggedParser::new(self, is_constrained).into()),
        };
        ReplyParser { syntax, markup: self.markup.clone(), ..ReplyParser::raw(&self.tokenizer) }
    }
}

impl ReplyParser {
    /// Returns a parser that takes the whole reply for text.
    pub fn raw(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            stream: tokenizer.stream(),
            syntax: ReplySyntax::Raw,
            markup: Arc::default(),
            stop_strings: Vec::new(),
            held: String::new(),
            stopped_by: None,
            reasoning_seam: Seam::default(),
            text_seam: Seam::default(),
        }
    }

    /// Ends the reply before the first of these in the answer. Reasoning and calls may hold them.
    pub fn with_stop_strings(self, strings: &[String]) -> Self {
        Self { stop_strings: strings.iter().filter(|x| !x.is_empty()).cloned().collect(), ..self }
    }

    /// Returns the stop string that has ended the reply.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.as_deref()
    }

    /// Returns whether the next token would be part of the reasoning.
    pub fn is_reasoning(&self) -> bool {
        match &self.syntax {
            ReplySyntax::Raw => false,
            ReplySyntax::Tagged(tagged) => tagged.is_reasoning(),
            ReplySyntax::Harmony(harmony) => harmony.is_reasoning(),
        }
    }

    /// Reads one token, and returns the parts that it completes, which may be none.
    pub fn push(&mut self, id: u32) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        let tokenizer = &self.tokenizer;
        let reads_as_text = |format| self.markup.reads_as_text(format, tokenizer, id);
        let name = || String::from_utf8_lossy(tokenizer.token_bytes(id));
        match &mut self.syntax {
            ReplySyntax::Raw => ReplyPart::Text(self.stream.push(id)).append_to(&mut parts),
            ReplySyntax::Harmony(harmony) if reads_as_text(ToolCallFormat::Harmony) => {
                harmony.push_text(self.stream.push(id), &mut parts);
            }
            ReplySyntax::Harmony(harmony) => {
                harmony.push_text(self.stream.finish(), &mut parts);
                harmony.push_control_token(&name(), &mut parts);
            }
            ReplySyntax::Tagged(tagged) => {
                let is_tag = tokenizer.is_special(id) && reads_as_text(ToolCallFormat::Json);
                let text =
                    if is_tag { self.stream.finish() + &*name() } else { self.stream.push(id) };
                tagged.push(&text, TextEnd::Open, &mut parts);
            }
        }
        let parts = self.until_stop_string(parts);
        self.kept_apart(parts)
    }

    /// Returns what was held back, now that the model has ended the reply. A call that the model
    /// has left open is closed.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.finish_with(TextEnd::Stop)
    }

    /// Returns what was held back, now that a limit has cut the reply short. A call that is under
    /// way stays open, so that it cannot pass for a whole one.
    pub fn finish_cut(&mut self) -> Vec<ReplyPart> {
        self.finish_with(TextEnd::Cut)
    }

    fn finish_with(&mut self, ending: TextEnd) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        let rest = self.stream.finish();
        match &mut self.syntax {
            ReplySyntax::Raw => ReplyPart::Text(rest).append_to(&mut parts),
            ReplySyntax::Tagged(tagged) => tagged.push(&rest, ending, &mut parts),
            ReplySyntax::Harmony(harmony) => {
                harmony.push_text(rest, &mut parts);
                harmony.close(ending, &mut parts);
            }
        }
        let mut parts = self.until_stop_string(parts);
        ReplyPart::Text(std::mem::take(&mut self.held)).append_to(&mut parts);
        self.kept_apart(parts)
    }

    /// Puts a line break where a call has been taken out of prose. No stop string can match it.
    fn kept_apart(&mut self, mut parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
        for part in &mut parts {
            match part {
                ReplyPart::Reasoning(more) => self.reasoning_seam.join(more),
                ReplyPart::Text(more) => self.text_seam.join(more),
                ReplyPart::Call(_) | ReplyPart::Arguments(_) => {
                    self.reasoning_seam.is_after_call = true;
                    self.text_seam.is_after_call = true;
                }
            }
        }
        parts
    }

    /// Drops all that follows a stop string, and holds back text that could be the start of one.
    fn until_stop_string(&mut self, parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
        let mut kept = Vec::new();
        for part in parts {
            if self.stopped_by.is_some() {
                break;
            }
            let ReplyPart::Text(text) = part else {
                ReplyPart::Text(std::mem::take(&mut self.held)).append_to(&mut kept);
                part.append_to(&mut kept);
                continue;
            };
            self.held += &text;
            let (clear, found) = scan(&self.held, &self.stop_strings);
            ReplyPart::Text(take(&mut self.held, clear)).append_to(&mut kept);
            if let Some(found) = found {
                self.stopped_by = Some(found.to_owned());
                self.held.clear();
            }
        }
        kept
    }
}

/// Parses a whole answer whose calls are in the form that `markup` has.
pub(super) fn parse_answer(markup: Markup, tools: Vec<Tool>, text: &str) -> Vec<ReplyPart> {
    let mut parts = Vec::new();
    let mut parser = AnswerParser::of(ToolCallFormat::Probed, markup.into(), tools.into(), true);
    parser.push(text, TextEnd::Stop, &mut parts);
    parts
}

/// Whether more can follow the text that a parser has, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq)]
enum TextEnd {
    /// More may come.
    Open,
    /// The model has ended its message.
    Stop,
    /// A limit has cut the reply short.
    Cut,
}

impl TextEnd {
    fn is_final(self) -> bool {
        self != Self::Open
    }

    /// Returns whether `text` starts with one of `markers`. `None` means that more text has to show
    /// it.
    fn starts(self, text: &str, markers: &[impl AsRef<str>]) -> Option<bool> {
        let does = markers.iter().any(|marker| text.starts_with(marker.as_ref()));
        let may = !self.is_final() && markers.iter().any(|x| x.as_ref().starts_with(text));
        (does || !may).then_some(does)
    }
}

/// What the parser of one call makes of the text so far.
enum CallProgress {
    NeedsMore,
    /// The call has been taken from the text.
    Done,
    /// Nothing has been taken from the text, or given out.
    NotACall,
}

/// Returns the offset of the first of `markers` in `text`, and which it is. Without one, returns
/// the offset from which `text` could still grow into one.
fn scan<'a>(text: &str, markers: &'a [impl AsRef<str>]) -> (usize, Option<&'a str>) {
    let markers = || markers.iter().map(|marker| marker.as_ref());
    let whole = markers().filter_map(|marker| Some((text.find(marker)?, Some(marker)))).min();
    whole.unwrap_or_else(|| {
        let mut offsets = text.char_indices().map(|(at, _)| at);
        let start = offsets.find(|&at| markers().any(|marker| marker.starts_with(&text[at..])));
        (start.unwrap_or(text.len()), None)
    })
}

/// Removes the first `len` bytes.
fn take(text: &mut String, len: usize) -> String {
    text.drain(..len).collect()
}

/// Removes all but the last `len` bytes.
fn keep_last(text: &mut String, len: usize) {
    text.drain(..text.len() - len);
}
