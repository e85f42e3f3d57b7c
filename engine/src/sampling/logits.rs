//! Finds the highest logits of a row, and turns them into log-probabilities.

/// Logits are scanned in runs of this length. A run is skipped if its highest cannot matter.
const RUN: usize = 64;

/// The model's own log-probabilities, before penalties, bias, masks and the temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the token that was sampled, or that the prompt has.
    pub chosen: f32,
    /// That token's place among all tokens, where the likeliest has 1.
    pub rank: usize,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// Computes the log-probabilities of `chosen` and of the `count` likeliest tokens.
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let highest = highest(logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let logprob = |logit: f32| logit - highest - sum.ln() as f32;
        let top = top_k(logits, count.max(1)).into_iter().take(count);
        let top = top.map(|(id, logit)| (id, logprob(logit))).collect();
        let own = logits[chosen as usize];
        let rank = 1 + logits.iter().filter(|&&logit| logit > own).count();
        Self { chosen: logprob(own), rank, top }
    }
}

/// Returns the `count` highest logits and any that equal the last, highest first and then by id.
pub(super) fn top_k(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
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

/// Returns the logits that reach `bound`, with their ids. `first` is the id of the first logit.
pub(super) fn at_least(
    logits: &[f32],
    first: usize,
    bound: f32,
) -> impl Iterator<Item = (u32, f32)> {
    (first as u32..).zip(logits.iter().copied()).filter(move |&(_, logit)| logit >= bound)
}

/// Returns the highest logit. It works in eight lanes, since the compiler may not reorder one long
/// chain of comparisons.
pub(super) fn highest(logits: &[f32]) -> f32 {
    let higher = |a: f32, b: f32| if b > a { b } else { a };
    let (eights, rest) = logits.as_chunks::<8>();
    let lanes = eights.iter().fold([f32::MIN; 8], |lanes, eight| {
        std::array::from_fn(|lane| higher(lanes[lane], eight[lane]))
    });
    lanes.iter().chain(rest).copied().fold(f32::MIN, higher)
}
