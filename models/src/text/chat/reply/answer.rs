//! The part of a reply that follows the reasoning: text, and the calls in it.

use std::sync::Arc;

use super::json_call::{Evidence, JsonCall};
use super::xml_call::{PARAMETER, XmlCall, split_tag};
use super::{CALL, END_CALL, END_FUNCTION, Ending, FENCE, FUNCTION, Piece, Progress};
use super::{keep_last, scan, take};
use crate::text::chat::dialect::{Form, Turn};
use crate::text::chat::tools::{Tool, called_name};

/// What may stand between `<tool_call>`, or the start of the answer, and the call itself.
const LEADS: [&str; 5] = ["```json", "```xml", FENCE, "[", CALL];
/// Beyond this many bytes, leads are text.
const MAX_LEAD_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct Answer {
    form: Form,
    tools: Arc<[Tool]>,
    /// Whether a grammar holds the reply to its form, so that there are no slips to allow for.
    is_constrained: bool,
    state: State,
    pending: String,
    /// Whether the latest call is in a `<tool_call>` that has not been closed.
    is_in_tag: bool,
    /// Whether the latest call is in a code fence that has not been closed.
    is_in_fence: bool,
}

#[derive(Debug)]
enum State {
    /// The pending text may be the start of a call.
    Opening,
    Text,
    Json(JsonCall),
    Xml(XmlCall),
    AfterCall,
}

impl Answer {
    pub fn new(turn: &Turn, is_constrained: bool) -> Self {
        Self::of(turn.form, turn.tools.clone(), is_constrained)
    }

    fn of(form: Form, tools: Arc<[Tool]>, is_constrained: bool) -> Self {
        let state = if tools.is_empty() { State::Text } else { State::Opening };
        let pending = String::new();
        Self { form, tools, is_constrained, state, pending, is_in_tag: false, is_in_fence: false }
    }

    /// Returns a reader of the same kind that has read nothing.
    pub fn fresh(&self) -> Self {
        Self::of(self.form, self.tools.clone(), self.is_constrained)
    }

    /// Makes this the reader of an answer that has already begun.
    pub fn continued(self) -> Self {
        Self { state: State::Text, ..self }
    }

    /// Returns what opens a call in the middle of text.
    pub fn openers(&self) -> &'static [&'static str] {
        match (self.is_constrained, self.form) {
            _ if self.tools.is_empty() => &[],
            (true, Form::Llama3) => &[],
            // With its line break, it cannot be inside a string of an answer in JSON.
            (true, _) => &["<tool_call>\n"],
            // Models often leave the outer tag out, or use another model's form.
            (false, _) => &[CALL, FUNCTION],
        }
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, State::Json(_) | State::Xml(_))
    }

    /// Reads a character at a time, so that the result cannot depend on where tokens end.
    pub fn push(&mut self, text: &str, ending: Ending, out: &mut Vec<Piece>) {
        for letter in text.chars() {
            self.pending.push(letter);
            // Blank space settles nothing, and a long run of it would be scanned many times.
            if !letter.is_whitespace() || self.is_plain_text() {
                self.settle(Ending::Open, out);
            }
        }
        if ending.is_final() {
            self.settle(ending, out);
        }
    }

    fn is_plain_text(&self) -> bool {
        matches!(self.state, State::Text) && self.openers().is_empty()
    }

    fn settle(&mut self, ending: Ending, out: &mut Vec<Piece>) {
        while let Some(next) = self.advance(ending, out) {
            self.state = next;
        }
    }

    /// Returns the next state, or `None` once more text is needed.
    fn advance(&mut self, ending: Ending, out: &mut Vec<Piece>) -> Option<State> {
        let progress = match &mut self.state {
            State::Opening => return self.opening(ending, out),
            State::Text => return self.text(ending, out),
            State::AfterCall => return self.after_call(ending),
            State::Json(call) => call.read(&mut self.pending, &self.tools, ending, out),
            State::Xml(call) => call.read(&mut self.pending, &self.tools, ending, out),
        };
        match progress {
            Progress::NeedsMore => None,
            Progress::Done => Some(State::AfterCall),
            Progress::NotACall => Some(self.not_a_call(out)),
        }
    }

    /// Gives the first character as text, so that the rest cannot open the same call again.
    fn not_a_call(&mut self, out: &mut Vec<Piece>) -> State {
        let first = self.pending.len() - self.pending.trim_start().len();
        let len = self.pending.ceil_char_boundary(first + 1);
        Piece::Text(take(&mut self.pending, len)).append_to(out);
        self.is_in_tag = false;
        self.is_in_fence = false;
        State::Text
    }

    fn opening(&mut self, ending: Ending, out: &mut Vec<Piece>) -> Option<State> {
        let start = self.pending.trim_start();
        if self.is_constrained {
            let openers = if self.form == Form::Llama3 { &["{"] } else { self.openers() };
            if !ending.starts(start, openers)? {
                return Some(State::Text);
            }
        }
        let (mut body, mut is_tagged, mut is_fenced) = (start, self.is_in_tag, self.is_in_fence);
        while start.len() - body.len() < MAX_LEAD_BYTES {
            // A fence may still get the name of a language.
            ending.starts(body, &LEADS[..2])?;
            if !ending.starts(body, &LEADS)? {
                break;
            }
            let lead = LEADS.into_iter().find(|lead| body.starts_with(lead))?;
            is_tagged |= lead == CALL;
            is_fenced |= lead.starts_with(FENCE);
            body = body[lead.len()..].trim_start();
        }
        let mut evidence = match self.form {
            _ if is_tagged => Evidence::Tag,
            Form::Llama3 => Evidence::Name,
            _ => Evidence::NameAndArguments,
        };
        if ending.starts(body, &[FUNCTION])?
            && let Some((name, rest)) = split_tag(body, FUNCTION, ending)?
            && let Some(name) = called_name(name, &self.tools, is_tagged)
        {
            body = rest.trim_start();
            // Prose may mention a function's tag, so what follows the tag decides.
            if ending.starts(body, &[PARAMETER, END_FUNCTION, END_CALL])?
                || (is_tagged && body.is_empty() && ending == Ending::Stop)
            {
                let len = body.len();
                keep_last(&mut self.pending, len);
                (self.is_in_tag, self.is_in_fence) = (is_tagged, is_fenced);
                return Some(State::Xml(XmlCall::new(name, &self.tools, self.is_constrained, out)));
            }
            evidence = Evidence::Header(name);
        }
        if !body.starts_with('{') {
            return Some(self.not_a_call(out));
        }
        let at = self.pending.len() - body.len();
        (self.is_in_tag, self.is_in_fence) = (is_tagged, is_fenced);
        Some(State::Json(JsonCall::new(&self.pending, at, evidence, out)))
    }

    fn text(&mut self, ending: Ending, out: &mut Vec<Piece>) -> Option<State> {
        let (at, found) = scan(&self.pending, self.openers());
        let is_settled = self.is_plain_text() || (ending.is_final() && found.is_none());
        let len = if is_settled { self.pending.len() } else { self.pending[..at].trim_end().len() };
        Piece::Text(take(&mut self.pending, len)).append_to(out);
        found.map(|_| State::Opening)
    }

    /// Passes over closers, of which there may be too many, and over what separates two calls.
    fn after_call(&mut self, ending: Ending) -> Option<State> {
        let len = self.pending.trim_start().len();
        keep_last(&mut self.pending, len);
        let closers = [END_CALL, END_FUNCTION, "}", "]", ",", ";", FENCE];
        let closers = &closers[..closers.len() - usize::from(!self.is_in_fence)];
        if !ending.starts(&self.pending, closers)? {
            return Some(State::Opening);
        }
        let closer = *closers.iter().find(|closer| self.pending.starts_with(**closer))?;
        self.is_in_tag &= closer != END_CALL;
        self.is_in_fence &= closer != FENCE;
        self.pending.drain(..closer.len());
        Some(State::AfterCall)
    }
}
