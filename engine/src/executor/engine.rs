//! The [`Engine`]: a model's session, its prepared programs and its KV cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use strata_core::offload::Activity;
use strata_core::{
    Device, DeviceInfo, DeviceKind, Graph, Mode, Options, Plan, Program, Session, Sizes,
};
use strata_models::{Checkpoint, WeightFiles};

use super::host_input::HostRows;
use super::kv_resize::KvResizing;
use super::loan::Loan;
use super::timeout::LaunchLimits;
use crate::executor::bucket::{MAX_KEPT_ROWS, most_rows};
use crate::executor::program::LoadedProgram;
use crate::images::Images;
use crate::kv_cache::{KvCache, PromptCacheOptions};
use crate::{Bucket, Bytes, Config, Error, Memory, ModelLayout, Output, Result};

/// A language model on a device, with its KV cache.
pub struct Engine {
    pub(super) session: Session,
    pub(super) programs: BTreeMap<Bucket, LoadedProgram>,
    pub(super) loan: Loan,
    pub(super) resizing: KvResizing,
    /// The rows of the largest program that the present scratch was allocated for.
    scratch_rows: Option<usize>,
    layout: ModelLayout,
    pub(crate) kv_cache: KvCache,
    pub(crate) prompt_cache_options: PromptCacheOptions,
    pub(crate) host_rows: HostRows,
    pub(crate) images: Option<Images>,
    files: WeightFiles,
    mode: Mode,
    recorded_rows: Option<usize>,
    is_planned: bool,
    chunk: usize,
    launch_limits: LaunchLimits,
    logits_len: usize,
    vocabulary: usize,
}

impl Engine {
    /// Builds the model's graph for `device`. Nothing reaches the device until a bucket is
    /// prepared.
    pub fn new(model: &Checkpoint, device: Arc<dyn Device>, config: &Config) -> Result<Self> {
        let usual = usual_chunk(device.info(), config)?;
        let layout = ModelLayout::new(model, config, usual)?;
        let session = config.session(layout.graph(model)?, device)?;
        let max_buffer = session.device().info().max_buffer;
        let chunk = fitting_chunk(session.graph(), max_buffer, config, usual)
            .min(layout.context * layout.sequences);
        let mut engine = Self {
            chunk,
            launch_limits: LaunchLimits::new(&session, &layout, config, chunk)?,
            loan: Loan::new(session.device().expert_cache().and(config.reserved_rows())),
            images: Images::of(model, session.graph(), session.device(), config),
            resizing: KvResizing::default(),
            session,
            programs: BTreeMap::new(),
            scratch_rows: None,
            layout,
            kv_cache: KvCache::new(
                layout.kv_cache,
                layout.sequences,
                layout.window_pool,
                layout.state_slots,
            ),
            prompt_cache_options: PromptCacheOptions::of(config),
            host_rows: HostRows::of(model),
            files: model.files(),
            mode: config.mode.unwrap_or(Mode::Graph),
            recorded_rows: config.recorded_rows,
            is_planned: config.is_planned,
            logits_len: model.hyperparameters().vocabulary_rows,
            vocabulary: model.vocabulary(),
        };
        engine.set_kv_sizes(&config.kv_sizes)?;
        Ok(engine)
    }

    pub fn layout(&self) -> &ModelLayout {
        &self.layout
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        self.session.device()
    }

    /// Returns the totals of the expert cache, if there is one.
    pub fn activity(&self) -> Option<Activity> {
        self.device().expert_cache().map(|experts| experts.activity())
    }

    pub fn graph(&self) -> &Graph {
        self.session.graph()
    }

    /// Returns how decode steps run. It becomes eager if the gate falls back.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Changes the mode. Any recordings that it needs are made when their buckets are next
    /// prepared.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// Returns the most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.layout.context
    }

    /// Returns how many sequences run at once.
    pub fn sequences(&self) -> usize {
        self.layout.sequences
    }

    /// Returns the most tokens of a prompt in one step.
    pub fn chunk(&self) -> usize {
        self.chunk
    }

    /// Returns the most tokens in a step that follows `depth` others of a sequence. It is less than
    /// [`Self::chunk`] where a launch would otherwise come near the driver's timeout.
    pub fn chunk_at(&self, depth: usize) -> usize {
        self.launch_limits.most_rows(self.chunk, depth)
    }

    /// Changes the prefill chunk, which must not exceed the one that the engine was made with.
    /// Buckets have to be prepared again.
    pub(crate) fn set_chunk(&mut self, chunk: usize) {
        self.chunk = chunk;
        // The scratch of two sizes would add up.
        self.forget_buckets();
        self.session.release_scratch();
        self.scratch_rows = None;
    }

    /// Returns the length of a row of logits.
    pub fn logits_len(&self) -> usize {
        self.logits_len
    }

    /// Returns one more than the highest id that can be sampled.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Refuses a sequence of `len` tokens if it is longer than the context.
    pub fn check_fits(&self, len: usize) -> Result<()> {
        match self.context() {
            context if len <= context => Ok(()),
            context => Err(Error::Input(format!("{len} tokens do not fit a context of {context}"))),
        }
    }

    /// Forgets all but the first `len` tokens of a sequence. With recurrent state or sliding
    /// windows, it can only go back to the start or to a [checkpoint](Self::checkpoint).
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        self.check_sequence(sequence)?;
        self.kv_cache.truncate(sequence, len)
    }

    /// Saves a sequence's state, so that it can be truncated to its present length later. Beyond
    /// [`Config::checkpoints`] in all, earlier checkpoints may be evicted.
    pub fn checkpoint(&mut self, sequence: usize) -> Result<()> {
        self.check_sequence(sequence).map(|()| self.kv_cache.checkpoint(sequence))
    }

    /// Plans and compiles a bucket, and allocates nothing.
    pub fn plan(&self, bucket: Bucket) -> Result<Plan> {
        Ok(self.session.plan(&bucket.sizes(self.sequences()), &self.layout.outputs(bucket))?)
    }

    /// Compiles, allocates and records all that steps in these buckets need.
    pub fn prepare(&mut self, buckets: impl IntoIterator<Item = Bucket>) -> Result<()> {
        self.allocate_pages()?;
        let buckets = BTreeSet::from_iter(buckets);
        let may_read_weights = buckets.iter().any(|&bucket| !self.is_prepared(bucket));
        let (long, mut short): (BTreeSet<_>, BTreeSet<_>) =
            buckets.into_iter().partition(|&bucket| self.loan.is_needed_by(bucket));
        // The expert cache has nothing to lend until a program has loaded the weights.
        short.extend(long.iter().map(|bucket| Bucket::holding(1, 1, bucket.output)));
        let loaded = self.load(short).and_then(|()| self.load_long(long));
        if may_read_weights && let Err(changed) = self.files.check() {
            // The device may now hold wrong weights, so no program may run. A change also explains
            // any failure to load.
            self.forget_buckets();
            return Err(changed.into());
        }
        loaded
    }

    pub(crate) fn is_prepared(&self, bucket: Bucket) -> bool {
        self.programs.contains_key(&bucket) || self.loan.plans.contains_key(&bucket)
    }

    fn forget_buckets(&mut self) {
        self.programs.clear();
        self.loan.plans.clear();
        self.resizing.stale.clear();
    }

    /// Plans the new ones among `buckets`, which borrow memory, and has the gate check them.
    fn load_long(&mut self, buckets: BTreeSet<Bucket>) -> Result<()> {
        for bucket in buckets {
            if !self.is_prepared(bucket) {
                self.load_on_loan(bucket, self.plan(bucket)?)?;
            }
        }
        Ok(())
    }

    /// Drops the large programs of earlier prompts, if `needed` has a new one. Each program has
    /// inputs and outputs of its own, which would add up over prompts of many lengths.
    pub(crate) fn drop_other_prompts(&mut self, needed: &BTreeSet<Bucket>) -> Result<()> {
        let is_large = |bucket: &Bucket| bucket.rows > MAX_KEPT_ROWS;
        if needed.iter().any(|bucket| is_large(bucket) && !self.is_prepared(*bucket)) {
            self.drain("making room for a prompt")?;
            self.programs.retain(|bucket, _| !is_large(bucket) || needed.contains(bucket));
        }
        Ok(())
    }

    /// Loads the programs that `buckets` lack, largest first, and records those that need it.
    fn load(&mut self, mut buckets: BTreeSet<Bucket>) -> Result<()> {
        if self.scratch_rows.is_some_and(|rows| buckets.iter().any(|bucket| bucket.rows > rows)) {
            // Scratch is never regrown, so the old has to go, or the two would add up.
            self.drop_borrowers()?;
            buckets.extend(std::mem::take(&mut self.programs).into_keys());
            self.session.release_scratch();
            buckets.insert(Bucket::holding(self.reserved_chunk(), 0, Output::Nothing));
        }
        let new = buckets.iter().rev().filter(|bucket| !self.programs.contains_key(bucket));
        let new = Vec::from_iter(new.copied());
        if !new.is_empty() {
            let steps = new.iter().map(|&x| (x.sizes(self.sequences()), self.layout.outputs(x)));
            let plans = self.session.plan_all(&Vec::from_iter(steps))?;
            let memory = Memory::of(self.plans().chain(&plans))?;
            if !self.is_planned {
                check_room(memory, self.device().info())?;
            }
            for (bucket, plan) in new.into_iter().zip(plans) {
                // A device that does not tell its size is found too small only here.
                let program = self.session.load(plan).map_err(|error| match error {
                    strata_core::Error::OutOfMemory { .. } => Error::NoRoom(format!(
                        "{error}; the model needs {memory}\n  \
                         try: a smaller --context or --max-new, or a smaller model"
                    )),
                    error => error.into(),
                })?;
                self.programs.insert(bucket, LoadedProgram::new(program));
                self.scratch_rows = self.scratch_rows.max(Some(bucket.rows));
            }
        }
        for bucket in buckets {
            if self.mode == Mode::Graph && self.records(bucket) {
                self.mode = self.loaded_mut(bucket)?.program.record()?;
            }
        }
        self.drain("loading the model")
    }

    /// Returns the memory that the buckets prepared so far take.
    pub fn memory(&self) -> Result<Memory> {
        Ok(Memory::of(self.plans())?)
    }

    /// Returns the plan of a bucket that has been prepared.
    pub(crate) fn prepared_plan(&self, bucket: Bucket) -> Result<&Plan> {
        self.loan.plans.get(&bucket).map_or_else(|| Ok(self.program(bucket)?.plan()), Ok)
    }

    /// Returns the program of a bucket that has been prepared. One that borrows memory from the
    /// expert cache has a program only until a step runs in another bucket.
    pub fn program(&self, bucket: Bucket) -> Result<&Program> {
        self.programs.get(&bucket).map(|loaded| &loaded.program).ok_or_else(|| unprepared(bucket))
    }

    /// Returns the program of every bucket that has been prepared.
    pub(crate) fn programs(&self) -> impl Iterator<Item = &Program> {
        self.programs.values().map(|loaded| &loaded.program)
    }

    pub(crate) fn loaded_mut(&mut self, bucket: Bucket) -> Result<&mut LoadedProgram> {
        self.programs.get_mut(&bucket).ok_or_else(|| unprepared(bucket))
    }

    pub(crate) fn loaded_with_kv_cache(
        &mut self,
        bucket: Bucket,
    ) -> Result<(&mut LoadedProgram, &KvCache)> {
        Ok((self.programs.get_mut(&bucket).ok_or_else(|| unprepared(bucket))?, &self.kv_cache))
    }

    /// Returns whether a bucket runs from a recording in graph mode.
    pub(crate) fn records(&self, bucket: Bucket) -> bool {
        bucket.is_recorded(self.recorded_rows)
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn options(&self) -> &Options {
        &self.session.options
    }

    /// Changes the session's options. Buckets have to be prepared again.
    pub(crate) fn change_options(&mut self, change: impl FnOnce(&mut Options)) {
        change(&mut self.session.options);
        self.forget_buckets();
    }

    /// Waits for all queued work. `step` names it in an error.
    pub(crate) fn drain(&self, step: &str) -> Result<()> {
        let waited = self.device().wait(self.session.options.deadline);
        waited.map_err(|cause| Error::Step { step: step.into(), cause })
    }

    /// Returns how many steps to queue beyond the one being waited for.
    ///
    /// The CPU and an expert cache do their work while a step is being queued, so there an early
    /// step would only delay the token before it. Several devices each work on a chunk of their
    /// own.
    pub(crate) fn look_ahead(&self) -> usize {
        match strata_core::members(self.device()) {
            [device] if device.expert_cache().is_some() => 0,
            [device] => usize::from(device.info().kind != DeviceKind::Cpu),
            several => several.len(),
        }
    }

    pub(crate) fn files(&self) -> &WeightFiles {
        &self.files
    }

    /// Returns the files that every step reads. A GPU that holds all of the model needs none.
    pub fn files_in_use(&self) -> WeightFiles {
        let reads_host = |device: &Arc<dyn Device>| {
            device.info().kind == DeviceKind::Cpu || device.expert_cache().is_some()
        };
        if self.host_rows.is_needed() || strata_core::members(self.device()).iter().any(reads_host)
        {
            self.files.clone()
        } else {
            WeightFiles::default()
        }
    }

    pub(crate) fn check_sequence(&self, sequence: usize) -> Result<()> {
        match self.sequences() {
            count if sequence < count => Ok(()),
            count => Err(Error::Input(format!("no sequence {sequence}: there are {count}"))),
        }
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().position(|&token| token as usize >= self.logits_len) {
            Some(place) => Err(Error::Input(format!(
                "token id {} at position {place} is out of range: the model's ids are below {}",
                tokens[place], self.logits_len
            ))),
            None => Ok(()),
        }
    }

    fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.programs.values().rev().map(|loaded| loaded.program.plan())
    }
}

fn unprepared(bucket: Bucket) -> Error {
    Error::Input(format!("{bucket:?} has not been prepared"))
}

/// Returns the prefill chunk that `config` sets, or else the default for this kind of device.
pub(crate) fn usual_chunk(device: &DeviceInfo, config: &Config) -> Result<usize> {
    match (config.prefill_chunk, device.kind) {
        (Some(0), _) => Err(Error::Input("prefill_chunk must be 1 or more".into())),
        (Some(chunk), _) => Ok(chunk),
        (None, DeviceKind::Discrete | DeviceKind::Integrated) => Ok(2048),
        (None, DeviceKind::Software | DeviceKind::Cpu) => Ok(512),
    }
}

/// Returns the largest prefill chunk, up to `usual`, whose values each fit in one buffer. A chunk
/// that `config` sets is kept, and planning reports it if it is too large for the device.
pub(crate) fn fitting_chunk(
    graph: &Graph,
    max_buffer: usize,
    config: &Config,
    usual: usize,
) -> usize {
    let fits = |rows| {
        let sizes = Bucket::holding(rows, 1, Output::Draft).sizes(config.sequences);
        largest_value(graph, &sizes) <= max_buffer
    };
    config.prefill_chunk.unwrap_or_else(|| most_rows(usual, fits))
}

/// Returns the bytes of the largest value whose size depends on the bucket.
fn largest_value(graph: &Graph, sizes: &Sizes) -> usize {
    let growing =
        graph.nodes().iter().filter(|node| node.ty.shape.iter().any(|dim| dim.fixed().is_none()));
    let bytes = growing.map(|node| node.ty.resolve(sizes).map_or(usize::MAX, |spec| spec.bytes()));
    bytes.max().unwrap_or(0)
}

/// Refuses plans that need more than the device has.
pub fn check_room(memory: Memory, device: &DeviceInfo) -> Result<()> {
    // The CPU reads weights from their file, so they need not fit in RAM.
    let mapped = if device.kind == DeviceKind::Cpu { memory.weights } else { 0 };
    match device.memory {
        Some(room) if (memory.total() - mapped) as u64 > room => Err(Error::NoRoom(format!(
            "needs {memory}, but {device} has {}\n  try: a smaller --context, or a smaller model",
            Bytes(room)
        ))),
        _ => Ok(()),
    }
}
