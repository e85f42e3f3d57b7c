//! gpt-oss's replies: messages whose headers name a channel, and for a call a recipient.

use std::sync::Arc;

use super::json_call::{Evidence, JsonCall, as_arguments};
use super::repair::is_closing;
use super::{Ending, Piece, Progress};
use crate::text::chat::dialect::{Opening, Turn};
use crate::text::chat::tools::{Tool, called_name};

const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
pub(in crate::text::chat) const MARKS: [&str; 7] =
    ["<|start|>", CHANNEL, CONSTRAIN, MESSAGE, "<|end|>", "<|return|>", "<|call|>"];
/// What a header has besides its recipient.
const HEADER_WORDS: [&str; 7] =
    ["assistant", CHANNEL, CONSTRAIN, "analysis", "commentary", "final", "json"];

#[derive(Debug)]
pub(super) struct Harmony {
    tools: Arc<[Tool]>,
    state: State,
    /// The header, or the body of a call, until it has been read.
    pending: String,
    /// The kinds of message that have been opened.
    seen: Vec<Body>,
}

#[derive(Debug)]
enum State {
    Header,
    Body(Body),
    /// A message to this function, which has not opened an object.
    Recipient(String),
    Arguments(JsonCall),
    AfterArguments,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Body {
    Reasoning,
    Text,
}

impl Harmony {
    pub fn new(turn: &Turn) -> Self {
        let state = match turn.opening {
            Opening::InAnswer => State::Body(Body::Text),
            _ => State::Header,
        };
        Self { tools: turn.tools.clone(), state, pending: String::new(), seen: Vec::new() }
    }

    pub fn push_text(&mut self, text: String, out: &mut Vec<Piece>) {
        match self.state {
            State::Body(Body::Reasoning) => Piece::Reasoning(text).append_to(out),
            State::Body(Body::Text) => Piece::Text(text).append_to(out),
            // A character at a time, so that the result cannot depend on where tokens end.
            _ => text.chars().for_each(|letter| {
                self.pending.push(letter);
                if !letter.is_whitespace() {
                    self.read_arguments(Ending::Open, out);
                }
            }),
        }
    }

    pub fn push_mark(&mut self, mark: &str, out: &mut Vec<Piece>) {
        match (&self.state, mark) {
            (State::Header, CHANNEL | CONSTRAIN) => self.pending += &format!(" {mark} "),
            (State::Header, MESSAGE) => {
                let header = std::mem::take(&mut self.pending);
                self.open(&header, out);
            }
            (_, CONSTRAIN | MESSAGE) => {}
            _ if MARKS.contains(&mark) => {
                self.close(Ending::Stop, out);
                if mark == CHANNEL {
                    self.pending = format!("{CHANNEL} ");
                }
            }
            _ => {}
        }
    }

    /// Ends the message, and gives out what was held back.
    pub fn close(&mut self, ending: Ending, out: &mut Vec<Piece>) {
        if let State::Header = self.state {
            self.open_unmarked(ending, out);
        }
        self.read_arguments(ending, out);
        let rest = std::mem::take(&mut self.pending);
        match std::mem::replace(&mut self.state, State::Header) {
            State::Recipient(name) => {
                match as_arguments(&rest, &name, &self.tools).filter(|_| ending == Ending::Stop) {
                    Some(json) => out.extend([Piece::Call(name), Piece::Arguments(json)]),
                    None => Piece::Text(rest).append_to(out),
                }
            }
            State::AfterArguments => {
                Piece::Text(rest.trim_start_matches(is_closing).into()).append_to(out);
            }
            _ => {}
        }
    }

    fn read_arguments(&mut self, ending: Ending, out: &mut Vec<Piece>) {
        if let State::Recipient(name) = &self.state
            && self.pending.trim_start().starts_with('{')
        {
            let at = self.pending.len() - self.pending.trim_start().len();
            let call = JsonCall::new(&self.pending, at, Evidence::Header(name.clone()), out);
            self.state = State::Arguments(call);
        }
        if let State::Arguments(call) = &mut self.state
            && let Progress::Done = call.read(&mut self.pending, &self.tools, ending, out)
        {
            self.state = State::AfterArguments;
        }
    }

    /// Opens a message whose header had no `<|message|>`, so that its body is in the header.
    fn open_unmarked(&mut self, ending: Ending, out: &mut Vec<Piece>) {
        let text = std::mem::take(&mut self.pending);
        let is_header =
            text.contains(CHANNEL) || text.contains("to=") || text.starts_with("assistant");
        let mut body = text.as_str();
        while let Some(rest) = without_header_word(body).filter(|_| is_header) {
            body = rest;
        }
        let header = &text[..text.len() - body.len()];
        let is_cut_header = is_header && ending == Ending::Cut && !body.contains(' ');
        if !is_cut_header && (!body.trim().is_empty() || header.contains("to=")) {
            self.open(header, out);
            self.push_text(body.into(), out);
        }
    }

    fn open(&mut self, header: &str, out: &mut Vec<Piece>) {
        let recipient = header.split_whitespace().find_map(|word| word.strip_prefix("to="));
        let channel = header.split_whitespace().skip_while(|&word| word != CHANNEL).nth(1);
        let body = match (recipient.map(|recipient| self.function(recipient)), channel) {
            (Some(Some(name)), _) => {
                self.state = State::Recipient(name);
                return;
            }
            // A tool that nobody offered, such as the browser, is not for the user's eyes.
            (Some(None), _) | (None, Some("analysis")) => Body::Reasoning,
            (None, _) => Body::Text,
        };
        self.state = State::Body(body);
        if self.seen.contains(&body) {
            self.push_text("\n".into(), out);
        } else {
            self.seen.push(body);
        }
    }

    fn function(&self, recipient: &str) -> Option<String> {
        let is_function = recipient.starts_with("functions.") && !self.tools.is_empty();
        called_name(recipient, &self.tools, is_function)
    }
}

fn without_header_word(text: &str) -> Option<&str> {
    let text = text.trim_start();
    let rest = match text.strip_prefix("to=") {
        Some(recipient) => recipient.trim_start_matches(|x: char| !x.is_whitespace() && x != '{'),
        None => HEADER_WORDS.iter().find_map(|word| text.strip_prefix(word))?,
    };
    Some(rest.trim_start())
}
