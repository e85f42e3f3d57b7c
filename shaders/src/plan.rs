//! The result of selecting a kernel: what a backend compiles and launches.

use std::sync::Arc;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use strata_core::{Cost, Rounding, fingerprint};

/// The dispatches that compute one task, and the buffers that they need.
#[derive(Clone, Debug, Default)]
pub struct KernelPlan {
    /// The name that users see and by which the gate remembers the kernel, such as `matvec q4_k`.
    pub name: String,
    /// The dispatches in order. Each sees what the earlier ones wrote.
    pub dispatches: Vec<Dispatch>,
    /// The sizes in bytes of the scratch buffers, which follow the task's operands in a launch.
    pub scratch: Vec<usize>,
    /// What each buffer of a launch must satisfy, or else a shader would reach outside it.
    pub needs: Vec<BufferRequirement>,
    /// How the kernel rounds activations, so that the reference can round them the same way.
    pub rounding: Rounding,
    /// The most work that the dispatches do together.
    pub worst_cost: Cost,
}

impl KernelPlan {
    /// Returns a hash of the dispatches and of this crate's source, which also covers the code
    /// that prints shaders as C and lays out weights.
    pub fn fingerprint(&self) -> u64 {
        fingerprint((env!("SOURCE_DIGEST"), &self.dispatches))
    }
}

/// What a [`KernelPlan`] requires of one buffer.
#[derive(Clone, Debug)]
pub struct BufferRequirement {
    /// The least size in bytes of each slab. Only a weight has more than one.
    pub slabs: Vec<usize>,
    /// Whether the kernel writes the buffer. Such a buffer may appear only once in a launch.
    pub is_written: bool,
}

/// One run of a shader over a grid of workgroups.
#[derive(Clone, Debug, Hash)]
pub struct Dispatch {
    pub shader: Arc<Shader>,
    /// The storage buffers for bindings 0, 1, 2 and so on.
    pub bindings: Vec<Binding>,
    /// The row count, if the shader takes it as a uniform `u32` in the binding after the buffers.
    /// That lets one shader serve many sizes.
    pub rows: Option<u32>,
    /// The number of workgroups along each axis.
    pub grid: [u32; 3],
}

/// A WGSL module whose entry point is `main`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    /// The name of the template that it was rendered from, such as `matvec`.
    pub name: &'static str,
    pub source: String,
}

impl Shader {
    /// Parses and validates the source. An error is naga's report on it.
    pub fn parse(&self) -> Result<(naga::Module, ModuleInfo), String> {
        let source = &self.source;
        let module = naga::front::wgsl::parse_str(source).map_err(|x| x.emit_to_string(source))?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
        Ok((module, info.map_err(|error| error.emit_to_string(source))?))
    }
}

/// The buffer that one binding of a shader refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    /// An index into the launch's buffers, or [`Self::CODEBOOKS`].
    pub buffer: usize,
    /// The slab of a weight; see [`crate::WeightLayout`]. It is 0 for any other buffer.
    pub slab: usize,
    pub writable: bool,
}

impl Binding {
    /// The value of `buffer` that stands for the device's copy of [`crate::codebooks`].
    pub const CODEBOOKS: usize = usize::MAX;
}
