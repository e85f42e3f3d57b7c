//! A step from when it is queued until its tokens are given out.

use std::sync::Arc;

use strata_core::decoder::LOGITS;

use super::batch::Batch;
use super::job::Job;
use super::{Event, Finish, RequestId};
use crate::executor::head::{HIDDEN, SAMPLED};
use crate::speculative::HeadPart;
use crate::{Bucket, Engine, Later, Part, Queued, Result};

pub(super) struct Flight {
    pub step: Queued,
    pub shares: Vec<Share>,
    pub is_decode: bool,
    /// Whether nothing may be queued after it until the host has seen it.
    pub is_decisive: bool,
    drawn: Later<Vec<u32>>,
    hidden: Option<Later<Vec<f32>>>,
}

/// One request's rows in a step.
pub(super) struct Share {
    pub id: RequestId,
    /// The position of the first.
    start: usize,
    pub tokens: Vec<u32>,
    /// If more than one give a token, all do, and all tokens but the first are drafts.
    pub wanted: usize,
    logits: Option<Later<Vec<f32>>>,
}

/// What has become of a share.
struct Landed {
    /// Of its request, among those that run.
    index: usize,
    start: usize,
    /// Its first row in the step.
    row: usize,
    /// How many of its rows stay in the cache.
    kept: usize,
    end: Option<Result<Finish>>,
}

impl Share {
    pub fn new(job: &Job, start: usize, tokens: Vec<u32>, wanted: usize) -> Self {
        Self { id: job.id, start, tokens, wanted, logits: None }
    }
}

impl Batch {
    /// `shares` are in the order of the requests that run.
    pub(super) fn take_off(
        &mut self,
        engine: &mut Engine,
        bucket: Bucket,
        mut shares: Vec<Share>,
        fed_by: Option<Bucket>,
    ) -> Result<()> {
        let has_share = |job: &&mut Job| shares.iter().any(|share| share.id == job.id);
        let jobs = Vec::from_iter(self.running.iter_mut().filter(has_share));
        let parts = jobs.iter().zip(&shares).map(|(job, share)| Part {
            sequence: job.sequence,
            tokens: &share.tokens,
            wanted: share.wanted,
            sampler: job.request.sampler,
        });
        let step = engine.queue(bucket, &Vec::from_iter(parts), fed_by)?;
        let (drawn, mut first, mut feeds_head) = (engine.ids_later(&step, SAMPLED)?, 0, false);
        for (job, share) in jobs.into_iter().zip(&mut shares) {
            let rows = first..first + share.wanted;
            first = rows.end;
            job.pending += usize::from(share.wanted > 0);
            feeds_head |= job.drafter.is_some() && engine.layout().drafts.head.is_some();
            if share.wanted > 0 && job.needs_logits() {
                share.logits = Some(engine.rows_later(&step, LOGITS, rows)?);
            }
        }
        let rows = shares.iter().map(|share| share.tokens.len()).sum();
        let hidden = feeds_head.then(|| engine.rows_later(&step, HIDDEN, 0..rows)).transpose()?;
        let is_decisive = feeds_head || shares.iter().any(|share| share.wanted > 1);
        let is_decode = !self.has_prefilled;
        self.flights.push_back(Flight { step, shares, is_decode, is_decisive, drawn, hidden });
        self.totals.steps += 1;
        Ok(())
    }

    pub(super) fn land(&mut self, engine: &mut Engine, flight: Flight) -> Result<()> {
        let Flight { step, shares, drawn, hidden, .. } = flight;
        let is_waiting = |job: &&mut Job| shares.iter().any(|x| x.id == job.id && x.wanted > 0);
        self.running.iter_mut().filter(is_waiting).for_each(Job::prepare_mask);
        let drawn = drawn.wait()?;
        let (mut landed, mut row, mut first) = (Vec::new(), 0, 0);
        for share in shares {
            let (start, rows, own) =
                (share.start, share.tokens.len(), &drawn[first..][..share.wanted]);
            // A request that has ended since is no longer among them.
            if let Some(index) = self.running.iter().position(|job| job.id == share.id) {
                let (kept, end) = self.give(engine, index, share, own)?;
                landed.push(Landed { index, start, row, kept, end });
            }
            (row, first) = (row + rows, first + own.len());
        }
        if let Some(hidden) = hidden {
            self.feed_head(engine, step.bucket(), &landed, &hidden.wait()?)?;
        }
        for Landed { index, end, .. } in landed.into_iter().rev() {
            if let Some(how) = end {
                self.end(engine, index, how.map_err(Arc::new));
            }
        }
        Ok(())
    }

    /// Gives out a share's tokens, up to the first that its drafts did not foresee. It gives how
    /// many of its rows stand, and how its request has ended, if it has.
    fn give(
        &mut self,
        engine: &mut Engine,
        index: usize,
        share: Share,
        drawn: &[u32],
    ) -> Result<(usize, Option<Result<Finish>>)> {
        let (job, rows) = (&mut self.running[index], share.tokens.len());
        if drawn.is_empty() {
            // One that was preempted runs tokens that it has long since reported.
            let reused = job.timings.reused_tokens;
            if job.new_tokens() == 0 && share.start >= reused {
                let (done, total) = (share.start + rows - reused, job.tokens.len() - reused);
                self.events.push((job.id, Event::Prefill { done, total }));
            }
            return Ok((rows, None));
        }
        job.pending -= 1;
        let logits = share.logits.map(Later::wait).transpose()?.unwrap_or_default();
        let (drafts, mut logits) =
            (&share.tokens[rows + 1 - drawn.len()..], logits.chunks(engine.logits_len()));
        let mut accepted = 0;
        let end = loop {
            let sampled = match job.take(drawn[accepted], logits.next().unwrap_or_default()) {
                Ok(sampled) => sampled,
                Err(error) => break Some(Err(error)),
            };
            let (is_foreseen, finish) = (drafts.get(accepted) == Some(&sampled.id), job.finish());
            engine.cache.learn(job.sequence, sampled.id);
            self.events.push((job.id, Event::Token(sampled)));
            self.totals.generated_tokens += 1;
            accepted += usize::from(is_foreseen);
            if finish.is_some() || !is_foreseen {
                break finish.map(Ok);
            }
        };
        let kept = rows - drafts.len() + accepted;
        if !drafts.is_empty() {
            job.note_check(share.start + 1, drafts.len(), accepted);
            engine.cache.commit(job.sequence, share.start, share.start + kept)?;
        }
        Ok((kept, end))
    }

    /// Brings the draft head up to the positions that a step has added, and takes its guesses.
    fn feed_head(
        &mut self,
        engine: &mut Engine,
        bucket: Bucket,
        landed: &[Landed],
        hidden: &[f32],
    ) -> Result<()> {
        let width = engine.layout().drafts.head.unwrap_or_default();
        let (mut parts, mut guessing) = (Vec::new(), Vec::new());
        for &Landed { index, start, row, kept, ref end } in landed {
            let job = &self.running[index];
            let tokens = &job.tokens[start + 1..job.tokens.len().min(start + 1 + kept)];
            let guesses = end.is_none()
                && start + 1 + kept == job.tokens.len()
                && self.running.len() <= engine.layout().few(usize::MAX);
            guessing.extend(guesses.then_some(index));
            parts.push(HeadPart {
                sequence: job.sequence,
                start,
                tokens,
                hidden: &hidden[row * width..][..tokens.len() * width],
                sampler: guesses.then_some(job.request.sampler),
            });
        }
        if parts.iter().all(|part| part.tokens.is_empty()) {
            return Ok(());
        }
        for (index, guess) in guessing.into_iter().zip(engine.run_head(bucket.rows, &parts)?) {
            if let Some(drafter) = &mut self.running[index].drafter {
                drafter.guess = guess;
            }
        }
        Ok(())
    }
}
