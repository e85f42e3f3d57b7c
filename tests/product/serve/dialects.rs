//! Grammars, on random weights: only the grammar can make these replies well formed.

use std::fs;

use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

/// The qwen3 fixture's own template knows no form of call.
const TEMPLATES: [&str; 5] = ["", "json", "xml", "llama3", "harmony"];
/// One for each way of writing arguments in a form that is worked out from the template.
const PROBED_TEMPLATES: [&str; 4] = [
    "../call_forms/object_list",
    "../call_forms/typed_pairs",
    "../call_forms/python",
    "../call_forms/raw_quotes",
];

/// A bias for the token that ends reasoning in this template, which chance would seldom give.
pub fn serve(template: &str) -> (Client, Value, Runtime) {
    serve_with_context(template, 2048)
}

pub fn serve_with_context(template: &str, context: usize) -> (Client, Value, Runtime) {
    let copy = copy_of("qwen3");
    let borrow =
        |from: &str, to: &str| fs::copy(fixture("dialects").join(from), copy.path().join(to));
    borrow("tokenizer.json", "tokenizer.json").unwrap();
    if !template.is_empty() {
        borrow(&format!("{template}.jinja"), "chat_template.jinja").unwrap();
    }
    let name = if template == "harmony" { "<|end|>" } else { "</think>" };
    let end = checkpoint(copy.path()).tokenizer().unwrap().token_id(name).unwrap();
    let context = format!("context={context}");
    let (client, runtime) = host(model(copy.path(), &[&context], cpu()), |_| {});
    (client, json!({end.to_string(): 7}), runtime)
}

fn parameters() -> Value {
    json!({
        "type": "object",
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 9}},
        "properties": {
            "port": {"type": "string", "pattern": "^[a-f]+$", "maxLength": 4},
            "unit": {"enum": ["m", "ft"]},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
            "exact": {"type": "boolean"},
        },
        "required": ["port", "unit", "days"],
        "additionalProperties": false,
    })
}

#[track_caller]
fn assert_fits(arguments: &Value) {
    let port = arguments["port"].as_str().unwrap();
    let days = arguments["days"].as_array().unwrap();
    let fits = (1..=4).contains(&port.len())
        && port.bytes().all(|letter| (b'a'..=b'f').contains(&letter))
        && ["m", "ft"].contains(&arguments["unit"].as_str().unwrap())
        && (1..=2).contains(&days.len())
        && days.iter().all(|day| (1..=9).contains(&day.as_i64().unwrap()))
        && arguments.as_object().unwrap().len() == 3 + usize::from(arguments["exact"].is_boolean());
    assert!(fits, "{arguments}");
}

#[test]
fn required_calls_and_schemas_are_enforced_in_every_form() {
    let tools = json!([
        {"type": "function", "function": {"name": "tide", "parameters": parameters()}},
        {"type": "function", "function": {"name": "time"}},
    ]);
    for template in TEMPLATES.into_iter().chain(PROBED_TEMPLATES) {
        let (client, bias, _server) = serve(template);
        let sampled = json!({"temperature": 1, "seed": 1, "logit_bias": bias});
        let request = with(&question("When?", 1200), sampled);
        let choices = |more| client.post(CHAT, &with(&request, more)).json(200)["choices"].take();

        let format = json!({"type": "json_schema", "json_schema": {"schema": parameters()}});
        for choice in choices(json!({"response_format": format, "n": 3})).as_array().unwrap() {
            assert_eq!(choice["finish_reason"], "stop", "{template}: {choice}");
            assert_fits(&data_of(choice["message"]["content"].as_str().unwrap()));
        }
        let required = json!({"tools": tools, "tool_choice": "required", "n": 4});
        for choice in choices(required).as_array().unwrap() {
            assert_eq!(choice["finish_reason"], "tool_calls", "{template}: {choice}");
            assert_eq!(choice["message"]["content"], json!(null), "{template}: {choice}");
            for call in choice["message"]["tool_calls"].as_array().unwrap() {
                let arguments = data_of(call["function"]["arguments"].as_str().unwrap());
                match call["function"]["name"].as_str().unwrap() {
                    "time" => assert_eq!(arguments, json!({})),
                    _ => assert_fits(&arguments),
                }
            }
        }

        let named = json!({"tools": tools, "tool_choice": {"function": {"name": "tide"}}});
        let message = choices(named.clone())[0]["message"].take();
        let stream = client.post(CHAT, &with(&with(&request, named), json!({"stream": true})));
        let arguments = stream.joined("/choices/0/delta/tool_calls/0/function/arguments");
        assert_eq!(arguments, message["tool_calls"][0]["function"]["arguments"]);
        assert_eq!(stream.joined("/choices/0/delta/tool_calls/0/function/name"), "tide");
        let reasoning = stream.joined("/choices/0/delta/reasoning_content");
        assert_eq!(reasoning, message["reasoning_content"].as_str().unwrap_or(""));
        assert_fits(&data_of(&arguments));

        let strict =
            json!([{"function": {"name": "tide", "parameters": parameters(), "strict": true}}]);
        choices(json!({"tools": strict, "max_tokens": 20}));
    }
}

#[test]
fn a_call_that_the_model_chooses_keeps_to_a_strict_schema() {
    let tool = json!({"function": {"name": "tide", "parameters": parameters(), "strict": true}});
    for template in ["json", "xml"] {
        let (client, _, _server) = serve(template);
        // With `<tool_call>` made the likeliest token, the model would call for ever.
        let eager =
            json!({"logit_bias": {"378": 100}, "reasoning_effort": "none", "tools": [tool]});
        let single =
            with(&eager, json!({"parallel_tool_calls": false, "temperature": 1, "seed": 1}));
        let choice =
            &client.post(CHAT, &with(&question("When?", 1200), single)).json(200)["choices"][0];
        let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else {
            panic!("{choice}")
        };
        assert_fits(&data_of(call["function"]["arguments"].as_str().unwrap()));
        assert_eq!(choice["finish_reason"], "tool_calls");
    }
}

#[test]
fn a_call_that_was_cut_short_can_be_sent_back() {
    let (client, _, _server) = serve("xml");
    let call = json!({"id": "a", "function": {"name": "tide", "arguments": r#"{"port": "ab"#}});
    let messages = json!([
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "That was not JSON."},
    ]);
    client.post(CHAT, &json!({"messages": messages, "max_tokens": 1})).json(200);
}

#[test]
fn anthropic_s_events_open_and_close_each_block() {
    let (client, mut bias, _server) = serve("xml");
    bias["383"] = 3.into();
    let request = json!({
        "tools": [{"name": "tide", "input_schema": parameters()}],
        "tool_choice": {"type": "tool", "name": "tide"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "temperature": 1, "seed": 2, "logit_bias": bias,
    });
    let request = with(&question("When?", 1500), request);
    let whole = client.post(MESSAGES, &request).json(200);
    let stream = client.post(MESSAGES, &with(&request, json!({"stream": true})));
    assert_eq!(stream.joined("/delta/thinking"), whole["content"][0]["thinking"]);
    assert_eq!(data_of(&stream.joined("/delta/partial_json")), whole["content"][1]["input"]);
    assert_eq!(
        [stream.joined("/delta/stop_reason"), "tool_use".into()],
        [&whole["stop_reason"]; 2].map(|x| x.as_str().unwrap())
    );
    let describe = |event: &Value| format!("{}{}", event["type"].as_str().unwrap(), event["index"]);
    let mut outline = Vec::from_iter(stream.events().iter().map(describe));
    outline.dedup();
    let block =
        |index| ["start", "delta", "stop"].map(|step| format!("content_block_{step}{index}"));
    assert_eq!(outline[1..7], [block(0), block(1)].concat());
    assert_eq!(outline.len(), 9);
}
