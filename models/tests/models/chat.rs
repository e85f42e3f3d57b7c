use serde_json::json;
use strata_models::{Chat, ChatTemplate, Checkpoint, Reasoning, Result, Settings};

use crate::support::*;

fn render(source: &str, chat: &Chat) -> Result<String> {
    ChatTemplate::new("test.jinja", source).render(chat)
}

#[test]
fn templates_render_as_in_transformers() {
    let recorded = read_json(fixture("templates/rendered.json"));
    let chat = chat_of(&recorded);
    let cases = recorded["cases"].as_array().unwrap();
    let differences = cases.iter().filter_map(|case| {
        let found = render(case["source"].as_str().unwrap(), &chat).map_err(|e| e.to_string());
        (found.as_deref().ok() != case["text"].as_str()).then(|| format!("{case}\n  {found:?}\n"))
    });
    assert!(!cases.is_empty());
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn every_filter_and_test_gives_what_jinja2_gives() {
    let mut recorded = read_json(fixture("jinja2/filters.json"));
    let recorded = recorded.as_object_mut().unwrap();
    let inputs = recorded.remove("inputs").unwrap();
    assert!(!recorded.is_empty());
    let mut differences = String::new();
    for (source, results) in recorded {
        let template = ChatTemplate::new("test.jinja", source);
        for (index, expected) in results.as_array().unwrap().iter().enumerate() {
            let mut chat = Chat::default();
            chat.variables.extend(inputs.get(index).map(|input| ("x".into(), input.clone())));
            // Where Jinja2 fails, anything but a panic will do.
            let found = template.render(&chat).map_err(|error| error.to_string());
            if expected.is_string() && found.as_deref().ok() != expected.as_str() {
                differences +=
                    &format!("{source} of {}: {found:?}, not {expected}\n", inputs[index]);
            }
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_accepts() {
    for (known, expected) in [
        ("['xhigh', 'medium', 'low']", ["low", "low", "medium", "xhigh"]),
        ("['no_think', 'low', 'high']", ["no_think", "low", "high", "high"]),
        ("['minimal', 'medium', 'max']", ["minimal", "minimal", "medium", "max"]),
        ("[0.5]", [""; 4]),
    ] {
        let source = "{% if reasoning_effort is defined and reasoning_effort not in KNOWN %}\
            {{ raise_exception('Unknown') }}{% endif %}{{ reasoning_effort }}";
        let source = source.replace("KNOWN", known);
        let with = |level| render(&source, &Chat { reasoning: Some(level), ..Chat::default() });
        let levels = [Reasoning::Off, Reasoning::Low, Reasoning::Medium, Reasoning::High];
        assert_eq!(levels.map(|level| with(level).unwrap()), expected);
    }
}

#[test]
fn a_template_that_is_too_deep_or_too_large_is_refused() {
    let chain = |link: &str| format!("{{{{ x{} }}}}", link.repeat(20_000));
    let prefixed = |prefix: &str| format!("{{{{ {}x }}}}", prefix.repeat(20_000));
    let repeated = |start: &str, step: &str| {
        let head = format!("{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}");
        format!("{head}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x ~ '' }}}}")
    };
    let long = "'x' * 1000000";
    let expressions = [" + x", " ~ x", " or x", "|trim", ".a", "[0]", "()", " if x else x"];
    let expressions = expressions.map(chain).into_iter().chain(["not ", "-", "("].map(prefixed));
    for (source, cause) in expressions.map(|source| (source, "line 1: an expression")).chain([
        (format!("{{% set {}x = 1 %}}", "(".repeat(20_000)), "an expression"),
        (format!("{{% if x %}}{}{{% endif %}}", "{% elif x %}".repeat(20_000)), "2000 `elif`"),
        ("{% if x %}".repeat(20_000), "recursion"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(), "recursion"),
        (repeated("0", "[ns.x]"), "256 levels"),
        (repeated("0", "{'a': ns.x}"), "256 levels"),
        (repeated("0", "[ns]"), "a namespace cannot"),
        (repeated(long, "[ns.x, ns.x]"), "64 MiB"),
        (
            format!("{{% macro f(x) %}}{{{{ f([x, x]) }}}}{{% endmacro %}}{{{{ f({long}) }}}}"),
            "64 MiB",
        ),
        (format!("{{{{ [{long}] * 99999 }}}}"), "64 MiB"),
        (format!("{{{{ range(99999)|join({long}) }}}}"), "64 MiB"),
        ("{{ 'x'|map(*['map'] * 99999) }}".into(), "32 arguments"),
        ("{{ 'x'|center(10 ** 12) }}".into(), "64 MiB"),
        ("{{ 'x'|indent(10 ** 12) }}".into(), "64 MiB"),
    ]) {
        assert_refused(render(&source, &Chat::default()), &["test.jinja", cause]);
    }
}

#[test]
fn a_template_within_the_limits_renders_on_a_small_stack() {
    let sum = format!("{{% set x = 1 %}}{{{{ x{} }}}}", " + x".repeat(490));
    let table = format!("{{{{ [{}]|length }}}}", "1 + 1, ".repeat(5000));
    let branches = format!("{{% if x %}}{}{{% else %}}a{{% endif %}}", "{% elif x %}".repeat(2000));
    let slices = "{% set ns = namespace(x=[1]) %}{% for _ in range(50000) %}\
        {% set ns.x = ns.x[0:] %}{% endfor %}{{ ns.x }}";
    let run =
        move || [&*sum, &table, &branches, slices].map(|x| render(x, &Chat::default()).unwrap());
    let thread = std::thread::Builder::new().stack_size(128 << 10).spawn(run).unwrap();
    assert_eq!(thread.join().unwrap(), ["491", "5000", "a", "[1]"]);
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
