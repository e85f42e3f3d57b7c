//! What the host does with a row of logits: it samples as the device does, for the requests that
//! change their logits first, and it takes logarithms of probabilities.

use strata_core::sampling::{Sampling, random_bits};

use crate::Sampler;

/// The best of each run of this many logits tells whether any of them can matter.
const RUN: usize = 64;

/// The model's own log-probabilities, before penalties, bias, masks and the temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let highest = highest(logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let logprob = |logit: f32| logit - highest - sum.ln() as f32;
        let top = best(logits, count.max(1)).into_iter().take(count);
        let top = top.map(|(id, logit)| (id, logprob(logit))).collect();
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}

/// As [`strata_core::sampling`] defines, where a logit of minus infinity bans its token. It gives
/// `None` if all are banned.
pub(crate) fn draw(logits: &[f32], sampler: Sampler, position: u32) -> Option<u32> {
    let (sampling, key) = Sampling::from_words(&sampler.sampling.words(sampler.seed, position));
    if sampling.temperature <= 0.0 {
        return best(logits, 1).first().map(|&(id, _)| id);
    }
    // The highest logit plus Gumbel noise is the highest weight over an exponential variable,
    // and that is never below its uniform one, which spares most of the logarithms.
    let (mut winner, mut score) = (None, 0.0);
    for (id, weight) in kept(logits, sampling) {
        let uniform = (f64::from(random_bits(key, id)) + 0.5) / 2_f64.powi(32);
        if f64::from(weight) > score * uniform {
            let own = f64::from(weight) / -(-uniform).ln_1p();
            (winner, score) = if own > score { (Some(id), own) } else { (winner, score) };
        }
    }
    winner
}

/// The tokens that pass the filters, each with its probability over that of the likeliest.
fn kept(logits: &[f32], sampling: Sampling) -> Vec<(u32, f32)> {
    let mut kept = match sampling.top_k {
        0 => at_least(logits, 0, f32::MIN).collect(),
        count => best(logits, count as usize),
    };
    let highest = kept.iter().map(|&(_, logit)| logit).fold(f32::MIN, f32::max);
    kept.iter_mut().for_each(|(_, x)| *x = ((*x - highest) / sampling.temperature).exp());
    let mut lowest = sampling.min_p;
    if sampling.top_p < 1.0 {
        let total: f64 = kept.iter().map(|&(_, weight)| f64::from(weight)).sum();
        let mut lacking = total * f64::from(sampling.top_p);
        // All that weigh less than this make up less than what is cut, and need no sorting.
        let slight = ((total - lacking) / kept.len() as f64) as f32;
        kept.retain(|&(_, weight)| weight >= slight);
        kept.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let last = kept.iter().find(|&&(_, weight)| {
            lacking -= f64::from(weight);
            lacking <= 0.0
        });
        lowest = last.map_or(lowest, |&(_, weight)| weight.max(lowest));
    }
    kept.retain(|&(_, weight)| weight >= lowest);
    kept
}

/// The `count` highest logits and any that equal the last, best first, and then by id.
fn best(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let bests = Vec::from_iter(logits.chunks(RUN).map(highest));
    let bound = (count <= bests.len())
        .then(|| *bests.clone().select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1);
    let bound = bound.unwrap_or(f32::MIN);
    let runs = logits.chunks(RUN).enumerate().filter(|&(run, _)| bests[run] >= bound);
    let mut best = Vec::from_iter(runs.flat_map(|(run, own)| at_least(own, run * RUN, bound)));
    best.sort_by(|a, b| b.1.total_cmp(&a.1));
    if let Some(&(_, last)) = best.get(count - 1) {
        best.retain(|&(_, logit)| logit >= last);
    }
    best
}

/// `first` is the id of the first logit.
fn at_least(logits: &[f32], first: usize, bound: f32) -> impl Iterator<Item = (u32, f32)> {
    (first as u32..).zip(logits.iter().copied()).filter(move |&(_, logit)| logit >= bound)
}

/// In eight lanes, since the compiler may not reorder one long chain of comparisons.
fn highest(logits: &[f32]) -> f32 {
    let higher = |a: f32, b: f32| if b > a { b } else { a };
    let (eights, rest) = logits.as_chunks::<8>();
    let lanes = eights.iter().fold([f32::MIN; 8], |lanes, eight| {
        std::array::from_fn(|lane| higher(lanes[lane], eight[lane]))
    });
    lanes.iter().chain(rest).copied().fold(f32::MIN, higher)
}
