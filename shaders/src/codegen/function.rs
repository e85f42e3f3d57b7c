//! The body of one function, and which of its values get a name.
//!
//! A value that is used once is printed where it is used. A load may not move past a statement,
//! so any load that is still pending is assigned to a variable before the statement.

use std::collections::HashMap;

use naga::proc::TypeResolution;
use naga::valid::FunctionInfo;
use naga::{Expression, Function, Handle, Range, TypeInner};

use super::Printed;
use super::module::TranslationUnit;
use super::names::Identifiers;
use super::types::simple_name;

/// An expression in naga's IR.
pub(super) type ExprHandle = Handle<Expression>;

/// Prints the body of one function, line by line.
pub(super) struct FunctionPrinter<'a> {
    pub unit: &'a TranslationUnit<'a>,
    pub function: &'a Function,
    pub names: Identifiers,
    pub arguments: Vec<String>,
    pub locals: Vec<String>,
    /// The expressions that have been assigned to a variable, with its name.
    pub named: HashMap<ExprHandle, String>,
    /// The loads that naga has evaluated, but that are not printed yet.
    pub pending_loads: Vec<ExprHandle>,
    /// For each enclosing loop, the label of its continuing block if `continue` must go there.
    pub loops: Vec<Option<String>>,
    info: &'a FunctionInfo,
    text: String,
    depth: usize,
}

impl<'a> FunctionPrinter<'a> {
    pub fn new(
        unit: &'a TranslationUnit<'a>,
        function: &'a Function,
        info: &'a FunctionInfo,
    ) -> Self {
        let mut names = unit.names.clone();
        let mut fresh = |name: &Option<String>| names.fresh(name.as_deref().unwrap_or("either"));
        Self {
            arguments: function.arguments.iter().map(|x| fresh(&x.name)).collect(),
            locals: function.local_variables.iter().map(|(_, x)| fresh(&x.name)).collect(),
            unit,
            function,
            names,
            named: HashMap::new(),
            pending_loads: Vec::new(),
            loops: Vec::new(),
            info,
            text: String::new(),
            depth: 1,
        }
    }

    /// Prints the local variables and the statements, and returns the whole body.
    pub fn finish(mut self) -> Printed {
        for (handle, local) in self.function.local_variables.iter() {
            let value = match local.init {
                Some(init) => self.value(init)?,
                None => self.zero(local.ty)?,
            };
            let ty = self.unit.types.name(local.ty)?;
            let name = &self.locals[handle.index()];
            self.line(format!("{ty} {name} = {value};"));
        }
        self.block(&self.function.body)?;
        Ok(self.text + "}\n")
    }

    /// Appends a line. A brace at either end of it changes the indentation.
    pub fn line(&mut self, line: impl AsRef<str>) {
        let line = line.as_ref();
        self.depth -= usize::from(line.starts_with('}'));
        self.text += &format!("{:1$}{line}\n", "", 4 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    /// Appends a line that may change memory or the flow of control, after any pending loads.
    pub fn effect(&mut self, line: impl AsRef<str>) -> Printed<()> {
        self.flush_loads()?;
        self.line(line);
        Ok(())
    }

    /// Appends such a line, and assigns its value to a variable if it has a `result`.
    pub fn effect_with_result(&mut self, result: Option<ExprHandle>, code: String) -> Printed<()> {
        self.flush_loads()?;
        match result {
            Some(result) => self.define(result, code).map(drop),
            None => self.effect(code + ";"),
        }
    }

    /// Assigns each pending load to a variable.
    pub fn flush_loads(&mut self) -> Printed<()> {
        while let Some(&load) = self.pending_loads.first() {
            self.name(load)?;
        }
        Ok(())
    }

    /// Handles expressions that naga evaluates here. One that is used twice or is named in the WGSL
    /// gets a variable. The others wait to be printed where they are used.
    pub fn emit(&mut self, range: Range<Expression>) -> Printed<()> {
        for value in range {
            let is_kept = self.info[value].ref_count > 1
                || self.function.named_expressions.contains_key(&value);
            if self.ty(value).pointer_space().is_some() {
                // A pointer is spelt out at each use, so its indices must stay as they are now.
                if is_kept {
                    self.flush_loads()?;
                }
            } else if is_kept {
                self.name(value)?;
            } else if let Expression::Load { .. }
            | Expression::CooperativeLoad { .. }
            | Expression::CooperativeMultiplyAdd { .. } = self.function.expressions[value]
            {
                self.pending_loads.push(value);
            }
        }
        Ok(())
    }

    /// Returns the value as a variable or a member of one, which can be repeated at no cost.
    pub fn repeatable(&mut self, value: ExprHandle) -> Printed {
        let code = self.value(value)?;
        let is_path = code.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
        if is_path { Ok(code) } else { self.declare(value, code) }
    }

    /// Assigns a value to a variable, which all later uses refer to.
    fn name(&mut self, value: ExprHandle) -> Printed {
        let code = self.value(value)?;
        self.define(value, code)
    }

    fn define(&mut self, value: ExprHandle, code: String) -> Printed {
        let name = self.declare(value, code)?;
        self.named.insert(value, name.clone());
        Ok(name)
    }

    /// Prints the declaration of a variable that holds `code`, and returns its name.
    fn declare(&mut self, value: ExprHandle, code: String) -> Printed {
        let name = match self.function.named_expressions.get(&value) {
            Some(name) => self.names.fresh(name),
            None => self.names.fresh(&format!("t{}", value.index())),
        };
        self.line(format!("const {} {name} = {code};", self.type_name(value)?));
        Ok(name)
    }

    pub fn ty(&self, value: ExprHandle) -> &'a TypeInner {
        self.info[value].ty.inner_with(&self.unit.module.types)
    }

    pub fn type_name(&self, value: ExprHandle) -> Printed {
        match &self.info[value].ty {
            &TypeResolution::Handle(ty) => self.unit.types.name(ty),
            TypeResolution::Value(inner) => simple_name(inner),
        }
    }
}
