//! OpenAI's custom tools, which take free text. The model sees each as a function with one string
//! parameter, `input`, since that is the only kind of tool that chat templates know.

use std::collections::HashSet;

use serde_json::{Value, json};

/// Returns the name of a function or a custom tool, in `tools` or in `tool_choice`.
pub fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().or_else(|| definition(tool)?["name"].as_str())
}

/// Returns the fields of a custom tool. Some clients put them beside its `type`.
fn definition(tool: &Value) -> Option<&Value> {
    let is_custom = tool["type"] == "custom" && !tool["function"].is_object();
    is_custom.then(|| tool.get("custom").unwrap_or(tool))
}

/// Returns the names of the custom tools. Of several tools with one name, the last counts.
pub fn names(tools: &Value) -> HashSet<String> {
    let mut names = HashSet::new();
    for tool in tools.as_array().into_iter().flatten() {
        match name_of(tool) {
            Some(name) if definition(tool).is_some() => _ = names.insert(name.to_owned()),
            Some(name) => _ = names.remove(name),
            None => {}
        }
    }
    names
}

/// Returns the function that stands for a custom tool. Its grammar is shown, but not enforced.
pub fn as_function(tool: &Value) -> Option<Value> {
    let custom = definition(tool)?;
    let mut function = json!({"name": custom["name"].as_str()?});
    if let Some(description) = custom["description"].as_str() {
        function["description"] = description.into();
    }
    let mut input = json!({"type": "string"});
    let grammar = custom["format"].get("grammar").unwrap_or(&custom["format"]);
    if let Some(rules) = grammar["definition"].as_str() {
        input["description"] = format!("Text that follows this grammar:\n{rules}").into();
    }
    function["parameters"] =
        json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
    Some(json!({"type": "function", "function": function}))
}

/// Returns the text of a call from the arguments that the model wrote, whatever it named the only
/// one. A call that was cut short has none.
pub fn input(arguments: &str) -> String {
    let Ok(Value::Object(all)) = serde_json::from_str(arguments) else { return String::new() };
    match all.get("input").or(all.values().next().filter(|_| all.len() == 1)) {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None if all.is_empty() => String::new(),
        None => arguments.into(),
    }
}
