//! DRY ("don't repeat yourself"): a penalty for a token that would extend a repeated run of tokens.

use std::collections::HashMap;

use strata_models::{Checkpoint, GenerateSettings, Tokenizer};

const USUAL_BASE: f32 = 1.75;
const USUAL_ALLOWED_LENGTH: usize = 2;
const USUAL_WINDOW: i32 = 64;
const USUAL_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
/// The penalty stays finite, so that a grammar can still force the token.
const MAX_PENALTY: f32 = 1e30;

/// The settings of DRY, which mean what they do in llama.cpp.
///
/// If the latest `len` tokens have come before, the token that followed them then loses
/// `multiplier * base ^ (len - allowed_length)` of its logit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dry {
    pub multiplier: f32,
    pub base: f32,
    /// Shorter repeats are not penalized.
    pub allowed_length: usize,
    /// How many of the latest tokens are searched, those of the prompt included.
    pub window: usize,
    /// A repeat starts after the last of these texts, and a token that has one is not penalized.
    pub breakers: Vec<String>,
    tokenizer: Option<Tokenizer>,
}

impl Dry {
    /// Returns the penalty that `settings` ask for, if they do.
    pub(crate) fn from_settings(settings: &GenerateSettings, model: &Checkpoint) -> Option<Self> {
        let window = settings.dry_penalty_last_n.unwrap_or(USUAL_WINDOW);
        let usual_breakers = || USUAL_BREAKERS.map(String::from).into();
        Some(Self {
            multiplier: settings.dry_multiplier.filter(|&multiplier| multiplier != 0.0)?,
            base: settings.dry_base.unwrap_or(USUAL_BASE),
            allowed_length: settings.dry_allowed_length.unwrap_or(USUAL_ALLOWED_LENGTH),
            window: window.try_into().unwrap_or(usize::MAX),
            breakers: settings.dry_sequence_breakers.clone().unwrap_or_else(usual_breakers),
            tokenizer: model.tokenizer().cloned(),
        })
    }

    /// Returns whether a breaker ends within the last of `tokens`. It may start in an earlier one.
    fn ends_in_breaker(&self, tokens: &[u32]) -> bool {
        let Some((tokenizer, &last)) = self.tokenizer.as_ref().zip(tokens.last()) else {
            return false;
        };
        let backwards =
            || tokens.iter().rev().flat_map(|&id| tokenizer.token_bytes(id).iter().rev());
        (0..tokenizer.token_bytes(last).len()).any(|after| {
            self.breakers.iter().filter(|breaker| !breaker.is_empty()).any(|breaker| {
                backwards().skip(after).take(breaker.len()).eq(breaker.as_bytes().iter().rev())
            })
        })
    }
}

/// A request's DRY penalty, with the place of its last breaker.
pub(crate) struct DryState {
    dry: Dry,
    /// The number of tokens after the last breaker, which is the longest that a repeat can be.
    unbroken: usize,
}

impl DryState {
    pub fn new(dry: Dry, prompt: &[u32]) -> Self {
        let ends = (1..=prompt.len()).rev().take(dry.window);
        let unbroken = ends.take_while(|&end| !dry.ends_in_breaker(&prompt[..end])).count();
        Self { dry, unbroken }
    }

    /// Takes note of the last of `tokens`, which is new.
    pub fn push(&mut self, tokens: &[u32]) {
        self.unbroken = if self.dry.ends_in_breaker(tokens) { 0 } else { self.unbroken + 1 };
    }

    /// Returns the tokens that would extend a repeat at the end of `tokens`, each with what is added
    /// to its logit.
    pub fn offsets(&self, tokens: &[u32]) -> Vec<(u32, f32)> {
        let Dry { multiplier, base, allowed_length, window, .. } = self.dry;
        if self.unbroken < allowed_length {
            return Vec::new();
        }
        let backwards = Vec::from_iter(tokens.iter().rev().take(window).copied());
        let mut longest = HashMap::new();
        for (shift, len) in shifted_matches(&backwards).into_iter().enumerate().skip(1) {
            if let Some(excess) = len.min(self.unbroken).checked_sub(allowed_length) {
                let known = longest.entry(backwards[shift - 1]).or_insert(excess);
                *known = excess.max(*known);
            }
        }
        let penalty = |excess: usize| (multiplier * base.powi(excess as i32)).min(MAX_PENALTY);
        let penalized = longest.into_iter().filter(|x| !self.dry.ends_in_breaker(&[x.0]));
        penalized.map(|(token, excess)| (token, -penalty(excess))).collect()
    }
}

/// Returns, for each shift above 0, how many leading tokens `tokens[shift..]` shares with `tokens`.
/// This is the Z algorithm, which takes linear time even in a loop.
fn shifted_matches(tokens: &[u32]) -> Vec<usize> {
    let mut lens = vec![0; tokens.len()];
    // The match that reaches furthest so far.
    let mut known = 0..0;
    for shift in 1..tokens.len() {
        let mut len =
            if shift < known.end { lens[shift - known.start].min(known.end - shift) } else { 0 };
        while tokens.get(shift + len) == Some(&tokens[len]) {
            len += 1;
        }
        lens[shift] = len;
        if shift + len > known.end {
            known = shift..shift + len;
        }
    }
    lens
}
