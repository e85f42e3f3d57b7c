//! Replies whose markup is text. This tells the reasoning, as in `<think>`, from the answer.

use std::sync::Arc;

use super::answer::AnswerParser;
use super::early_calls::{Continuation, EarlyCallParser};
use super::{ReplyPart, TextEnd, keep_last, scan, take};
use crate::text::chat::markup::Markup;
use crate::text::chat::prompt::{ChatPrompt, ReplyStart};

/// The parser of a reply with text tags. It reads the reasoning, and passes the rest to an
/// [`AnswerParser`].
#[derive(Debug)]
pub(super) struct TaggedParser {
    state: TaggedState,
    markup: Arc<Markup>,
    answer: AnswerParser,
    pending: String,
    /// Blank space after markup is layout, and no part of the reply.
    skips_space: bool,
}

/// The part of a reply that a [`TaggedParser`] is in.
#[derive(Debug)]
enum TaggedState {
    MayReason,
    Reasoning,
    EarlyCalls(Box<EarlyCallParser>),
    Answer,
}

impl TaggedParser {
    pub fn new(prompt: &ChatPrompt, is_constrained: bool) -> Self {
        let answer = AnswerParser::new(prompt, is_constrained);
        let (state, answer) = match prompt.reply_start {
            ReplyStart::MayReason => (TaggedState::MayReason, answer),
            ReplyStart::InReasoning => (TaggedState::Reasoning, answer),
            ReplyStart::BeforeAnswer => (TaggedState::Answer, answer),
            ReplyStart::InAnswer => (TaggedState::Answer, answer.continued()),
        };
        let skips_space = prompt.reply_start == ReplyStart::InReasoning;
        Self { state, markup: prompt.markup.clone(), answer, pending: String::new(), skips_space }
    }

    pub fn is_reasoning(&self) -> bool {
        match &self.state {
            TaggedState::Reasoning => true,
            TaggedState::EarlyCalls(calls) => calls.is_reasoning(),
            TaggedState::MayReason | TaggedState::Answer => false,
        }
    }

    pub fn push(&mut self, text: &str, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        self.pending += text;
        while let Some(next) = self.advance(ending, out) {
            self.state = next;
        }
    }

    /// Returns the next state, or `None` once more text is needed.
    fn advance(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<TaggedState> {
        if self.skips_space {
            let len = self.pending.trim_start().len();
            keep_last(&mut self.pending, len);
            self.skips_space = len == 0;
        }
        match &mut self.state {
            TaggedState::MayReason => {
                let text = self.pending.trim_start();
                if !ending.starts(text, &[&self.markup.think])? {
                    return Some(TaggedState::Answer);
                }
                self.skip_past(self.pending.len() - text.len() + self.markup.think.len());
                Some(TaggedState::Reasoning)
            }
            TaggedState::Reasoning => self.reasoning(ending, out),
            TaggedState::EarlyCalls(calls) => match calls.read(&self.pending, ending, out)? {
                Continuation::Reasoning { from } => {
                    self.pending.drain(..from);
                    Some(TaggedState::Reasoning)
                }
                Continuation::Answer { from } => {
                    self.skip_past(from);
                    Some(TaggedState::Answer)
                }
            },
            TaggedState::Answer => {
                self.answer.push(&std::mem::take(&mut self.pending), ending, out);
                None
            }
        }
    }

    fn reasoning(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) -> Option<TaggedState> {
        let end_think = self.markup.end_think.as_str();
        let openers = self.answer.openers().iter().map(String::as_str);
        let tags: Vec<&str> = openers.chain([end_think]).collect();
        let (at, found) = scan(&self.pending, &tags);
        let end = if ending.is_final() && found.is_none() { self.pending.len() } else { at };
        let len = self.pending[..end].trim_end().len();
        ReplyPart::Reasoning(take(&mut self.pending, len)).append_to(out);
        if found? != end_think {
            return Some(TaggedState::EarlyCalls(EarlyCallParser::new(self.answer.fresh()).into()));
        }
        self.skip_past(at - len + end_think.len());
        Some(TaggedState::Answer)
    }

    fn skip_past(&mut self, len: usize) {
        self.pending.drain(..len);
        self.skips_space = true;
    }
}
