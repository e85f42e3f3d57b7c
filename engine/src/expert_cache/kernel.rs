//! The expert cache's kernels and launches. A task of experts has one kernel for each place where
//! an expert can run.

use std::sync::{Arc, OnceLock};

use strata_core::task::{OperandId, Task};
use strata_core::{Buffer, Device, Error, Kernel, Launch, Result};

use super::stack::ExpertStack;

/// What the handle of one of the expert cache's kernels holds.
pub(super) enum WrappedKernel {
    /// The GPU's kernel, and the operands that it changes.
    Plain(Kernel, Vec<OperandId>),
    Experts(Box<ExpertKernels>),
}

/// The kernels of one task of experts. Each takes the task's operands, then a table of slots, then
/// scratch.
pub(super) struct ExpertKernels {
    pub task: Task,
    pub input: OperandId,
    pub ids: OperandId,
    /// The table of experts that an outer expert cache wants computed, if this one is its fallback.
    pub wanted: Option<OperandId>,
    pub stacks: Vec<OperandId>,
    pub output: OperandId,
    pub experts: usize,
    pub for_cached: Option<Kernel>,
    pub for_streamed: Kernel,
    /// The fallback device's kernel. It is `None` where every missed expert is streamed.
    pub for_fallback: Option<Kernel>,
    pub cpu_scratch: SharedCpuScratch,
}

/// Scratch that is allocated on first use. The layers of a model share it, since they run one after
/// another.
pub(super) type SharedCpuScratch = Arc<OnceLock<Result<CpuScratch>>>;

/// The fallback device's buffers for a task.
pub(super) struct CpuScratch {
    pub input: Buffer,
    pub ids: Buffer,
    pub table: Buffer,
    pub output: Buffer,
    pub scratch: Vec<Buffer>,
}

/// A launch of [`ExpertKernels`].
#[derive(Clone, Copy)]
pub(super) struct ExpertLaunch<'a> {
    pub kernels: &'a ExpertKernels,
    pub buffers: &'a [Buffer],
}

impl<'a> ExpertLaunch<'a> {
    /// Returns `launch` as a launch of experts, if it is one.
    pub fn of(launch: &'a Launch) -> Option<Self> {
        match launch.kernel.handle.get() {
            Ok(WrappedKernel::Experts(kernels)) => Some(Self { kernels, buffers: &launch.buffers }),
            _ => None,
        }
    }

    pub fn stacks(self) -> Result<Vec<&'a Arc<ExpertStack>>> {
        self.kernels.stacks.iter().map(|&id| ExpertStack::of(&self.buffers[id])).collect()
    }

    /// Returns whether `next` takes this launch's result through the same experts, as a down
    /// projection does. The two then need only one step on the host.
    pub fn leads_to(self, next: Self) -> bool {
        let own = self.kernels;
        let other = next.kernels;
        let is_result = |buffer: &Buffer| buffer.handle.is_same(&self.buffers[own.output].handle);
        let wanted = |call: Self| call.kernels.wanted.map(|id| call.buffers[id].handle.identity());
        let mut read = next.buffers.iter().enumerate().take(other.task.operands.len());
        self.buffers[own.ids].handle.is_same(&next.buffers[other.ids].handle)
            && (own.experts, own.task.spec(own.ids)) == (other.experts, other.task.spec(other.ids))
            && own.task.spec(own.output) == other.task.spec(other.input)
            && read.all(|(id, buffer)| is_result(buffer) == (id == other.input))
            && wanted(self) == wanted(next)
            && !Arc::ptr_eq(&own.cpu_scratch, &other.cpu_scratch)
    }

    /// Returns a launch of the GPU's `kernel`, with `slot_buffers` in place of the stacks.
    pub fn on_gpu<'b>(
        self,
        kernel: &Kernel,
        slot_buffers: impl Iterator<Item = &'b Buffer>,
        table: &Buffer,
    ) -> Launch {
        let (operands, scratch) = self.buffers.split_at(self.kernels.task.operands.len());
        let scratch = scratch.iter().take(kernel.scratch.len());
        let mut buffers = Vec::from_iter(operands.iter().chain([table]).chain(scratch).cloned());
        self.kernels.stacks.iter().zip(slot_buffers).for_each(|(&id, x)| buffers[id] = x.clone());
        Launch { kernel: kernel.clone(), buffers }
    }

    /// Returns the fallback device's buffers, and allocates them the first time.
    pub fn cpu_scratch(self, fallback: &dyn Device, kernel: &Kernel) -> Result<&'a CpuScratch> {
        let kernels = self.kernels;
        let allocate = |id| fallback.allocate(kernels.task.spec(id).bytes());
        let scratch = || kernel.scratch.iter().map(|&len| fallback.allocate(len)).collect();
        let cpu_scratch = kernels.cpu_scratch.get_or_init(|| {
            let input = allocate(kernels.input)?;
            let ids = allocate(kernels.ids)?;
            let table = fallback.allocate(4 * kernels.experts)?;
            let output = allocate(kernels.output)?;
            let scratch: Result<_> = scratch();
            Ok(CpuScratch { input, ids, table, output, scratch: scratch? })
        });
        cpu_scratch.as_ref().map_err(Error::clone)
    }
}
