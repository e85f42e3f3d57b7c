//! Decides which experts of a layer are cached, and where each of the others runs.
//!
//! It sees only expert ids, so the same tokens always give the same decisions.

use strata_core::PADDING;

use super::costs::Costs;

/// An expert's score is a blend of how often it was chosen lately and over a long stretch. Each
/// pair is the weight of the newest token in a running mean, and that mean's part of the blend.
const MEANS: [(f32, f32); 2] = [(1.0 / 16.0, 0.7), (1.0 / 256.0, 0.3)];
/// An expert is *promoted*, which means uploaded although that delays its step, if the misses that
/// this should save over so many tokens would take longer.
const PAYBACK_TOKENS: f64 = 32.0;
/// Only steps of up to this many tokens tell how well the scores predict the next token.
const MAX_PREDICTED_TOKENS: usize = 8;
/// A step with this many choices for each expert prefetches all the absent ones. The bus would idle
/// while the GPU runs the rest of a layer, and at this size that lasts about as long as their
/// upload.
const CHOICES_TO_PREFETCH_ALL: usize = 32;
/// The least part of an upload that must be free for it to be worth a prediction that may be wrong.
const LEAST_HEAD_START: f64 = 0.25;

/// How often each expert of a layer was chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertUsage {
    pub tokens: u64,
    pub counts: Vec<u64>,
}

impl ExpertUsage {
    pub fn none(experts: usize) -> Self {
        Self { tokens: 0, counts: vec![0; experts] }
    }
}

/// How the experts that a step misses are divided between the bus and the fallback device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum MissHandling {
    /// They are divided by these costs, so that both end together.
    ByCost(Costs),
    /// Every absent expert is streamed, chosen or not, so that uploads can start before the step.
    StreamAll,
}

/// Where the experts of one step run, apart from those that were cached.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExpertAssignment {
    /// The experts that are streamed whether or not they were chosen, so that their uploads can
    /// start early. They are in rising order.
    pub prefetched: Vec<usize>,
    /// The experts that are streamed after those, in rising order.
    pub streamed: Vec<usize>,
    /// The prefetched or streamed experts that become cached, each with its slot.
    pub admitted: Vec<(usize, usize)>,
    /// The experts that the fallback device computes.
    pub on_fallback: Vec<usize>,
    /// How many choices fell on cached experts, on streamed ones and on the fallback device.
    pub choices: [u64; 3],
}

/// The replacement policy of one layer: its cached experts, and the score of every expert.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    slots: Vec<u32>,
    capacity: usize,
    means: Vec<[f32; MEANS.len()]>,
    usage: ExpertUsage,
    /// Running sums for [`Self::trust`]: the covariance of the scores with the choices that followed
    /// them, and the variance of the scores.
    moments: [f64; 2],
    /// The absent experts that the coming step is predicted to choose, and that are prefetched.
    predicted: Vec<usize>,
    /// How many of those will still be on the bus when that step begins.
    backlog: f64,
}

impl Policy {
    /// Starts with the `capacity` most used experts, once the first `skipped` are left out.
    pub fn new(usage: ExpertUsage, capacity: usize, skipped: usize) -> Self {
        let mut order = Vec::from_iter(0..usage.counts.len());
        order.sort_by_key(|&expert| std::cmp::Reverse(usage.counts[expert]));
        let mut slots = vec![PADDING; order.len()];
        for (slot, &expert) in (0..).zip(order.iter().cycle().skip(skipped).take(capacity)) {
            slots[expert] = slot;
        }
        let mean = |&count: &u64| [(count as f32 / usage.tokens.max(1) as f32).min(1.0); _];
        let means = usage.counts.iter().map(mean).collect();
        Self {
            slots,
            capacity,
            means,
            usage,
            moments: [0.0; 2],
            predicted: Vec::new(),
            backlog: 0.0,
        }
    }

    /// Returns the policy with another number of slots, which the highest scores take.
    pub(super) fn resized(&self, capacity: usize) -> Self {
        let mut order = Vec::from_iter(0..self.slots.len());
        order.sort_by(|&a, &b| score(&self.means[b]).total_cmp(&score(&self.means[a])));
        let mut slots = vec![PADDING; order.len()];
        (0..).zip(&order[..capacity]).for_each(|(slot, &expert)| slots[expert] = slot);
        Self { slots, capacity, predicted: Vec::new(), backlog: 0.0, ..self.clone() }
    }

    /// Returns the number of cached experts.
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Returns each expert's slot, or [`PADDING`] if it is not cached.
    pub fn slots(&self) -> &[u32] {
        &self.slots
    }

    pub fn usage(&self) -> &ExpertUsage {
        &self.usage
    }

    /// Returns the cached experts, in rising order.
    pub(super) fn cached(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|&expert| self.slots[expert] != PADDING).collect()
    }

    /// Returns the absent experts among predicted `ids`, the likeliest first. Each token has `chosen`
    /// of them, its best first.
    pub(super) fn absent_among(&self, ids: &[u32], chosen: usize) -> Vec<usize> {
        let mut tokens = Vec::from_iter(ids.chunks(chosen));
        tokens.dedup();
        let mut absent = Vec::new();
        for id in (0..chosen).flat_map(|rank| tokens.iter().map(move |x| x[rank] as usize)) {
            if self.slots.get(id) == Some(&PADDING) && !absent.contains(&id) {
                absent.push(id);
            }
        }
        absent
    }

    /// Has the coming step prefetch the first of `likely`, which are absent. The bus can send
    /// `head_start` experts before that step begins, so those cost nothing if they are wrong.
    pub(super) fn predict(&mut self, mut likely: Vec<usize>, head_start: f64) {
        likely.truncate((head_start + 1.0 - LEAST_HEAD_START) as usize);
        likely.sort_unstable();
        self.backlog = (likely.len() as f64 - head_start).max(0.0);
        self.predicted = likely;
    }

    /// Returns the absent experts that a step with that many choices streams, whatever it chooses.
    pub(super) fn prefetched(&self, choices: usize, miss_handling: MissHandling) -> Vec<usize> {
        let experts = self.slots.len();
        let mut absent = Vec::from_iter((0..experts).filter(|&x| self.slots[x] == PADDING));
        let count = match miss_handling {
            MissHandling::StreamAll => return absent,
            MissHandling::ByCost(_) if !self.predicted.is_empty() => return self.predicted.clone(),
            // Most guesses from the scores would be wrong.
            MissHandling::ByCost(_) if choices < experts => return Vec::new(),
            MissHandling::ByCost(costs) if costs.cpu == 0.0 => return Vec::new(),
            MissHandling::ByCost(_) => absent.len() * choices / (CHOICES_TO_PREFETCH_ALL * experts),
        };
        absent.sort_by(|&a, &b| score(&self.means[b]).total_cmp(&score(&self.means[a])));
        absent.truncate(count);
        absent.sort_unstable();
        absent
    }

    /// Updates the scores and the slots for a step, and returns where its missed experts run. Each
    /// token has `chosen` of `ids`. Ids past the last expert are ignored.
    pub fn assign(
        &mut self,
        ids: &[u32],
        chosen: usize,
        miss_handling: MissHandling,
    ) -> ExpertAssignment {
        let prefetched = self.prefetched(ids.len(), miss_handling);
        let backlog = std::mem::take(&mut self.backlog);
        self.predicted.clear();
        let rows = self.observe(ids, chosen);
        let scores = Vec::from_iter(self.means.iter().map(score));
        let (mut streamed, mut cached): (Vec<_>, Vec<_>) =
            (0..rows.len()).partition(|&expert| self.slots[expert] == PADDING);
        let count = |experts: &[usize]| experts.iter().map(|&expert| rows[expert]).sum::<u64>();
        let by_score = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]);
        cached.sort_by(by_score);
        streamed.retain(|expert| rows[*expert] > 0 && prefetched.binary_search(expert).is_err());

        let mut on_fallback = Vec::new();
        if let MissHandling::ByCost(costs) = miss_handling {
            streamed.sort_by(|a, b| rows[*b].cmp(&rows[*a]).then(by_score(a, b)));
            let weakest = cached.iter().rev().skip(prefetched.len());
            let leads = streamed.iter().zip(weakest).map(|(&new, &old)| scores[new] - scores[old]);
            let saved = leads.map(|lead| f64::from(lead) * self.trust() * PAYBACK_TOKENS);
            let tokens = Vec::from_iter(streamed.iter().map(|&expert| rows[expert]));
            let count = costs.uploaded_count(&tokens, backlog, saved);
            on_fallback = streamed.split_off(count);
        }
        let mut uploaded = [&prefetched[..], &streamed].concat();
        uploaded.sort_by(by_score);
        let swaps = uploaded.iter().zip(cached.iter().rev());
        let admitted = swaps.take_while(|(new, old)| scores[**new] > scores[**old]);
        let admitted = admitted.map(|(&new, &old)| {
            self.slots.swap(new, old);
            (new, self.slots[new] as usize)
        });
        let admitted = admitted.collect();
        streamed.sort_unstable();
        let choices = [count(&cached), count(&uploaded), count(&on_fallback)];
        ExpertAssignment { prefetched, streamed, admitted, on_fallback, choices }
    }

    /// Returns how much of a lead in score has lately shown up in the choices, as the slope of a
    /// regression. It is near 0 where routing is even, and only chance makes an expert look better.
    fn trust(&self) -> f64 {
        let [covariance, variance] = self.moments;
        if variance > 0.0 { (covariance / variance).clamp(0.0, 1.0) } else { 0.0 }
    }

    /// Compares the scores with the number of `tokens` that went on to choose each expert.
    fn update_trust(&mut self, rows: &[u64], tokens: usize) {
        let scores = || self.means.iter().map(|means| f64::from(score(means)));
        let mean = scores().sum::<f64>() / rows.len() as f64;
        let mut moments = self.moments.map(|sum| sum * f64::from(1.0 - MEANS[1].0));
        for (score, &count) in scores().zip(rows) {
            moments[0] += (score - mean) * count as f64 / tokens as f64;
            moments[1] += (score - mean) * (score - mean);
        }
        self.moments = moments;
    }

    /// Updates the running means and the usage, and returns the number of tokens that chose each
    /// expert.
    fn observe(&mut self, ids: &[u32], chosen: usize) -> Vec<u64> {
        // The rows that pad a step are all alike, and must not pass for a trend.
        let mut tokens = Vec::from_iter(ids.chunks(chosen));
        tokens.dedup();
        let mut rows = vec![0; self.slots.len()];
        let mut left = [1.0; MEANS.len()];
        let mut gains = vec![[0.0; MEANS.len()]; rows.len()];
        for token in tokens.iter().rev() {
            for expert in token.iter().map(|&id| id as usize).filter(|&id| id < self.slots.len()) {
                rows[expert] += 1;
                gains[expert] = std::array::from_fn(|i| gains[expert][i] + left[i] * MEANS[i].0);
            }
            left = std::array::from_fn(|i| flush_to_zero(left[i] * (1.0 - MEANS[i].0)));
        }
        if (1..=MAX_PREDICTED_TOKENS).contains(&tokens.len()) {
            self.update_trust(&rows, tokens.len());
        }
        for (expert, means) in self.means.iter_mut().enumerate() {
            *means = std::array::from_fn(|i| flush_to_zero(means[i] * left[i]) + gains[expert][i]);
            self.usage.counts[expert] = self.usage.counts[expert].saturating_add(rows[expert]);
        }
        self.usage.tokens = self.usage.tokens.saturating_add(tokens.len() as u64);
        rows
    }
}

/// Rounds a tiny mean to zero, since denormal numbers are slow.
fn flush_to_zero(mean: f32) -> f32 {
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
        let usage = ExpertUsage { tokens: 10, counts: vec![9, 8, 1, 7, 1, 6, 1, 1] };
        let mut policy = Policy::new(usage, 2, 0);
        let miss_handling = MissHandling::ByCost(Costs::of_bus_share(0.1));
        assert!(policy.prefetched(7, miss_handling).is_empty());
        let ids = Vec::from_iter((0..96).map(|token| token % 8));
        let assignment = policy.assign(&ids, 1, miss_handling);
        assert_eq!(assignment.prefetched, [3, 5]);
        let mut missed =
            [assignment.prefetched, assignment.streamed, assignment.on_fallback].concat();
        missed.sort_unstable();
        assert_eq!(missed, [2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn the_likeliest_absent_experts_of_a_prediction_are_prefetched_once() {
        let mut policy = Policy::new(ExpertUsage::none(16), 2, 0);
        let likely = policy.absent_among(&[1, 9, 4, 7, 9, 0], 3);
        assert_eq!(likely, [7, 9, 4]);
        policy.predict(likely, 1.5);
        let miss_handling = MissHandling::ByCost(Costs::of_bus_share(0.5));
        let assignment = policy.assign(&[9, 1, 12], 3, miss_handling);
        assert_eq!((assignment.prefetched, assignment.on_fallback), (vec![7, 9], vec![12]));
        assert!(policy.assign(&[9, 1, 12], 3, miss_handling).prefetched.is_empty());
    }

    #[test]
    fn it_follows_a_lasting_change_of_routing_but_not_a_single_step() {
        let mut policy = Policy::new(ExpertUsage::none(8), 2, 0);
        let mut step = |ids: [u32; 2]| {
            policy.assign(&ids, 2, MissHandling::ByCost(Costs::of_bus_share(0.0))).choices[0]
        };
        assert_eq!(Vec::from_iter((0..50).map(|_| step([4, 5])))[10..], [2; 40]);
        assert_eq!([step([6, 7]), step([4, 5])], [0, 2]);
        assert_eq!((0..50).map(|_| step([6, 7])).last(), Some(2));
    }

    /// Returns the hits and the uploads in 1,000 tokens that each choose 8 of 512 experts. They
    /// choose among `among` neighbouring ones, which move on by one every fourth token.
    fn replay(among: u32, bus_share: f64) -> [u64; 2] {
        let mut policy = Policy::new(ExpertUsage::none(512), 128, 0);
        let mut random = fastrand::Rng::with_seed(0);
        let miss_handling = MissHandling::ByCost(Costs::of_bus_share(bus_share));
        (0..1000).fold([0; 2], |[hits, sent], token| {
            let ids = random.choose_multiple((0..among).map(|x| (200 + token / 4 + x) % 512), 8);
            let choices = policy.assign(&ids, 8, miss_handling).choices;
            [hits + choices[0], sent + choices[1]]
        })
    }

    #[test]
    fn a_slow_bus_follows_a_drifting_topic_but_uploads_next_to_nothing_if_routing_is_even() {
        let [hits, _] = replay(40, 0.1);
        assert!(hits > 8000 * 3 / 5, "{hits}");
        let [_, sent] = replay(512, 0.1);
        assert!(sent < 8000 / 100, "{sent}");
    }

    #[test]
    fn a_resized_policy_keeps_the_highest_scores() {
        let usage = ExpertUsage { tokens: 10, counts: vec![1, 8, 2, 7, 3] };
        let smaller = Policy::new(usage, 3, 0).resized(1);
        assert_eq!([smaller.cached(), smaller.resized(4).cached()], [vec![1], vec![1, 2, 3, 4]]);
    }

    #[test]
    fn padding_counts_once_and_a_profile_chooses_the_start() {
        let mut policy = Policy::new(ExpertUsage::none(4), 1, 0);
        policy.assign(&[3, 1, 3, 2, 2, 2, 2, 2], 1, MissHandling::StreamAll);
        assert_eq!(policy.usage().counts, [0, 1, 1, 2]);
        let slots = |skipped| Policy::new(policy.usage().clone(), 1, skipped).slots;
        assert_eq!([slots(0)[3], slots(1)[1]], [0, 0]);
    }
}
