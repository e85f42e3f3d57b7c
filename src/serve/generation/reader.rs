//! Turns the tokens of one reply into deltas, and decides why the reply has finished.

use strata_engine::{Logprobs, Request, Sampled, Summary};
use strata_models::{ReplyParser, ReplyPart};

use crate::serve::error::{ApiError, Result};
use crate::serve::generation::line_limits::LineLimits;
use crate::{Cancel, Finish, Loop, Timings};

/// What has been added to one reply. A whole reply is the sum of these.
#[derive(Default)]
pub struct ReplyDelta {
    pub index: usize,
    pub parts: Vec<ReplyPart>,
    pub tokens: Vec<u32>,
    /// How many tokens, here or earlier, have turned out to be reasoning.
    pub reasoning_tokens: usize,
    /// For each token, if the request asked for them. A stop token has one only after a prompt that
    /// was scored.
    pub logprobs: Vec<(u32, Logprobs)>,
    /// The prompt's tokens, in the first delta of a request that scores them. Nothing predicts the
    /// first.
    pub prompt_logprobs: Vec<(u32, Option<Logprobs>)>,
    /// The counts and times of the whole reply, in its last delta.
    pub timings: Timings,
    pub end: Option<FinishReason>,
    pub found_loop: Option<Loop>,
}

/// The reason that a reply has ended, which each API has its own word for.
#[derive(Clone, PartialEq)]
pub enum FinishReason {
    StopToken,
    StopString(String),
    Calls,
    Length,
}

/// The parser and the stop conditions of one reply. Dropping it cancels the reply.
pub struct ReplyReader {
    /// `None` for a model with no tokenizer.
    parser: Option<ReplyParser>,
    stop_tokens: Vec<u32>,
    cancel: Cancel,
    single_call: bool,
    has_calls: bool,
    /// How many tokens have come since the parser last gave a part.
    held_tokens: usize,
    /// The prompt, if the request scores it.
    scored_prompt: Option<Vec<u32>>,
    /// Whether the request wants no tokens.
    is_prompt_only: bool,
    line_limits: LineLimits,
    /// Why we ended the reply, before the model did.
    cut: Option<FinishReason>,
}

impl ReplyReader {
    pub fn new(request: &Request, parser: Option<ReplyParser>, single_call: bool) -> Self {
        let stop_tokens = request.stop_tokens.clone();
        let cancel = request.cancel.clone();
        Self {
            parser,
            stop_tokens,
            cancel,
            single_call,
            has_calls: false,
            held_tokens: 0,
            scored_prompt: request.prompt_logprobs.map(|_| request.prompt.clone()),
            is_prompt_only: request.max_new == 0,
            line_limits: LineLimits::default(),
            cut: None,
        }
    }

    pub fn with_line_limits(mut self, line_limits: LineLimits) -> Self {
        self.line_limits = line_limits;
        self
    }

    /// Returns whether the server has ended the reply, so that later tokens are dropped.
    pub fn is_cut(&self) -> bool {
        self.cut.is_some()
    }

    pub fn push(&mut self, token: Sampled) -> ReplyDelta {
        let mut delta = ReplyDelta::default();
        if let Some(prompt) = &mut self.scored_prompt {
            let entries = [None].into_iter().chain(token.prompt_logprobs.into_iter().map(Some));
            delta.prompt_logprobs = prompt.drain(..).zip(entries).collect();
        }
        if self.is_prompt_only {
            self.cut = Some(FinishReason::Length);
            return delta;
        }
        delta.tokens.push(token.id);
        let is_stop = self.stop_tokens.contains(&token.id);
        // An evaluation drops the last entry as the generated one, so even a stop token needs one.
        if !is_stop || self.scored_prompt.is_some() {
            delta.logprobs.extend(token.logprobs.map(|logprobs| (token.id, logprobs)));
        }
        if !is_stop {
            delta.parts = self.parsed(|parser| parser.push(token.id));
            self.held_tokens += 1;
            delta.reasoning_tokens = self.count_reasoning(&delta.parts);
        }
        delta
    }

    pub fn finish(&mut self, summary: &Summary) -> Result<ReplyDelta> {
        let parts = match (&self.cut, summary.finish) {
            (Some(_), _) => Vec::new(),
            (None, Finish::Stop) => self.parsed(ReplyParser::finish),
            (None, _) => self.parsed(ReplyParser::finish_cut),
        };
        let end = match (self.cut.clone(), summary.finish) {
            (Some(FinishReason::StopString(_)), _) | (None, Finish::Stop) if self.has_calls => {
                FinishReason::Calls
            }
            (Some(end), _) => end,
            (None, Finish::Stop) => FinishReason::StopToken,
            (None, Finish::Length | Finish::Loop) => FinishReason::Length,
            (None, other) => return Err(ApiError::internal(format!("the reply {}", other.name()))),
        };
        let timings = summary.timings;
        let tokens = summary.new_tokens;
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
        Ok(ReplyDelta {
            reasoning_tokens: self.count_reasoning(&parts),
            parts,
            end: Some(end),
            timings,
            found_loop: summary.found_loop,
            ..ReplyDelta::default()
        })
    }

    /// Returns how many tokens were reasoning. Held tokens count with the part that follows them.
    fn count_reasoning(&mut self, parts: &[ReplyPart]) -> usize {
        let Some(first) = parts.first() else { return 0 };
        let tokens = std::mem::take(&mut self.held_tokens);
        if matches!(first, ReplyPart::Reasoning(_)) { tokens } else { 0 }
    }

    /// Runs `read` on the parser, and ends the reply at a stop string, a call too many, or a line
    /// past its limits.
    fn parsed(&mut self, read: impl FnOnce(&mut ReplyParser) -> Vec<ReplyPart>) -> Vec<ReplyPart> {
        let Some(parser) = &mut self.parser else { return Vec::new() };
        let mut parts = read(parser);
        self.cut = parser.stopped_by().map(|string| FinishReason::StopString(string.into()));
        let is_extra = |part: &ReplyPart| {
            let is_call = matches!(part, ReplyPart::Call(_));
            is_call && std::mem::replace(&mut self.has_calls, true) && self.single_call
        };
        if let Some(extra) = parts.iter().position(is_extra) {
            parts.truncate(extra);
            self.cut = Some(FinishReason::Calls);
        }
        if let [ReplyPart::Text(text)] = &mut parts[..]
            && let Some(len) = self.line_limits.end_in(text)
        {
            text.truncate(len);
            self.cut = Some(FinishReason::Length);
        }
        if self.cut.is_some() {
            self.cancel.cancel();
        }
        parts
    }
}

impl Drop for ReplyReader {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}
