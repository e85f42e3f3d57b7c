//! The passes that turn a graph into tasks and assign their memory.
//!
//! Two run once for a session: [`fold`] computes what depends on constants alone, and [`split`]
//! gives each node a device. Three run for each plan: [`fuse`](mod@fuse) groups the nodes that
//! become one kernel launch, [`lower`](mod@lower) describes each group as a task, and [`memory`]
//! lets values share scratch buffers. `Session::split` and `Lowered` call them in that order.
//!
//! For an expert cache, [`lookahead`] also predicts the routing, and [`host_steps`] marks where the
//! host takes part. In a language model, [`routed_rows`] gives padding the experts of a real row.

mod fold;
mod fuse;
mod host_steps;
mod lookahead;
mod lower;
mod memory;
mod routed_rows;
mod split;

pub(crate) use fold::fold_constants;
pub(crate) use fuse::fuse;
pub(crate) use host_steps::{ExpertLayer, add_host_steps, expert_layers, predictions};
pub(crate) use lower::lower;
pub(crate) use memory::SlotAllocator;
pub(crate) use split::REDUCE;
pub use split::{Home, Placement};
