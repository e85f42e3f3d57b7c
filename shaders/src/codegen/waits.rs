//! Where a kernel waits for the one before it.
//!
//! On some devices a kernel starts while earlier ones still run. Until it calls
//! `wgsl_await_inputs` it may read weights and touch no other binding. The call goes as late as
//! that allows, though never into a loop, so a matrix product has its first weights on their way.

use std::collections::HashSet;

use naga::valid::ModuleInfo;
use naga::{AddressSpace, Block, Expression, Function, GlobalVariable, Handle, Module, Statement};

/// The statements that a wait must precede, by their addresses.
pub(super) struct WaitPoints(HashSet<*const Statement>);

/// A walk over a kernel that collects its [`WaitPoints`].
struct WaitSearch<'a> {
    module: &'a Module,
    info: &'a ModuleInfo,
    weights: &'a [u32],
    waits: WaitPoints,
}

impl WaitPoints {
    /// Finds the waits of a kernel in which the bindings `weights` may be read early.
    pub fn find(module: &Module, info: &ModuleInfo, weights: &[u32]) -> Self {
        let mut search = WaitSearch { module, info, weights, waits: Self(HashSet::new()) };
        for main in &module.entry_points {
            search.guard(&main.function, &main.function.body);
        }
        search.waits
    }

    pub fn precedes(&self, statement: &Statement) -> bool {
        self.0.contains(&std::ptr::from_ref(statement))
    }
}

impl WaitSearch<'_> {
    /// Adds waits to a block that may be entered before any wait. Returns whether every path through
    /// the block has waited by its end.
    fn guard(&mut self, function: &Function, block: &Block) -> bool {
        block.iter().any(|statement| match statement {
            _ if !self.touches(function, statement) => false,
            Statement::Block(inner) => self.guard(function, inner),
            Statement::If { accept, reject, .. } => {
                self.guard(function, accept) & self.guard(function, reject)
            }
            // Only a function that reads weights gains, and others may be called in hot loops.
            &Statement::Call { function: callee, .. }
                if self.uses(callee, |x| self.is_weight(x)) =>
            {
                let callee = &self.module.functions[callee];
                self.guard(callee, &callee.body);
                false
            }
            _ => {
                self.waits.0.insert(statement);
                true
            }
        })
    }

    /// Returns whether a statement accesses a binding that an earlier kernel may still be using.
    fn touches(&self, function: &Function, statement: &Statement) -> bool {
        let within = |block: &Block| block.iter().any(|inner| self.touches(function, inner));
        let reaches = |pointer: Handle<Expression>| {
            let global = function.originating_global(pointer);
            global.is_some_and(|global| self.may_change(&self.module.global_variables[global]))
        };
        match statement {
            Statement::Emit(range) => {
                range.clone().any(|value| match function.expressions[value] {
                    Expression::Load { pointer } => reaches(pointer),
                    Expression::CooperativeLoad { data, .. } => reaches(data.pointer),
                    _ => false,
                })
            }
            Statement::Block(inner) => within(inner),
            Statement::If { accept, reject, .. } => within(accept) || within(reject),
            Statement::Switch { cases, .. } => cases.iter().any(|case| within(&case.body)),
            Statement::Loop { body, continuing, .. } => within(body) || within(continuing),
            Statement::Store { pointer, .. } | Statement::Atomic { pointer, .. } => {
                reaches(*pointer)
            }
            Statement::CooperativeStore { data, .. } => reaches(data.pointer),
            Statement::Call { function, .. } => self.uses(*function, |x| self.may_change(x)),
            _ => false,
        }
    }

    fn uses(&self, function: Handle<Function>, matches: impl Fn(&GlobalVariable) -> bool) -> bool {
        let mut globals = self.module.global_variables.iter();
        globals.any(|(handle, global)| matches(global) && !self.info[function][handle].is_empty())
    }

    fn is_weight(&self, global: &GlobalVariable) -> bool {
        global.binding.is_some_and(|binding| self.weights.contains(&binding.binding))
    }

    fn may_change(&self, global: &GlobalVariable) -> bool {
        matches!(global.space, AddressSpace::Storage { .. }) && !self.is_weight(global)
    }
}
