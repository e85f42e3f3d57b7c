use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use strata_core::task::{Task, Work};
use strata_core::{Error, Result};

use crate::draft::{Cook, Draft};
use crate::{Dispatch, KernelPlan, Layout, Shader, Target, Tuning};
use crate::{attention, blocks, heads, knobs, project, recurrent, sample, simple};

macro_rules! templates {
    ($($name:literal)*) => {
        [$((concat!($name, ".wgsl"), include_str!(concat!("../wgsl/", $name, ".wgsl")))),*]
    };
}

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    for (name, source) in templates!(
        "attention" "attention_join" "concat" "flash" "gather" "gather_weight" "gemm" "gemm_plain"
        "group" "heads" "map" "matvec" "mix" "pick" "prepare" "repack" "rotations" "route" "rows"
        "sample" "sample_scan" "scatter"
        "block_mean" "convolve" "delta_rule" "flash_blocks" "top_blocks"
        "flash_hopper" "gemm_hopper" "round" "lib/hopper" "lib/choose_bin"
        "formats/float" "formats/q4_q5" "formats/q8_0" "formats/q2_k" "formats/q3_k"
        "formats/q4_k_q5_k" "formats/q6_k" "formats/iq4" "formats/mxfp4"
        "formats/iq1" "formats/iq2" "formats/iq3" "formats/q2_0" "formats/f8" "lib/codebooks"
        "lib/int8" "lib/staging"
        "lib/dot" "lib/formats" "lib/head" "lib/inputs" "lib/keys" "lib/logits" "lib/macros"
        "lib/math" "lib/rank" "lib/segments" "lib/segments_main"
    ) {
        templates.add_template(name, source)?;
    }
    Ok(templates)
});

/// The kernels for one device. A shader is written once, however many tasks use it.
pub struct Shaders {
    target: Target,
    /// The target's, with any knobs turned.
    tuning: Mutex<Tuning>,
    written: Mutex<HashMap<String, Arc<Shader>>>,
}

impl Shaders {
    pub fn new(target: Target) -> Self {
        Self { tuning: target.tuning.clone().into(), target, written: Mutex::default() }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub(crate) fn tuning(&self) -> MutexGuard<'_, Tuning> {
        self.tuning.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Choice 0 uses all that the target has, choice 1 nothing optional, and there is no other.
    pub fn recipe(&self, task: &Task, choice: usize) -> Result<Option<KernelPlan>> {
        task.check_unchanged()?;
        let target = match choice {
            0 => Target { tuning: self.tuning().clone(), ..self.target.clone() },
            1 if self.target.plain() != self.target => self.target.plain(),
            _ => return Ok(None),
        };
        let mut cook = Cook { shaders: self, target: &target, task, recipe: KernelPlan::default() };
        match &task.work {
            Work::Project(work) => project::cook(&mut cook, work),
            Work::Heads(work) => heads::cook(&mut cook, work),
            Work::Attention(work) => attention::cook(&mut cook, work),
            Work::Convolve(work) => recurrent::convolve(&mut cook, work),
            Work::DeltaRule(work) => recurrent::delta_rule(&mut cook, work),
            Work::TopBlocks(work) => blocks::choose(&mut cook, work),
            &Work::Sample { vocabulary, logits, settings, output } => {
                sample::cook(&mut cook, vocabulary, [logits, settings, output])
            }
            work => simple::cook(&mut cook, work),
        }?;
        cook.recipe.note_needs(task, &target)?;
        cook.recipe.name += &knobs::changes(&target.tuning, &self.target.tuning);
        if choice > 0 {
            cook.recipe.name += " (plain)";
        }
        Ok(Some(cook.recipe))
    }

    /// Lays out `rows` rows of a weight. Buffer 0 has them as the file does, and 1 gets the result.
    pub fn repack(&self, layout: &Layout, rows: usize) -> Result<Dispatch> {
        self.repack_between(layout, rows, [0, 1])
    }

    /// Lays out experts from a dock in neighbouring slots of one slab of a stack. Set
    /// [`Dispatch::rows`] to the first of those, and the grid's last axis to their number.
    pub fn place(&self, layout: &Layout, stack: &strata_core::Spec) -> Result<Dispatch> {
        let rows = stack.shape[1];
        let mut draft = Draft::new("repack", 256, usize::MAX);
        let names = minijinja::context! {
            source => draft.read("source", 0, "u32"),
            output => draft.write("output", 1, "u32"),
            expert_rows => rows,
            stride => strata_core::offload::StagingBuffer::stride(stack),
        };
        let straddled = if rows.is_multiple_of(8) { rows } else { rows + 7 };
        let grid = draft.grid_for_threads(layout.bytes(straddled) / 4);
        draft.finish(self, &self.target, grid, [names, layout.describe("")])
    }

    /// Copies rows of `words` words from buffer 0, where each follows its offset, to buffer 1. Set
    /// the grid's second axis to the number of rows.
    pub fn scatter(&self, words: usize) -> Result<Dispatch> {
        const THREADS: usize = 256;
        let mut draft = Draft::new("scatter", THREADS, usize::MAX);
        let names = minijinja::context! {
            source => draft.read("source", 0, "u32"),
            output => draft.write("output", 1, "u32"),
        };
        let grid = [words.div_ceil(THREADS), 1, 1];
        let dispatch = draft.finish(self, &self.target, grid, [names])?;
        Ok(Dispatch { rows: Some(words as u32), ..dispatch })
    }

    pub(crate) fn repack_between(
        &self,
        layout: &Layout,
        rows: usize,
        [from, to]: [usize; 2],
    ) -> Result<Dispatch> {
        let mut draft = Draft::new("repack", 256, rows);
        let names = minijinja::context! {
            source => draft.read("source", from, "u32"),
            output => draft.write("output", to, "u32"),
        };
        let grid = draft.grid_for_threads(layout.bytes(rows) / 4);
        draft.finish(self, &self.target, grid, [names, layout.describe("")])
    }

    pub(crate) fn write(&self, name: &'static str, context: Value) -> Result<Arc<Shader>> {
        let written = || self.written.lock().unwrap_or_else(PoisonError::into_inner);
        let key = format!("{name} {context}");
        if let Some(shader) = written().get(&key) {
            return Ok(shader.clone());
        }
        let broken = |error: &_| Error::Unsupported(format!("kernel {name} is broken: {error:#}"));
        let template = TEMPLATES.as_ref().map_err(broken)?.get_template(&format!("{name}.wgsl"));
        let source = template.and_then(|template| template.render(context));
        let shader = Shader { name, source: source.map_err(|error| broken(&error))? };
        Ok(written().entry(key).or_insert(Arc::new(shader)).clone())
    }
}
