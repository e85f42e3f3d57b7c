//! The Rust side of each kernel: when it is selected, with what sizes, and what it binds.
//!
//! [`build`] hands a task to the module for its kind of work. Where several kernels could compute
//! it, as in [`matmul`] and [`attention`], the module opens with an ordered list of
//! [`Candidate`](crate::candidate::Candidate)s. The selected kernel's function works out its tile
//! sizes, binds its buffers in a [`DispatchBuilder`](crate::builder::DispatchBuilder), and fills a
//! `...Params` struct, whose fields are the variables of its template in `wgsl/`.
//!
//! A *team* is a set of neighbouring threads that share one piece of work and exchange their
//! results. A *quad* is four neighbouring elements, loaded as one vector. A *group* is 32
//! neighbouring weights of a row, or the 32 activations that they are multiplied with.

mod attention;
mod batched;
mod elementwise;
mod expression;
mod formats;
mod gather_weight;
mod matmul;
mod matrices;
mod recurrent;
mod reduce;
mod sample;
pub(crate) mod upload;

use strata_core::Result;
use strata_core::task::{Access, Work};

use crate::builder::PlanBuilder;

/// Adds the dispatches that compute the builder's task, and names the plan.
pub(crate) fn build(builder: &mut PlanBuilder) -> Result<()> {
    let task = builder.task;
    match task.work {
        Work::Project(ref work) => matmul::build(builder, work),
        Work::Attention(ref work) => attention::build(builder, work),
        Work::Heads(ref work) => attention::heads::build(builder, work),
        Work::TopBlocks(ref work) => attention::top_blocks::build(builder, work),
        Work::Convolve(ref work) => recurrent::convolve::build(builder, work),
        Work::DeltaRule(ref work) => recurrent::delta_rule::build(builder, work),
        Work::SelectiveScan(ref work) => recurrent::selective_scan::build(builder, work),
        Work::EditLogits { logits, settings, edits, output } => {
            sample::edit(builder, [logits, settings, edits, output])
        }
        Work::Sample { vocabulary, logits, settings, output } => {
            sample::build(builder, vocabulary, logits, settings, output)
        }
        Work::Reduce { kind, axis, input, output } => {
            reduce::along_axis(builder, kind.name(), axis, input, output)
        }
        Work::Softmax { input, output } => reduce::softmax(builder, input, output),
        Work::Norm { kind, eps, input, weight, ref value, output } => {
            reduce::norm(builder, kind, eps, input, weight, value, output)
        }
        Work::Route(ref work) => reduce::route(builder, work),
        Work::Gather { table, ids, output } if task.operands[table].access == Access::Weight => {
            gather_weight::build(builder, table, ids, output)
        }
        Work::Gather { table, ids, output } => elementwise::gather(builder, table, ids, output),
        Work::Map { ref value, output } => elementwise::map(builder, value, output),
        Work::Gemm(ref work) => batched::gemm::build(builder, work),
        Work::Pool { kind, window, input, output } => {
            batched::direct::pool(builder, kind, window, input, output)
        }
        Work::BatchAttention(ref work) => batched::attention::build(builder, work),
        Work::Convert { input, output } => elementwise::convert(builder, input, output),
        Work::Iota { output } => elementwise::iota(builder, output),
        Work::Concat { axis, inputs, output } => elementwise::concat(builder, axis, inputs, output),
        Work::Pick { input, ids, output } => elementwise::pick(builder, input, ids, output),
        Work::Mix { input, weights, ref value, output } => {
            elementwise::mix(builder, input, weights, value, output)
        }
        Work::Rotations { ref frequencies, scale, growth, positions, output } => {
            elementwise::rotations(builder, frequencies, scale, growth, positions, output)
        }
        Work::BlockIds { len, ids, output } => elementwise::block_ids(builder, len, ids, output),
        Work::BlockMean { len, state, slots, output } => {
            elementwise::block_mean(builder, len, state, slots, output)
        }
    }
}
