//! Sampling as [`strata_core::sampling`] defines it, in time linear in the vocabulary.

use std::f32::consts::LN_2;

use strata_core::sampling::{BANNED, Edits, NON_FINITE, SETTINGS_WORDS, Sampling, random_bits};
use strata_core::task::OperandId;

use super::math;
use super::memory::{Operands, Workspace};
use super::simd::Simd;
use super::thread_pool::ThreadPool;

pub(super) fn edit(
    x: &Operands,
    pool: &mut ThreadPool,
    [logits, settings, edits, output]: [OperandId; 4],
) {
    let [len, words] = [logits, edits].map(|operand| x.spec(operand).row_len());
    let (logits, edits) = (x.floats(logits), x.ids(edits));
    let settings = x.ids(settings).as_chunks::<SETTINGS_WORDS>().0;
    pool.fill(x.output(output), len, len, |row, out, _| {
        let edits = Edits::from_words(&settings[row], &edits[row * words..][..words], len);
        edits.apply(&logits[row * len..][..len], out, BANNED);
    });
}

pub(super) fn sample<S: Simd>(
    x: &Operands,
    pool: &mut ThreadPool,
    vocabulary: usize,
    [logits, settings, output]: [OperandId; 3],
) {
    let len = x.spec(logits).row_len();
    let logits = x.floats(logits);
    let settings = x.ids(settings).as_chunks::<SETTINGS_WORDS>().0;
    pool.fill(x.output(output), 1, vocabulary, |row, out, workspace| {
        out[0] = sample_row::<S>(&logits[row * len..][..vocabulary], &settings[row], workspace);
    });
}

/// Returns the token that is drawn from one row of logits, by the Gumbel-max trick.
fn sample_row<S: Simd>(
    logits: &[f32],
    settings: &[u32; SETTINGS_WORDS],
    workspace: &mut Workspace,
) -> u32 {
    if !math::all_finite::<S>(logits) {
        return NON_FINITE;
    }
    let (sampling, key) = Sampling::from_words(settings);
    let top = math::highest::<S>(logits);
    if sampling.temperature <= 0.0 {
        return logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32;
    }
    let lowest = lowest_kept::<S>(logits, top, sampling, workspace);
    let mut winner = 0;
    let mut best = f64::NEG_INFINITY;
    for (id, &logit) in (0..).zip(logits).filter(|&(_, &logit)| logit >= lowest) {
        let bits = random_bits(key, id);
        let scaled = (f64::from(logit) - f64::from(top)) / f64::from(sampling.temperature);
        // The noise is below -ln v, which rules out most ids without a logarithm.
        if scaled + f64::from((bits.leading_zeros() + 2) as f32 * LN_2) > best {
            let uniform = (f64::from(bits) + 0.5) / 4_294_967_296.0;
            let noisy = scaled - (-(-uniform).ln_1p()).ln();
            if noisy > best {
                (winner, best) = (id, noisy);
            }
        }
    }
    winner
}

/// Returns the lowest logit that top-k, top-p and min-p all keep.
fn lowest_kept<S: Simd>(
    logits: &[f32],
    top: f32,
    sampling: Sampling,
    workspace: &mut Workspace,
) -> f32 {
    let by_min_p = top + sampling.temperature * sampling.min_p.min(1.0).ln();
    let top_k = Some(sampling.top_k as usize).filter(|k| (1..logits.len()).contains(k));
    if top_k.is_none() && sampling.top_p >= 1.0 {
        return by_min_p.max(f32::NEG_INFINITY);
    }
    let [mut kept] = workspace.floats([logits.len()]);
    kept.copy_from_slice(logits);
    let mut lowest = f32::NEG_INFINITY;
    if let Some(k) = top_k {
        let (_, &mut last, rest) = kept.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
        let ties = rest.iter().filter(|&&logit| logit == last).count();
        kept = &mut kept[..k + ties];
        kept[k..].fill(last);
        lowest = last;
    }
    if sampling.top_p < 1.0 {
        let scale = sampling.temperature.recip().min(f32::MAX);
        lowest = last_of_mass(kept, sampling.top_p, |part| math::exp_sum::<S>(part, top, scale));
    }
    lowest.max(by_min_p)
}

/// Returns the logit at which the highest ones reach `share` of the probability mass, found by
/// bisection.
fn last_of_mass(mut logits: &mut [f32], share: f32, mass: impl Fn(&[f32]) -> f32) -> f32 {
    // The sum is taken in chunks, so that many small terms are not lost beside a large sum.
    let mass = |part: &[f32]| part.chunks(1024).map(|chunk| f64::from(mass(chunk))).sum::<f64>();
    let mut needed = f64::from(share) * mass(logits);
    while logits.len() > 1 {
        let middle = logits.len() / 2;
        logits.select_nth_unstable_by(middle, |a, b| b.total_cmp(a));
        let (higher, lower) = logits.split_at_mut(middle);
        let found = mass(higher);
        (logits, needed) = if found >= needed { (higher, needed) } else { (lower, needed - found) };
    }
    logits[0]
}
