//! `/v1/responses`: its items, its events and its store. clients.py checks their shapes.

use serde_json::{Value, json};

use super::http::*;
use super::scripted::{self, ANSWER, FORECAST};
use crate::support::*;

/// The scripted model calls `sky__weather`, which is this tool.
fn namespace(kind: &str) -> Value {
    json!([{"type": "namespace", "name": "sky", "tools": [{"type": kind, "name": "weather"}]}])
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn each(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn stream(client: Client, request: &Value) -> Value {
    client.post(RESPONSES, &with(request, json!({"stream": true}))).events().into()
}

fn stored(client: Client, method: &str, response: &Value) -> Answer {
    let line = format!("{method} {RESPONSES}/{}", response["id"].as_str().unwrap());
    Answer::read(client.send(&line, "", b""))
}

#[test]
fn a_stream_announces_each_item_and_ends_with_the_whole_response() {
    let (client, _server) = scripted::serve(|_| {});
    let events = stream(client, &json!({"input": "Hi", "tools": namespace("function")}));
    let kinds = each(&events, "type");
    let mut outline = Vec::from_iter(kinds.as_array().unwrap().iter().flat_map(Value::as_str));
    assert_eq!(each(&events, "sequence_number"), Value::from_iter(0..outline.len()));
    outline.dedup();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done \
        output_item.done completed";
    assert_eq!(outline.join(" ").replace("response.", ""), expected);

    let events = events.as_array().unwrap();
    let response = &events.last().unwrap()["response"];
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), response["output"]);
    let texts = ["I should look it up.", "One moment.", r#"{"city": "Paris"}"#];
    for (item, text) in response["output"].as_array().unwrap().iter().zip(texts) {
        let own = events.iter().filter(|event| event["item_id"] == item["id"]);
        assert_eq!(own.filter_map(|event| event["delta"].as_str()).collect::<String>(), text);
        assert_eq!(item.get("arguments").unwrap_or(&item["content"][0]["text"]), text);
    }
    let call = &response["output"][2];
    assert_eq!([&call["namespace"], &call["name"]], ["sky", "weather"]);
    // The script has ten tokens and a stop token. `<think>` and two more are reasoning.
    assert_eq!(response["usage"]["output_tokens"], 11);
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    assert_eq!(&stored(client, "GET", response).json(200), response);
}

#[test]
fn a_conversation_is_the_same_whether_resent_referred_to_or_continued() {
    let (client, _server) = scripted::serve(|_| {});
    for (kind, call_type) in [("function", "function_call"), ("custom", "custom_tool_call")] {
        let request = json!({"input": [user("Hi")], "tools": namespace(kind)});
        let first = with(&request, json!({"instructions": "These are not inherited."}));
        let first = client.post(RESPONSES, &first).json(200);
        let output = first["output"].as_array().unwrap();
        assert_eq!(each(&first["output"], "type"), json!(["reasoning", "message", call_type]));
        assert_eq!(output[2]["input"].as_str(), (kind == "custom").then_some("Paris"));
        let result = json!({
            "type": format!("{call_type}_output"), "call_id": output[2]["call_id"],
            "output": FORECAST,
        });
        let around = |items: Vec<Value>| [vec![user("Hi")], items, vec![result.clone()]].concat();
        let reference = |item: &Value| json!({"type": "item_reference", "id": item["id"]});
        let counts = [
            json!({"input": around(output.clone())}),
            json!({"input": around(output.iter().map(reference).collect())}),
            json!({"input": [result], "previous_response_id": first["id"]}),
        ]
        .map(|more| {
            let second = client.post(RESPONSES, &with(&request, more)).json(200);
            assert_eq!(second["output"][0]["content"][0]["text"], ANSWER, "{second}");
            second["usage"]["input_tokens"].as_u64().unwrap()
        });
        assert_eq!(counts, [counts[0]; 3]);
    }
}

#[test]
fn items_are_read_like_the_same_conversation_on_the_chat_route() {
    let (client, _server) = host(model(&fixture("qwen3"), &["context=2048"], cpu()), |_| {});
    let note = |kind: &str| format!("[{kind} left out: this model reads only text]");
    let image = json!({"type": "input_image", "image_url": "data:,"});
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}});
    let read = json!({"name": "read", "description": "Reads.", "parameters": schema});
    let request = json!({
        "instructions": "Be brief.",
        "input": [
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "patch"}]},
            {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            {"type": "input_text", "text": "Here."},
            {"type": "output_text", "text": "Where?"},
            {"type": "compaction", "encrypted_content": "AAAA"},
            {"role": "user", "content": [{"type": "input_text", "text": "Look."}, image]},
            {"type": "reasoning", "summary": [], "content": null, "encrypted_content": "AAAA"},
            {"type": "item_reference", "id": "rs_gone_0"},
            {"id": "msg_gone_1"},
            {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
            {"type": "function_call", "call_id": "a", "namespace": "fs", "name": "read", "arguments": ""},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
            {"type": "local_shell_call", "call_id": "c", "action": {"command": "ls"}},
            {"type": "function_call_output", "call_id": "a", "output": [image]},
            {"type": "custom_tool_call_output", "call_id": "b", "output": null},
            {"type": "local_shell_call_output", "call_id": "c", "output": {"code": 0}},
        ],
        "tools": [
            {"type": "web_search"},
            {"type": "namespace", "name": "fs", "description": "Files.", "tools": [
                with(&read, json!({"type": "function", "strict": false})),
            ]},
        ],
        "temperature": 0, "max_output_tokens": 12,
    });
    let call = |id: &str, name: &str, arguments: Value| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let result =
        |id: &str, text: &str| json!({"role": "tool", "tool_call_id": id, "content": text});
    let forgotten = "[an earlier item left out: it is no longer stored]";
    let shown = with(&read, json!({"name": "fs__read", "description": "Files.\n\nReads."}));
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "Be kind."},
            user("Here."),
            {"role": "assistant", "content": "Where?"},
            user(&note("compaction")),
            user(&format!("Look.\n{}", note("input_image"))),
            {
                "role": "assistant",
                "content": format!("{forgotten}\n{}\nYes.", note("web_search_call")),
                "tool_calls": [
                    call("a", "fs__read", json!({})),
                    call("b", "patch", json!(r#"{"input":"+x"}"#)),
                    call("c", "local_shell", json!(r#"{"command":"ls"}"#)),
                ],
            },
            result("a", &note("input_image")),
            result("b", ""),
            result("c", r#"{"code":0}"#),
        ],
        "tools": [{"type": "function", "function": shown}, {"type": "custom", "name": "patch"}],
        "temperature": 0, "max_tokens": 12,
    });
    let found = client.post(RESPONSES, &request).json(200);
    let expected = client.post(CHAT, &chat).json(200);
    let tokens = expected["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(found["usage"]["input_tokens"], tokens);
    // Only the same tokens can be reused, and they are reused in whole pages.
    let reused = expected["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(tokens - reused <= 64, "{expected}");
    let text = &found["output"][0]["content"][0]["text"];
    assert_eq!(text, &expected["choices"][0]["message"]["content"]);
}

#[test]
fn a_reply_that_is_cut_short_is_incomplete_and_can_be_continued() {
    let (client, _server) = scripted::serve(|_| {});
    let request = json!({"input": "Hi", "tools": namespace("function"), "max_output_tokens": 8});
    let whole = client.post(RESPONSES, &request).json(200);
    let last = stream(client, &request).as_array_mut().unwrap().pop().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    for response in [&whole, &last["response"]] {
        assert_eq!(response["status"], "incomplete");
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
        let statuses = each(&response["output"], "status");
        assert_eq!(statuses, json!(["completed", "completed", "incomplete"]));
        let next = json!({"input": "Go on.", "previous_response_id": response["id"]});
        assert_eq!(client.post(RESPONSES, &next).json(200)["status"], "completed");
    }
}

#[test]
fn the_store_keeps_what_was_used_last_within_its_limit() {
    // A response repeats its metadata, so the store has room for two of these.
    let (client, _server) = scripted::serve(|options| options.response_store = 50_000);
    let request = json!({"input": "Hi", "metadata": {"padding": "x".repeat(20_000)}});
    let create = |more| client.post(RESPONSES, &with(&request, more)).json(200);
    let status = |response: &Value| stored(client, "GET", response).status;
    let first = create(json!({}));
    let second = create(json!({"previous_response_id": first["id"]}));
    let third = create(json!({"previous_response_id": first["id"]}));
    assert_eq!([&second, &first, &third].map(status), [404, 200, 200]);

    let private = create(json!({"store": false}));
    let huge = create(json!({"metadata": {"padding": "x".repeat(50_000)}}));
    assert_eq!([&third, &private, &huge].map(|x| &x["store"]), [true, false, false]);
    assert_eq!([&private, &huge, &third, &first].map(status), [404, 404, 200, 200]);

    assert_eq!(stored(client, "DELETE", &first).json(200)["deleted"], true);
    assert_eq!([stored(client, "DELETE", &first).status, status(&first)], [404, 404]);
    let after_deleted = with(&request, json!({"previous_response_id": first["id"]}));
    let error = &client.post(RESPONSES, &after_deleted).json(400)["error"];
    assert_eq!(error["code"], "previous_response_not_found");

    // The third response still has all of its conversation, and the deleted one has left room.
    let fourth = create(json!({"previous_response_id": third["id"]}));
    let tokens = |response: &Value| response["usage"]["input_tokens"].as_u64().unwrap();
    assert_eq!(tokens(&fourth) - tokens(&first), 2 * (tokens(&second) - tokens(&first)));
    assert_eq!([&third, &fourth].map(status), [200, 200]);
}

#[test]
fn a_prompt_that_is_too_long_fails_inside_a_stream() {
    let (client, _server) = scripted::serve(|_| {});
    let request = json!({"input": "fog ".repeat(2000)});
    let error = &client.post(RESPONSES, &request).json(400)["error"];
    assert_eq!([&error["param"], &error["code"]], ["input", "context_length_exceeded"]);
    let events = stream(client, &request);
    let kinds = json!(["response.created", "response.in_progress", "error", "response.failed"]);
    assert_eq!(each(&events, "type"), kinds);
    assert_eq!(events[3]["response"]["error"]["code"], "context_length_exceeded");
}

#[test]
fn a_bad_request_is_refused_by_its_field() {
    let (client, _server) = scripted::serve(|_| {});
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]);
    let many = json!({"type": "namespace", "tools": vec![json!({}); 1025]});
    let format = json!({"type": "json_schema", "schema": {"not": {"type": "string"}}});
    for (more, param) in [
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": [{"role": "judge", "content": ""}]}), "input[0].role"),
        (json!({"input": image}), "input[0].content[0].type"),
        (json!({"messages": [user("Hi")]}), "messages"),
        (json!({"max_output_tokens": 0}), "max_output_tokens"),
        (json!({"background": true}), "background"),
        (json!({"conversation": "conv_1"}), "conversation"),
        (json!({"include": ["message.output_text.logprobs"]}), "include"),
        (json!({"text": {"format": {"type": "json_schema"}}}), "text.format.schema"),
        (json!({"text": {"format": format}}), "text.format"),
        (json!({"tools": [many, many]}), "tools"),
        (json!({"tools": [{"name": "f", "parameters": {}}]}), "tools[0].type"),
        (json!({"tools": [{"type": "function"}]}), "tools[0].name"),
        (json!({"tools": [{"type": "namespace", "tools": [{}]}]}), "tools[0].tools[0].type"),
        (json!({"tools": [{"type": "function", "name": "a b"}]}), "tools"),
        (json!({"tool_choice": {"type": "web_search"}}), "tool_choice"),
    ] {
        let error = client.post(RESPONSES, &with(&json!({"input": "Hi"}), more)).json(400);
        assert_eq!(error["error"]["param"], param, "{error}");
    }
}

#[test]
fn what_a_response_would_hold_is_limited_in_bytes() {
    let (client, _server) = scripted::serve(|_| {});
    let large = json!({"type": "web_search", "padding": "x".repeat(5 << 20)});
    let request = json!({"input": [{"type": "additional_tools", "tools": [large]}, user("Hi")]});
    let first = client.post(RESPONSES, &request).json(200);
    for (request, param) in [
        (with(&request, json!({"previous_response_id": first["id"]})), "input"),
        (json!({"input": "Hi", "metadata": large, "tools": [large]}), "tools"),
    ] {
        let error = &client.post(RESPONSES, &request).json(400)["error"];
        assert!(error["param"] == param && error.to_string().contains("8388608"), "{error}");
    }
}

#[test]
fn tool_choice_names_tools_as_the_client_does() {
    let (client, _server) = scripted::serve(|_| {});
    let schema = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let tool = |name: &str| json!({"type": "function", "name": name, "parameters": schema});
    let tools =
        json!([tool("tide"), {"type": "namespace", "name": "sea", "tools": [tool("tide")]}]);
    let inner = json!({"type": "function", "name": "tide", "namespace": "sea"});
    for (choice, namespace) in [
        (json!({"type": "function", "name": "tide"}), Value::Null),
        (json!({"type": "allowed_tools", "mode": "required", "tools": [inner]}), "sea".into()),
    ] {
        let request = json!({
            "input": "Hi", "tools": tools, "tool_choice": choice, "parallel_tool_calls": false,
            "temperature": 0, "max_output_tokens": 200,
        });
        let response = client.post(RESPONSES, &request).json(200);
        let call = response["output"].as_array().unwrap().last().unwrap();
        assert!(call["name"] == "tide" && call["namespace"] == namespace, "{response}");
    }
}
