//! Compiles a task for the expert cache: once for the GPU, or for a task of experts, once for each
//! place where they run.

use strata_core::task::{Access, OperandId, Project, Task, Work};
use strata_core::{Device, Error, Handle, Kernel, Result, fingerprint};

use super::kernel::{ExpertKernels, WrappedKernel};
use super::state::ExpertCache;

/// A step with this many choices for each expert streams every missed one. It needs nearly all of
/// them, and the CPU would add little.
const CHOICES_TO_STREAM_ALL: usize = 32;

impl ExpertCache {
    pub(super) fn compile_task(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        if let Work::Project(project @ Project { experts: Some(ids), .. }) = &task.work {
            return self.compile_experts(task, project, *ids, choice);
        }
        let is_changed =
            |id: &usize| matches!(task.operands[*id].access, Access::Write | Access::Update);
        Ok(self.gpu.compile(task, choice)?.map(|kernel| {
            let changed = (0..task.operands.len()).filter(is_changed).collect();
            Kernel { handle: Handle::new(WrappedKernel::Plain(kernel.clone(), changed)), ..kernel }
        }))
    }

    fn compile_experts(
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
        let experts = stack.shape[0];
        let slots = self.slots(stack);
        let on_gpu = |len| self.gpu.compile(&task.with_slots(len)?, choice);
        let borrows = self.options.reserved_rows.is_some_and(|rows| task.spec(ids).rows() > rows);
        let options = if borrows { &self.loan_options } else { &self.options };
        let Some(for_streamed) = on_gpu(options.batch_len(stack))? else { return Ok(None) };
        let for_cached = if slots > 0 { on_gpu(slots)? } else { None };
        let streams_all = task.spec(ids).elements() >= CHOICES_TO_STREAM_ALL * experts;
        let whole = task.with_slots(experts)?;
        let for_fallback =
            (!streams_all).then(|| compile_or_earlier(&*self.fallback.device, &whole, choice));
        let for_fallback = for_fallback.transpose()?;

        let mut scratch = for_streamed.scratch.clone();
        for (index, &bytes) in for_cached.iter().flat_map(|x| x.scratch.iter().enumerate()) {
            scratch.resize(scratch.len().max(index + 1), 0);
            scratch[index] = scratch[index].max(bytes);
        }
        let on_fallback = for_fallback.as_ref().map_or("streamed", |kernel| &kernel.name);
        let name = format!("{}, {slots} of {experts} cached + {on_fallback}", for_streamed.name);
        let rounding = for_streamed.rounding;
        let all = [Some(&for_streamed), for_cached.as_ref(), for_fallback.as_ref()];
        let fallback = self.fallback.device.info();
        let fingerprint = fingerprint((
            env!("SOURCE_DIGEST"),
            all.map(|kernel| kernel.map(|x| (x.fingerprint, x.rounding))),
            (&fallback.name, &fallback.driver),
        ));
        let key = (task.operands.iter().map(|x| x.spec.clone()).collect(), name.clone());
        let kernels = ExpertKernels {
            task: task.clone(),
            input: project.input,
            ids,
            wanted: project.slots,
            stacks: projection.weights.clone(),
            output: projection.output,
            experts,
            borrows,
            for_cached,
            for_streamed,
            for_fallback,
            cpu_scratch: self.cpu_scratch.lock().entry(key).or_default().clone(),
        };
        let handle = Handle::new(WrappedKernel::Experts(Box::new(kernels)));
        Ok(Some(Kernel { handle, name, scratch, rounding, fingerprint }))
    }
}

/// Compiles the device's kernel number `choice` for a task, or its last one if it has fewer.
fn compile_or_earlier(device: &dyn Device, task: &Task, choice: usize) -> Result<Kernel> {
    let found = (0..=choice).rev().find_map(|choice| device.compile(task, choice).transpose());
    let absent = || Error::Unsupported(format!("{} has no kernel for experts", device.info()));
    found.ok_or_else(absent)?
}
