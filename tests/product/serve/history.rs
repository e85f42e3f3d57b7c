//! What agents send again with every request, and what the model then reads.

use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

const NO_IMAGE: &str = "[image left out: this model reads only text]";

fn serve() -> (Client, Runtime) {
    host(model(&fixture("qwen3"), &["context=1024"], cpu()), |_| {})
}

/// Returns the prompt's length and the reply, which the same prompt gives again.
#[track_caller]
fn outcome(client: Client, path: &str, body: &[u8]) -> (u64, Value) {
    let mut body = Answer::read(client.send(&format!("POST {path}"), "", body)).json(200);
    let counts = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
    let tokens = counts.iter().filter_map(|key| body["usage"][key].as_u64()).sum();
    (tokens, json!([body["content"].take(), body["choices"].take()]))
}

/// Checks that a request is read like its plain twin.
#[track_caller]
fn assert_reads_as(client: Client, path: &str, sent: Value, plain: Value) {
    let ask = |more| outcome(client, path, with(&question("Hi", 1), more).to_string().as_bytes());
    assert_eq!(ask(sent.clone()), ask(plain), "{sent}");
}

#[test]
fn anthropic_s_blocks_that_are_not_text_become_notes() {
    let (client, _server) = serve();
    let image = json!({"type": "image", "source": {"type": "base64", "data": "iVBORw0KGgo="}});
    let document = json!({"type": "document", "source": {"type": "text", "data": "Fog."}});
    let search = json!({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}});
    let history = |user: Value, said: &Value, result: Value| {
        let call = json!({"type": "tool_use", "id": "a", "name": "read", "input": {}});
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": result});
        json!({"messages": [
            {"role": "user", "content": user},
            {"role": "assistant", "content": [said, call]},
            {"role": "user", "content": [result]},
        ]})
    };
    let note = json!({"type": "text", "text": NO_IMAGE.replace("image", "server_tool_use")});
    let plain = history(NO_IMAGE.into(), &note, format!("Fog.\n{NO_IMAGE}").into());
    assert_reads_as(
        client,
        MESSAGES,
        history(json!([image]), &search, json!([document, image])),
        plain,
    );

    let read = json!({"name": "read", "input_schema": {"type": "object"}});
    let search = json!({"type": "web_search_20250305", "name": "web_search", "max_uses": 8});
    assert_reads_as(client, MESSAGES, json!({"tools": [search, read]}), json!({"tools": [read]}));

    let says =
        |content| json!({"tools": [read], "messages": [{"role": "user", "content": content}]});
    assert_reads_as(client, MESSAGES, says(json!([image])), says(NO_IMAGE.into()));
}

#[test]
fn openai_s_history_is_taken_in_every_form_that_clients_store() {
    let (client, _server) = serve();
    let history = |said: &Value, result: Value| {
        let user = |text| json!({"role": "user", "content": text});
        json!({"messages": [user("Look."), said, result, user("Go on.")]})
    };
    let function = json!({"name": "read", "arguments": r#"{"input":"a"}"#});
    let call = json!({"role": "assistant", "tool_calls": [{"function": function}]});
    let result = |content: &Value| json!({"role": "tool", "content": content});
    let rows = json!([{"type": "file", "name": "a"}, {"type": "folder", "name": "b"}]);
    for (sent, plain) in [
        (
            json!([{"type": "image_url", "image_url": {"url": "data:,"}}]),
            NO_IMAGE.replace("image", "image_url"),
        ),
        (json!(null), String::new()),
        (json!({"rows": 2}), r#"{"rows":2}"#.into()),
        (rows.clone(), format!("{}\n{}", rows[0], rows[1])),
    ] {
        assert_reads_as(
            client,
            CHAT,
            history(&call, result(&sent)),
            history(&call, result(&plain.into())),
        );
    }
    let custom = json!({"type": "custom", "custom": {"name": "read", "input": "a"}});
    for said in [
        json!({"function_call": function, "tool_calls": null}),
        json!({"tool_calls": [custom]}),
        json!({"content": [{"type": "thinking", "thinking": "Hm."}], "audio": {"id": "a"}}),
    ] {
        let sent = history(&with(&call, said), json!({"role": "function", "content": "b"}));
        assert_reads_as(client, CHAT, sent, history(&call, result(&"b".into())));
    }
    assert_reads_as(client, CHAT, json!({"tools": [{"type": "web_search"}]}), json!({}));
}

#[test]
fn a_character_that_was_cut_in_two_becomes_a_replacement_character() {
    let (client, _server) = serve();
    let body = |text: &[u8]| {
        let start =
            br#"{"max_tokens": 1, "temperature": 0, "messages": [{"role": "user", "content": ""#;
        [start, text, br#""}]}"#].concat()
    };
    for (sent, plain) in [
        (&br"a\ud83d"[..], "a\u{fffd}"),
        (br"\uDE00a", "\u{fffd}a"),
        (br"\ud83d\ud83d\ude00\ud83d\n", "\u{fffd}😀\u{fffd}\\n"),
        (br"\\ud83d", r"\u005cud83d"),
        (b"a\xf0\x9f\x98", "a\u{fffd}"),
    ] {
        for path in [CHAT, MESSAGES] {
            let [found, expected] =
                [sent, plain.as_bytes()].map(|x| outcome(client, path, &body(x)));
            assert_eq!(found, expected, "{plain}");
        }
    }
}

#[test]
fn of_tools_with_one_name_the_last_counts() {
    let (client, _server) = serve();
    let old = json!({"name": "read", "description": "An earlier one.", "input_schema": {}});
    let new = json!({"name": "read", "input_schema": {}});
    assert_reads_as(client, MESSAGES, json!({"tools": [old, new]}), json!({"tools": [new]}));
    let [old, new] = [old, new].map(|function| json!({"type": "function", "function": function}));
    assert_reads_as(client, CHAT, json!({"tools": [old, new]}), json!({"tools": [new]}));
    assert_reads_as(client, CHAT, json!({"tools": [{"type": "custom"}]}), json!({}));
}

#[test]
fn forcing_a_provider_s_tool_is_refused_by_its_name() {
    let (client, _server) = serve();
    let openai = json!({"type": "web_search"});
    let anthropic = json!({"type": "web_search_20250305", "name": "web_search"});
    for (path, tool, choice) in [
        (CHAT, &openai, openai.clone()),
        (CHAT, &openai, json!("required")),
        (CHAT, &openai, json!({"type": "function", "function": {"name": "web_search"}})),
        (MESSAGES, &anthropic, json!({"type": "tool", "name": "web_search"})),
        (MESSAGES, &anthropic, json!({"type": "any"})),
    ] {
        let body = with(&question("Hi", 1), json!({"tools": [tool], "tool_choice": choice}));
        let error = client.post(path, &body).json(400).to_string();
        assert!(error.contains("`web_search` is a provider's own tool"), "{error}");
    }
}

/// Returns the tokens of a chat request's prompt.
fn prompt_of(client: Client, more: Value) -> Value {
    client.post("/tokenize", &with(&question("Hi", 1), more)).json(200)["tokens"].take()
}

#[test]
fn results_that_come_out_of_order_are_read_in_the_order_of_the_calls() {
    let (client, _server) = serve();
    let history = |ids: [&str; 2]| {
        let calls = ["a", "b"].map(|id| json!({"id": id, "function": {"name": id}}));
        let [first, second] =
            ids.map(|id| json!({"role": "tool", "tool_call_id": id, "content": id}));
        let user = json!({"role": "user", "content": "Look."});
        json!({"messages": [user, {"role": "assistant", "tool_calls": calls}, first, second]})
    };
    assert_eq!(prompt_of(client, history(["b", "a"])), prompt_of(client, history(["a", "b"])));
}

#[test]
fn the_type_of_thinking_turns_reasoning_on_or_off() {
    let (client, _server) = serve();
    let [off, on] = ["none", "medium"].map(|x| prompt_of(client, json!({"reasoning_effort": x})));
    assert_ne!(off, on);
    for (sent, expected) in [
        (json!({"thinking": {"type": "disabled"}}), &off),
        (json!({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}), &off),
        (json!({"thinking": {"type": "enabled", "budget_tokens": 9}}), &on),
    ] {
        assert_eq!(&prompt_of(client, sent.clone()), expected, "{sent}");
    }
}
