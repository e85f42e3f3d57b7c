//! Reasoning and tool calls, on scripted tokens.

use std::fs;

use serde_json::{Value, json};
use strata_models::{
    Chat, ChatFormat, ChatPrompt, ChatTemplate, Reasoning, ReplyParser, ReplyPart, Tokenizer,
};

use crate::support::*;

pub fn tokenizer() -> &'static Tokenizer {
    static TOKENIZER: std::sync::OnceLock<Tokenizer> = std::sync::OnceLock::new();
    TOKENIZER.get_or_init(|| {
        let marked = fs::read(fixture("dialects/tokenizer.json")).unwrap();
        let copy = Copy::of("qwen3").edit("tokenizer.json", |file| *file = marked);
        copy.open().unwrap().tokenizer().unwrap().clone()
    })
}

fn chat_format(name: &str) -> ChatFormat {
    let source = fs::read_to_string(fixture(&format!("dialects/{name}.jinja"))).unwrap();
    ChatFormat::new(&ChatTemplate::new(name, &source), tokenizer())
}

fn chat() -> Chat {
    let parameters = json!({"$defs": {"name": {"type": "string"}}, "properties": {
        "port": {"$ref": "#/$defs/name"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "hours": {"type": "array"},
    }});
    let tool = json!({"type": "function", "function": {"name": "tide", "parameters": parameters}});
    std::mem::take(Chat { tools: vec![tool], ..Chat::default() }.push("user", "When?"))
}

pub fn chat_prompt(name: &str) -> ChatPrompt {
    chat_format(name).prompt(chat()).unwrap()
}

pub fn spelt(bytes: &[u8]) -> Vec<u32> {
    static IDS: std::sync::OnceLock<Vec<u32>> = std::sync::OnceLock::new();
    let id = |byte| (0..256).find(|&id| tokenizer().token_bytes(id) == [byte]).unwrap();
    let ids = IDS.get_or_init(|| (0..=u8::MAX).map(id).collect());
    bytes.iter().map(|&byte| ids[usize::from(byte)]).collect()
}

pub fn parse(parser: ReplyParser, ids: &[u32]) -> Vec<ReplyPart> {
    parse_until(parser, ids, ReplyParser::finish)
}

pub fn parse_until(
    mut parser: ReplyParser,
    ids: &[u32],
    finish: fn(&mut ReplyParser) -> Vec<ReplyPart>,
) -> Vec<ReplyPart> {
    let streamed = Vec::from_iter(ids.iter().map(|&id| parser.push(id)));
    let mut parts = vec![];
    streamed.concat().into_iter().chain(finish(&mut parser)).for_each(|x| x.append_to(&mut parts));
    parts
}

fn parts(listed: &Value) -> Vec<ReplyPart> {
    let part = |pair: &Value| {
        let text = pair[1].as_str().unwrap().to_owned();
        match pair[0].as_str().unwrap() {
            "reasoning" => ReplyPart::Reasoning(text),
            "text" => ReplyPart::Text(text),
            "call" => ReplyPart::Call(text),
            _ => ReplyPart::Arguments(text),
        }
    };
    listed.as_array().unwrap().iter().map(part).collect()
}

/// Checks a reply in the tokenizer's own tokens and a byte at a time, whole and cut at each token.
#[track_caller]
fn check(chat_prompt: &ChatPrompt, reply: &str, expected: Value) {
    let expected = parts(&expected);
    let plain = reply.trim_start_matches("<|python_tag|>");
    for ids in [tokenizer().encode(reply).unwrap(), spelt(plain.as_bytes())] {
        assert_eq!(parse(chat_prompt.parser(), &ids), expected, "{reply}");
        for cut in 0..ids.len() {
            // What is settled agrees with the whole. Only the last piece can be markup cut short.
            let found = parse_until(chat_prompt.parser(), &ids[..cut], ReplyParser::finish_cut);
            for (found, expected) in found.iter().zip(&expected).take(found.len().max(1) - 1) {
                assert_eq!(found, expected, "{reply} cut at {cut}");
            }
            let names = found.iter().filter(|part| matches!(part, ReplyPart::Call(_)));
            assert!(names.into_iter().all(|name| expected.contains(name)), "{reply} cut at {cut}");
        }
    }
}

#[test]
fn calls_in_json() {
    let chat_prompt = chat_prompt("json");
    let arguments = r#"{"port": "Tromsø \"}</tool_call>\\", "hours": [{"at": 1}]}"#;
    let call =
        format!("<tool_call>\n{{\"name\": \"tide\", \"arguments\": {arguments}}}\n</tool_call>");
    let parsed = json!([
        ["reasoning", "Use <tool_call>.\n\n🌊"],
        ["text", "I will look."],
        ["call", "tide"],
        ["arguments", arguments],
        ["call", "tide"],
        ["arguments", arguments],
    ]);
    let thought = "<think>\nUse <tool_call>.\n\n🌊\n</think>\n\n";
    check(&chat_prompt, &format!("{thought}I will look.\n{call}\n{call}\n"), parsed);
    for (call, arguments) in [
        (r#"{"arguments": {"days": 2}, "name": "tide"}"#, r#"{"days": 2}"#),
        (r#"{"name": "tide", "arguments": "{\"days\": 2}"}"#, r#"{"days": 2}"#),
        (r#"{"name": "tide", "arguments": {"days": 2}"#, r#"{"days": 2}"#),
        (r#"{"name": "tide"}"#, "{}"),
    ] {
        let reply = format!("<tool_call>{call}</tool_call>");
        check(&chat_prompt, &reply, json!([["call", "tide"], ["arguments", arguments]]));
    }
    for text in [" a < b\n", "Write <tool_call> first, not <think>.", "<tool_call>{oops}", "<thin"]
    {
        check(&chat_prompt, text, json!([["text", text]]));
    }
    let without_tools = chat_format("json").prompt(Chat { tools: vec![], ..chat() }).unwrap();
    check(&without_tools, &call, json!([["text", call]]));
}

#[test]
fn calls_in_xml() {
    let chat_prompt = chat_prompt("xml");
    let element = |(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let cases = [
        (vec![], "{}"),
        (vec![("port", "  7 \"ø\"\n<b>\n")], r#"{"port": "  7 \"ø\"\n<b>\n"}"#),
        (vec![("port", "7"), ("days", "7")], r#"{"port": "7", "days": 7}"#),
        (vec![("port", ""), ("exact", "True")], r#"{"port": "", "exact": true}"#),
        (vec![("note", "7"), ("hours", "[1, 2]")], r#"{"note": "7", "hours": [1, 2]}"#),
        (vec![("note", "null"), ("days", "two")], r#"{"note": null, "days": "two"}"#),
    ];
    for (parameters, arguments) in cases {
        let parameters: String = parameters.into_iter().map(element).collect();
        let bare = format!("<function=tide>\n{parameters}</function>\n</tool_call>");
        let parsed = json!([
            ["reasoning", "So."],
            ["text", "Wait."],
            ["call", "tide"],
            ["arguments", arguments],
            ["call", "tide"],
            ["arguments", arguments],
        ]);
        check(
            &chat_prompt,
            &format!("So.\n</think>\n\nWait.\n\n<tool_call>\n{bare}\n{bare}"),
            parsed,
        );
    }
    let plain =
        chat_format("xml").prompt(Chat { reasoning: Some(Reasoning::Off), ..chat() }).unwrap();
    let text = "A <function=other> tag, and a <tool_call> one.";
    check(&plain, text, json!([["text", text]]));
}

#[test]
fn calls_of_llama_3() {
    let chat_prompt = chat_prompt("llama3");
    let call = r#"{"type": "function", "name": "tide", "parameters": {"days": 2}}"#;
    let name = json!(["call", "tide"]);
    let arguments = json!(["arguments", r#"{"days": 2}"#]);
    check(&chat_prompt, call, json!([name, arguments]));
    let twice = format!("<|python_tag|>{call}; {call}");
    check(&chat_prompt, &twice, json!([name, arguments, name, arguments]));
    for text in [r#"{"name": "Ada", "parameters": {"age": 36}}"#, &format!("Like {call}"), "{"] {
        check(&chat_prompt, text, json!([["text", text]]));
    }
}

#[test]
fn arguments_come_before_their_call_has_ended() {
    for (name, reply, arguments) in [
        ("json", r#"<tool_call>{"name": "tide", "arguments": {"port": "Os"#, r#"{"port": "Os"#),
        ("xml", "</think><tool_call><function=tide><parameter=port>\nOs\n</", r#"{"port": "Os"#),
        ("llama3", r#"{"name": "tide", "parameters": {"port": "Os"#, r#"{"port": "Os"#),
        (
            "llama3",
            r#"{"name": "tide", "args": {"port": "a\nb\n c\nOs"#,
            r#"{"port": "a\nb\n c\nOs"#,
        ),
    ] {
        let mut parser = chat_prompt(name).parser();
        let mut found = Vec::new();
        let streamed = spelt(reply.as_bytes()).into_iter().flat_map(|id| parser.push(id));
        streamed.for_each(|part| part.append_to(&mut found));
        assert_eq!(found, [ReplyPart::Call("tide".into()), ReplyPart::Arguments(arguments.into())]);
        let held = if name == "xml" { vec![ReplyPart::Arguments(r"\n</".into())] } else { vec![] };
        assert_eq!(parser.finish_cut(), held, "a call that is cut short is not closed");
    }
}

#[test]
fn harmony_is_read_as_its_own_library_reads_it_after_every_token() {
    let chat_prompt = chat_prompt("harmony");
    let replies = read_json(fixture("dialects/harmony.json"));
    assert_eq!(replies.as_array().unwrap().len(), 9);
    for reply in replies.as_array().unwrap() {
        let mut parser = chat_prompt.parser();
        let mut found = Vec::new();
        let mut expected = Vec::new();
        for step in reply.as_array().unwrap() {
            let ids = match step["token"].as_str() {
                Some(mark) => vec![tokenizer().token_id(mark).unwrap()],
                None => spelt(&serde_json::from_value::<Vec<u8>>(step["token"].clone()).unwrap()),
            };
            ids.iter().flat_map(|&id| parser.push(id)).for_each(|x| x.append_to(&mut found));
            parts(&step["pieces"]).into_iter().for_each(|x| x.append_to(&mut expected));
            // Arguments wait for the tokens that show them to need no repair.
            let is_in_call =
                matches!(expected.last(), Some(ReplyPart::Call(_) | ReplyPart::Arguments(_)));
            if !is_in_call || step["token"] == "<|call|>" {
                assert_eq!(found, expected, "{step} of {reply}");
            }
        }
        assert_eq!(parser.finish(), []);
    }
    let mut ids = tokenizer().encode("<|channel|>final<|message|>").unwrap();
    ids.extend(spelt(b"<|end|>"));
    assert_eq!(parse(chat_prompt.parser(), &ids), [ReplyPart::Text("<|end|>".into())]);
}

#[test]
fn a_stop_string_ends_the_answer_and_not_the_reasoning() {
    let stops = ["".into(), "ebb".into(), "øø!".into()];
    for (reply, text) in [("The ebb tide", "The "), ("øøø! x", "ø"), ("An eb", "An eb")] {
        let reply = format!("<think>ebb</think>{reply}");
        for ids in [tokenizer().encode(&reply).unwrap(), spelt(reply.as_bytes())] {
            let found = parse(chat_prompt("json").parser().with_stop_strings(&stops), &ids);
            assert_eq!(found, [ReplyPart::Reasoning("ebb".into()), ReplyPart::Text(text.into())]);
        }
    }
}

fn text_of(chat_prompt: ChatPrompt) -> String {
    let bytes = chat_prompt.tokens.iter().flat_map(|&id| tokenizer().token_bytes(id));
    String::from_utf8(bytes.copied().collect()).unwrap()
}

#[test]
fn no_part_of_a_conversation_is_lost_on_any_template() {
    let call = |id: &str| {
        let arguments = json!({"port": format!("port-{id}")}).to_string();
        json!({"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}})
    };
    let messages = json!([
        {"role": "system", "content": "rule-1"},
        {"role": "system", "content": "rule-2"},
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": "preamble", "reasoning_content": "hm",
         "tool_calls": [call("a"), call("b")]},
        {"role": "tool", "tool_call_id": "b", "content": "result-b"},
        {"role": "tool", "tool_call_id": "a", "content": "result-a"},
        {"role": "system", "content": "rule-3"},
        {"role": "assistant", "content": "Begun"},
    ]);
    let chat = Chat { messages: messages.as_array().unwrap().clone(), ..chat() };
    let alternating = "{% for m in messages %}\
        {% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}{% endif %}\
        {{ m.content }}.{% endfor %}";
    let paired = "preamble port-a result-a port-b result-b";
    let grouped = "preamble port-a port-b result-a result-b";
    for (chat_format, calls) in [
        (chat_format("harmony"), paired),
        (chat_format("llama3"), paired),
        (chat_format("json"), grouped),
        (chat_format("xml"), grouped),
        (ChatFormat::new(&ChatTemplate::new("plain", alternating), tokenizer()), grouped),
    ] {
        let prompt = text_of(chat_format.continuation_prompt(chat.clone()).unwrap());
        let order = format!("rule-1 rule-2 question {calls} rule-3 Begun");
        let places = Vec::from_iter(order.split(' ').map(|part| prompt.find(part).expect(part)));
        assert!(places.is_sorted() && prompt.ends_with("Begun"), "{prompt}");
        assert!(prompt[..places[2]].contains("tide"), "{prompt}");
    }
}

#[test]
fn a_faulty_tool_is_refused_by_its_place() {
    for (function, cause) in [
        (json!({}), "no `name`"),
        (json!({"name": "two words"}), "letters, digits"),
        (json!({"name": "f", "parameters": {"type": "array"}}), "type `object`"),
    ] {
        let mut chat = chat();
        chat.tools.push(json!({"function": function}));
        assert_refused(chat_format("json").prompt(chat), &["tools[1]", cause]);
    }
}
