//! What the choosers of kernels write with.

use std::sync::Arc;

use minijinja::value::merge_maps;
use minijinja::{Value, context};
use strata_core::task::Task;
use strata_core::{Error, Result};

use crate::layout::Format;
use crate::{Binding, Dispatch, KernelPlan, Shaders, Target};

/// The most workgroups along the first axis of a folded grid.
const FOLD: usize = 1 << 15;

/// Up to here a kernel gives each row the same bits, whatever the row count.
pub(crate) const FEW_ROWS: usize = 8;

/// A recipe in the making.
pub(crate) struct Cook<'a> {
    pub shaders: &'a Shaders,
    pub target: &'a Target,
    pub task: &'a Task,
    pub recipe: KernelPlan,
}

impl Cook<'_> {
    /// A new buffer's place among the launch's buffers.
    pub fn scratch(&mut self, bytes: usize) -> usize {
        self.recipe.scratch.push(bytes);
        self.task.operands.len() + self.recipe.scratch.len() - 1
    }

    pub fn dispatch<const N: usize>(
        &mut self,
        draft: Draft,
        grid: [usize; 3],
        values: [Value; N],
    ) -> Result<()> {
        self.recipe.dispatches.push(draft.finish(self.shaders, self.target, grid, values)?);
        Ok(())
    }

    /// Deals `items` to as few dispatches as the limit on bindings allows. `add` binds an item's
    /// buffers, and gives its number of blocks (workgroups for each row) and its description.
    pub fn pack<T>(
        &self,
        empty: &Draft,
        items: &[T],
        add: impl Fn(&mut Draft, &T) -> (usize, Value),
    ) -> Vec<Pack> {
        let with = |mut pack: Pack, item: &T| {
            let (blocks, described) = add(&mut pack.draft, item);
            pack.items.push(context! { first_block => pack.blocks, blocks, ..described });
            pack.blocks += blocks;
            pack
        };
        let mut packs: Vec<Pack> = Vec::new();
        for item in items {
            let grown = packs.last().map(|last| with(last.clone(), item));
            match grown.filter(|pack| pack.draft.bindings.len() <= self.target.max_bindings) {
                Some(grown) => _ = packs.splice(packs.len() - 1.., [grown]),
                None => {
                    packs.push(with(Pack { draft: empty.clone(), items: vec![], blocks: 0 }, item))
                }
            }
        }
        packs
    }
}

/// Items that share a dispatch, each with its own range of blocks.
#[derive(Clone)]
pub(crate) struct Pack {
    pub draft: Draft,
    pub items: Vec<Value>,
    pub blocks: usize,
}

/// A dispatch in the making.
#[derive(Clone)]
pub(crate) struct Draft {
    template: &'static str,
    threads: usize,
    rows: usize,
    bindings: Vec<(Binding, &'static str, Arc<str>)>,
}

impl Draft {
    pub fn new(template: &'static str, threads: usize, rows: usize) -> Self {
        Self { template, threads, rows, bindings: Vec::new() }
    }

    /// Binds a buffer as an array of `element`, and gives its name in the shader.
    pub fn read(&mut self, label: &str, buffer: usize, element: &'static str) -> Arc<str> {
        self.bind(label, Binding { buffer, slab: 0, writable: false }, element)
    }

    pub fn write(&mut self, label: &str, buffer: usize, element: &'static str) -> Arc<str> {
        self.bind(label, Binding { buffer, slab: 0, writable: true }, element)
    }

    pub fn weight(&mut self, buffer: usize, slab: usize) -> Arc<str> {
        self.bind("weight", Binding { buffer, slab, writable: false }, "vec4<u32>")
    }

    /// Binds the codebooks for `lib/formats.wgsl`, if one of the formats has one.
    pub fn codebooks(&mut self, formats: &[Format]) -> Option<Arc<str>> {
        let is_needed = formats.iter().any(|format| format.codebook.is_some());
        is_needed.then(|| self.read("codebooks", Binding::CODEBOOKS, "u32"))
    }

    /// Binds rows of `len` floats for the `quad_reader` macro.
    pub fn quads(&mut self, label: &str, buffer: usize, len: usize) -> Value {
        let element = if len.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
        context! { name => self.read(label, buffer, element), len }
    }

    fn bind(&mut self, label: &str, binding: Binding, element: &'static str) -> Arc<str> {
        let same = self.bindings.iter().find(|other| (other.0, other.1) == (binding, element));
        same.map(|(_, _, name)| name.clone()).unwrap_or_else(|| {
            let name: Arc<str> = format!("{label}_b{}", self.bindings.len()).into();
            self.bindings.push((binding, element, name.clone()));
            name
        })
    }

    pub fn grid_for_threads(&self, threads: usize) -> [usize; 3] {
        folded(threads.div_ceil(self.threads))
    }

    pub fn finish<const N: usize>(
        self,
        shaders: &Shaders,
        target: &Target,
        grid: [usize; 3],
        values: [Value; N],
    ) -> Result<Dispatch> {
        if grid.iter().any(|&len| len > usize::from(u16::MAX)) {
            return Err(Error::Unsupported(format!("{} rows are too many at once", self.rows)));
        }
        let rows_vary = self.rows > target.tuning.constant_rows;
        let bindings = self.bindings.iter().map(|(binding, element, name)| {
            let access = if binding.writable { "read_write" } else { "read" };
            context! { name => name.clone(), element => *element, access }
        });
        let common = context! {
            bindings => bindings.collect::<Vec<_>>(),
            threads => self.threads,
            rows => if rows_vary { "row_count".into() } else { format!("{}u", self.rows) },
            rows_vary,
            fold => FOLD,
            subgroup => target.subgroup[0],
        };
        Ok(Dispatch {
            shader: shaders.write(self.template, merge_maps(values.into_iter().chain([common])))?,
            bindings: self.bindings.into_iter().map(|(binding, ..)| binding).collect(),
            rows: rows_vary.then_some(self.rows as u32),
            grid: grid.map(|len| len as u32),
        })
    }
}

/// A grid of at least that many workgroups, for a shader that calls `unfold`.
pub(crate) fn folded(workgroups: usize) -> [usize; 3] {
    [workgroups.min(FOLD), workgroups.div_ceil(FOLD), 1]
}

/// An exact WGSL literal.
pub(crate) fn float(value: f32) -> String {
    format!("({value:e}f)")
}
