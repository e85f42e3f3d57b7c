//! Penalties for tokens that have already appeared.

use std::collections::HashMap;

/// Penalties that make repeated tokens less likely. The repetition penalty is defined as in
/// transformers, and the other two as in OpenAI's API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides the positive logit, or multiplies the negative one, of each token in the prompt
    /// or the output.
    pub repetition: f32,
    /// Subtracted from the logit of each token in the output.
    pub presence: f32,
    /// Subtracted once for each time that a token is in the output.
    pub frequency: f32,
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };
}

/// A request's penalties, with the counts of its tokens so far.
pub(crate) struct PenaltyState {
    penalties: Penalties,
    /// For each token of the sequence, how often it is in the output.
    counts: HashMap<u32, u32>,
}

impl PenaltyState {
    pub fn new(penalties: Penalties, prompt: &[u32]) -> Self {
        Self { penalties, counts: prompt.iter().map(|&token| (token, 0)).collect() }
    }

    /// Counts a token of the output.
    pub fn push(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
    }

    pub fn apply(&self, logits: &mut [f32]) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition };
            *logit -= count as f32 * frequency + count.min(1) as f32 * presence;
        }
    }
}
