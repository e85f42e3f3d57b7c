//! Attention, and the kernels that prepare its operands.
//!
//! [`build`] lists the candidates. [`hopper`], [`flash`] and [`flash_plain`] multiply tiles of
//! queries and keys, which pays in prefill. [`per_row`] needs no optional feature, and serves decode
//! and everything else. All of them find a row's keys through [`problem`].
//!
//! [`heads`] normalizes queries and keys, applies RoPE and writes the KV cache. [`top_blocks`]
//! selects the blocks of keys that a row of sparse attention sees.

mod flash;
mod flash_plain;
pub(super) mod heads;
mod hopper;
mod join;
mod per_row;
mod problem;
mod tiles;
pub(super) mod top_blocks;

use strata_core::task::AttentionWork;
use strata_core::{DType, Result};

use self::flash::Flash;
use self::flash_plain::FlashPlain;
use self::problem::AttentionProblem;
use crate::builder::{FEW_ROWS, PlanBuilder};
use crate::candidate::{Candidate, need};

enum AttentionKernel {
    FlashHopper,
    Flash(Flash),
    FlashPlain(FlashPlain),
    PerRow,
}

/// Selects the attention kernel, and adds its dispatches.
pub(super) fn build(builder: &mut PlanBuilder, work: &AttentionWork) -> Result<()> {
    let target = builder.target;
    let problem = AttentionProblem::new(builder.task, work);
    let AttentionProblem { rows, head_dim, .. } = problem;

    let prefill = need("more than 8 rows, and more than 4 per sequence", problem.is_prefill());
    let fills_tiles = need(
        "prefill, or more than 8 rows with 4 or more heads per KV head",
        problem.is_prefill() || rows > FEW_ROWS && problem.group() >= 4,
    );
    let dense = need("attention to all keys, not to selected blocks", work.selected.is_none());
    let plain = need(
        "values as long as keys, and no soft cap, chunks or two-way spans",
        problem.has_equal_heads()
            && work.settings.soft_cap.is_none()
            && work.settings.chunk.is_none()
            && work.span_ends.is_none(),
    );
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
                need("an even number of heads per KV head", problem.group().is_multiple_of(2)),
            ],
            kernel: Some(AttentionKernel::FlashHopper),
        },
        Candidate {
            name: "flash",
            reason: "a tile of rows shares each load of a key, and multiplies on the matrix units",
            needs: &[fills_tiles, need("matrix units", target.matrices.is_some()), kv_fits_f16],
            kernel: Flash::new(target, &problem).map(AttentionKernel::Flash),
        },
        Candidate {
            name: "flash_plain",
            reason: "a tile of rows shares each load of a key",
            needs: &[
                prefill,
                // The gate's fallback has no subgroups, and so is another kernel.
                need("subgroups", target.subgroup[0] > 1),
                need("keys and values of one type", problem.has_kv_type(problem.task.spec(work.k).dtype)),
            ],
            kernel: FlashPlain::new(target, &problem).map(AttentionKernel::FlashPlain),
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
        AttentionKernel::Flash(flash) => flash.build(builder, &problem),
        AttentionKernel::FlashPlain(flash) => flash.build(builder, &problem),
        AttentionKernel::PerRow => per_row::build(builder, &problem),
    }
}
