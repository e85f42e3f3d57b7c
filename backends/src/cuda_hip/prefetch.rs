//! What a kernel loads into the L2 cache while it waits for the kernels ahead of it.
//!
//! In decode, memory stands idle during the small kernels. Where kernels overlap, a later one has
//! already started by then, and can use that time. A prefetch never changes a result.

use strata_core::task::{Access, Task, Work};
use strata_shaders::{BufferRequirement, Dispatch};

/// The most bytes of weights that one dispatch prefetches. More would push each other out of the cache.
const WEIGHT_BYTES: usize = 16 << 20;
/// The largest other input that is prefetched, such as the weights of a norm.
const INPUT_BYTES: usize = 256 << 10;
/// The largest state that is prefetched.
const STATE_BYTES: usize = 0;

/// Returns how many of its first bytes to prefetch, for each binding of a dispatch.
pub(super) fn bytes(task: &Task, needs: &[BufferRequirement], dispatch: &Dispatch) -> Vec<u32> {
    let access = |buffer: usize| task.operands.get(buffer).map(|operand| operand.access);
    let weights = dispatch.bindings.iter().filter(|x| access(x.buffer) == Some(Access::Weight));
    let weights = weights.count();
    // Of experts and of an embedding, a step reads only a part that is not known yet.
    let reads_whole_weights = matches!(&task.work, Work::Project(work) if work.experts.is_none());
    let each = dispatch.bindings.iter().map(|binding| {
        let len = || needs[binding.buffer].slabs[binding.slab];
        let bytes = match access(binding.buffer).filter(|_| dispatch.rows.is_none()) {
            Some(Access::Weight) if reads_whole_weights => len().min(WEIGHT_BYTES / weights),
            Some(Access::Read) if len() <= INPUT_BYTES => len(),
            Some(Access::Update)
                if matches!(task.work, Work::DeltaRule(_) | Work::Convolve(_))
                    && len() <= STATE_BYTES =>
            {
                len()
            }
            _ => 0,
        };
        // The instruction takes whole vectors of 16 bytes.
        bytes as u32 / 16 * 16
    });
    each.collect()
}
