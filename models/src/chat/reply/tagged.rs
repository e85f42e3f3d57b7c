//! Replies whose markup is text: `<think>`, `<tool_call>`, or Llama 3's bare JSON.

use std::sync::Arc;

use super::json_call::JsonCall;
use super::xml_call::{FUNCTION, XmlCall};
use super::{CALL, END_CALL, END_THINK, Piece, Progress, THINK, keep_last, scan, take};
use crate::chat::dialect::{Form, Opening, Turn};
use crate::chat::tools::Tool;

#[derive(Debug)]
pub(super) struct Tagged {
    form: Form,
    tools: Arc<[Tool]>,
    state: State,
    pending: String,
    /// Blank space after markup is layout, and no part of the reply.
    skips_space: bool,
}

#[derive(Debug)]
enum State {
    Start { may_think: bool },
    Thought,
    Text,
    Json(JsonCall),
    Xml(XmlCall),
    AfterCall,
}

impl Tagged {
    pub fn new(turn: &Turn) -> Self {
        let state = match turn.opening {
            Opening::MayThink => State::Start { may_think: true },
            Opening::InThought => State::Thought,
            Opening::BeforeAnswer => State::Start { may_think: false },
            Opening::InAnswer => State::Text,
        };
        let (tools, skips_space) = (turn.tools.clone(), turn.opening == Opening::InThought);
        Self { form: turn.form, tools, state, pending: String::new(), skips_space }
    }

    pub fn push(&mut self, text: &str, is_last: bool, out: &mut Vec<Piece>) {
        self.pending += text;
        while let Some(next) = self.advance(is_last, out) {
            self.state = next;
        }
    }

    /// The next state, or `None` once more text is needed.
    fn advance(&mut self, is_last: bool, out: &mut Vec<Piece>) -> Option<State> {
        if self.skips_space {
            let len = self.pending.trim_start().len();
            keep_last(&mut self.pending, len);
            self.skips_space = len == 0;
        }
        let (pending, tools) = (&mut self.pending, &*self.tools);
        let progress = match &mut self.state {
            &mut State::Start { may_think } => return self.start(may_think, is_last),
            State::Thought => return self.thought(is_last, out),
            State::Text => return self.text(is_last, out),
            State::AfterCall => return self.after_call(),
            State::Json(call) => call.read(pending, tools, is_last, out),
            State::Xml(call) => call.read(pending, tools, is_last, out),
        };
        match progress {
            Progress::NeedsMore => None,
            Progress::Done => {
                self.skips_space = true;
                Some(State::AfterCall)
            }
            Progress::NotACall => {
                // With its first character gone, it cannot open a call again.
                let first = self.pending.len() - self.pending.trim_start().len();
                Piece::Text(take(&mut self.pending, first + 1)).append_to(out);
                Some(State::Text)
            }
        }
    }

    fn start(&mut self, may_think: bool, is_last: bool) -> Option<State> {
        let may_call = self.form == Form::Llama3 && !self.tools.is_empty();
        let text = self.pending.trim_start();
        if may_think && text.starts_with(THINK) {
            self.skip_past(self.pending.len() - text.len() + THINK.len());
            Some(State::Thought)
        } else if may_call && text.starts_with('{') {
            Some(State::Json(JsonCall::default()))
        } else {
            let is_open = (may_think && THINK.starts_with(text)) || (may_call && text.is_empty());
            (is_last || !is_open).then_some(State::Text)
        }
    }

    fn thought(&mut self, is_last: bool, out: &mut Vec<Piece>) -> Option<State> {
        let (at, found) = scan(&self.pending, &[END_THINK]);
        let end = if is_last && found.is_none() { self.pending.len() } else { at };
        let len = self.pending[..end].trim_end().len();
        Piece::Reasoning(take(&mut self.pending, len)).append_to(out);
        self.skip_past(at.saturating_sub(len) + found?.len());
        Some(State::Start { may_think: false })
    }

    fn text(&mut self, is_last: bool, out: &mut Vec<Piece>) -> Option<State> {
        let openers: &[&str] = match self.form {
            _ if self.tools.is_empty() => &[],
            Form::Json => &[CALL],
            // Qwen3-Coder often leaves the outer tag out.
            Form::Xml => &[CALL, FUNCTION],
            Form::Llama3 | Form::Harmony => &[],
        };
        let (at, found) = scan(&self.pending, openers);
        let is_settled = openers.is_empty() || (is_last && found.is_none());
        let len = if is_settled { self.pending.len() } else { self.pending[..at].trim_end().len() };
        Piece::Text(take(&mut self.pending, len)).append_to(out);
        found.map(|_| match self.form {
            Form::Xml => State::Xml(XmlCall::default()),
            _ => State::Json(JsonCall::default()),
        })
    }

    fn after_call(&mut self) -> Option<State> {
        let closer = if self.form == Form::Llama3 { ";" } else { END_CALL };
        if self.pending.starts_with(closer) {
            self.skip_past(closer.len());
        } else if closer.starts_with(&self.pending) {
            return None;
        }
        Some(State::Start { may_think: false })
    }

    fn skip_past(&mut self, len: usize) {
        self.pending.drain(..len);
        self.skips_space = true;
    }
}
