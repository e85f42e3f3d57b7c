//! The inputs of a vision tower, and how the host fills them for one tile.
//!
//! Patches lie row by row along one axis, and padding follows them.

use rayon::prelude::*;
use strata_core::{PADDING, Tensor};

use super::tower::Tower;
use super::{Kind, Pixels, Vision};
use crate::error::{Error, Result};

/// The named size for the patches of a tile.
pub(super) const PATCHES: &str = "patches";
/// Each patch's normalized pixels, a channel after another.
pub(super) const PIXELS: &str = "pixels";
/// The position embeddings that each patch mixes, and the share of each.
pub(super) const POSITION_IDS: &str = "position_ids";
pub(super) const POSITION_SHARES: &str = "position_shares";
/// Each patch's row and column, for RoPE.
pub(super) const ROWS: &str = "rows";
pub(super) const COLUMNS: &str = "columns";
/// The patches that each token merges.
pub(super) const SQUARES: &str = "squares";
/// The inputs of paged attention. Each patch sees up to [`LAST_PATCH`].
pub(super) const SLOTS: &str = "slots";
pub(super) const LAST_PATCH: &str = "last_patch";
pub(super) const SEQUENCES: &str = "sequences";
pub(super) const PAGES: &str = "pages";
pub(super) const PAGE_SIZE: usize = 64;

/// Returns every input for a tile, in a program with room for `tokens`.
pub(super) fn of_tile(
    vision: &Vision,
    tile: &Pixels,
    tokens: usize,
) -> Result<Vec<(&'static str, Tensor)>> {
    let tower = &vision.tower;
    let merged = tower.merge_size.pow(2);
    let grid = tile.size.map(|len| len / tower.patch_size);
    let count = grid[0] * grid[1];
    let patches = tokens * merged;
    if count > patches {
        return Err(Error::invalid("image", format!("{count} patches do not fit {patches}")));
    }
    let place = |patch: usize| [patch / grid[1], patch % grid[1]];
    let per_patch = |id: &dyn Fn(usize) -> usize, padding| {
        let ids = (0..patches).map(|patch| if patch < count { id(patch) as u32 } else { padding });
        Tensor::from_u32(&[patches], ids.collect())
    };

    let taps = (0..count).flat_map(|patch| position_taps(tower, grid, place(patch)));
    let (mut ids, mut shares): (Vec<_>, Vec<_>) = taps.map(|(id, x)| (id as u32, x)).unzip();
    let taps = [patches, tower.position_taps()];
    ids.resize(taps[0] * taps[1], 0);
    shares.resize(ids.len(), 0.0);

    let side = tower.merge_size;
    let across = grid[1] / side;
    let mut squares = Vec::from_iter((0..count).map(|index| {
        let (token, member) = (index / merged, index % merged);
        let row = token / across * side + member / side;
        (row * grid[1] + token % across * side + member % side) as u32
    }));
    squares.resize(patches, 0);

    let pages = tower.pages(vision.max_tile_tokens());
    let mut inputs = vec![
        (PIXELS, pixels(tower, tile, grid, patches)?),
        (POSITION_IDS, Tensor::from_u32(&taps, ids)?),
        (POSITION_SHARES, Tensor::from_f32(&taps, shares)?),
        (SQUARES, Tensor::from_u32(&[tokens, merged], squares)?),
        (SLOTS, per_patch(&|patch| patch, PADDING)?),
        (LAST_PATCH, per_patch(&|_| count - 1, PADDING)?),
        (SEQUENCES, per_patch(&|_| 0, 0)?),
        (PAGES, Tensor::from_u32(&[1, pages], (0..pages as u32).collect())?),
    ];
    if tower.rope_theta.is_some() {
        inputs.push((ROWS, per_patch(&|patch| place(patch)[0], 0)?));
        inputs.push((COLUMNS, per_patch(&|patch| place(patch)[1], 0)?));
    }
    Ok(inputs)
}

fn pixels(tower: &Tower, tile: &Pixels, grid: [usize; 2], patches: usize) -> Result<Tensor> {
    let side = tower.patch_size;
    let area = side * side;
    let mut values = vec![0.0; patches * 3 * area];
    values.par_chunks_mut(3 * area).take(grid[0] * grid[1]).enumerate().for_each(|(patch, out)| {
        let rows = tile.square([patch / grid[1] * side, patch % grid[1] * side], side);
        for (index, pixel) in rows.flat_map(|row| row.chunks(3)).enumerate() {
            for (channel, &level) in pixel.iter().enumerate() {
                let centred = f32::from(level) / 255.0 - tower.mean[channel];
                out[channel * area + index] = centred / tower.deviation[channel];
            }
        }
    });
    Ok(Tensor::from_f32(&[patches, 3 * area], values)?)
}

/// Returns the position embeddings of the patch at `place`, each with its share.
fn position_taps(tower: &Tower, grid: [usize; 2], place: [usize; 2]) -> Vec<(usize, f32)> {
    let side = tower.position_side;
    let [row, column] = place;
    match tower.kind {
        Kind::Idefics3 | Kind::Gemma3 => vec![(row * side + column, 1.0)],
        Kind::Gemma4 => vec![(column, 1.0), (side + row, 1.0)],
        // The grid of embeddings is stretched over the tile, corner to corner.
        Kind::Qwen => {
            let [down, across] = [0, 1].map(|axis| {
                let exact = (place[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
                let before = exact as usize;
                [(before, 1.0 - exact.fract()), ((before + 1).min(side - 1), exact.fract())]
            });
            let corners =
                down.into_iter().flat_map(|y| across.map(|x| (y.0 * side + x.0, y.1 * x.1)));
            corners.collect()
        }
    }
}
