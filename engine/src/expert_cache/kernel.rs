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
    /// Whether the task is of a step that borrows memory, and so streams in larger batches.
    pub borrows: bool,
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

    /// Returns whether `launch` is the second of the host step that `earlier` has begun. Launches
    /// that are picked out of a plan may lack their partners.
    pub fn is_second(earlier: &[Launch], launch: &Launch) -> bool {
        let [first] = earlier else { return false };
        // Two tasks of the same shapes would share their buffers on the fallback device.
        let scratch = |x| ExpertLaunch::of(x).map(|call| Arc::as_ptr(&call.kernels.cpu_scratch));
        first.host_step.as_ref().is_some_and(|step| step.has_second)
            && launch.host_step.is_none()
            && scratch(first) != scratch(launch)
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
        Launch::new(kernel.clone(), buffers)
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
