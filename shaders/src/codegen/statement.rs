//! Statements: control flow, stores, calls, atomics and subgroup operations.

use naga::{
    AddressSpace, AtomicFunction, Barrier, Block, CollectiveOperation, CooperativeData, Direction,
    GatherMode, Statement, SwitchCase, SwitchValue, TypeInner,
};

use super::expression::snake_case;
use super::function::{ExprHandle, FunctionPrinter};
use super::types::{qualifier, simple_name};
use super::{Printed, unprintable};

impl FunctionPrinter<'_> {
    pub fn block(&mut self, block: &Block) -> Printed<()> {
        for statement in block {
            if self.unit.waits.precedes(statement) {
                self.effect("wgsl_await_inputs();")?;
            }
            self.statement(statement)?;
        }
        self.flush_loads()
    }

    fn statement(&mut self, statement: &Statement) -> Printed<()> {
        let (result, code) = match *statement {
            Statement::Emit(ref range) => return self.emit(range.clone()),
            // Names are unique in a function, so a block needs no scope of its own.
            Statement::Block(ref block) => return self.block(block),
            Statement::If { condition, ref accept, ref reject } => {
                return self.branch(condition, accept, reject);
            }
            Statement::Switch { selector, ref cases } => return self.switch(selector, cases),
            Statement::Loop { ref body, ref continuing, break_if } => {
                return self.repeat(body, continuing, break_if);
            }
            Statement::Break => (None, "break".into()),
            Statement::Continue => match self.loops.last() {
                Some(Some(label)) => (None, format!("goto {label}")),
                _ => (None, "continue".into()),
            },
            Statement::Return { value: None } => (None, "return".into()),
            Statement::Return { value: Some(x) } => (None, format!("return {}", self.value(x)?)),
            Statement::ControlBarrier(scope) => (None, barrier(scope)?.into()),
            Statement::Store { pointer, value } => {
                let place = self.whole_lvalue(pointer)?;
                let value = self.value(value)?;
                match self.is_atomic(pointer) {
                    true => (None, format!("wgsl_atomic_store(&{place}, {value})")),
                    false => (None, format!("{place} = {value}")),
                }
            }
            Statement::Atomic { pointer, fun, value, result } => {
                (result, self.atomic(pointer, fun, value)?)
            }
            Statement::WorkGroupUniformLoad { pointer, result } => {
                self.effect("wgsl_workgroup_barrier();")?;
                let place = self.whole_lvalue(pointer)?;
                self.effect_with_result(Some(result), place)?;
                (None, "wgsl_workgroup_barrier()".into())
            }
            Statement::Call { function, ref arguments, result } => {
                let unit = self.unit;
                let mut list = self.values(arguments)?;
                let globals = unit.used_by(&unit.info[function]);
                list.extend(globals.map(|global| unit.globals[global.index()].clone()));
                (result, format!("{}({})", unit.functions[function.index()], list.join(", ")))
            }
            Statement::SubgroupBallot { result, predicate } => {
                let predicate = predicate.map_or(Ok("true".into()), |x| self.value(x))?;
                (Some(result), format!("wgsl_subgroup_ballot({predicate})"))
            }
            Statement::SubgroupGather { mode, argument, result } => {
                (Some(result), self.gather(mode, argument)?)
            }
            Statement::SubgroupCollectiveOperation { op, collective_op, argument, result } => {
                let scan = match collective_op {
                    CollectiveOperation::Reduce => "",
                    CollectiveOperation::InclusiveScan => "inclusive_",
                    CollectiveOperation::ExclusiveScan => "exclusive_",
                };
                let name = format!("subgroup_{scan}{}", snake_case(op));
                (Some(result), self.call(&name, &[argument])?)
            }
            Statement::CooperativeStore { target, data } => {
                let name = self.type_name(target)?;
                let matrix = self.value(target)?;
                if name != "matrix_c" {
                    return unprintable("a store of an operand matrix");
                }
                (None, format!("wgsl_store_{name}({matrix}, {})", self.matrix_address(data)?))
            }
            ref other => return unprintable(other),
        };
        self.effect_with_result(result, code)
    }

    fn branch(&mut self, condition: ExprHandle, accept: &Block, reject: &Block) -> Printed<()> {
        let (condition, first, second) = match accept.is_empty() {
            true => (format!("!{}", self.operand(condition)?), reject, accept),
            false => (self.value(condition)?, accept, reject),
        };
        self.effect(format!("if ({condition}) {{"))?;
        self.block(first)?;
        if !second.is_empty() {
            self.line("} else {");
            self.block(second)?;
        }
        self.effect("}")
    }

    fn switch(&mut self, selector: ExprHandle, cases: &[SwitchCase]) -> Printed<()> {
        let selector = self.value(selector)?;
        self.effect(format!("switch ({selector}) {{"))?;
        for case in cases {
            self.line(match case.value {
                SwitchValue::I32(value) => format!("case {value}: {{"),
                SwitchValue::U32(value) => format!("case {value}u: {{"),
                SwitchValue::Default => "default: {".into(),
            });
            self.block(&case.body)?;
            self.line(if case.fall_through { "}" } else { "} break;" });
        }
        self.effect("}")
    }

    /// Prints a loop. A `continue` must still run the continuing block, so it becomes a `goto`.
    fn repeat(
        &mut self,
        body: &Block,
        continuing: &Block,
        break_if: Option<ExprHandle>,
    ) -> Printed<()> {
        let jumps = continues(body) && (!continuing.is_empty() || break_if.is_some());
        let label = jumps.then(|| self.names.fresh("continuing"));
        self.effect("for (;;) {")?;
        self.loops.push(label);
        let outside = jumps.then(|| self.named.clone());
        // C++ does not let a jump pass a declaration that is still in scope.
        if jumps {
            self.line("{");
        }
        self.block(body)?;
        if let (Some(label), Some(outside)) = (self.loops.pop().flatten(), outside) {
            self.line(format!("}} {label}:;"));
            for (value, name) in &mut self.named {
                if !outside.contains_key(value) {
                    name.clear();
                }
            }
        }
        self.block(continuing)?;
        if let Some(condition) = break_if {
            let condition = self.value(condition)?;
            self.effect(format!("if ({condition}) break;"))?;
        }
        self.effect("}")
    }

    fn atomic(&mut self, pointer: ExprHandle, fun: AtomicFunction, value: ExprHandle) -> Printed {
        let name = match fun {
            AtomicFunction::Exchange { compare: None } => "exchange".into(),
            AtomicFunction::Exchange { .. } => return unprintable("atomicCompareExchangeWeak"),
            other => snake_case(other),
        };
        self.call(&format!("atomic_{name}"), &[pointer, value])
    }

    fn gather(&mut self, mode: GatherMode, x: ExprHandle) -> Printed {
        let (name, lane) = match mode {
            GatherMode::BroadcastFirst => ("shuffle", "0u".into()),
            GatherMode::Broadcast(i) | GatherMode::Shuffle(i) => ("shuffle", self.value(i)?),
            GatherMode::ShuffleDown(i) => ("shuffle_down", self.value(i)?),
            GatherMode::ShuffleUp(i) => ("shuffle_up", self.value(i)?),
            GatherMode::ShuffleXor(i) => ("shuffle_xor", self.value(i)?),
            GatherMode::QuadSwap(Direction::X) => ("shuffle_xor", "1u".into()),
            GatherMode::QuadSwap(Direction::Y) => ("shuffle_xor", "2u".into()),
            GatherMode::QuadSwap(Direction::Diagonal) => ("shuffle_xor", "3u".into()),
            GatherMode::QuadBroadcast(_) => return unprintable("quadBroadcast"),
        };
        Ok(format!("wgsl_subgroup_{name}({}, {lane})", self.value(x)?))
    }

    /// Returns the arguments that locate a matrix: a pointer to scalars, the stride in scalars,
    /// whether rows are contiguous, and whether it is in workgroup memory.
    pub fn matrix_address(&mut self, data: CooperativeData) -> Printed {
        let (Some(space), Some((size, scalar))) = (
            self.ty(data.pointer).pointer_space(),
            self.pointee(data.pointer).vector_size_and_scalar(),
        ) else {
            return unprintable("a matrix in memory that is not scalars or vectors");
        };
        let scalar = simple_name(&TypeInner::Scalar(scalar))?;
        let width = size.map_or(1, u32::from);
        Ok(format!(
            "({}{scalar}*)&{}, {}u * {}, {}, {}",
            qualifier(space),
            self.lvalue(data.pointer)?,
            width.next_power_of_two(),
            self.operand(data.stride)?,
            data.row_major,
            space == AddressSpace::WorkGroup,
        ))
    }
}

fn barrier(scope: Barrier) -> Printed<&'static str> {
    match scope {
        Barrier::WORK_GROUP => Ok("wgsl_workgroup_barrier()"),
        Barrier::STORAGE => Ok("wgsl_storage_barrier()"),
        Barrier::SUB_GROUP => Ok("wgsl_subgroup_barrier()"),
        other => unprintable(other),
    }
}

/// Returns whether a loop's body has a `continue` of its own.
fn continues(block: &Block) -> bool {
    block.iter().any(|statement| match statement {
        Statement::Continue => true,
        Statement::Block(inner) => continues(inner),
        Statement::If { accept, reject, .. } => continues(accept) || continues(reject),
        Statement::Switch { cases, .. } => cases.iter().any(|case| continues(&case.body)),
        _ => false,
    })
}
