//! The sampler and the edits before it, as [`crate::sampling`] defines them.

use std::collections::HashMap;

use super::math::softmax;
use crate::compare::argmax;
use crate::sampling::{BANNED, Edits, NON_FINITE, Sampling, random_bits};
use crate::{Result, Tensor};

pub(super) fn edit(logits: &Tensor, settings: &Tensor, edits: &Tensor) -> Result<Vec<f64>> {
    let len = logits.spec().row_len();
    let (settings, words) = (settings.to_u32()?, edits.to_u32()?);
    let rows = settings.as_chunks().0.iter().zip(words.chunks(edits.spec().row_len()));
    let mut results = Vec::new();
    for (row, (settings, words)) in logits.to_f32().chunks(len).zip(rows) {
        let edits = Edits::from_words(settings, words, len);
        let by_id: HashMap<_, _> = edits.entries.iter().map(|x| (x.id as usize, x)).collect();
        results.extend(row.iter().map(|&logit| f64::from(logit)).enumerate().map(|(id, logit)| {
            let power = if logit < 0.0 { 1 } else { -1 };
            match by_id.get(&id) {
                _ if logit.is_finite() && !edits.allows(id) => f64::from(BANNED),
                Some(edit) if edit.is_repeated => {
                    logit * f64::from(edits.repetition).powi(power) + f64::from(edit.offset)
                }
                Some(edit) => logit + f64::from(edit.offset),
                None => logit,
            }
        }));
    }
    Ok(results)
}

pub(super) fn sample(logits: &Tensor, settings: &Tensor, vocabulary: usize) -> Result<Tensor> {
    let values = logits.to_f32();
    let settings = settings.to_u32()?;
    let rows = values.chunks(logits.spec().row_len()).zip(settings.as_chunks().0);
    let ids = rows.map(|(row, words)| {
        let (sampling, key) = Sampling::from_words(words);
        sample_row(&row[..vocabulary], sampling, key)
    });
    Tensor::from_u32(&logits.shape()[..1], ids.collect())
}

fn sample_row(logits: &[f32], sampling: Sampling, key: [u32; 2]) -> u32 {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return NON_FINITE;
    }
    if sampling.temperature <= 0.0 {
        return argmax(logits) as u32;
    }
    let temperature = f64::from(sampling.temperature);
    let scaled: Vec<_> = logits.iter().map(|&logit| f64::from(logit) / temperature).collect();
    let lowest = lowest_kept(&scaled, sampling);
    let kept = (0_u32..).zip(scaled).filter(|&(_, logit)| logit >= lowest);
    let noisy = kept.map(|(id, logit)| {
        let uniform = (f64::from(random_bits(key, id)) + 0.5) / 2_f64.powi(32);
        (id, logit - (-(-uniform).ln_1p()).ln())
    });
    noisy.fold((0, f64::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best }).0
}

/// Returns the lowest logit that survives top-k, top-p and min-p.
fn lowest_kept(logits: &[f64], sampling: Sampling) -> f64 {
    let mut kept = logits.to_vec();
    kept.sort_by(|a, b| b.total_cmp(a));
    if let Some(&last) = kept.get((sampling.top_k as usize).wrapping_sub(1)) {
        kept.retain(|&logit| logit >= last);
    }
    if sampling.top_p < 1.0 {
        let mut mass = 0.0;
        let enough = softmax(&kept).iter().position(|probability| {
            mass += probability;
            mass >= f64::from(sampling.top_p)
        });
        kept.truncate(enough.map_or(kept.len(), |last| last + 1));
    }
    kept[kept.len() - 1].max(kept[0] + f64::from(sampling.min_p.min(1.0)).ln())
}
