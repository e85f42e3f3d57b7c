//! A module's types, constants, variables and function headers.

use std::collections::HashMap;

use naga::valid::{FunctionInfo, GlobalUse, ModuleInfo};
use naga::{
    AddressSpace, Binding, BuiltIn, Constant, Expression, Function, FunctionArgument,
    GlobalVariable, Handle, Module, TypeInner,
};

use super::function::FunctionPrinter;
use super::names::Identifiers;
use super::types::{TypeNames, literal, qualifier};
use super::waits::WaitPoints;
use super::{CSource, Dialect, Printed, unprintable};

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

/// Prints a validated module, whose kernel is called `kernel_{name}`.
pub(super) fn print(
    module: &Module,
    info: &ModuleInfo,
    name: &str,
    weights: &[u32],
    dialect: Dialect,
) -> Printed<CSource> {
    let [main] = &module.entry_points[..] else {
        return unprintable("several entry points, or none");
    };
    let mut unit = TranslationUnit::new(module, info, weights);
    let uses = info.get_entry_point(0);
    let [x, y, z] = main.workgroup_size;
    let is_matrix =
        |(_, ty): (_, &naga::Type)| matches!(ty.inner, TypeInner::CooperativeMatrix { .. });
    let has_natives = module.functions.iter().any(|(_, x)| native_name(x).is_some());
    let prelude = dialect.prelude(module.types.iter().any(is_matrix), has_natives);
    let mut text = format!("{prelude}\n// ---- {name}.wgsl ----\n\n");
    text += &unit.types.definitions()?;
    text += &unit.define_constants()?;
    for (handle, function) in module.functions.iter().filter(|(_, x)| native_name(x).is_none()) {
        text += &unit.function(handle, function)?;
    }

    let mut body = FunctionPrinter::new(&unit, &main.function, uses);
    let launch_bytes = unit.declare_variables(&mut body, uses, dialect)?;
    for (argument, name) in main.function.arguments.iter().zip(body.arguments.clone()) {
        let ty = unit.types.name(argument.ty)?;
        body.line(format!("const {ty} {name} = wgsl_{}({x}u, {y}u, {z}u);", builtin(argument)?));
    }
    body.line("wgsl_begin();");
    let mut bound: Vec<_> = module.global_variables.iter().collect();
    bound.retain(|(_, global)| global.binding.is_some());
    bound.sort_by_key(|(_, global)| global.binding);
    let parameters = bound.iter().map(|&(global, _)| unit.parameter(global));
    let parameters = parameters.collect::<Printed<Vec<_>>>()?.join(",\n    ");
    let entry = format!("kernel_{name}");
    text += &format!("\nKERNEL({x}, {y}, {z}) void {entry}(\n    {parameters}) {{\n");
    text += &body.finish()?;
    Ok(CSource { text, entry, workgroup: main.workgroup_size, launch_bytes })
}

impl<'a> TranslationUnit<'a> {
    fn new(module: &'a Module, info: &'a ModuleInfo, weights: &[u32]) -> Self {
        let mut names = Identifiers::new();
        let types = TypeNames::new(module, &mut names);
        let mut fresh = |prefix: &str, name: &Option<String>| {
            names.fresh(&format!("{prefix}{}", name.as_deref().unwrap_or("unnamed")))
        };
        let globals = module.global_variables.iter().map(|(_, x)| fresh("", &x.name)).collect();
        // The prefix keeps them apart from the hundreds of functions that each dialect has.
        let name = |(_, x)| native_name(x).map_or_else(|| fresh("fn_", &x.name), String::from);
        let functions = module.functions.iter().map(name).collect();
        let waits = WaitPoints::find(module, info, weights);
        let constants = HashMap::new();
        Self { module, info, types, names, constants, globals, functions, waits }
    }

    /// Returns the definitions of the scalar constants. Any other is spelt out where it is used.
    fn define_constants(&mut self) -> Printed {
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

    fn function(&self, handle: Handle<Function>, function: &Function) -> Printed {
        let body = FunctionPrinter::new(self, function, &self.info[handle]);
        let own = (function.arguments.iter().zip(&body.arguments))
            .map(|(argument, name)| Ok(format!("{} {name}", self.types.name(argument.ty)?)));
        let globals = self.used_by(&self.info[handle]).map(|global| self.parameter(global));
        let parameters = own.chain(globals).collect::<Printed<Vec<_>>>()?.join(", ");
        let result = function.result.as_ref().map_or(Ok("void".into()), |x| self.types.name(x.ty));
        let name = &self.functions[handle.index()];
        Ok(format!("\nFUNCTION {} {name}({parameters}) {{\n{}", result?, body.finish()?))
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
    fn parameter(&self, handle: Handle<GlobalVariable>) -> Printed {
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

    /// Declares the kernel's workgroup and private variables. Returns the bytes of workgroup memory
    /// that the launch must request.
    fn declare_variables(
        &self,
        body: &mut FunctionPrinter,
        uses: &FunctionInfo,
        dialect: Dialect,
    ) -> Printed<u32> {
        let mut shared = Vec::new();
        for handle in self.used_by(uses) {
            let GlobalVariable { space, ty, init, .. } = self.module.global_variables[handle];
            let name = &self.globals[handle.index()];
            if space == AddressSpace::WorkGroup {
                let bytes = self.types.layout(ty)?[0].next_multiple_of(16);
                shared.push((self.types.elements(ty), name, bytes));
            } else if space == AddressSpace::Private {
                let value = init.map_or_else(|| body.zero(ty), |init| body.constant(init))?;
                body.line(format!("{} {name}[1] = {{{value}}};", self.types.name(ty)?));
            }
        }
        // The largest goes first, where it is aligned for any use.
        shared.sort_by_key(|&(.., bytes)| std::cmp::Reverse(bytes));
        let total: u32 = shared.iter().map(|&(.., bytes)| bytes).sum();
        let is_static = total <= dialect.max_static_bytes();
        let mut offset = 0;
        for ((element, len), name, bytes) in shared {
            let element = self.types.name(element)?;
            body.line(match is_static {
                true => format!("WORKGROUP_ARRAY({element}, {name}, {len});"),
                false => format!("WORKGROUP_SLICE({element}, {name}, {offset});"),
            });
            offset += bytes;
        }
        Ok(if is_static { 0 } else { total })
    }
}

/// Returns the name of the prelude's function that stands in for this one, if it is `native_`.
fn native_name(function: &Function) -> Option<&str> {
    let name = function.name.as_deref().filter(|name| name.starts_with("native_"))?;
    Some(name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
}

/// Returns the prelude's name for a built-in argument of the entry point.
fn builtin(argument: &FunctionArgument) -> Printed<&'static str> {
    let Some(Binding::BuiltIn(builtin)) = argument.binding else {
        return unprintable("a struct of built-in values");
    };
    Ok(match builtin {
        BuiltIn::GlobalInvocationId => "global_invocation_id",
        BuiltIn::LocalInvocationId => "local_invocation_id",
        BuiltIn::LocalInvocationIndex => "local_invocation_index",
        BuiltIn::WorkGroupId => "workgroup_id",
        BuiltIn::NumWorkGroups => "num_workgroups",
        BuiltIn::NumSubgroups => "num_subgroups",
        BuiltIn::SubgroupId => "subgroup_id",
        BuiltIn::SubgroupSize => "subgroup_size",
        BuiltIn::SubgroupInvocationId => "subgroup_invocation_id",
        other => return unprintable(other),
    })
}
