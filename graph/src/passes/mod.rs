//! From a graph to tasks and their memory.

mod fold;
mod fuse;
mod lower;
mod memory;
mod split;

pub(crate) use fold::fold_constants;
pub(crate) use fuse::fuse;
pub(crate) use lower::lower;
pub(crate) use memory::Slots;
pub(crate) use split::REDUCE;
pub use split::{Home, Placement};
