//! Penalties for tokens that have already appeared.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use strata_core::sampling::Edit;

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
    /// If set, all three count just this many of the latest tokens, whether those are in the prompt
    /// or the output. This is llama.cpp's `repeat_last_n`.
    pub window: Option<usize>,
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0, window: None };

    /// Returns whether they can change a logit.
    pub fn have_effect(self) -> bool {
        self.window != Some(0) && Self { window: None, ..self } != Self::NONE
    }
}

/// A request's penalties, with the counts of its tokens so far.
pub(crate) struct PenaltyState {
    penalties: Penalties,
    /// For each token that is penalized, how often it is in the window, or else in the output.
    counts: HashMap<u32, u32>,
}

impl PenaltyState {
    pub fn new(penalties: Penalties, prompt: &[u32]) -> Self {
        let mut counts = HashMap::new();
        for &token in prompt.iter().rev().take(penalties.window.unwrap_or(usize::MAX)) {
            *counts.entry(token).or_default() += u32::from(penalties.window.is_some());
        }
        Self { penalties, counts }
    }

    /// Counts the last of `tokens`, which is new, and forgets the one that leaves the window.
    pub fn push(&mut self, tokens: &[u32]) {
        let Some(&new) = tokens.last() else { return };
        *self.counts.entry(new).or_default() += 1;
        let old = self.penalties.window.and_then(|window| tokens.iter().nth_back(window));
        if let Some(&old) = old
            && let Entry::Occupied(mut count) = self.counts.entry(old)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// Returns the edit of each token that is penalized.
    pub fn edits(&self) -> impl Iterator<Item = Edit> {
        let Penalties { repetition, presence, frequency, .. } = self.penalties;
        let edits = self.counts.iter().map(move |(&id, &count)| Edit {
            id,
            is_repeated: repetition != 1.0,
            offset: -(count as f32 * frequency + count.min(1) as f32 * presence),
        });
        edits.filter(|edit| edit.is_repeated || edit.offset != 0.0)
    }
}
