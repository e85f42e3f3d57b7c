//! The sizes at which a model is planned. A step runs in the smallest bucket that holds it.

use strata_core::Sizes;
use strata_core::decoder::{LOGITS, SEQUENCES, TOKENS, WANTED};

use crate::executor::head::{DONE, DRAFT_DONE, DRAFT_HIDDEN, DRAFT_ROWS, DRAFTED, SAMPLED};

/// Bucket sizes double up to this many rows, and are its multiples from there on.
const STRIDE: usize = 128;
const MAX_RECORDED_ROWS: usize = 8;
/// A prompt's programs of more rows than this are dropped when a later prompt needs others.
pub(crate) const MAX_KEPT_ROWS: usize = 128;

/// What a step computes for each row whose output is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Output {
    /// The step only fills the KV cache.
    Nothing,
    Logits,
    /// Logits, and a token sampled from them.
    Token,
    /// The step runs the MTP head in place of the model.
    Draft,
    /// The step only fills the MTP head's layer of the KV cache.
    DraftCache,
}

impl Output {
    /// Returns the names of the graph outputs that it needs.
    pub(crate) fn names(self) -> Vec<&'static str> {
        match self {
            Self::Nothing => vec![DONE],
            Self::Logits => vec![DONE, LOGITS],
            Self::Token => vec![DONE, LOGITS, SAMPLED],
            Self::Draft => vec![DRAFTED, DRAFT_HIDDEN],
            Self::DraftCache => vec![DRAFT_DONE],
        }
    }

    pub(crate) fn is_of_mtp_head(self) -> bool {
        matches!(self, Self::Draft | Self::DraftCache)
    }
}

/// The padded size and the outputs of a step, which identify one program. Larger buckets sort
/// later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Bucket {
    /// The most tokens in the step.
    pub rows: usize,
    /// The most rows that give an output.
    pub wanted: usize,
    pub output: Output,
}

impl Bucket {
    /// Returns the bucket for `rows` tokens, of which `wanted` give an output.
    pub fn holding(rows: usize, wanted: usize, output: Output) -> Self {
        let output = if wanted == 0 { Output::Nothing } else { output };
        let wanted = if output == Output::Nothing { 1 } else { round_up(wanted) };
        Self { rows: round_up(rows), wanted, output }
    }

    /// Returns the bucket for the last `rows` tokens of one prompt.
    pub(crate) fn ending_prompt(rows: usize) -> Self {
        Self::holding(rows, 1, Output::Token)
    }

    /// Returns whether graph mode records it, given [`crate::Config::recorded_rows`].
    pub(crate) fn is_recorded(self, most_rows: Option<usize>) -> bool {
        most_rows.map_or(self.is_worth_recording(), |rows| self.rows <= rows)
    }

    /// Returns the values of the graph's named sizes in this bucket.
    pub fn sizes(self, sequences: usize) -> Sizes {
        let sizes = Sizes::new().with(TOKENS, self.rows).with(WANTED, self.wanted);
        let draft_rows = if self.output.is_of_mtp_head() { self.rows } else { 1 };
        sizes.with(SEQUENCES, sequences).with(DRAFT_ROWS, draft_rows)
    }

    /// Returns true for decode steps and other small ones. A chunk of a prompt takes far longer to
    /// run than to launch, so it gains nothing from a recording.
    pub fn is_worth_recording(self) -> bool {
        self.rows <= MAX_RECORDED_ROWS || (self.wanted == self.rows && self.output == Output::Token)
    }
}

fn round_up(rows: usize) -> usize {
    if rows <= STRIDE { rows.next_power_of_two() } else { rows.next_multiple_of(STRIDE) }
}

/// Returns the most rows, up to `limit`, whose bucket `fits`. The result is at least 1.
pub(crate) fn most_rows(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut rows = limit;
    while rows > 1 && !fits(round_up(rows)) {
        let bucket = round_up(rows);
        rows = if bucket > STRIDE { bucket - STRIDE } else { bucket / 2 };
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_double_and_then_step() {
        let rows = [1, 2, 3, 9, 64, 65, 128, 129, 2047];
        assert_eq!(rows.map(round_up), [1, 2, 4, 16, 64, 128, 128, 256, 2048]);
    }

    #[test]
    fn a_chunk_shrinks_to_a_bucket_that_fits() {
        let fitting = [0, 5, 100, 700, 5000].map(|room| most_rows(2000, |rows| rows <= room));
        assert_eq!(fitting, [1, 4, 64, 640, 2000]);
    }
}
