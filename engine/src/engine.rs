use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use strata_core::decoder::{CacheShape, LOGITS, Step};
use strata_core::{
    Builder, Device, DeviceInfo, DeviceKind, Graph, Mode, Options, Plan, Program, Session, Sizes,
};
use strata_models::Checkpoint;

use crate::bucket::most_rows;
use crate::loaded::Loaded;
use crate::pages::{PAGE_SIZE, Pages};
use crate::{Bucket, Bytes, Config, DEFAULT_CONTEXT, Error, Memory, Output, Result, head};

const MAX_SEQUENCES: usize = 1024;
/// Over all sequences. It keeps slots within 32 bits, and the page table small.
const MAX_CACHED_TOKENS: usize = 1 << 26;

/// A language model on a device, with its KV cache.
pub struct Engine {
    session: Session,
    programs: BTreeMap<Bucket, Loaded>,
    pub(crate) pages: Pages,
    /// The tokens of sequence 0 that a later request may find in the cache.
    pub(crate) history: Vec<u32>,
    mode: Mode,
    context: usize,
    sequences: usize,
    chunk: usize,
    logits_len: usize,
    vocabulary: usize,
}

impl Engine {
    /// Nothing reaches the device until a bucket is prepared.
    pub fn new(model: &Checkpoint, device: Arc<dyn Device>, config: &Config) -> Result<Self> {
        let (context, sequences) = (choose_context(model, config)?, config.sequences);
        let pages_per_sequence = context.div_ceil(PAGE_SIZE);
        let pages = sequences * pages_per_sequence;
        let cache =
            CacheShape { dtype: config.kv, page_size: PAGE_SIZE, pages, pages_per_sequence };

        let g = Builder::new();
        let logits = model.logits(&g, &Step::declare(&g, cache)?)?;
        g.output(LOGITS, logits)?;
        head::add_sampling(&g, logits, model.vocabulary())?;
        let session = config.session(g.finish(), device)?;

        Ok(Self {
            chunk: choose_chunk(&session, config)?.min(context * sequences),
            session,
            programs: BTreeMap::new(),
            pages: Pages::new(cache, sequences, context),
            history: Vec::new(),
            mode: config.mode.unwrap_or(Mode::Graph),
            context,
            sequences,
            logits_len: model.facts().vocabulary_rows,
            vocabulary: model.vocabulary(),
        })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        self.session.device()
    }

    pub fn graph(&self) -> &Graph {
        self.session.graph()
    }

    /// How decode steps run. It turns to eager if the gate falls back.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Recordings that the new mode needs are made when their buckets are next prepared.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// How many sequences the cache holds.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// The most tokens of a prompt in one step.
    pub fn chunk(&self) -> usize {
        self.chunk
    }

    /// The length of a row of logits.
    pub fn logits_len(&self) -> usize {
        self.logits_len
    }

    /// One more than the highest id that can be sampled.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Refuses a sequence of `len` tokens if it is longer than the context.
    pub fn check_fits(&self, len: usize) -> Result<()> {
        match self.context {
            context if len <= context => Ok(()),
            context => Err(Error::Input(format!("{len} tokens do not fit a context of {context}"))),
        }
    }

    /// Forgets all but the first `len` tokens of a sequence.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        if sequence == 0 {
            self.history.truncate(len);
        }
        self.pages.truncate(sequence, len)
    }

    /// Plans and compiles a bucket, and allocates nothing.
    pub fn plan(&self, bucket: Bucket) -> Result<Plan> {
        Ok(self.session.plan(&bucket.sizes(self.sequences), &bucket.output.names())?)
    }

    /// Compiles, allocates and records all that steps in these buckets need.
    pub fn prepare(&mut self, buckets: impl IntoIterator<Item = Bucket>) -> Result<()> {
        let mut buckets: BTreeSet<_> = buckets.into_iter().collect();
        let most_rows = self.programs.keys().last().map(|largest| largest.rows);
        if most_rows.is_some_and(|rows| buckets.iter().any(|bucket| bucket.rows > rows)) {
            // Scratch is never freed, so growing it bucket by bucket would add up.
            buckets.insert(Bucket::holding(self.chunk, 0, Output::Nothing));
        }
        let new = buckets.iter().rev().filter(|bucket| !self.programs.contains_key(bucket));
        let plans: Vec<_> =
            new.map(|&bucket| Ok((bucket, self.plan(bucket)?))).collect::<Result<_>>()?;
        if !plans.is_empty() {
            let memory = Memory::of(self.plans().chain(plans.iter().map(|(_, plan)| plan)))?;
            check_room(memory, self.device().info())?;
            for (bucket, plan) in plans {
                // A device that does not tell its size is found too small only here.
                let program = self.session.load(plan).map_err(|error| match error {
                    strata_core::Error::OutOfMemory { .. } => Error::Input(format!(
                        "{error}; the model needs {memory}\n  \
                         try: a smaller --context or --max-new, or a smaller model"
                    )),
                    error => error.into(),
                })?;
                self.programs.insert(bucket, Loaded::new(program));
            }
        }
        for bucket in buckets {
            if self.mode == Mode::Graph && bucket.is_worth_recording() {
                self.mode = self.loaded_mut(bucket)?.program.record()?;
            }
        }
        self.drain("loading the model")
    }

    /// What the buckets prepared so far take.
    pub fn memory(&self) -> Result<Memory> {
        Ok(Memory::of(self.plans())?)
    }

    /// The program of a bucket that has been prepared.
    pub fn program(&self, bucket: Bucket) -> Result<&Program> {
        self.programs.get(&bucket).map(|loaded| &loaded.program).ok_or_else(|| unprepared(bucket))
    }

    pub(crate) fn loaded_mut(&mut self, bucket: Bucket) -> Result<&mut Loaded> {
        self.programs.get_mut(&bucket).ok_or_else(|| unprepared(bucket))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.session.options
    }

    /// Buckets have to be prepared again.
    pub(crate) fn change_options(&mut self, change: impl FnOnce(&mut Options)) {
        change(&mut self.session.options);
        self.programs.clear();
    }

    /// Waits for all queued work. `step` names it in an error.
    pub(crate) fn drain(&self, step: &str) -> Result<()> {
        let waited = self.device().wait(self.session.options.deadline);
        waited.map_err(|cause| Error::Step { step: step.into(), cause })
    }

    /// How many steps to queue beyond the one being waited for. The CPU works as it is asked, so
    /// there a step queued early would only delay the token before it.
    pub(crate) fn look_ahead(&self) -> usize {
        usize::from(self.device().info().kind != DeviceKind::Cpu)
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

fn choose_context(model: &Checkpoint, config: &Config) -> Result<usize> {
    let (trained, sequences) = (model.facts().trained_context, config.sequences);
    let context = config.context.unwrap_or(trained.min(DEFAULT_CONTEXT));
    let problem = if !(1..=trained).contains(&context) {
        format!("a context of {context} tokens is outside the model's range of 1 to {trained}")
    } else if !(1..=MAX_SEQUENCES).contains(&sequences) {
        format!("{sequences} sequences are outside the range of 1 to {MAX_SEQUENCES}")
    } else if context.saturating_mul(sequences) > MAX_CACHED_TOKENS {
        format!("{sequences} x {context} tokens are past the cache's limit of {MAX_CACHED_TOKENS}")
    } else {
        return Ok(context);
    };
    Err(Error::Input(problem))
}

/// A chunk that was asked for is kept, and planning says so if it is too large for the device.
fn choose_chunk(session: &Session, config: &Config) -> Result<usize> {
    let info = session.device().info();
    let usual = match (config.prefill_chunk, info.kind) {
        (Some(0), _) => return Err(Error::Input("prefill_chunk must be 1 or more".into())),
        (Some(chunk), _) => return Ok(chunk),
        (None, DeviceKind::Discrete | DeviceKind::Integrated) => 2048,
        (None, DeviceKind::Software | DeviceKind::Cpu) => 512,
    };
    Ok(most_rows(usual, |rows| {
        let sizes = Bucket::holding(rows, 1, Output::Logits).sizes(config.sequences);
        largest_value(session.graph(), &sizes) <= info.max_buffer
    }))
}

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
        Some(room) if (memory.total() - mapped) as u64 > room => Err(Error::Input(format!(
            "needs {memory}, but {device} has {}\n  try: a smaller --context, or a smaller model",
            Bytes(room)
        ))),
        _ => Ok(()),
    }
}
