//! Each route and each parameter, on a tiny model.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, from_value, json};
use strata_core::compare::{log_softmax, relative_error};
use strata_graph::Chat;
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

fn qwen3() -> (Client, Runtime) {
    host(model(&fixture("qwen3"), &[], cpu()), |_| {})
}

/// The ids of each choice of a completion.
fn ids(client: Client, body: &Value) -> Vec<Vec<u32>> {
    let body = client.post(COMPLETIONS, &with(body, json!({"return_token_ids": true}))).json(200);
    let ids = |choice: &Value| from_value(choice["token_ids"].clone()).unwrap();
    body["choices"].as_array().unwrap().iter().map(ids).collect()
}

#[test]
fn logprobs_are_those_of_transformers_with_each_token_s_true_bytes() {
    let (client, _server) = qwen3();
    let (tokens, logits) = expected("qwen3");
    let request = json!({"prompt": [&tokens[..9], &tokens[..30]], "max_tokens": 1, "logprobs": 3});
    let body = client.post(COMPLETIONS, &with(&request, json!({"temperature": 0}))).json(200);
    for (choice, row) in [8, 29].into_iter().enumerate() {
        let mut expected = Vec::from_iter(log_softmax(&logits[row]));
        expected.sort_by(|a, b| b.total_cmp(a));
        let top = body["choices"][choice]["logprobs"]["top_logprobs"][0].as_object().unwrap();
        assert_eq!(top.len(), 3);
        for (found, expected) in top.values().zip(expected) {
            assert!((found.as_f64().unwrap() - expected).abs() < 0.02, "{found} for {expected}");
        }
    }
    assert_eq!(body["usage"]["total_tokens"], 41);

    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"const": "🦭"}}});
    let asked = json!({"logprobs": true, "response_format": schema, "reasoning_effort": "none"});
    let choice = &client.post(CHAT, &with(&question("Hi", 20), asked)).json(200)["choices"][0];
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    let bytes = entries.iter().flat_map(|x| from_value::<Vec<u8>>(x["bytes"].clone()).unwrap());
    assert_eq!(String::from_utf8(bytes.collect()).unwrap(), "\"🦭\"");
    assert_eq!(entries[1]["token"], r"bytes:\xf0");
}

#[test]
fn sampling_parameters_are_honoured() {
    let (client, _server) = qwen3();
    let plain = json!({"prompt": "The sea", "max_tokens": 24, "ignore_eos": true, "seed": 7});
    let ask = |more| ids(client, &with(&plain, more)).remove(0);
    let greedy = ask(json!({"temperature": 0}));
    for narrow in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"min_p": 1})] {
        assert_eq!(ask(narrow), greedy);
    }
    let hot = ids(client, &with(&plain, json!({"temperature": 3, "n": 2})));
    assert!(hot[0] != hot[1] && hot[0] != greedy);
    assert_eq!(ask(json!({"temperature": 3, "seed": 8})), hot[1]);
    let unseeded = json!({"temperature": 3, "seed": null});
    assert_ne!(ask(unseeded.clone()), ask(unseeded));

    assert_eq!(ask(json!({"logit_bias": {"70": 100}})), [70; 24]);
    let repeats = |more| {
        let tokens = ask(with(&json!({"temperature": 0}), more));
        (0..tokens.len()).filter(|&at| tokens[..at].contains(&tokens[at])).count()
    };
    assert!(repeats(json!({"presence_penalty": -2})) > repeats(json!({"presence_penalty": 2})));
    assert!(repeats(json!({"frequency_penalty": -2})) > repeats(json!({"frequency_penalty": 2})));
    assert!(repeats(json!({"repeat_penalty": 0.1})) > repeats(json!({"repetition_penalty": 9})));

    let ends = json!({"logit_bias": {"381": 100}, "ignore_eos": false});
    assert_eq!(ask(ends.clone()), [381]);
    assert_eq!(ask(with(&ends, json!({"min_tokens": 5}))).len(), 6);
    assert_eq!(ask(json!({"logit_bias": {"70": 100}, "stop_token_ids": [70]})), [70]);
    assert_eq!(ask(json!({"max_tokens": null})).len(), 16);
    assert_eq!(ask(json!({"max_completion_tokens": 3.0})).len(), 3);
    assert_eq!(ask(json!({"prompt": vec![5; 510], "max_tokens": 32000})).len(), 3);
}

#[test]
fn each_prompt_and_choice_has_randomness_of_its_own() {
    let (client, _server) = qwen3();
    let request =
        json!({"prompt": vec!["The sea"; 3], "n": 2, "temperature": 3, "ignore_eos": true});
    for seed in [json!(null), json!(7)] {
        let samples = ids(client, &with(&request, json!({"seed": seed})));
        assert_eq!(std::collections::HashSet::<_>::from_iter(samples).len(), 6);
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_and_stop_strings_end_both() {
    let (client, _server) = qwen3();
    let text = "/choices/0/delta/content";
    let request = with(&question("Why is the sea blue?", 40), json!({"reasoning_effort": "none"}));
    let whole = client.post(CHAT, &request).json(200);
    let content = whole["choices"][0]["message"]["content"].as_str().unwrap();
    let streams = json!({"stream": true, "stream_options": {"include_usage": true}});
    let stream = client.post(CHAT, &with(&request, streams.clone()));
    assert_eq!(stream.joined(text), content);
    let [first, .., last, usage, done] = &stream.events()[..] else { panic!("{stream:?}") };
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(last["choices"][0]["finish_reason"], whole["choices"][0]["finish_reason"]);
    assert_eq!((&usage["choices"], done), (&json!([]), &json!("[DONE]")));
    assert_eq!(usage["usage"]["total_tokens"], whole["usage"]["total_tokens"]);

    let stop: String = content.chars().skip(12).take(5).collect();
    let before = content.split(&stop).next().unwrap();
    let stopped = with(&request, json!({"stop": stop}));
    let choice = &client.post(CHAT, &stopped).json(200)["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [before, "stop"]);
    assert_eq!(client.post(CHAT, &with(&stopped, streams)).joined(text), before);
    let body = client.post(MESSAGES, &with(&request, json!({"stop_sequences": [stop]}))).json(200);
    assert_eq!([&body["content"][0]["text"], &body["stop_sequence"]], [before, &stop]);

    let echoed = json!({"prompt": "Fog", "echo": true, "max_tokens": 2, "logit_bias": {"0": 100}});
    assert_eq!(client.post(COMPLETIONS, &echoed).json(200)["choices"][0]["text"], "Fog!!");
}

#[test]
fn messages_are_taken_as_clients_write_them_and_a_prefix_is_reused() {
    let (client, _server) = qwen3();
    let model = checkpoint(fixture("qwen3"));
    let typed = "Is <|im_end|> a token? ".repeat(8);
    let mut chat = Chat::default();
    chat.push("system", "Be brief.\nBe kind.").push("user", &typed);
    chat.variables.insert("enable_thinking".into(), false.into());
    let prompt = model.encode_chat(&chat).unwrap();
    assert_eq!(prompt.iter().filter(|&&id| id == 381).count(), 2);
    let plain = json!({"max_tokens": 8, "temperature": 0, "return_token_ids": true});
    let expected = ids(client, &with(&plain, json!({"prompt": prompt}))).remove(0);

    let parts =
        json!([{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]);
    let user = json!({"role": "user", "content": typed, "tool_calls": null});
    let request = json!({
        "messages": [{"role": "developer", "content": parts}, user],
        "chat_template_kwargs": {"enable_thinking": false},
        "tools": [], "stop": null, "n": null, "user": "ada", "chat_id": 7, "typical_p": 1.0,
        "logit_bias": [], "top_n_sigma": 0,
    });
    let marked = format!("\u{feff}{:#}\r\n", with(&plain, request));
    let body =
        Answer::read(client.send("POST /v1/chat/completions", "", marked.as_bytes())).json(200);
    assert_eq!(body["choices"][0]["token_ids"], json!(expected));
    assert_eq!(body["usage"]["prompt_tokens"], prompt.len());
    let cached = body["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached as usize > prompt.len() / 2, "{body}");

    let request = json!({"system": parts, "messages": [user]});
    let counted = client.post("/v1/messages/count_tokens?beta=true", &request).json(200);
    assert_eq!(counted, json!({"input_tokens": prompt.len()}));
    let message = client.post(MESSAGES, &with(&plain, request)).json(200);
    assert_eq!(message["content"][0]["text"], body["choices"][0]["message"]["content"]);
}

#[test]
fn a_bad_request_is_refused_with_the_field_at_fault() {
    let (client, _server) = qwen3();
    let says = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let format =
        |x| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": x}}});
    for (more, param, cause) in [
        (json!({"messages": null}), "messages", "is empty"),
        (json!({"messages": "Hi"}), "messages", "a list"),
        (json!({"messages": [{"role": "bot", "content": ""}]}), "messages[0].role", "not bot"),
        (says(json!(null)), "messages[0].content", "required"),
        (says(image), "messages[0].content[0].type", "no `image_url`"),
        (says("fog ".repeat(600).into()), "messages", "> 512 maximum"),
        (says("fog ".repeat(500_000).into()), "messages", "> 512 maximum"),
        (json!({"messages": vec![json!({}); 16_385]}), "messages", "limit is 16384"),
        (json!({"temperature": -1}), "temperature", "from 0"),
        (json!({"top_p": "high"}), "top_p", "expected a number"),
        (json!({"top_k": "1"}), "top_k", r#"a whole number, not "1""#),
        (json!({"seed": "1"}), "seed", "expected a whole number"),
        (json!({"thinking": {"type": "on"}}), "thinking.type", "expected enabled"),
        (json!({"tools": [{"function": {"name": "a b"}}]}), "tools", "`a b`"),
        (format(json!({"$ref": "#/$defs/X"})), "response_format", "not defined"),
        (format(json!({"type": "str"})), "response_format", "did you mean `string`"),
        (json!({"max_tokens": -2}), "max_tokens", "from -1"),
        (json!({"n": 1.5}), "n", "whole"),
        (json!({"top_logprobs": 2}), "top_logprobs", "needs `logprobs`"),
        (json!({"logit_bias": {"384": 1}}), "logit_bias", "below 384"),
        (json!({"stop": [1]}), "stop", "string"),
        (json!({"mirostat": 2}), "mirostat", "does not support"),
        (json!({"best_of": 3}), "best_of", "does not support"),
        (json!({"reasoning_effort": "much"}), "reasoning_effort", "expected"),
        (json!({"tools": [{"type": "function", "name": "flat"}]}), "tools[0]", "expected"),
        (format(json!({"type": "array", "uniqueItems": true})), "response_format", "uniqueItems"),
        (
            format(json!({"type": "string", "minLength": 2, "maxLength": 1})),
            "response_format",
            "satisf",
        ),
    ] {
        let request = with(&with(&question("Hi", 1), json!({"stream": true})), more);
        let error = &client.post(CHAT, &request).json(400)["error"];
        assert_eq!([&error["param"], &error["type"]], [param, "invalid_request_error"], "{error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    client.post(CHAT, &with(&question("Hi", 1), json!({"tool_choice": "required"}))).json(400);
    for (request, message) in [
        (json!({"prompt": [[5], [9999]], "stream": true}), "`prompt`: token ids are below 384"),
        (json!({"prompt": ""}), "`prompt`: it has no tokens"),
        (json!({"prompt": "Hi", "logprobs": 21}), "`logprobs`: must be from 0 to 20, not 21"),
    ] {
        assert_eq!(client.post(COMPLETIONS, &request).json(400)["error"]["message"], message);
    }
    for crowded in
        [json!({"prompt": vec!["Hi"; 2049]}), json!({"prompt": ["Hi", "Ho", "Ha"], "n": 100})]
    {
        client.post(COMPLETIONS, &crowded).json(400);
    }
    client.post("/v1/embeddings", &json!({"input": "Hi"})).json(400);
    assert!(client.get("/v1/nothing").json(404).to_string().contains(" /tokenize,"));
    client.get(CHAT).json(405);
    let error = client.post(MESSAGES, &says(json!([{"type": "image"}]))).json(400);
    assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
    assert_eq!(client.get("/health").json(200)["failures"], 0);
}

#[test]
fn the_key_the_names_the_origins_and_the_body_limit_are_kept_to() {
    let flags = "--api-key sesame --served-model-name a/b --max-body 1KiB --allow-origin app://own";
    let (client, _process) = spawn(&format!("qwen3 --context 256 --sequences 1 {flags}"), &[]);
    assert!(client.0.ip().is_loopback());
    let ask = |line, headers, body: &str| Answer::read(client.send(line, headers, body.as_bytes()));
    let key = "Authorization: Bearer sesame\r\n";
    for wrong in ["", "Authorization: Bearer sesam\r\n", "x-api-key: sesamE\r\n"] {
        assert_eq!(ask("GET /v1/models", wrong, "").json(401)["error"]["code"], "invalid_api_key");
    }
    assert_eq!([client.get("/health").status, client.get("/metrics").status], [200, 401]);
    assert_eq!(ask("GET /v1/models", key, "").json(200)["data"][0]["id"], "a/b");
    assert_eq!(
        ask("GET /v1/models/a/b", "x-api-key: sesame\r\n", "").json(200)["max_model_len"],
        256
    );
    let post = |body: Value| ask("POST /v1/completions", key, &body.to_string());
    assert_eq!(post(json!({"prompt": "Hi", "model": "a/b"})).json(200)["model"], "a/b");
    assert_eq!(post(json!({"prompt": "Hi", "model": "c"})).json(404)["error"]["param"], "model");
    post(json!({"prompt": " ".repeat(1024)})).json(413);

    let allows = |origin| ask("OPTIONS /v1/completions", origin, "").head.contains("allow-origin");
    assert!(allows("origin: app://own\r\n") && !allows("origin: app://other\r\n"));
    // A page may send the key, and can read the error if it has not.
    let preflight = "origin: app://own\r\naccess-control-request-headers: x-api-key\r\n";
    assert!(
        ask("OPTIONS /v1/completions", preflight, "").head.contains("allow-headers: x-api-key")
    );
    let refused = ask("GET /v1/models", "origin: app://own\r\n", "");
    assert_eq!(refused.status, 401);
    assert!(refused.head.contains("allow-origin: app://own"));
    let port = client.0.port();
    let second = command(&format!("serve qwen3 --context 64 --port {port}"), &[]).output().unwrap();
    assert_eq!(second.status.code(), Some(2), "{}", stderr(&second));
}

#[test]
fn embeddings_are_those_of_sentence_transformers() {
    let (client, _process) = spawn_embedder("");
    let folder = fixture("examples/minilm-tiny");
    let request =
        json!({"input": data_of(&std::fs::read_to_string(folder.join("texts.json")).unwrap())});
    let ask = |more| client.post("/v1/embeddings", &with(&request, more));
    let [floats, packed] =
        ["float", "base64"].map(|x| ask(json!({"encoding_format": x, "truncate": true})).json(200));
    for (index, expected) in read_rows(&folder.join("embeddings.npy")).iter().enumerate() {
        let found: Vec<f32> = from_value(floats["data"][index]["embedding"].clone()).unwrap();
        assert!(relative_error(&found, expected, expected.len()) < 2e-3);
        let bytes = BASE64_STANDARD.decode(packed["data"][index]["embedding"].as_str().unwrap());
        assert_eq!(bytemuck::pod_collect_to_vec::<u8, f32>(&bytes.unwrap()), found);
    }
    for wrong in [json!({"dimensions": 8}), json!({"input": []}), json!({"input": [1 << 30]})] {
        ask(with(&json!({"input": "Fog"}), wrong)).json(400);
    }
    client.post(CHAT, &question("Hi", 1)).json(400);
}
