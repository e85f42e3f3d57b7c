//! Limits on the values that a template builds.
//!
//! minijinja prints, compares and drops a value by recursion, and charges fuel only for its top
//! level. A loop could nest a list a million deep, double it sixty times, or put a namespace inside
//! itself, all within its fuel.

use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, State, Value};

use super::{MAX_PROMPT_BYTES, past_limit};

const MAX_DEPTH: usize = 256;
const MAX_ITEMS: usize = 1 << 20;
/// The bytes that minijinja lets one unit of fuel pay for.
const BYTES_PER_FUEL: usize = 64;
const ITEMS_PER_FUEL: usize = 4;

/// Returns the value, or an error if it is too deep or too large.
pub(super) fn checked(state: &State, value: &Value) -> Result<Value, Error> {
    check(state, value, true)
}

/// Checks a value that goes into a namespace, as [`checked`] does. It must also hold no namespace,
/// or it could grow after the check.
pub(super) fn checked_attribute(state: &State, value: &Value) -> Result<Value, Error> {
    check(state, value, false)
}

fn check(state: &State, value: &Value, allows_namespaces: bool) -> Result<Value, Error> {
    let mut size = ValueSize { items: 0, bytes: 0, allows_namespaces };
    size.add(value, 0)?;
    state.consume_fuel((size.items / ITEMS_PER_FUEL) as u64)?;
    // A slice or a sum of lists refers to its operands, so a loop would make a chain of them.
    if value.kind() == ValueKind::Iterable && value.downcast_object_ref::<PyGenerator>().is_none() {
        return value.try_iter()?.checked().collect::<Result<Vec<_>, _>>().map(Value::from);
    }
    Ok(value.clone())
}

/// The items and bytes that have been counted in a value so far.
struct ValueSize {
    items: usize,
    bytes: usize,
    allows_namespaces: bool,
}

impl ValueSize {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.bytes += value.as_str().map_or(0, str::len);
        if depth > MAX_DEPTH {
            return Err(past_limit(format!("a value is over the limit of {MAX_DEPTH} levels")));
        }
        if self.items > MAX_ITEMS || self.bytes > MAX_PROMPT_BYTES {
            let problem = format!("a value is over the limit of {MAX_ITEMS} items or 64 MiB");
            return Err(past_limit(problem));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if !self.allows_namespaces && is_namespace(value) {
            return Err(past_limit("a namespace cannot be assigned to a namespace's attribute"));
        }
        if value.kind() != ValueKind::Map {
            let mut items = object.try_iter().into_iter().flatten();
            return items.try_for_each(|item| self.add(&item, depth + 1));
        }
        for (key, item) in object.try_iter_pairs().into_iter().flatten() {
            self.add(&key, depth + 1)?;
            self.add(&item, depth + 1)?;
        }
        Ok(())
    }
}

/// Checks the size of a text and charges fuel for it, before it is made.
pub(super) fn reserve(state: &State, bytes: usize) -> Result<(), Error> {
    if bytes > MAX_PROMPT_BYTES {
        return Err(past_limit("a text is over the limit of 64 MiB"));
    }
    state.consume_fuel((bytes / BYTES_PER_FUEL) as u64)
}

pub(super) fn is_namespace(value: &Value) -> bool {
    has_type(value, "::Namespace")
}

/// Returns whether the name of a value's Rust type ends with `name`. minijinja keeps its own object
/// types private, so they are told apart by name.
pub(super) fn has_type(value: &Value, name: &str) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with(name))
}

/// The generator that `select`, `map` and the like return. As in Python, it is true even when it is
/// empty.
#[derive(Debug)]
pub(super) struct PyGenerator(pub Vec<Value>);

impl Object for PyGenerator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}
