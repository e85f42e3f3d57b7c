//! Rewrites `tools` and `tool_choice` in the form that `/v1/chat/completions` takes.
//!
//! Tools may come in a namespace here. Chat templates know no namespaces, so the model sees such a
//! tool as `NAMESPACE__NAME`, and its calls are taken apart again.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::serve::error::{ApiError, Result};
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{self, MAX_TOOLS};

/// The namespace of the tools that have none.
const DEFAULT_NAMESPACE: &str = "functions";
/// The most bytes in a namespace's name, which is copied for each of its tools.
const MAX_NAMESPACE_BYTES: usize = 128;

/// A tool as the client knows it.
#[derive(Clone)]
pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The client's tools, by the names that the model sees.
#[derive(Default)]
pub struct ClientTools(HashMap<String, ClientTool>);

impl ClientTools {
    /// Rewrites the request's tools, and adds to them those that its input has `loaded`.
    pub fn rewrite(fields: &mut JsonFields, loaded: &[Value]) -> Result<Self> {
        fields.check_len("tools", MAX_TOOLS)?;
        let listed: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        let count = |tool: &Value| tool["tools"].as_array().map_or(1, Vec::len);
        limits::check("tools", listed.iter().chain(loaded).map(count).sum(), MAX_TOOLS, "tools")?;
        for (index, tool) in listed.iter().enumerate() {
            let path = format!("tools[{index}]");
            check_fields(&path, tool)?;
            let members = tool["tools"].as_array().filter(|_| tool["type"] == "namespace");
            for (index, member) in members.into_iter().flatten().enumerate() {
                check_fields(&format!("{path}.tools[{index}]"), member)?;
            }
        }
        let mut known = Self::default();
        let mut tools = Vec::new();
        for tool in listed.iter().chain(loaded) {
            if tool["type"] != "namespace" {
                tools.push(known.add(tool.clone(), None));
                continue;
            }
            let namespace = tool["name"].as_str();
            let bytes = namespace.map_or(0, str::len);
            limits::check("tools", bytes, MAX_NAMESPACE_BYTES, "bytes in a namespace's name")?;
            tools.extend(members(tool).into_iter().map(|member| known.add(member, namespace)));
        }
        fields.values.insert("tools".into(), tools.into());
        if let Some(choice) = fields.values.get_mut("tool_choice") {
            rewrite_choice(choice);
        }
        Ok(known)
    }

    /// Returns the tool that the model has called. It may be one that was never offered.
    pub fn called(&self, name: &str) -> ClientTool {
        let unknown = || ClientTool { name: name.into(), namespace: None, is_custom: false };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }

    /// Records a tool, and returns it in chat's form.
    fn add(&mut self, tool: Value, namespace: Option<&str>) -> Value {
        if let Some(name) = own_name(&tool) {
            let known = ClientTool {
                name: name.into(),
                namespace: namespace.map(String::from),
                is_custom: tool["type"] == "custom",
            };
            self.0.insert(qualified_name(namespace, name), known);
        }
        in_chat_form(tool, namespace)
    }
}

/// Refuses a tool without a type, or a function without a name. One in chat's form is let through.
fn check_fields(path: &str, tool: &Value) -> Result<()> {
    if !tool.is_object() {
        Err(ApiError::invalid(path, "expected an object"))
    } else if tool["function"].is_object() {
        Ok(())
    } else if !tool["type"].is_string() {
        Err(ApiError::invalid(format!("{path}.type"), r#"expected a type, such as "function""#))
    } else if tool["type"] == "function" && !tool["name"].is_string() {
        Err(ApiError::invalid(format!("{path}.name"), "expected the function's name"))
    } else {
        Ok(())
    }
}

/// Returns the name under which the model sees a tool.
pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | DEFAULT_NAMESPACE) => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches("__")),
    }
}

/// Returns the tools of a namespace. The first carries the namespace's description, so that the
/// model reads it once.
fn members(namespace: &Value) -> Vec<Value> {
    let mut members = namespace["tools"].as_array().cloned().unwrap_or_default();
    if let Some(shared) = namespace["description"].as_str()
        && let Some(first @ Value::Object(_)) = members.first_mut()
    {
        let own = first["description"].as_str().unwrap_or_default();
        first["description"] = format!("{shared}\n\n{own}").trim().into();
    }
    members
}

/// Returns the name of a function or a custom tool, and `None` for a provider's tool.
fn own_name(tool: &Value) -> Option<&str> {
    tool["name"].as_str().filter(|_| tool["type"] == "function" || tool["type"] == "custom")
}

/// Rewrites a tool, or the mention of one in `tool_choice`. What is neither a function nor a custom
/// tool stays as it is, for chat's reader to leave out or refuse.
fn in_chat_form(mut tool: Value, namespace: Option<&str>) -> Value {
    let Some(name) = own_name(&tool).map(|name| qualified_name(namespace, name)) else {
        return tool;
    };
    if tool["type"] == "custom" {
        tool["name"] = name.into();
        return tool;
    }
    let mut function = json!({"name": name});
    for key in ["description", "parameters"] {
        if !tool[key].is_null() {
            function[key] = tool[key].take();
        }
    }
    if tool["strict"] == true {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

fn rewrite_choice(choice: &mut Value) {
    let rewrite = |mention: &Value| in_chat_form(mention.clone(), mention["namespace"].as_str());
    *choice = match choice["tools"].as_array() {
        Some(allowed) if choice["type"] == "allowed_tools" => {
            let tools: Value = allowed.iter().map(rewrite).collect();
            json!({"allowed_tools": {"mode": choice["mode"], "tools": tools}})
        }
        _ => rewrite(choice),
    };
}
