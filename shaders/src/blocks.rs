//! Choosing blocks of a paged cache, and attending to them on the matrix units.

use minijinja::{Value, context};
use strata_core::task::{AttentionWork, TopBlocksWork};
use strata_core::{DType, Result};

use crate::Target;
use crate::attention::flash_operands;
use crate::draft::{Cook, Draft, folded};

/// Up to here every row has room for its scores, and many workgroups share the scoring.
const SPREAD_ROWS: usize = 64;
const SCORING_THREADS: usize = 128;

pub(crate) fn choose(cook: &mut Cook, work: &TopBlocksWork) -> Result<()> {
    let (task, target) = (cook.task, cook.target);
    let [rows, heads, len] = task.spec(work.q).around(1);
    let (pages_per_sequence, per_page) =
        (task.spec(work.table.pages).row_len(), work.blocks.page_size / work.blocks.len);
    let (most, is_spread) = (pages_per_sequence * per_page, rows <= SPREAD_ROWS);
    let widest = if is_spread { target.max_threads.min(1024) } else { 256 };
    let lanes = most.div_ceil(4).next_power_of_two().clamp(64, widest);
    let busy = (target.tuning.busy_threads / 512).max(2);
    let in_hand = if is_spread { rows } else { rows.min(busy) };
    let ranks = cook.scratch(4 * in_hand * most.next_multiple_of(lanes));

    let common = |draft: &mut Draft| {
        context! {
            positions => draft.read("positions", work.table.positions, "u32"),
            ranks => draft.write("ranks", ranks, "u32"),
            count => task.spec(work.output).row_len(),
            block => work.blocks.len,
            pages_per_sequence,
            per_page,
            lanes,
        }
    };
    let scoring = |draft: &mut Draft, workgroups: usize| {
        context! {
            scores => true,
            q => draft.read("q", work.q, "vec4<f32>"),
            keys => draft.read("keys", work.keys, "vec4<u32>"),
            sequences => draft.read("sequences", work.table.sequences, "u32"),
            pages => draft.read("pages", work.table.pages, "u32"),
            last_sequence => task.spec(work.table.pages).shape[0] - 1,
            last_entry => task.spec(work.keys).shape[0] - 1,
            half => task.spec(work.keys).dtype == DType::F16,
            batch => 1_usize << (len / 8).trailing_zeros().min(3),
            workgroups,
            heads,
            len,
        }
    };
    let choosing = |draft: &mut Draft| {
        context! { chooses => true, output => draft.write("output", work.output, "u32") }
    };

    cook.recipe.name = "top blocks".into();
    let mut draft = Draft::new("top_blocks", lanes, rows);
    if !is_spread {
        let values = [common(&mut draft), scoring(&mut draft, busy), choosing(&mut draft)];
        return cook.dispatch(draft, [in_hand, 1, 1], values);
    }
    let mut first = Draft::new("top_blocks", SCORING_THREADS, rows);
    let workgroups = most.div_ceil(SCORING_THREADS).min(2 * busy);
    let values = [common(&mut first), scoring(&mut first, workgroups)];
    cook.dispatch(first, [workgroups, rows, 1], values)?;
    let values = [common(&mut draft), choosing(&mut draft)];
    cook.dispatch(draft, [rows, 1, 1], values)
}

/// The shape of `flash_blocks.wgsl`.
pub(crate) struct Flash {
    size: usize,
    teams: usize,
    block: usize,
}

impl Flash {
    pub fn fitting(target: &Target, len: usize) -> Option<Self> {
        let size = target.matrices?;
        let with =
            |teams: usize| Self { size, teams, block: 4 * teams * target.subgroup[1] / size };
        [4, 2, 1].map(with).into_iter().find(|&Self { teams, block, .. }| {
            let bytes = block * (4 * len + 32) + size * (teams + 1) * (4 * block + 16) + 2048;
            // The queries and the sums must stay in registers.
            (len.is_multiple_of(teams * size) && len <= 8 * teams * size)
                && (block.is_multiple_of(size) && block <= 4 * size)
                && teams * target.subgroup[1] <= target.max_threads
                && bytes <= target.workgroup_bytes
        })
    }

    /// `keys` gives the values of `lib/keys.wgsl`.
    pub fn cook(
        self,
        cook: &mut Cook,
        work: &AttentionWork,
        keys: impl FnOnce(&Cook, &mut Draft) -> Value,
    ) -> Result<()> {
        let [rows, heads, _] = cook.task.spec(work.q).around(1);
        let kv_heads = cook.task.spec(work.k).shape[1];
        let mut draft = Draft::new("flash_blocks", self.teams * cook.target.subgroup[1], rows);
        let operands = flash_operands(cook, work, &mut draft);
        let values = context! { matrices => self.size, teams => self.teams, block => self.block };
        let keys = keys(cook, &mut draft);
        cook.recipe.name = "flash attention to blocks".into();
        let grid = folded(rows * kv_heads * (heads / kv_heads).div_ceil(self.size));
        cook.dispatch(draft, grid, [operands, values, keys])
    }
}
