//! Finds room for a vision tower, without taking any that makes text slower.

use std::sync::Arc;

use strata_core::task::Task;
use strata_core::{Device, Place, Placement, Plan};
use strata_models::{Vision, VisionDevice};

use super::candidate::CandidatePlan;
use super::explain::{PlanChoice, Severity};
use super::machine::TargetDevice;
use super::needs::shared_needs;
use super::search::PlanSearch;
use crate::images::{capacity_bytes, tower_graph};
use crate::{Bytes, Config, Engine, Error, Result};

/// The name by which users know the tower, as a part of an account.
pub(super) const VISION_PART: &str = "vision";

/// What a plan sets aside for images, on its first device and in RAM.
#[derive(Clone, Copy, Default)]
pub(super) struct VisionBytes {
    pub device: u64,
    pub ram: u64,
}

/// Where a budget's tower runs.
pub(super) struct TowerPlan {
    /// It is `None` if there is no room anywhere.
    device: Option<Arc<dyn Device>>,
    /// The bytes that it borrows from the expert cache, or 0.
    loan: u64,
    pub choice: PlanChoice,
}

impl TowerPlan {
    pub fn apply(&self, engine: &mut Engine) {
        engine.place_tower(self.device.clone(), self.loan as usize);
    }
}

impl<'a> PlanSearch<'a> {
    /// Returns the plan of [`Self::run`], with room for the tower if the model has one.
    pub fn run_with_tower(&self) -> Result<(CandidatePlan<'a>, Option<TowerPlan>)> {
        let text_only = self.run()?;
        let Ok(vision) = self.model.vision() else { return Ok((text_only, None)) };
        let first = &text_only.assignments[0];
        let places = match self.requested.vision_device {
            _ if first.target.is_cpu() => vec![VisionDevice::Cpu],
            Some(place) => vec![place],
            None if first.expert_cache.is_some() => vec![VisionDevice::Borrowed, VisionDevice::Cpu],
            None => vec![VisionDevice::Main, VisionDevice::Cpu],
        };
        for place in places {
            if let Some((plan, tower)) = self.try_place(vision, &text_only, place)? {
                return Ok((plan, Some(tower)));
            }
        }
        if self.requested.vision_device.is_some() {
            let advice = "the vision tower has no room where `vision_device` puts it\n  \
                          try: leaving that out, or a smaller `max_image_tokens`";
            return Err(Error::NoRoom(advice.into()));
        }
        let choice = PlanChoice {
            key: "vision",
            value: "false".into(),
            reason: "there is no room for the vision tower, so images are refused".into(),
            severity: Severity::Costly,
        };
        Ok((text_only, Some(TowerPlan { device: None, loan: 0, choice })))
    }

    /// Returns a plan with the tower in that place, if it has room there.
    fn try_place(
        &self,
        vision: &Vision,
        text_only: &CandidatePlan<'a>,
        place: VisionDevice,
    ) -> Result<Option<(CandidatePlan<'a>, TowerPlan)>> {
        let first = &text_only.assignments[0].target;
        let target = match place {
            VisionDevice::Cpu if !first.is_cpu() => self.machine.add_cpu(self.cpu_threads(0))?,
            _ => first.clone(),
        };
        let Some(needed) = tower_bytes(vision, self.requested, &target)? else { return Ok(None) };
        let ram = capacity_bytes(vision) as u64;
        let (bytes, loan) = match place {
            VisionDevice::Main => (VisionBytes { device: needed, ram }, 0),
            VisionDevice::Borrowed => (VisionBytes { device: 0, ram }, needed),
            VisionDevice::Cpu => (VisionBytes { device: 0, ram: ram + needed }, 0),
        };
        let mut plan = text_only.clone();
        plan.vision_ram = bytes.ram;
        plan.assignments[0].needs.vision = bytes.device;
        if plan.excess() > 0 {
            let may_slow_text =
                place != VisionDevice::Main || self.requested.vision_device.is_some();
            match (PlanSearch { vision: bytes, ..*self }).run() {
                Ok(smaller) if may_slow_text || is_as_fast(&smaller, text_only) => plan = smaller,
                _ => return Ok(None),
            }
        }
        let mut lender = plan.assignments[0].clone();
        lender.needs.borrowed_scratch = loan;
        if loan > 0 && (lender.expert_cache.is_none() || lender.excess() > 0) {
            return Ok(None);
        }
        let needed = Bytes(needed);
        let (value, reason) = match place {
            VisionDevice::Main => {
                ("main", format!("the tower takes up to {needed} of {}", first.label))
            }
            VisionDevice::Borrowed => {
                ("borrowed", format!("the expert cache lends the tower {needed} while it runs"))
            }
            VisionDevice::Cpu => ("cpu", format!("the tower takes up to {needed} of RAM")),
        };
        let is_forced_off =
            !first.is_cpu() && target.is_cpu() && self.requested.vision_device.is_none();
        let (reason, severity) = match is_forced_off {
            true => (format!("{} has no room for the tower", first.label), Severity::Notable),
            false => (reason, Severity::Usual),
        };
        let choice = PlanChoice { key: "vision_device", value: value.into(), reason, severity };
        Ok(Some((plan, TowerPlan { device: Some(target.device), loan, choice })))
    }
}

/// Returns whether a plan has the same context, KV type and devices as another. It may have a smaller
/// KV cache and prefill chunk.
fn is_as_fast(plan: &CandidatePlan, other: &CandidatePlan) -> bool {
    let placement = |plan: &CandidatePlan| {
        let Config { context, kv, kv_in_ram, .. } = plan.config;
        let cpu_layers = plan.assignments.iter().any(|x| x.target.is_added_cpu);
        let layers = cpu_layers.then(|| plan.config.layers.clone());
        (context, kv, kv_in_ram, layers, plan.assignments.len(), plan.has_expert_cache())
    };
    placement(plan) == placement(other)
}

/// Returns what the tower takes of a device for its largest tile, or `None` if one of its values
/// would not fit in a buffer there. The CPU reads weights from their file.
fn tower_bytes(vision: &Vision, config: &Config, target: &TargetDevice) -> Result<Option<u64>> {
    let graph = tower_graph(vision, &*target.device, config)?;
    let graph = Arc::new(Placement::default().apply(graph, 1)?);
    let scratch = |_, task: &Task| {
        target.device.kernels().map_or(Ok(Vec::new()), |kernels| kernels.scratch(task))
    };
    let sizes = vision.sizes(vision.max_tile_tokens());
    let fuse = config.fuses_on(target.info());
    let plan = Plan::outline(&graph, &sizes, &[Vision::OUTPUT], fuse, scratch)?;
    let mut ports = 0;
    for place in plan.places().into_iter().filter(|place| !matches!(place, Place::Weight(_))) {
        let bytes = plan.bytes(place)?;
        if bytes > target.info().max_buffer {
            return Ok(None);
        }
        ports += if matches!(place, Place::Port(_)) { target.memory.cost(bytes) } else { 0 };
    }
    let needs = shared_needs(&[plan], 0, target)?;
    let weights = if target.is_cpu() { needs.converted_weights } else { needs.weights };
    Ok(Some(weights + needs.kv + needs.scratch + ports))
}
