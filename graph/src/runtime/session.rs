//! Sessions, which plan a graph for a device and load the plans.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use crate::runtime::group::GroupMember;
use crate::runtime::plan::Lowered;
use crate::runtime::progress::Progress;
use crate::task::Task;
use crate::verify::gate::{self, GateChecker};
use crate::{
    Buffer, Device, Error, Gate, Graph, Kernel, Place, Placement, Plan, Program, Result, Sizes,
    Stage, members, passes,
};

/// No device has more kernels than this for a task. It ends the search on one that refuses them all.
const MAX_CHOICES: usize = 4;

/// The settings of a [`Session`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether neighbouring nodes run as one task.
    pub fuse: bool,
    /// The longest that any wait for the device may take.
    pub deadline: Duration,
    /// What to do about a kernel or a recording that gives wrong results.
    pub gate: Gate,
    /// The folder in which the gate's verdicts persist from one process to the next. By default it
    /// is `STRATA_CACHE_DIR`, or else `strata-graph` in the user's cache folder.
    pub cache: Option<PathBuf>,
    /// Whether the members of a group copy directly to each other where they can. By default they
    /// do only if their driver [is safe](crate::DriverLimits::has_safe_peer_copies).
    pub peer_copies: Option<bool>,
    /// It is asked before each allocation.
    pub watchdog: Option<Arc<dyn crate::Watchdog>>,
}

impl Default for Options {
    fn default() -> Self {
        let gate = Gate::default();
        let cache = gate::default_cache_dir();
        let deadline = Duration::from_secs(120);
        Self { fuse: true, deadline, gate, cache, peer_copies: None, watchdog: None }
    }
}

/// A graph on a device, or split over the members of a [`crate::Group`]. It holds what its programs
/// share: weights, state and scratch.
pub struct Session {
    graph: Arc<Graph>,
    /// The same graph, with each node on a device.
    pub(super) placed: Arc<Graph>,
    device: Arc<dyn Device>,
    pub options: Options,
    /// The buffers of weights, constants and state.
    pub(super) persistent: HashMap<Place, Buffer>,
    /// Each device's buffers for copies of the keys and the values that are in RAM.
    pub(super) kv_staging: HashMap<usize, [Buffer; 2]>,
    /// Each device's scratch buffers. None is ever regrown, and each program keeps alive those that
    /// its recording points at. Programs may share them because the device runs one after another.
    pub(super) scratch: HashMap<usize, Vec<Buffer>>,
    /// For each device, whether its buffers come out of RAM. Asking a device is slow.
    pub(super) takes_ram: OnceLock<Vec<bool>>,
    checker: Option<GateChecker>,
    /// For each device's tasks whose fastest kernel is wrong, the first choice that has not failed.
    choices: HashMap<(usize, u64), usize>,
    /// The one warning about kernels that do not compile. A compiler that fails often fails on many.
    compile_warning: Once,
}

impl Session {
    /// Binds a graph to a device. Nothing reaches the device until a plan is loaded.
    pub fn new(graph: Graph, device: Arc<dyn Device>) -> Result<Self> {
        Self::split(graph, device, &Placement::default())
    }

    /// Binds a graph to a group of devices, with `placement` deciding what each member gets.
    pub fn split(graph: Graph, device: Arc<dyn Device>, placement: &Placement) -> Result<Self> {
        let graph = Arc::new(passes::fold_constants(graph)?);
        let placed = placement.split(&graph, members(&device).len())?;
        let mut placed = placed.map_or_else(|| graph.clone(), Arc::new);
        if device.expert_cache().is_some() {
            placed = Arc::new(placed.for_expert_cache());
        }
        let options = Options::default();
        Ok(Self {
            graph,
            placed,
            device,
            options,
            persistent: HashMap::new(),
            kv_staging: HashMap::new(),
            scratch: HashMap::new(),
            takes_ram: OnceLock::new(),
            checker: None,
            choices: HashMap::new(),
            compile_warning: Once::new(),
        })
    }

    /// Returns the graph with its constants folded. That of a [`Plan`] is also split.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Returns the graph that new plans will have, with each node on a device.
    pub fn placed_graph(&self) -> &Graph {
        &self.placed
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Calls [`Self::plan`], then [`Self::load`].
    pub fn prepare(&mut self, sizes: &Sizes, outputs: &[&str]) -> Result<Program> {
        self.load(self.plan(sizes, outputs)?)
    }

    /// Plans and compiles the work for some outputs. Changes of state always happen.
    pub fn plan(&self, sizes: &Sizes, outputs: &[&str]) -> Result<Plan> {
        self.compile_one(self.lower(sizes, outputs)?)
    }

    /// Returns the tasks of a plan, with no kernels. See [`Plan::outline`].
    pub fn outline(&self, sizes: &Sizes, outputs: &[&str]) -> Result<Plan> {
        Plan::outline(&self.placed, sizes, outputs, self.options.fuse, |_, _| Ok(Vec::new()))
    }

    /// Does as [`Self::plan`] does for each pair of sizes and outputs. It is quicker than calling
    /// that in turn, because the kernels of all the plans compile in parallel.
    pub fn plan_all(&self, steps: &[(Sizes, Vec<&str>)]) -> Result<Vec<Plan>> {
        let lowered = steps.par_iter().map(|(sizes, outputs)| self.lower(sizes, outputs));
        let mut lowered: Vec<_> = lowered.collect::<Result<_>>()?;
        self.compile_stages(lowered.iter_mut().flat_map(Lowered::stages).collect())?;
        lowered.into_iter().map(|plan| self.finish(plan)).collect()
    }

    fn lower(&self, sizes: &Sizes, outputs: &[&str]) -> Result<Lowered> {
        let outputs = outputs.iter().map(|name| self.placed.output(name)).collect::<Result<_>>()?;
        Lowered::new(self.placed.clone(), sizes, outputs, self.options.fuse)
    }

    fn compile_one(&self, mut lowered: Lowered) -> Result<Plan> {
        self.compile_stages(lowered.stages().iter_mut().collect())?;
        self.finish(lowered)
    }

    fn finish(&self, lowered: Lowered) -> Result<Plan> {
        let plan = lowered.finish();
        plan.places().into_iter().try_for_each(|place| self.check_fits(&plan, place))?;
        Ok(plan)
    }

    /// Gives each stage its kernel. The first stage of each kind goes before all others: layers
    /// repeat their tasks, so threads that took a layer each would all wait for the same kernel.
    fn compile_stages(&self, stages: Vec<&mut Stage>) -> Result<()> {
        let started = Instant::now();
        let keyed = stages.into_par_iter().map(|stage| (gate::task_key(&stage.task), stage));
        let mut seen = HashSet::new();
        let (firsts, repeats): (Vec<_>, Vec<_>) = (keyed.collect::<Vec<_>>().into_iter())
            .partition(|(key, stage)| seen.insert((stage.device, *key)));
        // Identical GPUs need the same kernels, which the later ones find in the cache on disk.
        let rounds: (Vec<_>, Vec<_>) = firsts.into_iter().partition(|(_, x)| x.device == 0);
        let progress = Progress::start("compiling kernels", seen.len());
        for round in [rounds.0, rounds.1] {
            round.into_par_iter().with_max_len(1).try_for_each(|(key, stage)| {
                self.compile(key, stage).inspect(|()| progress.advance())
            })?;
        }
        repeats.into_par_iter().try_for_each(|(key, stage)| self.compile(key, stage))?;
        tracing::info!("compiled {} kernels in {:.1?}", seen.len(), started.elapsed());
        Ok(())
    }

    /// Allocates what a plan needs and the session lacks. Load the largest plan first, and the
    /// others find their scratch already there. The [`Gate`] checks its kernels, so the program's
    /// own plan may have others.
    pub fn load(&mut self, mut plan: Plan) -> Result<Program> {
        if !Arc::ptr_eq(&plan.graph, &self.placed) {
            return Err(Error::Input("the plan was made by another session".into()));
        }
        let checker = self.checker();
        loop {
            let program = self.bind(plan, checker.clone())?;
            let wrong = checker.wrong_kernels(&program)?;
            if wrong.is_empty() {
                return Ok(program);
            }
            wrong.into_iter().try_for_each(|(stage, fault)| self.fall_back(stage, fault))?;
            let Plan { graph, sizes, outputs, .. } = program.plan();
            let lowered = Lowered::new(graph.clone(), sizes, outputs.clone(), self.options.fuse)?;
            plan = self.compile_one(lowered)?;
        }
    }

    /// Loads a plan as [`Self::load`] does, but any scratch that the session lacks for it is freed
    /// with the program.
    pub fn load_briefly(&mut self, plan: Plan) -> Result<Program> {
        let shared = self.scratch.clone();
        let program = self.load(plan);
        self.scratch = shared;
        program
    }

    fn checker(&mut self) -> GateChecker {
        let options = &self.options;
        let device = self.device.info();
        let checker =
            self.checker.get_or_insert_with(|| GateChecker::new(options.cache.clone(), device));
        // There is no point in comparing the reference with itself.
        let is_reference = members(&self.device).iter().all(|x| x.info().backend == "reference");
        checker.gate = if is_reference { Gate::Open } else { options.gate };
        checker.clone()
    }

    /// Makes later plans use the next kernel for a stage whose kernel is wrong, if the gate allows
    /// that.
    fn fall_back(&mut self, stage: &Stage, fault: String) -> Result<()> {
        if self.options.gate == Gate::Refuse {
            return Err(Error::Wrong(fault));
        }
        let Some(next) = self.member(stage.device).compile(&stage.task, stage.choice + 1)? else {
            return Err(Error::Wrong(format!("{fault}, and no other kernel is left to try")));
        };
        tracing::warn!("{fault}; trying the plainer kernel \"{}\" instead", next.name);
        let choice = self.choices.entry((stage.device, gate::task_key(&stage.task))).or_default();
        *choice = (stage.choice + 1).max(*choice);
        Ok(())
    }

    /// Releases the scratch. Programs that are loaded keep theirs for as long as they live.
    pub fn release_scratch(&mut self) {
        self.scratch.clear();
    }

    pub(super) fn member(&self, device: usize) -> GroupMember<'_> {
        GroupMember(&*self.device, device)
    }

    /// Gives a stage the fastest kernel that has not failed. `key` is that of its task.
    fn compile(&self, key: u64, stage: &mut Stage) -> Result<()> {
        let unfailed = self.choices.get(&(stage.device, key)).copied().unwrap_or(0);
        (stage.choice, stage.kernel) = self.compile_from(unfailed, stage.device, &stage.task)?;
        Ok(())
    }

    /// Returns the first kernel that compiles, from the choice `unfailed` on, with its choice.
    fn compile_from(&self, unfailed: usize, device: usize, task: &Task) -> Result<(usize, Kernel)> {
        let device = self.member(device);
        let mut refusal = None;
        for choice in unfailed.max(self.first_choice(device, task)).. {
            match device.compile(task, choice) {
                Ok(Some(kernel)) => {
                    refusal.iter().for_each(|refusal| self.report(refusal, &kernel));
                    return Ok((choice, kernel));
                }
                Ok(None) => break,
                Err(error) if error.is_refusal() && choice < MAX_CHOICES => {
                    refusal.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            let ops: Vec<_> = task.definition.iter().map(|node| node.op.name()).collect();
            Error::Unsupported(format!("{} has no kernel for {ops:?}", device.name()))
        }))
    }

    /// Returns 1 for a transfer that has to go through the host, and otherwise 0.
    fn first_choice(&self, device: GroupMember, task: &Task) -> usize {
        let is_safe = || device.device().driver_limits().has_safe_peer_copies;
        usize::from(task.is_transfer() && !self.options.peer_copies.unwrap_or_else(is_safe))
    }

    /// Logs that `kernel` is used because a faster one did not compile.
    fn report(&self, refusal: &Error, kernel: &Kernel) {
        tracing::debug!("using \"{}\", since {refusal}", kernel.name);
        self.compile_warning.call_once(|| {
            tracing::warn!("using plainer, slower kernels where others do not compile: {refusal}");
        });
    }

    /// Refuses a place that is larger than its device's largest buffer.
    fn check_fits(&self, plan: &Plan, place: Place) -> Result<()> {
        let bytes = plan.bytes(place)?;
        let device = self.member(plan.device_of(place));
        let what = match place {
            Place::Weight(_) => return Ok(()),
            _ if bytes <= device.max_buffer() => return Ok(()),
            Place::Slot(_) => format!("a value at {}", plan.sizes),
            Place::Constant(x) | Place::State(x) | Place::Port(x) => {
                format!("\"{}\"", self.placed[x].name)
            }
        };
        Err(Error::Unsupported(format!(
            "{what} needs {} MiB, but a buffer on {} holds at most {} MiB",
            bytes.div_ceil(1 << 20),
            device.name(),
            device.max_buffer() >> 20
        )))
    }
}
