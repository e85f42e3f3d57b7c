//! Assembles a kernel's C source: the prelude, the declarations, the functions and the entry point.

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    AddressSpace, Binding, BuiltIn, Function, FunctionArgument, GlobalVariable, Handle, Module,
    TypeInner,
};

use super::function::FunctionPrinter;
use super::module::{TranslationUnit, native_name};
use super::{CSource, Dialect, Printed, unprintable};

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
    let mut unit = TranslationUnit::new(module, info, weights, dialect);
    let uses = info.get_entry_point(0);
    let [x, y, z] = main.workgroup_size;
    let is_matrix =
        |(_, ty): (_, &naga::Type)| matches!(ty.inner, TypeInner::CooperativeMatrix { .. });
    let has_warpgroups = unit.functions.iter().any(|name| name == "native_dot_rows");
    let prelude = dialect.prelude(module.types.iter().any(is_matrix), has_warpgroups);
    let mut text = format!("{prelude}\n// ---- {name}.wgsl ----\n\n");
    text += &unit.types.definitions()?;
    text += &unit.define_constants()?;
    let printed = module.functions.iter().filter(|(_, x)| native_name(x, dialect).is_none());
    for (handle, function) in printed {
        text += &print_function(&unit, handle, function)?;
    }

    let mut body = FunctionPrinter::new(&unit, &main.function, uses);
    let launch_bytes = declare_variables(&unit, &mut body, uses, dialect)?;
    for (argument, name) in main.function.arguments.iter().zip(body.arguments.clone()) {
        let ty = unit.types.name(argument.ty)?;
        body.line(format!("const {ty} {name} = wgsl_{}({x}u, {y}u, {z}u);", builtin(argument)?));
    }
    body.line("wgsl_begin();");
    let mut bound: Vec<_> = module.global_variables.iter().collect();
    bound.retain(|(_, global)| global.binding.is_some());
    bound.sort_by_key(|(_, global)| global.binding);
    let parameters = bound.iter().map(|&(global, _)| unit.parameter(global));
    let mut parameters = parameters.collect::<Printed<Vec<_>>>()?;
    if dialect == Dialect::Cuda {
        let buffers = bound.iter().filter(|(_, x)| matches!(x.space, AddressSpace::Storage { .. }));
        for (index, (global, _)) in buffers.enumerate() {
            parameters.push(format!("const u32 wgsl_prefetched_{index}"));
            let name = &unit.globals[global.index()];
            body.line(format!("wgsl_prefetch({name}, wgsl_prefetched_{index});"));
        }
    }
    let parameters = parameters.join(",\n    ");
    let entry = format!("kernel_{name}");
    text += &format!("\nKERNEL({x}, {y}, {z}) void {entry}(\n    {parameters}) {{\n");
    text += &body.finish()?;
    Ok(CSource { text, entry, workgroup: main.workgroup_size, launch_bytes })
}

/// Prints a function other than the entry point.
fn print_function(
    unit: &TranslationUnit,
    handle: Handle<Function>,
    function: &Function,
) -> Printed {
    let body = FunctionPrinter::new(unit, function, &unit.info[handle]);
    let own = (function.arguments.iter().zip(&body.arguments))
        .map(|(argument, name)| Ok(format!("{} {name}", unit.types.name(argument.ty)?)));
    let globals = unit.used_by(&unit.info[handle]).map(|global| unit.parameter(global));
    let parameters = own.chain(globals).collect::<Printed<Vec<_>>>()?.join(", ");
    let result = function.result.as_ref().map_or(Ok("void".into()), |x| unit.types.name(x.ty));
    let name = &unit.functions[handle.index()];
    Ok(format!("\nFUNCTION {} {name}({parameters}) {{\n{}", result?, body.finish()?))
}

/// Declares the kernel's workgroup and private variables. Returns the bytes of workgroup memory
/// that the launch must request.
fn declare_variables(
    unit: &TranslationUnit,
    body: &mut FunctionPrinter,
    uses: &FunctionInfo,
    dialect: Dialect,
) -> Printed<u32> {
    let mut shared = Vec::new();
    for handle in unit.used_by(uses) {
        let GlobalVariable { space, ty, init, .. } = unit.module.global_variables[handle];
        let name = &unit.globals[handle.index()];
        if space == AddressSpace::WorkGroup {
            let bytes = unit.types.layout(ty)?[0].next_multiple_of(16);
            shared.push((unit.types.elements(ty), name, bytes));
        } else if space == AddressSpace::Private {
            let value = init.map_or_else(|| body.zero(ty), |init| body.constant(init))?;
            body.line(format!("{} {name}[1] = {{{value}}};", unit.types.name(ty)?));
        }
    }
    // The largest goes first, where it is aligned for any use.
    shared.sort_by_key(|&(.., bytes)| std::cmp::Reverse(bytes));
    let total: u32 = shared.iter().map(|&(.., bytes)| bytes).sum();
    let is_static = total <= dialect.max_static_bytes();
    let mut offset = 0;
    for ((element, len), name, bytes) in shared {
        let element = unit.types.name(element)?;
        body.line(match is_static {
            true => format!("WORKGROUP_ARRAY({element}, {name}, {len});"),
            false => format!("WORKGROUP_SLICE({element}, {name}, {offset});"),
        });
        offset += bytes;
    }
    Ok(if is_static { 0 } else { total })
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
