//! The replies to one request, as they come from the scheduler and through their parsers.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use strata_engine::{Event, Logprobs, Request, Sampled, Summary};
use strata_models::{Piece, ReplyParser};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::error::{Refusal, Result};
use super::job::{Generator, Job};
use super::limits::MAX_UNREAD_TOKENS;
use super::monitor::Monitor;
use super::worker::Submission;
use crate::{Cancel, Finish, Loop};

/// What has been added to one reply. A whole reply is the sum of these.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub pieces: Vec<Piece>,
    pub tokens: Vec<u32>,
    /// For each token but a stop token, if the request asked for them.
    pub scores: Vec<(u32, Logprobs)>,
    pub end: Option<End>,
    pub found_loop: Option<Loop>,
}

#[derive(Clone, PartialEq)]
pub enum End {
    StopToken,
    StopString(String),
    Calls,
    Length,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// The part of `prompt` that was in the cache.
    pub reused: usize,
    pub generated: usize,
}

/// Dropping it, as a client's disconnect does, cancels what is still running.
pub struct Replies {
    pub usage: Usage,
    choices: Vec<Choice>,
    copies: usize,
    unfinished: usize,
    events: UnboundedReceiver<(usize, Event)>,
    accepted: Option<oneshot::Receiver<crate::Result<()>>>,
    /// Until the first token.
    waiting_since: Option<Instant>,
    monitor: Arc<Monitor>,
    _permits: OwnedSemaphorePermit,
}

impl Replies {
    /// Hands a job to the scheduler.
    pub fn start(
        generator: &Generator,
        job: &Job,
        permits: OwnedSemaphorePermit,
        monitor: Arc<Monitor>,
        arrived: Instant,
    ) -> Self {
        let count = job.replies();
        let (requests, choices) = (0..count).map(|index| generator.request(job, index)).unzip();
        let ((sender, events), (verdict, accepted)) = (unbounded_channel(), oneshot::channel());
        generator.worker.send(Submission { requests, accepted: verdict, events: sender });
        Self {
            usage: Usage { prompt: job.prompts.iter().map(Vec::len).sum(), ..Usage::default() },
            choices,
            copies: job.copies,
            unfinished: count,
            events,
            accepted: Some(accepted),
            waiting_since: Some(arrived),
            monitor,
            _permits: permits,
        }
    }

    /// Waits until the scheduler has checked the requests, which is before it starts on them.
    pub async fn accepted(&mut self) -> Result<()> {
        let Some(verdict) = self.accepted.take() else { return Ok(()) };
        Ok(verdict.await.map_err(|_| scheduler_stopped())??)
    }

    /// `None` once every reply has ended.
    pub async fn next(&mut self) -> Result<Option<Delta>> {
        if self.events.len() > MAX_UNREAD_TOKENS {
            let message = format!("the client is over {MAX_UNREAD_TOKENS} tokens behind the reply");
            return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, message));
        }
        while self.unfinished > 0 {
            let (index, event) = self.events.recv().await.ok_or_else(scheduler_stopped)?;
            let choice = &mut self.choices[index];
            let delta = match event {
                Event::Token(token) if choice.cut.is_none() => {
                    if let Some(since) = self.waiting_since.take() {
                        self.monitor.note_first_token(since.elapsed());
                    }
                    self.usage.generated += 1;
                    choice.push(token)
                }
                Event::Finished(summary) => {
                    self.unfinished -= 1;
                    if index.is_multiple_of(self.copies) {
                        self.usage.reused += summary.timings.reused_tokens;
                    }
                    choice.finish(&summary)?
                }
                Event::Failed(error) => return Err(Refusal::of(&error)),
                _ => continue,
            };
            return Ok(Some(Delta { index, ..delta }));
        }
        Ok(None)
    }

    /// Each reply in full.
    pub async fn whole(&mut self) -> Result<Vec<Delta>> {
        let empty = |index| Delta { index, ..Delta::default() };
        let mut replies: Vec<_> = (0..self.choices.len()).map(empty).collect();
        while let Some(delta) = self.next().await? {
            let reply = &mut replies[delta.index];
            delta.pieces.into_iter().for_each(|piece| piece.append_to(&mut reply.pieces));
            reply.tokens.extend(delta.tokens);
            reply.scores.extend(delta.scores);
            (reply.end, reply.found_loop) = (delta.end, delta.found_loop);
        }
        Ok(replies)
    }
}

fn scheduler_stopped() -> Refusal {
    Refusal::internal("the scheduler has stopped")
}

/// The reader of one reply.
pub struct Choice {
    /// `None` for a model with no tokenizer.
    parser: Option<ReplyParser>,
    stop_tokens: Vec<u32>,
    cancel: Cancel,
    single_call: bool,
    has_calls: bool,
    /// Why we ended the reply, before the model did.
    cut: Option<End>,
}

impl Choice {
    pub fn new(request: &Request, parser: Option<ReplyParser>, single_call: bool) -> Self {
        let (stop_tokens, cancel) = (request.stop_tokens.clone(), request.cancel.clone());
        Self { parser, stop_tokens, cancel, single_call, has_calls: false, cut: None }
    }

    fn push(&mut self, token: Sampled) -> Delta {
        let mut delta = Delta { tokens: vec![token.id], ..Delta::default() };
        if !self.stop_tokens.contains(&token.id) {
            delta.scores.extend(token.logprobs.map(|logprobs| (token.id, logprobs)));
            delta.pieces = self.parsed(|parser| parser.push(token.id));
        }
        delta
    }

    fn finish(&mut self, summary: &Summary) -> Result<Delta> {
        let pieces = match (&self.cut, summary.finish) {
            (Some(_), _) => Vec::new(),
            (None, Finish::Stop) => self.parsed(ReplyParser::finish),
            (None, _) => self.parsed(ReplyParser::finish_cut),
        };
        let end = match (self.cut.clone(), summary.finish) {
            (Some(End::StopString(_)), _) | (None, Finish::Stop) if self.has_calls => End::Calls,
            (Some(end), _) => end,
            (None, Finish::Stop) => End::StopToken,
            (None, Finish::Length | Finish::Loop) => End::Length,
            (None, other) => return Err(Refusal::internal(format!("the reply {}", other.name()))),
        };
        let (timings, tokens) = (summary.timings, summary.new_tokens);
        tracing::info!(
            "prefill {} tokens at {:.1} tok/s, {} reused; {tokens} new at {:.1} tok/s, {} of {} \
             drafts accepted",
            timings.prefill_tokens,
            timings.prefill_rate(),
            timings.reused_tokens,
            timings.decode_rate(),
            timings.accepted_tokens,
            timings.drafted_tokens,
        );
        Ok(Delta { pieces, end: Some(end), found_loop: summary.found_loop, ..Delta::default() })
    }

    fn parsed(&mut self, read: impl FnOnce(&mut ReplyParser) -> Vec<Piece>) -> Vec<Piece> {
        let Some(parser) = &mut self.parser else { return Vec::new() };
        let mut pieces = read(parser);
        self.cut = parser.stopped_by().map(|string| End::StopString(string.into()));
        let is_extra = |piece: &Piece| {
            let is_call = matches!(piece, Piece::Call(_));
            is_call && std::mem::replace(&mut self.has_calls, true) && self.single_call
        };
        if let Some(extra) = pieces.iter().position(is_extra) {
            pieces.truncate(extra);
            self.cut = Some(End::Calls);
        }
        if self.cut.is_some() {
            self.cancel.cancel();
        }
        pieces
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}
