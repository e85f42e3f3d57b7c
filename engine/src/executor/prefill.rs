//! Runs prompts through the model in chunks.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use crate::{Bucket, Engine, Output, QueuedStep, Result, StepPart};

/// Returns the bucket of each of `steps`.
pub(crate) fn buckets(steps: &[Vec<StepPart>], output: Output) -> Vec<Bucket> {
    steps.iter().map(|parts| Bucket::of(parts, output)).collect()
}

impl Engine {
    /// Cuts parts into steps of at most a chunk. Each part follows `depth` tokens of its sequence.
    pub(crate) fn chunks<'a>(
        &self,
        parts: &[StepPart<'a>],
        depth: usize,
    ) -> Vec<Vec<StepPart<'a>>> {
        self.chunks_of(self.chunk(), parts, depth)
    }

    /// Cuts parts into steps of up to `rows` tokens, and fewer where [`Self::chunk_at`] says so. A
    /// step may hold the end of one part and the start of the next.
    pub(crate) fn chunks_of<'a>(
        &self,
        rows: usize,
        parts: &[StepPart<'a>],
        depth: usize,
    ) -> Vec<Vec<StepPart<'a>>> {
        let mut steps = Vec::new();
        let mut room = 0;
        for part in parts {
            let mut rest = part.tokens;
            while !rest.is_empty() {
                if room == 0 {
                    steps.push(Vec::new());
                    room = rows.min(self.chunk_at(depth + part.tokens.len() - rest.len()));
                }
                let tokens;
                (tokens, rest) = rest.split_at(room.min(rest.len()));
                room -= tokens.len();
                let wanted = part.wanted.saturating_sub(rest.len()).min(tokens.len());
                steps
                    .last_mut()
                    .into_iter()
                    .for_each(|step| step.push(StepPart { tokens, wanted, ..*part }));
            }
        }
        steps
    }

    /// Queues `steps` in order, and tells `progress` how many tokens are done. Returns the last
    /// step, which may still be running, or `None` if `progress` broke off.
    pub(crate) fn prefill(
        &mut self,
        steps: &[Vec<StepPart>],
        output: Output,
        progress: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Option<QueuedStep>> {
        let Some((last, earlier)) = steps.split_last() else { return Ok(None) };
        let mut running = VecDeque::new();
        let mut queued = 0;
        if progress(0).is_break() {
            return Ok(None);
        }
        for parts in earlier {
            let step = self.step(parts, output)?;
            queued += parts.iter().map(|part| part.tokens.len()).sum::<usize>();
            running.push_back((self.end_later(&step)?, queued));
            for (end, done) in running.drain(..running.len().saturating_sub(self.look_ahead())) {
                end.wait()?;
                if progress(done).is_break() {
                    return Ok(None);
                }
            }
        }
        let step = self.step(last, output)?;
        running.into_iter().try_for_each(|(end, _)| end.wait())?;
        Ok(Some(step))
    }
}
