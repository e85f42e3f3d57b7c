//! The judge: each op in plain scalar Rust, with sums in f64. It shares no arithmetic with any
//! backend, and is itself checked against Hugging Face transformers.

mod attention;
mod blocks;
mod device;
mod experts;
mod ops;
mod recurrent;
mod rounding;
mod sample;

use std::collections::HashMap;

pub(crate) use blocks::block_scores;
pub use device::ReferenceDevice;
pub use ops::evaluate;
pub use recurrent::advance;
pub(crate) use rounding::{rounded_entries, rounded_product};

use crate::task::{NodeInput, Task};
use crate::{Error, Graph, Op, Result, Sizes, Spec, Tensor, Value};

/// Runs a graph node by node, with no pass and no plan in between.
pub struct Interpreter<'a> {
    graph: &'a Graph,
    pub(crate) state: HashMap<Value, Tensor>,
}

impl<'a> Interpreter<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, state: HashMap::new() }
    }

    /// One step. It gives every output by name, and keeps the state for the next step.
    pub fn run(
        &mut self,
        sizes: &Sizes,
        inputs: &[(&str, Tensor)],
    ) -> Result<HashMap<String, Tensor>> {
        let graph = self.graph;
        let mut results: Vec<Tensor> = Vec::new();
        for value in graph.values() {
            let node = &graph[value];
            let spec = node.ty.resolve(sizes)?;
            let result = match &node.op {
                Op::Input => given(&node.name, &spec, inputs)?,
                Op::State => self.state.get(&value).cloned().map_or_else(|| zeros(&spec), Ok)?,
                op => {
                    let inputs: Vec<_> = node.inputs.iter().map(|x| &results[x.0]).collect();
                    let (result, recurrence) = step(op, &inputs, &spec)?;
                    self.state.extend(recurrence.map(|state| (graph.owner(node.inputs[0]), state)));
                    result
                }
            };
            if node.is_state() {
                self.state.insert(graph.owner(value), result.clone());
            }
            results.push(result);
        }
        Ok(graph.outputs().map(|(name, x)| (name.into(), results[x.0].clone())).collect())
    }
}

/// Runs a task by its definition, and replaces the operands that it writes or updates.
pub fn run_task(task: &Task, operands: &mut [Tensor]) -> Result<()> {
    let mut results: Vec<Tensor> = Vec::new();
    for node in &task.definition {
        let fetch = |source: &NodeInput| match *source {
            NodeInput::Operand(operand) => operands[operand].clone(),
            NodeInput::Result(index) => results[index].clone(),
            NodeInput::Literal(value) => Tensor::scalar(value),
        };
        let inputs: Vec<_> = node.inputs.iter().map(fetch).collect();
        let (result, recurrence) = step(&node.op, &Vec::from_iter(&inputs), &node.spec)?;
        if let (Some(state), Some(recurrence)) = (recurrence, task.work.recurrence()) {
            operands[recurrence.state] = state;
        }
        if let Some(operand) = node.stored {
            operands[operand] = result.clone();
        }
        results.push(result);
    }
    Ok(())
}

/// A node's result, and what a recurrent one leaves in its state.
fn step(op: &Op, inputs: &[&Tensor], spec: &Spec) -> Result<(Tensor, Option<Tensor>)> {
    match op.is_recurrent() {
        true => advance(op, inputs, spec).map(|[result, state]| (result, Some(state))),
        false => Ok((evaluate(op, inputs, spec)?, None)),
    }
}

fn given(name: &str, spec: &Spec, inputs: &[(&str, Tensor)]) -> Result<Tensor> {
    match inputs.iter().find(|(other, _)| *other == name) {
        Some((_, tensor)) if tensor.spec() == spec => Ok(tensor.clone()),
        Some((_, tensor)) => {
            Err(Error::Input(format!("input \"{name}\" is {spec}, found {}", tensor.spec())))
        }
        None => Err(Error::Input(format!("input \"{name}\" is not given"))),
    }
}

fn zeros(spec: &Spec) -> Result<Tensor> {
    Tensor::new(spec.dtype, &spec.shape, vec![0_u8; spec.bytes()])
}
