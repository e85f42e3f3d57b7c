//! What a kernel loads into the L2 cache while it waits for the kernels ahead of it.
//!
//! In decode, memory stands idle during the small kernels. Where kernels overlap, a later one has
//! already started by then, and can use that time. A prefetch never changes a result.

use strata_core::task::{Access, Task, Work};
use strata_shaders::{Binding, BufferRequirement, Dispatch};

/// The most bytes of weights that one dispatch prefetches. More delay the kernels ahead of it.
const WEIGHT_BYTES: usize = 8 << 20;
/// A dispatch with more weights than this prefetches none. In such a model memory is seldom idle.
const LARGEST_WEIGHTS: usize = 24 << 20;
/// The largest other input that is prefetched, such as the weights of a norm.
const INPUT_BYTES: usize = 256 << 10;
/// The largest recurrent state that is prefetched.
const STATE_BYTES: usize = 16 << 20;

/// Returns how many of its first bytes to prefetch, for each binding of a dispatch.
pub(super) fn bytes(task: &Task, needs: &[BufferRequirement], dispatch: &Dispatch) -> Vec<u32> {
    // Only a step of a few rows has its row count as a constant.
    let operand = |x: &Binding| task.operands.get(x.buffer).filter(|_| dispatch.rows.is_none());
    let access = |x: &Binding| operand(x).map(|operand| operand.access);
    let len = |x: &Binding| needs[x.buffer].slabs[x.slab];
    let weights = dispatch.bindings.iter().filter(|x| access(x) == Some(Access::Weight));
    let weight_bytes: usize = weights.map(len).sum();
    // Of experts and of an embedding, a step reads only a part that is not known yet.
    let is_dense = matches!(&task.work, Work::Project(work) if work.experts.is_none());
    let each = dispatch.bindings.iter().map(|x| match access(x) {
        Some(Access::Weight) if is_dense && weight_bytes <= LARGEST_WEIGHTS => {
            len(x) * WEIGHT_BYTES / weight_bytes.max(WEIGHT_BYTES)
        }
        Some(Access::Read) if len(x) <= INPUT_BYTES => len(x),
        Some(Access::Update) if task.work.recurrence().is_some() && len(x) <= STATE_BYTES => len(x),
        _ => 0,
    });
    // The instruction takes whole vectors of 16 bytes.
    each.map(|bytes| bytes as u32 / 16 * 16).collect()
}
