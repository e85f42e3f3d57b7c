//! Fill-in-the-middle, llama.cpp's own routes, and the settings that its clients send.

use serde_json::{Value, from_value, json};

use super::http::*;
use crate::support::*;

/// The qwen3 fixture, with its five added tokens from id 379 on renamed. Like Qwen2.5-Coder's,
/// some of them do not count as special.
fn coder() -> tempfile::TempDir {
    let copy = copy_of("qwen3");
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        let path = copy.path().join(file);
        let text = std::fs::read_to_string(&path).unwrap();
        let text = text
            .replace("<|endoftext|>", "<|file_sep|>")
            .replace("<|im_start|>", "<|fim_prefix|>")
            .replace("<think>", "<|fim_suffix|>")
            .replace("</think>", "<|fim_middle|>");
        std::fs::write(path, text).unwrap();
    }
    copy
}

#[test]
fn the_middle_is_asked_for_in_the_model_s_own_tokens() {
    let folder = coder();
    let (client, _server) = host(model(folder.path(), &[], cpu()), |_| {});
    let greedy =
        json!({"temperature": 0, "max_tokens": 6, "ignore_eos": true, "cache_prompt": false});
    let ask = |route, more| client.post(route, &with(&greedy, more)).json(200);

    let gap = "<|fim_prefix|>def sea(<|fim_suffix|>):\n<|fim_middle|>";
    let written = ask(COMPLETIONS, json!({"prompt": gap, "logprobs": 1}));
    let filled = ask(COMPLETIONS, json!({"prompt": "def sea(", "suffix": "):\n", "logprobs": 1}));
    assert_eq!([&filled["choices"], &filled["usage"]], [&written["choices"], &written["usage"]]);

    // A marker in the code is text.
    let typed =
        json!({"prompt": "<|fim_middle|>", "suffix": "<|fim_prefix|>", "prompt_logprobs": 0});
    let entries = ask(COMPLETIONS, typed)["choices"][0]["prompt_logprobs"].to_string();
    assert_eq!(["\"380\"", "\"383\""].map(|id| entries.matches(id).count()), [0, 1]);

    let file = json!({"filename": "a.py", "text": "fog = 1\n"});
    let infill = json!({
        "input_prefix": "def ", "prompt": "sea(", "input_suffix": "):\n", "input_extra": [file],
        "n_probs": 1,
    });
    let prompt = format!("<|file_sep|>a.py\nfog = 1\n<|file_sep|>filename\n{gap}");
    let written = ask("/completion", json!({"prompt": prompt, "n_probs": 1}));
    let long = json!({"text": "fog ".repeat(600)});
    for (extra, is_truncated) in [(json!([file]), false), (json!([long, file]), true)] {
        let filled = ask("/infill", with(&infill, json!({"input_extra": extra})));
        assert_eq!(filled["completion_probabilities"].as_array().unwrap().len(), 6);
        for key in ["content", "tokens_evaluated", "completion_probabilities"] {
            assert_eq!(filled[key], written[key]);
        }
        assert_eq!(filled["truncated"], is_truncated);
    }
    let cut = ask("/infill", json!({"input_prefix": long["text"], "input_suffix": long["text"]}));
    assert!(cut["truncated"] == true && cut["tokens_evaluated"] == 506, "{cut}");
    let stream =
        client.post("/infill", &with(&with(&greedy, infill.clone()), json!({"stream": true})));
    assert_eq!(written["content"], stream.joined("/content"));
    assert_eq!(stream.events().last().unwrap()["stop_type"], "limit");
    let ends = json!({"ignore_eos": false, "logit_bias": [[382, 100]]});
    let ended = ask("/infill", with(&infill, ends));
    assert_eq!([&ended["content"], &ended["stop_type"]], ["", "eos"]);

    // As llama.vim does, one request only warms the cache for the next.
    let warming = json!({
        "input_prefix": "", "input_suffix": "", "input_extra": [{"text": "sea ".repeat(60), "time": [1]}],
        "n_predict": 0, "samplers": [], "t_max_prompt_ms": 1, "t_max_predict_ms": 1,
        "response_fields": [""],
    });
    assert_eq!(client.post("/infill", &warming).json(200), json!({}));
    let typing = json!({
        "prompt": "x", "n_predict": 4, "n_indent": 4, "top_k": 40, "top_p": 0.9, "cache_prompt": true,
        "samplers": ["top_k", "top_p", "infill"], "response_fields": ["content", "timings/cache_n"],
    });
    let body = client.post("/infill", &with(&warming, typing)).json(200);
    assert!(body["content"].is_string() && body["timings/cache_n"].as_u64() > Some(60), "{body}");
}

#[test]
fn a_model_without_the_tokens_says_so() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    let request = json!({"prompt": "a", "input_prefix": "a", "input_suffix": "b"});
    for (route, more) in [("/infill", json!({})), (COMPLETIONS, json!({"suffix": "b"}))] {
        let error = client.post(route, &with(&request, more)).json(400).to_string();
        assert!(error.contains("no FIM tokens"), "{error}");
    }
    client.post(COMPLETIONS, &json!({"prompt": "a", "suffix": ""})).json(200);

    let lines = json!({"prompt": "a", "grammar": r#"root ::= "a\n   b\n\t c\n d\n   e""#});
    for (n_indent, content) in
        [(0, "a\n   b\n\t c\n d\n   e"), (2, "a\n   b\n\t c\n "), (3, "a\n   b\n\t ")]
    {
        let body =
            client.post("/completion", &with(&lines, json!({"n_indent": n_indent}))).json(200);
        assert_eq!(body["content"], content);
    }
}

#[test]
fn the_settings_of_llama_cpp_s_clients_are_honoured() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    let plain = json!({
        "prompt": "The sea", "max_tokens": 40, "ignore_eos": true, "seed": 7, "temperature": 1,
        "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "return_token_ids": true,
    });
    let ask = |more: Value| -> Vec<u32> {
        let body = client.post(COMPLETIONS, &with(&plain, more)).json(200);
        from_value(body["choices"][0]["token_ids"].clone()).unwrap()
    };
    let usual = ask(json!({}));
    let stock = json!({
        "typical_p": 1, "tfs_z": 1, "top_a": 0, "top_n_sigma": 0, "min_keep": 0, "n_probs": 0,
        "xtc_probability": 0, "xtc_threshold": 0.1, "dynatemp_range": 0, "dynatemp_exponent": 1,
        "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "repeat_last_n": 64, "n_keep": 24,
        "dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 0,
        "dry_sequence_breakers": r#"["\n", ":"]"#, "grammar": "", "cache_prompt": true,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    });
    assert_eq!(ask(stock.clone()), usual);
    for change in [
        json!({"typical_p": 0.2}),
        json!({"top_n_sigma": 0.5}),
        json!({"xtc_probability": 1, "xtc_threshold": 0.001}),
        json!({"dynatemp_range": 0.9}),
        json!({"logit_bias": [[usual[0], false]]}),
    ] {
        assert_ne!(ask(change.clone()), usual, "{change}");
        assert_eq!(ask(with(&stock, change.clone())), ask(change));
    }
    let greedy = ask(json!({"temperature": 0}));
    assert_eq!(ask(json!({"top_k": 1, "samplers": "kt"})), greedy);
    assert_eq!(ask(json!({"top_k": 1, "samplers": ["temperature"]})), usual);

    let looping = json!({"temperature": 0, "logit_bias": {"70": 20}});
    for (more, loops) in [
        (json!({}), true),
        (json!({"dry_multiplier": 0.8}), false),
        (json!({"dry_multiplier": 0.8, "dry_sequence_breakers": ["g"]}), true),
        (json!({"dry_multiplier": 0.8, "dry_penalty_last_n": 3}), true),
        (json!({"dry_multiplier": 0.8, "samplers": ["penalties"]}), true),
        (json!({"frequency_penalty": 2}), false),
        (json!({"frequency_penalty": 2, "repeat_last_n": 1}), true),
    ] {
        assert_eq!(ask(with(&looping, more.clone())) == [70; 40], loops, "{more}");
    }
    for (key, value) in [
        ("dry_sequence_breakers", json!(vec!["a"; 65])),
        ("samplers", json!(vec!["top_k"; 33])),
        ("repeat_last_n", json!(-2)),
    ] {
        let body = client.post(COMPLETIONS, &with(&plain, json!({key: value}))).json(400);
        assert_eq!(body["error"]["param"], key);
    }
}
