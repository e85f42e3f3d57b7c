//! Launches one stage, and compares a sample of what it wrote with the reference.

use std::fmt;

use fastrand::Rng;

use super::excerpt::{Excerpt, Pick, renumber, rising};
use super::rounding::int8_scatter;
use super::transfer::{entries, start_of};
use crate::compare::{TASK_ERROR, relative_error};
use crate::reference::evaluate;
use crate::task::{Definition, OperandId, Work};
use crate::{DType, Error, Op, PADDING, Program, Result, Tensor, Value};

/// A result is compared whole if that takes the reference no more multiplications than this.
const CHEAP: usize = 1 << 19;
const ROWS: usize = 16;
/// Fewer rows are sampled where so many would take more multiplications than this.
const COSTLY: usize = 1 << 25;
/// Tokens seldom share an expert, so each multiplication has a weight of its own to decode.
const EXPERT_COST: usize = 4;
const COLUMNS: usize = 128;
/// A sample that is this close to the bound may only be unlucky, so a wider one decides.
const CLOSE: f64 = 3.0;
const WIDE_COLUMNS: usize = 4096;
/// Shorter rows are pooled, because a lone sum that cancels has no relative accuracy.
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

/// A result of the task, and what was settled about it before the launch.
struct Watch<'a> {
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
        self.excerpt(stage)?.audit(&mut Rng::with_seed(stage as u64))
    }

    /// As [`Self::audit`], for every row and column.
    pub(crate) fn audit_exhaustively(&self, stage: usize) -> Result<Audit> {
        Excerpt { is_exhaustive: true, ..self.excerpt(stage)? }.audit(&mut Rng::with_seed(0))
    }

    pub(super) fn excerpt(&self, index: usize) -> Result<Excerpt<'_>> {
        let missing = || Error::Input(format!("the plan has no stage {index}"));
        let stage = self.plan().stages.get(index).ok_or_else(missing)?;
        let launch = &self.launches()[index];
        Ok(Excerpt { program: self, stage, launch, is_exhaustive: false, known: &[] })
    }
}

impl Excerpt<'_> {
    pub fn audit(&self, rng: &mut Rng) -> Result<Audit> {
        let nodes = self.stage.nodes.iter().zip(&self.stage.task.definition);
        let stored = nodes.filter_map(|(&value, node)| Some((value, node, node.stored?)));
        if let Some((recurrence, (value, node, operand))) =
            self.stage.task.work.recurrence().zip(stored.clone().next())
        {
            let watch = Watch { value, node, operand, rows: None, before: None };
            let pairs = self.launch_recurrent(recurrence, (node, operand), rng)?;
            let [result, state] = pairs.map(|[a, b]| self.compare(&watch, &a, &b, &[1.0]));
            return Ok(result?.or_worse(state?));
        }
        let watches = stored.map(|(value, node, operand)| self.watch(value, node, operand, rng));
        let watches: Vec<_> = watches.collect::<Result<_>>()?;
        self.program.device().launch(self.launch)?;
        let audits: Vec<_> = watches.iter().map(|x| self.judge(x, rng)).collect::<Result<_>>()?;
        let idle = || Error::Input("a task has no result".into());
        audits.into_iter().reduce(Audit::or_worse).ok_or_else(idle)
    }

    fn watch<'a>(
        &self,
        value: Value,
        node: &'a Definition,
        operand: OperandId,
        rng: &mut Rng,
    ) -> Result<Watch<'a>> {
        let (rows, mut before) = (self.choose_rows(node, rng)?, None);
        let (buffer, spec) = (&self.launch.buffers[operand], &node.spec);
        if matches!(node.op, Op::Scatter) {
            let slots = self.slots_to_watch(node, rows.as_deref())?;
            before = Some((slots.clone(), self.operand(operand, Some(&slots))?));
        } else {
            // Or else an earlier run's result would stand in for a kernel that writes nothing.
            let regions = match &rows {
                Some(rows) => entries(buffer, spec.bytes() / spec.shape[0], rows),
                None => vec![start_of(buffer, spec.bytes())],
            };
            regions.iter().try_for_each(|region| self.program.poison(region))?;
        }
        Ok(Watch { value, node, operand, rows, before })
    }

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
        let wanted = (COSTLY / cost).clamp(2, ROWS).max(CHEAP / cost);
        let mut rows = sample(rng, count, if self.is_exhaustive { count } else { wanted });
        if let Work::Rotations { positions, .. } = task.work {
            // No row uses the angles of padding, which are far past any that must be right.
            let positions = self.operand(positions, None)?.to_u32()?;
            rows.retain(|&row| row == 0 || positions[row] != PADDING);
        }
        Ok(Some(rows))
    }

    fn longest(&self, positions: OperandId) -> Result<usize> {
        let positions = self.operand(positions, None)?.to_u32()?;
        Ok(positions.into_iter().filter(|&x| x != PADDING).max().unwrap_or(0) as usize + 1)
    }

    /// The slots of `rows`, and some that no row may change: their neighbours, and both ends.
    fn slots_to_watch(&self, scatter: &Definition, rows: Option<&[usize]>) -> Result<Vec<usize>> {
        let slots = |rows| {
            let ids = self.value(scatter.inputs[2], Pick::rows(rows))?.to_u32()?;
            Ok(rising(ids.into_iter().map(|slot| slot as usize)))
        };
        let (all, own): (Result<_>, Result<_>) = (slots(None), slots(rows));
        let (all, own, len) = (all?, own?, scatter.spec.shape[0]);
        let others = own.iter().map(|slot| slot.saturating_add(1)).chain([0, len - 1]);
        let others = others.filter(|slot| all.binary_search(slot).is_err());
        let watched = rising(own.iter().copied().chain(others).filter(|&slot| slot < len));
        Ok(watched)
    }

    fn judge(&self, watch: &Watch, rng: &mut Rng) -> Result<Audit> {
        let (node, rows) = (watch.node, Pick::rows(watch.rows.as_deref()));
        if let Some((slots, before)) = &watch.before {
            let ids = renumber(&self.value(node.inputs[2], rows)?, slots)?;
            let inputs = [before, &self.value(node.inputs[1], rows)?, &ids];
            let found = self.operand(watch.operand, Some(slots))?;
            let expected = match before.dtype() {
                DType::Int8 => int8_scatter(inputs, &found)?,
                _ => evaluate(&node.op, &inputs, before.spec())?,
            };
            return self.compare(watch, &found, &expected, &[1.0]);
        }
        let found = self.operand(watch.operand, rows.rows)?;
        match &self.stage.task.work {
            Work::Project(project) => {
                let weights = node.spec.row_len() * self.stage.task.spec(project.input).row_len();
                let columns =
                    if weights > CHEAP && !self.is_exhaustive { COLUMNS } else { usize::MAX };
                self.judge_product(watch, &found, columns, rng)
            }
            Work::TopBlocks(_) => {
                self.compare(watch, &found, &self.top_blocks(node, rows, &found)?, &[1.0])
            }
            _ => self.compare(watch, &found, &self.node(node, rows)?, &[1.0]),
        }
    }

    fn judge_product(
        &self,
        watch: &Watch,
        found: &Tensor,
        columns: usize,
        rng: &mut Rng,
    ) -> Result<Audit> {
        let audit = self.judge_columns(watch, found, columns, &mut rng.clone())?;
        let is_close =
            !audit.passed() && columns < WIDE_COLUMNS && audit.error < CLOSE * audit.bound;
        if is_close { self.judge_columns(watch, found, WIDE_COLUMNS, rng) } else { Ok(audit) }
    }

    /// Estimates the error of whole rows from `count` columns, and so from as many rows of the
    /// weights. Each row's largest element is compared too, and stands for itself alone: it may
    /// hold most of the row's norm, or be its only NaN.
    fn judge_columns(
        &self,
        watch: &Watch,
        found: &Tensor,
        count: usize,
        rng: &mut Rng,
    ) -> Result<Audit> {
        let len = found.spec().row_len();
        let largest = |row: &[f32]| (0..len).max_by(|&a, &b| row[a].abs().total_cmp(&row[b].abs()));
        let peaks = rising(found.to_f32().chunks(len).take(ROWS).filter_map(largest));
        let columns = rising(sample(rng, len, count).into_iter().chain(peaks.iter().copied()));
        let share = (len as f32 / columns.len() as f32).sqrt();
        let weight = |column| if peaks.binary_search(column).is_ok() { 1.0 } else { share };
        let weights: Vec<_> = columns.iter().map(weight).collect();

        let pick = Pick { rows: watch.rows.as_deref(), columns: Some(&columns) };
        let found = Pick { rows: None, ..pick }.take(found.clone())?;
        let expected = self.projection(watch.node, pick, &found)?;
        self.compare(watch, &found, &expected, &weights)
    }

    /// `weights` repeats along the elements.
    fn compare(
        &self,
        watch: &Watch,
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
        Ok(Audit { node: watch.value, error, bound: TASK_ERROR, is_finite, found, expected })
    }
}

/// About `count` rising indices below `len`: both ends, where tiles are cut short, and one from
/// each of equal stretches in between.
pub(super) fn sample(rng: &mut Rng, len: usize, count: usize) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    let stretches = count - 1;
    let between = (0..stretches).map(|i| rng.usize(i * len / stretches..(i + 1) * len / stretches));
    rising(between.chain([0, len - 1]))
}
