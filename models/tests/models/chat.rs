use serde_json::json;
use strata_models::{Chat, ChatTemplate, Checkpoint, Reasoning, Result, Settings};

use crate::support::*;

fn render(source: &str, chat: &Chat) -> Result<String> {
    ChatTemplate::new("test.jinja", source).render(chat)
}

#[test]
fn templates_render_as_in_transformers() {
    let recorded = read_json(fixture("templates/rendered.json"));
    let (chat, cases) = (chat_of(&recorded), recorded["cases"].as_array().unwrap());
    let differences = cases.iter().filter_map(|case| {
        let found = render(case["source"].as_str().unwrap(), &chat).map_err(|e| e.to_string());
        (found.as_deref().ok() != case["text"].as_str()).then(|| format!("{case}\n  {found:?}\n"))
    });
    assert!(!cases.is_empty());
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn a_tool_call_is_accepted_as_clients_send_it_back() {
    let recorded = read_json(fixture("qwen3/prompts.json"))["chats"][2].clone();
    let mut chat = chat_of(&recorded);
    chat.messages[1]["content"] = json!(null);
    let arguments = &mut chat.messages[1]["tool_calls"][0]["function"]["arguments"];
    *arguments = arguments.to_string().into();
    assert_eq!(open("qwen3").chat_template().unwrap().render(&chat).unwrap(), recorded["text"]);
}

#[test]
fn reasoning_sets_the_variables_that_templates_read() {
    let source = "{{ enable_thinking }} {{ reasoning_effort }}";
    let with = |reasoning| render(source, &Chat { reasoning, ..Chat::default() }).unwrap();
    assert_eq!(with(None), " ");
    assert_eq!(with(Some(Reasoning::Off)), "False low");
    assert_eq!(with(Some("high".parse().unwrap())), "True high");
    assert_refused("hihg".parse::<Reasoning>(), &["did you mean `high`"]);
}

#[test]
fn templates_are_chosen_by_name_and_can_be_replaced() {
    let named = json!({"chat_template": [
        {"name": "tool_use", "template": "tools{{ eos_token }}"},
        {"name": "default", "template": "plain"},
    ]});
    let copy = Copy::of("qwen3").with("tokenizer_config.json", named);
    let with_tools = Chat { tools: vec![json!({})], ..Chat::default() };
    let text = |model: Result<Checkpoint>, chat| {
        model.unwrap().chat_template().unwrap().render(chat).unwrap()
    };
    let plain = Chat::default();
    assert_eq!(text(copy.open(), &plain), "plain");
    assert_eq!(text(copy.open(), &with_tools), "tools<|im_end|>");

    let copy = copy.edit("chat_template.jinja", |file| file.extend(b"file"));
    assert_eq!(text(copy.open(), &with_tools), "file");

    let copy = copy.edit("own.jinja", |file| file.extend(b"own{{ eos_token }}"));
    let toml = "[model]\nweights = '.'\nchat_template = 'own.jinja'";
    let settings = Settings::parse(toml, &copy.path("model.toml")).unwrap();
    assert_eq!(text(Checkpoint::open(&settings.model, |_| {}), &plain), "own<|im_end|>");
}

#[test]
fn a_faulty_or_endless_template_is_stopped_with_its_place() {
    let long = "range(99999)";
    for (source, cause) in [
        (
            "\n{{ raise_exception('Roles must alternate') }}".to_owned(),
            "line 2: Roles must alternate",
        ),
        ("{% if %}".to_owned(), "syntax error"),
        ("{{ strftime_now('%Q') }}".to_owned(), "not a date format"),
        ("{% include 'config.json' %}".to_owned(), "not found"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion"),
        (
            format!("{{% for a in {long} %}}{{% for b in {long} %}}{{% endfor %}}{{% endfor %}}"),
            "steps",
        ),
        (format!("{{% for a in {long} %}}{}{{% endfor %}}", "x".repeat(1000)), "64 MiB"),
        ("x".repeat(2 << 20), "1 MiB"),
    ] {
        assert_refused(render(&source, &Chat::default()), &["test.jinja", cause]);
    }
}

#[test]
fn a_faulty_template_leaves_raw_prompts_usable() {
    let model =
        Copy::of("llama").edit("chat_template.jinja", |file| file.extend(b"{%")).open().unwrap();
    assert_eq!(model.encode("sea").unwrap(), open("llama").encode("sea").unwrap());
    assert_refused(model.encode_chat(&Chat::default()), &["chat_template.jinja", "syntax error"]);
}
