//! The types, constants and global variables that a module's functions share.

use std::collections::HashMap;

use naga::valid::{FunctionInfo, GlobalUse, ModuleInfo};
use naga::{
    AddressSpace, Constant, Expression, Function, GlobalVariable, Handle, Module, TypeInner,
};

use super::names::Identifiers;
use super::types::{TypeNames, literal, qualifier};
use super::waits::WaitPoints;
use super::{Dialect, Printed, unprintable};

/// A module that is being printed, with the C names of everything that its functions share.
pub(super) struct TranslationUnit<'a> {
    pub module: &'a Module,
    pub info: &'a ModuleInfo,
    pub types: TypeNames<'a>,
    pub names: Identifiers,
    pub constants: HashMap<Handle<Constant>, String>,
    pub globals: Vec<String>,
    pub functions: Vec<String>,
    pub waits: WaitPoints,
}

impl<'a> TranslationUnit<'a> {
    pub fn new(
        module: &'a Module,
        info: &'a ModuleInfo,
        weights: &[u32],
        dialect: Dialect,
    ) -> Self {
        let mut names = Identifiers::new();
        let types = TypeNames::new(module, &mut names);
        let mut fresh = |prefix: &str, name: &Option<String>| {
            names.fresh(&format!("{prefix}{}", name.as_deref().unwrap_or("unnamed")))
        };
        let globals = module.global_variables.iter().map(|(_, x)| fresh("", &x.name)).collect();
        // The prefix keeps them apart from the hundreds of functions that each dialect has.
        let name =
            |(_, x)| native_name(x, dialect).map_or_else(|| fresh("fn_", &x.name), String::from);
        let functions = module.functions.iter().map(name).collect();
        let waits = WaitPoints::find(module, info, weights);
        let constants = HashMap::new();
        Self { module, info, types, names, constants, globals, functions, waits }
    }

    /// Returns the definitions of the scalar constants. Any other is spelt out where it is used.
    pub fn define_constants(&mut self) -> Printed {
        let mut text = String::new();
        for (handle, constant) in self.module.constants.iter() {
            let value = &self.module.global_expressions[constant.init];
            if let (Some(name), &Expression::Literal(value)) = (&constant.name, value)
                && value.width() == 4
            {
                let ty = self.types.name(constant.ty)?;
                let name = self.names.fresh(name);
                text += &format!("CONSTANT {ty} {name} = {};\n", literal(value)?);
                self.constants.insert(handle, name);
            }
        }
        Ok(text)
    }

    /// Returns the global variables that a function uses. C has no variables that belong to a
    /// launch, so they become parameters.
    pub fn used_by(&self, uses: &FunctionInfo) -> impl Iterator<Item = Handle<GlobalVariable>> {
        let all = self.module.global_variables.iter().map(|(handle, _)| handle);
        all.filter(|&global| !uses[global].is_empty())
    }

    /// Returns whether a global variable is a bare array in C, rather than a pointer to one value.
    pub fn is_bare_array(&self, global: Handle<GlobalVariable>) -> bool {
        let GlobalVariable { space, ty, .. } = self.module.global_variables[global];
        matches!(space, AddressSpace::Storage { .. } | AddressSpace::WorkGroup)
            && matches!(self.module.types[ty].inner, TypeInner::Array { .. })
    }

    /// Returns the declaration of a global variable as a parameter.
    pub fn parameter(&self, handle: Handle<GlobalVariable>) -> Printed {
        let global = &self.module.global_variables[handle];
        let name = &self.globals[handle.index()];
        if !global.memory_decorations.is_empty() {
            return unprintable(global.memory_decorations);
        }
        if global.binding.is_some() {
            self.types.layout(global.ty)?;
        }
        let element = self.types.name(self.types.elements(global.ty).0)?;
        Ok(match global.space {
            AddressSpace::Uniform => format!("{} {name}", self.types.name(global.ty)?),
            AddressSpace::Private => format!("{}* {name}", self.types.name(global.ty)?),
            AddressSpace::WorkGroup => format!("{}{element}* {name}", qualifier(global.space)),
            AddressSpace::Storage { access } => {
                let role = match access.contains(naga::StorageAccess::STORE) {
                    false => "INPUT",
                    true if self.info.get_entry_point(0)[handle] == GlobalUse::WRITE => "OUTPUT",
                    true => "UPDATED",
                };
                format!("{role}({element}) {name}")
            }
            other => return unprintable(other),
        })
    }
}

/// Returns the name of the prelude's function that stands in for this one, if it is `native_`.
pub(super) fn native_name(function: &Function, dialect: Dialect) -> Option<&str> {
    let is_native = |name: &&str| dialect == Dialect::Cuda && name.starts_with("native_");
    let name = function.name.as_deref().filter(is_native)?;
    Some(name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
}
