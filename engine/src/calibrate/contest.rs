//! Whether one setting is faster than another.

use crate::bench::median;

/// A change has to gain more than this.
const MARGIN: f64 = 0.03;

/// The rates of the setting in force and of a challenger, from runs taken in turn.
#[derive(Clone, Debug, Default)]
pub(super) struct Contest {
    pub holder: Vec<f64>,
    pub challenger: Vec<f64>,
}

impl Contest {
    /// Of the challenger's median over the holder's, as a share.
    pub fn gain(&self) -> f64 {
        median(&self.challenger) / median(&self.holder) - 1.0
    }

    /// The wider of the two spreads, as a share.
    pub fn noise(&self) -> f64 {
        spread(&self.holder).max(spread(&self.challenger))
    }

    pub fn is_promising(&self) -> bool {
        self.gain() > MARGIN
    }

    pub fn is_won(&self) -> bool {
        self.is_promising() && self.gain() > self.noise()
    }
}

/// The range, without the highest and the lowest of five or more: any one run may be disturbed.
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
        let wins = |holder: [f64; 6], factor: f64| {
            Contest { holder: holder.into(), challenger: holder.map(|x| x * factor).into() }
                .is_won()
        };
        let steady = [100.0, 100.2, 99.8, 100.1, 99.9, 100.0];
        assert_eq!([0.9, 1.0, 1.029, 1.04].map(|x| wins(steady, x)), [false, false, false, true]);
        let noisy = [100.0, 106.0, 94.0, 105.0, 95.0, 100.0];
        assert_eq!([1.04, 1.09, 1.2].map(|x| wins(noisy, x)), [false, false, true]);
        assert!(wins([100.0, 100.2, 60.0, 100.1, 99.9, 100.0], 1.04));
    }
}
