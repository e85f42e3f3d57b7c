//! Decides which experts of a layer are cached, and where each of the others runs.
//!
//! It sees only expert ids, so the same tokens always give the same decisions.

use std::cmp::Reverse;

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
/// Uploads that would fill no more than one in this many slots are all cached, whatever their scores.
/// Losing so few of the weakest costs little, and the GPU then lays each upload out only once.
const SLOTS_PER_FORCED_ADMISSION: usize = 8;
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
        order.sort_by_key(|&expert| Reverse(usage.counts[expert]));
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
        order.sort_by_key(|&expert| self.rank(expert));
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
        (0..self.slots.len()).filter(|&expert| self.is_cached(expert)).collect()
    }

    /// Returns the cached experts in rising order, each with its slot.
    pub(super) fn placements(&self) -> Vec<(usize, usize)> {
        self.cached().into_iter().map(|expert| (expert, self.slots[expert] as usize)).collect()
    }

    fn is_cached(&self, expert: usize) -> bool {
        self.slots[expert] != PADDING
    }

    fn score(&self, expert: usize) -> f32 {
        score(&self.means[expert])
    }

    /// Returns a key that sorts the experts with the highest scores first.
    fn rank(&self, expert: usize) -> (Reverse<u32>, usize) {
        // Floats that are not negative sort as their bits do.
        (Reverse(self.score(expert).to_bits()), expert)
    }

    /// Returns up to `count` cached experts with the lowest scores, the lowest first.
    fn weakest(&self, count: usize) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let mut ranks = Vec::from_iter(self.cached().into_iter().map(|x| Reverse(self.rank(x))));
        if count < ranks.len() {
            ranks.select_nth_unstable(count);
            ranks.truncate(count);
        }
        ranks.sort_unstable();
        ranks.into_iter().map(|Reverse((_, expert))| expert).collect()
    }

    fn admits_all(&self, uploads: usize) -> bool {
        uploads * SLOTS_PER_FORCED_ADMISSION <= self.capacity
    }

    /// Gives an absent expert the slot of a cached one, and returns it with that slot.
    fn replace(&mut self, (new, old): (usize, usize)) -> (usize, usize) {
        self.slots.swap(new, old);
        (new, self.slots[new] as usize)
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

    /// Caches the predicted experts if they are few, before it is known whether they are chosen.
    /// Returns them in rising order, each with its slot.
    pub(super) fn admit_predicted(&mut self) -> Vec<(usize, usize)> {
        let absent = self.predicted_absent();
        let weakest = self.weakest(if self.admits_all(absent.len()) { absent.len() } else { 0 });
        absent.into_iter().zip(weakest).map(|pair| self.replace(pair)).collect()
    }

    fn predicted_absent(&self) -> Vec<usize> {
        self.predicted.iter().copied().filter(|&expert| !self.is_cached(expert)).collect()
    }

    /// Returns the absent experts that a step with that many choices streams, whatever it chooses.
    pub(super) fn prefetched(&self, choices: usize, miss_handling: MissHandling) -> Vec<usize> {
        let experts = self.slots.len();
        let absent = || Vec::from_iter((0..experts).filter(|&expert| !self.is_cached(expert)));
        match miss_handling {
            MissHandling::StreamAll => absent(),
            MissHandling::ByCost(_) if !self.predicted.is_empty() => self.predicted_absent(),
            // With fewer choices, most guesses from the scores would be wrong.
            MissHandling::ByCost(costs) if choices < experts || costs.cpu == 0.0 => Vec::new(),
            MissHandling::ByCost(_) => {
                let mut best = absent();
                best.sort_by_key(|&expert| self.rank(expert));
                best.truncate(best.len() * choices / (CHOICES_TO_PREFETCH_ALL * experts));
                best.sort_unstable();
                best
            }
        }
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
        let predicted = std::mem::take(&mut self.predicted);
        let backlog = std::mem::take(&mut self.backlog);
        let rows = self.observe(ids, chosen);
        let mut choices = [0; 3];
        let mut streamed = Vec::new();
        for (expert, &tokens) in rows.iter().enumerate().filter(|&(_, &tokens)| tokens > 0) {
            let is_hit = self.is_cached(expert) && !predicted.contains(&expert);
            choices[usize::from(!is_hit)] += tokens;
            if !self.is_cached(expert) && prefetched.binary_search(&expert).is_err() {
                streamed.push(expert);
            }
        }
        let weakest = self.weakest(prefetched.len() + streamed.len());

        let mut on_fallback = Vec::new();
        if let MissHandling::ByCost(costs) = miss_handling {
            // Padding rows cost the CPU as much as any others.
            let rows = self.counts(ids);
            streamed.sort_by_key(|&expert| (Reverse(rows[expert]), self.rank(expert)));
            let pairs = streamed.iter().zip(weakest.iter().skip(prefetched.len()));
            let leads = pairs.map(|(&new, &old)| self.score(new) - self.score(old));
            let saved = leads.map(|lead| f64::from(lead) * self.trust() * PAYBACK_TOKENS);
            let tokens = Vec::from_iter(streamed.iter().map(|&expert| rows[expert]));
            let count = costs.uploaded_count(&tokens, backlog, saved);
            on_fallback = streamed.split_off(count);
        }
        choices[2] = on_fallback.iter().map(|&expert| rows[expert]).sum();
        choices[1] -= choices[2];

        let mut uploaded = [&prefetched[..], &streamed].concat();
        uploaded.sort_by_key(|&expert| self.rank(expert));
        let admits_all = self.admits_all(uploaded.len());
        let gains = |&(new, old): &(usize, usize)| admits_all || self.score(new) > self.score(old);
        let pairs = Vec::from_iter(uploaded.into_iter().zip(weakest).take_while(gains));
        let admitted = pairs.into_iter().map(|pair| self.replace(pair)).collect();
        streamed.sort_unstable();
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

    /// Returns how often each expert is among `ids`.
    fn counts<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Vec<u64> {
        let mut counts = vec![0; self.slots.len()];
        for &id in ids {
            counts.get_mut(id as usize).into_iter().for_each(|count| *count += 1);
        }
        counts
    }

    /// Updates the running means and the usage, and returns the number of tokens that chose each
    /// expert.
    fn observe(&mut self, ids: &[u32], chosen: usize) -> Vec<u64> {
        // The rows that pad a step choose as its last token does, and must not pass for a trend.
        let mut tokens = Vec::from_iter(ids.chunks(chosen));
        while matches!(tokens[..], [.., before, last] if before == last) {
            tokens.pop();
        }
        let experts = self.slots.len();
        let known = |&id: &u32| Some(id as usize).filter(|&id| id < experts);
        let rows = self.counts(tokens.iter().copied().flatten());
        if (1..=MAX_PREDICTED_TOKENS).contains(&tokens.len()) {
            self.update_trust(&rows, tokens.len());
        }
        let kept = MEANS.map(|(weight, _)| flush_to_zero((1.0 - weight).powi(tokens.len() as i32)));
        for means in &mut self.means {
            *means = std::array::from_fn(|i| flush_to_zero(means[i] * kept[i]));
        }
        let mut weights = MEANS.map(|(weight, _)| weight);
        for token in tokens.iter().rev() {
            for expert in token.iter().filter_map(known) {
                self.means[expert] = std::array::from_fn(|i| self.means[expert][i] + weights[i]);
                self.usage.counts[expert] = self.usage.counts[expert].saturating_add(1);
            }
            weights = std::array::from_fn(|i| flush_to_zero(weights[i] * (1.0 - MEANS[i].0)));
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
    fn a_few_uploads_take_the_weakest_slots_and_a_predicted_expert_is_no_hit() {
        let counts =
            Vec::from_iter((0..32).map(|expert| if expert < 16 { 99 - expert } else { 0 }));
        let mut policy = Policy::new(ExpertUsage { tokens: 100, counts }, 16, 0);
        policy.predict(vec![21, 20], 2.0);
        assert_eq!(policy.admit_predicted(), [(20, 15), (21, 14)]);
        let assignment =
            policy.assign(&[0, 20, 30], 3, MissHandling::ByCost(Costs::of_bus_share(1.0)));
        // The wrong prediction is the first to go.
        assert_eq!((assignment.choices, assignment.admitted), ([1, 2, 0], vec![(30, 14)]));
        assert!(assignment.prefetched.is_empty());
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
    fn the_expert_that_padding_repeats_is_streamed_first() {
        let mut policy = Policy::new(ExpertUsage::none(32), 0, 0);
        let ids = [[0, 1, 0, 2].as_slice(), &[3; 12]].concat();
        let assignment = policy.assign(&ids, 1, MissHandling::ByCost(Costs::of_bus_share(0.2)));
        assert_eq!((assignment.streamed, assignment.choices), (vec![3], [0, 1, 4]));
    }

    #[test]
    fn padding_counts_once_and_a_profile_chooses_the_start() {
        let mut policy = Policy::new(ExpertUsage::none(4), 1, 0);
        policy.assign(&[1, 3, 3, 2, 2, 2, 2, 2], 1, MissHandling::StreamAll);
        assert_eq!(policy.usage().counts, [0, 1, 1, 2]);
        let slots = |skipped| Policy::new(policy.usage().clone(), 1, skipped).slots;
        assert_eq!([slots(0)[3], slots(1)[1]], [0, 0]);
    }
}
