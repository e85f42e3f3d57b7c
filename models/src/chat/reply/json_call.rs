//! One call in JSON. Its arguments are given out as they come, if the name came first.

use serde_json::{Map, Value};

use super::{CALL, Piece, Progress};
use crate::chat::tools::{Tool, is_name};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// Places are offsets in the text, which keeps the whole call until that ends.
#[derive(Debug, Default)]
pub(super) struct JsonCall {
    /// Where the object opens, once that is known.
    start: Option<usize>,
    /// Without a tag, only the name of a tool tells a call from an answer in JSON.
    is_tagged: bool,
    at: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Head,
    Arguments {
        given: usize,
    },
    Tail,
}

impl JsonCall {
    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        is_last: bool,
        out: &mut Vec<Piece>,
    ) -> Progress {
        let Some(start) = self.start else {
            let tagged = text.trim_start().strip_prefix(CALL);
            let object = tagged.unwrap_or(text).trim_start();
            if object.is_empty() && !is_last {
                return Progress::NeedsMore;
            } else if !object.starts_with('{') {
                return Progress::NotACall;
            }
            (self.is_tagged, self.at) = (tagged.is_some(), text.len() - object.len());
            self.start = Some(self.at);
            return self.read(text, tools, is_last, out);
        };
        let has_ended = self.walk(text, start, tools, out);
        self.give_arguments(text, out);
        if !has_ended && !is_last {
            return Progress::NeedsMore;
        }
        if self.phase == Phase::Head {
            let Some((name, object)) = self.named(&text[start..self.at], tools) else {
                return Progress::NotACall;
            };
            let arguments = match ARGUMENT_KEYS.iter().find_map(|key| object.get(*key)) {
                None | Some(Value::Null) => "{}".into(),
                Some(Value::String(json)) => json.clone(),
                Some(arguments) => arguments.to_string(),
            };
            out.extend([Piece::Call(name), Piece::Arguments(arguments)]);
        }
        text.drain(..self.at);
        Progress::Done
    }

    /// Goes over the new bytes, and tells whether the object has ended.
    fn walk(&mut self, text: &str, start: usize, tools: &[Tool], out: &mut Vec<Piece>) -> bool {
        while let Some(&byte) = text.as_bytes().get(self.at) {
            // A closing tag, where the model left out a brace.
            if byte == b'<' && !self.in_string {
                return true;
            }
            if (byte, self.depth, self.in_string, self.phase) == (b'{', 1, false, Phase::Head) {
                self.open_arguments(&text[start..self.at], tools, out);
            }
            self.at += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.in_string => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            if self.depth == 1 && self.phase != Phase::Head {
                self.give_arguments(text, out);
                self.phase = Phase::Tail;
            } else if self.depth == 0 {
                return true;
            }
        }
        false
    }

    fn open_arguments(&mut self, head: &str, tools: &[Tool], out: &mut Vec<Piece>) {
        if let Some((name, object)) = self.named(&format!("{head}null}}"), tools)
            && object.keys().next_back().is_some_and(|key| ARGUMENT_KEYS.contains(&key.as_str()))
        {
            out.push(Piece::Call(name));
            self.phase = Phase::Arguments { given: self.at };
        }
    }

    fn give_arguments(&mut self, text: &str, out: &mut Vec<Piece>) {
        if let Phase::Arguments { given } = &mut self.phase {
            Piece::Arguments(text[*given..self.at].into()).append_to(out);
            *given = self.at;
        }
    }

    fn named(&self, json: &str, tools: &[Tool]) -> Option<(String, Map<String, Value>)> {
        let object: Map<String, Value> = serde_json::from_str(json).ok()?;
        let name = object.get("name")?.as_str()?.to_owned();
        let is_call = (self.is_tagged && is_name(&name)) || tools.iter().any(|x| x.name == name);
        is_call.then_some((name, object))
    }
}
