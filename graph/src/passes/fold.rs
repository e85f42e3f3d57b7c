//! Computes once what depends on constants alone.

use crate::{Graph, Op, Result, Sizes, Tensor, reference};

/// Larger results are left to the device, so that a broadcast cannot fill the host's memory.
const MAX_GROWTH: usize = 1 << 20;

/// Every value keeps its identity. A weight that is only reshaped or cut into rows keeps its
/// stored type and its bytes.
pub(crate) fn fold_constants(mut graph: Graph) -> Result<Graph> {
    for value in graph.values() {
        let node = &graph[value];
        let constant = |input: &_| match &graph[*input].op {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        };
        let inputs: Option<Vec<&Tensor>> = node.inputs.iter().map(constant).collect();
        let (Some(inputs), Ok(spec)) = (inputs, node.ty.resolve(&Sizes::new())) else { continue };
        let given: usize = inputs.iter().map(|input| input.spec().elements()).sum();
        if node.op.is_leaf() || spec.elements() > given + MAX_GROWTH {
            continue;
        }
        let view = match &node.op {
            Op::Reshape(_) => inputs[0].reshape(&spec.shape).ok(),
            Op::Slice { axis: 0, range } => inputs[0].narrow(range.clone()).ok(),
            _ => None,
        };
        let tensor = view.map_or_else(|| reference::evaluate(&node.op, &inputs, &spec), Ok)?;
        let node = &mut graph.nodes[value.0];
        node.ty = tensor.spec().into();
        node.op = Op::Constant(tensor);
        node.inputs.clear();
    }
    Ok(graph)
}
