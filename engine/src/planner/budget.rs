//! The finished memory plan, and the engine that keeps to it.

use std::sync::Arc;

use strata_core::{Device, Group, Options};
use strata_models::{Checkpoint, Residence};

use super::account::Account;
use super::assignment::Assignment;
use super::calibration::Calibration;
use super::candidate::CandidatePlan;
use super::explain::{Explainer, PlanChoice, Severity};
use super::machine::{Machine, TargetDevice};
use super::search::{PlanSearch, SERVING_CONTEXT, concurrent_gpus};
use super::vision::{TowerPlan, VisionBytes};
use crate::expert_cache::{ExpertCache, ExpertCacheOptions};
use crate::{Config, DEFAULT_CONTEXT, Engine, Result};

/// The `tracing` target of what a user should be told, though nothing is amiss.
pub const NOTICE: &str = "strata::notice";

/// The plan for how one model will use the memory of one machine.
#[non_exhaustive]
pub struct Budget {
    /// The account of each device that has a memory or a limit of its own.
    pub devices: Vec<Account>,
    pub ram: Account,
    pub choices: Vec<PlanChoice>,
    /// Advice on memory that the plan could not count.
    pub remark: Option<String>,
    /// Each device, with the total of its account.
    pub(super) usage: Vec<(TargetDevice, u64)>,
    config: Config,
    /// The `context` and `cache_tokens` by which it is compared with other plans.
    pub(super) usual_sizes: [Option<usize>; 2],
    /// How many layers have their KV in RAM, unless that costs little because they are sparse.
    slow_kv_layers: Option<usize>,
    /// The devices that run layers.
    pub(super) group: Vec<PlannedDevice>,
    /// The devices that only extend the expert cache of the first.
    expert_only: Vec<PlannedDevice>,
    /// The CPU, if it has any work.
    cpu: Option<Arc<dyn Device>>,
    tower: Option<TowerPlan>,
}

/// A device of a [`Budget`], with the options of its expert cache if it has one.
pub(crate) struct PlannedDevice {
    pub device: Arc<dyn Device>,
    pub expert_cache: Option<ExpertCacheOptions>,
}

impl PlannedDevice {
    /// Returns the device, behind its expert cache if it has one. `fallback` computes the misses.
    fn with_expert_cache(&self, fallback: Option<Arc<dyn Device>>) -> Result<Arc<dyn Device>> {
        let device = self.device.clone();
        Ok(match self.expert_cache.clone().zip(fallback) {
            Some((options, fallback)) => ExpertCache::wrap(device, fallback, options)?,
            None => device,
        })
    }
}

impl Budget {
    /// Returns the fastest plan that fits, with only the drafts that `config` names.
    pub(super) fn search(model: &Checkpoint, machine: &Machine, config: &Config) -> Result<Self> {
        let calibration = Calibration::apply(machine.devices(), model, config)?;
        let search = PlanSearch {
            model,
            machine,
            requested: config,
            calibration: &calibration,
            vision: VisionBytes::default(),
        };
        let (plan, tower) = search.run_with_tower()?;
        let added_gpus = plan.devices().skip(machine.named.len());
        Calibration::apply(added_gpus.map(|x| &x.target.device), model, config)?;

        let is_working_cpu = |x: &&Assignment| {
            x.target.is_added_cpu || (x.target.is_cpu() && !plan.has_expert_cache())
        };
        let cpu = match plan.assignments.iter().rfind(is_working_cpu) {
            None if plan.has_expert_cache() => {
                let gpus = concurrent_gpus(&plan.config, plan.devices().count());
                Some(machine.add_cpu(search.cpu_threads(gpus))?.device)
            }
            cpu => cpu.map(|x| x.target.device.clone()),
        };
        let planned_config = final_config(&plan);
        let complete = |options: ExpertCacheOptions| ExpertCacheOptions {
            bus_share: config.bus_share.map(f64::from).or(calibration.bus_share(options.pin)),
            costs_folder: config.cache_folder().map(|folder| folder.join("expert-costs")),
            profile: config.expert_profile.clone(),
            deadline: config.deadline.unwrap_or(options.deadline),
            watchdog: planned_config.watchdog.clone(),
            ..options
        };
        let planned = |x: &Assignment| PlannedDevice {
            device: x.target.device.clone(),
            expert_cache: (x.expert_cache.clone()).map(|own| {
                complete(ExpertCacheOptions { share: x.share_with(x.unused_kv), ..own })
            }),
        };
        let all = || plan.assignments.iter();
        let has_account = |x: &&Assignment| !x.target.is_cpu() || x.limit.bytes.is_some();
        let mut choices =
            Explainer { plan: &plan, requested: config, calibration: &calibration }.all();
        choices.extend(tower.as_ref().map(|tower| tower.choice.clone()));
        Ok(Self {
            devices: all().filter(has_account).map(Assignment::account).collect(),
            ram: plan.ram(),
            choices,
            remark: machine.driver_pool_remark(),
            usage: all().map(|x| (x.target.clone(), x.account().total())).collect(),
            config: planned_config.clone(),
            usual_sizes: usual_sizes(&plan),
            slow_kv_layers: (plan.config.kv_in_ram)
                .filter(|_| plan.has_added_cpu() || !plan.has_sparse_kv()),
            group: all().filter(|x| !x.is_expert_only).map(planned).collect(),
            expert_only: all().filter(|x| x.is_expert_only).map(planned).collect(),
            cpu,
            tower,
        })
    }

    /// Returns the settings, with every choice filled in.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Returns the choice for a key of model.toml, if the plan has one.
    pub fn choice(&self, key: &str) -> Option<&PlanChoice> {
        self.choices.iter().find(|choice| choice.key == key)
    }

    /// Starts an engine that keeps to this budget, and logs the choices to `tracing`.
    pub fn engine(&self, model: &Checkpoint) -> Result<Engine> {
        self.log_choices();
        // A miss passes through the expert-only devices in order, and ends at the CPU.
        let mut fallback = self.cpu.clone();
        for planned in self.expert_only.iter().rev() {
            fallback = Some(planned.with_expert_cache(fallback)?);
        }
        let members = self.group.iter().map(|planned| planned.with_expert_cache(fallback.clone()));
        let deadline = self.config.deadline.unwrap_or_else(|| Options::default().deadline);
        let device = Group::of(members.collect::<Result<_>>()?, deadline)?;
        let mut engine = Engine::new(model, device, &self.config)?;
        self.tower.iter().for_each(|tower| tower.apply(&mut engine));
        if let Some((table, Residence::Ram)) = model.host_input().zip(self.config.ngram_table)
            && !table.is_loaded()
        {
            self.config.watchdog.iter().try_for_each(|watchdog| watchdog.check(table.bytes()))?;
            table.load()?;
        }
        Ok(engine)
    }

    /// Returns whether both have the same context and KV type, and keep each part in the same place.
    pub(super) fn is_placed_like(&self, other: &Self) -> bool {
        let placement = |budget: &Self| {
            let Config { kv, experts, .. } = budget.config;
            let cpu_layers = budget.cpu.as_ref().map(|_| budget.config.layers.clone());
            let caches = Vec::from_iter(budget.group.iter().map(|x| x.expert_cache.is_some()));
            (budget.usual_sizes[0], kv, budget.slow_kv_layers, experts, cpu_layers, caches)
        };
        placement(self) == placement(other)
    }

    /// Returns the CPU, if it computes any of the model.
    pub(crate) fn cpu(&self) -> Option<&Arc<dyn Device>> {
        self.cpu.as_ref()
    }

    pub(crate) fn first_device(&self) -> &PlannedDevice {
        &self.group[0]
    }

    /// Returns the devices that run layers, and then those that only hold experts.
    pub(crate) fn all_devices(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.group.iter().chain(&self.expert_only).map(|planned| &planned.device)
    }

    fn log_choices(&self) {
        for PlanChoice { key, value, reason, severity } in &self.choices {
            match severity {
                Severity::Usual => tracing::debug!("{key} = {value}: {reason}"),
                Severity::Notable => tracing::info!(target: NOTICE, "{key} = {value}: {reason}"),
                Severity::Costly => tracing::warn!("{key} = {value}: {reason}"),
            }
        }
        if let Some(remark) = self.remark.as_ref().filter(|_| self.cpu.is_some()) {
            tracing::warn!("{remark}");
        }
    }
}

/// Returns a plan's `context` and `cache_tokens`, without what only the expert cache makes room for.
/// That is worth less than drafts, or than another model beside it.
fn usual_sizes(plan: &CandidatePlan) -> [Option<usize>; 2] {
    let Config { context, cache_tokens, sequences, .. } = plan.config;
    let usual = if sequences > 1 { SERVING_CONTEXT } else { DEFAULT_CONTEXT };
    let context = if plan.has_borrowed_context { context.min(Some(usual)) } else { context };
    [context, cache_tokens.filter(|_| plan.sum(|x| x.unused_kv) == 0)]
}

/// Returns the settings of the chosen plan, with its watchdog.
fn final_config(plan: &CandidatePlan) -> Config {
    let floor = plan.machine.ram_floor(&plan.config);
    let watchdog = (floor > 0).then(|| plan.machine.host.watchdog(floor));
    Config { watchdog, is_planned: true, ..plan.config.clone() }
}
