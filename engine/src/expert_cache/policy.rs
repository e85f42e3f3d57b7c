//! Which experts of a layer stay on the device, and where each of the others runs.
//!
//! It sees only ids, so the same tokens always give the same choices.

use strata_core::PADDING;

use super::Costs;

/// An expert's score is a blend of how often it was chosen lately and over a long stretch. Each
/// pair is the weight of the newest token in a running mean, and that mean's part of the blend.
const MEANS: [(f32, f32); 2] = [(1.0 / 16.0, 0.7), (1.0 / 256.0, 0.3)];
/// How much better an expert must be to cross the bus only in order to stay.
const MARGIN: f32 = 0.15;
/// Such a trip may hold its step up, and chance alone makes some experts look better. So one is
/// allowed in this many steps, and only this many may be saved up for a change of subject.
const STEPS_PER_TRIP: u32 = 16;
const SAVED_TRIPS: u32 = 8;
/// The bus would idle while the GPU runs the rest of a layer. With this many choices for each
/// expert, that lasts about as long as all the absent ones take to cross.
const CHOICES_TO_PREFETCH_ALL: usize = 32;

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
    /// The bus and the CPU share them, so that both end together.
    ByCost(Costs),
    /// Every absent expert crosses, chosen or not, so that they can set out before the step.
    AllCross,
}

/// Where the experts of one step run, apart from those that were on the device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deal {
    /// They cross the bus whether or not they were chosen, so they can set out early. Rising.
    pub prefetched: Vec<usize>,
    /// They cross the bus after those. Rising.
    pub guests: Vec<usize>,
    /// The guests that stay afterwards, and their slots.
    pub admitted: Vec<(usize, usize)>,
    /// The CPU computes them.
    pub helped: Vec<usize>,
    /// How many choices fell on residents, on guests and on the CPU.
    pub choices: [u64; 3],
}

impl Deal {
    /// All that cross the bus, in order, in runs of at most `len`.
    pub(super) fn waves(&self, len: usize) -> impl Iterator<Item = &[usize]> {
        self.prefetched.chunks(len).chain(self.guests.chunks(len))
    }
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

    /// The absent experts that cross the bus in a step of that many choices, whatever it chooses.
    pub(super) fn prefetched(&self, choices: usize, sharing: Sharing) -> Vec<usize> {
        let experts = self.slots.len();
        let mut absent = Vec::from_iter((0..experts).filter(|&x| self.slots[x] == PADDING));
        let count = match sharing {
            Sharing::AllCross => return absent,
            // Most guesses would be wrong.
            Sharing::ByCost(_) if choices < experts => return Vec::new(),
            Sharing::ByCost(costs) if costs.cpu == 0.0 => return Vec::new(),
            Sharing::ByCost(_) => absent.len() * choices / (CHOICES_TO_PREFETCH_ALL * experts),
        };
        absent.sort_by(|&a, &b| score(&self.means[b]).total_cmp(&score(&self.means[a])));
        absent.truncate(count);
        absent.sort_unstable();
        absent
    }

    /// Takes in a step of tokens that chose `chosen` of `ids` each. Ids past the experts are
    /// passed over.
    pub fn deal(&mut self, ids: &[u32], chosen: usize, sharing: Sharing) -> Deal {
        let prefetched = self.prefetched(ids.len(), sharing);
        let rows = self.observe(ids, chosen);
        let scores = Vec::from_iter(self.means.iter().map(score));
        let (mut guests, mut residents): (Vec<_>, Vec<_>) =
            (0..rows.len()).partition(|&expert| self.slots[expert] == PADDING);
        let count = |experts: &[usize]| experts.iter().map(|&expert| rows[expert]).sum::<u64>();
        let by_score = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]);
        residents.sort_by(by_score);
        guests.retain(|expert| rows[*expert] > 0 && prefetched.binary_search(expert).is_err());

        let mut helped = Vec::new();
        if let Sharing::ByCost(costs) = sharing {
            guests.sort_by(|a, b| rows[*b].cmp(&rows[*a]).then(by_score(a, b)));
            let is_worth_a_trip = (guests.first().zip(residents.last()))
                .is_some_and(|(&best, &weakest)| scores[best] > scores[weakest] + MARGIN);
            let crossing = costs.crossing(guests.iter().map(|&expert| rows[expert]));
            let is_trip = crossing == 0 && is_worth_a_trip && self.saved >= STEPS_PER_TRIP;
            self.saved -= if is_trip { STEPS_PER_TRIP } else { 0 };
            self.saved = (self.saved + 1).min(SAVED_TRIPS * STEPS_PER_TRIP);
            helped = guests.split_off(crossing + usize::from(is_trip));
        }
        let mut crossed = [&prefetched[..], &guests].concat();
        crossed.sort_by(by_score);
        let swaps = crossed.iter().zip(residents.iter().rev());
        let admitted = swaps.take_while(|(new, old)| scores[**new] > scores[**old]);
        let admitted = admitted.map(|(&new, &old)| {
            self.slots.swap(new, old);
            (new, self.slots[new] as usize)
        });
        let admitted = admitted.collect();
        guests.sort_unstable();
        let choices = [count(&residents), count(&crossed), count(&helped)];
        Deal { prefetched, guests, admitted, helped, choices }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_step_prefetches_the_likeliest_experts_and_runs_each_expert_once() {
        let usage = Usage { tokens: 10, counts: vec![9, 8, 1, 7, 1, 6, 1, 1] };
        let mut policy = Policy::new(usage, 2, 0);
        let sharing = Sharing::ByCost(Costs::of_bus_share(0.1));
        assert!(policy.prefetched(7, sharing).is_empty());
        let ids = Vec::from_iter((0..96).map(|token| token % 8));
        let deal = policy.deal(&ids, 1, sharing);
        assert_eq!(deal.prefetched, [3, 5]);
        let mut missed = [deal.prefetched, deal.guests, deal.helped].concat();
        missed.sort_unstable();
        assert_eq!(missed, [2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn it_follows_a_change_of_habit_but_not_a_single_visit() {
        let mut policy = Policy::new(Usage::none(8), 2, 0);
        let mut step = |ids: [u32; 2]| {
            policy.deal(&ids, 2, Sharing::ByCost(Costs::of_bus_share(0.0))).choices[0]
        };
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
