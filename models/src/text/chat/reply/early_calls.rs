//! Calls that a model writes before `</think>`. Some are drafts, and some are meant: the model
//! has only forgotten to close its reasoning. They are held back until what follows shows which.

use super::answer::AnswerParser;
use super::{ReplyPart, TextEnd};
use crate::text::chat::markup::{END_CALL, END_FUNCTION};

/// The parser of a reply from the point at which its reasoning first seems to open a call.
#[derive(Debug)]
pub(super) struct EarlyCallParser {
    /// This parser reads until its first part shows whether the opener starts a call at all.
    parser: AnswerParser,
    has_call: bool,
    /// The offset up to which the text has been read.
    at: usize,
    /// The offset of the `</think>` that closes the reasoning.
    end: Option<usize>,
}

/// Whether the text from an offset on is reasoning or answer. All that is before the offset has
/// been given out.
pub(super) enum Continuation {
    Reasoning { from: usize },
    Answer { from: usize },
}

impl EarlyCallParser {
    pub fn new(parser: AnswerParser) -> Self {
        Self { parser, has_call: false, at: 0, end: None }
    }

    /// Returns whether the reasoning is still open. Under a grammar, a call ends it.
    pub fn is_reasoning(&self) -> bool {
        self.end.is_none() && !self.parser.is_constrained
    }

    /// Reads on, and returns how the reply continues once that is known. `text` starts with the
    /// opener, and grows from one call of this method to the next.
    pub fn read(
        &mut self,
        text: &str,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<Continuation> {
        for character in text[self.at..].chars() {
            let start = self.at;
            self.at += character.len_utf8();
            let read = &text[..self.at];
            if let Some(end) = self.end {
                // The model went on reasoning after its calls, and now answers.
                if !character.is_whitespace() && !self.ends_with_call(&text[..end]) {
                    return Some(self.emit_as_reasoning(text, end, out));
                }
            } else if read.ends_with(self.end_think()) && !self.ends_in_call(read) {
                self.end = Some(self.at - self.end_think().len());
            } else if !self.has_call {
                let mut parts = Vec::new();
                self.parser.push(&read[start..], TextEnd::Open, &mut parts);
                if let Some(ReplyPart::Text(_)) = parts.first() {
                    let from = text.ceil_char_boundary(text.len() - text.trim_start().len() + 1);
                    ReplyPart::Reasoning(text[..from].into()).append_to(out);
                    return Some(Continuation::Reasoning { from });
                }
                self.has_call = !parts.is_empty();
            }
        }
        ending.is_final().then(|| self.resolve(text, ending, out))
    }

    /// Decides, at the end of the reply, whether the early calls were meant or were drafts.
    fn resolve(&self, text: &str, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Continuation {
        // A draft that breaks off inside a value would take all the rest for that value.
        let closer =
            self.end.or_else(|| text.find(self.end_think()).filter(|_| self.ends_in_call(text)));
        let (reasoning, rest) = text.split_at(closer.unwrap_or(text.len()));
        let answer = rest.strip_prefix(self.end_think()).unwrap_or(rest).trim_start();
        let early = self.parts(reasoning.trim_end());
        let later = self.parts(answer);
        let calls = || early.iter().filter(|part| matches!(part, ReplyPart::Call(_)));
        let is_redone = calls().any(|call| later.contains(call));
        let is_meant = answer.is_empty() || (self.ends_with_call(reasoning) && !is_redone);
        if ending == TextEnd::Cut || calls().next().is_none() || !is_meant {
            return self.emit_as_reasoning(text, reasoning.len(), out);
        }
        for part in early {
            match part {
                ReplyPart::Text(text) if closer.is_some() => {
                    ReplyPart::Reasoning(text).append_to(out)
                }
                part => part.append_to(out),
            }
        }
        Continuation::Answer { from: text.len() - answer.len() }
    }

    fn parts(&self, text: &str) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        self.parser.fresh().push(text, TextEnd::Stop, &mut parts);
        parts
    }

    fn ends_in_call(&self, text: &str) -> bool {
        let mut parser = self.parser.fresh();
        parser.push(text, TextEnd::Cut, &mut Vec::new());
        parser.is_in_call()
    }

    fn end_think(&self) -> &str {
        &self.parser.markup.end_think
    }

    fn ends_with_call(&self, reasoning: &str) -> bool {
        let own = self.parser.markup.form.as_ref().map(|form| form.closer.trim());
        let mut closers = [END_CALL, END_FUNCTION].into_iter().chain(own.filter(|x| !x.is_empty()));
        closers.any(|closer| reasoning.trim_end().ends_with(closer))
    }

    /// Gives the text before the offset `end` as reasoning.
    fn emit_as_reasoning(&self, text: &str, end: usize, out: &mut Vec<ReplyPart>) -> Continuation {
        ReplyPart::Reasoning(text[..end].trim_end().into()).append_to(out);
        Continuation::Answer { from: text.len().min(end + self.end_think().len()) }
    }
}
