//! gpt-oss's replies: messages whose headers name a channel, and for a call a recipient.

use std::sync::Arc;

use super::json_call::{CallEvidence, JsonCallParser, as_arguments};
use super::json_repair::is_closing;
use super::{CallProgress, ReplyPart, TextEnd};
use crate::text::chat::markup::{CHANNEL, CONSTRAIN, HARMONY_TOKENS, MESSAGE};
use crate::text::chat::prompt::{ChatPrompt, ReplyStart};
use crate::text::chat::tools::{Tool, called_name};

/// What a header has besides its recipient.
const HEADER_WORDS: [&str; 7] =
    ["assistant", CHANNEL, CONSTRAIN, "analysis", "commentary", "final", "json"];

/// The parser of a reply in the Harmony format.
#[derive(Debug)]
pub(super) struct HarmonyParser {
    tools: Arc<[Tool]>,
    state: HarmonyState,
    /// The header, or the body of a call, until it has been read.
    pending: String,
    /// The kinds of message that have been opened.
    seen: Vec<MessageKind>,
}

/// The part of a message that a [`HarmonyParser`] is in.
#[derive(Debug)]
enum HarmonyState {
    Header,
    MessageKind(MessageKind),
    /// A message to this function, which has not opened an object.
    Recipient(String),
    Arguments(Box<JsonCallParser>),
    AfterArguments,
}

/// Whether the body of a message is reasoning, or text for the user.
#[derive(Clone, Copy, Debug, PartialEq)]
enum MessageKind {
    Reasoning,
    Text,
}

impl HarmonyParser {
    pub fn new(prompt: &ChatPrompt) -> Self {
        let state = match prompt.reply_start {
            ReplyStart::InAnswer => HarmonyState::MessageKind(MessageKind::Text),
            _ => HarmonyState::Header,
        };
        Self { tools: prompt.tools.clone(), state, pending: String::new(), seen: Vec::new() }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, HarmonyState::MessageKind(MessageKind::Reasoning))
    }

    pub fn push_text(&mut self, text: String, out: &mut Vec<ReplyPart>) {
        match self.state {
            HarmonyState::MessageKind(MessageKind::Reasoning) => {
                ReplyPart::Reasoning(text).append_to(out)
            }
            HarmonyState::MessageKind(MessageKind::Text) => ReplyPart::Text(text).append_to(out),
            // A character at a time, so that the result cannot depend on where tokens end.
            _ => text.chars().for_each(|character| {
                self.pending.push(character);
                if !character.is_whitespace() {
                    self.read_arguments(TextEnd::Open, out);
                }
            }),
        }
    }

    pub fn push_control_token(&mut self, token: &str, out: &mut Vec<ReplyPart>) {
        match (&self.state, token) {
            (HarmonyState::Header, CHANNEL | CONSTRAIN) => self.pending += &format!(" {token} "),
            (HarmonyState::Header, MESSAGE) => {
                let header = std::mem::take(&mut self.pending);
                self.open(&header, out);
            }
            (_, CONSTRAIN | MESSAGE) => {}
            _ if HARMONY_TOKENS.contains(&token) => {
                self.close(TextEnd::Stop, out);
                if token == CHANNEL {
                    self.pending = format!("{CHANNEL} ");
                }
            }
            _ => {}
        }
    }

    /// Ends the message, and gives out what was held back.
    pub fn close(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        if let HarmonyState::Header = self.state {
            self.open_unmarked(ending, out);
        }
        self.read_arguments(ending, out);
        let rest = std::mem::take(&mut self.pending);
        match std::mem::replace(&mut self.state, HarmonyState::Header) {
            HarmonyState::Recipient(name) => {
                match as_arguments(&rest, &name, &self.tools).filter(|_| ending == TextEnd::Stop) {
                    Some(json) => out.extend([ReplyPart::Call(name), ReplyPart::Arguments(json)]),
                    None => ReplyPart::Text(rest).append_to(out),
                }
            }
            HarmonyState::AfterArguments => {
                ReplyPart::Text(rest.trim_start_matches(is_closing).into()).append_to(out);
            }
            _ => {}
        }
    }

    fn read_arguments(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        if let HarmonyState::Recipient(name) = &self.state
            && self.pending.trim_start().starts_with('{')
        {
            let at = self.pending.len() - self.pending.trim_start().len();
            let call =
                JsonCallParser::new(&self.pending, at, CallEvidence::Header(name.clone()), out);
            self.state = HarmonyState::Arguments(call.into());
        }
        if let HarmonyState::Arguments(call) = &mut self.state
            && let CallProgress::Done = call.read(&mut self.pending, &self.tools, ending, out)
        {
            self.state = HarmonyState::AfterArguments;
        }
    }

    /// Opens a message whose header had no `<|message|>`, so that its body is in the header.
    fn open_unmarked(&mut self, ending: TextEnd, out: &mut Vec<ReplyPart>) {
        let text = std::mem::take(&mut self.pending);
        let is_header =
            text.contains(CHANNEL) || text.contains("to=") || text.starts_with("assistant");
        let mut body = text.as_str();
        while let Some(rest) = without_header_word(body).filter(|_| is_header) {
            body = rest;
        }
        let header = &text[..text.len() - body.len()];
        let is_cut_header = is_header && ending == TextEnd::Cut && !body.contains(' ');
        if !is_cut_header && (!body.trim().is_empty() || header.contains("to=")) {
            self.open(header, out);
            self.push_text(body.into(), out);
        }
    }

    fn open(&mut self, header: &str, out: &mut Vec<ReplyPart>) {
        let recipient = header.split_whitespace().find_map(|word| word.strip_prefix("to="));
        let channel = header.split_whitespace().skip_while(|&word| word != CHANNEL).nth(1);
        let body = match (recipient.map(|recipient| self.function(recipient)), channel) {
            (Some(Some(name)), _) => {
                self.state = HarmonyState::Recipient(name);
                return;
            }
            // A tool that nobody offered, such as the browser, is not for the user's eyes.
            (Some(None), _) | (None, Some("analysis")) => MessageKind::Reasoning,
            (None, _) => MessageKind::Text,
        };
        self.state = HarmonyState::MessageKind(body);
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
