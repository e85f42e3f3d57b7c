//! Replies whose markup is text. This tells the reasoning in `<think>` from the answer.

use super::answer::Answer;
use super::early_calls::{EarlyCalls, Verdict};
use super::{END_THINK, Ending, Piece, THINK, keep_last, scan, take};
use crate::text::chat::dialect::{Opening, Turn};

#[derive(Debug)]
pub(super) struct Tagged {
    state: State,
    answer: Answer,
    pending: String,
    /// Blank space after markup is layout, and no part of the reply.
    skips_space: bool,
}

#[derive(Debug)]
enum State {
    MayThink,
    Thought,
    EarlyCalls(Box<EarlyCalls>),
    Answer,
}

impl Tagged {
    pub fn new(turn: &Turn, is_constrained: bool) -> Self {
        let answer = Answer::new(turn, is_constrained);
        let (state, answer) = match turn.opening {
            Opening::MayThink => (State::MayThink, answer),
            Opening::InThought => (State::Thought, answer),
            Opening::BeforeAnswer => (State::Answer, answer),
            Opening::InAnswer => (State::Answer, answer.continued()),
        };
        let skips_space = turn.opening == Opening::InThought;
        Self { state, answer, pending: String::new(), skips_space }
    }

    pub fn push(&mut self, text: &str, ending: Ending, out: &mut Vec<Piece>) {
        self.pending += text;
        while let Some(next) = self.advance(ending, out) {
            self.state = next;
        }
    }

    /// Returns the next state, or `None` once more text is needed.
    fn advance(&mut self, ending: Ending, out: &mut Vec<Piece>) -> Option<State> {
        if self.skips_space {
            let len = self.pending.trim_start().len();
            keep_last(&mut self.pending, len);
            self.skips_space = len == 0;
        }
        match &mut self.state {
            State::MayThink => {
                let text = self.pending.trim_start();
                if !ending.starts(text, &[THINK])? {
                    return Some(State::Answer);
                }
                self.skip_past(self.pending.len() - text.len() + THINK.len());
                Some(State::Thought)
            }
            State::Thought => self.thought(ending, out),
            State::EarlyCalls(calls) => match calls.read(&self.pending, ending, out)? {
                Verdict::Thought { from } => {
                    self.pending.drain(..from);
                    Some(State::Thought)
                }
                Verdict::Answer { from } => {
                    self.skip_past(from);
                    Some(State::Answer)
                }
            },
            State::Answer => {
                self.answer.push(&std::mem::take(&mut self.pending), ending, out);
                None
            }
        }
    }

    fn thought(&mut self, ending: Ending, out: &mut Vec<Piece>) -> Option<State> {
        let tags = [&[END_THINK], self.answer.openers()].concat();
        let (at, found) = scan(&self.pending, &tags);
        let end = if ending.is_final() && found.is_none() { self.pending.len() } else { at };
        let len = self.pending[..end].trim_end().len();
        Piece::Reasoning(take(&mut self.pending, len)).append_to(out);
        if found? != END_THINK {
            return Some(State::EarlyCalls(EarlyCalls::new(self.answer.fresh()).into()));
        }
        self.skip_past(at - len + END_THINK.len());
        Some(State::Answer)
    }

    fn skip_past(&mut self, len: usize) {
        self.pending.drain(..len);
        self.skips_space = true;
    }
}
