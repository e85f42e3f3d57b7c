//! What a kernel loads into the L2 cache while it waits for the kernels ahead of it.
//!
//! In decode, memory stands idle during the small kernels. Where kernels overlap, a later one has
//! already started by then, and can use that time. A prefetch never changes a result.

use strata_core::task::{Access, Task, Work};
use strata_shaders::{Binding, BufferRequirement, Dispatch};

/// The most bytes of weights that one dispatch prefetches. More delay the kernels ahead of it.
const WEIGHT_BYTES: usize = 8 << 20;
/// A dispatch with more weights than this keeps memory busy by itself.
const LARGE_WEIGHTS: usize = 16 << 20;
/// Prefetching slows a recording down if one in this many of its dispatches is large.
const DISPATCHES_PER_LARGE: usize = 12;
/// The largest other input that is prefetched, such as the weights of a norm.
const INPUT_BYTES: usize = 256 << 10;
/// The largest recurrent state that is prefetched.
const STATE_BYTES: usize = 16 << 20;

/// What one dispatch would prefetch.
#[derive(Default)]
pub(super) struct Prefetch {
    /// How many of its first bytes, for each binding.
    pub bytes: Vec<u32>,
    is_large: bool,
}

impl Prefetch {
    pub fn new(task: &Task, needs: &[BufferRequirement], dispatch: &Dispatch) -> Self {
        // Only a step of a few rows has its row count as a constant.
        let operand = |x: &Binding| task.operands.get(x.buffer).filter(|_| dispatch.rows.is_none());
        let access = |x: &Binding| operand(x).map(|operand| operand.access);
        let len = |x: &Binding| needs[x.buffer].slabs[x.slab];
        // Of experts and of an embedding, a step reads only a part that is not known yet.
        let is_dense = matches!(&task.work, Work::Project(work) if work.experts.is_none());
        let is_weight = |x: &&Binding| is_dense && access(x) == Some(Access::Weight);
        let weights: usize = dispatch.bindings.iter().filter(is_weight).map(len).sum();
        let is_recurrent = task.work.recurrence().is_some();
        let each = dispatch.bindings.iter().map(|x| match access(x) {
            _ if is_weight(&x) => len(x) * WEIGHT_BYTES / weights.max(WEIGHT_BYTES),
            Some(Access::Read) if len(x) <= INPUT_BYTES => len(x),
            Some(Access::Update) if is_recurrent && len(x) <= STATE_BYTES => len(x),
            _ => 0,
        });
        // The instruction takes whole vectors of 16 bytes.
        let bytes = each.map(|bytes| bytes as u32 / 16 * 16).collect();
        Self { bytes, is_large: weights > LARGE_WEIGHTS }
    }
}

/// Returns whether the dispatches of a recording leave memory idle for long enough to prefetch.
pub(super) fn pays(dispatches: &[&Prefetch]) -> bool {
    DISPATCHES_PER_LARGE * dispatches.iter().filter(|x| x.is_large).count() < dispatches.len()
}
