//! The body of one function, and which of its values get a name.
//!
//! A value that is used once is printed where it is used. A load may not move past a statement,
//! so those that a statement has not taken up are given names before it.

use std::collections::HashMap;

use naga::proc::TypeResolution;
use naga::valid::FunctionInfo;
use naga::{Expression, Function, Handle, Range, TypeInner};

use super::Printed;
use super::module::Unit;
use super::names::Names;
use super::types::simple_name;

pub(super) type Value = Handle<Expression>;

pub(super) struct Body<'a> {
    pub unit: &'a Unit<'a>,
    pub function: &'a Function,
    pub names: Names,
    pub arguments: Vec<String>,
    pub locals: Vec<String>,
    pub named: HashMap<Value, String>,
    /// Loads that are due, and not printed yet.
    pub due: Vec<Value>,
    /// For each loop around here, the label of its continuing block if `continue` must go there.
    pub loops: Vec<Option<String>>,
    info: &'a FunctionInfo,
    text: String,
    depth: usize,
}

impl<'a> Body<'a> {
    pub fn new(unit: &'a Unit<'a>, function: &'a Function, info: &'a FunctionInfo) -> Self {
        let mut names = unit.names.clone();
        let mut fresh = |name: &Option<String>| names.fresh(name.as_deref().unwrap_or("either"));
        Self {
            arguments: function.arguments.iter().map(|x| fresh(&x.name)).collect(),
            locals: function.local_variables.iter().map(|(_, x)| fresh(&x.name)).collect(),
            unit,
            function,
            names,
            named: HashMap::new(),
            due: Vec::new(),
            loops: Vec::new(),
            info,
            text: String::new(),
            depth: 1,
        }
    }

    pub fn finish(mut self) -> Printed {
        for (handle, local) in self.function.local_variables.iter() {
            let value = match local.init {
                Some(init) => self.value(init)?,
                None => self.zero(local.ty)?,
            };
            let (ty, name) = (self.unit.types.name(local.ty)?, &self.locals[handle.index()]);
            self.line(format!("{ty} {name} = {value};"));
        }
        self.block(&self.function.body)?;
        Ok(self.text + "}\n")
    }

    /// Indents by the braces at its ends.
    pub fn line(&mut self, line: impl AsRef<str>) {
        let line = line.as_ref();
        self.depth -= usize::from(line.starts_with('}'));
        self.text += &format!("{:1$}{line}\n", "", 4 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    /// A line that may change memory or the flow of control.
    pub fn effect(&mut self, line: impl AsRef<str>) -> Printed<()> {
        self.settle()?;
        self.line(line);
        Ok(())
    }

    /// An effect that gives `result`.
    pub fn effect_giving(&mut self, result: Option<Value>, code: String) -> Printed<()> {
        self.settle()?;
        match result {
            Some(result) => self.define(result, code).map(drop),
            None => self.effect(code + ";"),
        }
    }

    pub fn settle(&mut self) -> Printed<()> {
        while let Some(&load) = self.due.first() {
            self.name(load)?;
        }
        Ok(())
    }

    pub fn emit(&mut self, range: Range<Expression>) -> Printed<()> {
        for value in range {
            let is_kept = self.info[value].ref_count > 1
                || self.function.named_expressions.contains_key(&value);
            if self.ty(value).pointer_space().is_some() {
                // A pointer is spelt out at each use, so its indices must stay as they are now.
                if is_kept {
                    self.settle()?;
                }
            } else if is_kept {
                self.name(value)?;
            } else if let Expression::Load { .. }
            | Expression::CooperativeLoad { .. }
            | Expression::CooperativeMultiplyAdd { .. } = self.function.expressions[value]
            {
                self.due.push(value);
            }
        }
        Ok(())
    }

    /// The value as something that can be repeated at no cost.
    pub fn repeatable(&mut self, value: Value) -> Printed {
        let code = self.value(value)?;
        let is_path = code.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
        if is_path { Ok(code) } else { self.declare(value, code) }
    }

    fn name(&mut self, value: Value) -> Printed {
        let code = self.value(value)?;
        self.define(value, code)
    }

    fn define(&mut self, value: Value, code: String) -> Printed {
        let name = self.declare(value, code)?;
        self.named.insert(value, name.clone());
        Ok(name)
    }

    fn declare(&mut self, value: Value, code: String) -> Printed {
        let name = match self.function.named_expressions.get(&value) {
            Some(name) => self.names.fresh(name),
            None => self.names.fresh(&format!("t{}", value.index())),
        };
        self.line(format!("const {} {name} = {code};", self.type_name(value)?));
        Ok(name)
    }

    pub fn ty(&self, value: Value) -> &'a TypeInner {
        self.info[value].ty.inner_with(&self.unit.module.types)
    }

    pub fn type_name(&self, value: Value) -> Printed {
        match &self.info[value].ty {
            &TypeResolution::Handle(ty) => self.unit.types.name(ty),
            TypeResolution::Value(inner) => simple_name(inner),
        }
    }
}
