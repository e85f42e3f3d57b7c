//! The part of a reply that follows the reasoning: text, and the calls in it.

use std::sync::Arc;

use super::json_call::{CallEvidence, JsonCallParser};
use super::xml_call::{PARAMETER, XmlCallParser, split_tag};
use super::{CallProgress, ReplyPart, TextEnd};
use super::{keep_last, scan, take};
use crate::text::chat::markup::{CALL, END_CALL, END_FUNCTION, FENCE, FUNCTION, ToolCallFormat};
use crate::text::chat::prompt::ChatPrompt;
use crate::text::chat::tools::{Tool, called_name};

/// The text that may stand between `<tool_call>`, or the start of the answer, and the call itself.
const CALL_PREFIXES: [&str; 5] = ["```json", "```xml", FENCE, "[", CALL];
/// Prefixes that are longer than this in all are plain text.
const MAX_PREFIX_BYTES: usize = 256;

/// The parser of an answer, which separates its text from its tool calls.
#[derive(Debug)]
pub(super) struct AnswerParser {
    call_format: ToolCallFormat,
    tools: Arc<[Tool]>,
    /// Whether a grammar holds the reply to its form, so that no call can be malformed.
    is_constrained: bool,
    state: AnswerState,
    pending: String,
    /// Whether the latest call is in a `<tool_call>` that has not been closed.
    is_in_tag: bool,
    /// Whether the latest call is in a code fence that has not been closed.
    is_in_fence: bool,
    /// Whether text has been given from inside the latest call, and none since.
    has_text_in_call: bool,
}

/// What an [`AnswerParser`] is in the middle of.
#[derive(Debug)]
enum AnswerState {
    /// The pending text may be the start of a call.
    MaybeCall,
    Text,
    Json(JsonCallParser),
    Xml(XmlCallParser),
    AfterCall,
}

impl AnswerParser {
    pub fn new(prompt: &ChatPrompt, is_constrained: bool) -> Self {
        Self::of(prompt.call_format, prompt.tools.clone(), is_constrained)
    }

    fn of(call_format: ToolCallFormat, tools: Arc<[Tool]>, is_constrained: bool) -> Self {
        let state = if tools.is_empty() { AnswerState::Text } else { AnswerState::MaybeCall };
        let pending = String::new();
        Self {
            call_format,
            tools,
            is_constrained,
            state,
            pending,
            is_in_tag: false,
            is_in_fence: false,
            has_text_in_call: false,
        }
    }

    /// Returns a parser of the same kind that has read nothing.
    pub fn fresh(&self) -> Self {
        Self::of(self.call_format, self.tools.clone(), self.is_constrained)
    }

    /// Makes this the parser of an answer that has already begun.
    pub fn continued(self) -> Self {
        Self { state: AnswerState::Text, ..self }
    }

    /// Returns what opens a call in the middle of text.
    pub fn openers(&self) -> &'static [&'static str] {
        match (self.is_constrained, self.call_format) {
            _ if self.tools.is_empty() => &[],
            (true, ToolCallFormat::Llama3) => &[],
            // With its line break, it cannot be inside a string of an answer in JSON.
            (true, _) => &["<tool_call>\n"],
            // Models often leave the outer tag out, or use another model's form.
            (false, _) => &[CALL, FUNCTION],
        }
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, AnswerState::Json(_) | AnswerState::Xml(_))
    }

    /// Reads a character at a time, so that the result cannot depend on where tokens end.
    pub fn push(&mut self, text: &str, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        for character in text.chars() {
            self.pending.push(character);
            // Blank space settles nothing, and a long run of it would be scanned many times.
            if !character.is_whitespace() || self.is_plain_text() {
                self.settle(TextEnd::Open, out);
            }
        }
        if ending.is_final() {
            self.settle(ending, out);
        }
    }

    fn is_plain_text(&self) -> bool {
        matches!(self.state, AnswerState::Text) && self.openers().is_empty()
    }

    /// Parses as much of the pending text as can be decided.
    fn settle(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        while let Some(next) = self.advance(ending, out) {
            self.state = next;
        }
    }

    /// Returns the next state, or `None` once more text is needed.
    fn advance(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<AnswerState> {
        let progress = match &mut self.state {
            AnswerState::MaybeCall => return self.maybe_call(ending, out),
            AnswerState::Text => return self.text(ending, out),
            AnswerState::AfterCall => return self.after_call(ending),
            AnswerState::Json(call) => call.read(&mut self.pending, &self.tools, ending, out),
            AnswerState::Xml(call) => call.read(&mut self.pending, &self.tools, ending, out),
        };
        match progress {
            CallProgress::NeedsMore => None,
            CallProgress::Done => {
                self.has_text_in_call = matches!(out.last(), Some(ReplyPart::Text(_)));
                Some(AnswerState::AfterCall)
            }
            CallProgress::NotACall => Some(self.not_a_call(out)),
        }
    }

    /// Gives the first character as text, so that the rest cannot open the same call again.
    fn not_a_call(&mut self, out: &mut Vec<ReplyPart>) -> AnswerState {
        let first = self.pending.len() - self.pending.trim_start().len();
        let len = self.pending.ceil_char_boundary(first + 1);
        if std::mem::take(&mut self.has_text_in_call) && len > 0 {
            ReplyPart::Text("\n".into()).append_to(out);
        }
        ReplyPart::Text(take(&mut self.pending, len)).append_to(out);
        self.is_in_tag = false;
        self.is_in_fence = false;
        AnswerState::Text
    }

    fn maybe_call(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<AnswerState> {
        let start = self.pending.trim_start();
        if self.is_constrained {
            let openers =
                if self.call_format == ToolCallFormat::Llama3 { &["{"] } else { self.openers() };
            if !ending.starts(start, openers)? {
                return Some(AnswerState::Text);
            }
        }
        let mut body = start;
        let mut is_tagged = self.is_in_tag;
        let mut is_fenced = self.is_in_fence;
        while start.len() - body.len() < MAX_PREFIX_BYTES {
            // A fence may still get the name of a language.
            ending.starts(body, &CALL_PREFIXES[..2])?;
            if !ending.starts(body, &CALL_PREFIXES)? {
                break;
            }
            let prefix = CALL_PREFIXES.into_iter().find(|prefix| body.starts_with(prefix))?;
            is_tagged |= prefix == CALL;
            is_fenced |= prefix.starts_with(FENCE);
            body = body[prefix.len()..].trim_start();
        }
        let mut evidence = match self.call_format {
            _ if is_tagged => CallEvidence::Tag,
            ToolCallFormat::Llama3 => CallEvidence::Name,
            _ => CallEvidence::NameAndArguments,
        };
        if ending.starts(body, &[FUNCTION])?
            && let Some((name, rest)) = split_tag(body, FUNCTION, ending)?
            && let Some(name) = called_name(name, &self.tools, is_tagged)
        {
            body = rest.trim_start();
            // Prose may mention a function's tag, so what follows the tag decides.
            if ending.starts(body, &[PARAMETER, END_FUNCTION, END_CALL])?
                || (is_tagged && body.is_empty() && ending == TextEnd::Stop)
            {
                let len = body.len();
                keep_last(&mut self.pending, len);
                self.is_in_tag = is_tagged;
                self.is_in_fence = is_fenced;
                return Some(AnswerState::Xml(XmlCallParser::new(
                    name,
                    &self.tools,
                    self.is_constrained,
                    out,
                )));
            }
            evidence = CallEvidence::Header(name);
        }
        if !body.starts_with('{') {
            return Some(self.not_a_call(out));
        }
        let at = self.pending.len() - body.len();
        self.is_in_tag = is_tagged;
        self.is_in_fence = is_fenced;
        Some(AnswerState::Json(JsonCallParser::new(&self.pending, at, evidence, out)))
    }

    fn text(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<AnswerState> {
        let (at, found) = scan(&self.pending, self.openers());
        let is_settled = self.is_plain_text() || (ending.is_final() && found.is_none());
        let len = if is_settled { self.pending.len() } else { self.pending[..at].trim_end().len() };
        ReplyPart::Text(take(&mut self.pending, len)).append_to(out);
        found.map(|_| AnswerState::MaybeCall)
    }

    /// Passes over closers, of which there may be too many, and over what separates two calls.
    fn after_call(&mut self, ending: TextEnd) -> Option<AnswerState> {
        let len = self.pending.trim_start().len();
        keep_last(&mut self.pending, len);
        let closers = [END_CALL, END_FUNCTION, "}", "]", ",", ";", FENCE];
        let closers = &closers[..closers.len() - usize::from(!self.is_in_fence)];
        if !ending.starts(&self.pending, closers)? {
            return Some(AnswerState::MaybeCall);
        }
        let closer = *closers.iter().find(|closer| self.pending.starts_with(**closer))?;
        self.is_in_tag &= closer != END_CALL;
        self.is_in_fence &= closer != FENCE;
        self.pending.drain(..closer.len());
        Some(AnswerState::AfterCall)
    }
}
