//! Where a kernel waits for the one before it.
//!
//! On some devices a kernel starts while earlier ones still run. Until it calls
//! `wgsl_await_inputs` it may read weights and touch no other binding. The call goes as late as
//! that allows, though never into a loop, so a matrix product has its first weights on their way.

use std::collections::HashSet;

use naga::valid::ModuleInfo;
use naga::{AddressSpace, Block, Expression, Function, GlobalVariable, Handle, Module, Statement};

/// The addresses of the statements that a wait precedes.
pub(super) struct Waits(HashSet<*const Statement>);

struct Search<'a> {
    module: &'a Module,
    info: &'a ModuleInfo,
    fixed: &'a [u32],
    waits: Waits,
}

impl Waits {
    pub fn place(module: &Module, info: &ModuleInfo, fixed: &[u32]) -> Self {
        let mut search = Search { module, info, fixed, waits: Self(HashSet::new()) };
        for main in &module.entry_points {
            search.guard(&main.function, &main.function.body);
        }
        search.waits
    }

    pub fn precedes(&self, statement: &Statement) -> bool {
        self.0.contains(&std::ptr::from_ref(statement))
    }
}

impl Search<'_> {
    /// Guards a block that may be entered before any wait. True if its end is reached only after.
    fn guard(&mut self, function: &Function, block: &Block) -> bool {
        block.iter().any(|statement| match statement {
            _ if !self.touches(function, statement) => false,
            Statement::Block(inner) => self.guard(function, inner),
            Statement::If { accept, reject, .. } => {
                self.guard(function, accept) & self.guard(function, reject)
            }
            // Only a function that reads weights gains, and others may be called in hot loops.
            &Statement::Call { function: callee, .. }
                if self.uses(callee, |x| self.is_fixed(x)) =>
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

    fn touches(&self, function: &Function, statement: &Statement) -> bool {
        let within = |block: &Block| block.iter().any(|inner| self.touches(function, inner));
        let reaches = |pointer: Handle<Expression>| {
            let global = function.originating_global(pointer);
            global.is_some_and(|global| self.changes(&self.module.global_variables[global]))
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
            Statement::Call { function, .. } => self.uses(*function, |x| self.changes(x)),
            _ => false,
        }
    }

    fn uses(&self, function: Handle<Function>, such: impl Fn(&GlobalVariable) -> bool) -> bool {
        let mut globals = self.module.global_variables.iter();
        globals.any(|(handle, global)| such(global) && !self.info[function][handle].is_empty())
    }

    fn is_fixed(&self, global: &GlobalVariable) -> bool {
        global.binding.is_some_and(|binding| self.fixed.contains(&binding.binding))
    }

    fn changes(&self, global: &GlobalVariable) -> bool {
        matches!(global.space, AddressSpace::Storage { .. }) && !self.is_fixed(global)
    }
}
