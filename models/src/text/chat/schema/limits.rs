//! The limits on schemas, which bound the stack, the memory and the time that compiling takes.
//! docs/tool-calls.md lists them for users.

use serde_json::Value;

use super::Result;
use super::references::definition_index;
use crate::text::chat::tools::items;

/// The most subschemas and `enum` values in one request.
const MAX_SUBSCHEMAS: usize = 20_000;
/// The most subschemas in one request once merges are written out.
const MAX_MERGED_SUBSCHEMAS: usize = 200_000;
/// The most bytes of property names, constants and patterns in one request.
const MAX_TEXT_BYTES: usize = 512 << 10;
/// The most bytes of patterns in one request.
const MAX_PATTERN_BYTES: usize = 32 << 10;
/// The most patterns and formats in one request.
const MAX_PATTERNS: usize = 512;
/// The most classes such as `\p{L}` in one request. Each has hundreds of ranges.
const MAX_UNICODE_CLASSES: usize = 128;
/// The most pairs of properties in one request. The compiler's work on an object grows with the
/// square of its properties.
const MAX_PROPERTY_PAIRS: usize = 2_000_000;
const MAX_DEPTH: usize = 100;
/// The most levels in a schema and all its definitions together. The compiler recurses through
/// references, and may pass through each definition once.
const MAX_SUMMED_DEPTHS: usize = 4096;
const MAX_PROPERTIES: usize = 1000;
const MAX_PATTERN_PROPERTIES: usize = 32;
const MAX_OPTIONS: usize = 1024;
/// The most bytes in one property name, constant or pattern.
const MAX_STRING_BYTES: usize = 16 << 10;
/// The greatest `minLength`, `minItems` and `minProperties`.
const MAX_LEAST_COUNT: usize = 65_536;
/// A copy of this much text takes about the memory of a subschema.
const BYTES_PER_SUBSCHEMA: usize = 128;

fn check(count: usize, limit: usize, unit: &str) -> Result<()> {
    if count > limit { Err(format!("it is over the limit of {limit} {unit}")) } else { Ok(()) }
}

pub(super) fn check_depths(depths: usize) -> Result<()> {
    check(depths, MAX_SUMMED_DEPTHS, "levels of nesting, summed over its definitions")
}

/// What the schemas of one request have used of the limits that they share.
#[derive(Default)]
pub(in crate::text::chat) struct SchemaBudget {
    subschemas: usize,
    merged_subschemas: usize,
    text_bytes: usize,
    pattern_bytes: usize,
    patterns: usize,
    unicode_classes: usize,
    property_pairs: usize,
}

/// The size of a schema once its merges are written out.
#[derive(Clone, Copy, Default)]
struct MergedSize {
    options: usize,
    subschemas: usize,
}

impl MergedSize {
    const ONE: Self = Self { options: 1, subschemas: 1 };

    /// Returns the size of a choice between two schemas.
    fn or(self, other: Self) -> Self {
        let subschemas = self.subschemas + other.subschemas;
        Self { options: self.options + other.options, subschemas }
    }

    /// Returns the size of two schemas once merged. Each option of the one gets a copy of each
    /// option of the other.
    fn and(self, other: Self) -> Self {
        let copies = |a: Self, b: Self| a.subschemas.saturating_mul(b.options);
        let subschemas = copies(self, other).saturating_add(copies(other, self));
        Self { options: self.options.saturating_mul(other.options), subschemas }
    }
}

/// How much of a schema the compiler merges with another.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Merge {
    Nothing,
    Top,
    All,
}

impl SchemaBudget {
    pub(super) fn spend_on_schema(&mut self, level: usize) -> Result<()> {
        check(level, MAX_DEPTH, "levels of nesting")?;
        self.spend_on_subschemas(1)
    }

    fn spend_on_subschemas(&mut self, count: usize) -> Result<()> {
        self.subschemas += count;
        check(self.subschemas, MAX_SUBSCHEMAS, "subschemas and `enum` values in a request")
    }

    pub(super) fn spend_on_keyword(&mut self, key: &str, value: &Value) -> Result<()> {
        let names = || value.as_object().into_iter().flat_map(|entries| entries.keys());
        match key {
            "properties" => {
                check(names().count(), MAX_PROPERTIES, "properties in an object")?;
                names().try_for_each(|name| self.spend_on_text(name))
            }
            "required" => {
                check(items(value).count(), MAX_PROPERTIES, "properties in an object")?;
                items(value).filter_map(Value::as_str).try_for_each(|x| self.spend_on_text(x))
            }
            "patternProperties" => {
                check(names().count(), MAX_PATTERN_PROPERTIES, "`patternProperties` in an object")?;
                names().try_for_each(|pattern| self.spend_on_pattern(pattern))
            }
            "pattern" | "format" => self.spend_on_pattern(value.as_str().unwrap_or_default()),
            "enum" | "const" => self.spend_on_constant(value),
            "allOf" | "anyOf" | "oneOf" | "prefixItems" | "items" => {
                check(items(value).count(), MAX_OPTIONS, &format!("schemas in `{key}`"))
            }
            "minLength" | "minItems" | "minProperties" => {
                let least = value.as_u64().unwrap_or(0).try_into().unwrap_or(usize::MAX);
                check(least, MAX_LEAST_COUNT, &format!("for `{key}`"))
            }
            _ => Ok(()),
        }
    }

    fn spend_on_constant(&mut self, value: &Value) -> Result<()> {
        self.spend_on_subschemas(1)?;
        match value {
            Value::String(text) => self.spend_on_text(text),
            Value::Object(entries) => {
                self.spend_on_keyword("properties", value)?;
                entries.values().try_for_each(|value| self.spend_on_constant(value))
            }
            _ => items(value).try_for_each(|item| self.spend_on_constant(item)),
        }
    }

    fn spend_on_pattern(&mut self, pattern: &str) -> Result<()> {
        self.patterns += 1;
        self.pattern_bytes += pattern.len();
        self.unicode_classes += pattern.matches(r"\p").chain(pattern.matches(r"\P")).count();
        check(self.patterns, MAX_PATTERNS, "patterns and formats in a request")?;
        check(self.unicode_classes, MAX_UNICODE_CLASSES, "Unicode classes in a request")?;
        check(self.pattern_bytes, MAX_PATTERN_BYTES, "bytes of patterns in a request")?;
        self.spend_on_text(pattern)
    }

    fn spend_on_text(&mut self, text: &str) -> Result<()> {
        self.text_bytes += text.len();
        check(text.len(), MAX_STRING_BYTES, "bytes in a name, a constant or a pattern")?;
        check(self.text_bytes, MAX_TEXT_BYTES, "bytes of names and constants in a request")
    }

    /// Counts the subschemas that merging will make. The compiler merges the keywords of a schema
    /// by copying, so that `allOf`, or a `$ref` with other keywords beside it, can make a small
    /// schema grow exponentially.
    pub(super) fn spend_on_merges(&mut self, root: &Value, definitions: &[Value]) -> Result<()> {
        for schema in [root].into_iter().chain(definitions) {
            let mut merger = Merger { definitions, path: Vec::new(), budget: self };
            merger.measure(schema, Merge::Nothing, 1)?;
        }
        Ok(())
    }

    fn spend_on_object(&mut self, schema: &Value) -> Result<()> {
        let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
        let required = items(&schema["required"]).count();
        let is_counted = !schema["minProperties"].is_null() || !schema["maxProperties"].is_null();
        // To count properties, the compiler lists the object once for each optional one.
        let lists = if is_counted { listed.saturating_sub(required).max(1) } else { 1 };
        self.property_pairs += listed.max(required).pow(2) * lists;
        check(self.property_pairs, MAX_PROPERTY_PAIRS, "for the properties of each object, squared")
    }

    fn spend_on_copies(&mut self, count: usize) -> Result<()> {
        self.merged_subschemas = self.merged_subschemas.saturating_add(count);
        check(self.merged_subschemas, MAX_MERGED_SUBSCHEMAS, "subschemas once they are merged")
    }
}

/// Measures schemas that have been rewritten.
struct Merger<'a> {
    definitions: &'a [Value],
    /// The definitions that are being written out, to which a cycle may lead back.
    path: Vec<usize>,
    budget: &'a mut SchemaBudget,
}

impl Merger<'_> {
    fn measure(&mut self, schema: &Value, outer: Merge, level: usize) -> Result<MergedSize> {
        check(level, 2 * MAX_DEPTH, "levels of nesting once its subschemas are merged")?;
        let Some(keywords) = schema.as_object() else { return Ok(MergedSize::ONE) };
        let count = |keys: &[&str]| keys.iter().filter(|key| keywords.contains_key(**key)).count();
        let applied = count(&["$ref", "anyOf", "oneOf"]) + items(&schema["allOf"]).count();
        let has_own = keywords.len() > count(&["$ref", "anyOf", "oneOf", "allOf"]);
        let children = children(schema);
        let merge = match applied + usize::from(!children.is_empty()) {
            _ if outer == Merge::All || schema["patternProperties"].is_object() => Merge::All,
            2.. => Merge::All,
            _ if has_own && applied > 0 => Merge::Top,
            _ => outer,
        };

        let names = schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
        let required = items(&schema["required"]).chain([&schema["pattern"]]);
        let bytes: usize = names.map(String::len).chain(required.map(weight)).sum();
        let mut size = MergedSize { options: 1, subschemas: 1 + bytes / BYTES_PER_SUBSCHEMA };
        self.budget.spend_on_copies(size.subschemas)?;
        self.budget.spend_on_object(schema)?;
        let inner = if merge == Merge::All { merge } else { Merge::Nothing };
        for child in children {
            size.subschemas += self.measure(child, inner, level + 1)?.subschemas;
        }

        let mut parts = Vec::new();
        for (key, value) in keywords {
            match key.as_str() {
                "$ref" if merge > Merge::Nothing => parts.push(self.target(value, merge, level)?),
                "allOf" => {
                    for part in items(value) {
                        parts.push(self.measure(part, merge, level + 1)?);
                    }
                }
                "anyOf" | "oneOf" => {
                    let mut options = items(value).map(|x| self.measure(x, merge, level + 1));
                    parts.push(
                        options.try_fold(MergedSize::default(), |all, x| x.map(|x| all.or(x)))?,
                    );
                }
                "enum" | "const" => {
                    let subschemas = 1 + weight(value) / BYTES_PER_SUBSCHEMA;
                    self.budget.spend_on_copies(subschemas)?;
                    let options = if key == "enum" { items(value).count() } else { 1 };
                    parts.push(MergedSize { options, subschemas });
                }
                _ => {}
            }
        }
        for part in parts {
            let merged = size.and(part);
            let copies = merged.subschemas.saturating_sub(size.or(part).subschemas);
            self.budget.spend_on_copies(copies)?;
            size = merged;
        }
        Ok(size)
    }

    fn target(&mut self, reference: &Value, merge: Merge, level: usize) -> Result<MergedSize> {
        let index = definition_index(reference);
        let Some(index) = index.filter(|index| !self.path.contains(index)) else {
            return Ok(MergedSize::ONE);
        };
        let definitions = self.definitions;
        self.path.push(index);
        let size = self.measure(&definitions[index], merge, level + 1);
        self.path.pop();
        size
    }
}

/// Returns the schemas of a schema's properties and items.
fn children(schema: &Value) -> Vec<&Value> {
    let maps = ["properties", "patternProperties"].map(|key| schema[key].as_object());
    let lists = ["prefixItems", "items"].into_iter().flat_map(|key| items(&schema[key]));
    let single = ["items", "additionalItems", "additionalProperties"].map(|key| &schema[key]);
    let named = maps.into_iter().flatten().flat_map(|map| map.values());
    named.chain(lists).chain(single.into_iter().filter(|schema| schema.is_object())).collect()
}

/// Returns about how many bytes the compiler's copy of a constant takes.
fn weight(value: &Value) -> usize {
    let nested = |value| BYTES_PER_SUBSCHEMA + weight(value);
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(nested).sum(),
        Value::Object(entries) => entries.iter().map(|(key, x)| key.len() + nested(x)).sum(),
        _ => 0,
    }
}
