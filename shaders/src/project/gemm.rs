use minijinja::{Value, context};
use strata_core::Result;

use super::{Form, Job, Product};
use crate::Target;
use crate::draft::{Cook, Draft, folded};

pub(super) fn on_matrices(cook: &mut Cook, job: &Job, size: usize) -> Result<Product> {
    let tile = Tile::choose(cook.target, size, job);
    let [tile_rows, columns] = tile.extent();
    let threads = tile.teams[0] * tile.teams[1] * cook.target.subgroup[1];
    let mut draft = Draft::new("gemm", threads, job.rows);
    let has_room = tile.bytes() + 4 * job.codebook_words() <= cook.target.workgroup_bytes;
    let values = context! {
        codebook_words => if has_room { job.codebook_words() } else { 0 },
        matrices => size,
        teams_m => tile.teams[0],
        teams_n => tile.teams[1],
        fragments_m => tile.fragments[0],
        fragments_n => tile.fragments[1] / 2,
        stages => tile.stages,
        ..prepare(cook, job, &mut draft, job.groups())?
    };
    Ok(Product { name: "gemm", draft, values, tile_rows, columns: [columns, columns / 2] })
}

pub(super) fn plain(cook: &mut Cook, job: &Job) -> Result<Product> {
    let mut draft = Draft::new("gemm_plain", 256, job.rows);
    let values = prepare(cook, job, &mut draft, job.groups())?;
    let most = if job.is_narrow(cook) { 2 } else { 4 };
    let tile_rows = 16 * cook.target.tuning.thread_rows.min(most);
    Ok(Product { name: "tiled", draft, values, tile_rows, columns: [64, 32] })
}

/// Each array is for the rows, then the columns.
struct Tile {
    size: usize,
    teams: [usize; 2],
    fragments: [usize; 2],
    stages: usize,
}

impl Tile {
    /// The largest tile that fits the device and still gives it enough workgroups.
    fn choose(target: &Target, size: usize, job: &Job) -> Self {
        let tuning = &target.tuning;
        let (teams, stages) = (tuning.gemm_teams, 1 + usize::from(tuning.gemm_double_buffer));
        let mut tile = Self { size, teams, fragments: tuning.gemm_fragments, stages };
        // Experts get uneven shares, and a tile that just fits the mean would often need a second.
        let rows = job.experts.map_or(job.rows, |experts| 2 * job.rows / experts);
        for axis in [0, 0, 1] {
            let [m, n] = tile.extent();
            let tiles =
                job.rows.div_ceil(m).max(job.experts.unwrap_or(1)) * job.weight_rows().div_ceil(n);
            let is_half_empty = axis == 0 && 2 * rows <= m;
            if is_half_empty || tiles < tuning.gemm_tiles {
                tile.halve(axis);
            }
        }
        if tile.bytes() > target.workgroup_bytes {
            tile.stages = 1;
        }
        if tile.bytes() > target.workgroup_bytes {
            (tile.teams, tile.fragments) = ([2, 2], [2, 2]);
        }
        tile
    }

    fn halve(&mut self, axis: usize) {
        if self.teams[axis] > 2 {
            self.teams[axis] /= 2;
        } else if self.fragments[axis] > 2 {
            self.fragments[axis] /= 2;
        }
    }

    fn extent(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.teams[axis] * self.fragments[axis] * self.size)
    }

    /// Of workgroup memory.
    fn bytes(&self) -> usize {
        let [m, n] = self.extent();
        self.stages * (m + n) * 80 + self.teams[0] * self.teams[1] * 8 * self.size * self.size
    }
}

/// Adds the dispatch that converts the input, and binds its results in `reader`. Rows are padded
/// with zeros to `padded` groups.
pub(super) fn prepare(
    cook: &mut Cook,
    job: &Job,
    reader: &mut Draft,
    padded: usize,
) -> Result<Value> {
    let (rows, groups) = (cook.task.spec(job.work.input).rows(), job.groups());
    let (form, parts) = match job.form {
        Form::Halves(_) => ("halves", 4),
        Form::Shuffled => ("shuffled", 4),
        Form::Bytes => ("bytes", 4),
        Form::Floats => ("floats", 8),
    };
    let prepared = cook.scratch(rows.next_multiple_of(8) * padded * parts * 16);
    let factors = cook.scratch(4 * rows);
    let mut draft = Draft::new("prepare", (2 * groups).next_power_of_two().clamp(32, 256), rows);
    let names = context! {
        output => draft.write("output", prepared, "vec4<u32>"),
        factors => draft.write("factors", factors, "f32"),
    };
    let input = job.describe_input(cook, &mut draft);
    cook.dispatch(draft, folded(rows), [names, input, context! { form, parts, groups, padded }])?;
    Ok(context! {
        prepared => reader.read("prepared", prepared, "vec4<u32>"),
        factors => reader.read("factors", factors, "f32"),
        parts,
    })
}
