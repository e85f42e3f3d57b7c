//! Finds what each `$ref` refers to, within its own document.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// The schemas that have been referred to, numbered in that order.
pub(super) struct References<'a> {
    document: &'a Value,
    /// Each target, with the schema that its own references start from.
    targets: Vec<(&'a Value, &'a Value)>,
    indices: HashMap<*const Value, usize>,
    /// The schemas that have an `$id` or an `$anchor`, which few documents need.
    named: Option<HashMap<String, &'a Value>>,
}

/// Returns whether the references in `schema` start from it, and not from the document.
pub(super) fn is_resource(schema: &Value) -> bool {
    schema["$id"].as_str().is_some_and(|id| !id.starts_with('#'))
}

/// Returns the number of the definition that a rewritten `$ref` names.
pub(super) fn definition_index(reference: &Value) -> Option<usize> {
    reference.as_str()?.rsplit('/').next()?.parse().ok()
}

/// Refuses a rewritten definition that leads back to itself through `$ref`s alone.
pub(super) fn refuse_loops(definitions: &[Value]) -> super::Result<()> {
    let targets: Vec<_> = definitions.iter().map(|x| definition_index(&x["$ref"])).collect();
    let chain = |&first| std::iter::successors(first, |&index: &usize| targets[index]);
    if targets.iter().any(|first| chain(first).nth(targets.len()).is_some()) {
        return Err("a `$ref` leads back to itself, and so describes no value".into());
    }
    Ok(())
}

impl<'a> References<'a> {
    pub fn new(document: &'a Value) -> Self {
        Self { document, targets: Vec::new(), indices: HashMap::new(), named: None }
    }

    pub fn target(&self, index: usize) -> Option<(&'a Value, &'a Value)> {
        self.targets.get(index).copied()
    }

    /// Returns the number of the schema that `reference` names, if the document has it.
    pub fn index(&mut self, reference: &str, base: &'a Value) -> Option<usize> {
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let base = if uri.is_empty() { base } else { self.find(uri)? };
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let target = base.pointer(&fragment).or_else(|| self.find(&format!("#{fragment}")))?;
        Some(*self.indices.entry(std::ptr::from_ref(target)).or_insert_with(|| {
            self.targets.push((target, base));
            self.targets.len() - 1
        }))
    }

    fn find(&mut self, name: &str) -> Option<&'a Value> {
        let named = self.named.get_or_insert_with(|| named_schemas(self.document));
        named.get(name).or_else(|| named.get(last_segment(name))).copied()
    }
}

/// Returns the last segment of a URI, which a relative reference shares with the absolute `$id`
/// that it stands for.
fn last_segment(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}

fn named_schemas(document: &Value) -> HashMap<String, &Value> {
    let mut named = HashMap::new();
    let mut pending = vec![document];
    while let Some(value) = pending.pop() {
        if let Some(id) = value["$id"].as_str().or(value["id"].as_str()) {
            let id = id.trim_end_matches('#');
            named.insert(id.to_owned(), value);
            named.entry(last_segment(id).to_owned()).or_insert(value);
        }
        if let Some(anchor) = value["$anchor"].as_str() {
            named.insert(format!("#{anchor}"), value);
        }
        match value {
            Value::Array(items) => pending.extend(items),
            Value::Object(entries) => pending.extend(entries.values()),
            _ => {}
        }
    }
    named
}
