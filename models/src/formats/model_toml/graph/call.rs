//! The arguments of a call, matched to its parameters and read by type.

use strata_core::{Dim, Op, Value};

use super::eval::Evaluator;
use super::item::Item;
use super::ops::Entry;
use super::syntax::Checked;
use super::unknown;

/// An item, and the name of its parameter if it was given by name.
pub(super) type Argument<'a> = (Option<&'a str>, Item<'a>);

pub(super) struct Call<'a, 'e> {
    pub evaluator: &'e mut Evaluator<'a>,
    pub name: &'e str,
    parameters: &'static [&'static str],
    given: Vec<Option<Item<'a>>>,
}

pub(super) fn run<'a>(
    evaluator: &mut Evaluator<'a>,
    name: &str,
    entry: &Entry,
    arguments: Vec<Argument<'a>>,
) -> Checked<Item<'a>> {
    let given = bind(name, entry.parameters, arguments)?;
    (entry.read)(&mut Call { evaluator, name, parameters: entry.parameters, given })
}

/// The item for each parameter.
pub(super) fn bind<'a>(
    name: &str,
    parameters: &[&str],
    arguments: Vec<Argument<'a>>,
) -> Checked<Vec<Option<Item<'a>>>> {
    let (mut given, count) = (vec![None; parameters.len()], arguments.len());
    for (place, (key, item)) in arguments.into_iter().enumerate() {
        let named = |key| {
            let place = parameters.iter().position(|&parameter| parameter == key);
            place.ok_or_else(|| unknown(&format!("parameter of {name}"), key, parameters.to_vec()))
        };
        let place = key.map_or(Ok(place), named)?;
        let too_many = || format!("{name}({}) was given {count} arguments", parameters.join(", "));
        if given.get_mut(place).ok_or_else(too_many)?.replace(item).is_some() {
            return Err(format!("{name} was given `{}` twice", parameters[place]));
        }
    }
    Ok(given)
}

pub(super) fn missing(name: &str, parameters: &[&str], parameter: &str) -> String {
    format!("{name}({}) lacks `{parameter}`", parameters.join(", "))
}

impl<'a> Call<'a, '_> {
    /// `None` if the argument is left out, or is `none`.
    pub fn optional<T>(
        &mut self,
        parameter: &str,
        read: impl FnOnce(&Item<'a>) -> Checked<T>,
    ) -> Checked<Option<T>> {
        let Some(item) = self.item(parameter) else { return Ok(None) };
        self.evaluator.charge(if let Item::List { items, .. } = &item {
            items.len()
        } else {
            0
        })?;
        read(&item).map(Some).map_err(|problem| self.about(parameter, &problem))
    }

    pub fn get<T>(
        &mut self,
        parameter: &str,
        read: impl FnOnce(&Item<'a>) -> Checked<T>,
    ) -> Checked<T> {
        self.optional(parameter, read)?
            .ok_or_else(|| missing(self.name, self.parameters, parameter))
    }

    pub fn list<T>(
        &mut self,
        parameter: &str,
        read: impl FnMut(&Item<'a>) -> Checked<T>,
    ) -> Checked<Vec<T>> {
        self.get(parameter, |list| list.items()?.iter().map(read).collect())
    }

    pub fn has(&self, parameter: &str) -> bool {
        self.item(parameter).is_some()
    }

    pub fn tensor(&mut self, parameter: &str) -> Checked<Value> {
        let item = self.get(parameter, |item| Ok(item.clone()))?;
        self.evaluator.tensor(&item).map_err(|problem| self.about(parameter, &problem))
    }

    pub fn shape(&mut self, parameter: &str) -> Checked<Vec<Dim>> {
        match self.get(parameter, |item| Ok(item.clone()))? {
            Item::Tensor(value) => Ok(self.evaluator.type_of(value)?.shape),
            Item::Number(_) => Ok(Vec::new()),
            item => Err(self.about(parameter, &item.is_not("a tensor"))),
        }
    }

    /// The argument `axis`, as an axis of the first argument.
    pub fn axis(&mut self) -> Checked<usize> {
        let rank = self.shape(self.parameters[0])?.len();
        self.get("axis", |axis| axis.place(rank))
    }

    /// Adds a node whose inputs are the first `count` arguments.
    pub fn apply(&mut self, op: Op, count: usize) -> Checked<Item<'a>> {
        let inputs = self.tensors(count)?;
        self.evaluator.apply(op, &inputs).map(Item::Tensor)
    }

    pub fn tensors(&mut self, count: usize) -> Checked<Vec<Value>> {
        self.parameters[..count].iter().map(|parameter| self.tensor(parameter)).collect()
    }

    fn item(&self, parameter: &str) -> Option<Item<'a>> {
        let place = self.parameters.iter().position(|&other| other == parameter)?;
        self.given[place].clone().filter(|item| !matches!(item, Item::None))
    }

    fn about(&self, parameter: &str, problem: &str) -> String {
        format!("`{parameter}` of {}: {problem}", self.name)
    }
}
