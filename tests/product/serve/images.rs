//! Images on every chat route, and what the server will not read.

use std::fs;
use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use strata_models::read_token_ids;
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

fn serve(media_path: Option<&str>) -> (Client, Runtime) {
    let model = model(&fixture("vision/qwen35"), &["context=1024", "kv=f32"], cpu());
    host(model, |options| options.media_path = media_path.map(fixture))
}

fn base64_of(name: &str) -> String {
    BASE64_STANDARD.encode(fs::read(fixture(&format!("vision/{name}"))).unwrap())
}

fn data_url(name: &str) -> String {
    format!("data:image/png;base64,{}", base64_of(name))
}

fn for_chat(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn for_anthropic(name: &str) -> Value {
    let source = json!({"type": "base64", "media_type": "image/png", "data": base64_of(name)});
    json!({"type": "image", "source": source})
}

fn for_responses(name: &str) -> Value {
    json!({"type": "input_image", "image_url": data_url(name)})
}

/// The message of `make_vision_fixtures.py`, with its images in the form that `part` gives.
fn messages(part: impl Fn(&str) -> Value) -> Value {
    let text = |text: &str| json!({"type": "text", "text": text});
    let content = [part("wide.png"), text("Is this"), part("tall.png"), text("the same? ")];
    json!([{"role": "user", "content": content}])
}

fn ask(client: Client, path: &str, more: Value) -> Answer {
    client.post(path, &with(&json!({"model": "model", "max_tokens": 6, "temperature": 0}), more))
}

#[test]
fn every_route_gives_the_reply_of_transformers() {
    let (client, _server) = serve(Some("vision"));
    let prompt = read_token_ids(fixture("vision/qwen35/tokens.txt")).unwrap();
    let likeliest = |row: &Vec<f32>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let rows = read_rows(&fixture("vision/qwen35/logits.npy"));
    let ids = Vec::from_iter(rows.iter().map(|row| likeliest(row).unwrap() as u32));
    let text = checkpoint(fixture("vision/qwen35")).tokenizer().unwrap().decode(&ids);

    let inline = json!({"messages": messages(|name| for_chat(&data_url(name)))});
    let files = json!({"messages": messages(|name| for_chat(&format!("file://{name}")))});
    assert_eq!(client.post("/tokenize", &inline).json(200)["tokens"], json!(prompt));
    for body in [inline, files] {
        let reply = ask(client, CHAT, with(&body, json!({"return_token_ids": true}))).json(200);
        assert_eq!(reply["choices"][0]["token_ids"], json!(ids));
    }
    let body = json!({"messages": messages(for_anthropic)});
    assert_eq!(client.post(COUNT_TOKENS, &body).json(200)["input_tokens"], prompt.len());
    assert_eq!(ask(client, MESSAGES, body).json(200)["content"][0]["text"], text.trim_start());

    let body = json!({"input": messages(for_responses), "max_output_tokens": 6, "temperature": 0});
    let response = client.post(RESPONSES, &body).json(200);
    assert_eq!(response["output"][0]["content"][0]["text"], text.trim_start());
    let next = json!({"previous_response_id": response["id"], "input": "And?"});
    let next = client.post(RESPONSES, &with(&body, next)).json(200);
    assert!(next["usage"]["input_tokens_details"]["cached_tokens"].as_u64() >= Some(128), "{next}");
}

#[test]
fn the_model_sees_an_image_in_a_tools_result() {
    let (client, _server) = serve(None);
    let call = json!({"type": "tool_use", "id": "a", "name": "look", "input": {}});
    let anthropic = |part: Value| {
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [part]});
        let turns =
            [("user", json!("Hi")), ("assistant", json!([call])), ("user", json!([result]))];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let body = json!({"messages": messages});
        client.post(COUNT_TOKENS, &body).json(200)["input_tokens"].as_u64().unwrap()
    };
    let responses = |part: Value| {
        let result = json!({"type": "function_call_output", "call_id": "a", "output": [part]});
        let body = json!({"input": [result], "max_output_tokens": 1});
        client.post(RESPONSES, &body).json(200)["usage"]["input_tokens"].as_u64().unwrap()
    };
    let chat = |part: Value| {
        let messages = json!([{"role": "tool", "tool_call_id": "a", "content": [part]}]);
        let more = json!({"messages": messages, "logprobs": true});
        ask(client, CHAT, more).json(200)["choices"][0]["logprobs"].take()
    };
    // The two pictures have 66 and 77 tokens.
    assert_eq!(anthropic(for_anthropic("tall.png")) - anthropic(for_anthropic("wide.png")), 11);
    assert_eq!(responses(for_responses("tall.png")) - responses(for_responses("wide.png")), 11);
    let from_mcp =
        |name| json!({"type": "image", "mimeType": "image/png", "data": base64_of(name)});
    assert_ne!(chat(from_mcp("tall.png")), chat(from_mcp("grey.png")));
}

#[test]
fn a_bad_image_is_refused_when_it_is_new_and_noted_afterwards() {
    let (closed, _server) = serve(None);
    let (open, _server) = serve(Some("vision/qwen35"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let outside = format!("file://{}", fixture("vision/wide.png").display());
    for (client, url, cause) in [
        (closed, format!("http://{}/a.png", listener.local_addr().unwrap()), "fetches no URL"),
        (closed, outside.clone(), "--media-path"),
        (open, outside, "no such file"),
        (open, "file://../wide.png".into(), "no such file"),
        (open, "file://config.json".into(), "not a PNG"),
        (open, data_url("wide.png")[..422].into(), "cut off"),
    ] {
        let message = json!({"role": "user", "content": [for_chat(&url)]});
        let error = &ask(client, CHAT, json!({"messages": [message]})).json(400)["error"];
        assert_eq!(error["param"], "messages[0].content[0]");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");

        let later = json!({"messages": [message, {"role": "user", "content": "Hi"}]});
        let tokens = client.post("/tokenize", &later).json(200);
        let prompt = client.post("/detokenize", &json!({"tokens": tokens["tokens"]})).json(200);
        assert!(prompt["content"].as_str().unwrap().contains("[image left out: "), "{prompt}");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());

    let many = json!([{"role": "user", "content": vec![for_chat(&data_url("wide.png")); 16]}]);
    let error = ask(closed, CHAT, json!({"messages": many})).json(400);
    assert_eq!(error["error"]["code"], "context_length_exceeded");
}
