//! Divides the memory of the devices and of the host, before anything is allocated or compiled.
//!
//! A [`Machine`] tells what there is. The search counts what each way of running the model would
//! need, from the very plans that an engine makes, and a [`Budget`] is the first that fits.

mod account;
mod count;
mod fit;
mod limits;
mod machine;
mod reasons;
mod refusal;
mod search;

use std::sync::Arc;

use strata_core::{Device, Group, Options, Watchdog};
use strata_models::{Checkpoint, Residence};

pub use account::Account;
use fit::{Fit, Member};
pub use machine::{Machine, Spares};
use reasons::Reasons;
pub use reasons::{Choice, Weight};
use search::Search;

use crate::calibrate::Calibration;
use crate::expert_cache::{ExpertCache, ExpertCacheOptions};
use crate::{Config, Engine, Result};

/// The `tracing` target of what a user should be told, though nothing is amiss.
pub const NOTICE: &str = "strata::notice";

/// How one model will use one machine.
#[non_exhaustive]
pub struct Budget {
    /// One for each device with a memory or a limit of its own.
    pub devices: Vec<Account>,
    pub ram: Account,
    pub choices: Vec<Choice>,
    /// Advice on memory that the plan could not count.
    pub remark: Option<String>,
    config: Config,
    members: Vec<(Arc<dyn Device>, Option<ExpertCacheOptions>)>,
    /// The devices that are more expert cache for the first.
    annexes: Vec<(Arc<dyn Device>, Option<ExpertCacheOptions>)>,
    /// The CPU, if it has any work.
    host: Option<Arc<dyn Device>>,
}

impl Budget {
    /// Whatever `config` sets is kept. A model that cannot fit gives [`crate::Error::NoRoom`].
    pub fn new(model: &Checkpoint, machine: &Machine, config: &Config) -> Result<Self> {
        let calibration = Calibration::apply(machine.devices(), model, config)?;
        let search = Search { model, machine, wish: config, calibration: &calibration };
        let fit = search.run()?;
        let added = fit.members.iter().skip(machine.named.len()).filter(|x| !x.card.is_spare);
        Calibration::apply(added.map(|member| &member.card.device), model, config)?;

        let cpu =
            fit.members.iter().rfind(|x| x.card.is_spare || (x.card.is_cpu() && !fit.is_caching()));
        let feeders =
            search::feeders(&fit.config, fit.members.iter().filter(|x| !x.card.is_spare).count());
        let host = match cpu {
            None if fit.is_caching() => Some(machine.cpu(search.threads(feeders))?.device),
            cpu => cpu.map(|member| member.card.device.clone()),
        };
        let options = |cache: ExpertCacheOptions| ExpertCacheOptions {
            bus_share: config.bus_share.map(f64::from).or(calibration.bus_share(cache.pin)),
            costs_folder: config.cache_folder().map(|folder| folder.join("expert-costs")),
            profile: config.expert_profile.clone(),
            deadline: config.deadline.unwrap_or(cache.deadline),
            ..cache
        };
        let member = |x: &Member| (x.card.device.clone(), x.cache.clone().map(options));
        let apart = fit.members.iter().filter(|x| !x.card.is_cpu() || x.limit.bytes.is_some());
        Ok(Self {
            devices: apart.map(Member::account).collect(),
            ram: fit.ram(),
            choices: Reasons { fit: &fit, wish: config, calibration: &calibration }.all(),
            remark: machine.hidden_pool(),
            config: settled(&fit),
            members: fit.members.iter().filter(|x| !x.is_annex).map(member).collect(),
            annexes: fit.members.iter().filter(|x| x.is_annex).map(member).collect(),
            host,
        })
    }

    /// The settings, with every choice filled in.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The choice for a key, if the plan has one.
    pub fn choice(&self, key: &str) -> Option<&Choice> {
        self.choices.iter().find(|choice| choice.key == key)
    }

    /// An engine that keeps to this budget. It tells `tracing` of the choices that matter.
    pub fn engine(&self, model: &Checkpoint) -> Result<Engine> {
        self.announce();
        let wrap =
            |(device, cache): &(Arc<dyn Device>, Option<ExpertCacheOptions>), helper| match cache
                .clone()
                .zip(helper)
            {
                Some((cache, helper)) => ExpertCache::wrap(device.clone(), helper, cache),
                None => Ok(device.clone()),
            };
        let mut annexes = self.annexes.iter().rev();
        let helper = annexes.try_fold(self.host.clone(), |helper, x| wrap(x, helper).map(Some))?;
        let members = self.members.iter().map(|member| wrap(member, helper.clone()));
        let deadline = self.config.deadline.unwrap_or_else(|| Options::default().deadline);
        let device = Group::of(members.collect::<Result<_, _>>()?, deadline)?;
        let engine = Engine::new(model, device, &self.config)?;
        if self.config.ngram_table == Some(Residence::Ram) {
            model.host_input().iter().try_for_each(|table| table.load())?;
        }
        Ok(engine)
    }

    pub(crate) fn host(&self) -> Option<&Arc<dyn Device>> {
        self.host.as_ref()
    }

    pub(crate) fn first(&self) -> &(Arc<dyn Device>, Option<ExpertCacheOptions>) {
        &self.members[0]
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.members.iter().chain(&self.annexes).map(|(device, _)| device)
    }

    fn announce(&self) {
        for Choice { key, value, reason, weight } in &self.choices {
            match weight {
                Weight::Usual => tracing::debug!("{key} = {value}: {reason}"),
                Weight::Notable => tracing::info!(target: NOTICE, "{key} = {value}: {reason}"),
                Weight::Costly => tracing::warn!("{key} = {value}: {reason}"),
            }
        }
        if let Some(remark) = self.remark.as_ref().filter(|_| self.host.is_some()) {
            tracing::warn!("{remark}");
        }
    }
}

fn settled(fit: &Fit) -> Config {
    let floor = fit.machine.floor(&fit.config);
    let watchdog = (floor > 0).then(|| Arc::new(Watchdog::new(fit.machine.root.clone(), floor)));
    Config { watchdog, is_planned: true, ..fit.config.clone() }
}
