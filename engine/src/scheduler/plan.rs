//! Chooses the next step. Steps for prompts and for decoding take turns, so a stream waits for at
//! most one chunk, and decoding always runs from a recording. Short prompts take turns with the
//! oldest one in the same way.

use super::batch::Batch;
use super::flight::Share;
use super::job::Job;
use crate::speculative::{MAX_ROWS, Proposal};
use crate::{Bucket, Engine, Output, Result};

/// While others decode, a chunk of a prompt is this much shorter, down to the next figure.
const CHUNK_SHARE: usize = 4;
const SHORT_CHUNK: usize = 128;
/// The most steps for shorter prompts that come between two chunks of the oldest prompt.
const MAX_PASSING_STEPS: usize = 4;

/// The index of a running request, and its [`backlog`].
type Prompt = (usize, usize);

/// How many of a request's tokens, known or on their way, no step has taken in yet.
pub(super) fn backlog(engine: &Engine, job: &Job) -> usize {
    (job.tokens.len() + job.pending).saturating_sub(engine.cache.len(job.sequence))
}

impl Batch {
    /// False if nothing can be queued until a step has ended.
    pub(super) fn queue_next(&mut self, engine: &mut Engine) -> Result<bool> {
        self.admit_waiting(engine);
        let mut turns = [Self::queue_prompts, Self::queue_decode];
        turns.rotate_left(usize::from(self.has_prefilled));
        Ok(turns[0](self, engine)? || turns[1](self, engine)?)
    }

    pub(super) fn chunk(&self, engine: &Engine) -> usize {
        let short = (engine.chunk() / CHUNK_SHARE).max(SHORT_CHUNK).min(engine.chunk());
        if self.running.iter().any(|job| job.new_tokens() > 0) { short } else { engine.chunk() }
    }

    fn queue_prompts(&mut self, engine: &mut Engine) -> Result<bool> {
        let backlogs = self.running.iter().map(|job| backlog(engine, job)).enumerate();
        let mut prompts = Vec::from_iter(backlogs.filter(|&(_, backlog)| backlog > 1));
        let Some((_, later)) = prompts.split_first_mut() else { return Ok(false) };
        later.sort_by_key(|&(_, backlog)| backlog);

        let chunk = self.chunk(engine);
        let rows = self.queue_chunk(engine, self.passing(&prompts, chunk))?;
        if rows > 0 {
            self.passed += rows.max(chunk.div_ceil(MAX_PASSING_STEPS));
            return Ok(true);
        }
        self.passed = 0;
        Ok(self.queue_chunk(engine, &prompts)? > 0)
    }

    /// Returns the prompts that get the next step in place of the oldest. `prompts` has the oldest
    /// first, and then the others from short to long.
    fn passing<'a>(&self, prompts: &'a [Prompt], chunk: usize) -> &'a [Prompt] {
        if self.passed >= chunk || prompts.iter().map(|x| x.1).sum::<usize>() <= chunk {
            return &[];
        }
        let (oldest, later) = (prompts[0].1, &prompts[1..]);
        let mut rows = 0;
        let passing = later.iter().take_while(|&&(_, backlog)| {
            // A prompt that cannot end in this step would only delay those that can.
            let fits = rows == 0 || rows + backlog <= chunk;
            rows += backlog;
            // Taking turns with a prompt of about the same length would make both end late.
            fits && 2 * backlog <= oldest
        });
        &later[..passing.count()]
    }

    /// Queues one step that takes tokens from `prompts` in order. Returns how many it took.
    fn queue_chunk(&mut self, engine: &mut Engine, prompts: &[Prompt]) -> Result<usize> {
        let prompts = &prompts[..engine.layout().few(prompts.len())];
        let mut room =
            self.rows_for(prompts.iter().map(|x| x.1).sum::<usize>().min(self.chunk(engine)));
        let mut shares = Vec::new();
        for &(index, backlog) in prompts {
            let (job, count) = (&self.running[index], backlog.min(room));
            let start = engine.cache.len(job.sequence);
            if count > 0 && engine.cache.make_room(job.sequence, count) {
                let tokens = job.tokens[start..][..count].to_vec();
                shares.push(Share::new(job, start, tokens, usize::from(count == backlog)));
                room -= count;
            }
        }
        let rows = shares.iter().map(|share| share.tokens.len()).sum();
        if rows == 0 {
            return Ok(0);
        }
        shares.sort_by_key(|share| self.running.iter().position(|job| job.id == share.id));
        let bucket = self.bucket_for(rows, shares.iter().map(|share| share.wanted).sum());
        (self.has_prefilled, self.totals.prefill_tokens) =
            (true, self.totals.prefill_tokens + rows as u64);
        self.take_off(engine, bucket, shares, None).map(|()| rows)
    }

    /// Rather than leave much of a large bucket empty, it fills the one below.
    fn rows_for(&self, rows: usize) -> usize {
        let holding = self.bucket_for(rows, 0).rows;
        let below = self.buckets.iter().map(|bucket| bucket.rows).rfind(|&below| below < rows);
        let is_wasteful = !self.is_lone && holding - rows > (holding / 4).max(SHORT_CHUNK);
        below.filter(|_| is_wasteful).unwrap_or(rows)
    }

    fn bucket_for(&self, rows: usize, wanted: usize) -> Bucket {
        let holds = |bucket: &&Bucket| match bucket.output {
            Output::Token => bucket.rows >= rows && bucket.wanted >= wanted,
            Output::Nothing => bucket.rows >= rows && wanted == 0,
            _ => false,
        };
        let exact = Bucket::holding(rows, wanted, Output::Token);
        self.buckets.iter().find(holds).copied().unwrap_or(exact)
    }

    fn queue_decode(&mut self, engine: &mut Engine) -> Result<bool> {
        let is_ready = |index: &usize| {
            let job = &self.running[*index];
            backlog(engine, job) == 1 && job.left() > 0
        };
        let ready = (0..self.running.len()).filter(is_ready);
        let (mut known, mut unknown): (Vec<_>, Vec<_>) =
            ready.partition(|&index| self.running[index].pending == 0);
        let has_room = |engine: &mut Engine, index: usize| {
            engine.cache.make_room(self.running[index].sequence, 1)
        };
        if known.is_empty() {
            unknown.retain(|&index| has_room(engine, index));
            return self.queue_ahead(engine, &unknown);
        }
        // Those that are ready wait for the others, so that they all go on in one step.
        if self.flights.iter().any(|flight| flight.is_decode) {
            return Ok(false);
        }
        known.retain(|&index| has_room(engine, index));
        let mut shares = Vec::new();
        for &index in &known {
            let job = &self.running[index];
            let mut tokens = vec![job.tokens[job.tokens.len() - 1]];
            tokens.extend(draft(engine, job, known.len())?);
            let wanted = tokens.len();
            shares.push(Share::new(job, job.tokens.len() - 1, tokens, wanted));
        }
        self.queue_tokens(engine, shares, None)
    }

    /// Queues the step that follows the latest one, from tokens that the host has not seen.
    fn queue_ahead(&mut self, engine: &mut Engine, indices: &[usize]) -> Result<bool> {
        let Some(latest) = self.flights.back() else { return Ok(false) };
        let (source, count) = (latest.step.bucket(), indices.len());
        let jobs = || indices.iter().map(|&index| &self.running[index]);
        let givers = latest.shares.iter().filter(|share| share.wanted > 0).map(|share| share.id);
        let must_wait = |job: &Job| {
            let most = most_drafts(engine, job, count);
            let drafts = job.drafter.as_ref().is_some_and(|drafter| drafter.is_promising(most));
            job.pending > 1 || job.draws_on_host() || drafts
        };
        let fits = Bucket::holding(count, count, Output::Token).rows == source.wanted;
        if engine.host_rows.is_needed()
            || !fits
            || !givers.eq(jobs().map(|job| job.id))
            || jobs().any(must_wait)
        {
            return Ok(false);
        }
        let shares = jobs().map(|job| Share::new(job, job.tokens.len(), vec![0], 1)).collect();
        self.queue_tokens(engine, shares, Some(source))
    }

    fn queue_tokens(
        &mut self,
        engine: &mut Engine,
        shares: Vec<Share>,
        fed_by: Option<Bucket>,
    ) -> Result<bool> {
        let rows = shares.iter().map(|share| share.tokens.len()).sum();
        if rows == 0 {
            return Ok(false);
        }
        self.has_prefilled = false;
        self.take_off(engine, Bucket::holding(rows, rows, Output::Token), shares, fed_by)
            .map(|()| true)
    }
}

/// For one of `company` requests that share a step.
fn most_drafts(engine: &Engine, job: &Job, company: usize) -> usize {
    let share = (MAX_ROWS / company).saturating_sub(1);
    share.min(engine.layout().drafts.length).min(job.left().saturating_sub(1))
}

fn draft(engine: &mut Engine, job: &Job, company: usize) -> Result<Vec<u32>> {
    let (most, sequence) = (most_drafts(engine, job, company), job.sequence);
    let proposal = job.drafter.as_ref().map(|drafter| drafter.propose(&job.tokens, most));
    let drafts = match proposal {
        Some(Proposal::Tokens(tokens)) => tokens,
        Some(Proposal::Head(first, count))
            if engine.cache.take_pages(sequence, job.tokens.len() + count) =>
        {
            engine.chain_guesses(sequence, job.request.sampler, first, count)?
        }
        _ => Vec::new(),
    };
    let has_room = drafts.is_empty() || engine.cache.make_room_for_drafts(sequence, drafts.len());
    Ok(if has_room { drafts } else { Vec::new() })
}
