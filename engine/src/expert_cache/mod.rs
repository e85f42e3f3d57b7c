//! The expert cache: a device that wraps a GPU, and keeps only the most used experts in its memory.
//!
//! All else passes through. At each layer of experts the host reads the ids, while the GPU runs the
//! *residents*. Of the experts that are missing, some cross the bus as *guests*, and a *helper*
//! (the CPU) computes the others meanwhile. A guest that scores better than a resident takes its
//! slot. Both modes make the same stops: a recording is the GPU's own recordings between them.

mod conveyor;
mod costs;
mod helper;
mod kernel;
mod measure;
mod policy;
mod profile;
mod sizes;
mod stack;
mod step;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use strata_core::offload::{Activity, Bus, ExpertCacheControl, Snapshot};
use strata_core::task::Task;
use strata_core::{
    Buffer, Device, DeviceInfo, Error, Handle, Kernel, Kernels, Launch, MemoryInfo, Options,
    Readback, Recording, Result, Rounding, Spec, Tensor,
};

use self::conveyor::Conveyor;
pub use self::costs::Costs;
use self::helper::{Helper, Mirrors};
use self::kernel::{Call, Compiled, SharedDesk};
pub use self::policy::{Deal, Policy, Sharing, Usage};
use self::profile::Profile;
pub use self::sizes::Stacks;
use self::stack::{Shelf, Stack};
use self::step::GuestTable;

/// Without measured costs: a few pinned experts cross somewhat slower than the CPU reads them, and
/// others have to be copied by that same CPU first.
const PINNED_BUS_SHARE: f64 = 0.4;
const STAGED_BUS_SHARE: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct ExpertCacheOptions {
    /// The part of each layer's experts that the device holds, from 0 to 1.
    pub share: f64,
    /// Whether experts are copied to pinned RAM, where the device has such. Otherwise they are read
    /// from their file's mapping, and need not fit in RAM.
    pub pin: bool,
    /// The bus's rate, as a part of the sum of it and the helper's. Without one, both are measured.
    pub bus_share: Option<f64>,
    /// Where measured [`Costs`] are kept. Without one nothing is measured, so that runs agree.
    pub costs_folder: Option<PathBuf>,
    /// The bytes of the device's memory for experts that are on their way.
    pub transit: usize,
    /// What [`ExpertCacheControl::save_profile`] wrote, to start from.
    pub profile: Option<PathBuf>,
    /// For a cache that is the helper of another: the share of that one, which it need not repeat.
    pub held_elsewhere: f64,
    pub deadline: Duration,
}

impl Default for ExpertCacheOptions {
    fn default() -> Self {
        Self {
            share: 0.0,
            pin: true,
            bus_share: None,
            costs_folder: None,
            transit: 192 << 20,
            profile: None,
            held_elsewhere: 0.0,
            deadline: Options::default().deadline,
        }
    }
}

impl ExpertCacheOptions {
    /// The one that is given, or else the usual.
    pub fn bus_share(&self) -> f64 {
        self.bus_share.unwrap_or(if self.pin { PINNED_BUS_SHARE } else { STAGED_BUS_SHARE })
    }
}

/// A GPU with a cache of experts. See the [module](self).
pub struct ExpertCache {
    gpu: Arc<dyn Device>,
    helper: Helper,
    options: ExpertCacheOptions,
    profile: Option<Profile>,
    desks: Mutex<HashMap<(Vec<Spec>, String), SharedDesk>>,
    state: Mutex<State>,
    tally: Arc<Mutex<Tally>>,
}

#[derive(Default)]
struct State {
    /// Their buffers own them.
    stacks: Vec<Weak<Stack>>,
    guests: HashMap<Spec, [Shelf; sizes::TWINS]>,
    guest_table: GuestTable,
    conveyor: Conveyor,
    /// For each kind of stack, what was measured.
    costs: HashMap<Spec, Option<Costs>>,
    mirrors: Mirrors,
    /// An eager launch of experts waits for the next call, which may be its partner.
    held: Option<Launch>,
    /// The experts that the helper computed in the latest launch, and how it rounds.
    helped: (Vec<usize>, Rounding),
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// Without its time on the GPU, which is the rest of `busy`.
    activity: Activity,
    /// The time that callers have spent in the device.
    busy: Duration,
}

impl Tally {
    fn add(&mut self, more: Activity) {
        self.activity = self.activity + more;
    }
}

enum Piece {
    Recorded(Recording),
    Experts(Vec<Launch>),
}

impl ExpertCache {
    /// `gpu` with a cache, or as it is if the share is all. Nothing is allocated until weights are
    /// loaded. `helper` is a CPU device, or another cache that has one as its own helper.
    pub fn wrap(
        gpu: Arc<dyn Device>,
        helper: Arc<dyn Device>,
        mut options: ExpertCacheOptions,
    ) -> Result<Arc<dyn Device>> {
        let mut shares =
            [options.share, options.held_elsewhere].into_iter().chain(options.bus_share);
        if let Some(share) = shares.find(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::Input(format!("a share must be from 0 to 1, not {share}")));
        }
        let profile = options.profile.as_deref().map(Profile::read).transpose()?;
        if options.holds_all() {
            return Ok(gpu);
        }
        options.pin &= bus_of(&*gpu)?.can_pin();
        options.fit_transit(gpu.info().max_buffer);
        Ok(Arc::new(Self {
            gpu,
            helper: Helper::new(helper, options.deadline)?,
            options,
            profile,
            desks: Mutex::default(),
            state: Mutex::default(),
            tally: Arc::default(),
        }))
    }

    fn gpu_bus(&self) -> Result<&dyn Bus> {
        bus_of(&*self.gpu)
    }

    /// The state, once no launch is held back.
    fn caught_up(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        if let Some(held) = state.held.take() {
            timed(&self.tally, || self.step(&mut state, &[held]))?;
        }
        Ok(state)
    }

    /// Does a part of a step after all that was queued before, and counts the time.
    fn in_turn<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.caught_up()?;
        timed(&self.tally, || work(&mut state))
    }
}

/// Notes what a launch changes, and gives the GPU's own launch for it if it has no experts.
fn unwrap(mirrors: &mut Mirrors, launch: &Launch) -> Result<Option<Launch>> {
    let (changed, kernel) = match launch.kernel.handle.get()? {
        Compiled::Plain(kernel, changed) => (&changed[..], Some(kernel)),
        Compiled::Routed(routed) => (std::slice::from_ref(&routed.output), None),
    };
    changed.iter().for_each(|&id| mirrors.note_computed(&launch.buffers[id]));
    Ok(kernel.map(|kernel| Launch { kernel: kernel.clone(), buffers: launch.buffers.clone() }))
}

fn are_partners(first: &Launch, second: &Launch) -> bool {
    Call::of(first).zip(Call::of(second)).is_some_and(|(first, second)| first.leads_to(second))
}

impl Device for ExpertCache {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn memory_info(&self) -> MemoryInfo {
        self.gpu.memory_info()
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        self.gpu.kernels()
    }

    fn expert_cache(&self) -> Option<&dyn ExpertCacheControl> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.gpu.allocate(bytes).inspect(|buffer| lock(&self.state).mirrors.note_allocated(buffer))
    }

    fn load_weight(&self, weight: &Tensor) -> Result<Buffer> {
        if weight.shape().len() != 3 {
            return self.gpu.load_weight(weight);
        }
        let mut state = self.caught_up()?;
        // They may be of a model that has gone.
        state.mirrors.forget_copies();
        self.load_stack(&mut state, weight)
    }

    fn write(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.in_turn(|state| {
            state.mirrors.note_written(to);
            self.gpu.write(to, offset, bytes)
        })
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        self.in_turn(|state| {
            state.mirrors.note_written(to);
            self.gpu.copy(from, to, len)
        })
    }

    fn reaches(&self, foreign: &Buffer) -> bool {
        self.gpu.reaches(foreign)
    }

    fn read(&self, from: &Buffer, offset: usize, len: usize) -> Result<Box<dyn Readback>> {
        let read = self.in_turn(|_| self.gpu.read(from, offset, len))?;
        Ok(Box::new(TimedRead(read, self.tally.clone())))
    }

    fn compile(&self, task: &Task, choice: usize) -> Result<Option<Kernel>> {
        self.compile_task(task, choice)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let partner = lock(&self.state).held.take_if(|held| are_partners(held, launch));
        self.in_turn(|state| {
            match (unwrap(&mut state.mirrors, launch)?, partner) {
                (Some(own), _) => self.gpu.launch(&own)?,
                (None, Some(first)) => self.step(state, &[first, launch.clone()])?,
                (None, None) => state.held = Some(launch.clone()),
            }
            Ok(())
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Recording> {
        let (mut pieces, mut state) = (Vec::new(), lock(&self.state));
        for run in launches.chunk_by(|a, b| Call::of(a).is_some() == Call::of(b).is_some()) {
            let own = run.iter().filter_map(|x| unwrap(&mut state.mirrors, x).transpose());
            let own = own.collect::<Result<Vec<_>>>()?;
            if !own.is_empty() {
                pieces.push(Piece::Recorded(self.gpu.record(&own)?));
                continue;
            }
            for chain in run.chunk_by(are_partners) {
                pieces.extend(chain.chunks(2).map(|pair| Piece::Experts(pair.to_vec())));
            }
        }
        Ok(Recording(Handle::new(pieces)))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.in_turn(|state| {
            recording.0.get::<Vec<Piece>>()?.iter().try_for_each(|piece| match piece {
                Piece::Recorded(recording) => self.gpu.replay(recording),
                Piece::Experts(launches) => self.step(state, launches),
            })
        })
    }

    fn wait(&self, deadline: Duration) -> Result<()> {
        // Another thread's step holds the state for as long as it is stuck in the GPU.
        if self.state.try_lock().is_err() {
            self.gpu.wait(deadline)?;
        }
        self.flush_deferred()?;
        self.gpu.wait(deadline)
    }
}

struct Saved {
    policies: Vec<(Weak<Stack>, Arc<Policy>)>,
    tally: Tally,
    helper: Snapshot,
}

impl ExpertCacheControl for ExpertCache {
    fn snapshot(&self) -> Result<Handle> {
        let saved = |weak: &Weak<Stack>| Some((weak.clone(), weak.upgrade()?.policy()));
        let policies = self.caught_up()?.stacks.iter().filter_map(saved).collect();
        let tally = *lock(&self.tally);
        Ok(Handle::new(Saved { policies, tally, helper: Snapshot::of(&*self.helper.device)? }))
    }

    fn restore(&self, snapshot: &Handle) -> Result<()> {
        let (Saved { policies, tally, helper }, mut state) = (snapshot.get()?, self.caught_up()?);
        let mut alive = policies.iter().filter_map(|(weak, x)| Some((weak.upgrade()?, x)));
        alive.try_for_each(|(stack, policy)| self.settle(&mut state, &stack, policy))?;
        *lock(&self.tally) = *tally;
        helper.restore(&*self.helper.device)
    }

    fn flush_deferred(&self) -> Result<()> {
        self.caught_up().map(drop)
    }

    fn offloaded_experts(&self) -> HashMap<usize, Rounding> {
        let (experts, rounding) = lock(&self.state).helped.clone();
        // A helper that is a cache itself has passed some of them on.
        let behind = self
            .helper
            .device
            .expert_cache()
            .map(ExpertCacheControl::offloaded_experts)
            .unwrap_or_default();
        experts.into_iter().map(|x| (x, behind.get(&x).copied().unwrap_or(rounding))).collect()
    }

    fn activity(&self) -> Activity {
        let Tally { activity: own, busy } = *lock(&self.tally);
        let own = Activity { gpu: busy.saturating_sub(own.cpu + own.transfer), ..own };
        // What this cache gave to another, that one has counted by where it ran.
        match self.helper.device.expert_cache().map(ExpertCacheControl::activity) {
            Some(behind) => Activity { helped: 0, cpu: Duration::ZERO, ..own } + behind,
            None => own,
        }
    }

    fn save_profile(&self, path: &Path) -> Result<()> {
        // The caches of other devices add their stacks to the same file.
        let mut profile = Profile::read(path).unwrap_or_default();
        for stack in self.caught_up()?.stacks.iter().filter_map(Weak::upgrade) {
            profile.0.insert(stack.fingerprint, stack.policy().usage().clone());
        }
        profile.write(path)
    }
}

struct TimedRead(Box<dyn Readback>, Arc<Mutex<Tally>>);

impl Readback for TimedRead {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let Self(read, tally) = *self;
        timed(&tally, || read.wait(deadline))
    }
}

fn timed<T>(tally: &Mutex<Tally>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    lock(tally).busy += started.elapsed();
    result
}

fn bus_of(gpu: &dyn Device) -> Result<&dyn Bus> {
    let unable = || Error::Unsupported(format!("{} cannot have an expert cache", gpu.info()));
    gpu.bus().ok_or_else(unable)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
