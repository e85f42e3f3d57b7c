//! gpt-oss's replies: messages whose headers name a channel, and for a call a recipient.

use std::sync::Arc;

use super::Piece;
use crate::chat::dialect::{Opening, Turn};
use crate::chat::tools::Tool;

const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
pub(in crate::chat) const MARKS: [&str; 7] =
    ["<|start|>", CHANNEL, CONSTRAIN, MESSAGE, "<|end|>", "<|return|>", "<|call|>"];

#[derive(Debug)]
pub(super) struct Harmony {
    tools: Arc<[Tool]>,
    state: State,
    /// The kinds of message that have been opened.
    seen: Vec<Body>,
}

#[derive(Debug)]
enum State {
    Header(String),
    Body(Body),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Body {
    Reasoning,
    Text,
    Arguments,
}

impl Harmony {
    pub fn new(turn: &Turn) -> Self {
        let state = match turn.opening {
            Opening::InAnswer => State::Body(Body::Text),
            _ => State::Header(String::new()),
        };
        Self { tools: turn.tools.clone(), state, seen: Vec::new() }
    }

    pub fn push_text(&mut self, text: String, out: &mut Vec<Piece>) {
        match &mut self.state {
            State::Header(header) => header.push_str(&text),
            State::Body(Body::Reasoning) => Piece::Reasoning(text).append_to(out),
            State::Body(Body::Text) => Piece::Text(text).append_to(out),
            State::Body(Body::Arguments) => Piece::Arguments(text).append_to(out),
        }
    }

    pub fn push_mark(&mut self, mark: &str, out: &mut Vec<Piece>) {
        match (&mut self.state, mark) {
            (State::Header(header), CHANNEL | CONSTRAIN) => header.push_str(&format!(" {mark} ")),
            (State::Header(header), MESSAGE) => {
                let header = std::mem::take(header);
                self.open(&header, out);
            }
            (State::Body(_), CHANNEL) => self.state = State::Header(format!("{CHANNEL} ")),
            (_, CONSTRAIN | MESSAGE) => {}
            _ if MARKS.contains(&mark) => self.state = State::Header(String::new()),
            _ => {}
        }
    }

    pub fn finish(&mut self, rest: String, out: &mut Vec<Piece>) {
        self.push_text(rest, out);
        // A model that wrote no header at all has still answered.
        if let State::Header(text) = &mut self.state
            && self.seen.is_empty()
            && !text.contains(CHANNEL)
            && !text.starts_with(" to")
        {
            Piece::Text(std::mem::take(text)).append_to(out);
        }
    }

    fn open(&mut self, header: &str, out: &mut Vec<Piece>) {
        let recipient = header.split_whitespace().find_map(|word| word.strip_prefix("to="));
        let channel = header.split_whitespace().skip_while(|&word| word != CHANNEL).nth(1);
        let body = match (recipient.map(|recipient| self.function(recipient)), channel) {
            (Some(Some(name)), _) => {
                out.push(Piece::Call(name.into()));
                Body::Arguments
            }
            // A tool that nobody offered, such as the browser, is not for the user's eyes.
            (Some(None), _) | (None, Some("analysis")) => Body::Reasoning,
            (None, _) => Body::Text,
        };
        self.state = State::Body(body);
        if !self.seen.contains(&body) {
            self.seen.push(body);
        } else if body != Body::Arguments {
            self.push_text("\n".into(), out);
        }
    }

    fn function<'a>(&self, recipient: &'a str) -> Option<&'a str> {
        let is_offered = self.tools.iter().any(|tool| tool.name == recipient);
        let prefixed = recipient.strip_prefix("functions.").filter(|_| !self.tools.is_empty());
        prefixed.or(is_offered.then_some(recipient))
    }
}
