use std::sync::Arc;

/// How one task is done.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub name: String,
    /// In order. Each sees what the earlier ones wrote.
    pub dispatches: Vec<Dispatch>,
    /// The sizes of the buffers that follow the task's operands.
    pub scratch: Vec<usize>,
    pub rounds_to_8_bits: bool,
}

#[derive(Clone, Debug)]
pub struct Dispatch {
    pub shader: Arc<Shader>,
    /// For bindings 0, 1, 2 and so on, all storage buffers.
    pub bindings: Vec<Binding>,
    /// If present, a uniform `u32` in the binding after those. It lets one shader serve many sizes.
    pub rows: Option<u32>,
    pub grid: [u32; 3],
}

/// A WGSL module whose entry point is `main`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    /// The template that it came from, such as `matvec`.
    pub name: &'static str,
    pub source: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// A place among the launch's buffers, or [`Self::CODEBOOKS`].
    pub buffer: usize,
    /// Which part of a weight; see [`crate::Layout`]. It is 0 for any other buffer.
    pub slab: usize,
    pub writable: bool,
}

impl Binding {
    /// Stands for a buffer of the device's own, which holds [`crate::codebooks`].
    pub const CODEBOOKS: usize = usize::MAX;
}
