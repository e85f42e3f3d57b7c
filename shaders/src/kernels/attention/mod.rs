//! Attention, and the kernels that prepare its operands.
//!
//! [`build`] lists the candidates. The [`flash`] and [`hopper`] kernels multiply tiles of queries
//! and keys on the matrix units, which pays in prefill. [`per_row`] needs no optional feature, and
//! serves decode and everything else. All of them find a row's keys through [`problem`].
//!
//! [`heads`] normalizes queries and keys, applies RoPE and writes the KV cache. [`top_blocks`]
//! selects the blocks of keys that a row of sparse attention sees.

mod flash;
pub(super) mod heads;
mod hopper;
mod per_row;
mod problem;
pub(super) mod top_blocks;

use strata_core::task::AttentionWork;
use strata_core::{DType, Result};

use self::flash::FlashTile;
use self::problem::AttentionProblem;
use crate::builder::{FEW_ROWS, PlanBuilder};
use crate::candidate::{Candidate, need};

enum AttentionKernel {
    FlashHopper,
    Flash(FlashTile),
    FlashBlocks(FlashTile),
    PerRow,
}

/// Selects the attention kernel, and adds its dispatches.
pub(super) fn build(builder: &mut PlanBuilder, work: &AttentionWork) -> Result<()> {
    let target = builder.target;
    let problem = AttentionProblem::new(builder.task, work);
    let AttentionProblem { rows, heads, kv_heads, head_dim, sequences, .. } = problem;

    let prefill =
        need("more than 8 rows, and more than 4 per sequence", rows > FEW_ROWS.max(4 * sequences));
    let dense = need("attention to all keys, not to selected blocks", work.selected.is_none());
    let plain = need(
        "values as long as keys, and no soft cap, chunks or two-way spans",
        problem.has_equal_heads()
            && work.settings.soft_cap.is_none()
            && work.settings.chunk.is_none()
            && work.span_ends.is_none(),
    );
    let matrix_units = need("matrix units", target.matrices.is_some());
    let kv_fits_f16 = need(
        "an f16 or int8 KV cache",
        problem.has_kv_type(DType::F16) || problem.has_kv_type(DType::Int8),
    );
    let kernel = builder.select([
        Candidate {
            name: "flash_hopper",
            reason: "scores and sums stay in registers",
            needs: &[
                prefill,
                dense,
                plain,
                need("Hopper's warpgroup instructions", target.warpgroups),
                need("an f16 KV cache", problem.has_kv_type(DType::F16)),
                // Longer heads would not fit the registers.
                need("a head_dim of 64 or 128", [64, 128].contains(&head_dim)),
                // Two teams, each with its own query head, share a block of keys.
                need("an even number of heads per KV head", (heads / kv_heads).is_multiple_of(2)),
            ],
            kernel: Some(AttentionKernel::FlashHopper),
        },
        Candidate {
            name: "flash",
            reason: "a tile of rows shares each load of a key, and multiplies on the matrix units",
            needs: &[prefill, dense, plain, matrix_units, kv_fits_f16],
            kernel: FlashTile::for_dense(target, head_dim).map(AttentionKernel::Flash),
        },
        Candidate {
            name: "flash_blocks",
            reason: "rows see different keys, but the query heads of one row can fill a matrix",
            needs: &[
                prefill,
                need("attention to selected blocks", work.selected.is_some()),
                matrix_units,
                kv_fits_f16,
            ],
            kernel: FlashTile::for_blocks(target, head_dim).map(AttentionKernel::FlashBlocks),
        },
        Candidate {
            name: "attention",
            reason: "it runs on any device, and splits the keys of a few rows among many workgroups",
            needs: &[],
            kernel: Some(AttentionKernel::PerRow),
        },
    ])?;
    match kernel {
        AttentionKernel::FlashHopper => hopper::build(builder, &problem),
        AttentionKernel::Flash(tile) => flash::build_dense(builder, &problem, tile),
        AttentionKernel::FlashBlocks(tile) => flash::build_blocks(builder, &problem, tile),
        AttentionKernel::PerRow => per_row::build(builder, &problem),
    }
}
