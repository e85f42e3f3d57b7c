//! Models that are loaded when a request names them, and unloaded to make room or when idle.
//!
//! A request that finds its model loaded becomes one of its users at once. Any other request waits
//! for the one thread of `loader`, which takes the waiting requests in order. `planning` tells that
//! thread what a model needs, and `slots` chooses the models that have to go. Those take no new
//! users, so a wait lasts no longer than the replies under way. `report` has what `/health`,
//! `/metrics` and `/v1/models` say.

mod heap;
mod loader;
mod planning;
mod report;
mod slots;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::serve::error::{ApiError, Result};
use crate::serve::kind::Task;
use crate::serve::lease::{HeldModel, LoadedModel, Queue};
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;
use crate::{Error, Settings};
use loader::Loader;
use slots::{Slot, Slots, Waiter};

/// Chat templates are walked by recursion as a model loads.
const STACK_BYTES: usize = 16 << 20;
/// How many requests for one model may have a blocking thread. The rest wait without one, so that
/// a crowd of embeddings leaves threads for the other models.
const THREADS_PER_MODEL: usize = 4;

/// The models of a server, each known by its index. Dropping it unloads them.
pub struct Pool {
    shared: Arc<Shared>,
    /// The turns at a blocking thread for each model.
    turns: Vec<Arc<Semaphore>>,
    /// The turns at a blocking thread for requests whose model is not known yet.
    routing_turns: Arc<Semaphore>,
    loader: Option<JoinHandle<()>>,
}

/// What requests and the loader's thread share.
struct Shared {
    slots: Mutex<Slots>,
    /// It wakes the loader.
    changed: Condvar,
}

/// One user of a loaded model. A model is not unloaded while it has any.
pub struct User {
    shared: Arc<Shared>,
    index: usize,
}

impl Pool {
    /// Starts the loader's thread. A model that is the only one is loaded before this returns.
    pub fn start(
        models: Vec<Settings>,
        options: &Options,
        queue: &Queue,
        monitor: &Monitor,
    ) -> crate::Result<Self> {
        let slot = |(settings, name): (&Settings, &String)| {
            Slot::new(name.clone(), settings, options.context, Arc::new(monitor.for_model()))
        };
        let slots = Slots::new(models.iter().zip(&options.names).map(slot).collect());
        let shared = Arc::new(Shared { slots: slots.into(), changed: Condvar::new() });
        let new_turns = || Arc::new(Semaphore::new(THREADS_PER_MODEL));
        let turns: Vec<_> = models.iter().map(|_| new_turns()).collect();
        let mut loader = Loader::new(shared.clone(), models, options.clone(), queue.clone());
        if turns.len() == 1 {
            loader.load_first()?;
        }
        let thread = thread::Builder::new().name("loader".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(move || loader.run());
        let thread =
            thread.map_err(|why| Error::internal(format!("cannot start a thread: {why}")))?;
        Ok(Self { shared, turns, routing_turns: new_turns(), loader: Some(thread) })
    }

    /// Returns the index of the model that has the name at this position of the server's names.
    pub fn index_of(&self, position: usize) -> usize {
        // A model that is the only one may have several names.
        position.min(self.turns.len() - 1)
    }

    /// Holds the first model that can do `task`, and returns its index too.
    pub async fn hold_first(&self, task: Task) -> Result<(usize, HeldModel)> {
        let may_do = |index: usize| self.shared.slots.lock().all[index].kind.may_do(task);
        for index in (0..self.turns.len()).filter(|&index| may_do(index)) {
            match self.hold(index, task).await {
                // Opening the model has shown it to be of another kind.
                Err(_) if !may_do(index) => {}
                held => return Ok((index, held?)),
            }
        }
        Ok((0, self.hold(0, task).await?))
    }

    /// Waits until a model is loaded, and holds it. Dropping the future gives up the wait. Nothing
    /// is loaded or unloaded for a task that the model cannot do.
    pub async fn hold(&self, index: usize, task: Task) -> Result<HeldModel> {
        let monitor = self.shared.slots.lock().all[index].monitor.clone();
        monitor.check_files_if_failing();
        let (sender, answer) = oneshot::channel();
        {
            let mut slots = self.shared.slots.lock();
            slots.all[index].check(task)?;
            if let Some(held) = self.shared.add_user(&mut slots, index) {
                return Ok(held);
            }
            if let Some(error) = slots.all[index].recent_failure() {
                return Err(error);
            }
            slots.forget_departed();
            slots.waiting.push_back(Waiter { index, task, sender });
        }
        self.shared.changed.notify_one();
        answer.await.map_err(|_| stopped())?
    }

    /// Waits for a turn at a blocking thread, for a model or for finding a request's model.
    pub async fn turn(&self, index: Option<usize>) -> Result<OwnedSemaphorePermit> {
        let turns = index.map_or(&self.routing_turns, |index| &self.turns[index]);
        turns.clone().acquire_owned().await.map_err(|_| stopped())
    }

    /// Returns each loaded model with its index. That does not count as a use, and
    /// the caller must let go soon, since unloading waits for it.
    pub fn loaded(&self) -> Vec<(usize, Arc<LoadedModel>)> {
        let slots = self.shared.slots.lock();
        slots.residents().map(|(index, resident)| (index, resident.model.clone())).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut slots = self.shared.slots.lock();
        slots.is_closed = true;
        let is_loading = slots.loading.is_some();
        drop(slots);
        self.shared.changed.notify_one();
        // A load or a download can take minutes. The thread unloads everything after it.
        if let Some(loader) = self.loader.take().filter(|_| !is_loading) {
            _ = loader.join();
        }
    }
}

impl Shared {
    /// Holds a model, if it is loaded and takes new users. The result must not be dropped while
    /// `slots` is locked.
    fn add_user(self: &Arc<Self>, slots: &mut Slots, index: usize) -> Option<HeldModel> {
        let slot = &mut slots.all[index];
        let is_broken = slot.monitor.is_broken();
        let resident = slot.resident.as_mut().filter(|x| !x.is_draining && !is_broken)?;
        resident.users += 1;
        resident.last_used = Instant::now();
        Some(HeldModel::new(resident.model.clone(), Some(User { shared: self.clone(), index })))
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if let Some(resident) = &mut self.shared.slots.lock().all[self.index].resident {
            resident.users -= 1;
            resident.last_used = Instant::now();
        }
        self.shared.changed.notify_one();
    }
}

fn stopped() -> ApiError {
    ApiError::internal("the server has stopped loading models")
}
