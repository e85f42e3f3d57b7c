//! `inspect --kernel`: the source of one GPU kernel of a step, or of all.
//!
//! Kernels are selected from a description of the GPU, so neither it nor its driver is needed.

use std::collections::{BTreeSet, HashSet};

use serde_json::json;
#[cfg(any(feature = "hip", feature = "cuda"))]
use strata_backends::cuda_hip::GpuArchitecture;
#[cfg(feature = "level-zero")]
use strata_backends::level_zero::IntelGeneration;
use strata_core::Plan;
use strata_core::task::{Access, Task};
use strata_shaders::{Binding, CSource, Card, Dialect, Dispatch, Shaders, Target, Verdict};

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
pub struct KernelArgs {
    /// Print nothing but the source of this GPU kernel, such as matvec; no GPU is needed. With
    /// `all`, print each kernel of the step as a line of JSON
    #[arg(long, value_name = "NAME", conflicts_with_all = ["tensors", "graph", "plan", "time", "dot", "json"])]
    pub kernel: Option<String>,
    /// The language in which to print the kernel
    #[arg(long, value_enum, default_value = "wgsl", requires = "kernel")]
    language: Language,
    /// The GPU to select kernels for: webgpu, metal, a770, b70, or an architecture such as
    /// sm_90 or gfx1100 [default: one that suits the language]
    #[arg(long, value_name = "GPU", requires = "kernel")]
    target: Option<String>,
    /// Take the kernel from this launch, as numbered by --plan [default: the first that uses it]
    #[arg(long, value_name = "N", requires = "kernel")]
    launch: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Wgsl,
    Cuda,
    Hip,
    Opencl,
}

impl Language {
    fn default_target(self) -> &'static str {
        match self {
            Self::Wgsl => "webgpu",
            Self::Cuda => "sm_89",
            Self::Hip => "gfx1100",
            Self::Opencl => "battlemage",
        }
    }
}

/// Returns the description of a GPU, and the dialect of C that its native backend compiles.
fn describe_gpu(name: &str) -> Result<(Target, Option<Dialect>)> {
    #[cfg(feature = "level-zero")]
    let intel = |generation: IntelGeneration| (generation.target(), Some(generation.dialect()));
    #[cfg(any(feature = "hip", feature = "cuda"))]
    if let Ok(architecture) = GpuArchitecture::parse(name) {
        return Ok((architecture.target(), Some(architecture.vendor().dialect())));
    }
    if let Ok(card) = name.parse::<Card>() {
        return Ok((card.target(), card.dialect()));
    }
    match name {
        "webgpu" => Ok((Target::default(), None)),
        #[cfg(feature = "level-zero")]
        "alchemist" => Ok(intel(IntelGeneration::Alchemist)),
        #[cfg(feature = "level-zero")]
        "battlemage" => Ok(intel(IntelGeneration::Battlemage)),
        _ => Err(Failure::input(format!(
            "this build has no kernels for the target {name:?}; targets are webgpu, metal, a770, \
             b70, and with their backends, sm_75 and later, and AMD's such as gfx1100"
        ))),
    }
}

impl KernelArgs {
    /// Returns the source of the kernel `name` in a step, under comments that say why it is used.
    pub fn render(&self, name: &str, step: &Plan) -> Result<String> {
        let gpu = self.target.as_deref().unwrap_or(self.language.default_target());
        let (target, native) = describe_gpu(gpu)?;
        let dialect = match (self.language, native) {
            (Language::Wgsl, _) => None,
            (Language::Cuda, Some(Dialect::Cuda))
            | (Language::Hip, Some(Dialect::Hip))
            | (Language::Opencl, Some(Dialect::OpenCl { .. })) => native,
            (language, _) => {
                let suitable = language.default_target();
                return Err(Failure::input(format!(
                    "that --language is not for {gpu}; give a --target such as {suitable}"
                )));
            }
        };
        if let Some(launch) = self.launch.filter(|&launch| launch >= step.stages.len()) {
            let count = step.stages.len();
            return Err(Failure::input(format!(
                "there is no launch {launch}; the step has {count}"
            )));
        }

        let shaders = Shaders::new(target);
        if name == "all" {
            return every_kernel(&shaders, step, gpu, dialect);
        }
        let mut used = BTreeSet::new();
        let mut unmet = None;
        let mut unsupported = None;
        for (launch, stage) in step.stages.iter().enumerate() {
            if stage.task.is_transfer() || self.launch.is_some_and(|wanted| wanted != launch) {
                continue;
            }
            // A launch that this GPU cannot run does not hide the kernels of the others.
            let (plan, verdicts) = match shaders.explain(&stage.task) {
                Ok(selected) => selected,
                Err(error) => {
                    unsupported.get_or_insert(error);
                    continue;
                }
            };
            if let Some(dispatch) = plan.dispatches.iter().find(|x| x.shader.name == name) {
                let [x, y, z] = dispatch.grid;
                let mut text = format!("// {name} for {gpu}, in launch {launch}: {}\n", plan.name);
                text += &format!("// grid: {x} x {y} x {z} workgroups\n");
                text.extend(verdicts.iter().map(|verdict| format!("// {verdict}\n")));
                let printed = dialect.map(|x| translate(dispatch, &stage.task, x)).transpose()?;
                let wgsl = || format!("{}\n", dispatch.shader.source);
                return Ok(text + &printed.map_or_else(wgsl, |source| source.text));
            }
            used.extend(plan.dispatches.iter().map(|dispatch| dispatch.shader.name));
            unmet = unmet.or(verdicts.iter().find_map(|verdict| match *verdict {
                Verdict::Rejected { kernel, unmet_need } if kernel == name => Some(unmet_need),
                _ => None,
            }));
        }
        if let Some(error) = unsupported {
            return Err(error.into());
        }
        let scope = self.launch.map_or("this step".into(), |launch| format!("launch {launch}"));
        let why = unmet.map(|need| format!(", which needs {need}")).unwrap_or_default();
        let used = Vec::from_iter(used).join(", ");
        Err(Failure::input(format!(
            "on {gpu}, {scope} does not use the kernel {name:?}{why}; it uses: {used}"
        )))
    }
}

/// Returns a line of JSON for each distinct shader of a step, with all that it takes to compile it.
fn every_kernel(
    shaders: &Shaders,
    step: &Plan,
    gpu: &str,
    dialect: Option<Dialect>,
) -> Result<String> {
    let mut seen = HashSet::new();
    let mut lines = String::new();
    for (launch, stage) in step.stages.iter().enumerate().filter(|(_, x)| !x.task.is_transfer()) {
        let (plan, _) = shaders.explain(&stage.task)?;
        for dispatch in plan.dispatches.iter().filter(|x| seen.insert(x.shader.clone())) {
            let mut line = json!({
                "name": dispatch.shader.name,
                "kernel": plan.name,
                "launch": launch,
                "flops": plan.worst_cost.flops,
                "source": dispatch.shader.source,
            });
            if let Some(dialect) = dialect {
                let printed = translate(dispatch, &stage.task, dialect)?;
                line["source"] = printed.text.into();
                line["threads"] = printed.workgroup.iter().product::<u32>().into();
                line["launch_bytes"] = printed.launch_bytes.into();
                line["flags"] = compiler_flags(gpu, dialect, dispatch).into();
            }
            lines += &format!("{line}\n");
        }
    }
    Ok(lines)
}

/// Returns the options that a native backend gives its compiler, if this build has that backend.
#[allow(unused_variables, reason = "a build may lack the backends that use them")]
fn compiler_flags(gpu: &str, dialect: Dialect, dispatch: &Dispatch) -> Option<String> {
    match dialect {
        #[cfg(feature = "level-zero")]
        Dialect::OpenCl { subgroup } => {
            let generation = if subgroup == 8 {
                IntelGeneration::Alchemist
            } else {
                IntelGeneration::Battlemage
            };
            Some(generation.flags(&dispatch.shader).into())
        }
        #[cfg(any(feature = "hip", feature = "cuda"))]
        Dialect::Cuda | Dialect::Hip => GpuArchitecture::parse(gpu).ok().map(|x| x.flags()),
        _ => None,
    }
}

/// Returns a dispatch's shader as the C that a native backend would compile.
fn translate(dispatch: &Dispatch, task: &Task, dialect: Dialect) -> Result<CSource> {
    let is_weight = |binding: &Binding| {
        let operand = task.operands.get(binding.buffer);
        binding.buffer == Binding::CODEBOOKS || operand.is_some_and(|x| x.access == Access::Weight)
    };
    // Level Zero never overlaps kernels, so it lets no binding be read early.
    let overlaps = !matches!(dialect, Dialect::OpenCl { .. });
    let bindings = (0..).zip(&dispatch.bindings);
    let weights = bindings.filter(|(_, binding)| overlaps && is_weight(binding));
    let weights: Vec<u32> = weights.map(|(index, _)| index).collect();
    Ok(strata_shaders::print(&dispatch.shader, &weights, dialect)?)
}
