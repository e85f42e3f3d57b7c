//! Runs whole graphs and tasks, one node at a time.

use std::collections::HashMap;

use super::ops::evaluate;
use super::recurrent::advance;
use crate::task::{NodeInput, Task};
use crate::{Error, Graph, Op, Result, Sizes, Spec, Tensor, Value};

/// An interpreter that runs a graph node by node, with no pass and no plan in between.
pub struct Interpreter<'a> {
    graph: &'a Graph,
    pub(crate) state: HashMap<Value, Tensor>,
}

impl<'a> Interpreter<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, state: HashMap::new() }
    }

    /// Runs one step and returns every output by name. State is kept for the next step.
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
                _ => {
                    let op = &graph.op_at(node, sizes)?;
                    let inputs: Vec<_> = node.inputs.iter().map(|x| &results[x.0]).collect();
                    let (result, new_state) = step(op, &inputs, &spec)?;
                    self.state.extend(new_state.map(|state| (graph.owner(node.inputs[0]), state)));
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
        let (result, new_state) = step(&node.op, &Vec::from_iter(&inputs), &node.spec)?;
        if let (Some(state), Some(recurrence)) = (new_state, task.work.recurrence()) {
            operands[recurrence.state] = state;
        }
        if let Some(operand) = node.stored {
            operands[operand] = result.clone();
        }
        results.push(result);
    }
    Ok(())
}

/// Returns a node's result, and the state that a recurrent node leaves.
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
