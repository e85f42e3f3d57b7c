//! The builders with which a kernel's Rust side describes its dispatches.

use serde::Serialize;
use strata_core::task::{Access, Operand, Task};
use strata_core::{Error, Result};

use crate::candidate::{Candidate, Verdict};
use crate::plan::{Binding, BufferRequirement, Dispatch, KernelPlan};
use crate::target::Target;
use crate::template::{ShaderCache, Template};
use crate::weights::WeightLayout;

/// The most workgroups along the first axis of a [`linear_grid`].
const GRID_WIDTH: usize = 1 << 15;

/// Up to this many rows, a kernel gives each row the same bits whatever the row count.
pub(crate) const FEW_ROWS: usize = 8;

/// The name by which a shader refers to a bound buffer.
pub(crate) type BufferName = String;

/// Collects the dispatches and scratch buffers of one task into a [`KernelPlan`].
pub(crate) struct PlanBuilder<'a> {
    pub shaders: &'a ShaderCache,
    pub target: &'a Target,
    pub task: &'a Task,
    pub plan: KernelPlan,
    verdicts: Vec<Verdict>,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(shaders: &'a ShaderCache, target: &'a Target, task: &'a Task) -> Self {
        let plan = KernelPlan { worst_cost: task.worst_cost(), ..KernelPlan::default() };
        Self { shaders, target, task, plan, verdicts: Vec::new() }
    }

    /// Returns the first of `candidates` whose needs are met, and records why.
    pub fn select<K, const N: usize>(&mut self, candidates: [Candidate<K>; N]) -> Result<K> {
        let selected = candidates.into_iter().find_map(|candidate| {
            let (verdict, kernel) = candidate.evaluate();
            if !self.verdicts.contains(&verdict) {
                self.verdicts.push(verdict);
            }
            kernel
        });
        selected.ok_or_else(|| Error::Internal("a list of kernels has no fallback".into()))
    }

    /// Sets [`KernelPlan::name`].
    pub fn name(&mut self, name: impl Into<String>) {
        self.plan.name = name.into();
    }

    /// Adds a scratch buffer, and returns its index among the launch's buffers.
    pub fn scratch(&mut self, bytes: usize) -> usize {
        self.plan.scratch.push(bytes);
        self.task.operands.len() + self.plan.scratch.len() - 1
    }

    /// Renders the template of `params`, and appends a dispatch of it.
    pub fn dispatch(
        &mut self,
        dispatch: DispatchBuilder,
        grid: [usize; 3],
        params: &impl Template,
    ) -> Result<()> {
        self.plan.dispatches.push(dispatch.finish(self.shaders, self.target, grid, params)?);
        Ok(())
    }

    /// Returns the finished plan, and the verdict on each candidate that was considered.
    pub fn finish(mut self) -> Result<(KernelPlan, Vec<Verdict>)> {
        for Operand { spec, access } in &self.task.operands {
            let slabs = match access {
                Access::Weight => WeightLayout::new(spec, self.target)?.slab_bytes(),
                _ => vec![spec.bytes()],
            };
            let is_written = matches!(access, Access::Write | Access::Update);
            self.plan.needs.push(BufferRequirement { slabs, is_written });
        }
        let scratch = |&bytes: &usize| BufferRequirement { slabs: vec![bytes], is_written: true };
        self.plan.needs.extend(self.plan.scratch.iter().map(scratch));
        Ok((self.plan, self.verdicts))
    }
}

/// Collects the bindings of one [`Dispatch`]. Buffers are numbered in the order they are bound.
#[derive(Clone)]
pub(crate) struct DispatchBuilder {
    threads: usize,
    rows: usize,
    bindings: Vec<(Binding, BindingParams)>,
}

/// The declaration of one storage buffer in `lib/header.wgsl`.
#[derive(Clone, Serialize)]
struct BindingParams {
    /// The name of the variable.
    name: BufferName,
    /// The WGSL type of the array's elements.
    element: &'static str,
    /// `read` or `read_write`.
    access: &'static str,
}

/// The parameters that every template has beside its own. Most are for `lib/header.wgsl`.
#[derive(Serialize)]
struct CommonParams<'a, T> {
    /// The storage buffers, in the order of their binding numbers.
    bindings: Vec<BindingParams>,
    /// The number of threads in a workgroup.
    threads: usize,
    /// A WGSL expression for the row count: a literal, or the name of the uniform.
    rows: String,
    /// Whether the row count is a uniform.
    rows_vary: bool,
    /// The most workgroups along the first axis of a linear grid.
    grid_width: usize,
    /// The least number of threads that a subgroup may have, which is 1 without subgroups.
    subgroup: usize,
    /// Whether the functions of `lib/ptx.wgsl` are single instructions.
    ptx: bool,
    /// The template's own parameters.
    #[serde(flatten)]
    own: &'a T,
}

impl<T: Template> Template for CommonParams<'_, T> {
    const PATH: &'static str = T::PATH;
}

impl DispatchBuilder {
    /// Starts a dispatch with `threads` in each workgroup. The template sees `rows` as `rows`.
    pub fn new(threads: usize, rows: usize) -> Self {
        Self { threads, rows, bindings: Vec::new() }
    }

    /// Binds a buffer for reading, as an array of the WGSL type `element`.
    pub fn read(&mut self, label: &str, buffer: usize, element: &'static str) -> BufferName {
        self.bind(label, Binding { buffer, slab: 0, writable: false }, element)
    }

    /// Binds a buffer for reading and writing, as an array of the WGSL type `element`.
    pub fn write(&mut self, label: &str, buffer: usize, element: &'static str) -> BufferName {
        self.bind(label, Binding { buffer, slab: 0, writable: true }, element)
    }

    /// Binds one slab of a weight.
    pub fn weight(&mut self, buffer: usize, slab: usize) -> BufferName {
        self.bind("weight", Binding { buffer, slab, writable: false }, "vec4<u32>")
    }

    /// Adds a binding, unless the same buffer is already bound in the same way.
    fn bind(&mut self, label: &str, binding: Binding, element: &'static str) -> BufferName {
        let mut bound = self.bindings.iter();
        if let Some((_, same)) = bound.find(|(b, other)| *b == binding && other.element == element)
        {
            return same.name.clone();
        }
        let name = format!("{label}_b{}", self.bindings.len());
        let access = if binding.writable { "read_write" } else { "read" };
        self.bindings.push((binding, BindingParams { name: name.clone(), element, access }));
        name
    }

    /// Returns a [`linear_grid`] with at least that many threads in all.
    pub fn grid_for_threads(&self, threads: usize) -> [usize; 3] {
        linear_grid(threads.div_ceil(self.threads))
    }

    /// Spreads `items` over as few copies of this dispatch as `max_bindings` allows.
    ///
    /// `bind` binds one item's buffers. It returns the item's number of blocks, which are its
    /// workgroups for each row or tile of rows, and its template parameters.
    pub fn batch<I, P>(
        &self,
        items: &[I],
        max_bindings: usize,
        bind: impl Fn(&mut Self, &I) -> (usize, P),
    ) -> Vec<BatchedDispatch<P>> {
        let mut batches: Vec<BatchedDispatch<P>> = Vec::new();
        for item in items {
            if let Some(last) = batches.last_mut() {
                let mut dispatch = last.dispatch.clone();
                let (blocks, params) = bind(&mut dispatch, item);
                if dispatch.bindings.len() <= max_bindings {
                    last.dispatch = dispatch;
                    last.items.push(BatchItem { first_block: last.blocks, blocks, params });
                    last.blocks += blocks;
                    continue;
                }
            }
            let mut dispatch = self.clone();
            let (blocks, params) = bind(&mut dispatch, item);
            let items = vec![BatchItem { first_block: 0, blocks, params }];
            batches.push(BatchedDispatch { dispatch, items, blocks });
        }
        batches
    }

    /// Renders the template of `params`, and returns the dispatch.
    pub fn finish(
        self,
        shaders: &ShaderCache,
        target: &Target,
        grid: [usize; 3],
        params: &impl Template,
    ) -> Result<Dispatch> {
        if grid.iter().any(|&len| len > usize::from(u16::MAX)) {
            return Err(Error::Unsupported(format!("{} rows are too many at once", self.rows)));
        }
        let rows_vary = self.rows > target.tuning.constant_rows;
        let (bindings, declarations) = self.bindings.into_iter().unzip();
        let shader = shaders.render(&CommonParams {
            bindings: declarations,
            threads: self.threads,
            rows: if rows_vary { "row_count".into() } else { format!("{}u", self.rows) },
            rows_vary,
            grid_width: GRID_WIDTH,
            subgroup: target.subgroup[0],
            ptx: target.tuning.ptx,
            own: params,
        })?;
        let rows = rows_vary.then_some(self.rows as u32);
        Ok(Dispatch { shader, bindings, rows, grid: grid.map(|len| len as u32) })
    }
}

/// A dispatch that several independent items share, such as the Q, K and V projections.
pub(crate) struct BatchedDispatch<P> {
    pub dispatch: DispatchBuilder,
    pub items: Vec<BatchItem<P>>,
    /// The number of blocks of all items together.
    pub blocks: usize,
}

/// The template parameters of one item of a [`BatchedDispatch`].
#[derive(Serialize)]
pub(crate) struct BatchItem<P> {
    /// The first of the dispatch's blocks that works on this item.
    first_block: usize,
    /// How many blocks work on it.
    blocks: usize,
    /// The item's own parameters.
    #[serde(flatten)]
    params: P,
}

/// Returns a grid of at least that many workgroups, for a shader that calls `workgroup_index`.
/// It takes two axes, because one holds only 65,535 workgroups.
pub(crate) fn linear_grid(workgroups: usize) -> [usize; 3] {
    [workgroups.min(GRID_WIDTH), workgroups.div_ceil(GRID_WIDTH), 1]
}
