//! Cases in which a tiny decoder runs the same steps eagerly, from recordings, and on the
//! reference.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::case::{Case, CaseResult};
use super::guarded;
use super::tiny::TinyDecoder;
use crate::compare::{MODEL_KL_QUANTIZED, kl_divergence};
use crate::decoder::{KvCacheShape, LOGITS, PAGES, POSITIONS, SEQUENCES, SLOTS, TOKENS, WANTED};
use crate::reference::Interpreter;
use crate::verify::random::Rng;
use crate::{
    Buffer, DType, Device, Error, Gate, Graph, Mode, PADDING, Place, Program, Result, Session,
    Sizes, Tensor,
};

const SEQUENCE_COUNT: usize = 3;
const CACHE: KvCacheShape =
    KvCacheShape { dtype: DType::F16, page_size: 16, pages: 60, pages_per_sequence: 20 };

pub(super) fn cases() -> Vec<Case> {
    let case = |name: &str, write: fn(&mut Script)| {
        Case::new(format!("capture/{name}"), move |device| {
            let mut script = Script::new();
            write(&mut script);
            script.check(device)
        })
    };
    vec![
        case("small bucket after a larger one", |script| {
            for rows in [1, 1, 12, 1, 12, 1] {
                script.step(rows, &vec![0; rows]);
            }
        }),
        case("interleaved buckets", |script| {
            for _ in 0..24 {
                let bucket = [1, 4, 12][script.rng.usize(..3)];
                let rows = 0..script.rng.usize(1..=bucket);
                let mut rows: Vec<_> = rows.map(|_| script.rng.usize(..SEQUENCE_COUNT)).collect();
                rows.sort();
                script.step(bucket, &rows);
            }
        }),
        case("from the first position to the last", |script| {
            (0..CACHE.page_size * CACHE.pages_per_sequence).for_each(|_| script.step(1, &[1]));
        }),
        case("padding rows", |script| (0..18).for_each(|_| script.step(4, &[0, 1, 2]))),
        case("replay twice", |script| {
            for rows in [12, 4, 1] {
                script.step(rows, &vec![2; rows]);
                script.steps.extend(script.steps.last().cloned());
            }
        }),
    ]
}

/// The inputs of one step.
#[derive(Clone, PartialEq)]
struct ScriptStep {
    bucket: usize,
    /// How many rows are not padding.
    rows: usize,
    inputs: [(&'static str, Vec<u32>); 6],
}

impl ScriptStep {
    fn sizes(&self) -> Sizes {
        let sizes = Sizes::new().with(SEQUENCES, SEQUENCE_COUNT);
        sizes.with(TOKENS, self.bucket).with(WANTED, self.bucket)
    }

    fn tensors(&self) -> Result<Vec<(&'static str, Tensor)>> {
        let tensor = |(name, ids): &(&'static str, Vec<u32>)| {
            let table = [SEQUENCE_COUNT, CACHE.pages_per_sequence];
            let shape = if *name == PAGES { &table[..] } else { &[self.bucket] };
            Ok((*name, Tensor::from_u32(shape, ids.clone())?))
        };
        self.inputs.iter().map(tensor).collect()
    }
}

/// A list of steps, and the state of the sequences that they extend.
struct Script {
    model: TinyDecoder,
    rng: Rng,
    pages: Vec<u32>,
    lengths: [usize; SEQUENCE_COUNT],
    used_slots: HashSet<usize>,
    steps: Vec<ScriptStep>,
}

impl Script {
    fn new() -> Self {
        let mut rng = Rng::with_seed(5);
        let mut pages = Vec::from_iter(0..CACHE.pages as u32);
        rng.shuffle(&mut pages);
        // Quantized, because those kernels are the ones with scratch of their own.
        let model = TinyDecoder { weights: DType::Q8_0, ..TinyDecoder::default() };
        let lengths = [0; SEQUENCE_COUNT];
        Self { model, rng, pages, lengths, used_slots: HashSet::new(), steps: Vec::new() }
    }

    /// Adds a step with the next token of each of `sequences`, padded to `bucket` rows.
    fn step(&mut self, bucket: usize, sequences: &[usize]) {
        let [mut tokens, mut owners, mut wanted] = [0; 3].map(|id| vec![id; bucket]);
        let [mut positions, mut slots] = [PADDING; 2].map(|id| vec![id; bucket]);
        for (row, &sequence) in sequences.iter().enumerate() {
            let position = self.lengths[sequence];
            let page = self.pages[sequence * CACHE.pages_per_sequence + position / CACHE.page_size];
            let slot = page as usize * CACHE.page_size + position % CACHE.page_size;
            self.lengths[sequence] += 1;
            self.used_slots.insert(slot);
            tokens[row] = self.rng.u32(..self.model.vocabulary as u32);
            [owners[row], wanted[row], positions[row], slots[row]] =
                [sequence, row, position, slot].map(|id| id as u32);
        }
        let inputs = [
            (TOKENS, tokens),
            (SEQUENCES, owners),
            (WANTED, wanted),
            (POSITIONS, positions),
            (SLOTS, slots),
            (PAGES, self.pages.clone()),
        ];
        self.steps.push(ScriptStep { bucket, rows: sequences.len(), inputs });
    }

    fn check(&self, device: &Arc<dyn Device>) -> Result<CaseResult> {
        let graph = self.model.graph(CACHE)?;
        let mut outcome = CaseResult::default();
        let eager = self.run(&graph, device, Mode::Eager, &mut outcome)?;
        let replayed = self.run(&graph, device, Mode::Graph, &mut outcome)?;
        let mut reference = Interpreter::new(&graph);
        for (index, step) in self.steps.iter().enumerate() {
            let wrong = |fault: &str| Err(Error::Wrong(format!("at step {index}, {fault}")));
            if eager[index].bytes() != replayed[index].bytes() {
                return wrong("graph mode differs from eager mode");
            }
            let is_repeat = index > 0 && *step == self.steps[index - 1];
            if is_repeat && replayed[index].bytes() != replayed[index - 1].bytes() {
                return wrong("a second replay differs from the first");
            }
            let expected = reference.run(&step.sizes(), &step.tensors()?)?[LOGITS].to_f32();
            let found = eager[index].to_f32();
            let len = self.model.vocabulary;
            let rows = found.chunks(len).zip(expected.chunks(len)).take(step.rows);
            let kl = rows.map(|(found, expected)| kl_divergence(found, expected)).sum::<f64>();
            let kl = kl / step.rows as f64;
            if kl >= MODEL_KL_QUANTIZED {
                return wrong(&format!("both modes are a KL of {kl:.1e} from the reference"));
            }
            outcome.share_of_bound = outcome.share_of_bound.max(kl / MODEL_KL_QUANTIZED);
        }
        Ok(outcome)
    }

    /// Returns the logits of each step. Buckets are loaded as they come, so scratch grows in
    /// between, and all steps are queued before any is waited for.
    fn run(
        &self,
        graph: &Graph,
        device: &Arc<dyn Device>,
        mode: Mode,
        outcome: &mut CaseResult,
    ) -> Result<Vec<Tensor>> {
        let mut session = Session::new(graph.clone(), device.clone())?;
        session.options.gate = Gate::Open;
        let mut programs = HashMap::new();
        let mut logits = Vec::new();
        for step in &self.steps {
            let program = match programs.entry(step.bucket) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(session.prepare(&step.sizes(), &[LOGITS])?),
            };
            if logits.is_empty() {
                let poison = |cache: &Buffer| device.write(cache, 0, &guarded::poison(cache.bytes));
                caches(program).try_for_each(poison)?;
            }
            outcome.note_kernels(program.plan());
            guarded::poison_scratch(&**device, program)?;
            step.tensors()?.iter().try_for_each(|(name, tensor)| program.write(name, tensor))?;
            program.run(mode)?;
            logits.push(program.read_later(LOGITS)?);
        }
        let logits = logits.into_iter().map(|pending| pending.wait()).collect();
        programs.values().take(1).try_for_each(|program| self.check_unused(device, program))?;
        logits
    }

    /// Checks that the KV slots that no row was given still hold their poison.
    fn check_unused(&self, device: &Arc<dyn Device>, program: &Program) -> Result<()> {
        for cache in caches(program) {
            let bytes = guarded::read(&**device, cache, 0, cache.bytes)?;
            let untouched = guarded::poison(cache.bytes / (CACHE.pages * CACHE.page_size));
            let mut entries = bytes.chunks(untouched.len()).enumerate();
            let stray = entries.find(|(i, x)| *x != untouched && !self.used_slots.contains(i));
            if let Some((slot, _)) = stray {
                return Err(Error::Wrong(format!(
                    "slot {slot} of the cache is no row's, yet changed"
                )));
            }
        }
        Ok(())
    }
}

fn caches(program: &Program) -> impl Iterator<Item = &Buffer> {
    let places = program.plan().places().into_iter();
    places.filter(|place| matches!(place, Place::State(_))).filter_map(|x| program.buffer(x))
}
