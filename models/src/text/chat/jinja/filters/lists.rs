//! Filters on lists and dicts.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Tuple};
use minijinja::{State, Value, filters};

use super::super::past_limit;
use super::super::values::{PyGenerator, reserve};
use super::{Result, bind, failure, is_set, items, optional, or_empty, python, required, text_or};

/// Each argument of `map` may name `map` again, which recurses.
const MAX_MAP_ARGUMENTS: usize = 32;

/// How an item is turned into the value that it is compared by.
struct SortKey {
    attribute: Option<Value>,
    default: Option<Value>,
    is_case_sensitive: bool,
}

impl SortKey {
    fn new(attribute: Option<Value>, case_sensitive: &Option<Value>) -> Self {
        let attribute = optional(attribute);
        Self { attribute, default: None, is_case_sensitive: is_set(case_sensitive) }
    }

    /// Follows the attribute, which is an index or a path such as `function.name`.
    fn select(&self, item: &Value) -> Result {
        let Some(path) = &self.attribute else { return Ok(item.clone()) };
        path.to_string().split('.').try_fold(item.clone(), |item, part| {
            let found = item.get_item(&part.parse::<i64>().map_or(part.into(), Value::from))?;
            Ok(self.default.clone().filter(|_| found.is_undefined()).unwrap_or(found))
        })
    }

    fn of(&self, item: &Value) -> Result {
        let key = self.select(item)?;
        let text = key.as_str().filter(|_| !self.is_case_sensitive);
        Ok(text.map(|text| text.to_lowercase().into()).unwrap_or(key))
    }
}

fn keyed(items: Vec<Value>, key: impl Fn(&Value) -> Result) -> Result<Vec<(Value, Value)>> {
    items.into_iter().map(|item| Ok((key(&item)?, item))).collect()
}

/// Sorts items by their keys. Equal items keep their order, in reverse too.
fn sorted(
    state: &State,
    mut keyed: Vec<(Value, Value)>,
    is_reversed: bool,
) -> Result<Vec<(Value, Value)>> {
    state.consume_fuel(keyed.len() as u64 * u64::from(keyed.len().max(1).ilog2()))?;
    keyed.sort_by(|(a, _), (b, _)| if is_reversed { b.cmp(a) } else { a.cmp(b) });
    Ok(keyed)
}

pub(super) fn sort(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [reverse, case_sensitive, attribute] =
        bind(arguments, ["reverse", "case_sensitive", "attribute"])?;
    let keys: Vec<SortKey> = match attribute.as_ref().and_then(Value::as_str) {
        Some(paths) => {
            paths.split(',').map(|x| SortKey::new(Some(x.into()), &case_sensitive)).collect()
        }
        None => vec![SortKey::new(attribute, &case_sensitive)],
    };
    let keyed = keyed(items(state, value)?, |item| keys.iter().map(|key| key.of(item)).collect())?;
    Ok(sorted(state, keyed, is_set(&reverse))?.into_iter().map(|(_, item)| item).collect())
}

pub(super) fn dictsort(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [case_sensitive, by, reverse] = bind(arguments, ["case_sensitive", "by", "reverse"])?;
    let index = match text_or(state, by, "key")?.as_str() {
        "key" => 0,
        "value" => 1,
        _ => return Err(failure("dictsort sorts by `key` or by `value`")),
    };
    let key = SortKey::new(Some(index.into()), &case_sensitive);
    let keyed = keyed(items(state, &filters::items(value)?)?, |pair| key.of(pair))?;
    Ok(sorted(state, keyed, is_set(&reverse))?.into_iter().map(|(_, pair)| pair).collect())
}

fn compared(state: &State, value: &Value, arguments: &[Value]) -> Result<Vec<(Value, Value)>> {
    let [case_sensitive, attribute] = bind(arguments, ["case_sensitive", "attribute"])?;
    let key = SortKey::new(attribute, &case_sensitive);
    keyed(items(state, value)?, |item| key.of(item))
}

pub(super) fn min(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let least = compared(state, value, arguments)?.into_iter().min_by(|a, b| a.0.cmp(&b.0));
    Ok(least.unwrap_or_default().1)
}

pub(super) fn max(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    // Of equal items Python takes the first, and `max_by` the last.
    let last_first = compared(state, value, arguments)?.into_iter().rev();
    Ok(last_first.max_by(|a, b| a.0.cmp(&b.0)).unwrap_or_default().1)
}

#[allow(clippy::mutable_key_type, reason = "no key changes while the set lives")]
pub(super) fn unique(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let mut seen = BTreeSet::new();
    let keyed = compared(state, value, arguments)?.into_iter();
    let firsts = keyed.filter_map(|(key, item)| seen.insert(key).then_some(item));
    Ok(Value::from_object(PyGenerator(firsts.collect())))
}

/// A pair whose halves are also named `grouper` and `list`.
#[derive(Debug)]
struct GroupTuple(Value);

impl Object for GroupTuple {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let named = ["grouper", "list"].iter().position(|&name| key.as_str() == Some(name));
        self.0.get_item(&named.map_or_else(|| key.clone(), Value::from)).ok()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(2)
    }
}

pub(super) fn groupby(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [attribute, default, case_sensitive] =
        bind(arguments, ["attribute", "default", "case_sensitive"])?;
    let key = SortKey { default: optional(default), ..SortKey::new(attribute, &case_sensitive) };
    let keyed = sorted(state, keyed(items(state, value)?, |item| key.of(item))?, false)?;
    let groups = keyed.chunk_by(|a, b| a.0 == b.0).map(|group| {
        let list = group.iter().map(|(_, item)| item.clone()).collect();
        Ok(Value::from_object(GroupTuple(Tuple::from([key.select(&group[0].1)?, list]).into())))
    });
    groups.collect()
}

fn selected(state: &State, value: &Value, attribute: Option<Value>) -> Result<Vec<Value>> {
    let key = SortKey::new(attribute, &None);
    items(state, value)?.iter().map(|item| key.select(item)).collect()
}

pub(super) fn map(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    if arguments.len() > MAX_MAP_ARGUMENTS {
        return Err(past_limit(format!("map is over the limit of {MAX_MAP_ARGUMENTS} arguments")));
    }
    let items = items(state, &or_empty(value))?;
    let mapped: Result<_> = match arguments.first().and_then(Value::as_str) {
        Some(filter) => {
            let apply = |item| {
                let result = state.apply_filter(filter, &[&[item], &arguments[1..]].concat())?;
                reserve(state, result.as_str().map_or(0, str::len))?;
                Ok(result)
            };
            items.into_iter().map(apply).collect()
        }
        None => {
            let [attribute, default] = bind(arguments, ["attribute", "default"])?;
            let key = SortKey {
                default: optional(default),
                ..SortKey::new(Some(required(attribute)?), &None)
            };
            items.iter().map(|item| key.select(item)).collect()
        }
    };
    Ok(Value::from_object(PyGenerator(mapped?)))
}

pub(super) fn join(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let separator = text_or(state, separator, "")?;
    let items = selected(state, value, attribute)?;
    reserve(state, items.len().saturating_mul(separator.len()))?;
    let texts: Result<Vec<_>> = items.iter().map(|item| python::text(state, item)).collect();
    Ok(texts?.join(separator.as_str()).into())
}

pub(super) fn sum(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [attribute, start] = bind(arguments, ["attribute", "start"])?;
    let terms = selected(state, value, attribute)?.into();
    filters::sum(state, terms, None, start, Kwargs::from_iter(None::<(&str, Value)>))
}

pub(super) fn batch(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [count, filler] = bind(arguments, ["linecount", "fill_with"])?;
    filters::batch(state, value.clone(), required(count)?.try_into()?, optional(filler))
}

pub(super) fn slice(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [count, filler] = bind(arguments, ["slices", "fill_with"])?;
    filters::slice(state, value.clone(), required(count)?.try_into()?, optional(filler))
}

pub(super) fn random(state: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [] = bind(arguments, [])?;
    Ok(fastrand::choice(items(state, value)?).unwrap_or_default())
}
