//! The part of a reply that follows the reasoning: text, and the calls in it.

use std::sync::Arc;

use super::json_call::{CallEvidence, JsonCallParser};
use super::probed_call::{ProbedCallParser, skip_closer};
use super::xml_call::{PARAMETER, XmlCallParser, split_tag};
use super::{CallProgress, ReplyPart, TextEnd};
use super::{keep_last, scan, take};
use crate::text::chat::markup::{
    CALL, END_CALL, END_FUNCTION, FENCE, FUNCTION, Markup, ToolCallFormat,
};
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
    pub markup: Arc<Markup>,
    tools: Arc<[Tool]>,
    /// The markers that interrupt text: first those that open a call, then those around the text.
    markers: Vec<String>,
    opener_count: usize,
    /// Whether the pending text is where a grammar allows calls that have no trigger.
    is_at_part_start: bool,
    /// Whether a grammar holds the reply to its form, so that no call can be malformed.
    pub is_constrained: bool,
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
    Probed(Box<ProbedCallParser>),
    AfterProbedCall,
    AfterCall,
}

impl AnswerParser {
    pub fn new(prompt: &ChatPrompt, is_constrained: bool) -> Self {
        Self::of(prompt.call_format, prompt.markup.clone(), prompt.tools.clone(), is_constrained)
    }

    pub fn of(
        call_format: ToolCallFormat,
        markup: Arc<Markup>,
        tools: Arc<[Tool]>,
        is_constrained: bool,
    ) -> Self {
        let trigger = markup.form.as_ref().and_then(|form| form.trigger.as_deref());
        let openers: Vec<&str> = match (is_constrained, call_format) {
            _ if tools.is_empty() => vec![],
            (true, ToolCallFormat::Llama3 | ToolCallFormat::Probed) => {
                trigger.into_iter().collect()
            }
            // With its line break, it cannot be inside a string of an answer in JSON.
            (true, _) => vec!["<tool_call>\n"],
            // Models often leave the outer tag out, or use another model's form.
            (false, _) => trigger.into_iter().chain([CALL, FUNCTION]).collect(),
        };
        let opener_count = openers.len();
        let markers = openers.into_iter().chain(markup.text_markers()).map(String::from).collect();
        let state = if tools.is_empty() { AnswerState::Text } else { AnswerState::MaybeCall };
        let pending = String::new();
        Self {
            call_format,
            markup,
            tools,
            markers,
            opener_count,
            is_at_part_start: true,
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
        Self::of(self.call_format, self.markup.clone(), self.tools.clone(), self.is_constrained)
    }

    /// Makes this the parser of an answer that has already begun.
    pub fn continued(self) -> Self {
        Self { state: AnswerState::Text, ..self }
    }

    /// Returns what opens a call in the middle of text.
    pub fn openers(&self) -> &[String] {
        &self.markers[..self.opener_count]
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, AnswerState::Json(_) | AnswerState::Xml(_) | AnswerState::Probed(_))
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
        matches!(self.state, AnswerState::Text) && self.markers.is_empty()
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
            AnswerState::AfterProbedCall => return self.after_probed_call(ending, out),
            AnswerState::Probed(call) => call.read(&mut self.pending, &self.tools, ending, out),
            AnswerState::Json(call) => call.read(&mut self.pending, &self.tools, ending, out),
            AnswerState::Xml(call) => call.read(&mut self.pending, &self.tools, ending, out),
        };
        match progress {
            CallProgress::NeedsMore => None,
            CallProgress::Done => {
                self.has_text_in_call = matches!(out.last(), Some(ReplyPart::Text(_)));
                let is_probed = matches!(self.state, AnswerState::Probed(_));
                Some(if is_probed { AnswerState::AfterProbedCall } else { AnswerState::AfterCall })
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
        self.is_at_part_start = false;
        AnswerState::Text
    }

    /// Reads the model's own markup, if the pending text starts with any. The outer `None` asks for
    /// more text.
    fn own_markup(
        &mut self,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<Option<AnswerState>> {
        if let Some(form) = self.markup.form.as_ref().filter(|_| !self.tools.is_empty()) {
            let may_call = match &form.trigger {
                Some(trigger) => ending.starts(self.pending.trim_start(), &[trigger])?,
                None => self.is_at_part_start || !self.is_constrained,
            };
            let text = &mut self.pending;
            if may_call
                && let Some(call) =
                    ProbedCallParser::begin(form, &form.opener, text, &self.tools, ending, out)?
            {
                return Some(Some(AnswerState::Probed(call.into())));
            }
        }
        let start = self.pending.trim_start();
        let mut longest = "";
        for marker in self.markup.text_markers() {
            if ending.starts(start, &[marker])? && marker.len() > longest.len() {
                longest = marker;
            }
        }
        if longest.is_empty() {
            return Some(None);
        }
        self.is_at_part_start = self.markup.preamble_closer.as_deref() == Some(longest);
        let len = start.len() - longest.len();
        keep_last(&mut self.pending, len);
        Some(Some(AnswerState::MaybeCall))
    }

    fn maybe_call(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<AnswerState> {
        if let Some(next) = self.own_markup(ending, out)? {
            return Some(next);
        } else if self.tools.is_empty() || (self.is_constrained && self.markup.form.is_some()) {
            return Some(self.not_a_call(out));
        }
        let start = self.pending.trim_start();
        if self.is_constrained {
            let opens_call = match self.call_format {
                ToolCallFormat::Llama3 => ending.starts(start, &["{"])?,
                _ => ending.starts(start, self.openers())?,
            };
            if !opens_call {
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
        let (at, found) = scan(&self.pending, &self.markers);
        let is_settled = self.is_plain_text() || (ending.is_final() && found.is_none());
        let len = if is_settled { self.pending.len() } else { self.pending[..at].trim_end().len() };
        ReplyPart::Text(take(&mut self.pending, len)).append_to(out);
        found.map(|_| AnswerState::MaybeCall)
    }

    /// Starts the next call in the model's own form, or passes over the end of the calls.
    fn after_probed_call(
        &mut self,
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> Option<AnswerState> {
        let form = self.markup.form.as_ref()?;
        let text = &mut self.pending;
        if !form.closer.trim_start().starts_with('}') {
            // The model may have written a brace too many.
            let len = text.trim_start_matches(|x: char| x.is_whitespace() || x == '}').len();
            keep_last(text, len);
        }
        if text.is_empty() && !ending.is_final() {
            return None;
        }
        for separator in form.separators() {
            let call = ProbedCallParser::begin(form, separator, text, &self.tools, ending, out)?;
            if let Some(call) = call {
                return Some(AnswerState::Probed(call.into()));
            }
        }
        let len = skip_closer(&form.closer, text, ending)?.len();
        keep_last(text, len);
        Some(AnswerState::AfterCall)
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
