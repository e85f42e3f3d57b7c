//! What evaluation tools ask for: the scores of a prompt, and the tokenizer.

use serde_json::{Value, from_value, json};
use strata_core::compare::{argmax, log_softmax};
use strata_graph::Chat;

use super::http::*;
use crate::support::*;

#[track_caller]
fn assert_near(found: &Value, logits: &[f32], token: usize) {
    let due = log_softmax(logits).nth(token).unwrap();
    assert!((found.as_f64().unwrap() - due).abs() < 0.02, "{found} for {due}");
}

#[test]
fn an_echoed_prompt_has_the_logprobs_of_transformers() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    let (tokens, logits) = expected("qwen3");
    // The second prompt ends with the model's likeliest token, and each reply is a stop token.
    let prompts = [tokens.clone(), [&tokens[..9], &[argmax(&logits[8]) as u32]].concat()];
    let request = json!({
        "prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0, "n": 2,
        "logit_bias": {"381": 100},
    });
    for (max_tokens, reason) in [(1, "stop"), (0, "length")] {
        let body =
            client.post(COMPLETIONS, &with(&request, json!({"max_tokens": max_tokens}))).json(200);
        assert_eq!(body["usage"]["completion_tokens"], 4 * max_tokens);
        for index in 0..4 {
            let prompt = &prompts[index / 2];
            let choice = &body["choices"][index];
            let scores = choice["logprobs"]["token_logprobs"].as_array().unwrap();
            let tops = &choice["logprobs"]["top_logprobs"];
            assert_eq!(scores.len(), prompt.len() + max_tokens);
            assert!(scores[0].is_null() && tops[0].is_null() && choice["finish_reason"] == reason);
            for at in 1..prompt.len() {
                assert_near(&scores[at], &logits[at - 1], prompt[at] as usize);
                let top = tops[at].as_object().unwrap().values().filter_map(Value::as_f64);
                let is_greedy = scores[at] == top.fold(f64::MIN, f64::max);
                assert_eq!(is_greedy, argmax(&logits[at - 1]) == prompt[at] as usize, "at {at}");
            }
        }
    }

    let request = json!({"prompt": &tokens[..40], "prompt_logprobs": 2, "max_tokens": 0});
    let choice = &client.post("/completions", &request).json(200)["choices"][0];
    let entries = choice["prompt_logprobs"].as_array().unwrap();
    assert!(entries.len() == 40 && entries[0].is_null() && choice["text"] == "");
    for (at, entry) in entries.iter().enumerate().skip(1) {
        assert!(entry[tokens[at].to_string()]["decoded_token"].is_string());
        assert_eq!(entry[argmax(&logits[at - 1]).to_string()]["rank"], 1);
        for (id, listed) in entry.as_object().unwrap() {
            assert_near(&listed["logprob"], &logits[at - 1], id.parse().unwrap());
        }
    }
    let chat = with(&question("Hi", 0), json!({"prompt_logprobs": 0}));
    let body = client.post("/chat/completions", &chat).json(200);
    assert_eq!(body["usage"]["prompt_tokens"], body["prompt_logprobs"].as_array().unwrap().len());
    assert_eq!(body["choices"][0]["message"]["content"], "");

    let crowded = json!({"prompt": vec![vec![5; 500]; 2], "n": 100, "prompt_logprobs": 20});
    for (more, cause) in [(json!({"stream": true}), "`stream`"), (crowded, "limit is 2097152")] {
        let error = client.post(COMPLETIONS, &with(&request, more)).json(400).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn offsets_point_into_the_echoed_text_whole_or_streamed() {
    let (client, _server) = host(model(&fixture("llama"), &[], cpu()), |_| {});
    let prompt = "the sea é and fog";
    let request =
        json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 3, "temperature": 0});
    let choice = &client.post(COMPLETIONS, &request).json(200)["choices"][0];
    let names: Vec<String> = from_value(choice["logprobs"]["tokens"].clone()).unwrap();
    let offsets: Vec<usize> = from_value(choice["logprobs"]["text_offset"].clone()).unwrap();
    assert_eq!((names[0].as_str(), &offsets[..2]), ("<s>", &[0, 0][..]));
    assert_eq!(offsets[offsets.len() - 3], prompt.chars().count());
    for (name, &offset) in names[..names.len() - 3].iter().zip(&offsets).skip(2) {
        let rest: String = prompt.chars().skip(offset).collect();
        assert!(name.starts_with("bytes:") || rest.starts_with(name), "{name} at {offset}");
    }
    let stream = client.post(COMPLETIONS, &with(&request, json!({"stream": true})));
    assert_eq!(choice["text"], stream.joined("/choices/0/text"));
    let events = stream.events();
    let lists =
        events.iter().filter_map(|x| x.pointer("/choices/0/logprobs/text_offset")?.as_array());
    assert_eq!(json!(Vec::from_iter(lists.flatten())), json!(offsets));
}

#[test]
fn the_tokenizer_answers_to_both_sets_of_names() {
    let (client, _server) = host(model(&fixture("llama"), &[], cpu()), |_| {});
    let model = checkpoint(fixture("llama"));
    let text = "fog</s>🦭";
    let whole = model.encode(text).unwrap();
    let tokenize = |request: Value| client.post("/tokenize", &request).json(200);
    for (request, due) in [
        (json!({"content": text}), &whole[1..]),
        (json!({"content": text, "add_special": true}), &whole),
        (json!({"prompt": text}), &whole),
        (json!({"prompt": text, "add_special_tokens": false}), &whole[1..]),
        (json!({"content": text, "parse_special": false}), &model.encode_plain(text).unwrap()[1..]),
        (json!({"content": ""}), &[]),
        (
            json!({"messages": [{"role": "user", "content": text}]}),
            &model.encode_chat(Chat::default().push("user", text)).unwrap(),
        ),
    ] {
        let body = tokenize(request.clone());
        assert_eq!(body["tokens"], json!(due), "{request}");
        assert_eq!([&body["count"], &body["max_model_len"]], [due.len(), 512]);
    }
    let body = tokenize(json!({"prompt": text, "with_pieces": true, "return_token_strs": true}));
    assert_eq!(body["tokens"][0], json!({"id": 1, "piece": "<s>"}));
    assert_eq!(body["tokens"][whole.len() - 1]["piece"], json!([0xad]));
    assert_eq!(body["token_strs"][0], "<s>");

    let body = client.post("/detokenize", &json!({"tokens": whole})).json(200);
    assert_eq!(body["content"], body["prompt"]);
    assert_eq!(body["content"].as_str().unwrap().replace(' ', ""), format!("<s>{text}"));
    client.post("/detokenize", &json!({"tokens": [99_999]})).json(400);
    client.post("/tokenize", &json!({})).json(400);
    client.post("/tokenize", &json!({"content": "fog ".repeat(200_000)})).json(400);
    let info = client.get("/tokenizer_info").json(200);
    assert!(info["eos_token"] == "</s>" && info["chat_template"].is_string(), "{info}");
    assert_eq!(client.get("/models").json(200)["data"][0]["max_model_len"], 512);
}

#[test]
fn every_new_route_needs_the_key() {
    let (client, _process) = spawn("qwen3 --context 64 --sequences 1 --api-key sesame", &[]);
    for route in
        "tokenize detokenize infill completion completions chat/completions embeddings responses"
            .split(' ')
    {
        client.post(&format!("/{route}"), &json!({})).json(401);
    }
    assert_eq!(["/models", "/tokenizer_info"].map(|route| client.get(route).status), [401; 2]);
}
