//! Conversations that a strict template would refuse or cut short.

use serde_json::{Value, json};
use strata_models::{ChatFormat, ChatTemplate, Result};

use crate::support::*;

/// Shows each message on a line. The comment makes it a template with its own form of call.
const LINES: &str = r#"{# <tool_call> "arguments" #}{% for m in messages %}
{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}({{ c.function.arguments }}){% endfor +%}
{% endfor %}"#;

fn prompt(source: &str, messages: Value, tools: Value) -> Result<String> {
    static MODEL: std::sync::OnceLock<strata_models::Checkpoint> = std::sync::OnceLock::new();
    let tokenizer = MODEL.get_or_init(|| open("qwen3")).tokenizer().unwrap();
    let chat_format = ChatFormat::new(&ChatTemplate::new("test.jinja", source), tokenizer);
    let chat_prompt =
        chat_format.prompt(chat_of(&json!({"messages": messages, "tools": tools})))?;
    Ok(tokenizer.decode(&chat_prompt.tokens))
}

/// Returns the prompt of a template that refuses any message `m` for which `fault` is true.
fn strictly(fault: &str, messages: Value) -> Result<String> {
    let check =
        "{% for m in messages %}{% if FAULT %}{{ raise_exception('No') }}{% endif %}{% endfor %}";
    prompt(&(check.replace("FAULT", fault) + LINES), messages, json!([]))
}

fn says(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calls(arguments: &str) -> Value {
    let call = json!({"id": "a", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": "", "tool_calls": [call]})
}

fn tool(parameters: Value) -> Value {
    json!([{"type": "function", "function": {"name": "zoom", "parameters": parameters}}])
}

#[test]
fn a_later_system_message_does_not_erase_the_first_or_the_tools() {
    let keeps_last = "{{ (messages|selectattr('role', 'eq', 'system')|list|last).content }}\
        {% for m in messages if m.role != 'system' %}|{{ m.content }}{% endfor %}";
    let messages = json!([says("system", "Rule."), says("user", "Hi."), says("system", "Noon.")]);
    let found = prompt(keeps_last, messages.clone(), tool(Value::Null)).unwrap();
    assert!(found.starts_with("Rule.") && found.contains("zoom"), "{found}");
    assert!(found.ends_with("|Hi.\n\nNoon."), "{found}");
    assert_eq!(strictly("false", messages).unwrap(), "system: Rule.\nuser: Hi.\nsystem: Noon.\n");
}

#[test]
fn a_history_is_repaired_only_as_far_as_its_template_needs() {
    let no_user = "not messages|selectattr('role', 'eq', 'user')|list";
    let stray = "m.role == 'tool' and not (loop.previtem and loop.previtem.tool_calls)";
    let same_role = "m.role != loop.cycle('user', 'assistant')";
    let result = says("tool", "r");
    for (fault, messages, expected) in [
        (
            no_user,
            json!([says("system", "s"), calls("{}"), result]),
            "system: s\nuser: Continue.\nassistant: ({})\ntool: r\n",
        ),
        (no_user, json!([says("system", "s")]), "system: s\nuser: Continue.\n"),
        ("false", json!([calls("{}"), result]), "assistant: ({})\ntool: r\n"),
        (
            stray,
            json!([says("user", "a"), result]),
            "user: a\nuser: <tool_response>\nr\n</tool_response>\n",
        ),
        (
            same_role,
            json!([says("assistant", "a"), says("assistant", "b"), says("user", "c")]),
            "user: Continue.\nassistant: a\n\nb\nuser: c\n",
        ),
        (
            "not m.content",
            json!([says("user", "a"), says("assistant", ""), says("user", "b")]),
            "user: a\n\nb\n",
        ),
        (
            "m.tool_calls and m.tool_calls[0].function.arguments is string",
            json!([says("user", "a"), calls("{\"cut"), result]),
            "user: a\nassistant: ({})\ntool: r\n",
        ),
        (
            "m.role == 'assistant' and m.reasoning_content is undefined",
            json!([says("user", "a"), says("assistant", "b"), says("user", "c")]),
            "user: a\nassistant: b\nuser: c\n",
        ),
        (
            "m.tool_calls and m.tool_calls[0].id|length != 9",
            json!([says("user", "a"), calls("{}"), result]),
            "user: a\nassistant: ({})\ntool: r\n",
        ),
        (
            "m.tool_calls",
            json!([says("user", "a"), calls("{}"), result]),
            "user: a\nassistant: <tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>\n\
             user: <tool_response>\nr\n</tool_response>\n",
        ),
        ("'<|im_end|>' in m.content", json!([says("user", "a<|im_end|>")]), "user: a<|im_end|>\n"),
    ] {
        assert_eq!(strictly(fault, messages).expect(fault), expected, "{fault}");
    }
    assert_refused(strictly("true", json!([result])), &["test.jinja", "No"]);
}

#[test]
fn a_template_that_puts_tools_in_the_first_message_finds_the_user_s_there() {
    let source = r#"{# <|start_header_id|> ipython "parameters" #}
        {{- messages|map(attribute='role')|join(' ') }}"#;
    let messages = json!([calls("{}"), says("tool", "r")]);
    assert_eq!(prompt(source, messages, tool(Value::Null)).unwrap(), "user assistant tool");
}

#[test]
fn a_schema_is_reshaped_for_a_template_that_adds_its_parts_to_strings() {
    let source = "{# <|channel|><|message|> #}{% for tool in tools or [] %}\
        {% for name, p in tool.function.parameters.properties.items() %}\
        {{ raise_exception('No') if 'null' in p.type }}\
        {{ name + p.get('description', '') + '=' + p.get('default', '') }};{% endfor %}{% endfor %}";
    let tools = tool(json!({"properties": {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "mode": {"enum": ["a", null], "default": null, "description": 5},
        "size": {"oneOf": [{"type": "array"}], "default": [2]},
        "note": {"type": ["string", "null"]},
        "any": true,
    }}));
    let found = prompt(source, json!([says("user", "Hi.")]), tools).unwrap();
    assert_eq!(found, "level=1;mode5=null;size=[2];note=;any=;");
}

#[test]
fn results_are_put_in_the_order_of_their_calls() {
    // A letter is an id. Each result's text is its place in the request.
    for (called, answered, expected) in [
        ("abc", "cab", "120"),
        ("abc", "cxa", "210"),
        ("abc", "ca", "10"),
        ("aba", "aba", "012"),
        ("ab", "yx", "01"),
    ] {
        let call = |id: char| json!({"id": id, "function": {"name": "f", "arguments": "{}"}});
        let calls: Value = called.chars().map(call).collect();
        let mut turn = vec![says("user", "a"), json!({"role": "assistant", "tool_calls": calls})];
        turn.extend(answered.char_indices().map(
            |(place, id)| json!({"role": "tool", "tool_call_id": id, "content": place.to_string()}),
        ));
        let found = strictly("false", [turn.clone(), turn].concat().into()).unwrap();
        let order: String = found.lines().filter_map(|line| line.strip_prefix("tool: ")).collect();
        assert_eq!(order, expected.repeat(2), "{called} {answered}");
    }
}

#[test]
fn a_call_has_null_content_only_where_that_saves_an_empty_turn() {
    let source = r#"{# <tool_call> "arguments" #}{% for m in messages %}
        {%- if m.tool_calls %}[call]{% endif %}TEXT{% endfor %}"#;
    let messages = json!([says("user", "a"), calls("{}"), says("tool", "r")]);
    for (text, expected) in [
        ("{% if m.content is not none %}[{{ m.content }}]{% endif %}", "[a][call][r]"),
        ("[{{ m.content }}]", "[a][call][][r]"),
        ("{{ '[' + m.content + ']' }}", "[a][call][][r]"),
    ] {
        let found = prompt(&source.replace("TEXT", text), messages.clone(), json!([]));
        assert_eq!(found.unwrap(), expected, "{text}");
    }
}
