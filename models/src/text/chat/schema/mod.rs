//! Rewrites a JSON schema into one that llguidance compiles: only keywords that it enforces, and
//! only the definitions that are used.
//!
//! [`prepare`] walks the schema. [`references`] resolves each `$ref`, and a [`SchemaBudget`]
//! refuses a request whose schemas would take too long to compile.

mod limits;
mod references;

use serde_json::{Map, Value, json};

use super::tools::items;
use crate::error::{excerpt, suggestion};
pub(super) use limits::SchemaBudget;
use references::References;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
/// The keywords that restrict a value in a way that a grammar cannot.
const UNENFORCEABLE: [&str; 16] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// llguidance cannot compile a range that reaches from below this magnitude to beyond it.
const LEAST_WIDE_BOUND: f64 = 1e18;
/// llguidance holds numbers as `f64`, which rounds integers beyond this.
const MAX_EXACT_INTEGER: u64 = 1 << 53;
/// No reply has this many characters or items, so a greater maximum restricts nothing.
const MAX_USEFUL_COUNT: u64 = 1 << 24;

/// A result whose error is what is wrong with the schema.
type Result<T> = std::result::Result<T, String>;

/// Returns `schema`, a part of `document`, as a schema that stands alone. What cannot be enforced
/// is refused if `is_strict`, and is otherwise left out.
pub(super) fn prepare(
    schema: &Value,
    document: &Value,
    is_strict: bool,
    budget: &mut SchemaBudget,
) -> Result<Value> {
    let mut rewriter =
        Rewriter { references: References::new(document), is_strict, budget, depth: 0 };
    let mut root = rewriter.rewrite(schema, document, 1)?;
    let mut definitions = Vec::new();
    let mut depths = rewriter.depth;
    while let Some((target, base)) = rewriter.references.target(definitions.len()) {
        rewriter.depth = 0;
        definitions.push(rewriter.rewrite(target, base, 1)?);
        depths += rewriter.depth;
        limits::check_depths(depths)?;
    }
    references::refuse_loops(&definitions)?;
    budget.spend_on_merges(&root, &definitions)?;
    if !root.is_object() {
        root = json!({"allOf": [root]});
    }
    if !definitions.is_empty() {
        let numbered = definitions.into_iter().enumerate();
        root["$defs"] = numbered.map(|(index, schema)| (index.to_string(), schema)).collect();
    }
    Ok(root)
}

/// The state of the rewriting of one schema and its definitions.
struct Rewriter<'a, 'b> {
    references: References<'a>,
    is_strict: bool,
    budget: &'b mut SchemaBudget,
    /// The deepest level so far in the definition that is being rewritten.
    depth: usize,
}

impl<'a> Rewriter<'a, '_> {
    /// Returns `schema` with only the keywords that can be enforced. `base` is the schema that
    /// references start from.
    fn rewrite(&mut self, schema: &'a Value, base: &'a Value, level: usize) -> Result<Value> {
        self.budget.spend_on_schema(level)?;
        self.depth = self.depth.max(level);
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(schema.clone()),
            _ if self.is_strict => return Err("a schema must be an object or a boolean".into()),
            _ => return Ok(true.into()),
        };
        let base = if references::is_resource(schema) { schema } else { base };
        let mut kept = Map::new();
        for (key, value) in keywords.iter().filter(|(key, value)| restricts(key, value)) {
            self.budget.spend_on_keyword(key, value)?;
            match self.keyword(key, value, base, level + 1)? {
                Some(value) => _ = kept.insert(key.clone(), value),
                None if self.is_strict => return Err(fault(key, value)),
                None => {}
            }
        }
        split_wide_range(&mut kept, self.is_strict);
        Ok(kept.into())
    }

    /// Returns a keyword's new value, or `None` if it is malformed or cannot be enforced.
    fn keyword(
        &mut self,
        key: &str,
        value: &'a Value,
        base: &'a Value,
        level: usize,
    ) -> Result<Option<Value>> {
        Ok(Some(match (key, value) {
            ("$ref", Value::String(reference)) => match self.references.index(reference, base) {
                Some(index) => format!("#/$defs/{index}").into(),
                None => return Ok(None),
            },
            ("properties" | "patternProperties", Value::Object(schemas)) => {
                let entry = |(name, x): (&String, &'a Value)| -> Result<(String, Value)> {
                    Ok((name.clone(), self.rewrite(x, base, level)?))
                };
                schemas.iter().map(entry).collect::<Result<Map<_, _>>>()?.into()
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter().map(|x| self.rewrite(x, base, level)).collect::<Result<Value>>()?
            }
            ("items" | "additionalItems" | "additionalProperties", _) => {
                self.rewrite(value, base, level)?
            }
            // A strict pattern is left to the compiler, which says what is wrong with it.
            ("pattern", Value::String(pattern)) if self.is_strict || !has_assertion(pattern) => {
                value.clone()
            }
            _ if is_enforceable(key, value) => value.clone(),
            _ => return Ok(None),
        }))
    }
}

/// Says what is wrong with a keyword that is malformed or cannot be enforced.
fn fault(key: &str, value: &Value) -> String {
    let mut names = items(value).chain([value]).filter_map(Value::as_str);
    let cause = match key {
        "$ref" => ", which is not defined in this schema".into(),
        "type" => match names.find(|name| !TYPES.contains(name)).map(excerpt) {
            Some(name) => {
                format!(", but JSON Schema has no type `{name}`; {}", suggestion(&name, &TYPES))
            }
            None => ", but it must be the name of a type, or a list of such names".into(),
        },
        _ if UNENFORCEABLE.contains(&key) => ", and a grammar cannot check that keyword".into(),
        _ => String::new(),
    };
    format!("`{key}` is {}{cause}", excerpt(&value.to_string()))
}

/// Returns whether a keyword rules any value out. Annotations and unknown keywords do not.
fn restricts(key: &str, value: &Value) -> bool {
    const ENFORCEABLE: &str = "$ref allOf anyOf oneOf type enum format pattern minLength \
        multipleOf items prefixItems additionalItems minItems properties patternProperties \
        additionalProperties required minProperties";
    match key {
        "const" => true,
        _ if value.is_null() => false,
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        "maxLength" | "maxItems" | "maxProperties" => {
            value.as_f64().is_none_or(|most| most < MAX_USEFUL_COUNT as f64)
        }
        _ => ENFORCEABLE.split(' ').chain(BOUNDS).chain(UNENFORCEABLE).any(|known| known == key),
    }
}

/// Returns whether llguidance takes a keyword that holds no schema.
fn is_enforceable(key: &str, value: &Value) -> bool {
    let is_exact = |constant: &Value| {
        let magnitude = constant.as_u64().or(constant.as_i64().map(i64::unsigned_abs));
        magnitude.is_none_or(|magnitude| magnitude <= MAX_EXACT_INTEGER)
    };
    let is_type = |name: &Value| TYPES.iter().any(|known| name == known);
    match (key, value) {
        ("type", Value::Array(names)) => {
            (1..=TYPES.len()).contains(&names.len()) && names.iter().all(is_type)
        }
        ("type", _) => is_type(value),
        ("const", _) => is_exact(value),
        ("enum", Value::Array(options)) => !options.is_empty() && options.iter().all(is_exact),
        ("required", Value::Array(names)) => names.iter().all(Value::is_string),
        ("format", Value::String(_)) => true,
        ("minimum" | "maximum" | "multipleOf", Value::Number(_)) => true,
        ("exclusiveMinimum" | "exclusiveMaximum", Value::Number(_) | Value::Bool(_)) => true,
        ("minLength" | "minItems" | "minProperties", _) => value.is_u64(),
        ("maxLength" | "maxItems" | "maxProperties", _) => value.is_u64(),
        _ => false,
    }
}

/// Returns whether a pattern has a lookaround, a word boundary or a backreference.
fn has_assertion(pattern: &str) -> bool {
    let pattern = pattern.replace(r"\\", "").replace(r"\(", "");
    ["(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B", r"\1", r"\2", r"\k<"]
        .iter()
        .any(|assertion| pattern.contains(assertion))
}

/// Makes a range such as that of a 64-bit integer compile. A strict one is split into the numbers
/// of up to 18 digits and the integers of 19, and any other loses its wide bounds.
fn split_wide_range(keywords: &mut Map<String, Value>, is_strict: bool) {
    let is_wide = |key: &str, bound: &Value| {
        BOUNDS.contains(&key) && bound.as_f64().is_some_and(|x| x.abs() >= LEAST_WIDE_BOUND)
    };
    if !is_strict {
        keywords.retain(|key, bound| !is_wide(key, bound));
    } else if keywords.iter().any(|(key, bound)| is_wide(key, bound)) {
        // These are integers because their text has to be parsed back to the same `f64`.
        let narrow = LEAST_WIDE_BOUND.next_down() as i64;
        let wide = LEAST_WIDE_BOUND as i64;
        let least = (i64::MIN as f64).next_up() as i64;
        let ranges = json!({"anyOf": [
            {"type": "integer", "minimum": least, "maximum": -wide},
            {"minimum": -narrow, "maximum": narrow},
            {"type": "integer", "minimum": wide, "maximum": i64::MAX},
        ]});
        let all = keywords.entry("allOf").or_insert(Value::Null);
        *all = items(all).cloned().chain([ranges]).collect();
    }
}
