//! The arguments of a call, matched to its parameters and read by type.

use strata_core::{Dim, Op, Value};

use super::eval::Evaluator;
use super::ops::OpEntry;
use super::syntax::LineResult;
use super::unknown;
use super::value::ExprValue;

/// An item, and the name of its parameter if it was given by name.
pub(super) type Argument<'a> = (Option<&'a str>, ExprValue<'a>);

/// A call of an op, from which the op's reader takes its arguments by name.
pub(super) struct OpCall<'a, 'e> {
    pub evaluator: &'e mut Evaluator<'a>,
    pub name: &'e str,
    parameters: &'static [&'static str],
    given: Vec<Option<ExprValue<'a>>>,
}

/// Binds the arguments to an op's parameters, and evaluates the op.
pub(super) fn run<'a>(
    evaluator: &mut Evaluator<'a>,
    name: &str,
    entry: &OpEntry,
    arguments: Vec<Argument<'a>>,
) -> LineResult<ExprValue<'a>> {
    let given = bind(name, entry.parameters, arguments)?;
    (entry.read)(&mut OpCall { evaluator, name, parameters: entry.parameters, given })
}

/// Matches arguments to parameters by position or by name, and returns the value of each parameter.
pub(super) fn bind<'a>(
    name: &str,
    parameters: &[&str],
    arguments: Vec<Argument<'a>>,
) -> LineResult<Vec<Option<ExprValue<'a>>>> {
    let mut given = vec![None; parameters.len()];
    let count = arguments.len();
    for (index, (key, item)) in arguments.into_iter().enumerate() {
        let named = |key| {
            let index = parameters.iter().position(|&parameter| parameter == key);
            index.ok_or_else(|| unknown(&format!("parameter of {name}"), key, parameters.to_vec()))
        };
        let index = key.map_or(Ok(index), named)?;
        let too_many = || format!("{name}({}) was given {count} arguments", parameters.join(", "));
        if given.get_mut(index).ok_or_else(too_many)?.replace(item).is_some() {
            return Err(format!("{name} was given `{}` twice", parameters[index]));
        }
    }
    Ok(given)
}

pub(super) fn missing(name: &str, parameters: &[&str], parameter: &str) -> String {
    format!("{name}({}) lacks `{parameter}`", parameters.join(", "))
}

impl<'a> OpCall<'a, '_> {
    /// Reads an argument with `read`. Returns `None` if it is left out, or is `none`.
    pub fn optional<T>(
        &mut self,
        parameter: &str,
        read: impl FnOnce(&ExprValue<'a>) -> LineResult<T>,
    ) -> LineResult<Option<T>> {
        let Some(item) = self.item(parameter) else { return Ok(None) };
        self.evaluator.charge(if let ExprValue::List { items, .. } = &item {
            items.len()
        } else {
            0
        })?;
        read(&item).map(Some).map_err(|problem| self.about(parameter, &problem))
    }

    pub fn get<T>(
        &mut self,
        parameter: &str,
        read: impl FnOnce(&ExprValue<'a>) -> LineResult<T>,
    ) -> LineResult<T> {
        self.optional(parameter, read)?
            .ok_or_else(|| missing(self.name, self.parameters, parameter))
    }

    pub fn list<T>(
        &mut self,
        parameter: &str,
        read: impl FnMut(&ExprValue<'a>) -> LineResult<T>,
    ) -> LineResult<Vec<T>> {
        self.get(parameter, |list| list.items()?.iter().map(read).collect())
    }

    pub fn has(&self, parameter: &str) -> bool {
        self.item(parameter).is_some()
    }

    pub fn tensor(&mut self, parameter: &str) -> LineResult<Value> {
        let item = self.get(parameter, |item| Ok(item.clone()))?;
        self.evaluator.tensor(&item).map_err(|problem| self.about(parameter, &problem))
    }

    pub fn shape(&mut self, parameter: &str) -> LineResult<Vec<Dim>> {
        match self.get(parameter, |item| Ok(item.clone()))? {
            ExprValue::Tensor(value) => Ok(self.evaluator.type_of(value)?.shape),
            ExprValue::Number(_) => Ok(Vec::new()),
            item => Err(self.about(parameter, &item.is_not("a tensor"))),
        }
    }

    /// Reads the argument `axis` as an axis of the first argument.
    pub fn axis(&mut self) -> LineResult<usize> {
        let rank = self.shape(self.parameters[0])?.len();
        self.get("axis", |axis| axis.index_below(rank))
    }

    /// Adds a node whose inputs are the first `count` arguments.
    pub fn apply(&mut self, op: Op, count: usize) -> LineResult<ExprValue<'a>> {
        let inputs = self.tensors(count)?;
        self.evaluator.apply(op, &inputs).map(ExprValue::Tensor)
    }

    pub fn tensors(&mut self, count: usize) -> LineResult<Vec<Value>> {
        self.parameters[..count].iter().map(|parameter| self.tensor(parameter)).collect()
    }

    fn item(&self, parameter: &str) -> Option<ExprValue<'a>> {
        let index = self.parameters.iter().position(|&other| other == parameter)?;
        self.given[index].clone().filter(|item| !matches!(item, ExprValue::None))
    }

    fn about(&self, parameter: &str, problem: &str) -> String {
        format!("`{parameter}` of {}: {problem}", self.name)
    }
}
