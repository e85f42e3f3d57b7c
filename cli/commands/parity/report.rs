//! What `parity` found, as text and as JSON.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Value, json};
use strata_engine::Engine;
use strata_engine::parity::{Agreement, Findings, Mismatch, Site};
use strata_graph::Settings;
use strata_models::Checkpoint;

/// The bound holds for the mean over every run of this many positions, so that a good start
/// cannot hide a bad end.
const WINDOW: usize = 500;
/// The most lines in the table by position.
const LINES: usize = 16;

/// Whether anything is wrong, and if so whether the engine or the model is at fault.
#[derive(Clone, Copy, PartialEq)]
pub enum ParityVerdict {
    Passed,
    Engine,
    /// The model's logits are not finite, on the baseline too.
    Model,
}

/// The logits of a sequence, compared at each position with those of a baseline backend.
pub struct LogitComparison {
    pub against: &'static str,
    pub bound: f64,
    pub positions: Vec<Agreement>,
    /// The first position at which the baseline's own logits are not finite.
    pub non_finite: Option<usize>,
}

impl LogitComparison {
    /// Returns the first position whose KL is past the bound, starting from the first window whose
    /// mean is past it.
    pub fn first_bad_position(&self) -> Option<usize> {
        let mut windows = self.positions.windows(self.positions.len().clamp(1, WINDOW));
        let start = windows.position(|window| mean_kl(window) >= self.bound);
        let bad = start
            .and_then(|x| (x..self.positions.len()).find(|&i| self.positions[i].kl >= self.bound));
        bad.or(self.non_finite)
    }
}

pub fn mean_kl(positions: &[Agreement]) -> f64 {
    positions.iter().map(|position| position.kl).sum::<f64>() / positions.len() as f64
}

pub fn top_1_agreement(positions: &[Agreement]) -> f64 {
    positions.iter().filter(|position| position.same_top).count() as f64 / positions.len() as f64
}

/// Everything that one run of `parity` has measured.
pub struct ParityReport<'a> {
    pub settings: &'a Settings,
    pub model: &'a Checkpoint,
    pub engine: &'a Engine,
    pub findings: Findings,
    pub comparison: Option<LogitComparison>,
    /// With `--drill`, the gate's error message, or `None` inside if the gate missed the fault.
    pub drill: Option<Option<String>>,
}

impl ParityReport<'_> {
    pub fn verdict(&self) -> ParityVerdict {
        let comparison = self.comparison.as_ref();
        if self.findings.mismatch.is_some() || self.drill == Some(None) {
            ParityVerdict::Engine
        } else if self.findings.non_finite.is_some()
            || comparison.is_some_and(|x| x.non_finite.is_some())
        {
            ParityVerdict::Model
        } else if comparison.and_then(LogitComparison::first_bad_position).is_some() {
            ParityVerdict::Engine
        } else {
            ParityVerdict::Passed
        }
    }

    fn explanation(&self) -> &'static str {
        match self.verdict() {
            ParityVerdict::Passed => {
                "the engine is right in all that was checked, so a loop or nonsense is the model's \
                 own: look at the sampling settings, the chat template and the quantization"
            }
            ParityVerdict::Engine => {
                "it is the engine, or the driver under it: try another --backend, and report this \
                 with the output of --json"
            }
            ParityVerdict::Model => {
                "it is the model: its weights are damaged, or its keys or values overflow the \
                 cache (try --kv f32)"
            }
        }
    }

    pub fn json(&self) -> Value {
        let findings = &self.findings;
        let device = self.engine.device().info();
        let steps = (findings.steps.iter())
            .map(|x| json!({ "step": x.step, "checked": x.checked, "launches": x.launches }));
        let kernels = findings.kernels.iter().map(|x| {
            json!({
                "kernel": x.kernel,
                "operands": x.operands,
                "checked": x.checked,
                "share_of_bound": x.share_of_bound,
            })
        });
        let comparison = self.comparison.as_ref();
        let positions = comparison.map(|comparison| &comparison.positions[..]);
        json!({
            "passed": self.verdict() == ParityVerdict::Passed,
            "verdict": match self.verdict() {
                ParityVerdict::Passed => "sound",
                ParityVerdict::Engine => "engine",
                ParityVerdict::Model => "model",
            },
            "explanation": self.explanation(),
            "version": env!("CARGO_PKG_VERSION"),
            "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "backend": device.backend,
            "device": device.name,
            "driver": device.driver,
            "features": device.features,
            "model": self.settings.model,
            "runtime": self.settings.runtime,
            "weight_types": BTreeSet::from_iter(self.model.tensors().map(|(_, x)| x.dtype().name())),
            "context": self.engine.context(),
            "prefill_chunk": self.engine.chunk(),
            "eager_equals_graph": findings.eager_equals_graph,
            "drill_refused": self.drill.as_ref().map(Option::is_some),
            "mismatch": findings.mismatch.as_ref().map(mismatch_json),
            "first_non_finite": findings.non_finite.as_ref().map(|site| site_json(Some(site))),
            "against": comparison.map(|comparison| comparison.against),
            "mean_kl": positions.map(mean_kl),
            "kl_bound": comparison.map(|comparison| comparison.bound),
            "top_1_agreement": positions.map(top_1_agreement),
            "first_bad_position": comparison.and_then(LogitComparison::first_bad_position),
            "steps": Vec::from_iter(steps),
            "kernels": Vec::from_iter(kernels),
            "kl_by_position": positions.map(|all| Vec::from_iter(all.iter().map(|x| x.kl))),
            "top_1_by_position": positions.map(|all| Vec::from_iter(all.iter().map(|x| x.same_top))),
        })
    }

    fn write_nodes(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Findings { steps, kernels, .. } = &self.findings;
        let checked = kernels.iter().filter(|kernel| kernel.checked > 0).count();
        let worst = 100.0 * kernels.iter().map(|x| x.share_of_bound).fold(0.0, f64::max);
        let all = kernels.len();
        writeln!(
            f,
            "nodes against the reference: {checked} of {all} kernels, at worst {worst:.0}% of the bound"
        )?;
        for step in steps {
            writeln!(f, "  {} of {} launches in {}", step.checked, step.launches, step.step)?;
        }
        if let Some(mismatch) = &self.findings.mismatch {
            let site = mismatch.site.as_ref().map_or("the output".into(), describe);
            writeln!(
                f,
                "first to diverge: {site}, in {}\n  it {}",
                mismatch.step, mismatch.detail
            )?;
            let cure = match mismatch.cured_without_fusion {
                Some(true) => "cures it (--set runtime.fuse=false)",
                Some(false) => "does not cure it",
                None => "could not be tried to the end",
            };
            writeln!(f, "  turning fusion off {cure}")?;
        }
        let mut non_finite = self.findings.non_finite.iter();
        non_finite.try_for_each(|x| writeln!(f, "not finite in the reference too: {}", describe(x)))
    }
}

impl fmt::Display for ParityReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.engine.device().info())?;
        let modes = match self.findings.eager_equals_graph {
            Some(true) => "equal to the bit",
            Some(false) => "they differ",
            None => "not compared",
        };
        writeln!(f, "eager against graph: {modes}")?;
        if let Some(refusal) = &self.drill {
            let outcome = refusal
                .as_ref()
                .map_or("the gate let it pass".into(), |x| format!("refused ({x})"));
            writeln!(f, "a recording that lacks a reduction: {outcome}")?;
        }
        self.write_nodes(f)?;
        match &self.comparison {
            Some(comparison) => write!(f, "{comparison}")?,
            None => {
                writeln!(f, "whole model: not compared, as that takes long (try --against cpu)")?
            }
        }
        write!(f, "verdict: {}", self.explanation())
    }
}

impl fmt::Display for LogitComparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { against, bound, positions, .. } = self;
        write!(f, "whole model against {against}: ")?;
        if let Some(position) = self.non_finite {
            return writeln!(f, "its logits at position {position} are not finite");
        }
        let summary = |positions: &[Agreement]| {
            let kl = mean_kl(positions);
            let top = 100.0 * top_1_agreement(positions);
            format!("mean KL {kl:.1e}, the same top token at {top:.1}%")
        };
        writeln!(f, "{} of {} positions (bound {bound:.0e})", summary(positions), positions.len())?;
        let len = positions.len().div_ceil(LINES).next_multiple_of(50).max(1);
        for (line, start) in
            positions.chunks(len).zip((0..).step_by(len)).filter(|_| positions.len() > len)
        {
            writeln!(f, "  {start:>6} to {:>6}: {}", start + line.len() - 1, summary(line))?;
        }
        let mut bad = self.first_bad_position().into_iter();
        bad.try_for_each(|position| writeln!(f, "  past the bound from position {position}"))
    }
}

fn describe(site: &Site) -> String {
    let layer = site.layer.map(|layer| format!(" of layer {layer}")).unwrap_or_default();
    let device = if site.device > 0 { format!(" on #{}", site.device) } else { String::new() };
    format!("node \"{}\"{layer}{device}, by kernel \"{}\"", site.node, site.kernel)
}

fn site_json(site: Option<&Site>) -> Value {
    json!({
        "node": site.map(|site| &site.node),
        "layer": site.and_then(|site| site.layer),
        "device": site.map(|site| site.device),
        "kernel": site.map(|site| &site.kernel),
        "fused": site.map(|site| &site.fused),
    })
}

fn mismatch_json(mismatch: &Mismatch) -> Value {
    let mut object = site_json(mismatch.site.as_ref());
    object["against"] = json!(if mismatch.is_between_modes { "eager" } else { "reference" });
    object["step"] = json!(mismatch.step);
    object["detail"] = json!(mismatch.detail);
    object["cured_without_fusion"] = json!(mismatch.cured_without_fusion);
    object
}
