//! The replies to one request, as they come from the scheduler and through their parsers.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use strata_engine::Event;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;

use crate::serve::error::{ApiError, Result};
use crate::serve::generation::generator::{GenerationParams, Generator};
use crate::serve::generation::reader::{ReplyDelta, ReplyReader};
use crate::serve::generation::scheduler_thread::Submission;
use crate::serve::lease::Lease;
use crate::serve::monitor::Monitor;
use crate::serve::request::limits::MAX_UNREAD_TOKENS;

/// The token counts of one request, over all of its replies.
#[derive(Clone, Copy, Default)]
pub struct TokenUsage {
    pub prompt: usize,
    /// The part of `prompt` that was in the KV cache.
    pub reused: usize,
    pub generated: usize,
}

/// The replies to one request, while they are generated. Dropping it, as a client's disconnect
/// does, cancels those that are still running.
pub struct Replies {
    pub usage: TokenUsage,
    readers: Vec<ReplyReader>,
    choices_per_prompt: usize,
    unfinished: usize,
    events: UnboundedReceiver<(usize, Event)>,
    accepted: Option<oneshot::Receiver<crate::Result<()>>>,
    /// The time at which the request arrived, until its first token has come.
    waiting_since: Option<Instant>,
    monitor: Arc<Monitor>,
    _lease: Lease,
}

impl Replies {
    /// Submits the replies that `params` asks for to the scheduler.
    pub fn start(
        generator: &Generator,
        params: &GenerationParams,
        lease: Lease,
        monitor: Arc<Monitor>,
        arrived: Instant,
    ) -> Self {
        let count = params.replies();
        let (requests, readers) =
            (0..count).map(|index| generator.engine_request(params, index)).unzip();
        let (sender, events) = unbounded_channel();
        let (acceptance, accepted) = oneshot::channel();
        generator.scheduler_thread.send(Submission {
            requests,
            accepted: acceptance,
            events: sender,
        });
        Self {
            usage: TokenUsage {
                prompt: params.prompts.iter().map(Vec::len).sum(),
                ..TokenUsage::default()
            },
            readers,
            choices_per_prompt: params.choices_per_prompt,
            unfinished: count,
            events,
            accepted: Some(accepted),
            waiting_since: Some(arrived),
            monitor,
            _lease: lease,
        }
    }

    /// Waits until the scheduler has checked the requests, which is before it starts on them.
    pub async fn accepted(&mut self) -> Result<()> {
        let Some(acceptance) = self.accepted.take() else { return Ok(()) };
        Ok(acceptance.await.map_err(|_| scheduler_stopped())??)
    }

    /// Waits for the next delta of any reply. Returns `None` once every reply has ended.
    pub async fn next(&mut self) -> Result<Option<ReplyDelta>> {
        if self.events.len() > MAX_UNREAD_TOKENS {
            let message = format!("the client is over {MAX_UNREAD_TOKENS} tokens behind the reply");
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        }
        while self.unfinished > 0 {
            let (index, event) = self.events.recv().await.ok_or_else(scheduler_stopped)?;
            let reader = &mut self.readers[index];
            let delta = match event {
                Event::Token(token) if !reader.is_cut() => {
                    if let Some(since) = self.waiting_since.take() {
                        self.monitor.record_first_token(since.elapsed());
                    }
                    let delta = reader.push(token);
                    self.usage.generated += delta.tokens.len();
                    delta
                }
                Event::Finished(summary) => {
                    self.unfinished -= 1;
                    if index.is_multiple_of(self.choices_per_prompt) {
                        self.usage.reused += summary.timings.reused_tokens;
                    }
                    reader.finish(&summary)?
                }
                Event::Failed(error) => return Err(ApiError::from_engine(&error)),
                _ => continue,
            };
            return Ok(Some(ReplyDelta { index, ..delta }));
        }
        Ok(None)
    }

    /// Waits for all the replies, and returns each as one delta.
    pub async fn collect(&mut self) -> Result<Vec<ReplyDelta>> {
        let empty = |index| ReplyDelta { index, ..ReplyDelta::default() };
        let mut replies: Vec<_> = (0..self.readers.len()).map(empty).collect();
        while let Some(delta) = self.next().await? {
            let reply = &mut replies[delta.index];
            delta.parts.into_iter().for_each(|part| part.append_to(&mut reply.parts));
            reply.tokens.extend(delta.tokens);
            reply.reasoning_tokens += delta.reasoning_tokens;
            reply.logprobs.extend(delta.logprobs);
            reply.prompt_logprobs.extend(delta.prompt_logprobs);
            reply.timings = delta.timings;
            reply.end = delta.end;
            reply.found_loop = delta.found_loop;
        }
        Ok(replies)
    }
}

fn scheduler_stopped() -> ApiError {
    ApiError::internal("the scheduler has stopped")
}
