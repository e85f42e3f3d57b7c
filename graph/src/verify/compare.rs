//! Measures of how far apart two results are, and the tolerances for them.

/// The largest relative error allowed for one task, on the device's own inputs.
pub const TASK_ERROR: f64 = 2e-3;
/// How far rounding to 8 bits may itself move a result on random inputs. A launch is not held to
/// this, but to [`TASK_ERROR`] against a reference that rounds as its kernel does.
pub const TASK_ERROR_8_BIT: f64 = 2e-2;
/// The largest mean KL divergence allowed for a whole model with float weights.
pub const MODEL_KL: f64 = 1e-3;
/// The largest mean KL divergence allowed with quantized weights or KV.
pub const MODEL_KL_QUANTIZED: f64 = 1e-2;

/// Returns the norm of the difference over the norm of `expected`, for the worst row. It is
/// infinite if either holds a NaN or their lengths differ, so that no bound lets those through.
pub fn relative_error(found: &[f32], expected: &[f32], row_len: usize) -> f64 {
    if found.len() != expected.len() {
        return f64::INFINITY;
    }
    let row_error = |(found, expected): (&[f32], &[f32])| {
        let pairs = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a), f64::from(b)));
        let (difference, norm) =
            pairs.fold((0.0, 0.0), |(d, n), (a, b)| (d + (a - b) * (a - b), n + b * b));
        if difference == 0.0 { 0.0 } else { nan_as_worst((difference / norm).sqrt()) }
    };
    found.chunks(row_len).zip(expected.chunks(row_len)).map(row_error).fold(0.0, f64::max)
}

/// Returns KL(expected || found) for two rows of logits, in nats. It is infinite if either holds a
/// NaN.
pub fn kl_divergence(found: &[f32], expected: &[f32]) -> f64 {
    let terms = log_softmax(found).zip(log_softmax(expected)).map(|(q, p)| p.exp() * (p - q));
    nan_as_worst(terms.sum()).max(0.0)
}

pub fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let max = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum();
    let shift = max + total.ln();
    logits.iter().map(move |&logit| f64::from(logit) - shift)
}

/// Returns the index of the first highest value.
pub fn argmax(values: &[f32]) -> usize {
    (0..values.len()).fold(0, |best, i| if values[i] > values[best] { i } else { best })
}

fn nan_as_worst(distance: f64) -> f64 {
    if distance.is_nan() { f64::INFINITY } else { distance }
}
