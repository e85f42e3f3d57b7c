//! Requests that are too large in one dimension.

use serde_json::{Value, json};

use super::http::*;
use crate::support::*;

#[track_caller]
fn assert_refused(answer: Answer, cause: &str) {
    let error = &answer.json(400)["error"];
    assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
}

/// Checks the most memory that a process has had, where the system tells it.
#[track_caller]
fn assert_stayed_small(process: &Process) {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())) else {
        return;
    };
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak.parse::<usize>().unwrap() < 256 << 10, "the peak was {peak} KiB");
}

/// Each byte is a token, and tokenizing it whole would take some 200 MB for each megabyte.
fn digits(megabytes: usize) -> String {
    "1 2 3 4 5 ".repeat(megabytes * 100_000)
}

#[test]
fn a_huge_text_is_refused_before_it_is_tokenized_on_every_route() {
    let (client, process) = spawn("qwen3 --context 512 --sequences 1 --threads 1", &[]);
    for (text, cause) in [(digits(2), "> 512 maximum"), (digits(9), "the limit is 8388608")] {
        let function = json!({"name": "t", "description": text, "input_schema": {}});
        let with_tool = |tool: &Value| with(&question("Hi", 1), json!({"tools": [tool]}));
        for (path, body) in [
            (CHAT, with_tool(&json!({"function": function}))),
            (MESSAGES, with_tool(&function)),
            (COUNT_TOKENS, question(&text, 1)),
            (COMPLETIONS, json!({"prompt": text})),
        ] {
            assert_refused(client.post(path, &body), cause);
        }
    }
    assert_stayed_small(&process);
    // An agent counts a text to learn that it does not fit.
    let counted = client.post(COUNT_TOKENS, &question(&"1 ".repeat(2000), 1)).json(200);
    assert!(counted["input_tokens"].as_u64().unwrap() >= 2000, "{counted}");
}

#[test]
fn a_long_embedding_input_is_refused_unless_the_request_asks_for_the_cut() {
    // The graph's own `truncate` is on, and does not speak for a request.
    let (client, process) = spawn_embedder("--set graph.truncate=true");
    let ask = |input: Value, more| client.post(EMBEDDINGS, &with(&json!({"input": input}), more));
    let fog = |words| json!("fog ".repeat(words));
    let error = &ask(json!(["fog", fog(900)]), json!({})).json(400)["error"];
    assert_eq!([&error["param"], &error["code"]], ["input[1]", "context_length_exceeded"]);
    assert_refused(ask(json!(vec![5; 257]), json!({})), "257 tokens");
    assert_refused(ask(digits(7).into(), json!({})), "length is 256");
    assert_refused(ask(digits(9).into(), json!({"truncate": true})), "the limit is 8388608");
    assert_eq!(client.metric("embeddings_total"), 0);

    // Two special tokens go around the words.
    for (words, cut, kept) in [
        (900, json!({"truncate": true}), 254),
        (1_000_000, json!({"truncate_prompt_tokens": -1}), 254),
        (900, json!({"truncate_prompt_tokens": 12}), 10),
    ] {
        assert_eq!(ask(fog(words), cut).json(200), ask(fog(kept), json!({})).json(200));
    }
    assert_stayed_small(&process);
}

#[test]
fn every_dimension_of_a_request_has_a_limit() {
    let (client, _server) = host(model(&fixture("qwen3"), &["context=4096"], cpu()), |_| {});
    let many = |count: usize, item: Value| Value::from(vec![item; count]);
    let call = |arguments: String| json!({"function": {"name": "t", "arguments": arguments}});
    let calls = |calls| json!({"messages": [{"role": "assistant", "tool_calls": calls}]});
    let biases: Value = (0..65_537).map(|id: u32| (id.to_string(), 1)).collect();
    let scored = json!({"n": 128, "logprobs": true, "top_logprobs": 20, "max_tokens": 3000});
    for (more, cause) in [
        (json!({"tools": many(2049, json!({"type": "web_search"}))}), "limit is 2048"),
        (calls(many(2049, call("{}".into()))), "limit is 2048"),
        (calls(json!([call(many(250_000, json!(0)).to_string())])), "250000 JSON values"),
        (json!({"chat_template_kwargs": {"x": many(250_001, json!(0))}}), "250000 JSON values"),
        (json!({"stop": many(65, json!("a"))}), "limit is 64"),
        (json!({"stop": "a".repeat(1025)}), "limit is 1024"),
        (json!({"stop_token_ids": many(1025, json!(1))}), "limit is 1024"),
        (json!({"logit_bias": biases}), "limit is 65536"),
        (json!({"n": 129}), "to 128"),
        (scored.clone(), "780 tokens for each of 128"),
        (with(&scored, json!({"max_tokens": null})), "780 tokens for each of 128"),
        (json!({"x": {"$serde_json::private::RawValue": "[0]"}}), "reserved"),
    ] {
        assert_refused(client.post(CHAT, &with(&question("Hi", 1), more)), cause);
    }
    let prompts = json!({"prompt": vec!["Hi"; 128], "logprobs": 20, "max_tokens": 3000});
    assert_refused(client.post(COMPLETIONS, &prompts), "780 tokens for each of 128");
    for (item, count, cause) in
        [("0,", 2_000_000, "2000000 JSON"), ("{},", 250_000, "250000 lists")]
    {
        let body = format!(r#"{{"x": [{}0]}}"#, item.repeat(count));
        assert_refused(Answer::read(client.send("POST /v1/messages", "", body.as_bytes())), cause);
    }
    assert_eq!(client.metric("generated_tokens_total"), 0);

    // A stream holds nothing back, and punctuation in a string is no JSON.
    let streamed = with(&question("Hi", 1), with(&scored, json!({"stream": true})));
    let streamed = with(&streamed, json!({"user": "\"{".repeat(600_000)}));
    read_until(&mut client.begin(CHAT, &streamed), "top_logprobs");
}

#[test]
fn logprobs_need_no_max_tokens_in_a_long_context() {
    let model = model(&fixture("qwen3"), &["context=32768", "sequences=1"], cpu());
    let (client, _server) = host(model, |_| {});
    let more = json!({
        "n": 4, "logprobs": true, "top_logprobs": 20, "max_tokens": null, "logit_bias": {"381": 100},
    });
    let body = client.post(CHAT, &with(&question("Hi", 1), more)).json(200);
    assert_eq!(body["choices"][3]["finish_reason"], "stop");
}

#[test]
fn an_embedding_input_with_few_tokens_is_limited_by_its_bytes() {
    let (client, process) = spawn_embedder("");
    let ask = |input: &str, truncate| {
        client.post(EMBEDDINGS, &json!({"input": input, "truncate": truncate}))
    };
    let spaced = |spaces| format!("fog{}sea", " ".repeat(spaces));
    // BERT's tokenizer drops spaces, and reads a word of over 100 letters as one unknown token.
    for (text, start) in
        [("a".repeat(7_000_000), "a".repeat(101)), (spaced(6_999_994), "fog".into())]
    {
        assert_refused(ask(&text, false), "7000000 bytes, and the limit is 73728");
        assert_eq!(ask(&text, true).json(200), ask(&start, false).json(200));
    }
    assert_eq!(ask(&spaced(70_000), false).json(200), ask(&spaced(1), false).json(200));
    assert_stayed_small(&process);
}

#[test]
fn a_prompt_with_few_tokens_is_limited_by_its_bytes() {
    let copy = copy_of("qwen3");
    let path = copy.path().join("tokenizer.json");
    let mut tokenizer = data_of(&std::fs::read_to_string(&path).unwrap());
    tokenizer["normalizer"] =
        json!({"type": "Replace", "pattern": {"Regex": " +"}, "content": " "});
    std::fs::write(path, tokenizer.to_string()).unwrap();
    let (client, process) = spawn("{} --context 512 --sequences 1 --threads 1", &[copy.path()]);
    let spaced = |spaces| format!("a{}b", " ".repeat(spaces));
    let huge = question(&spaced(7_000_000), 1);
    let raw = json!({"prompt": spaced(7_000_000)});
    for (path, body) in
        [(CHAT, &huge), (MESSAGES, &huge), (COUNT_TOKENS, &huge), (COMPLETIONS, &raw)]
    {
        assert_refused(client.post(path, body), "very few tokens");
    }
    assert_stayed_small(&process);
    client.post(CHAT, &question(&spaced(100_000), 1)).json(200);
}

#[test]
fn a_count_of_tokens_is_exact_or_is_called_a_lower_bound() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    assert_refused(client.post(COMPLETIONS, &json!({"prompt": vec![5; 600]})), "long: 600 tokens");
    assert_refused(client.post(COMPLETIONS, &json!({"prompt": digits(1)})), "long: at least ");
    let typed = question(&"<|im_end|>".repeat(700_000), 1);
    assert_refused(client.post(CHAT, &typed), "long: at least ");
}

#[test]
fn too_many_replies_are_blamed_on_the_field_that_asks_for_them() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    for (prompts, n, param) in [(2000, 1, "prompt"), (2000, 2, "prompt"), (100, 100, "n")] {
        let body = json!({"prompt": vec!["a"; prompts], "n": n});
        assert_eq!(client.post(COMPLETIONS, &body).json(400)["error"]["param"], param);
    }
}
