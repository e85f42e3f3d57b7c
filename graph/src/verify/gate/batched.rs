//! Samples the result of an op on a batch. One entry of its first axis is a whole image or
//! sequence, so the sample is of runs along the last axis instead.

use fastrand::Rng;

use super::auditor::StageAuditor;
use super::regions::entries;
use super::subset::{Subset, sample_indices};
use crate::reference::{batched, evaluate};
use crate::task::{Definition, NodeInput, OperandId};
use crate::{DType, Result, Spec, Tensor};

/// The multiplications that the reference may spend on a sample.
const SAMPLE_COST: f64 = (1 << 25) as f64;
const FEWEST_ROWS: usize = 8;
const MOST_ROWS: usize = 512;

impl StageAuditor<'_> {
    /// Launches the stage, and returns some rows of its result as found and as expected.
    pub fn launch_batched(
        &self,
        (node, operand): (&Definition, OperandId),
        rng: &mut Rng,
    ) -> Result<[Tensor; 2]> {
        let count = node.spec.rows();
        let row_cost = self.stage.task.worst_cost().flops / 2.0 / count as f64;
        let affordable = ((SAMPLE_COST / row_cost) as usize).clamp(FEWEST_ROWS, MOST_ROWS);
        let rows = sample_indices(rng, count, if self.is_exhaustive { count } else { affordable });
        let regions = entries(&self.launch.buffers[operand], node.spec.bytes() / count, &rows);
        regions.iter().try_for_each(|region| self.program.poison(region))?;
        self.program.device().launch(self.launch)?;
        let expected = self.sampled_node(node, &rows)?;
        let found = self.program.fetch(&regions)?.concat();
        Ok([Tensor::new(DType::F32, expected.shape(), found)?, expected])
    }

    /// Computes some rows of the batched op, or of a node of its epilogue.
    fn sampled_node(&self, node: &Definition, rows: &[usize]) -> Result<Tensor> {
        let spec = Spec::new(DType::F32, vec![rows.len(), node.spec.row_len()])?;
        let input = |&input: &NodeInput| match node.op.is_elementwise() {
            true => self.sampled_input(input, &node.spec, rows),
            false => self.value(input, Subset::ALL),
        };
        let inputs: Vec<_> = node.inputs.iter().map(input).collect::<Result<_>>()?;
        let inputs = Vec::from_iter(&inputs);
        if node.op.is_elementwise() {
            return evaluate(&node.op, &inputs, &spec);
        }
        let values = batched::rows(&node.op, &inputs, &node.spec, rows);
        Tensor::from_f32(&spec.shape, values.into_iter().map(|x| x as f32).collect())
    }

    /// Returns what some rows of `result` read of an input that is broadcast to it.
    fn sampled_input(&self, input: NodeInput, result: &Spec, rows: &[usize]) -> Result<Tensor> {
        if let NodeInput::Result(index) = input
            && let node = &self.stage.task.definition[index]
            && (node.op.is_elementwise() || batched::is_batched(&node.op))
        {
            return self.sampled_node(node, rows);
        }
        let whole = self.value(input, Subset::ALL)?;
        let own_row = |&row: &usize| {
            let axes = result.shape.iter().rev().zip(whole.shape().iter().rev()).skip(1);
            let (mut rest, mut own, mut step) = (row, 0, 1);
            for (len, own_len) in axes {
                own += rest % len % own_len * step;
                (rest, step) = (rest / len, step * own_len);
            }
            own
        };
        let own_rows = Vec::from_iter(rows.iter().map(own_row));
        let spec = whole.spec();
        Subset::rows(Some(&own_rows)).take(whole.reshape(&[spec.rows(), spec.row_len()])?)
    }
}
