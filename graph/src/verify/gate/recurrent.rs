//! Checks a task that carries state. A row depends on all before it, so the sample is not some rows
//! but some channels or heads, through every row.

use std::ops::Range;

use fastrand::Rng;

use super::auditor::StageAuditor;
use super::regions::start_of;
use super::subset::{Subset, renumber, sample_indices, sorted_unique};
use crate::reference::advance;
use crate::task::{
    Definition, DeltaRuleWork, DeltaShape, NodeInput, OperandId, Recurrence, ScanShape, ScanWork,
    Work,
};
use crate::{DType, DeltaRule, Error, Op, PADDING, Pairing, Result, Spec, Tensor};

/// The sample is as wide as the reference can do in about this many multiplications.
const SAMPLE_COST: usize = 1 << 22;
const FEWEST_CHANNELS: usize = 128;
/// The runs that are followed end before more slots than this are in use.
const MAX_SLOTS: usize = 16;

/// The device's tensor and the reference's, for the result and then for the state.
type FoundAndExpected = [[Tensor; 2]; 2];

/// The first rows of a step, on only the slots that they name and some that no row names.
struct SampledRuns {
    rows: Vec<usize>,
    slots: Vec<usize>,
    before: Tensor,
    from: Tensor,
    to: Tensor,
}

impl StageAuditor<'_> {
    /// Launches the task, and samples its result and its state. `result` is the node that the task
    /// stores, and `output` is where.
    pub fn launch_recurrent(
        &self,
        recurrence: Recurrence,
        (result, output): (&Definition, OperandId),
        rng: &mut Rng,
    ) -> Result<FoundAndExpected> {
        let runs = self.sample_runs(recurrence)?;
        self.program.poison(&start_of(&self.launch.buffers[output], result.spec.bytes()))?;
        self.program.device().launch(self.launch)?;
        let after = self.operand(recurrence.state, Some(&runs.slots))?;
        match &self.stage.task.work {
            Work::DeltaRule(work) => self.check_heads(work, &runs, (output, after), rng),
            Work::SelectiveScan(work) => self.check_scan(work, &runs, (output, after), rng),
            _ => self.check_channels(result, &runs, (output, after), rng),
        }
    }

    fn sample_runs(&self, recurrence: Recurrence) -> Result<SampledRuns> {
        let ids = |operand| self.operand(operand, None)?.to_u32();
        let from = ids(recurrence.from)?;
        let to = ids(recurrence.to)?;
        let count = self.stage.task.spec(recurrence.state).shape[0];
        let named = |rows: usize| {
            let slots = from[..rows].iter().chain(&to[..rows]).map(|&slot| slot as usize);
            sorted_unique(slots.filter(|&slot| slot < count))
        };
        let mut starts = (1..from.len()).filter(|&row| from[row] != PADDING);
        let rows = starts.find(|&row| named(row).len() >= MAX_SLOTS).unwrap_or(from.len());
        let own = named(rows);
        let all = named(from.len());
        let others = own.last().map(|slot| slot + 1).into_iter().chain([0, count - 1]);
        let others = others.filter(|slot| *slot < count && !all.contains(slot));
        let slots = sorted_unique(own.iter().copied().chain(others));

        let place = |&slot: &u32| match slots.binary_search(&(slot as usize)) {
            _ if slot == PADDING => PADDING,
            place => place.unwrap_or(slots.len()) as u32,
        };
        Ok(SampledRuns {
            rows: (0..rows).collect(),
            before: self.operand(recurrence.state, Some(&slots))?,
            from: Tensor::from_u32(&[rows], from[..rows].iter().map(place).collect())?,
            to: renumber(&Tensor::from_u32(&[rows], to[..rows].to_vec())?, &slots)?,
            slots,
        })
    }

    /// Reads some heads of an operand, in the rows of `runs`.
    fn heads_of(&self, operand: OperandId, runs: &SampledRuns, heads: &[usize]) -> Result<Tensor> {
        self.operand_in_parts(operand, &runs.rows, |rows| select_heads(&rows, heads))
    }

    /// Runs some channels of a convolution on the reference.
    fn check_channels(
        &self,
        result: &Definition,
        runs: &SampledRuns,
        (output, after): (OperandId, Tensor),
        rng: &mut Rng,
    ) -> Result<FoundAndExpected> {
        let node = self.stage.task.definition.iter().find(|node| node.op.is_recurrent());
        let node = node.ok_or_else(|| Error::Internal("a task has no recurrent node".into()))?;
        let cost = runs.rows.len() * runs.before.shape()[1];
        let channels =
            sample_indices(rng, result.spec.row_len(), (SAMPLE_COST / cost).max(FEWEST_CHANNELS));
        let columns = Subset { rows: None, columns: Some(&channels) };
        let subset = Subset { rows: Some(&runs.rows), ..columns };

        let x = self.value(node.inputs[1], subset)?;
        let weight = self.value(node.inputs[2], Subset::rows(Some(&channels)))?;
        let inputs = [&columns.take(runs.before.clone())?, &x, &weight, &runs.from, &runs.to];
        let [sums, state] = advance(&node.op, &inputs, x.spec())?;
        let expected = StageAuditor { known: &[(node, sums)], ..*self }.node(result, subset)?;
        let found = self.value(NodeInput::Operand(output), subset)?;
        Ok([[found, expected], [columns.take(after)?, state]])
    }

    /// Runs some heads of a delta rule on the reference. Each gets a key head of its own.
    fn check_heads(
        &self,
        work: &DeltaRuleWork,
        runs: &SampledRuns,
        (output, after): (OperandId, Tensor),
        rng: &mut Rng,
    ) -> Result<FoundAndExpected> {
        let shape = DeltaShape::new(after.spec(), self.stage.task.spec(work.qkv));
        let cost = runs.rows.len() * shape.key_len * shape.value_len;
        let heads = sample_indices(rng, shape.heads, (SAMPLE_COST / cost).max(3));
        let columns = columns_of(&heads, |head| shape.parts(head, work.settings.pairing));
        let input = |operand, columns: &[usize]| {
            let subset = Subset { rows: Some(&runs.rows), columns: Some(columns) };
            self.value(NodeInput::Operand(operand), subset)
        };
        let inputs = [
            &select_heads(&runs.before, &heads)?,
            &input(work.qkv, &columns)?,
            &input(work.log_decay, &heads)?,
            &input(work.beta, &heads)?,
            &runs.from,
            &runs.to,
        ];
        let op = Op::DeltaRule(DeltaRule { pairing: Pairing::Grouped, ..work.settings });
        let spec = Spec::new(DType::F32, vec![runs.rows.len(), heads.len(), shape.value_len])?;
        let [expected, state] = advance(&op, &inputs, &spec)?;
        let found = self.heads_of(output, runs, &heads)?;
        Ok([[found, expected], [select_heads(&after, &heads)?, state]])
    }

    /// Runs some heads of a selective scan on the reference. Each gets a group of its own.
    fn check_scan(
        &self,
        work: &ScanWork,
        runs: &SampledRuns,
        (output, after): (OperandId, Tensor),
        rng: &mut Rng,
    ) -> Result<FoundAndExpected> {
        let shape = ScanShape::new(after.spec(), self.stage.task.spec(work.xbc));
        let cost = runs.rows.len() * shape.head_dim * shape.state_size;
        let heads = sample_indices(rng, shape.heads, (SAMPLE_COST / cost).max(3));
        let columns = columns_of(&heads, |head| shape.parts(head));
        let subset = Subset { rows: Some(&runs.rows), columns: Some(&columns) };
        let gate = self.heads_of(work.gate, runs, &heads)?;
        let inputs = [
            &select_heads(&runs.before, &heads)?,
            &self.value(NodeInput::Operand(work.xbc), subset)?,
            &self.heads_of(work.dt, runs, &heads)?,
            &gate,
            &select_heads(&self.operand(work.ad, None)?, &heads)?,
            &runs.from,
            &runs.to,
        ];
        let [expected, state] = advance(&Op::SelectiveScan, &inputs, gate.spec())?;
        let found = self.heads_of(output, runs, &heads)?;
        Ok([[found, expected], [select_heads(&after, &heads)?, state]])
    }
}

/// Returns the columns of the first of each head's three `parts`, then the second, then the third.
fn columns_of(heads: &[usize], parts: impl Fn(usize) -> [Range<usize>; 3]) -> Vec<usize> {
    let parts = Vec::from_iter(heads.iter().map(|&head| parts(head)));
    (0..3).flat_map(|part| parts.iter().flat_map(move |x| x[part].clone())).collect()
}

/// Returns some entries along a tensor's second axis.
fn select_heads(tensor: &Tensor, heads: &[usize]) -> Result<Tensor> {
    let [outer, count, len] = tensor.spec().around(1);
    let mut shape = tensor.shape().to_vec();
    let kept = Vec::from_iter((0..outer).flat_map(|i| heads.iter().map(move |x| i * count + x)));
    shape[1] = heads.len();
    Subset::rows(Some(&kept)).take(tensor.reshape(&[outer * count, len])?)?.reshape(&shape)
}
