//! The sizes of all that an engine keeps between steps, and the graph that follows from them.

use std::collections::BTreeSet;

use strata_core::decoder::{KvCacheShape, LOGITS, STATE_FROM, Step, WINDOW_PAGES, WindowPool};
use strata_core::{Builder, Graph, Op};
use strata_models::Checkpoint;

use super::head;
use crate::kv_cache::PAGE_SIZE;
use crate::speculative::{Drafts, MAX_ROWS};
use crate::{Bucket, Config, DEFAULT_CONTEXT, Error, Output, Result};

const MAX_SEQUENCES: usize = 1024;
const MAX_CHECKPOINTS: usize = 4096;
/// Over all sequences. It keeps slots within 32 bits, and the page table small.
const MAX_CACHED_TOKENS: usize = 1 << 26;
const SMALLEST_CHUNK: usize = 16;
/// How many prompts can end in one step of a scheduler, and how many sequences can draft in one.
const FEW_SEQUENCES: usize = MAX_ROWS / 2;

/// What a [`Config`] means for one model. Making it touches no device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layout {
    pub context: usize,
    pub sequences: usize,
    pub cache: KvCacheShape,
    /// `None` where it would save nothing.
    pub window_pool: Option<WindowPool>,
    /// 0 for a model without recurrent state.
    pub state_slots: usize,
    pub(crate) drafts: Drafts,
}

impl Layout {
    /// `chunk` is the most tokens in one step.
    pub fn new(model: &Checkpoint, config: &Config, chunk: usize) -> Result<Self> {
        let (context, sequences) = (choose_context(model, config)?, config.sequences);
        let cache = choose_cache(config, context)?;
        let checkpoints = config.checkpoints.unwrap_or(sequences.max(2));
        if checkpoints > MAX_CHECKPOINTS {
            let problem =
                format!("{checkpoints} checkpoints are past the limit of {MAX_CHECKPOINTS}");
            return Err(Error::Input(problem));
        }
        let outline = outline(model, cache)?;
        let is_recurrent = outline.input(STATE_FROM).is_ok();
        let drafts = Drafts::new(model, config, is_recurrent)?;

        let pool = |window: usize| {
            // A window, with the drafts that may be taken back, starts and ends within a page.
            let each = (window + MAX_ROWS).div_ceil(PAGE_SIZE) + 2;
            let step = chunk.min(context * sequences).div_ceil(PAGE_SIZE);
            WindowPool { window, pages: (sequences + checkpoints) * each + step }
        };
        let pools = windows(&outline).filter(|&window| window < context).map(pool);
        // The draft head runs over a chunk after the model has, when its window has moved on.
        let pools = pools.filter(|pool| pool.pages < cache.pages && drafts.head.is_none());
        let unchecked = (sequences * drafts.length).min(MAX_ROWS - 1);
        Ok(Self {
            context,
            sequences,
            cache,
            window_pool: pools.max_by_key(|pool| pool.window),
            state_slots: if is_recurrent { sequences + checkpoints + unchecked } else { 0 },
            drafts,
        })
    }

    /// The model with its sampler, and its draft head if that is used.
    pub fn graph(&self, model: &Checkpoint) -> Result<Graph> {
        let g = Builder::new();
        let mut step = Step::declare(&g, self.cache)?;
        (step.window_pool, step.state_slots) = (self.window_pool, self.state_slots);
        let forward = model.forward(&g, &step)?;
        g.output(LOGITS, forward.logits)?;
        let settings = head::add_sampling(&g, forward.logits, model.vocabulary())?;
        if let Some((width, hidden)) = self.drafts.head.zip(forward.hidden) {
            g.output(head::HIDDEN, hidden)?;
            head::add_drafting(&g, model, &step, settings, width)?;
        }
        Ok(g.finish())
    }

    /// The outputs of the graph that a bucket computes.
    pub fn outputs(&self, bucket: Bucket) -> Vec<&'static str> {
        let mut names = bucket.output.names();
        let feeds_head = self.drafts.head.is_some() && bucket.output != Output::Draft;
        names.extend(feeds_head.then_some(head::HIDDEN));
        names
    }

    /// All that a [`crate::Scheduler`] prepares.
    pub fn serving_buckets(&self, chunk: usize) -> BTreeSet<Bucket> {
        let doubling = |from: usize, to: usize| {
            (0..).map(move |shift| from << shift).take_while(move |&rows| rows < to).chain([to])
        };
        let decode = doubling(1, self.sequences).map(|n| Bucket::holding(n, n, Output::Token));
        let prefill = doubling(SMALLEST_CHUNK, chunk)
            .map(|rows| Bucket::holding(rows, self.few(rows), Output::Token));
        self.with_drafts(decode.chain(prefill), self.sequences)
    }

    /// `buckets`, and those that drafting for up to `sequences` at once adds to them.
    pub fn with_drafts(
        &self,
        buckets: impl IntoIterator<Item = Bucket>,
        sequences: usize,
    ) -> BTreeSet<Bucket> {
        let rows = 1..=(sequences * (self.drafts.length + 1)).min(MAX_ROWS);
        let checks = rows.filter(|_| self.drafts.length > 0);
        let mut all = BTreeSet::from_iter(buckets);
        all.extend(checks.map(|rows| Bucket::holding(rows, rows, Output::Token)));
        if self.drafts.head.is_some() {
            all.extend(Vec::from_iter(all.iter().map(|bucket| self.head_bucket(bucket.rows))));
        }
        all
    }

    pub(crate) fn head_bucket(&self, rows: usize) -> Bucket {
        Bucket::holding(rows, self.few(rows), Output::Draft)
    }

    /// How many of a step's rows can give an output, where not all do.
    pub(crate) fn few(&self, rows: usize) -> usize {
        rows.min(self.sequences).min(FEW_SEQUENCES)
    }
}

/// The model alone, with a pool for any window, to learn what kinds of state it has.
fn outline(model: &Checkpoint, cache: KvCacheShape) -> Result<Graph> {
    let g = Builder::new();
    let mut step = Step::declare(&g, cache)?;
    step.window_pool = Some(WindowPool { window: usize::MAX, pages: 1 });
    model.logits(&g, &step)?;
    Ok(g.finish())
}

fn windows(outline: &Graph) -> impl Iterator<Item = usize> {
    let table = outline.input(WINDOW_PAGES).ok();
    outline.nodes().iter().filter_map(move |node| match node.op {
        Op::Attention { settings, .. } if node.inputs.contains(&table?) => settings.window,
        _ => None,
    })
}

fn choose_context(model: &Checkpoint, config: &Config) -> Result<usize> {
    let (trained, sequences) = (model.hyperparameters().trained_context, config.sequences);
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

fn choose_cache(config: &Config, context: usize) -> Result<KvCacheShape> {
    let pages_per_sequence = context.div_ceil(PAGE_SIZE);
    let pages = match config.cache_tokens {
        None => config.sequences * pages_per_sequence,
        Some(tokens) if (context..=MAX_CACHED_TOKENS).contains(&tokens) => {
            tokens.div_ceil(PAGE_SIZE)
        }
        Some(tokens) => {
            return Err(Error::Input(format!(
                "cache_tokens must be from the context, {context}, to {MAX_CACHED_TOKENS}, not {tokens}"
            )));
        }
    };
    Ok(KvCacheShape { dtype: config.kv, page_size: PAGE_SIZE, pages, pages_per_sequence })
}
