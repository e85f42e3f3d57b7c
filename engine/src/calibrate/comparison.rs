//! Decides whether one value of a knob is faster than another.

use crate::statistics::median;

/// A change has to gain more than this fraction.
const MARGIN: f64 = 0.03;

/// The rates of the value in force and of a candidate value, from alternating runs.
#[derive(Clone, Debug, Default)]
pub(super) struct Comparison {
    pub baseline: Vec<f64>,
    pub candidate: Vec<f64>,
}

impl Comparison {
    /// Returns the fraction by which the candidate's median exceeds the baseline's.
    pub fn gain(&self) -> f64 {
        median(&self.candidate) / median(&self.baseline) - 1.0
    }

    /// Returns the wider of the two spreads, as a fraction of its median.
    pub fn noise(&self) -> f64 {
        spread(&self.baseline).max(spread(&self.candidate))
    }

    /// Returns whether the gain is large enough to be worth more runs.
    pub fn is_promising(&self) -> bool {
        self.gain() > MARGIN
    }

    /// Returns whether the gain exceeds both the margin and the noise.
    pub fn is_faster(&self) -> bool {
        self.is_promising() && self.gain() > self.noise()
    }
}

/// Returns the range of the rates as a fraction of their median. Of five or more, the highest and
/// the lowest are left out, since any one run may be disturbed.
fn spread(rates: &[f64]) -> f64 {
    let mut sorted = rates.to_vec();
    sorted.sort_by(f64::total_cmp);
    let trimmed = usize::from(sorted.len() >= 5);
    (sorted[sorted.len() - 1 - trimmed] - sorted[trimmed]) / median(rates)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_must_beat_three_percent_and_the_noise() {
        let wins = |baseline: [f64; 6], factor: f64| {
            Comparison { baseline: baseline.into(), candidate: baseline.map(|x| x * factor).into() }
                .is_faster()
        };
        let steady = [100.0, 100.2, 99.8, 100.1, 99.9, 100.0];
        assert_eq!([0.9, 1.0, 1.029, 1.04].map(|x| wins(steady, x)), [false, false, false, true]);
        let noisy = [100.0, 106.0, 94.0, 105.0, 95.0, 100.0];
        assert_eq!([1.04, 1.09, 1.2].map(|x| wins(noisy, x)), [false, false, true]);
        assert!(wins([100.0, 100.2, 60.0, 100.1, 99.9, 100.0], 1.04));
    }
}
