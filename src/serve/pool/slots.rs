//! Which models are loaded, who waits for one, and which have to go.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_engine::planner::Footprint;
use tokio::sync::oneshot;

use crate::Settings;
use crate::serve::error::{ApiError, Result};
use crate::serve::kind::{ModelKind, Task};
use crate::serve::lease::{HeldModel, LoadedModel};
use crate::serve::monitor::Monitor;

/// The state of all models.
pub struct Slots {
    pub all: Vec<Slot>,
    /// The requests that wait for their model, in the order of their arrival.
    pub waiting: VecDeque<Waiter>,
    /// The model that the loader is opening, making room for, or loading.
    pub loading: Option<usize>,
    pub is_closed: bool,
}

/// The state of one model, loaded or not.
pub struct Slot {
    pub name: String,
    /// The context that was set for this model alone, or that the model had when it was last loaded.
    pub context: Option<usize>,
    pub kind: ModelKind,
    pub monitor: Arc<Monitor>,
    pub resident: Option<Resident>,
    /// Why the last load failed, and when it may be tried again.
    pub failure: Option<(ApiError, Instant)>,
    pub loads: u64,
    pub unloads: u64,
}

/// A model that is loaded.
pub struct Resident {
    pub model: Arc<LoadedModel>,
    pub footprint: Footprint,
    pub users: usize,
    pub last_used: Instant,
    /// Whether it takes no new users, because another model waits for its memory.
    pub is_draining: bool,
}

/// A request that waits for a model.
pub struct Waiter {
    pub index: usize,
    pub task: Task,
    pub sender: oneshot::Sender<Result<HeldModel>>,
}

impl Slot {
    pub fn new(
        name: String,
        settings: &Settings,
        max_context: Option<usize>,
        monitor: Arc<Monitor>,
    ) -> Self {
        let kind = ModelKind::of(settings);
        let context = settings.model.context.filter(|_| kind.may_do(Task::Generate));
        let context = context.map(|own| own.min(max_context.unwrap_or(own)));
        Self { name, context, kind, monitor, resident: None, failure: None, loads: 0, unloads: 0 }
    }

    /// Refuses a task that the model is known not to do.
    pub fn check(&self, task: Task) -> Result<()> {
        self.kind.check(task, &self.name)
    }

    /// Returns the error of the last load, if it is too early to try again.
    pub fn recent_failure(&self) -> Option<ApiError> {
        let (error, retry_at) = self.failure.as_ref()?;
        (Instant::now() < *retry_at).then(|| error.clone())
    }

    /// Returns when a model that has no users is due to be unloaded.
    fn expiry(&self, idle_time: Option<Duration>) -> Option<Instant> {
        let resident = self.resident.as_ref().filter(|resident| resident.users == 0)?;
        let idle_time = if self.monitor.is_broken() { Duration::ZERO } else { idle_time? };
        resident.last_used.checked_add(idle_time)
    }
}

impl Slots {
    pub fn new(all: Vec<Slot>) -> Self {
        Self { all, waiting: VecDeque::new(), loading: None, is_closed: false }
    }

    /// Drops the waiters whose clients have disconnected.
    pub fn forget_departed(&mut self) {
        self.waiting.retain(|waiter| !waiter.sender.is_closed());
    }

    /// Records what a model has turned out to be, and refuses the waiters that need another kind.
    pub fn set_kind(&mut self, index: usize, kind: ModelKind) {
        self.all[index].kind = kind;
        for waiter in std::mem::take(&mut self.waiting) {
            match self.all[waiter.index].check(waiter.task) {
                Ok(()) => self.waiting.push_back(waiter),
                Err(refusal) => _ = waiter.sender.send(Err(refusal)),
            }
        }
    }

    pub fn waiting_for(&self, index: usize) -> usize {
        self.waiting
            .iter()
            .filter(|waiter| waiter.index == index && !waiter.sender.is_closed())
            .count()
    }

    /// Returns the model that is not loaded and has been waited for the longest.
    pub fn next_to_load(&self) -> Option<usize> {
        let mut wanted = self.waiting.iter().map(|waiter| waiter.index);
        wanted.find(|&index| self.all[index].resident.is_none())
    }

    /// Returns the idle or broken model that is next to be unloaded, and when.
    pub fn next_expiry(&self, idle_time: Option<Duration>) -> Option<(Instant, usize)> {
        let expiry = |(index, slot): (usize, &Slot)| Some((slot.expiry(idle_time)?, index));
        self.all.iter().enumerate().filter_map(expiry).min()
    }

    pub fn residents(&self) -> impl Iterator<Item = (usize, &Resident)> {
        let slots = self.all.iter().enumerate();
        slots.filter_map(|(index, slot)| Some((index, slot.resident.as_ref()?)))
    }

    /// Returns the models that have to go for one that needs `footprint`. Each stays if there is
    /// still room for it, starting with those in use and then the most recently used. So a small
    /// model is not unloaded where that would not help.
    pub fn victims(&self, footprint: &Footprint, max_loaded: Option<usize>) -> Vec<usize> {
        let mut residents: Vec<_> = self.residents().collect();
        residents.sort_by_key(|(_, x)| {
            let is_busy = x.users > 0;
            Reverse((is_busy && !x.is_draining, is_busy, x.last_used))
        });
        let mut kept = Footprint::default();
        let mut places = max_loaded.unwrap_or(usize::MAX).saturating_sub(1);
        let mut victims = Vec::new();
        for (index, resident) in residents {
            let with_it = kept.clone().plus(&resident.footprint);
            if places > 0 && footprint.fits_beside(&with_it) {
                kept = with_it;
                places -= 1;
            } else {
                victims.push(index);
            }
        }
        victims
    }
}
