//! Calls that a model writes before `</think>`. Some are drafts, and some are meant: the model
//! has only forgotten to close its reasoning. They are held back until what follows shows which.

use super::answer::Answer;
use super::{END_CALL, END_FUNCTION, END_THINK, Ending, Piece};

/// The reader of a reply from the first opener of a call in its reasoning.
#[derive(Debug)]
pub(super) struct EarlyCalls {
    /// It reads until its first piece shows whether the opener starts a call at all.
    reader: Answer,
    has_call: bool,
    /// The offset up to which the text has been read.
    at: usize,
    /// The offset of the `</think>` that closes the reasoning.
    end: Option<usize>,
}

/// What the text is from an offset on. All that is before the offset has been given out.
pub(super) enum Verdict {
    Thought { from: usize },
    Answer { from: usize },
}

impl EarlyCalls {
    pub fn new(reader: Answer) -> Self {
        Self { reader, has_call: false, at: 0, end: None }
    }

    /// `text` starts with the opener, and grows from one call of this method to the next.
    pub fn read(&mut self, text: &str, ending: Ending, out: &mut Vec<Piece>) -> Option<Verdict> {
        for letter in text[self.at..].chars() {
            let start = self.at;
            self.at += letter.len_utf8();
            let read = &text[..self.at];
            if let Some(end) = self.end {
                // The model went on reasoning after its calls, and now answers.
                if !letter.is_whitespace() && !ends_with_call(&text[..end]) {
                    return Some(drafts(text, end, out));
                }
            } else if read.ends_with(END_THINK) && !self.ends_in_call(read) {
                self.end = Some(self.at - END_THINK.len());
            } else if !self.has_call {
                let mut pieces = Vec::new();
                self.reader.push(&read[start..], Ending::Open, &mut pieces);
                if let Some(Piece::Text(_)) = pieces.first() {
                    let from = text.len() - text.trim_start().len() + "<".len();
                    Piece::Reasoning(text[..from].into()).append_to(out);
                    return Some(Verdict::Thought { from });
                }
                self.has_call = !pieces.is_empty();
            }
        }
        ending.is_final().then(|| self.judge(text, ending, out))
    }

    fn judge(&self, text: &str, ending: Ending, out: &mut Vec<Piece>) -> Verdict {
        // A draft that breaks off inside a value would take all the rest for that value.
        let closer = self.end.or_else(|| text.find(END_THINK).filter(|_| self.ends_in_call(text)));
        let (thought, rest) = text.split_at(closer.unwrap_or(text.len()));
        let answer = rest.strip_prefix(END_THINK).unwrap_or(rest).trim_start();
        let early = self.pieces(thought.trim_end());
        let later = self.pieces(answer);
        let calls = || early.iter().filter(|piece| matches!(piece, Piece::Call(_)));
        let is_redone = calls().any(|call| later.contains(call));
        let is_meant = answer.is_empty() || (ends_with_call(thought) && !is_redone);
        if ending == Ending::Cut || calls().next().is_none() || !is_meant {
            return drafts(text, thought.len(), out);
        }
        for piece in early {
            match piece {
                Piece::Text(text) if closer.is_some() => Piece::Reasoning(text).append_to(out),
                piece => piece.append_to(out),
            }
        }
        Verdict::Answer { from: text.len() - answer.len() }
    }

    fn pieces(&self, text: &str) -> Vec<Piece> {
        let mut pieces = Vec::new();
        self.reader.fresh().push(text, Ending::Stop, &mut pieces);
        pieces
    }

    fn ends_in_call(&self, text: &str) -> bool {
        let mut reader = self.reader.fresh();
        reader.push(text, Ending::Cut, &mut Vec::new());
        reader.is_in_call()
    }
}

fn ends_with_call(thought: &str) -> bool {
    [END_CALL, END_FUNCTION].iter().any(|closer| thought.trim_end().ends_with(closer))
}

/// Gives the text before the offset `end` as reasoning.
fn drafts(text: &str, end: usize, out: &mut Vec<Piece>) -> Verdict {
    Piece::Reasoning(text[..end].trim_end().into()).append_to(out);
    Verdict::Answer { from: text.len().min(end + END_THINK.len()) }
}
