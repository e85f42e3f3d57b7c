//! The sizes of all that an engine keeps between steps, and the graph that follows from them.

use std::collections::BTreeSet;

use strata_core::decoder::{KvCacheShape, LOGITS, STATE_FROM, Step, WINDOW_PAGES, WindowPool};
use strata_core::{Builder, Graph, Op};
use strata_models::Checkpoint;

use super::bucket::most_rows;
use super::draft_settings::{DraftSettings, MAX_VERIFY_ROWS};
use super::head;
use crate::kv_cache::PAGE_SIZE;
use crate::{Bucket, Config, DEFAULT_CONTEXT, Error, Output, Result};

const MAX_SEQUENCES: usize = 1024;
const MAX_CHECKPOINTS: usize = 4096;
/// The most tokens in the KV cache, over all sequences. It keeps slot numbers within 32 bits, and
/// the page table small.
pub(crate) const MAX_CACHED_TOKENS: usize = 1 << 26;
const SMALLEST_CHUNK: usize = 16;
/// How many prompts can end in one step of a scheduler, and how many sequences can draft in one.
const MAX_WANTED_ROWS: usize = MAX_VERIFY_ROWS / 2;
/// The most rows in a step of the MTP head. Its input is too wide to be kept for a whole chunk.
const MAX_MTP_ROWS: usize = 128;
/// The most rows in a step that scores prompts, and the most bytes in its logits. Every server
/// keeps that much on its device, and a read of no more fits a pooled staging buffer.
const MAX_SCORED_ROWS: usize = 64;
const MAX_SCORED_BYTES: usize = 16 << 20;

/// The sizes of the KV cache and the recurrent state that a [`Config`] asks of one model. Making it
/// touches no device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelLayout {
    /// The most tokens in one sequence.
    pub context: usize,
    /// How many sequences run at once.
    pub sequences: usize,
    pub kv_cache: KvCacheShape,
    /// The separate pages of sliding-window layers, or `None` where those would save nothing.
    pub window_pool: Option<WindowPool>,
    /// The number of slots of recurrent state, which is 0 for a model that has none.
    pub state_slots: usize,
    pub(crate) drafts: DraftSettings,
    /// The most rows in a step that scores prompts.
    scored_rows: usize,
}

impl ModelLayout {
    /// Checks the settings against the model, and sizes the pools for steps of up to `chunk`
    /// tokens.
    pub fn new(model: &Checkpoint, config: &Config, chunk: usize) -> Result<Self> {
        let context = choose_context(model, config)?;
        let sequences = config.sequences;
        let kv_cache = choose_kv_cache(config, context)?;
        let checkpoints = config.checkpoints.unwrap_or(sequences.max(2));
        if checkpoints > MAX_CHECKPOINTS {
            let problem =
                format!("{checkpoints} checkpoints are past the limit of {MAX_CHECKPOINTS}");
            return Err(Error::Input(problem));
        }
        let outline = outline(model, kv_cache)?;
        let is_recurrent = outline.input(STATE_FROM).is_ok();
        let drafts = DraftSettings::new(model, config, is_recurrent)?;

        let pool = |window: usize| {
            // A window, with the drafts that may be taken back, starts and ends within a page.
            let each = (window + MAX_VERIFY_ROWS).div_ceil(PAGE_SIZE) + 2;
            let step = chunk.min(context * sequences).div_ceil(PAGE_SIZE);
            WindowPool { window, pages: (sequences + checkpoints) * each + step }
        };
        let pools = windows(&outline).filter(|&window| window < context).map(pool);
        // The MTP head runs over a chunk after the model has, when its window has moved on.
        let pools =
            pools.filter(|pool| pool.pages < kv_cache.pages && drafts.mtp_hidden_size.is_none());
        let unverified = (sequences * drafts.length).min(MAX_VERIFY_ROWS - 1);
        let row_bytes = 4 * model.hyperparameters().vocabulary_rows;
        Ok(Self {
            context,
            sequences,
            kv_cache,
            window_pool: pools.max_by_key(|pool| pool.window),
            state_slots: if is_recurrent { sequences + checkpoints + unverified } else { 0 },
            drafts,
            scored_rows: most_rows(MAX_SCORED_ROWS, |rows| rows * row_bytes <= MAX_SCORED_BYTES),
        })
    }

    /// Builds the model's graph with its sampler, and with its MTP head if that is used.
    pub fn graph(&self, model: &Checkpoint) -> Result<Graph> {
        let g = Builder::new();
        let mut step = Step::declare(&g, self.kv_cache)?;
        step.window_pool = self.window_pool;
        step.state_slots = self.state_slots;
        step.images = model.vision().ok().map(|vision| vision.rows());
        let forward = model.forward(&g, &step)?;
        g.output(LOGITS, forward.logits)?;
        let settings = head::add_sampling(&g, model, forward.logits)?;
        if let Some((hidden_size, hidden)) = self.drafts.mtp_hidden_size.zip(forward.hidden) {
            g.output(head::HIDDEN, hidden)?;
            head::add_drafting(&g, model, &step, settings, hidden_size)?;
        }
        Ok(g.finish().with_routed_rows())
    }

    /// Returns the outputs of the graph that a bucket computes.
    pub fn outputs(&self, bucket: Bucket) -> Vec<&'static str> {
        let mut names = bucket.output.names();
        let feeds_mtp_head =
            self.drafts.mtp_hidden_size.is_some() && !bucket.output.is_of_mtp_head();
        names.extend(feeds_mtp_head.then_some(head::HIDDEN));
        names
    }

    /// Returns the buckets that a [`crate::Scheduler`] prepares.
    pub fn serving_buckets(&self, chunk: usize) -> BTreeSet<Bucket> {
        let doubling = |from: usize, to: usize| {
            (0..).map(move |shift| from << shift).take_while(move |&rows| rows < to).chain([to])
        };
        let decode = (1..=self.sequences).map(|n| Bucket::holding(n, n, Output::Token));
        let prefill = doubling(SMALLEST_CHUNK, chunk)
            .map(|rows| Bucket::holding(rows, self.max_wanted(rows), Output::Token));
        self.with_drafts(decode.chain(prefill).chain([self.scoring_bucket(chunk)]), self.sequences)
    }

    /// Returns the bucket in which a prompt runs if its log-probabilities are wanted.
    pub(crate) fn scoring_bucket(&self, chunk: usize) -> Bucket {
        let rows = self.scored_rows.min(chunk);
        Bucket::holding(rows, rows, Output::Logits)
    }

    /// Returns `buckets`, plus those needed to draft for up to `sequences` at once.
    pub fn with_drafts(
        &self,
        buckets: impl IntoIterator<Item = Bucket>,
        sequences: usize,
    ) -> BTreeSet<Bucket> {
        let rows = 1..=(sequences * (self.drafts.length + 1)).min(MAX_VERIFY_ROWS);
        let verify_rows = rows.filter(|_| self.drafts.length > 0);
        let mut all = BTreeSet::from_iter(buckets);
        all.extend(verify_rows.map(|rows| Bucket::holding(rows, rows, Output::Token)));
        if self.drafts.mtp_hidden_size.is_some() {
            all.extend(Vec::from_iter(all.iter().map(|bucket| self.mtp_bucket(bucket.rows))));
        }
        all
    }

    /// Returns the bucket in which the MTP head follows a step of `rows` tokens. After a large
    /// step it only fills its KV cache, a part at a time.
    pub(crate) fn mtp_bucket(&self, rows: usize) -> Bucket {
        match rows {
            ..=MAX_VERIFY_ROWS => Bucket::holding(rows, self.max_wanted(rows), Output::Draft),
            _ => Bucket::holding(rows.min(MAX_MTP_ROWS), 1, Output::DraftCache),
        }
    }

    /// Returns how many of `rows` can give an output in a step of prompts or of the MTP head.
    pub(crate) fn max_wanted(&self, rows: usize) -> usize {
        rows.min(self.sequences).min(MAX_WANTED_ROWS)
    }
}

/// Builds the model alone, with a pool for any window, to learn what kinds of state it has.
fn outline(model: &Checkpoint, kv_cache: KvCacheShape) -> Result<Graph> {
    let g = Builder::new();
    let mut step = Step::declare(&g, kv_cache)?;
    step.window_pool = Some(WindowPool { window: usize::MAX, pages: 1 });
    model.logits(&g, &step)?;
    Ok(g.finish())
}

/// Returns the window size of each sliding-window layer of an [`outline`].
fn windows(outline: &Graph) -> impl Iterator<Item = usize> {
    let table = outline.input(WINDOW_PAGES).ok();
    outline.nodes().iter().filter_map(move |node| match node.op {
        Op::Attention { settings, .. } if node.inputs.contains(&table?) => settings.reach(),
        _ => None,
    })
}

fn choose_context(model: &Checkpoint, config: &Config) -> Result<usize> {
    let trained = model.hyperparameters().trained_context;
    let sequences = config.sequences;
    let context = config.context.unwrap_or(trained.min(DEFAULT_CONTEXT));
    let problem = if !(1..=trained).contains(&context) {
        let advice = if context > trained { "; `--set yarn_factor=N` extends it" } else { "" };
        format!(
            "a context of {context} tokens is outside the model's range of 1 to {trained}{advice}"
        )
    } else if !(1..=MAX_SEQUENCES).contains(&sequences) {
        format!("{sequences} sequences are outside the range of 1 to {MAX_SEQUENCES}")
    } else if context.saturating_mul(sequences) > MAX_CACHED_TOKENS {
        format!("{sequences} x {context} tokens are past the cache's limit of {MAX_CACHED_TOKENS}")
    } else {
        return Ok(context);
    };
    Err(Error::Input(problem))
}

fn choose_kv_cache(config: &Config, context: usize) -> Result<KvCacheShape> {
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
