//! The cost model that divides a step's missing experts between the bus and the CPU.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

/// What each row after the first adds to the CPU's time for an expert, unless that is measured.
const USUAL_ROW_COST: f64 = 0.35;
/// A miss counts as at least this part of an upload, so that the cache follows the routing even
/// where the bus is to carry nothing.
const LEAST_MISS_COST: f64 = 1.0 / 9.0;

/// The time that one expert takes in each place. Only the ratios matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// The time to upload it, however many tokens chose it.
    pub bus: f64,
    /// The CPU's time to compute it for one token.
    pub cpu: f64,
    /// What each further token adds to the CPU's time.
    pub cpu_row: f64,
}

impl Costs {
    /// Returns the costs at which the bus carries `share` of the experts that have one token each.
    pub fn of_bus_share(share: f64) -> Self {
        Self { bus: 1.0 - share, cpu: share, cpu_row: USUAL_ROW_COST * share }
    }

    /// Returns the part of the experts with one token each that the bus carries.
    pub fn bus_share(&self) -> f64 {
        self.cpu / (self.cpu + self.bus)
    }

    /// Returns how many of the first experts to stream, so that the bus and the CPU end as early as
    /// they can. `rows` has the number of tokens that chose each expert. The bus has yet to send
    /// `backlog` other experts.
    fn streamed_count(&self, rows: impl Iterator<Item = u64>, backlog: f64) -> usize {
        let times = Vec::from_iter(rows.map(|rows| self.on_cpu(rows)));
        let mut on_cpu: f64 = times.iter().sum();
        let gains = |&(uploaded, time): &(usize, &f64)| {
            let is_sooner = (backlog + (uploaded + 1) as f64) * self.bus < on_cpu;
            on_cpu -= time;
            is_sooner
        };
        times.iter().enumerate().take_while(gains).count()
    }

    /// Returns [`Self::streamed_count`], plus the further experts that are worth the delay. `saved`
    /// has the later misses that each expert should save once it is cached.
    pub(super) fn uploaded_count(
        &self,
        rows: &[u64],
        backlog: f64,
        saved: impl Iterator<Item = f64>,
    ) -> usize {
        let end = |count: usize| {
            let on_cpu: f64 = rows[count..].iter().map(|&rows| self.on_cpu(rows)).sum();
            on_cpu.max((backlog + count as f64) * self.bus)
        };
        let miss = self.cpu.max(LEAST_MISS_COST * self.bus);
        let streamed = self.streamed_count(rows.iter().copied(), backlog);
        let pays = |&(index, saved): &(usize, f64)| saved * miss > end(index + 1) - end(index);
        streamed + saved.enumerate().skip(streamed).take_while(pays).count()
    }

    fn on_cpu(&self, rows: u64) -> f64 {
        self.cpu + self.cpu_row * (rows - 1) as f64
    }
}

impl Sum for Costs {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bus: sum.bus + part.bus,
            cpu: sum.cpu + part.cpu,
            cpu_row: sum.cpu_row + part.cpu_row,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_are_shared_so_that_both_end_together() {
        let streamed_count = |rows: &[u64], share| {
            Costs::of_bus_share(share).streamed_count(rows.iter().copied(), 0.0)
        };
        assert_eq!([0.0, 0.1, 0.5, 0.75, 1.0].map(|x| streamed_count(&[1; 8], x)), [0, 0, 4, 6, 8]);
        // One of 21 rows would take the CPU as long as 8 experts take the bus.
        assert_eq!(streamed_count(&[21, 21, 21, 1], 0.5), 3);
        assert_eq!(Costs::of_bus_share(0.5).streamed_count([1; 8].into_iter(), 2.0), 3);
    }

    #[test]
    fn no_other_division_ends_sooner() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let costs = Costs { bus: random.f64(), cpu: random.f64(), cpu_row: random.f64() };
            let mut rows = Vec::from_iter((0..random.usize(..30)).map(|_| random.u64(1..9)));
            rows.sort_by(|a, b| b.cmp(a));
            let end = |streamed_count: usize| {
                let on_cpu = rows[streamed_count..].iter();
                let cpu: f64 = on_cpu.map(|&x| costs.cpu + costs.cpu_row * (x - 1) as f64).sum();
                cpu.max(streamed_count as f64 * costs.bus)
            };
            let found = end(costs.streamed_count(rows.iter().copied(), 0.0));
            assert!((0..=rows.len()).all(|other| found <= end(other) + 1e-9), "{costs:?} {rows:?}");
        }
    }
}
