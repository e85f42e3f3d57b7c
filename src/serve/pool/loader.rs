//! The thread that loads and unloads models, one at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::MutexGuard;
use strata_engine::planner::{Footprint, NOTICE};

use super::planning::{Opened, Planner};
use super::slots::{Resident, Slots};
use super::{Shared, heap};
use crate::serve::error::{ApiError, public_message};
use crate::serve::lease::{LoadedModel, Queue};
use crate::serve::options::Options;
use crate::{Error, Result, Settings};

/// How often the loader looks, while it waits for room, whether anyone still wants the model.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a model is not tried again, if it failed after others had been unloaded for it.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The state of the loader's thread.
pub struct Loader {
    shared: Arc<Shared>,
    planner: Planner,
    options: Options,
    queue: Queue,
    /// Whether any model has been unloaded for the one that is being loaded.
    has_evicted: bool,
}

impl Loader {
    pub fn new(shared: Arc<Shared>, models: Vec<Settings>, options: Options, queue: Queue) -> Self {
        let planner = Planner::new(models, &options);
        Self { shared, planner, options, queue, has_evicted: false }
    }

    /// Loads the first model, while no other is loaded.
    pub fn load_first(&mut self) -> Result<()> {
        let mut opened = self.planner.open(0)?;
        self.planner.survey();
        let footprint = self.planner.plan(0, &mut opened)?;
        self.start(0, opened, footprint)
    }

    /// Works until the pool is closed, and then unloads every model.
    pub fn run(mut self) {
        while let Some(index) = self.next_to_load() {
            self.has_evicted = false;
            let panicked = |_| Err(Error::internal("loading has panicked; see the server's log"));
            let loaded = catch_unwind(AssertUnwindSafe(|| self.load(index)));
            let failure = loaded.unwrap_or_else(panicked).err();
            self.answer_waiters(index, failure.map(|error| self.record_failure(index, &error)));
        }
        let mut slots = self.shared.slots.lock();
        slots.waiting.clear();
        let residents: Vec<_> = slots.all.iter_mut().map(|slot| slot.resident.take()).collect();
        drop(slots);
        drop(residents);
    }

    /// Waits until a request needs a model, and unloads those that expire meanwhile.
    fn next_to_load(&self) -> Option<usize> {
        let mut slots = self.shared.slots.lock();
        loop {
            self.unload_expired(&mut slots);
            slots.forget_departed();
            if slots.is_closed {
                return None;
            }
            slots.loading = slots.next_to_load();
            if slots.loading.is_some() {
                return slots.loading;
            }
            match slots.next_expiry(self.options.idle_unload) {
                Some((expiry, _)) => _ = self.shared.changed.wait_until(&mut slots, expiry),
                None => self.shared.changed.wait(&mut slots),
            }
        }
    }

    /// Loads a model, unless its requests leave before there is room. It is opened and planned
    /// first, so that nothing is unloaded for a model that is damaged, is of the wrong kind or
    /// could never fit.
    fn load(&mut self, index: usize) -> Result<()> {
        let mut opened = self.planner.open(index)?;
        self.shared.slots.lock().set_kind(index, opened.kind());
        let was_empty = self.is_empty();
        if was_empty {
            self.planner.survey();
        }
        let mut footprint = self.planner.plan(index, &mut opened)?;
        if !self.make_room(index, &footprint) {
            return Ok(());
        }
        if !was_empty && self.is_empty() {
            // Other programs may have taken or freed memory since the last survey.
            self.planner.survey();
            footprint = self.planner.plan(index, &mut opened)?;
        }
        self.start(index, opened, footprint)
    }

    fn is_empty(&self) -> bool {
        self.shared.slots.lock().residents().next().is_none()
    }

    /// Unloads models until `footprint` fits. Returns false if the model is no longer wanted.
    fn make_room(&mut self, index: usize, footprint: &Footprint) -> bool {
        let mut slots = self.shared.slots.lock();
        loop {
            self.unload_expired(&mut slots);
            if slots.is_closed || slots.waiting_for(index) == 0 {
                return false;
            }
            let victims = slots.victims(footprint, self.options.max_loaded);
            let mut are_idle = true;
            for &victim in &victims {
                if let Some(resident) = &mut slots.all[victim].resident {
                    resident.is_draining = true;
                    are_idle &= resident.users == 0;
                }
            }
            if are_idle {
                self.has_evicted = !victims.is_empty();
                let why = format!("to make room for {}", slots.all[index].name);
                victims.into_iter().for_each(|victim| unload(&mut slots, victim, &why));
                return true;
            }
            self.shared.changed.wait_for(&mut slots, POLL_INTERVAL);
        }
    }

    fn unload_expired(&self, slots: &mut MutexGuard<Slots>) {
        while let Some((expiry, index)) = slots.next_expiry(self.options.idle_unload)
            && expiry <= Instant::now()
        {
            let is_broken = slots.all[index].monitor.is_broken();
            unload(slots, index, if is_broken { "since it is broken" } else { "since it is idle" });
        }
    }

    /// Puts a planned model on its devices, and adds it to the loaded ones.
    fn start(&self, index: usize, opened: Opened, footprint: Footprint) -> Result<()> {
        let started = Instant::now();
        let monitor = self.shared.slots.lock().all[index].monitor.clone();
        let served = opened.start(&self.options, &monitor)?;
        monitor.record_success();
        let model = Arc::new(LoadedModel { served, monitor, queue: self.queue.clone() });
        let mut slots = self.shared.slots.lock();
        let slot = &mut slots.all[index];
        slot.context = model.context();
        slot.kind = model.kind();
        slot.failure = None;
        slot.loads += 1;
        let last_used = Instant::now();
        slot.resident =
            Some(Resident { model, footprint, users: 0, last_used, is_draining: false });
        let name = slot.name.clone();
        drop(slots);
        tracing::info!(target: NOTICE, "loaded {name} in {:.1} s", started.elapsed().as_secs_f64());
        Ok(())
    }

    /// Records why a model could not be loaded, and returns the error for its requests.
    fn record_failure(&self, index: usize, error: &Error) -> ApiError {
        heap::trim();
        let mut slots = self.shared.slots.lock();
        let slot = &mut slots.all[index];
        let name = slot.name.clone();
        let message = format!("`{name}` cannot be loaded: {}", public_message(error));
        slot.monitor.record_unload();
        slot.monitor.record_fault(public_message(error));
        // CUDA and HIP keep a lost device lost for as long as the process lives.
        if error.is_device_lost() {
            slot.monitor.record_fatal(&message);
        }
        let failure = ApiError::internal(message).with_code("model_load_failed");
        let delay = if self.has_evicted { RETRY_AFTER } else { Duration::ZERO };
        slot.failure = Some((failure.clone(), Instant::now() + delay));
        drop(slots);
        tracing::error!("{name} cannot be loaded: {error}");
        failure
    }

    /// Ends a load. Every request whose model is now loaded gets it, so a model serves all that have
    /// waited for it before it can be unloaded again.
    fn answer_waiters(&self, index: usize, failure: Option<ApiError>) {
        let mut slots = self.shared.slots.lock();
        slots.loading = None;
        let residents = slots.all.iter_mut().filter_map(|slot| slot.resident.as_mut());
        residents.for_each(|resident| resident.is_draining = false);
        let mut answers = Vec::new();
        for waiter in mem::take(&mut slots.waiting) {
            let answer = match &failure {
                Some(failure) if waiter.index == index => Some(Err(failure.clone())),
                _ => self.shared.add_user(&mut slots, waiter.index).map(Ok),
            };
            match answer {
                Some(answer) => answers.push((waiter.sender, answer)),
                None => slots.waiting.push_back(waiter),
            }
        }
        // An answer that no one takes is dropped, and a user's drop needs the lock.
        drop(slots);
        for (sender, answer) in answers {
            _ = sender.send(answer);
        }
    }
}

/// Unloads a model that has no users, and returns once its memory and threads are gone. The slots
/// are unlocked meanwhile.
fn unload(slots: &mut MutexGuard<Slots>, index: usize, why: &str) {
    let slot = &mut slots.all[index];
    let Some(Resident { model, .. }) = slot.resident.take() else { return };
    let name = slot.name.clone();
    let monitor = slot.monitor.clone();
    MutexGuard::unlocked(slots, || {
        // A report may be reading the model. No other can start, now that it has left its slot.
        while Arc::strong_count(&model) > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        // A panic in a failed device's clean-up must not end the loading of other models.
        _ = catch_unwind(AssertUnwindSafe(|| drop(model)));
        monitor.record_unload();
        heap::trim();
        tracing::info!(target: NOTICE, "unloaded {name} {why}");
    });
    slots.all[index].unloads += 1;
}
