use minijinja::{Value, context};
use strata_core::task::{AttentionWork, OperandId, Task};
use strata_core::{DType, Error, Keys, Result};

use crate::blocks;
use crate::draft::{Cook, Draft, FEW_ROWS, float, folded};

/// In keys.
const LARGE_CACHE: usize = 8192;

struct Shape {
    rows: usize,
    heads: usize,
    kv_heads: usize,
    len: usize,
    sequences: usize,
}

pub(crate) fn cook(cook: &mut Cook, work: &AttentionWork) -> Result<()> {
    let task = cook.task;
    let [rows, heads, len] = task.spec(work.q).around(1);
    let sequences = work.table.map_or(1, |table| task.spec(table.pages).shape[0]);
    let shape = Shape { rows, heads, kv_heads: task.spec(work.k).shape[1], len, sequences };
    let is_cache = |dtype| [work.k, work.v].iter().all(|&cache| task.spec(cache).dtype == dtype);
    let is_f16_cache = is_cache(DType::F16);
    let fits_f16 = is_f16_cache || is_cache(DType::Int8);
    let is_prefill = rows > FEW_ROWS.max(4 * sequences);
    if work.selected.is_some() {
        return match blocks::Flash::fitting(cook.target, len) {
            Some(flash) if is_prefill && fits_f16 => {
                flash.cook(cook, work, |cook, draft| describe_keys(cook, work, &shape, draft, true))
            }
            _ => row_by_row(cook, work, &shape),
        };
    }
    if is_prefill && is_f16_cache && cook.target.warpgroups && suits_warpgroups(&shape) {
        return on_warpgroups(cook, work, &shape);
    }
    match Flash::fitting(cook, len) {
        Some(flash) if is_prefill && fits_f16 => flash.cook(cook, work, &shape),
        _ => row_by_row(cook, work, &shape),
    }
}

struct Flash {
    size: usize,
    teams: usize,
    block: usize,
}

impl Flash {
    fn fitting(cook: &Cook, len: usize) -> Option<Self> {
        let (size, tuning) = (cook.target.matrices?, &cook.target.tuning);
        let bytes = |Self { teams, block, .. }: &Self| {
            let rows = teams * size;
            rows.max(2 * block) * (2 * len + 16) + rows * (2 * len + 6 * block + 40) + 64
        };
        let teams = tuning.flash_teams.min(cook.target.max_threads / cook.target.subgroup[1]);
        let options = [(teams, tuning.flash_block), (teams, size), (teams.div_ceil(2), size)]
            .map(|(teams, block)| Self { size, teams, block });
        let fits = |flash: &Self| {
            let lanes = cook.target.subgroup[1] / size;
            // The queries and the sums must stay in registers.
            (len.is_multiple_of(size) && len <= 16 * size)
                && (flash.block == size || len <= 8 * size)
                && (1..=flash.block / 4).contains(&lanes)
                && bytes(flash) <= cook.target.workgroup_bytes
        };
        options.into_iter().find(fits)
    }

    fn cook(self, cook: &mut Cook, work: &AttentionWork, shape: &Shape) -> Result<()> {
        let mut draft = Draft::new("flash", self.teams * cook.target.subgroup[1], shape.rows);
        let operands = flash_operands(cook, work, &mut draft);
        let values = context! {
            matrices => self.size,
            teams => self.teams,
            block => self.block,
            prefetch => cook.target.tuning.flash_prefetch,
        };
        let keys = describe_keys(cook, work, shape, &mut draft, true);
        let tiles = shape.rows.div_ceil(self.teams * self.size);
        cook.recipe.name = "flash attention".into();
        cook.dispatch(draft, folded(tiles * shape.heads), [operands, values, keys])
    }
}

/// Those of a kernel that includes `lib/staging.wgsl`.
pub(crate) fn flash_operands(cook: &Cook, work: &AttentionWork, draft: &mut Draft) -> Value {
    let int8 = cook.task.spec(work.k).dtype == DType::Int8;
    let element = if int8 { "u32" } else { "vec4<u32>" };
    context! {
        q => draft.read("q", work.q, "vec4<f32>"),
        k => draft.read("k", work.k, element),
        v => draft.read("v", work.v, element),
        output => draft.write("output", work.output, "vec4<f32>"),
        int8,
    }
}

/// Two teams share each block of keys, and longer heads would not fit their registers.
fn suits_warpgroups(shape: &Shape) -> bool {
    [64, 128].contains(&shape.len) && (shape.heads / shape.kv_heads).is_multiple_of(2)
}

fn on_warpgroups(cook: &mut Cook, work: &AttentionWork, shape: &Shape) -> Result<()> {
    let teams = 2;
    let mut draft = Draft::new("flash_hopper", 128 * teams, shape.rows);
    let values = context! {
        q => draft.read("q", work.q, "vec2<f32>"),
        k => draft.read("k", work.k, "vec4<u32>"),
        v => draft.read("v", work.v, "vec4<u32>"),
        output => draft.write("output", work.output, "vec2<f32>"),
        slots => 4,
        resident => 1,
    };
    let keys = describe_keys(cook, work, shape, &mut draft, true);
    cook.recipe.name = "warpgroup flash attention".into();
    cook.dispatch(draft, folded(shape.rows.div_ceil(64) * shape.heads / teams), [values, keys])
}

fn row_by_row(cook: &mut Cook, work: &AttentionWork, shape: &Shape) -> Result<()> {
    let (task, target, tuning) = (cook.task, cook.target, &cook.target.tuning);
    let &Shape { rows, heads, len, .. } = shape;
    let team = target.team(len.div_ceil(8));
    let octets = len.div_ceil(8 * team);
    let bytes_per_head = |threads: usize| threads * (32 * octets + 8);
    let room = |threads: usize| target.workgroup_bytes.saturating_sub(16 * threads);
    let threads = [1, 2, 4].map(|part| (tuning.attention_threads / part).max(team));
    let Some(threads) = threads.into_iter().find(|&n| bytes_per_head(n) <= room(n)) else {
        return Err(Error::Unsupported(format!("heads of {len} are too long for this device")));
    };
    // Sharing loads among more heads pays once there are many keys to read.
    let is_large = task.spec(work.k).shape[0] > LARGE_CACHE;
    let most = ((tuning.attention_heads << usize::from(is_large)) / octets)
        .clamp(1, room(threads) / bytes_per_head(threads));
    let shared_heads =
        (1..=most).rfind(|n| (heads / shape.kv_heads).is_multiple_of(*n)).unwrap_or(1);
    // The same for any few rows, so that a row's bits do not depend on its company.
    let splits = (tuning.attention_splits / rows.div_ceil(FEW_ROWS).next_power_of_two()).max(1);
    let block = 4 * threads / team;
    let splits = most_keys(task, work).map_or(splits, |keys| splits.min(keys.div_ceil(block) + 1));
    // Chosen blocks and the two results of a split together take a ninth binding.
    let splits = if work.selected.is_some() && target.max_bindings < 9 { 1 } else { splits };

    let mut draft = Draft::new("attention", threads, rows);
    let mut source = |label, operand: OperandId| {
        let [half, int8] = [DType::F16, DType::Int8].map(|dtype| task.spec(operand).dtype == dtype);
        let element = if len.is_multiple_of(8) && !int8 { "vec4<u32>" } else { "u32" };
        context! { name => draft.read(label, operand, element), half, int8 }
    };
    let (q, k, v) = (source("q", work.q), source("k", work.k), source("v", work.v));
    let values = context! { q, k, v, team, octets, shared_heads, splits };
    let keys = describe_keys(cook, work, shape, &mut draft, splits == 1);
    let grid = folded(rows * splits * heads / shared_heads);
    if splits == 1 {
        cook.recipe.name = "attention".into();
        let output = context! { output => draft.write("output", work.output, "f32") };
        return cook.dispatch(draft, grid, [values, keys, output]);
    }

    cook.recipe.name = "split attention".into();
    let parts = rows * heads * splits;
    let (split_values, split_weights) = (cook.scratch(4 * parts * len), cook.scratch(8 * parts));
    let outputs = context! {
        output => draft.write("split_values", split_values, "f32"),
        split_weights => draft.write("split_weights", split_weights, "vec2<f32>"),
    };
    cook.dispatch(draft, grid, [values, keys, outputs])?;

    let mut join = Draft::new("attention_join", 64, rows);
    let values = context! {
        split_values => join.read("split_values", split_values, "f32"),
        split_weights => join.read("split_weights", split_weights, "vec2<f32>"),
        output => join.write("output", work.output, "f32"),
        block,
        splits,
    };
    let keys = describe_keys(cook, work, shape, &mut join, true);
    let grid = join.grid_for_threads(rows * heads * len);
    cook.dispatch(join, grid, [values, keys])
}

/// How many neighbouring keys of a paged cache a row can see.
fn most_keys(task: &Task, work: &AttentionWork) -> Option<usize> {
    let (Keys::Paged { page_size }, None) = (work.keys, &work.selected) else { return None };
    let context = page_size * task.spec(work.table?.pages).row_len();
    Some(work.settings.window.map_or(context, |window| window.min(context)))
}

fn last_slot(task: &Task, work: &AttentionWork) -> usize {
    task.spec(work.k).shape[0].min(task.spec(work.v).shape[0]) - 1
}

/// The most keys that a page table leads to. It leaves room for a loop over keys to count past it.
fn context_len(pages: usize, page_size: usize) -> usize {
    pages.saturating_mul(page_size).min(i32::MAX as usize)
}

/// The values of `lib/keys.wgsl`. Sinks enter only in the dispatch that `normalizes`.
fn describe_keys(
    cook: &Cook,
    work: &AttentionWork,
    shape: &Shape,
    draft: &mut Draft,
    normalizes: bool,
) -> Value {
    let table = match (work.keys, work.table) {
        (Keys::Paged { page_size }, Some(table)) => Some(context! {
            positions => draft.read("positions", table.positions, "u32"),
            sequences => draft.read("sequences", table.sequences, "u32"),
            pages => draft.read("pages", table.pages, "u32"),
            pages_per_sequence => cook.task.spec(table.pages).row_len(),
            last_sequence => shape.sequences - 1,
            last_slot => last_slot(cook.task, work),
            context => context_len(cook.task.spec(table.pages).row_len(), page_size),
            page_size,
        }),
        _ => None,
    };
    context! {
        table,
        chosen => work.selected.map(|chosen| context! {
            ids => draft.read("chosen", chosen.ids, "u32"),
            count => cook.task.spec(chosen.ids).row_len(),
            len => chosen.len,
        }),
        sinks => work.sinks.filter(|_| normalizes).map(|sinks| draft.read("sinks", sinks, "f32")),
        causal => work.keys != Keys::Rows { causal: false },
        window => work.settings.window.map(|window| window.min(u32::MAX as usize)),
        scale => float(work.settings.scale),
        heads => shape.heads,
        kv_heads => shape.kv_heads,
        len => shape.len,
    }
}
