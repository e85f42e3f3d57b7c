//! The kernels that stand for a task: as it is, or for experts one for each place where they run.

use std::sync::{Arc, OnceLock};

use strata_core::task::{Access, OperandId, Project, Task, Work};
use strata_core::{Buffer, Device, Error, Handle, Kernel, Launch, Result, fingerprint};

use super::stack::Stack;
use super::{ExpertCache, lock};

/// With this many choices for each expert, a step needs nearly all, and the CPU would add little.
const STREAMED_CHOICES: usize = 32;

pub(super) enum Compiled {
    /// The GPU's kernel, and the operands that it changes.
    Plain(Kernel, Vec<OperandId>),
    Routed(Box<Routed>),
}

/// Each kernel takes the task's operands, then a table of slots, then scratch.
pub(super) struct Routed {
    pub task: Task,
    pub input: OperandId,
    pub ids: OperandId,
    /// From a cache in front of this one: which experts it wants computed.
    pub wanted: Option<OperandId>,
    pub stacks: Vec<OperandId>,
    pub output: OperandId,
    pub experts: usize,
    pub for_residents: Option<Kernel>,
    pub for_guests: Kernel,
    /// Absent where all experts are streamed.
    pub for_helper: Option<Kernel>,
    desk: SharedDesk,
}

/// The layers of a model use one, since they run one after another.
pub(super) type SharedDesk = Arc<OnceLock<Result<Desk>>>;

/// The helper's buffers for a task.
pub(super) struct Desk {
    pub input: Buffer,
    pub ids: Buffer,
    pub table: Buffer,
    pub output: Buffer,
    pub scratch: Vec<Buffer>,
}

impl ExpertCache {
    pub(super) fn compile_task(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        if let Work::Project(project @ Project { experts: Some(ids), .. }) = &task.work {
            return self.compile_routed(task, project, *ids, choice);
        }
        let is_changed =
            |id: &usize| matches!(task.operands[*id].access, Access::Write | Access::Update);
        Ok(self.gpu.compile(task, choice)?.map(|kernel| {
            let changed = (0..task.operands.len()).filter(is_changed).collect();
            Kernel { handle: Handle::new(Compiled::Plain(kernel.clone(), changed)), ..kernel }
        }))
    }

    fn compile_routed(
        &self,
        task: &Task,
        project: &Project,
        ids: OperandId,
        choice: usize,
    ) -> Result<Option<Kernel>> {
        let [projection] = &project.projections[..] else {
            return Err(Error::Unsupported("a task of experts has several outputs".into()));
        };
        let stack = task.spec(projection.weights[0]);
        let (experts, slots) = (stack.shape[0], self.options.slots(stack));
        let on_gpu = |len| self.gpu.compile(&task.with_slots(len)?, choice);
        let Some(for_guests) = on_gpu(self.options.wave(stack))? else { return Ok(None) };
        let for_residents = if slots > 0 { on_gpu(slots)? } else { None };
        let is_streamed = task.spec(ids).elements() >= STREAMED_CHOICES * experts;
        let whole = task.with_slots(experts)?;
        let for_helper = (!is_streamed).then(|| plainest(&*self.helper.device, &whole, choice));
        let for_helper = for_helper.transpose()?;

        let mut scratch = for_guests.scratch.clone();
        for (index, &bytes) in for_residents.iter().flat_map(|x| x.scratch.iter().enumerate()) {
            scratch.resize(scratch.len().max(index + 1), 0);
            scratch[index] = scratch[index].max(bytes);
        }
        let helped = for_helper.as_ref().map_or("streamed", |kernel| &kernel.name);
        let name = format!("{}, {slots} of {experts} cached + {helped}", for_guests.name);
        let rounding = for_guests.rounding;
        let kernels = [Some(&for_guests), for_residents.as_ref(), for_helper.as_ref()];
        let helper = self.helper.device.info();
        let fingerprint = fingerprint((
            env!("SOURCE_DIGEST"),
            kernels.map(|kernel| kernel.map(|x| (x.fingerprint, x.rounding))),
            (&helper.name, &helper.driver),
        ));
        let key = (task.operands.iter().map(|x| x.spec.clone()).collect(), name.clone());
        let routed = Routed {
            task: task.clone(),
            input: project.input,
            ids,
            wanted: project.slots,
            stacks: projection.weights.clone(),
            output: projection.output,
            experts,
            for_residents,
            for_guests,
            for_helper,
            desk: lock(&self.desks).entry(key).or_default().clone(),
        };
        let handle = Handle::new(Compiled::Routed(Box::new(routed)));
        Ok(Some(Kernel { handle, name, scratch, rounding, fingerprint }))
    }
}

/// That choice, or the last that the device has.
fn plainest(device: &dyn Device, task: &Task, choice: usize) -> Result<Kernel> {
    let found = (0..=choice).rev().find_map(|choice| device.compile(task, choice).transpose());
    let absent = || Error::Unsupported(format!("{} has no kernel for experts", device.info()));
    found.ok_or_else(absent)?
}

/// A launch of a [`Routed`] kernel.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub routed: &'a Routed,
    pub buffers: &'a [Buffer],
}

impl<'a> Call<'a> {
    pub fn of(launch: &'a Launch) -> Option<Self> {
        match launch.kernel.handle.get() {
            Ok(Compiled::Routed(routed)) => Some(Self { routed, buffers: &launch.buffers }),
            _ => None,
        }
    }

    pub fn stacks(self) -> Result<Vec<&'a Arc<Stack>>> {
        self.routed.stacks.iter().map(|&id| Stack::of(&self.buffers[id])).collect()
    }

    /// Whether `next` takes this one's result through the same experts, as a down projection does.
    /// Then the two need only one stop on the host.
    pub fn leads_to(self, next: Self) -> bool {
        let (own, other) = (self.routed, next.routed);
        let is_result = |buffer: &Buffer| buffer.handle.is_same(&self.buffers[own.output].handle);
        let wanted = |call: Self| call.routed.wanted.map(|id| call.buffers[id].handle.identity());
        let mut read = next.buffers.iter().enumerate().take(other.task.operands.len());
        self.buffers[own.ids].handle.is_same(&next.buffers[other.ids].handle)
            && (own.experts, own.task.spec(own.ids)) == (other.experts, other.task.spec(other.ids))
            && own.task.spec(own.output) == other.task.spec(other.input)
            && read.all(|(id, buffer)| is_result(buffer) == (id == other.input))
            && wanted(self) == wanted(next)
            && !Arc::ptr_eq(&own.desk, &other.desk)
    }

    /// For the GPU, with these in place of the stacks.
    pub fn on_gpu<'b>(
        self,
        kernel: &Kernel,
        shelves: impl Iterator<Item = &'b Buffer>,
        table: &Buffer,
    ) -> Launch {
        let (operands, scratch) = self.buffers.split_at(self.routed.task.operands.len());
        let scratch = scratch.iter().take(kernel.scratch.len());
        let mut buffers = Vec::from_iter(operands.iter().chain([table]).chain(scratch).cloned());
        self.routed.stacks.iter().zip(shelves).for_each(|(&id, x)| buffers[id] = x.clone());
        Launch { kernel: kernel.clone(), buffers }
    }

    pub fn desk(self, helper: &dyn Device, kernel: &Kernel) -> Result<&'a Desk> {
        let routed = self.routed;
        let allocate = |id| helper.allocate(routed.task.spec(id).bytes());
        let scratch = || kernel.scratch.iter().map(|&len| helper.allocate(len)).collect();
        let desk = routed.desk.get_or_init(|| {
            let (input, ids) = (allocate(routed.input)?, allocate(routed.ids)?);
            let (table, output) = (helper.allocate(4 * routed.experts)?, allocate(routed.output)?);
            let scratch: Result<_> = scratch();
            Ok(Desk { input, ids, table, output, scratch: scratch? })
        });
        desk.as_ref().map_err(Error::clone)
    }
}
