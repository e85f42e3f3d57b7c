//! Reshapes a conversation as clients send it into one that the template renders in full.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::markup::{CALL, END_CALL};
use super::tools::items;
use super::{Chat, ChatTemplate};

pub(super) const RESULT: &str = "<tool_response>";

/// Returns whether a template shows a system message at the start, and whether it shows later ones
/// too. Some templates refuse one, some drop it, and some keep only the last.
pub(super) fn system_message_support(template: &ChatTemplate) -> (bool, bool) {
    let shows_all = |roles: &[&str]| {
        let texts: Vec<_> = (0..roles.len()).map(|index| format!("(message {index})")).collect();
        let mut chat = Chat::default();
        for (role, text) in roles.iter().zip(&texts) {
            chat.push(role, text);
        }
        template.render(&chat).is_ok_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
    };
    let roles = ["system", "user", "assistant", "system", "user", "assistant", "user", "system"];
    let takes_first = shows_all(&roles[..2]);
    (takes_first, shows_all(&roles[usize::from(!takes_first)..]))
}

pub(super) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or("")
}

/// Joins two texts with a blank line. The first is extended in place, since a run may be long.
pub(super) fn paragraphs(first: Value, second: &str) -> Value {
    let Value::String(first) = first else { return second.into() };
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    (first + gap + second).into()
}

pub(super) fn result_as_text(result: &Value) -> Value {
    json!({"role": "user", "content": format!("{RESULT}\n{}\n</tool_response>", content(result))})
}

/// Appends a message, or joins it to the last if both are the user's or the system's. Many
/// templates insist that the roles alternate.
pub(super) fn push_or_join(messages: &mut Vec<Value>, message: Value) {
    let joins = |last: &&mut Value| {
        last["role"] == message["role"] && (last["role"] == "user" || last["role"] == "system")
    };
    match messages.last_mut().filter(joins) {
        Some(last) => last["content"] = paragraphs(last["content"].take(), content(&message)),
        None => messages.push(message),
    }
}

/// Puts the results that follow a message in the order of its calls. Most templates print no ids,
/// so the model pairs them by position. A result whose id no call has keeps its place.
pub(super) fn order_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let [message, results @ ..] = turn else { continue };
        let mut places_by_id = HashMap::<&str, VecDeque<usize>>::new();
        for (place, result) in results.iter().enumerate() {
            if let Some(id) = result["tool_call_id"].as_str() {
                places_by_id.entry(id).or_default().push_back(place);
            }
        }
        let answer = |call: &Value| places_by_id.get_mut(call["id"].as_str()?)?.pop_front();
        let mut places: Vec<usize> = items(&message["tool_calls"]).filter_map(answer).collect();
        let ordered: Vec<Value> = places.iter().map(|&place| results[place].take()).collect();
        places.sort_unstable();
        for (place, result) in places.into_iter().zip(ordered) {
            results[place] = result;
        }
    }
}

/// Makes the content null in a message that has calls and no text.
pub(super) fn drop_empty_content(message: &mut Value) {
    if message["content"] == "" && items(&message["tool_calls"]).next().is_some() {
        message["content"] = Value::Null;
    }
}

/// Turns tools, calls and results into text, for a template that knows no tools.
pub(super) fn in_plain_text(messages: Vec<Value>, tools: &[Value]) -> Vec<Value> {
    let mut plain = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        for call in items(&calls.unwrap_or_default()) {
            let text = call_text(&call["function"]);
            message["content"] = paragraphs(message["content"].take(), &text);
        }
        let is_result = message["role"] == "tool";
        if is_result {
            message = result_as_text(&message);
        }
        if is_result || follows_result {
            push_or_join(&mut plain, message);
        } else {
            plain.push(message);
        }
        follows_result = is_result;
    }
    if !tools.is_empty() {
        let example = call_text(&json!({"name": "NAME", "arguments": r#"{"KEY": "VALUE"}"#}));
        describe_tools(&mut plain, tools, &example);
    }
    plain
}

/// Adds a system message that lists the tools, and shows `example` as the way to call one.
pub(super) fn describe_tools(messages: &mut Vec<Value>, tools: &[Value], example: &str) {
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let text =
        format!("You can call these functions:\n{functions}\nTo call one, write:\n{example}");
    let index = messages.iter().take_while(|message| message["role"] == "system").count();
    messages.insert(index, json!({"role": "system", "content": text}));
}

fn call_text(function: &Value) -> String {
    let arguments = &function["arguments"];
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
    format!("{CALL}\n{{\"name\": {}, \"arguments\": {arguments}}}\n{END_CALL}", function["name"])
}

/// Splits a message with several calls, so that each call is followed by its own result. This is
/// for templates that show one call in a message.
pub(super) fn with_single_calls(messages: Vec<Value>) -> Vec<Value> {
    let mut split = Vec::new();
    let mut rest = messages.into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls: Vec<Value> = items(&message["tool_calls"]).cloned().collect();
        if calls.len() < 2 {
            split.push(message);
            continue;
        }
        let next_result = || rest.next_if(|next| next["role"] == "tool");
        let mut results: Vec<Value> = std::iter::from_fn(next_result).collect();
        for call in calls {
            let answers = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            message["tool_calls"] = json!([call]);
            split.push(message);
            split.extend(answers.map(|index| results.remove(index)));
            message = json!({"role": "assistant", "content": ""});
        }
        split.extend(results);
    }
    split
}

/// Empties the arguments that are not an object, such as those of a call that was cut short.
/// Templates of the XML format iterate over them.
pub(super) fn drop_broken_arguments(message: &mut Value) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        let parsed = arguments.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        if !parsed.as_ref().unwrap_or(&*arguments).is_object() {
            *arguments = json!({});
        }
    }
}

/// Moves the text before a call into its reasoning. Harmony's template refuses a call that has
/// both.
pub(super) fn fold_preamble(message: &mut Value) {
    if let Some(reasoning) = message["reasoning_content"].as_str()
        && message["tool_calls"].is_array()
    {
        message["reasoning_content"] = paragraphs(reasoning.into(), content(message));
        message["content"] = "".into();
    }
}
