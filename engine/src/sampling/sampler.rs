//! A request's sampling settings, and sampling on the host.

use strata_core::sampling::{Sampling, random_bits};

use super::logits::{at_least, top_k};

/// The settings and the seed with which a sequence's tokens are sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    pub sampling: Sampling,
    pub seed: u64,
}

impl Sampler {
    /// Always picks the likeliest token.
    pub const GREEDY: Self = Self { sampling: Sampling::GREEDY, seed: 0 };
}

/// Samples a token as [`strata_core::sampling`] defines. A logit of minus infinity bans its token,
/// and the result is `None` if all are banned.
pub(crate) fn sample(logits: &[f32], sampler: Sampler, position: u32) -> Option<u32> {
    let (sampling, key) = Sampling::from_words(&sampler.sampling.words(sampler.seed, position));
    if sampling.temperature <= 0.0 {
        return top_k(logits, 1).first().map(|&(id, _)| id);
    }
    // The highest logit plus Gumbel noise is the highest weight over an exponential variable,
    // and that is never below its uniform one, which spares most of the logarithms.
    let mut winner = None;
    let mut score = 0.0;
    for (id, weight) in candidates(logits, sampling) {
        let uniform = (f64::from(random_bits(key, id)) + 0.5) / 2_f64.powi(32);
        if f64::from(weight) > score * uniform {
            let own = f64::from(weight) / -(-uniform).ln_1p();
            (winner, score) = if own > score { (Some(id), own) } else { (winner, score) };
        }
    }
    winner
}

/// Returns the tokens that pass top-k, top-p and min-p, each with its probability divided by that
/// of the likeliest.
pub(super) fn candidates(logits: &[f32], sampling: Sampling) -> Vec<(u32, f32)> {
    let mut kept = match sampling.top_k {
        0 => at_least(logits, 0, f32::MIN).collect(),
        count => top_k(logits, count as usize),
    };
    let highest = kept.iter().map(|&(_, logit)| logit).fold(f32::MIN, f32::max);
    kept.iter_mut().for_each(|(_, x)| *x = ((*x - highest) / sampling.temperature).exp());
    let mut lowest = sampling.min_p;
    if sampling.top_p < 1.0 {
        let total: f64 = kept.iter().map(|&(_, weight)| f64::from(weight)).sum();
        let mut remaining = total * f64::from(sampling.top_p);
        // All that weigh less than this make up less than what is cut, and need no sorting.
        let negligible = ((total - remaining) / kept.len() as f64) as f32;
        kept.retain(|&(_, weight)| weight >= negligible);
        kept.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let last = kept.iter().find(|&&(_, weight)| {
            remaining -= f64::from(weight);
            remaining <= 0.0
        });
        lowest = last.map_or(lowest, |&(_, weight)| weight.max(lowest));
    }
    kept.retain(|&(_, weight)| weight >= lowest);
    kept
}
