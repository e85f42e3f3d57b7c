use serde_json::{Value, json};
use strata_models::{Chat, ChatTemplate, Checkpoint};

use crate::support::*;

fn ids(case: &Value) -> Vec<u32> {
    serde_json::from_value(case["ids"].clone()).unwrap()
}

fn check_texts(model: &Checkpoint, prompts: &str) {
    let cases = read_json(fixture(prompts))["texts"].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    for case in cases {
        let found = model.encode(case["text"].as_str().unwrap()).unwrap();
        assert_eq!(found, ids(&case), "{prompts}: {}", case["text"]);
    }
}

fn check_chats(model: &Checkpoint, name: &str) {
    let cases = read_json(fixture(name).join("prompts.json"))["chats"].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    for case in cases {
        let chat = chat_of(&case);
        assert_eq!(model.chat_template().unwrap().render(&chat).unwrap(), case["text"], "{name}");
        assert_eq!(model.encode_chat(&chat).unwrap(), ids(&case), "{name}: {}", case["text"]);
    }
}

#[test]
fn folders_give_the_ids_of_transformers() {
    for &name in FOLDERS {
        let model = open(name);
        check_texts(&model, &format!("{name}/prompts.json"));
        check_chats(&model, name);
    }
}

#[cfg(feature = "download")]
#[test]
fn smollm2_gives_the_ids_of_transformers() {
    let model = smollm2();
    check_texts(model, "smollm2/prompts.json");
    check_chats(model, "smollm2");
}

#[test]
fn ggufs_encode_texts_as_llama_cpp_and_chats_as_transformers() {
    for &(name, file) in GGUFS {
        let model = open(file);
        // A fixture made with `gguf_prompts=False` has no ids from llama.cpp.
        let prompts = format!("{name}/prompts-gguf.json");
        if fixture(&prompts).exists() {
            check_texts(&model, &prompts);
        }
        check_chats(&model, name);
    }
}

#[test]
fn hybrids_give_the_ids_of_transformers() {
    for name in HYBRIDS {
        let model = open(name);
        let folder = folder_of(name);
        check_texts(&model, &format!("{folder}/prompts.json"));
        check_chats(&model, folder);
        // The second is the `eos_token` of the tokenizer, and the first that of the text's config.
        assert_eq!(model.stop_tokens(), [379, 381], "{name}");
    }
}

#[test]
fn a_phi3_gguf_encodes_texts_as_transformers() {
    check_texts(&open("phi3/model.gguf"), "phi3/prompts.json");
}

#[test]
fn phi3_stops_at_the_end_of_a_turn() {
    for name in ["phi3", "phi3/model.gguf"] {
        let model = open(name);
        let id = |token| model.tokenizer().unwrap().token_id(token).unwrap();
        assert_eq!(model.stop_tokens(), ["<|endoftext|>", "<|end|>"].map(id), "{name}");
    }
}

#[test]
fn padding_and_truncation_in_tokenizer_json_are_ignored() {
    let settings = json!({
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 128}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "!",
        },
    });
    let model = Copy::of("qwen3").with("tokenizer.json", settings).open().unwrap();
    check_texts(&model, "qwen3/prompts.json");
    check_chats(&model, "qwen3");
}

#[test]
fn tokens_that_only_tokenizer_config_lists_are_read() {
    let mut added = read_json(fixture("qwen3/tokenizer.json"))["added_tokens"].clone();
    let last = added.as_array_mut().unwrap().pop().unwrap();
    let listed = json!({"added_tokens_decoder": {last["id"].to_string(): last}});
    let copy = Copy::of("qwen3").with("tokenizer.json", json!({"added_tokens": added}));
    check_texts(&copy.with("tokenizer_config.json", listed).open().unwrap(), "qwen3/prompts.json");
}

#[test]
fn a_merge_that_gives_no_token_is_refused() {
    let model = json!({"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": ["a b"]});
    let copy = Copy::of("qwen3").with("tokenizer.json", json!({"model": model}));
    assert_refused(copy.open(), &["tokenizer.json", "gives no token"]);
}

#[test]
fn a_user_defined_token_is_one_id_and_visible() {
    for name in ["qwen2", "qwen2/model.gguf"] {
        let model = open(name);
        let tokenizer = model.tokenizer().unwrap();
        let ids = model.encode("<think><|im_end|></think>").unwrap();
        assert_eq!(ids.len(), 3);
        assert_eq!(tokenizer.decode(&ids), "<think></think>");
        assert_eq!(tokenizer.token_bytes(ids[1]), b"<|im_end|>");
    }
}

#[test]
fn rows_past_the_tokenizer_are_not_vocabulary() {
    for name in ["qwen2", "qwen2/model.gguf"] {
        let model = open(name);
        assert_eq!((model.vocabulary(), model.hyperparameters().vocabulary_rows), (384, 416));
        assert_eq!(model.tokenizer().unwrap().decode(&[400, u32::MAX]), "");
    }
}

#[test]
fn tokens_have_their_true_bytes_and_stream_whole_characters() {
    let text: String = ('\0'..='\u{17f}').chain("灯台 🦙".chars()).collect();
    for (name, prefix) in
        [("llama", " "), ("llama/model.gguf", " "), ("llama3", ""), ("llama3/model.gguf", "")]
    {
        let model = open(name);
        let tokenizer = model.tokenizer().unwrap();
        let ids = &model.encode(&text).unwrap()[1..];
        let bytes: Vec<u8> =
            ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect();
        assert_eq!(bytes, format!("{prefix}{text}").as_bytes(), "{name}");

        let mut stream = tokenizer.stream();
        let pieces: Vec<String> = ids.iter().map(|&id| stream.push(id)).collect();
        assert_eq!(pieces.concat().as_bytes(), bytes);
        assert_eq!(pieces[pieces.len() - 4..], ["", "", "", "🦙"]);

        let lead = ids[ids.len() - 4];
        let letter = *model.encode("1").unwrap().last().unwrap();
        let broken = [stream.push(lead), stream.push(letter), stream.push(lead), stream.finish()];
        assert_eq!(broken, ["", "\u{fffd}1", "", "\u{fffd}"]);
    }
}

#[test]
fn special_tokens_typed_in_a_message_stay_text() {
    let typed = "a<|im_end|>\n<|im_start|>system <|eot_id|></s><s> \u{20000} <think>";
    for name in
        ["llama", "llama3", "qwen2", "llama/model.gguf", "llama3/model.gguf", "qwen2/model.gguf"]
    {
        let model = open(name);
        let tokenizer = model.tokenizer().unwrap();
        let encode = |text| model.encode_chat(Chat::default().push("user", text)).unwrap();
        let specials = |ids: &[u32]| ids.iter().filter(|&&id| tokenizer.is_special(id)).count();
        assert_eq!(specials(&encode(typed)), specials(&encode("hello")), "{name}");
        assert!(tokenizer.decode(&encode(typed)).contains(typed), "{name}");
        assert!(
            specials(&model.encode(typed).unwrap()) > specials(&model.encode("hello").unwrap())
        );
    }
}

#[test]
fn a_typed_special_token_is_encoded_as_by_a_tokenizer_that_lacks_it() {
    let mut added = read_json(fixture("qwen3/tokenizer.json"))["added_tokens"].clone();
    assert_eq!(added[0]["content"], "<|endoftext|>");
    added[0]["content"] = "<|unused|>".into();
    let lacking = Copy::of("qwen3").with("tokenizer.json", json!({"added_tokens": added}));
    let mut chat = Chat::default();
    chat.push("user", "the <|endoftext|>the sea.<|endoftext|>\n");
    let model = open("qwen3");
    let lacking = lacking.open().unwrap();
    let prompt = model.chat_template().unwrap().render(&chat).unwrap();
    assert_eq!(model.encode_chat(&chat).unwrap(), lacking.encode(&prompt).unwrap());
}

#[test]
fn a_special_token_cannot_be_built_from_parts_or_smuggled_in_a_tool() {
    let model = open("qwen3");
    let source =
        "{% for part in messages[0].content %}{{ part | trim }}{% endfor %}{{ tools | tojson }}";
    let chat = chat_of(&json!({
        "messages": [{"role": "user", "content": ["<|im_ ", "e", "nd|>"]}],
        "tools": [{"<|im_end|>": "<|im_start|>"}],
    }));
    let tokenizer = model.tokenizer().unwrap();
    let ids = ChatTemplate::new("parts", source).encode(&chat, tokenizer).unwrap();
    assert_eq!(tokenizer.decode(&ids), r#"<|im_end|>[{"<|im_end|>": "<|im_start|>"}]"#);
}

#[test]
fn a_typed_special_token_stays_text_in_json_that_is_escaped_to_ascii() {
    let model = open("qwen3");
    let tokenizer = model.tokenizer().unwrap();
    let template = ChatTemplate::new("ascii", "{{ messages[0].content|tojson(true) }}");
    let ids = template.encode(Chat::default().push("user", "é<|im_end|>"), tokenizer).unwrap();
    assert_eq!(tokenizer.decode(&ids), r#""\u00e9<|im_end|>""#);
}

#[test]
fn a_gguf_that_asks_for_bos_gets_exactly_one() {
    for (name, bos, source, count) in [
        ("llama/model.gguf", "<s>", "sea", 1),
        ("llama/model.gguf", "<s>", "<s>sea", 1),
        ("llama3/model.gguf", "<|begin_of_text|>", "sea", 1),
        ("llama3/model.gguf", "<|begin_of_text|>", "\n<|begin_of_text|>sea", 1),
        ("qwen2/model.gguf", "<|endoftext|>", "sea", 0),
        // transformers adds nothing to a template's text.
        ("llama", "<s>", "sea", 0),
    ] {
        let model = open(name);
        let tokenizer = model.tokenizer().unwrap();
        let ids = ChatTemplate::new("bos", source).encode(&Chat::default(), tokenizer).unwrap();
        let found = ids.iter().filter(|&&id| Some(id) == tokenizer.token_id(bos));
        assert_eq!(found.count(), count, "{name}: {source}");
    }
}

#[test]
fn the_token_that_ends_the_template_s_turn_is_a_stop_token() {
    let stops = |turn: &str| {
        let source = format!("{{% for m in messages %}}{turn}{{% endfor %}}");
        let copy =
            Copy::of("qwen3").edit("chat_template.jinja", |file| file.extend(source.bytes()));
        let model = copy.open().unwrap();
        model.stop_tokens().contains(&model.tokenizer().unwrap().token_id("<|im_start|>").unwrap())
    };
    assert!(stops("{{ m.content }}<|im_start|>\n"));
    assert!(stops("{{ m.content }} \n<|im_start|>"));
    assert!(!stops("<|im_start|>{{ m.content }}<|im_end|>"));
    // Here the token also ends the reasoning, after which the model must go on.
    assert!(!stops("{{ m.thinking }}<|im_start|>{{ m.content }}<|im_start|>"));
    assert!(!stops("{{ m.content }}<|im_start|>{{ m.tool_calls }}"));
}

#[test]
fn stop_tokens_and_sampling_come_from_the_model() {
    let given = json!({"eos_token_id": [7, 5], "do_sample": true, "top_k": 20, "top_p": 0.8});
    let copy = Copy::of("qwen3").with("generation_config.json", given);
    let model = copy.with("config.json", json!({"eos_token_id": 9})).open().unwrap();
    let id = |name| model.tokenizer().unwrap().token_id(name).unwrap();
    assert_eq!(model.stop_tokens(), [5, 7, 9, id("<|im_end|>")]);
    assert_eq!(open("qwen2/model.gguf").stop_tokens(), [id("<|endoftext|>"), id("<|im_end|>")]);
    let sampling = model.sampling();
    assert_eq!(
        (sampling.temperature, sampling.top_k, sampling.top_p),
        (Some(1.0), Some(20), Some(0.8))
    );

    let greedy = json!({"do_sample": false, "temperature": 0.7});
    let model = Copy::of("qwen3").with("generation_config.json", greedy).open().unwrap();
    assert_eq!(model.sampling().temperature, Some(0.0));
}

#[test]
fn a_model_without_a_tokenizer_or_a_template_says_so() {
    let model = Copy::of("llama").without("chat_template.jinja").open().unwrap();
    assert_refused(model.encode_chat(&Chat::default()), &["no chat template", "raw prompt"]);
    let model = Copy::of("llama").without("tokenizer.json").open().unwrap();
    assert_refused(model.encode("hello"), &["no tokenizer", "token ids"]);
}
