//! Which experts of a layer stay on the device, and where each of the others runs.
//!
//! It sees only ids, so the same tokens always give the same choices.

use strata_core::PADDING;

/// An expert's score is a blend of how often it was chosen lately and over a long stretch. Each
/// pair is the weight of the newest token in a running mean, and that mean's part of the blend.
const MEANS: [(f32, f32); 2] = [(1.0 / 16.0, 0.7), (1.0 / 256.0, 0.3)];
/// How much better an expert must be to cross the bus only in order to stay.
const MARGIN: f32 = 0.15;
/// Such a trip may hold its step up, and chance alone makes some experts look better. So one is
/// allowed in this many steps, and only this many may be saved up for a change of subject.
const STEPS_PER_TRIP: u32 = 16;
const SAVED_TRIPS: u32 = 8;
/// What each row after the first adds to the CPU's time for an expert.
const ROW_COST: f64 = 0.35;

/// How often each expert of a layer was chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub tokens: u64,
    pub counts: Vec<u64>,
}

impl Usage {
    pub fn none(experts: usize) -> Self {
        Self { tokens: 0, counts: vec![0; experts] }
    }
}

/// How the experts that a step misses are shared out.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// The bus's rate, as a part of the sum of it and the CPU's.
    ByRate(f64),
    /// Every absent expert crosses, chosen or not, so that they can set out before the step.
    AllCross,
}

/// Where the experts of one step run, apart from those that were on the device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deal {
    /// They cross the bus. Rising.
    pub guests: Vec<usize>,
    /// The guests that stay afterwards, and their slots.
    pub admitted: Vec<(usize, usize)>,
    /// The CPU computes them.
    pub helped: Vec<usize>,
    /// How many choices fell on residents, on guests and on the CPU.
    pub choices: [u64; 3],
}

/// The state of one layer's cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    slots: Vec<u32>,
    means: Vec<[f32; MEANS.len()]>,
    usage: Usage,
    /// The steps that have not been spent on trips.
    saved: u32,
}

impl Policy {
    /// It starts with the `capacity` most used experts, once the first `skipped` are left out.
    pub fn new(usage: Usage, capacity: usize, skipped: usize) -> Self {
        let mut order = Vec::from_iter(0..usage.counts.len());
        order.sort_by_key(|&expert| std::cmp::Reverse(usage.counts[expert]));
        let mut slots = vec![PADDING; order.len()];
        for (slot, &expert) in (0..).zip(order.iter().cycle().skip(skipped).take(capacity)) {
            slots[expert] = slot;
        }
        let mean = |&count: &u64| [(count as f32 / usage.tokens.max(1) as f32).min(1.0); _];
        let means = usage.counts.iter().map(mean).collect();
        Self { slots, means, usage, saved: SAVED_TRIPS * STEPS_PER_TRIP }
    }

    /// Each expert's slot, or [`PADDING`].
    pub fn slots(&self) -> &[u32] {
        &self.slots
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub(super) fn absent(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|&expert| self.slots[expert] == PADDING).collect()
    }

    /// Takes in a step of tokens that chose `chosen` of `ids` each. Ids past the experts are
    /// passed over.
    pub fn deal(&mut self, ids: &[u32], chosen: usize, sharing: Sharing) -> Deal {
        let rows = self.observe(ids, chosen);
        let scores = Vec::from_iter(self.means.iter().map(score));
        let (mut missed, mut residents): (Vec<_>, Vec<_>) =
            (0..rows.len()).partition(|&expert| self.slots[expert] == PADDING);
        let count = |experts: &[usize]| experts.iter().map(|&expert| rows[expert]).sum();
        let hits = count(&residents);
        let by_score = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]);
        residents.sort_by(by_score);

        let mut helped = Vec::new();
        if let Sharing::ByRate(bus_share) = sharing {
            missed.retain(|&expert| rows[expert] > 0);
            missed.sort_by(|a, b| rows[*b].cmp(&rows[*a]).then(by_score(a, b)));
            let is_worth_a_trip = (missed.first().zip(residents.last()))
                .is_some_and(|(&best, &weakest)| scores[best] > scores[weakest] + MARGIN);
            let crossing = balance(missed.iter().map(|&expert| rows[expert]), bus_share);
            let is_trip = crossing == 0 && is_worth_a_trip && self.saved >= STEPS_PER_TRIP;
            self.saved -= if is_trip { STEPS_PER_TRIP } else { 0 };
            self.saved = (self.saved + 1).min(SAVED_TRIPS * STEPS_PER_TRIP);
            helped = missed.split_off(crossing + usize::from(is_trip));
        }
        missed.sort_by(by_score);
        let swaps = missed.iter().zip(residents.iter().rev());
        let admitted = swaps.take_while(|(new, old)| scores[**new] > scores[**old]);
        let admitted = admitted.map(|(&new, &old)| {
            self.slots.swap(new, old);
            (new, self.slots[new] as usize)
        });
        let admitted = admitted.collect();
        missed.sort_unstable();
        Deal { choices: [hits, count(&missed), count(&helped)], guests: missed, admitted, helped }
    }

    /// Gives the number of tokens that chose each expert.
    fn observe(&mut self, ids: &[u32], chosen: usize) -> Vec<u64> {
        // The rows that pad a step are all alike, and must not pass for a trend.
        let mut tokens = Vec::from_iter(ids.chunks(chosen));
        tokens.dedup();
        let (mut rows, mut left) = (vec![0; self.slots.len()], [1.0; MEANS.len()]);
        let mut gains = vec![[0.0; MEANS.len()]; rows.len()];
        for token in tokens.iter().rev() {
            for expert in token.iter().map(|&id| id as usize).filter(|&id| id < self.slots.len()) {
                rows[expert] += 1;
                gains[expert] = std::array::from_fn(|i| gains[expert][i] + left[i] * MEANS[i].0);
            }
            left = std::array::from_fn(|i| faded(left[i] * (1.0 - MEANS[i].0)));
        }
        for (expert, means) in self.means.iter_mut().enumerate() {
            *means = std::array::from_fn(|i| faded(means[i] * left[i]) + gains[expert][i]);
            self.usage.counts[expert] = self.usage.counts[expert].saturating_add(rows[expert]);
        }
        self.usage.tokens = self.usage.tokens.saturating_add(tokens.len() as u64);
        rows
    }
}

/// Denormal numbers are slow.
fn faded(mean: f32) -> f32 {
    if mean < 1e-12 { 0.0 } else { mean }
}

fn score(means: &[f32; MEANS.len()]) -> f32 {
    means.iter().zip(MEANS).map(|(mean, (_, part))| mean * part).sum()
}

/// How many of the first misses cross the bus, so that it and the CPU end as early as they can.
fn balance(rows: impl Iterator<Item = u64>, bus_share: f64) -> usize {
    let costs = Vec::from_iter(rows.map(|rows| 1.0 + ROW_COST * (rows - 1) as f64));
    let mut on_cpu: f64 = costs.iter().sum();
    let gains = |&(crossed, cost): &(usize, &f64)| {
        let is_sooner = (crossed + 1) as f64 * (1.0 - bus_share) < on_cpu * bus_share;
        on_cpu -= cost;
        is_sooner
    };
    costs.iter().enumerate().take_while(gains).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_are_shared_so_that_both_end_together() {
        let crossing = |rows: &[u64], share| balance(rows.iter().copied(), share);
        assert_eq!([0.0, 0.1, 0.5, 0.75, 1.0].map(|x| crossing(&[1; 8], x)), [0, 0, 4, 6, 8]);
        // One of 21 rows would take the CPU as long as 8 experts take the bus.
        assert_eq!(crossing(&[21, 21, 21, 1], 0.5), 3);
    }

    #[test]
    fn it_follows_a_change_of_habit_but_not_a_single_visit() {
        let mut policy = Policy::new(Usage::none(8), 2, 0);
        let mut step = |ids: [u32; 2]| policy.deal(&ids, 2, Sharing::ByRate(0.0)).choices[0];
        assert_eq!(Vec::from_iter((0..50).map(|_| step([4, 5])))[5..], [2; 45]);
        assert_eq!([step([6, 7]), step([4, 5])], [0, 2]);
        assert_eq!((0..50).map(|_| step([6, 7])).last(), Some(2));
    }

    #[test]
    fn padding_counts_once_and_a_profile_chooses_the_start() {
        let mut policy = Policy::new(Usage::none(4), 1, 0);
        policy.deal(&[3, 1, 3, 2, 2, 2, 2, 2], 1, Sharing::AllCross);
        assert_eq!(policy.usage().counts, [0, 1, 1, 2]);
        let slots = |skipped| Policy::new(policy.usage().clone(), 1, skipped).slots;
        assert_eq!([slots(0)[3], slots(1)[1]], [0, 0]);
    }
}
