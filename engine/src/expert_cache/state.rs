//! The [`ExpertCache`] type, and all that it keeps between steps.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use strata_core::offload::{Activity, Bus};
use strata_core::{Device, Error, Result, Rounding, Spec};

use super::costs::Costs;
use super::fallback::FallbackWorker;
use super::kernel::SharedCpuScratch;
use super::options::{ExpertCacheOptions, part};
use super::profile::ExpertProfile;
use super::stack::ExpertStack;
use super::transfers::Transfers;
use super::weight_copies::WeightCopies;

/// A GPU that holds only some of a model's experts. The [module](super) describes how it works.
pub struct ExpertCache {
    pub(super) gpu: Arc<dyn Device>,
    pub(super) fallback: FallbackWorker,
    pub(super) options: ExpertCacheOptions,
    /// The options that size the transfers of a step that borrows memory.
    pub(super) loan_options: ExpertCacheOptions,
    /// The part of each stack that is cached. It starts as the options say.
    pub(super) share: Mutex<f64>,
    pub(super) profile: Option<ExpertProfile>,
    /// The fallback device's buffers, by the operands and the name of the kernels that share them.
    pub(super) cpu_scratch: Mutex<HashMap<(Vec<Spec>, String), SharedCpuScratch>>,
    pub(super) state: Mutex<ExpertCacheState>,
    pub(super) totals: Arc<Mutex<Totals>>,
}

/// The part of an [`ExpertCache`] that steps change.
#[derive(Default)]
pub(super) struct ExpertCacheState {
    /// The stacks in the order of loading. Each is owned by its buffer.
    pub(super) stacks: Vec<Weak<ExpertStack>>,
    pub(super) transfers: Transfers,
    /// The larger transfers of long steps, while memory is on loan.
    pub(super) loan: Option<Transfers>,
    /// The costs of the stacks that are loaded, once a step has needed them.
    pub(super) costs: Option<Costs>,
    /// The bytes that the bus sends in a second, if the costs were measured.
    pub(super) bus_rate: Option<f64>,
    pub(super) weight_copies: WeightCopies,
    /// The experts that the fallback device computed in the latest launch, and how it rounds.
    pub(super) on_fallback: (Vec<usize>, Rounding),
}

impl ExpertCacheState {
    /// Returns the stacks that have not been dropped, in the order of loading.
    pub(super) fn live_stacks(&self) -> Vec<Arc<ExpertStack>> {
        self.stacks.iter().filter_map(Weak::upgrade).collect()
    }
}

/// The running totals behind [`Activity`].
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    /// The activity without its time on the GPU, which is the rest of `busy`.
    pub(super) activity: Activity,
    /// The time that callers have spent in the device.
    pub(super) busy: Duration,
}

impl Totals {
    pub(super) fn add(&mut self, more: Activity) {
        self.activity = self.activity + more;
    }
}

impl ExpertCache {
    /// Returns `gpu` with an expert cache, or unchanged if it is to hold all the experts. Nothing
    /// is allocated until weights are loaded.
    ///
    /// `fallback` is a CPU device, or another expert cache that has one as its own fallback.
    pub fn wrap(
        gpu: Arc<dyn Device>,
        fallback: Arc<dyn Device>,
        mut options: ExpertCacheOptions,
    ) -> Result<Arc<dyn Device>> {
        let shares = [options.share, options.held_elsewhere];
        shares.into_iter().chain(options.bus_share).try_for_each(check_share)?;
        let profile = options.profile.as_deref().map(ExpertProfile::read).transpose()?;
        if options.holds_all() {
            return Ok(gpu);
        }
        options.pin &= bus_of(&*gpu)?.can_pin();
        options.fit_staging_buffers(gpu.info().max_buffer);
        let mut loan_options = options.for_loan();
        loan_options.fit_staging_buffers(gpu.info().max_buffer);
        Ok(Arc::new(Self {
            gpu,
            loan_options,
            share: Mutex::new(options.share),
            fallback: FallbackWorker::new(fallback, options.deadline)?,
            options,
            profile,
            cpu_scratch: Mutex::default(),
            state: Mutex::default(),
            totals: Arc::default(),
        }))
    }

    /// Returns how many experts of a stack are cached.
    pub(super) fn slots(&self, stack: &Spec) -> usize {
        part(stack, *self.share.lock())
    }

    pub(super) fn gpu_bus(&self) -> Result<&dyn Bus> {
        bus_of(&*self.gpu)
    }
}

pub(super) fn check_share(share: f64) -> Result<()> {
    let outside = || Error::Input(format!("a share must be from 0 to 1, not {share}"));
    (0.0..=1.0).contains(&share).then_some(()).ok_or_else(outside)
}

fn bus_of(gpu: &dyn Device) -> Result<&dyn Bus> {
    let unable = || Error::Unsupported(format!("{} cannot have an expert cache", gpu.info()));
    gpu.bus().ok_or_else(unable)
}
