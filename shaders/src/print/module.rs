//! A module's types, constants, variables and function headers.

use std::collections::HashMap;

use naga::valid::{FunctionInfo, GlobalUse, ModuleInfo};
use naga::{
    AddressSpace, Binding, BuiltIn, Constant, Expression, Function, FunctionArgument,
    GlobalVariable, Handle, Module, TypeInner,
};

use super::function::Body;
use super::names::Names;
use super::types::{Types, literal, qualifier};
use super::waits::Waits;
use super::{Dialect, Printed, Source, refuse};

/// What all functions of a module share.
pub(super) struct Unit<'a> {
    pub module: &'a Module,
    pub info: &'a ModuleInfo,
    pub types: Types<'a>,
    pub names: Names,
    pub constants: HashMap<Handle<Constant>, String>,
    pub globals: Vec<String>,
    pub functions: Vec<String>,
    pub waits: Waits,
}

pub(super) fn print(
    module: &Module,
    info: &ModuleInfo,
    name: &str,
    fixed: &[u32],
    dialect: Dialect,
) -> Printed<Source> {
    let [main] = &module.entry_points[..] else { return refuse("several entry points, or none") };
    let (mut unit, uses) = (Unit::new(module, info, fixed), info.get_entry_point(0));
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

    let mut body = Body::new(&unit, &main.function, uses);
    let launch_bytes = unit.declare_variables(&mut body, uses, dialect)?;
    for (argument, name) in main.function.arguments.iter().zip(body.arguments.clone()) {
        let (ty, [x, y, z]) = (unit.types.name(argument.ty)?, main.workgroup_size);
        body.line(format!("const {ty} {name} = wgsl_{}({x}u, {y}u, {z}u);", builtin(argument)?));
    }
    body.line("wgsl_begin();");
    let mut bound: Vec<_> = module.global_variables.iter().collect();
    bound.retain(|(_, global)| global.binding.is_some());
    bound.sort_by_key(|(_, global)| global.binding);
    let parameters = bound.iter().map(|&(global, _)| unit.parameter(global));
    let parameters = parameters.collect::<Printed<Vec<_>>>()?.join(",\n    ");
    let ([x, y, z], entry) = (main.workgroup_size, format!("kernel_{name}"));
    text += &format!("\nKERNEL({x}, {y}, {z}) void {entry}(\n    {parameters}) {{\n");
    text += &body.finish()?;
    Ok(Source { text, entry, workgroup: main.workgroup_size, launch_bytes })
}

impl<'a> Unit<'a> {
    fn new(module: &'a Module, info: &'a ModuleInfo, fixed: &[u32]) -> Self {
        let mut names = Names::new();
        let types = Types::new(module, &mut names);
        let mut fresh = |prefix: &str, name: &Option<String>| {
            names.fresh(&format!("{prefix}{}", name.as_deref().unwrap_or("unnamed")))
        };
        let globals = module.global_variables.iter().map(|(_, x)| fresh("", &x.name)).collect();
        // The prefix keeps them apart from the hundreds of functions that each dialect has.
        let name = |(_, x)| native_name(x).map_or_else(|| fresh("fn_", &x.name), String::from);
        let functions = module.functions.iter().map(name).collect();
        let waits = Waits::place(module, info, fixed);
        let constants = HashMap::new();
        Self { module, info, types, names, constants, globals, functions, waits }
    }

    /// Scalars keep their names. Any other constant is spelt out where it is used.
    fn define_constants(&mut self) -> Printed {
        let mut text = String::new();
        for (handle, constant) in self.module.constants.iter() {
            let value = &self.module.global_expressions[constant.init];
            if let (Some(name), &Expression::Literal(value)) = (&constant.name, value)
                && value.width() == 4
            {
                let (ty, name) = (self.types.name(constant.ty)?, self.names.fresh(name));
                text += &format!("CONSTANT {ty} {name} = {};\n", literal(value)?);
                self.constants.insert(handle, name);
            }
        }
        Ok(text)
    }

    fn function(&self, handle: Handle<Function>, function: &Function) -> Printed {
        let body = Body::new(self, function, &self.info[handle]);
        let own = (function.arguments.iter().zip(&body.arguments))
            .map(|(argument, name)| Ok(format!("{} {name}", self.types.name(argument.ty)?)));
        let globals = self.used_by(&self.info[handle]).map(|global| self.parameter(global));
        let parameters = own.chain(globals).collect::<Printed<Vec<_>>>()?.join(", ");
        let result = function.result.as_ref().map_or(Ok("void".into()), |x| self.types.name(x.ty));
        let name = &self.functions[handle.index()];
        Ok(format!("\nFUNCTION {} {name}({parameters}) {{\n{}", result?, body.finish()?))
    }

    /// C has no variables that belong to a launch, so a function is handed those that it uses.
    pub fn used_by(&self, uses: &FunctionInfo) -> impl Iterator<Item = Handle<GlobalVariable>> {
        let all = self.module.global_variables.iter().map(|(handle, _)| handle);
        all.filter(|&global| !uses[global].is_empty())
    }

    /// Whether it is a bare array in C, rather than a pointer to one value.
    pub fn is_bare_array(&self, global: Handle<GlobalVariable>) -> bool {
        let GlobalVariable { space, ty, .. } = self.module.global_variables[global];
        matches!(space, AddressSpace::Storage { .. } | AddressSpace::WorkGroup)
            && matches!(self.module.types[ty].inner, TypeInner::Array { .. })
    }

    fn parameter(&self, handle: Handle<GlobalVariable>) -> Printed {
        let (global, name) = (&self.module.global_variables[handle], &self.globals[handle.index()]);
        if !global.memory_decorations.is_empty() {
            return refuse(global.memory_decorations);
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
            other => return refuse(other),
        })
    }

    /// Gives the workgroup memory that the launch must ask for.
    fn declare_variables(
        &self,
        body: &mut Body,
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
        let (is_declared, mut offset) = (total <= dialect.most_declared_bytes(), 0);
        for ((element, len), name, bytes) in shared {
            let element = self.types.name(element)?;
            body.line(match is_declared {
                true => format!("WORKGROUP_ARRAY({element}, {name}, {len});"),
                false => format!("WORKGROUP_SLICE({element}, {name}, {offset});"),
            });
            offset += bytes;
        }
        Ok(if is_declared { 0 } else { total })
    }
}

fn native_name(function: &Function) -> Option<&str> {
    let name = function.name.as_deref().filter(|name| name.starts_with("native_"))?;
    Some(name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
}

fn builtin(argument: &FunctionArgument) -> Printed<&'static str> {
    let Some(Binding::BuiltIn(builtin)) = argument.binding else {
        return refuse("a struct of built-in values");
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
        other => return refuse(other),
    })
}
