//! Launches a task that carries state. A row depends on all before it, so the sample is not some
//! rows but some channels or heads, through every row.

use fastrand::Rng;

use super::audit::sample;
use super::excerpt::{Excerpt, Pick, renumber, rising};
use super::transfer::start_of;
use crate::reference::advance;
use crate::task::{Definition, DeltaRuleWork, DeltaShape, OperandId, Recurrence, Work};
use crate::{DType, DeltaRule, Error, Op, PADDING, Pairing, Result, Spec, Tensor};

/// The sample is as wide as the reference can do in about this many multiplications.
const EFFORT: usize = 1 << 22;
const FEWEST_CHANNELS: usize = 128;
/// The runs that are followed end before more slots than this are in use.
const MAX_SLOTS: usize = 16;

/// What was found and what is right, for the result and for the state.
type Pairs = [[Tensor; 2]; 2];

/// The first rows of a step, on only the slots that they name and some that no row names.
struct Sample {
    rows: Vec<usize>,
    slots: Vec<usize>,
    before: Tensor,
    from: Tensor,
    to: Tensor,
}

impl Excerpt<'_> {
    /// `result` is the node that the task stores, and `output` is where.
    pub fn launch_recurrent(
        &self,
        recurrence: Recurrence,
        (result, output): (&Definition, OperandId),
        rng: &mut Rng,
    ) -> Result<Pairs> {
        let sample = self.sample_runs(recurrence)?;
        self.program.poison(&start_of(&self.launch.buffers[output], result.spec.bytes()))?;
        self.program.device().launch(self.launch)?;
        let found = self.operand(output, Some(&sample.rows))?;
        let after = self.operand(recurrence.state, Some(&sample.slots))?;
        match &self.stage.task.work {
            Work::DeltaRule(work) => self.some_heads(work, &sample, [found, after], rng),
            _ => self.some_channels(result, &sample, [found, after], rng),
        }
    }

    fn sample_runs(&self, recurrence: Recurrence) -> Result<Sample> {
        let ids = |operand| self.operand(operand, None)?.to_u32();
        let (from, to) = (ids(recurrence.from)?, ids(recurrence.to)?);
        let count = self.stage.task.spec(recurrence.state).shape[0];
        let named = |rows: usize| {
            let slots = from[..rows].iter().chain(&to[..rows]).map(|&slot| slot as usize);
            rising(slots.filter(|&slot| slot < count))
        };
        let mut starts = (1..from.len()).filter(|&row| from[row] != PADDING);
        let rows = starts.find(|&row| named(row).len() >= MAX_SLOTS).unwrap_or(from.len());
        let (own, all) = (named(rows), named(from.len()));
        let others = own.last().map(|slot| slot + 1).into_iter().chain([0, count - 1]);
        let others = others.filter(|slot| *slot < count && !all.contains(slot));
        let slots = rising(own.iter().copied().chain(others));

        let place = |&slot: &u32| match slots.binary_search(&(slot as usize)) {
            _ if slot == PADDING => PADDING,
            place => place.unwrap_or(slots.len()) as u32,
        };
        Ok(Sample {
            rows: (0..rows).collect(),
            before: self.operand(recurrence.state, Some(&slots))?,
            from: Tensor::from_u32(&[rows], from[..rows].iter().map(place).collect())?,
            to: renumber(&Tensor::from_u32(&[rows], to[..rows].to_vec())?, &slots)?,
            slots,
        })
    }

    fn some_channels(
        &self,
        result: &Definition,
        runs: &Sample,
        [found, after]: [Tensor; 2],
        rng: &mut Rng,
    ) -> Result<Pairs> {
        let node = self.stage.task.definition.iter().find(|node| node.op.is_recurrent());
        let node = node.ok_or_else(|| Error::Input("a task has no recurrent node".into()))?;
        let cost = runs.rows.len() * runs.before.shape()[1];
        let channels = sample(rng, result.spec.row_len(), (EFFORT / cost).max(FEWEST_CHANNELS));
        let columns = Pick { rows: None, columns: Some(&channels) };
        let pick = Pick { rows: Some(&runs.rows), ..columns };

        let x = self.value(node.inputs[1], pick)?;
        let weight = self.value(node.inputs[2], Pick::rows(Some(&channels)))?;
        let inputs = [&columns.take(runs.before.clone())?, &x, &weight, &runs.from, &runs.to];
        let [sums, state] = advance(&node.op, &inputs, x.spec())?;
        let expected = Excerpt { known: &[(node, sums)], ..*self }.node(result, pick)?;
        Ok([[columns.take(found)?, expected], [columns.take(after)?, state]])
    }

    /// Each head of the sample gets a key head of its own.
    fn some_heads(
        &self,
        work: &DeltaRuleWork,
        runs: &Sample,
        [found, after]: [Tensor; 2],
        rng: &mut Rng,
    ) -> Result<Pairs> {
        let shape = DeltaShape::new(after.spec(), self.stage.task.spec(work.qkv));
        let cost = runs.rows.len() * shape.key_len * shape.value_len;
        let heads = sample(rng, shape.heads, (EFFORT / cost).max(3));
        let parts = Vec::from_iter(heads.iter().map(|&x| shape.parts(x, work.settings.pairing)));
        let columns = (0..3).flat_map(|part| parts.iter().flat_map(move |x| x[part].clone()));
        let input = |operand, columns: &[usize]| {
            let rows = self.operand(operand, Some(&runs.rows))?;
            Pick { rows: None, columns: Some(columns) }.take(rows)
        };
        let inputs = [
            &of_heads(&runs.before, &heads)?,
            &input(work.qkv, &Vec::from_iter(columns))?,
            &input(work.log_decay, &heads)?,
            &input(work.beta, &heads)?,
            &runs.from,
            &runs.to,
        ];
        let op = Op::DeltaRule(DeltaRule { pairing: Pairing::Grouped, ..work.settings });
        let spec = Spec::new(DType::F32, vec![runs.rows.len(), heads.len(), shape.value_len])?;
        let [expected, state] = advance(&op, &inputs, &spec)?;
        Ok([[of_heads(&found, &heads)?, expected], [of_heads(&after, &heads)?, state]])
    }
}

/// Some entries along the second axis.
fn of_heads(tensor: &Tensor, heads: &[usize]) -> Result<Tensor> {
    let ([outer, count, len], mut shape) = (tensor.spec().around(1), tensor.shape().to_vec());
    let kept = Vec::from_iter((0..outer).flat_map(|i| heads.iter().map(move |x| i * count + x)));
    shape[1] = heads.len();
    Pick::rows(Some(&kept)).take(tensor.reshape(&[outer * count, len])?)?.reshape(&shape)
}
