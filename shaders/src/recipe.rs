use std::sync::Arc;

use strata_core::task::{Access, Operand, Task};
use strata_core::{Result, Rounding, fingerprint};

use crate::{Layout, Target};

/// How one task is done.
#[derive(Clone, Debug, Default)]
pub struct KernelPlan {
    pub name: String,
    /// In order. Each sees what the earlier ones wrote.
    pub dispatches: Vec<Dispatch>,
    /// The sizes of the buffers that follow the task's operands.
    pub scratch: Vec<usize>,
    /// What each of the launch's buffers must be like, or else a shader would reach outside it.
    pub needs: Vec<Need>,
    pub rounding: Rounding,
}

impl KernelPlan {
    /// A hash of its shaders and dispatches, and of the code that prints them and lays out weights.
    pub fn fingerprint(&self) -> u64 {
        fingerprint((env!("SOURCE_DIGEST"), &self.dispatches))
    }

    pub(crate) fn note_needs(&mut self, task: &Task, target: &Target) -> Result<()> {
        for Operand { spec, access } in &task.operands {
            let slabs = match access {
                Access::Weight => Layout::new(spec, target)?.slab_bytes(),
                _ => vec![spec.bytes()],
            };
            let is_written = matches!(access, Access::Write | Access::Update);
            self.needs.push(Need { slabs, is_written });
        }
        let scratch = |&bytes: &usize| Need { slabs: vec![bytes], is_written: true };
        self.needs.extend(self.scratch.iter().map(scratch));
        Ok(())
    }
}

/// What a recipe needs of one buffer.
#[derive(Clone, Debug)]
pub struct Need {
    /// The least size in bytes of each slab. Only a weight has more than one.
    pub slabs: Vec<usize>,
    /// If so, it may appear only once in a launch.
    pub is_written: bool,
}

#[derive(Clone, Debug, Hash)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
