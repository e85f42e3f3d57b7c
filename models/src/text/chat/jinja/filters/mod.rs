//! Jinja2's filters and tests, where minijinja lacks them or gives another result.
//!
//! [`FILTERS`] lists our own filters, and [`add_to`] registers them. Each matches its arguments to
//! Jinja2's parameter names with [`bind`].

mod html;
mod lists;
mod numbers;
mod text;
mod tojson;
mod wrap;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters, tests};

use super::values::{PyGenerator, checked, has_type, is_namespace};
use super::{failure, python};

/// The result of a filter.
type Result<T = Value> = std::result::Result<T, Error>;

/// A filter, which takes its input and then its arguments as the template wrote them.
type Filter = fn(&mut State, &Value, &[Value]) -> Result;

const FILTERS: &[(&str, Filter)] = &[
    ("abs", numbers::abs),
    ("attr", attr),
    ("batch", lists::batch),
    ("center", text::center),
    ("d", default),
    ("default", default),
    ("dictsort", lists::dictsort),
    ("e", html::escape),
    ("escape", html::escape),
    ("filesizeformat", numbers::filesizeformat),
    ("float", numbers::float),
    ("forceescape", html::forceescape),
    ("groupby", lists::groupby),
    ("indent", text::indent),
    ("int", numbers::int),
    ("join", lists::join),
    ("map", lists::map),
    ("max", lists::max),
    ("min", lists::min),
    ("pprint", wrap::pprint),
    ("random", lists::random),
    ("replace", text::replace),
    ("round", numbers::round),
    ("slice", lists::slice),
    ("sort", lists::sort),
    ("striptags", html::striptags),
    ("sum", lists::sum),
    ("tojson", tojson::tojson),
    ("trim", text::trim),
    ("truncate", text::truncate),
    ("unique", lists::unique),
    ("urlencode", html::urlencode),
    ("urlize", html::urlize),
    ("wordcount", text::wordcount),
    ("wordwrap", wrap::wordwrap),
    ("xmlattr", html::xmlattr),
];

pub(super) fn add_to(environment: &mut Environment<'static>) {
    for &(name, filter) in FILTERS {
        add(environment, name, filter);
    }
    // These differ only in how they print an input that is no string.
    for (name, builtin) in [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("format", Value::from_function(filters::format)),
        ("lower", Value::from_function(filters::lower)),
        ("safe", Value::from_function(filters::safe)),
        ("string", Value::from_function(filters::string)),
        ("title", Value::from_function(filters::title)),
        ("upper", Value::from_function(filters::upper)),
    ] {
        add(environment, name, move |state, value, arguments| {
            let text = string(state, value)?;
            builtin.call(state, &[&[text], arguments].concat())
        });
    }
    // These differ only in returning a list.
    for (name, builtin) in [
        ("reject", Value::from_function(filters::reject)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("select", Value::from_function(filters::select)),
        ("selectattr", Value::from_function(filters::selectattr)),
    ] {
        add(environment, name, move |state, value, arguments| {
            let list = builtin.call(state, &[&[or_empty(value)], arguments].concat())?;
            Ok(Value::from_object(PyGenerator(list.try_iter()?.collect())))
        });
    }
    environment.add_test("callable", is_callable);
    environment.add_test("filter", |state: &State, name: &Value| {
        name.as_str().is_some_and(|name| tests::is_filter(state, name))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("lower", |state: &State, value: &Value| {
        string(state, value).map(|text| tests::is_lower(&text))
    });
    environment.add_test("mapping", is_dict);
    environment.add_test("sequence", |value: &Value| {
        let is_generator = value.downcast_object_ref::<PyGenerator>().is_some();
        value.is_undefined() || (value.len().is_some() && !is_generator && !is_namespace(value))
    });
    environment.add_test("test", |state: &State, name: &Value| {
        name.as_str().is_some_and(|name| tests::is_test(state, name))
    });
    environment.add_test("upper", |state: &State, value: &Value| {
        string(state, value).map(|text| tests::is_upper(&text))
    });
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
}

fn add(
    environment: &mut Environment<'static>,
    name: &'static str,
    filter: impl Fn(&mut State, &Value, &[Value]) -> Result + Send + Sync + 'static,
) {
    environment.add_filter(
        name,
        move |state: &mut State, value: Value, rest: Rest<ValueOrKwargs>| {
            filter(state, &value, &rest.into_values())
        },
    );
}

/// Matches arguments to parameters as Python does, by position and then by keyword.
fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N]> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(arguments)?;
    if positional.len() > N {
        return Err(failure(format!("the filter takes at most {N} arguments")));
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    for (slot, name) in bound.iter_mut().zip(names) {
        if Option::is_none(slot) && keywords.has(name) {
            *slot = Some(keywords.get::<Value>(name)?);
        }
    }
    keywords.assert_all_used()?;
    Ok(bound)
}

fn is_set(flag: &Option<Value>) -> bool {
    flag.as_ref().is_some_and(Value::is_true)
}

/// Treats an argument of `None` as left out, as Python does where that is the default.
fn optional(argument: Option<Value>) -> Option<Value> {
    argument.filter(|value| !value.is_none())
}

fn required(argument: Option<Value>) -> Result {
    argument.ok_or_else(|| minijinja::ErrorKind::MissingArgument.into())
}

fn count_or(argument: Option<Value>, default: usize) -> Result<usize> {
    optional(argument).map_or(Ok(default), usize::try_from)
}

fn text_or(state: &State, argument: Option<Value>, default: &str) -> Result<String> {
    Ok(python::text(state, &argument.unwrap_or_else(|| default.into()))?.into_owned())
}

fn string(state: &State, value: &Value) -> Result {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        _ => Ok(python::text(state, value)?.into_owned().into()),
    }
}

fn items(state: &State, value: &Value) -> Result<Vec<Value>> {
    state.consume_fuel(value.len().unwrap_or(0) as u64)?;
    checked(state, value)?.try_iter()?.checked().collect()
}

/// Returns an empty list in place of any false value, as the filters that return a generator do.
fn or_empty(value: &Value) -> Value {
    if value.is_true() { value.clone() } else { Vec::<Value>::new().into() }
}

fn default(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [default, boolean] = bind(arguments, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (is_set(&boolean) && !value.is_true());
    Ok(if is_missing { default.unwrap_or_else(|| "".into()) } else { value.clone() })
}

/// Returns an attribute by name. Unlike a dot, this filter does not look among the keys of a dict.
fn attr(_: &mut State, value: &Value, arguments: &[Value]) -> Result {
    let [name] = bind(arguments, ["name"])?;
    if is_dict(value) { Ok(Value::UNDEFINED) } else { value.get_item(&required(name)?) }
}

fn is_dict(value: &Value) -> bool {
    value.kind() == ValueKind::Map && !is_namespace(value) && !is_callable(value)
}

fn is_callable(value: &Value) -> bool {
    let types = ["::Macro", "::BoxedFunction", "::Loop", "::Joiner"];
    value.is_undefined() || types.iter().any(|name| has_type(value, name))
}
