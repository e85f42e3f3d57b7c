//! One call in JSON. Its arguments are given out as they come, if the name came first.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

use super::json_repair::{JsonRepair, repaired};
use super::{CallProgress, ReplyPart, TextEnd};
use crate::text::chat::markup::{ARGUMENT_KEYS, NAME_KEYS};
use crate::text::chat::tools::{Tool, called_name};

/// OpenAI's form of a call has these too, and models copy them.
const LABEL_KEYS: [&str; 3] = ["type", "id", "tool_call_id"];

/// An object's values as they were written, so that no number is rounded.
type Members<'a> = BTreeMap<String, &'a RawValue>;

/// What shows that an object is a call.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum CallEvidence {
    /// It follows `<tool_call>`.
    Tag,
    /// It has to name a tool.
    Name,
    /// It has to name a tool and to have arguments.
    NameAndArguments,
    /// It follows the name of this function, and is only the arguments.
    Header(String),
}

/// The parser of one call in JSON. The caller's text keeps the whole call until that ends.
#[derive(Debug)]
pub(super) struct JsonCallParser {
    repair: JsonRepair,
    evidence: CallEvidence,
    phase: CallPhase,
}

/// The part of a call's object that is being read. Its offsets are in the repaired JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
enum CallPhase {
    FirstKey,
    Head,
    Arguments { start: usize, given: usize },
    Tail { start: usize, end: usize },
}

impl JsonCallParser {
    /// Starts at the brace that `text` has at the offset `at`.
    pub fn new(text: &str, at: usize, evidence: CallEvidence, out: &mut Vec<ReplyPart>) -> Self {
        let phase = match &evidence {
            CallEvidence::Header(name) => {
                out.push(ReplyPart::Call(name.clone()));
                CallPhase::Arguments { start: 0, given: 0 }
            }
            CallEvidence::Tag => CallPhase::Head,
            CallEvidence::Name | CallEvidence::NameAndArguments => CallPhase::FirstKey,
        };
        Self { repair: JsonRepair::new(text, at), evidence, phase }
    }

    /// Adds the tags that follow a call in the model's own form.
    pub fn with_end_tags(mut self, tags: Arc<[String]>) -> Self {
        self.repair.own_end_tags = tags;
        self
    }

    pub fn read(
        &mut self,
        text: &mut String,
        tools: &[Tool],
        ending: TextEnd,
        out: &mut Vec<ReplyPart>,
    ) -> CallProgress {
        let is_wrapped = !matches!(self.evidence, CallEvidence::Header(_));
        while self.repair.step(text, ending).is_some() {
            let json = &self.repair.json;
            let depth = self.repair.depth();
            match self.phase {
                // An answer in JSON is not held back for longer than its first key.
                CallPhase::FirstKey if json.ends_with(':') => {
                    if !is_own_key(json.trim_matches(|x: char| !x.is_alphanumeric())) {
                        return CallProgress::NotACall;
                    }
                    self.phase = CallPhase::Head;
                }
                CallPhase::Head if depth == 2 => self.open_arguments(tools, out),
                // The closing brace waits, since more arguments may stand after it.
                CallPhase::Arguments { start, given } if is_wrapped && depth == 1 => {
                    ReplyPart::Arguments(json[given..json.len() - 1].into()).append_to(out);
                    self.phase = CallPhase::Tail { start, end: json.len() };
                    self.repair.settle();
                }
                _ => {}
            }
        }
        let is_whole = self.repair.depth() == 0;
        if is_whole || ending.is_final() {
            self.repair.settle();
        }
        if let CallPhase::Arguments { given, .. } = &mut self.phase {
            let settled = self.repair.settled();
            ReplyPart::Arguments(settled[*given..].into()).append_to(out);
            *given = settled.len();
        }
        let json = &self.repair.json;
        match self.phase {
            CallPhase::FirstKey | CallPhase::Head if is_whole || ending.is_final() => {
                let Some((name, arguments)) = self.whole_call(json, tools) else {
                    return CallProgress::NotACall;
                };
                out.extend([ReplyPart::Call(name), ReplyPart::Arguments(arguments)]);
            }
            _ if !is_whole => return CallProgress::NeedsMore,
            CallPhase::Tail { start, end } => {
                let call = members(json).unwrap_or_default();
                let strays = stray_arguments(&call, &json[start..end], tools);
                ReplyPart::Arguments(strays + "}").append_to(out);
            }
            _ => {}
        }
        text.drain(..self.repair.at);
        CallProgress::Done
    }

    /// Starts the call, if its name is known and its arguments have just opened.
    fn open_arguments(&mut self, tools: &[Tool], out: &mut Vec<ReplyPart>) {
        let Some(head) = self.repair.json.strip_suffix('{') else { return };
        let key = head.rsplit('"').nth(1).unwrap_or_default();
        if ARGUMENT_KEYS.contains(&key)
            && let Some(call) = members(&format!("{head}null}}"))
            && let Some(name) = self.name(&call, tools)
        {
            out.push(ReplyPart::Call(name));
            self.phase = CallPhase::Arguments { start: head.len(), given: head.len() };
            self.repair.settle();
        }
    }

    fn name(&self, call: &Members, tools: &[Tool]) -> Option<String> {
        called_name(&written_name(call)?.1, tools, self.evidence == CallEvidence::Tag)
    }

    /// Returns the name and the arguments of a call that could not be streamed.
    fn whole_call(&self, json: &str, tools: &[Tool]) -> Option<(String, String)> {
        let mut call = members(json)?;
        if let Some(function) = call.get("function").and_then(|&inner| members(inner.get())) {
            call.remove("function");
            call.extend(function);
        }
        let name = self.name(&call, tools)?;
        let mut arguments = match written_arguments(&call) {
            Some((_, written)) => as_arguments(written, &name, tools)?,
            None if self.evidence == CallEvidence::NameAndArguments => return None,
            None => "{}".into(),
        };
        let strays = stray_arguments(&call, &arguments, tools);
        arguments.insert_str(arguments.len() - 1, &strays);
        Some((name, arguments))
    }
}

fn members(json: &str) -> Option<Members<'_>> {
    serde_json::from_str(json).ok()
}

fn is_own_key(key: &str) -> bool {
    NAME_KEYS.iter().chain(&ARGUMENT_KEYS).chain(&LABEL_KEYS).any(|own| *own == key)
}

/// Returns the key that holds the name, and the name.
fn written_name(call: &Members) -> Option<(&'static str, String)> {
    let name = |key| Some((key, serde_json::from_str(call.get(key)?.get()).ok()?));
    NAME_KEYS.into_iter().find_map(name)
}

/// Returns the key that holds the arguments, and their JSON.
fn written_arguments<'a>(call: &Members<'a>) -> Option<(&'static str, &'a str)> {
    ARGUMENT_KEYS.into_iter().find_map(|key| Some((key, call.get(key).copied()?.get())))
}

/// Returns the members that stand beside the name, as JSON that goes before the closing brace of
/// `arguments`.
fn stray_arguments(call: &Members, arguments: &str, tools: &[Tool]) -> String {
    let (name_key, name) = written_name(call).unwrap_or_default();
    let tool = tools.iter().find(|tool| tool.name == name);
    let given = members(arguments).unwrap_or_default();
    let used = [Some(name_key), written_arguments(call).map(|(key, _)| key)];
    let mut json = String::new();
    for (key, value) in call {
        let is_label = LABEL_KEYS.contains(&key.as_str())
            && (value.get() == "\"function\"" || tool.is_none_or(|x| x.parameter(key).is_null()));
        if !is_label && !used.contains(&Some(key.as_str())) && !given.contains_key(key) {
            let comma = if given.is_empty() && json.is_empty() { "" } else { ", " };
            json += &format!("{comma}{}: {}", Value::from(key.as_str()), value.get());
        }
    }
    json
}

/// Returns the object that a JSON value stands for, as the arguments of the function `name`.
pub(super) fn as_arguments(json: &str, name: &str, tools: &[Tool]) -> Option<String> {
    let text = serde_json::from_str::<String>(json).ok();
    let inner = text.as_deref().unwrap_or(json).trim();
    if matches!(inner, "" | "null" | "[]") {
        return Some("{}".into());
    } else if let Some(object) = repaired(inner).filter(|json| json.starts_with('{')) {
        return Some(object);
    } else if let Ok([only]) = serde_json::from_str::<[&RawValue; 1]>(inner)
        && only.get().starts_with('{')
    {
        return Some(only.get().into());
    }
    let tool = tools.iter().find(|tool| tool.name == name)?;
    let [(only, _)] = tool.parameter_names()[..] else { return None };
    let fits = tool.allows_type_of(only, &serde_json::from_str(json).ok()?);
    fits.then(|| format!("{{{}: {json}}}", Value::from(only)))
}
