//! The functions that a model may call, and what their schemas say of each parameter.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::error::{Error, Result, excerpt};

pub(super) const MAX_NAME_BYTES: usize = 128;
const MAX_TOOLS: usize = 2048;
/// References may form a cycle.
const MAX_NESTING: usize = 16;

/// A function that the model may call.
#[derive(Clone, Debug)]
pub(super) struct Tool {
    pub name: String,
    /// A JSON schema of an object.
    pub parameters: Value,
    /// Whether the schema binds even a call that the model chose to make.
    pub is_strict: bool,
}

impl Tool {
    /// Reads and checks a list of tools in OpenAI's form. Of those with one name, only the last
    /// stays in the list.
    pub fn read_all(tools: &mut Vec<Value>) -> Result<Vec<Self>> {
        if tools.len() > MAX_TOOLS {
            let problem = format!("there are {}, and the limit is {MAX_TOOLS}", tools.len());
            return Err(Error::invalid("tools", problem));
        }
        let mut known: Vec<Self> = Vec::new();
        for (index, written) in std::mem::take(tools).into_iter().enumerate() {
            let invalid = |problem| Error::invalid(format!("tools[{index}]"), problem);
            let tool = Self::read(&written["function"]).map_err(invalid)?;
            if let Some(earlier) = known.iter().position(|other| other.name == tool.name) {
                known.remove(earlier);
                tools.remove(earlier);
            }
            known.push(tool);
            tools.push(written);
        }
        Ok(known)
    }

    fn read(function: &Value) -> Result<Self, String> {
        let name = function["name"].as_str().ok_or("the function has no `name`")?;
        if !is_name(name) {
            return Err(format!(
                "the name `{}` must be 1 to {MAX_NAME_BYTES} letters, digits or any of _-.:/",
                excerpt(name)
            ));
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            schema @ Value::Object(_) => schema.clone(),
            _ => {
                return Err(format!(
                    "the parameters of `{name}` must be a JSON schema, which is an object"
                ));
            }
        };
        if !(parameters["type"].is_null() || parameters["type"] == "object") {
            return Err(format!(
                "the schema of the parameters of `{name}` must have the type `object`"
            ));
        }
        parameters["type"] = "object".into();
        Ok(Self { name: name.into(), parameters, is_strict: function["strict"] == true })
    }

    /// Returns the schema of a parameter, which is null for one that the tool does not list.
    pub fn parameter(&self, name: &str) -> &Value {
        self.resolve(&self.resolve(&self.parameters)["properties"][name])
    }

    /// Returns each parameter's name, and whether it is required.
    pub fn parameter_names(&self) -> Vec<(&str, bool)> {
        let schema = self.resolve(&self.parameters);
        let required = || items(&schema["required"]).filter_map(Value::as_str);
        let listed = schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
        let unlisted = required().filter(|name| schema["properties"].get(name).is_none());
        let required: HashSet<&str> = required().collect();
        let names = listed.map(String::as_str).chain(unlisted);
        names.map(|name| (name, required.contains(name))).collect()
    }

    /// Returns whether a parameter's schema allows values of the type that `value` has.
    pub fn allows_type_of(&self, parameter: &str, value: &Value) -> bool {
        let is_named = |name: &Value| match value {
            Value::Null => name == "null",
            Value::Bool(_) => name == "boolean",
            Value::Number(_) => name == "number" || name == "integer",
            Value::String(_) => name == "string",
            Value::Array(_) => name == "array",
            Value::Object(_) => name == "object",
        };
        let mut pending = vec![self.parameter(parameter)];
        // Options may refer to each other, so each is looked at once.
        let mut seen = HashSet::new();
        while let Some(schema) = pending.pop().map(|schema| self.resolve(schema)) {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            let options = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema.get(key));
            match (&schema["type"], options) {
                (Value::Null, Some(options)) => pending.extend(items(options)),
                (Value::Null, None) => return true,
                (names, _) if is_named(names) || items(names).any(is_named) => return true,
                _ => {}
            }
        }
        false
    }

    /// Returns this tool with only the names and types of its parameters.
    pub fn outline(&self) -> Self {
        let names = self.parameter_names();
        let schema = |name: &str| match self.parameter(name) {
            schema if is_text(schema) => json!({"type": "string"}),
            schema => json!({"type": schema["type"]}),
        };
        let mut parameters = json!({"type": "object"});
        if !names.is_empty() {
            let required = names.iter().filter(|(_, is_required)| *is_required);
            parameters["required"] = required.map(|(name, _)| *name).collect();
            parameters["properties"] =
                names.iter().map(|(name, _)| (*name, schema(name))).collect();
        }
        Self { name: self.name.clone(), parameters, is_strict: false }
    }

    /// Follows a schema's `$ref`s within the tool's parameters.
    fn resolve<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let target = |schema: &&'a Value| {
            self.parameters.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
        };
        std::iter::successors(Some(schema), target).take(MAX_NESTING).last().unwrap_or(schema)
    }
}

/// Returns the function that a model means by a name. One that is not among `tools` counts only
/// if markup shows that a call is meant, and then the client can tell the model of its mistake.
pub(super) fn called_name(written: &str, tools: &[Tool], is_marked: bool) -> Option<String> {
    let plain = written.trim().strip_prefix("functions.").unwrap_or(written.trim());
    let offered = [plain, written].into_iter().find(|x| tools.iter().any(|tool| tool.name == *x));
    offered.or((is_marked && is_name(plain)).then_some(plain)).map(String::from)
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_in_name)
}

pub(super) fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// Returns whether a schema takes strings alone. The XML form writes those without quotes.
pub(super) fn is_text(schema: &Value) -> bool {
    let are_strings = |options: &Vec<Value>| options.iter().all(Value::is_string);
    schema["type"] == "string"
        || schema["const"].is_string()
        || schema["enum"].as_array().is_some_and(are_strings)
}

/// Returns the items of a list, or none for any other value.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
