//! Launches one stage, and compares a sample of what it wrote with the reference.

use std::fmt;

use fastrand::Rng;

use super::auditor::StageAuditor;
use super::regions::{entries, start_of};
use super::rounding::int8_scatter;
use super::subset::{Subset, renumber, sample_indices, sorted_unique};
use crate::compare::{TASK_ERROR, relative_error};
use crate::reference::evaluate;
use crate::task::{Definition, OperandId, Work};
use crate::{DType, Error, Op, PADDING, Program, Result, Tensor, Value};

/// A result is compared whole if that takes the reference no more multiplications than this.
const WHOLE_CHECK_COST: usize = 1 << 19;
/// How many rows of a larger result are sampled.
const ROWS: usize = 16;
/// Fewer rows are sampled where so many would take more multiplications than this.
const MAX_SAMPLE_COST: usize = 1 << 25;
/// The relative cost of an expert's multiplication. Tokens seldom share an expert, so each
/// multiplication has a weight of its own to decode.
const EXPERT_COST: usize = 4;
/// How many columns of a large product are sampled.
const COLUMNS: usize = 128;
/// A sample whose error is within this factor of the bound may only be unlucky, so a wider one
/// decides.
const RECHECK_FACTOR: f64 = 3.0;
const WIDE_COLUMNS: usize = 4096;
/// Rows shorter than this are pooled, because a lone sum that cancels has no relative accuracy.
const SHORTEST_ROW: usize = 16;

/// How one launch compares with the reference on the same inputs. It displays its worst element.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Audit {
    /// The first result of the task that is wrong, or else the one nearest to its bound.
    pub node: Value,
    /// The relative error of its worst row. Ids that differ make it infinite.
    pub error: f64,
    pub bound: f64,
    /// False if the reference too has a NaN or an infinity. Those elements are not compared.
    pub is_finite: bool,
    found: f32,
    expected: f32,
}

impl Audit {
    pub fn passed(&self) -> bool {
        self.error < self.bound
    }

    /// Combines two audits into the first that failed, or else the one with the larger error.
    pub(super) fn or_worse(self, later: Self) -> Self {
        let is_finite = self.is_finite && later.is_finite;
        let is_worse = self.passed() && (later.error > self.error || !later.is_finite);
        Self { is_finite, ..if is_worse { later } else { self } }
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { error, bound, found, expected, .. } = self;
        write!(f, "has {found:.4e} where the reference has {expected:.4e} ")?;
        write!(f, "(relative error {error:.1e}, bound {bound:.0e})")
    }
}

/// A result of the task, with the rows to compare, which are chosen before the launch.
struct AuditTarget<'a> {
    value: Value,
    node: &'a Definition,
    operand: OperandId,
    rows: Option<Vec<usize>>,
    /// For a scatter: some slots of the state, and what they held.
    before: Option<(Vec<usize>, Tensor)>,
}

impl Program {
    /// Launches one stage of the plan on what its buffers hold, and compares sampled rows of its
    /// results with the reference. Doing so for each stage in turn is an eager run.
    pub fn audit(&self, stage: usize) -> Result<Audit> {
        self.auditor(stage)?.audit(&mut Rng::with_seed(stage as u64))
    }

    /// Audits a stage as [`Self::audit`] does, but compares every row and column.
    pub(crate) fn audit_exhaustively(&self, stage: usize) -> Result<Audit> {
        StageAuditor { is_exhaustive: true, ..self.auditor(stage)? }.audit(&mut Rng::with_seed(0))
    }

    pub(super) fn auditor(&self, index: usize) -> Result<StageAuditor<'_>> {
        let missing = || Error::Input(format!("the plan has no stage {index}"));
        let stage = self.plan().stages.get(index).ok_or_else(missing)?;
        let launch = &self.launches()[index];
        Ok(StageAuditor { program: self, stage, launch, is_exhaustive: false, known: &[] })
    }
}

impl StageAuditor<'_> {
    /// Launches the stage, and compares each of its results with the reference.
    pub fn audit(&self, rng: &mut Rng) -> Result<Audit> {
        let nodes = self.stage.nodes.iter().zip(&self.stage.task.definition);
        let stored = nodes.filter_map(|(&value, node)| Some((value, node, node.stored?)));
        if let Some((recurrence, (value, node, operand))) =
            self.stage.task.work.recurrence().zip(stored.clone().next())
        {
            let target = AuditTarget { value, node, operand, rows: None, before: None };
            let pairs = self.launch_recurrent(recurrence, (node, operand), rng)?;
            let [result, state] = pairs.map(|[a, b]| self.compare(&target, &a, &b, &[1.0]));
            return Ok(result?.or_worse(state?));
        }
        if let (Work::Gemm(_) | Work::Pool { .. } | Work::BatchAttention(_), Some(result)) =
            (&self.stage.task.work, stored.clone().next())
        {
            let (value, node, operand) = result;
            let target = AuditTarget { value, node, operand, rows: None, before: None };
            let [found, expected] = self.launch_batched((node, operand), rng)?;
            return self.compare(&target, &found, &expected, &[1.0]);
        }
        let targets =
            stored.map(|(value, node, operand)| self.prepare_target(value, node, operand, rng));
        let targets: Vec<_> = targets.collect::<Result<_>>()?;
        self.program.device().launch(self.launch)?;
        let audits: Vec<_> =
            targets.iter().map(|x| self.check_result(x, rng)).collect::<Result<_>>()?;
        let no_result = || Error::Internal("a task has no result".into());
        audits.into_iter().reduce(Audit::or_worse).ok_or_else(no_result)
    }

    fn prepare_target<'a>(
        &self,
        value: Value,
        node: &'a Definition,
        operand: OperandId,
        rng: &mut Rng,
    ) -> Result<AuditTarget<'a>> {
        let rows = self.choose_rows(node, rng)?;
        let mut before = None;
        let buffer = &self.launch.buffers[operand];
        let spec = &node.spec;
        if matches!(node.op, Op::Scatter) {
            let slots = self.slots_to_watch(node, rows.as_deref())?;
            before = Some((slots.clone(), self.operand(operand, Some(&slots))?));
        } else {
            // Poison the result, or an earlier run's would hide a kernel that writes nothing.
            let regions = match &rows {
                Some(rows) => entries(buffer, spec.bytes() / spec.shape[0], rows),
                None => vec![start_of(buffer, spec.bytes())],
            };
            regions.iter().try_for_each(|region| self.program.poison(region))?;
        }
        Ok(AuditTarget { value, node, operand, rows, before })
    }

    /// Returns as many rows as the reference can afford to compute, or `None` if the result has no
    /// rows.
    fn choose_rows(&self, node: &Definition, rng: &mut Rng) -> Result<Option<Vec<usize>>> {
        let task = &self.stage.task;
        let shape = match node.op {
            Op::Scatter => self.shape(node.inputs[1]),
            Op::Sample { .. } => self.shape(node.inputs[0]),
            _ => &node.spec.shape,
        };
        let [count, _, ..] = *shape else { return Ok(None) };
        let len: usize = shape[1..].iter().product();
        let cost = match &task.work {
            Work::Project(project) => {
                len / node.spec.row_len()
                    * node.spec.row_len().min(COLUMNS)
                    * task.spec(project.input).row_len()
                    * project.experts.map_or(1, |_| EXPERT_COST)
            }
            Work::Attention(attend) => match attend.table {
                Some(table) => 2 * len * self.longest(table.positions)?,
                None => 2 * len * count,
            },
            Work::TopBlocks(work) => {
                task.spec(work.q).strides()[0] * self.longest(work.table.positions)?
            }
            // The reference sorts each row.
            Work::Sample { .. } => 64 * len,
            _ => len,
        };
        let wanted = (MAX_SAMPLE_COST / cost).clamp(2, ROWS).max(WHOLE_CHECK_COST / cost);
        let mut rows = sample_indices(rng, count, if self.is_exhaustive { count } else { wanted });
        if let Work::Rotations { positions, .. } = task.work {
            // No row uses the angles of padding, which are far past any that must be right.
            let positions = self.operand(positions, None)?.to_u32()?;
            rows.retain(|&row| row == 0 || positions[row] != PADDING);
        }
        Ok(Some(rows))
    }

    /// Returns the length of the longest sequence among the rows.
    fn longest(&self, positions: OperandId) -> Result<usize> {
        let positions = self.operand(positions, None)?.to_u32()?;
        Ok(positions.into_iter().filter(|&x| x != PADDING).max().unwrap_or(0) as usize + 1)
    }

    /// Returns the slots of `rows`, and some that no row may change: their neighbours, and both
    /// ends.
    fn slots_to_watch(&self, scatter: &Definition, rows: Option<&[usize]>) -> Result<Vec<usize>> {
        let slots = |rows| -> Result<_> {
            let ids = self.value(scatter.inputs[2], Subset::rows(rows))?.to_u32()?;
            Ok(sorted_unique(ids.into_iter().map(|slot| slot as usize)))
        };
        let all = slots(None)?;
        let own = slots(rows)?;
        let len = scatter.spec.shape[0];
        let others = own.iter().map(|slot| slot.saturating_add(1)).chain([0, len - 1]);
        let others = others.filter(|slot| all.binary_search(slot).is_err());
        let watched = sorted_unique(own.iter().copied().chain(others).filter(|&slot| slot < len));
        Ok(watched)
    }

    fn check_result(&self, target: &AuditTarget, rng: &mut Rng) -> Result<Audit> {
        let node = target.node;
        let rows = Subset::rows(target.rows.as_deref());
        if let Some((slots, before)) = &target.before {
            let ids = renumber(&self.value(node.inputs[2], rows)?, slots)?;
            let inputs = [before, &self.value(node.inputs[1], rows)?, &ids];
            let found = self.operand(target.operand, Some(slots))?;
            let expected = match before.dtype() {
                DType::Int8 => int8_scatter(inputs, &found)?,
                _ => evaluate(&node.op, &inputs, before.spec())?,
            };
            return self.compare(target, &found, &expected, &[1.0]);
        }
        let found = self.operand(target.operand, rows.rows)?;
        match &self.stage.task.work {
            Work::Project(project) => {
                let weights = node.spec.row_len() * self.stage.task.spec(project.input).row_len();
                let columns = if weights > WHOLE_CHECK_COST && !self.is_exhaustive {
                    COLUMNS
                } else {
                    usize::MAX
                };
                self.check_product(target, &found, columns, rng)
            }
            Work::TopBlocks(_) => {
                self.compare(target, &found, &self.top_blocks(node, rows, &found)?, &[1.0])
            }
            _ => self.compare(target, &found, &self.node(node, rows)?, &[1.0]),
        }
    }

    fn check_product(
        &self,
        target: &AuditTarget,
        found: &Tensor,
        columns: usize,
        rng: &mut Rng,
    ) -> Result<Audit> {
        let audit = self.check_columns(target, found, columns, &mut rng.clone())?;
        let is_close =
            !audit.passed() && columns < WIDE_COLUMNS && audit.error < RECHECK_FACTOR * audit.bound;
        if is_close { self.check_columns(target, found, WIDE_COLUMNS, rng) } else { Ok(audit) }
    }

    /// Estimates the error of whole rows from `count` columns, and so from as many rows of the
    /// weights. Each row's largest element is compared too, and stands for itself alone: it may
    /// hold most of the row's norm, or be its only NaN.
    fn check_columns(
        &self,
        target: &AuditTarget,
        found: &Tensor,
        count: usize,
        rng: &mut Rng,
    ) -> Result<Audit> {
        let len = found.spec().row_len();
        let largest = |row: &[f32]| (0..len).max_by(|&a, &b| row[a].abs().total_cmp(&row[b].abs()));
        let peaks = sorted_unique(found.to_f32().chunks(len).take(ROWS).filter_map(largest));
        let columns =
            sorted_unique(sample_indices(rng, len, count).into_iter().chain(peaks.iter().copied()));
        let share = (len as f32 / columns.len() as f32).sqrt();
        let weight = |column| if peaks.binary_search(column).is_ok() { 1.0 } else { share };
        let weights: Vec<_> = columns.iter().map(weight).collect();

        let subset = Subset { rows: target.rows.as_deref(), columns: Some(&columns) };
        let found = Subset { rows: None, ..subset }.take(found.clone())?;
        let expected = self.projection(target.node, subset, &found)?;
        self.compare(target, &found, &expected, &weights)
    }

    /// Measures the error of `found`. Each element is scaled by one of `weights`, which repeat.
    fn compare(
        &self,
        target: &AuditTarget,
        found: &Tensor,
        expected: &Tensor,
        weights: &[f32],
    ) -> Result<Audit> {
        let is_finite = expected.to_f32().iter().all(|x| x.is_finite());
        let pairs = found.to_f32().into_iter().zip(expected.to_f32());
        let pairs: Vec<_> =
            pairs.map(|(a, b)| if b.is_finite() { (a, b) } else { (0.0, 0.0) }).collect();

        let error = if expected.dtype() == DType::U32 {
            if found.to_u32()? == expected.to_u32()? { 0.0 } else { f64::INFINITY }
        } else {
            let weighted =
                pairs.iter().zip(weights.iter().cycle()).map(|((a, b), w)| (a * w, b * w));
            let (a, b): (Vec<_>, Vec<_>) = weighted.unzip();
            let len = Some(expected.spec().row_len()).filter(|&len| len >= SHORTEST_ROW);
            relative_error(&a, &b, len.unwrap_or(a.len()))
        };
        let gap = |(a, b): &(f32, f32)| (a - b).abs();
        let worst = pairs.into_iter().max_by(|a, b| gap(a).total_cmp(&gap(b)));
        let (found, expected) = worst.unwrap_or_default();
        Ok(Audit { node: target.value, error, bound: TASK_ERROR, is_finite, found, expected })
    }
}
