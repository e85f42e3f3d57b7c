//! Seeded mutations of good requests, on every route. None may get a 5xx or harm the server.

use std::fs;

use fastrand::Rng;
use serde_json::{Value, json};

use super::http::*;
use crate::support::*;

const TEXTS: [&str; 25] = [
    "",
    " ",
    "\0",
    "é🦭",
    "<|im_end|>",
    "<think>",
    "</tool_call>",
    "{\"a\":",
    "[1]",
    "user",
    "assistant",
    "system",
    "tool",
    "text",
    "image",
    "tool_use",
    "tool_result",
    "namespace",
    "item_reference",
    "reasoning",
    "shell_call",
    "tool_search_output",
    "required",
    "json_object",
    "#",
];

/// Requests that use every field, and that are answered as they stand.
fn good_request(path: &str) -> Value {
    let schema =
        json!({"type": "object", "properties": {"a": {"enum": ["x", 1]}}, "required": ["a"]});
    let text = json!({"type": "text", "text": "Hi"});
    let sampling = json!({
        "model": "m", "stream": false, "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1,
        "seed": 1, "presence_penalty": 1, "repeat_penalty": 1.1, "logit_bias": {"7": 1},
        "stop_token_ids": [9], "min_tokens": 0, "ignore_eos": false,
    });
    let openai = json!({"n": 2, "stop": ["x"], "return_token_ids": true, "stream_options": {"include_usage": true}});
    let fields = match path {
        EMBEDDINGS => {
            return json!({
                "input": ["fog", [5, 6]], "encoding_format": "base64", "dimensions": 32,
                "truncate": false, "truncate_prompt_tokens": 8,
            });
        }
        COMPLETIONS => {
            with(&openai, json!({"prompt": ["Hi", [5, 6]], "logprobs": 2, "echo": false}))
        }
        CHAT => {
            let call = json!({"id": "c", "function": {"name": "t", "arguments": "{\"a\": 1}"}});
            let chat = json!({
                "messages": [
                    {"role": "system", "content": "Hi"},
                    {"role": "user", "content": [text], "name": "a"},
                    {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": "c", "content": [text]},
                ],
                "tools": [{"type": "function", "function": {"name": "t", "parameters": schema, "strict": false}}],
                "tool_choice": "auto", "parallel_tool_calls": false, "logprobs": true,
                "top_logprobs": 2, "response_format": {"type": "text", "schema": schema},
                "reasoning": {"effort": "low"}, "chat_template_kwargs": {"enable_thinking": true},
                "continue_final_message": false,
            });
            with(&openai, chat)
        }
        RESPONSES => json!({
            "instructions": "Hi",
            "input": [
                {"type": "additional_tools", "tools": [{"type": "custom", "name": "u", "format": {"definition": "a"}}]},
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image"}]},
                {"type": "reasoning", "summary": [text], "content": [text]},
                {"type": "item_reference", "id": "msg_a_0"},
                {"type": "function_call", "call_id": "c", "namespace": "n", "name": "t", "arguments": "{\"a\": 1}"},
                {"type": "custom_tool_call", "call_id": "d", "name": "u", "input": "x"},
                {"type": "function_call_output", "call_id": "c", "output": [text]},
                {"type": "custom_tool_call_output", "call_id": "d", "output": "x"},
            ],
            "tools": [{"type": "namespace", "name": "n", "description": "Does.", "tools": [
                {"type": "function", "name": "t", "parameters": schema, "strict": false},
            ]}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "u"}]},
            "text": {"format": {"type": "text", "schema": schema}}, "reasoning": {"effort": "low"},
            "max_output_tokens": 3, "store": true, "previous_response_id": null, "include": ["a"],
        }),
        _ => json!({
            "system": [text],
            "messages": [
                {"role": "user", "content": [text, {"type": "image", "source": {}}]},
                {"role": "assistant", "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "c", "name": "t", "input": {"a": 1}},
                ]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [text], "is_error": true}]},
            ],
            "tools": [{"name": "t", "description": "Does.", "input_schema": schema}],
            "tool_choice": {"type": "any"}, "stop_sequences": ["x"],
            "thinking": {"type": "enabled", "budget_tokens": 9}, "output_config": {"effort": "low"},
        }),
    };
    with(&sampling, fields)
}

/// Returns the JSON pointer of everything inside `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(i, x)| (format!("{at}/{i}"), x)).collect()
        }
        Value::Object(entries) => {
            entries.iter().map(|(key, x)| (format!("{at}/{key}"), x)).collect()
        }
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|(at, x)| [pointers(x, &at), vec![at]].concat()).collect()
}

/// Replaces one value, often with another of its type, so that many requests get past parsing.
fn mutate(request: &mut Value, random: &mut Rng) {
    let all = pointers(request, "");
    let other = request.pointer(random.choice(&all).unwrap()).unwrap().clone();
    let value = request.pointer_mut(random.choice(&all).unwrap()).unwrap();
    let numbers = [
        json!(0),
        json!(-1),
        json!(1),
        json!(3),
        json!(0.5),
        json!(1e-40),
        json!(1e300),
        json!(u32::MAX),
        json!(u64::MAX),
        json!(i64::MIN),
    ];
    let number = random.choice(numbers).unwrap();
    let text = random.choice(TEXTS).unwrap();
    *value = match (random.u8(..12), value.take()) {
        (0, _) => Value::Null,
        (1, _) => other,
        (2, old) => json!([old]),
        (3, _) => json!({}),
        (4, _) | (6.., Value::Number(_)) => number,
        (6.., Value::Bool(flag)) => (!flag).into(),
        (6.., Value::Array(mut items)) => {
            items.extend(items.clone());
            random.shuffle(&mut items);
            items.truncate(random.usize(..=items.len()));
            items.into()
        }
        _ => text.into(),
    };
}

fn fuzz(client: Client, path: &str, cases: u64) {
    let mut answered = 0;
    for seed in 0..cases {
        let mut random = Rng::with_seed(seed);
        let mut request = good_request(path);
        request["stream"] = random.bool().into();
        (0..random.u8(1..4)).for_each(|_| mutate(&mut request, &mut random));
        request["max_tokens"] = 3.into();
        let mut body = request.to_string().into_bytes();
        let at = random.usize(..body.len());
        match random.u8(..16) {
            0 => body.truncate(at),
            1 => body[at] = random.u8(..),
            2 => drop(body.splice(at..at, *br"\ud83d")),
            _ => {}
        }
        let answer = Answer::read(client.send(&format!("POST {path}"), "", &body));
        let case = format!("{path}, seed {seed}: {}\n{answer:?}", String::from_utf8_lossy(&body));
        assert!([200, 400].contains(&answer.status), "{case}");
        if answer.head.contains("text/event-stream") {
            let last = answer.events().pop().unwrap();
            let ends = ["message_stop", "response.completed", "response.incomplete"];
            assert!(last == "[DONE]" || ends.iter().any(|end| last["type"] == *end), "{case}");
        } else {
            let has_error = data_of(&answer.body)["error"]["message"].is_string();
            assert_eq!(has_error, answer.status == 400, "{case}");
        }
        answered += u64::from(answer.status == 200);
    }
    assert!((cases / 10..cases).contains(&answered), "{path}: {answered} of {cases} got 200");
    assert_eq!(client.get("/health").json(200)["failures"], 0);
}

#[test]
fn no_body_harms_a_language_model_s_routes() {
    let copy = copy_of("qwen3");
    for (from, to) in [("tokenizer.json", "tokenizer.json"), ("xml.jinja", "chat_template.jinja")] {
        fs::copy(fixture("dialects").join(from), copy.path().join(to)).unwrap();
    }
    let (client, _server) = host(model(copy.path(), &["context=2048"], cpu()), |_| {});
    for path in [CHAT, RESPONSES, COMPLETIONS, MESSAGES, COUNT_TOKENS] {
        client.post(path, &with(&good_request(path), json!({"max_tokens": 3}))).json(200);
        fuzz(client, path, 250);
    }
    client.await_metric("kv_pages_in_use", 0);
}

#[test]
fn no_body_harms_the_embeddings_route() {
    let (client, _process) = spawn_embedder("");
    client.post(EMBEDDINGS, &good_request(EMBEDDINGS)).json(200);
    fuzz(client, EMBEDDINGS, 250);
}
