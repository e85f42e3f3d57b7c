//! Seeded inputs that suit a task: ids within their tables, and floats within its domain.
//!
//! There are two rounds. The first has far positions and ordinary values. The second has near
//! positions, a padding row, sharp attention, and values too large for f16.

use fastrand::Rng;

use super::audit::Audit;
use super::auditor::StageAuditor;
use super::regions::{Region, start_of};
use crate::sampling::{SETTINGS_WORDS, Sampling};
use crate::task::{
    Access, AttentionWork, OperandId, PageTable, Recurrence, Route, Task, TopBlocksWork, Work,
};
use crate::verify::random::{encode, floats, logit_edits};
use crate::{Binary, DType, Error, Keys, Op, PADDING, Place, Program, Result, Spec, Unary};

/// One of the two sets of seeded inputs, named after its positions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Round {
    Far,
    Near,
}

pub(super) const ROUNDS: [Round; 2] = [Round::Far, Round::Near];
/// Longer operands repeat this many floats. It is twice a prime, so that no two rows are alike.
const PATTERN: usize = 2 * 65_537;
/// A magnitude that overflows f16.
const HUGE: f32 = 2e5;
/// Scores of this size show queries that have lost their last bits.
const SHARP: f32 = 8.0;
/// The position up to which RoPE's angles are checked.
const FAR_ANGLES: u32 = 1 << 18;
/// A sequence length past that at which attention is split, and short enough for the reference.
const FAR_KEYS: usize = 2500;
/// Page tables point again and again at this many pages, so that little state has to be saved.
const PAGES: usize = 4;
/// Runs use only this many slots of recurrent state, for the same reason.
const RECURRENT_SLOTS: usize = 2;

impl Program {
    /// Audits a stage as [`Self::audit`] does, but on seeded inputs. It leaves inputs and state as
    /// they were, but not outputs, nor what earlier stages have computed.
    pub fn audit_seeded(&self, stage: usize) -> Result<Audit> {
        let auditor = self.auditor(stage)?;
        let seeded_operands = auditor.seeded_operands();
        let is_persistent = |operand: OperandId| match auditor.stage.places[operand] {
            Place::Port(value) => self.plan().graph[value].op.is_leaf(),
            place => !matches!(place, Place::Slot(_)),
        };
        let persistent = seeded_operands.iter().filter(|(operand, _)| is_persistent(*operand));
        self.preserving(&Vec::from_iter(persistent.map(|(_, region)| region.clone())), || {
            let mut rng = Rng::with_seed(0);
            let mut audit = |round| {
                seeded_operands
                    .iter()
                    .try_for_each(|(id, region)| auditor.seed(*id, region, round, &mut rng))?;
                auditor.audit(&mut rng)
            };
            Ok(audit(Round::Far)?.or_worse(audit(Round::Near)?))
        })
    }
}

impl StageAuditor<'_> {
    /// Returns the operands to seed, and how much of each.
    fn seeded_operands(&self) -> Vec<(OperandId, Region<'_>)> {
        let task = &self.stage.task;
        let is_seeded =
            |id: &usize| matches!(task.operands[*id].access, Access::Read | Access::Update);
        let region = |id| (id, start_of(&self.launch.buffers[id], reachable_bytes(task, id)));
        (0..task.operands.len()).filter(is_seeded).map(region).collect()
    }

    fn seed(&self, operand: OperandId, region: &Region, round: Round, rng: &mut Rng) -> Result<()> {
        let pattern = contents(&self.stage.task, operand, round, rng)?;
        self.program.fill(region, &pattern)?;
        // A device that keeps nothing would be right about its own zeros.
        let start = start_of(region.0, pattern.len().min(region.1.len()).min(256));
        if !pattern.starts_with(&self.program.fetch(&[start])?.concat()) {
            let device = self.program.device().info();
            return Err(Error::Wrong(format!("{device} does not keep what is written to it")));
        }
        Ok(())
    }
}

/// Returns how many bytes at the start of an operand a task can reach with seeded ids.
pub(super) fn reachable_bytes(task: &Task, operand: OperandId) -> usize {
    let spec = task.spec(operand);
    let entries = match &task.work {
        work if work.recurrence().is_some_and(|recurrence| recurrence.state == operand) => {
            RECURRENT_SLOTS
        }
        Work::Heads(heads) => {
            let transform = heads.transforms.iter().find(|transform| transform.output == operand);
            transform
                .and_then(|transform| transform.slots)
                .map_or(usize::MAX, |x| task.spec(x).elements() + 2)
        }
        Work::BlockMean { len, state, slots, .. } if *state == operand => {
            (task.spec(*slots).elements() + 1).next_multiple_of(*len)
        }
        _ => PagedAccess::of_cache(task, operand)
            .map_or(usize::MAX, |x| PAGES * x.page_size / x.span),
    };
    match spec.shape.first() {
        Some(&len) if entries < len => spec.bytes() / len * entries,
        _ => spec.bytes(),
    }
}

/// Returns the bytes to repeat over an operand's [`reachable_bytes`].
pub(super) fn contents(
    task: &Task,
    operand: OperandId,
    round: Round,
    rng: &mut Rng,
) -> Result<Vec<u8>> {
    let dtype = task.spec(operand).dtype;
    if dtype == DType::U32 {
        return Ok(bytemuck::pod_collect_to_vec(&ids(task, operand, round, rng)));
    }
    let len = reachable_bytes(task, operand).next_multiple_of(4) / dtype.block_bytes()
        * dtype.block_len();
    let mut values = values(task, operand, len, round, rng);
    values.truncate(values.len() / dtype.block_len() * dtype.block_len());
    Ok(encode(dtype, &[values.len()], values)?.bytes().to_vec())
}

fn values(task: &Task, operand: OperandId, len: usize, round: Round, rng: &mut Rng) -> Vec<f32> {
    if let Some(paged) = PagedAccess::of_cache(task, operand) {
        return paged.entries(task, operand, len, round, rng);
    }
    let has = |test: fn(&Op) -> bool| task.definition.iter().any(|node| test(&node.op));
    let scale = match &task.work {
        Work::Attention(attend) if operand == attend.q => {
            let spread = attend.settings.scale.abs() * (task.spec(operand).row_len() as f32).sqrt();
            (if round == Round::Near { SHARP } else { 1.0 }) / spread.max(1e-6)
        }
        Work::DeltaRule(rule) if [rule.log_decay, rule.beta].contains(&operand) => {
            let sign = if operand == rule.beta { 1.0 } else { -0.2 };
            return (0..len.min(PATTERN)).map(|_| sign * rng.f32()).collect();
        }
        // Steps are positive and rates negative, so that the state decays.
        Work::SelectiveScan(scan) if [scan.dt, scan.ad].contains(&operand) => {
            let sign = if operand == scan.dt { 0.5 } else { -1.0 };
            return (0..len.min(PATTERN)).map(|_| sign * rng.f32()).collect();
        }
        // An activation that saturates would turn the rounding of a huge sum into a wrong sign.
        Work::Project(project) if operand == project.input && round == Round::Near => {
            if project.norm.is_none() && has(may_saturate) { 1.0 } else { HUGE }
        }
        _ => 1.0,
    };
    let mut values = floats(rng, len.min(PATTERN), scale);
    if has(wants_one_sign) {
        values.iter_mut().for_each(|x| *x = x.abs() + 0.5);
    }
    values
}

/// Returns whether an op is an activation or a clamp.
fn may_saturate(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(Binary::Maximum | Binary::Minimum))
}

/// Returns whether an op needs positive inputs, to stay in its domain or to avoid cancellation.
fn wants_one_sign(op: &Op) -> bool {
    use Unary::{Log, Rsqrt, Sqrt};
    matches!(
        op,
        Op::Unary(Log | Sqrt | Rsqrt) | Op::Binary(Binary::Div | Binary::Pow) | Op::Reduce { .. }
    )
}

fn ids(task: &Task, operand: OperandId, round: Round, rng: &mut Rng) -> Vec<u32> {
    let len = task.spec(operand).elements();
    if let Some(paged) = PagedAccess::of(task) {
        return paged.ids(task, operand, round, rng);
    }
    if let Some(recurrence) = task.work.recurrence() {
        let [from, to] = runs(task, recurrence, round);
        return if operand == recurrence.to { to } else { from };
    }
    match &task.work {
        Work::Heads(_) | Work::BlockMean { .. } | Work::BlockIds { .. } => {
            with_padding((1..=len as u32).rev().collect(), round)
        }
        Work::Gather { table, .. } | Work::Route(Route { scores: table, .. }) => {
            let last = task.spec(*table).shape[0] as u32 - 1;
            let id = |i| if i == 0 && round == Round::Far { last } else { rng.u32(..=last) };
            (0..len).map(id).collect()
        }
        Work::Project(project) => {
            let experts = task.spec(project.projections[0].weights[0]).shape[0];
            expert_ids(experts, task.spec(operand), round, rng)
        }
        Work::Pick { input, .. } => {
            expert_ids(task.spec(*input).row_len(), task.spec(operand), round, rng)
        }
        &Work::EditLogits { logits, settings, edits, .. } => {
            let lens = [logits, edits].map(|x| task.spec(x).row_len());
            let [headers, words] = logit_edits(task.spec(logits).rows(), lens, round == Round::Far);
            if operand == settings { headers } else { words }
        }
        Work::Sample { .. } => {
            let drawn = Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.02 };
            let sampling = if round == Round::Far { Sampling::GREEDY } else { drawn };
            (0..(len / SETTINGS_WORDS) as u32).flat_map(|row| sampling.words(1, row)).collect()
        }
        _ if round == Round::Far => (0..len).map(|_| rng.u32(FAR_ANGLES / 2..FAR_ANGLES)).collect(),
        _ => (1..=len as u32).collect(),
    }
}

/// Returns each row's experts. Rows spread over all of them in the first round, and share the last
/// ones in the second.
fn expert_ids(experts: usize, ids: &Spec, round: Round, rng: &mut Rng) -> Vec<u32> {
    let mut order = Vec::from_iter((0..experts as u32).rev());
    let row = |_| {
        if round == Round::Far {
            rng.shuffle(&mut order);
        }
        Vec::from_iter(order.iter().copied().cycle().take(ids.row_len()))
    };
    (0..ids.rows()).flat_map(row).collect()
}

/// How a task reaches a paged KV cache. Each seeded sequence ends in page 0, and the rows are its
/// last positions.
struct PagedAccess {
    table: PageTable,
    caches: [OperandId; 2],
    page_size: usize,
    /// The positions that an entry of the cache stands for.
    span: usize,
    slots: usize,
    /// Up to this many positions, a row chooses all of its blocks.
    all_chosen: usize,
}

impl PagedAccess {
    fn of(task: &Task) -> Option<Self> {
        let (table, caches, page_size, span, all_chosen) = match task.work {
            Work::Attention(AttentionWork {
                k,
                v,
                keys: Keys::Paged { page_size },
                table,
                selected,
                ..
            }) => {
                let all =
                    selected.map_or(0, |selected| selected.len * task.spec(selected.ids).row_len());
                (table?, [k, v], page_size, 1, all)
            }
            Work::TopBlocks(TopBlocksWork { blocks, keys, table, output, .. }) => {
                let all = blocks.len * task.spec(output).row_len();
                (table, [keys; 2], blocks.page_size, blocks.len, all)
            }
            _ => return None,
        };
        let slots = task.spec(caches[0]).shape[0] * span;
        Some(Self { table, caches, page_size, span, slots, all_chosen })
    }

    fn of_cache(task: &Task, operand: OperandId) -> Option<Self> {
        Self::of(task).filter(|paged| paged.caches.contains(&operand))
    }

    fn ids(&self, task: &Task, operand: OperandId, round: Round, rng: &mut Rng) -> Vec<u32> {
        let Self { table, page_size, .. } = *self;
        let len = task.spec(operand).elements();
        let pages = task.spec(table.pages);
        let keys = self.key_count(task, round);
        if operand == table.pages {
            let physical = (self.slots / page_size).min(PAGES) as u32;
            let is_full = |i| i % pages.row_len() < (keys - 1) / page_size;
            (0..len).map(|i| if is_full(i) { rng.u32(1..physical) } else { 0 }).collect()
        } else if operand == table.sequences {
            (0..len).map(|row| (row * pages.rows() / len) as u32).collect()
        } else if operand == table.positions {
            let positions = (keys.saturating_sub(len)..keys).map(|position| position as u32);
            with_padding(positions.chain(std::iter::repeat(PADDING)).take(len).collect(), round)
        } else if matches!(&task.work, Work::Attention(x) if x.span_ends == Some(operand)) {
            // Spans of five positions take turns with as many that are in none.
            let end =
                |j: usize| if j % 10 < 5 { (j / 5 * 5 + 4).min(keys - 1) as u32 } else { PADDING };
            (keys.saturating_sub(len)..).map(end).take(len).collect()
        } else {
            let blocks = keys * task.spec(operand).row_len() / self.all_chosen.max(1);
            (0..len).map(|_| rng.u32(..=blocks as u32)).collect()
        }
    }

    /// Returns the length of each sequence, which ends two thirds into a page.
    fn key_count(&self, task: &Task, round: Round) -> usize {
        let Self { table, page_size, slots, .. } = *self;
        let rows = task.spec(table.positions).elements();
        let most = if slots / page_size > 1 { task.spec(table.pages).row_len() } else { 1 };
        // The work grows with rows times keys, so many rows reach less far.
        let far = (FAR_KEYS / rows.isqrt()).max(self.all_chosen * 3 / 2);
        let wanted = rows + if round == Round::Far { far } else { 0 };
        ((wanted / page_size).min(most - 1) * page_size + (2 * page_size).div_ceil(3)).min(slots)
    }

    /// Returns the contents of the KV cache. Entries past the last key are NaN, since stale ones
    /// may hold anything.
    fn entries(
        &self,
        task: &Task,
        cache: OperandId,
        len: usize,
        round: Round,
        rng: &mut Rng,
    ) -> Vec<f32> {
        let entry = task.spec(cache).strides()[0];
        let used = ((self.key_count(task, round) - 1) % self.page_size + 1) / self.span;
        let mut values = floats(rng, len, 1.0);
        let first_page = values.iter_mut().take(self.page_size / self.span * entry);
        first_page.skip(used * entry).for_each(|x| *x = f32::NAN);
        values
    }
}

/// Returns the inputs `from` and `to`. The first round is one run that also stores its state half
/// way. In the second, a run from zeros comes before it, and padding after.
fn runs(task: &Task, recurrence: Recurrence, round: Round) -> [Vec<u32>; 2] {
    let rows = task.spec(recurrence.from).elements();
    let slots = task.spec(recurrence.state).shape[0];
    let mut from = vec![PADDING; rows];
    let mut to = vec![PADDING; rows];
    let own = slots.min(RECURRENT_SLOTS) as u32 - 1;
    let end = if round == Round::Near && rows > 2 { rows - 1 } else { rows };
    (from[0], to[end - 1]) = (if round == Round::Far { own } else { PADDING - 1 }, own);
    if own > 0 && end > 1 {
        to[end / 2 - 1] = 0;
        from[end / 2] = if round == Round::Far { PADDING } else { own };
    }
    [from, to]
}

fn with_padding(mut ids: Vec<u32>, round: Round) -> Vec<u32> {
    if let ([_, .., last], Round::Near) = (&mut ids[..], round) {
        *last = PADDING;
    }
    ids
}
