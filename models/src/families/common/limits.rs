//! The largest sizes that a file may claim, so that a corrupt one is refused before any allocation.

pub const MAX_LAYERS: usize = 1 << 12;
pub const MAX_HEADS: usize = 1 << 12;
pub const MAX_HEAD_DIM: usize = 1 << 12;
/// The limit for `hidden_size`, `intermediate_size`, `vocab_size` and their like.
pub const MAX_SIZE: usize = 1 << 24;
pub const MAX_CONTEXT: usize = 1 << 31;
pub const MAX_EXPERTS: usize = 1024;
pub const MAX_CONV_KERNEL_SIZE: usize = 16;
