//! Constant folding: computes once what depends on constants alone.

use rayon::prelude::*;

use crate::verify::random::encode;
use crate::{DType, Graph, Node, Op, Result, Sizes, Tensor, reference};

/// How many elements a result may have beyond its inputs. Larger results are left to the device, so
/// that a broadcast cannot fill the host's memory.
const MAX_GROWTH: usize = 1 << 20;
/// All results together are at most this many times the constants given, so that a long chain
/// cannot fill it either.
const MAX_COPIES: usize = 4;

/// Replaces each node that depends only on constants with its result. Every value keeps its index.
/// A weight that is only reshaped or cut into rows keeps its stored type and its bytes.
pub(crate) fn fold_constants(mut graph: Graph) -> Result<Graph> {
    let given: usize = graph.nodes.iter().filter_map(constant).map(|x| x.spec().elements()).sum();
    let mut budget = MAX_COPIES * (given + MAX_GROWTH);
    graph.owners.clear();
    for mut node in std::mem::take(&mut graph.nodes) {
        if let Some(tensor) = fold(&graph, &node, &mut budget)? {
            node.ty = tensor.spec().into();
            node.op = Op::Constant(tensor);
            node.inputs.clear();
        }
        graph.push(node);
    }
    Ok(graph)
}

/// Returns a node's result, if it is constant and fits in the `budget` of elements.
fn fold(graph: &Graph, node: &Node, budget: &mut usize) -> Result<Option<Tensor>> {
    let inputs: Option<Vec<_>> = node.inputs.iter().map(|&x| constant(&graph[x])).collect();
    let sizes = Sizes::new();
    let (Some(inputs), Ok(spec)) = (inputs, node.ty.resolve(&sizes)) else { return Ok(None) };
    let Ok(op) = graph.op_at(node, &sizes) else { return Ok(None) };
    let view = match &node.op {
        Op::Reshape(_) => inputs[0].reshape(&spec.shape).ok(),
        Op::Slice { axis: 0, range } => inputs[0].narrow(range.clone()).ok(),
        Op::Slice { axis, range } if axis + 1 < spec.shape.len() => {
            inputs[0].narrow_axis(*axis, range.clone()).ok()
        }
        _ => None,
    };
    let given: usize = inputs.iter().map(|input| input.spec().elements()).sum();
    if view.is_some() || node.op.is_leaf() || spec.elements() > (given + MAX_GROWTH).min(*budget) {
        return Ok(view);
    }
    *budget -= spec.elements();
    match &op {
        Op::Transpose { axes } if axes == &[1, 0] => transposed(inputs[0]).map(Some),
        // The reference would be slow over these, however small their results are.
        op if reference::batched::is_batched(op) => Ok(None),
        op => reference::evaluate(op, &inputs, &spec).map(Some),
    }
}

fn constant(node: &Node) -> Option<&Tensor> {
    if let Op::Constant(tensor) = &node.op { Some(tensor) } else { None }
}

/// Transposes a matrix in parallel. Some models store every matrix the other way round, and the
/// reference would take seconds over them.
fn transposed(matrix: &Tensor) -> Result<Tensor> {
    /// Columns that share a cache line.
    const BAND: usize = 16;
    let rows = matrix.spec().rows();
    let columns = matrix.spec().row_len();
    let values = matrix.to_f32();
    let mut result = vec![0.0; values.len()];
    result.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, result)| {
        for (row, values) in values.chunks(columns).enumerate() {
            let column = values[band * BAND..].iter().take(BAND).enumerate();
            column.for_each(|(column, &value)| result[column * rows + row] = value);
        }
    });
    // A matrix of f16 stays one, for the kernels that are faster with those.
    let dtype = if matrix.dtype() == DType::F16 { DType::F16 } else { DType::F32 };
    encode(dtype, &[columns, rows], result)
}
