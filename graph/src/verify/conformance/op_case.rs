//! Builds and runs the case for an op: a small graph with seeded inputs, on a device and on the
//! reference, at several row counts.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use super::case::{Case, CaseResult};
use super::guarded;
use crate::compare::{TASK_ERROR, TASK_ERROR_8_BIT, relative_error};
use crate::reference::Interpreter;
use crate::task::Access;
use crate::verify::random::{self, Rng};
use crate::{
    Audit, Builder, DType, Device, Dim, Error, Gate, Graph, Mode, Place, Plan, Program, Result,
    Rounding, Session, Sizes, Stage, Tensor, Type, Value,
};

pub(super) const ROWS: &str = "rows";
/// Up to this many rows, the bits of a row do not depend on how many rows there are.
const INVARIANT_ROWS: usize = 8;
/// Rows take these magnitudes in turn: 3e5 overflows f16, and 1e-6 vanishes in it.
const MAGNITUDES: [f32; 4] = [1.0, 3e5, 0.03, 1e-6];

/// Returns a case that checks the values that `build` returns, and all state. A run with fewer rows
/// gets the first rows of the same inputs.
pub(super) fn case(
    name: impl Into<String>,
    row_counts: &[usize],
    build: impl Fn(&CaseBuilder) -> Result<Vec<Value>> + Send + Sync + 'static,
) -> Case {
    with_fusion(name.into(), row_counts.to_vec(), &[true], Gate::Open, Box::new(build))
}

/// Returns a [`case`] that runs behind the gate, which must find no fault.
pub(super) fn gated_case(
    name: &str,
    row_counts: &[usize],
    build: impl Fn(&CaseBuilder) -> Result<Vec<Value>> + Send + Sync + 'static,
) -> Case {
    with_fusion(name.into(), row_counts.to_vec(), &[true], Gate::Refuse, Box::new(build))
}

/// Returns a [`gated_case`] that also runs with fusion off.
pub(super) fn case_fused_and_not(
    name: String,
    row_counts: &[usize],
    build: impl Fn(&CaseBuilder) -> Result<Vec<Value>> + Send + Sync + 'static,
) -> Case {
    with_fusion(name, row_counts.to_vec(), &[true, false], Gate::Refuse, Box::new(build))
}

type Build = dyn Fn(&CaseBuilder) -> Result<Vec<Value>> + Send + Sync;

fn with_fusion(
    name: String,
    row_counts: Vec<usize>,
    fusion: &'static [bool],
    gate: Gate,
    build: Box<Build>,
) -> Case {
    let seed = name.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
    Case::new(name, move |device| {
        let builder = CaseBuilder {
            inner: Builder::new(),
            rows: row_counts.iter().copied().max().unwrap_or(1),
            rng: RefCell::new(Rng::with_seed(seed)),
            given: RefCell::default(),
        };
        for (i, value) in build(&builder)?.into_iter().enumerate() {
            builder.output(&format!("output {i}"), value)?;
        }
        let graph = builder.inner.finish();
        let runner = CaseRunner { graph, given: builder.given.into_inner(), gate };
        let mut outcome = CaseResult::default();
        fusion
            .iter()
            .try_for_each(|&fuse| runner.check(device, &row_counts, fuse, &mut outcome))?;
        Ok(outcome)
    })
}

/// A [`Builder`] whose inputs and state come with their contents.
pub(super) struct CaseBuilder {
    inner: Builder,
    /// The largest row count.
    pub rows: usize,
    rng: RefCell<Rng>,
    given: RefCell<Vec<(Value, Tensor)>>,
}

impl Deref for CaseBuilder {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.inner
    }
}

impl CaseBuilder {
    pub fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    pub fn random(&self, dtype: DType, shape: &[usize], scale: f32) -> Result<Tensor> {
        random::tensor(&mut self.rng(), dtype, shape, scale)
    }

    /// Adds an input `[rows, entry..]` whose values are of about the size `scale`.
    pub fn floats(&self, entry: &[usize], scale: f32) -> Result<Value> {
        self.per_row(self.random(DType::F32, &[&[self.rows], entry].concat(), scale)?)
    }

    /// Adds an input `[rows, entry..]` whose rows range from tiny to huge.
    pub fn extremes(&self, entry: &[usize]) -> Result<Value> {
        let row = |scale: &f32| random::floats(&mut self.rng(), entry.iter().product(), *scale);
        let values = MAGNITUDES.iter().cycle().take(self.rows).flat_map(row).collect();
        self.per_row(Tensor::from_f32(&[&[self.rows], entry].concat(), values)?)
    }

    /// Adds an input `[rows]` that repeats `ids`.
    pub fn ids(&self, ids: &[u32]) -> Result<Value> {
        let ids = ids.iter().copied().cycle().take(self.rows).collect();
        self.per_row(Tensor::from_u32(&[self.rows], ids)?)
    }

    /// Adds an input whose first axis is the row count.
    pub fn per_row(&self, tensor: Tensor) -> Result<Value> {
        let mut shape = Type::from(tensor.spec()).shape;
        shape[0] = ROWS.into();
        self.given_input(shape, tensor)
    }

    /// Adds an input whose shape is the same at every row count.
    pub fn fixed(&self, tensor: Tensor) -> Result<Value> {
        self.given_input(Type::from(tensor.spec()).shape, tensor)
    }

    pub fn weight(&self, dtype: DType, shape: &[usize], scale: f32) -> Result<Value> {
        Ok(self.constant("weight", self.random(dtype, shape, scale)?))
    }

    /// Adds state that holds `tensor` at the start of each run.
    pub fn initial_state(&self, tensor: Tensor) -> Result<Value> {
        let name = format!("state {}", self.given.borrow().len());
        let value = self.state(&name, tensor.dtype(), tensor.shape())?;
        self.given.borrow_mut().push((value, tensor));
        Ok(value)
    }

    fn given_input(&self, shape: Vec<Dim>, tensor: Tensor) -> Result<Value> {
        let name = format!("input {}", self.given.borrow().len());
        let value = self.input(&name, tensor.dtype(), shape)?;
        self.given.borrow_mut().push((value, tensor));
        Ok(value)
    }
}

/// A case's finished graph, with the contents of its inputs and state.
struct CaseRunner {
    graph: Graph,
    given: Vec<(Value, Tensor)>,
    gate: Gate,
}

/// Outputs and state, by name.
type Results = HashMap<String, Tensor>;

impl CaseRunner {
    fn check(
        &self,
        device: &Arc<dyn Device>,
        row_counts: &[usize],
        fuse: bool,
        outcome: &mut CaseResult,
    ) -> Result<()> {
        let mut session = Session::new(self.graph.clone(), device.clone())?;
        session.options.gate = self.gate;
        session.options.cache = None;
        session.options.fuse = fuse;
        let mut few_rows = None;
        for &rows in row_counts {
            let outputs: Vec<_> = self.graph.outputs().map(|(name, _)| name).collect();
            let plan = session.plan(&Sizes::new().with(ROWS, rows), &outputs)?;
            let kernels: Vec<_> = plan.stages.iter().map(|x| x.kernel.name.clone()).collect();
            let wrong = |fault| Error::Wrong(format!("at {rows} rows, {fault}; ran {kernels:?}"));
            let bound = bound(&plan).map_err(wrong)?;
            let is_rounded = bound > TASK_ERROR;
            outcome.note_kernels(&plan);

            let expected = self.on_reference(&plan.sizes)?;
            let mut program = session.load(plan)?;
            let found = self.on_device(&**device, &mut program, Mode::Eager)?;
            let replayed = self.on_device(&**device, &mut program, Mode::Graph)?;
            let mut names: Vec<_> = expected.keys().collect();
            names.sort();
            for name in names {
                let error = distance(&found[name], &expected[name], bound)
                    .map_err(|fault| wrong(format!("{name} {fault}")))?;
                if !is_rounded {
                    outcome.share_of_bound = outcome.share_of_bound.max(error / bound);
                }
                if replayed[name].bytes() != found[name].bytes() {
                    return Err(wrong(format!("{name} differs between eager and graph mode")));
                }
            }
            if is_rounded {
                for audit in self.audit_rounding(&**device, &program)? {
                    if !audit.passed() {
                        let node = &program.plan().graph[audit.node].name;
                        return Err(wrong(format!("\"{node}\" {audit}")));
                    }
                    outcome.share_of_bound = outcome.share_of_bound.max(audit.error / audit.bound);
                }
            }
            if rows <= INVARIANT_ROWS {
                let fewer = few_rows.replace(found.clone());
                fewer.map_or(Ok(()), |fewer| self.same_rows(&fewer, &found)).map_err(wrong)?;
            }
        }
        Ok(())
    }

    fn inputs(&self, sizes: &Sizes) -> Result<Vec<(&str, Tensor)>> {
        let inputs = self.given.iter().filter(|(value, _)| !self.graph[*value].is_state());
        let first_rows = inputs.map(|(value, tensor)| {
            let node = &self.graph[*value];
            Ok((node.name.as_str(), tensor.narrow(0..node.ty.resolve(sizes)?.shape[0])?))
        });
        first_rows.collect()
    }

    fn states(&self) -> impl Iterator<Item = &(Value, Tensor)> {
        self.given.iter().filter(|(value, _)| self.graph[*value].is_state())
    }

    fn on_reference(&self, sizes: &Sizes) -> Result<Results> {
        let mut interpreter = Interpreter::new(&self.graph);
        interpreter.state.extend(self.states().cloned());
        let mut results = interpreter.run(sizes, &self.inputs(sizes)?)?;
        let states = interpreter.state.into_iter();
        results.extend(states.map(|(value, tensor)| (self.graph[value].name.clone(), tensor)));
        Ok(results)
    }

    fn load_inputs(&self, device: &dyn Device, program: &Program) -> Result<()> {
        let inputs = self.inputs(&program.plan().sizes)?;
        guarded::poison_scratch(device, program)?;
        inputs.iter().try_for_each(|(name, tensor)| program.write(name, tensor))?;
        for (value, tensor) in self.states() {
            device.write(guarded::buffer(program, Place::State(*value))?, 0, tensor.bytes())?;
        }
        Ok(())
    }

    /// Runs eagerly, and compares all that each rounding launch writes with a reference that
    /// rounds the same way.
    fn audit_rounding(&self, device: &dyn Device, program: &Program) -> Result<Vec<Audit>> {
        self.load_inputs(device, program)?;
        let mut audits = Vec::new();
        for (index, stage) in program.plan().stages.iter().enumerate() {
            match rounds(stage) {
                true => audits.push(program.audit_exhaustively(index)?),
                false => device.launch(&program.launches()[index])?,
            }
        }
        Ok(audits)
    }

    fn on_device(&self, device: &dyn Device, program: &mut Program, mode: Mode) -> Result<Results> {
        self.load_inputs(device, program)?;
        program.run(mode)?;

        let mut results = Results::new();
        for (name, _) in self.graph.outputs() {
            results.insert(name.into(), program.read(name)?);
        }
        for (value, before) in self.states() {
            let buffer = guarded::buffer(program, Place::State(*value))?;
            let bytes = guarded::read(device, buffer, 0, before.bytes().len())?;
            let after = Tensor::new(before.dtype(), before.shape(), bytes)?;
            results.insert(self.graph[*value].name.clone(), after);
        }
        Ok(results)
    }

    /// Checks that the rows that two runs have in common have the same bits.
    fn same_rows(&self, first: &Results, second: &Results) -> Result<(), String> {
        let has_rows = |value: Value| self.graph[value].ty.shape.first() == Some(&ROWS.into());
        for (name, _) in self.graph.outputs().filter(|(_, value)| has_rows(*value)) {
            if first[name].bytes().iter().zip(second[name].bytes()).any(|(a, b)| a != b) {
                return Err(format!("{name} has other bits than at {}", first[name].shape()[0]));
            }
        }
        Ok(())
    }
}

/// Returns whether a stage rounds activations or KV entries to 8 bits.
fn rounds(stage: &Stage) -> bool {
    let mut operands = stage.task.operands.iter();
    stage.kernel.rounding != Rounding::None
        || operands.any(|x| x.access == Access::Update && x.spec.dtype == DType::Int8)
}

/// Returns the bound for the whole graph against the interpreter, which does not round as kernels
/// do.
fn bound(plan: &Plan) -> Result<f64, String> {
    let mut bound = TASK_ERROR;
    for stage in plan.stages.iter().filter(|stage| rounds(stage)) {
        if !stage.task.operands.iter().any(|operand| operand.spec.dtype.is_quantized()) {
            return Err("a kernel rounds activations to 8 bits for float weights".into());
        }
        bound = TASK_ERROR_8_BIT;
    }
    Ok(bound)
}

/// Returns the relative error if it is within `bound`, or else what is wrong and where.
fn distance(found: &Tensor, expected: &Tensor, bound: f64) -> Result<f64, String> {
    if let (Ok(found), Ok(expected)) = (found.to_u32(), expected.to_u32()) {
        return match found.iter().zip(&expected).position(|(a, b)| a != b) {
            Some(i) => Err(format!("has {} for {} at {i}", found[i], expected[i])),
            None => Ok(0.0),
        };
    }
    // The reference holds a NaN only in poisoned state, which must stay as it is.
    let pairs = found.to_f32().into_iter().zip(expected.to_f32());
    let pairs = pairs.map(|(a, b)| if a.is_nan() && b.is_nan() { (0.0, 0.0) } else { (a, b) });
    let len = found.spec().row_len();
    let (found, expected): (Vec<_>, Vec<_>) = pairs.unzip();
    let mut worst = 0.0;
    for (row, (found, expected)) in found.chunks(len).zip(expected.chunks(len)).enumerate() {
        let error = relative_error(found, expected, len);
        if error >= bound {
            let gap = |i: &usize| (found[*i] - expected[*i]).abs();
            let i = (0..len).max_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(0);
            let (a, b) = (found[i], expected[i]);
            return Err(format!("is off by {error:.1e} in row {row}: {a:e} for {b:e} at {i}"));
        }
        worst = error.max(worst);
    }
    Ok(worst)
}
