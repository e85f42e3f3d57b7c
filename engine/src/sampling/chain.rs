//! llama.cpp's chain of samplers: more filters than the device has, in any order.

use strata_core::sampling::{Sampling, random_bits};

use super::logits::{at_least, highest, top_k};
use super::sampler::{Sampler, candidates, sample};

/// The settings that sample from the logits as they are.
const UNFILTERED: Sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

/// One link of a [`SamplerChain`]. Those without values take them from the request's [`Sampler`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum SamplerStage {
    /// Divides the logits by the temperature. That moves by up to `range` either way: down where
    /// the model is sure, and up where it is not.
    Temperature {
        range: f32,
        exponent: f32,
    },
    TopK,
    TopP,
    MinP,
    /// Keeps the tokens whose surprise is nearest the entropy, until they hold this probability.
    Typical(f32),
    /// Keeps the logits within this many standard deviations of the highest.
    TopNSigma(f32),
    /// "Exclude top choices": with this probability, drops each token whose own probability
    /// reaches `threshold`, except the least likely of them.
    Xtc {
        probability: f32,
        threshold: f32,
    },
}

/// The stages that the logits pass before a token is drawn, in place of the usual order.
#[derive(Clone, Debug)]
pub struct SamplerChain {
    pub stages: Vec<SamplerStage>,
    /// The fewest tokens that top-p, min-p, typical sampling and XTC leave.
    pub min_keep: usize,
}

impl SamplerChain {
    /// Samples as [`sample`] does, with the same noise. A temperature of 0 skips every stage.
    pub(crate) fn sample(
        &self,
        logits: &mut [f32],
        sampler: Sampler,
        position: u32,
    ) -> Option<u32> {
        if sampler.sampling.temperature <= 0.0 {
            return sample(logits, sampler, position);
        }
        let (_, key) = Sampling::from_words(&sampler.sampling.words(sampler.seed, position));
        // No token has this id, so the number is independent of the noise that picks one.
        let chance = f64::from(random_bits(key, u32::MAX)) / 2_f64.powi(32);
        for &stage in &self.stages {
            self.apply(stage, logits, sampler.sampling, chance);
        }
        sample(logits, Sampler { sampling: UNFILTERED, ..sampler }, position)
    }

    /// Runs one stage. A token that is dropped gets a logit of minus infinity.
    fn apply(&self, stage: SamplerStage, logits: &mut [f32], sampling: Sampling, chance: f64) {
        let Sampling { temperature, top_k: count, top_p, min_p } = sampling;
        match stage {
            SamplerStage::Temperature { range, exponent } if range > 0.0 => {
                let coldest = (temperature - range).max(0.0);
                let doubt = relative_entropy(logits).powf(exponent);
                divide(logits, coldest + (temperature + range - coldest) * doubt);
            }
            SamplerStage::Temperature { .. } => divide(logits, temperature),
            SamplerStage::TopK if count > 0 => keep(logits, &top_k(logits, count as usize)),
            SamplerStage::TopP if top_p < 1.0 => self.cut(logits, Sampling { top_p, ..UNFILTERED }),
            SamplerStage::MinP if min_p > 0.0 => self.cut(logits, Sampling { min_p, ..UNFILTERED }),
            SamplerStage::Typical(mass) if mass < 1.0 => self.keep_typical(logits, mass),
            SamplerStage::TopNSigma(sigmas) if sigmas > 0.0 => keep_near_top(logits, sigmas),
            SamplerStage::Xtc { probability, threshold } if chance < f64::from(probability) => {
                self.drop_top_choices(logits, threshold);
            }
            _ => {}
        }
    }

    fn cut(&self, logits: &mut [f32], sampling: Sampling) {
        let mut kept = candidates(logits, sampling);
        if kept.len() < self.min_keep {
            kept = top_k(logits, self.min_keep);
        }
        keep(logits, &kept);
    }

    fn keep_typical(&self, logits: &mut [f32], mass: f32) {
        let tokens = probabilities(logits);
        let entropy = entropy(&tokens);
        let distances = tokens.into_iter().map(|(id, p)| ((p.ln() + entropy).abs(), (id, p)));
        let mut tokens = Vec::from_iter(distances);
        tokens.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut kept = Vec::new();
        let mut sum = 0.0;
        for (_, token) in tokens {
            kept.push(token);
            sum += token.1;
            if sum > mass && kept.len() >= self.min_keep {
                break;
            }
        }
        keep(logits, &kept);
    }

    fn drop_top_choices(&self, logits: &mut [f32], threshold: f32) {
        let mut top = probabilities(logits);
        let count = top.len();
        top.retain(|&(_, probability)| probability >= threshold);
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        top.pop();
        if count - top.len() >= self.min_keep {
            top.iter().for_each(|&(id, _)| logits[id as usize] = f32::NEG_INFINITY);
        }
    }
}

fn divide(logits: &mut [f32], temperature: f32) {
    let highest = highest(logits);
    let temperature = temperature.max(f32::MIN_POSITIVE);
    logits.iter_mut().for_each(|logit| *logit = (*logit - highest) / temperature);
}

/// Drops every token but those in `kept`.
fn keep(logits: &mut [f32], kept: &[(u32, f32)]) {
    let saved = Vec::from_iter(kept.iter().map(|&(id, _)| (id as usize, logits[id as usize])));
    logits.fill(f32::NEG_INFINITY);
    saved.into_iter().for_each(|(id, logit)| logits[id] = logit);
}

fn keep_near_top(logits: &mut [f32], sigmas: f32) {
    let left = || at_least(logits, 0, f32::MIN).map(|(_, logit)| f64::from(logit));
    let count = left().count() as f64;
    let mean = left().sum::<f64>() / count;
    let deviation = (left().map(|logit| (logit - mean).powi(2)).sum::<f64>() / count).sqrt();
    let bound = highest(logits) - sigmas * deviation as f32;
    logits.iter_mut().filter(|logit| **logit < bound).for_each(|logit| *logit = f32::NEG_INFINITY);
}

/// Returns each token that is left, with its probability.
fn probabilities(logits: &[f32]) -> Vec<(u32, f32)> {
    let mut tokens = candidates(logits, UNFILTERED);
    let total: f64 = tokens.iter().map(|&(_, weight)| f64::from(weight)).sum();
    tokens.iter_mut().for_each(|(_, weight)| *weight /= total as f32);
    tokens
}

fn entropy(tokens: &[(u32, f32)]) -> f32 {
    let possible = tokens.iter().map(|&(_, p)| f64::from(p)).filter(|&p| p > 0.0);
    possible.map(|p| -p * p.ln()).sum::<f64>() as f32
}

/// Returns the entropy of the tokens that are left, as a share of the most that they could have.
fn relative_entropy(logits: &[f32]) -> f32 {
    let tokens = probabilities(logits);
    if tokens.len() < 2 { 0.0 } else { (entropy(&tokens) / (tokens.len() as f32).ln()).min(1.0) }
}
