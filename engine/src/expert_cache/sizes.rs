//! How much of a device's memory a cache takes, known before it is made.

use std::collections::HashSet;

use strata_core::offload::StagingBuffer;
use strata_core::{Graph, Op, Spec};

use super::ExpertCacheOptions;

/// Enough to keep the bus busy while a layer's attention runs.
const MAX_DOCKS: usize = 12;
/// A task has one stack, or two of a kind.
pub(super) const TWINS: usize = 2;

/// The stacks of experts that one device serves.
#[derive(Clone, Debug, Default)]
pub struct Stacks(Vec<Spec>);

impl FromIterator<Spec> for Stacks {
    fn from_iter<I: IntoIterator<Item = Spec>>(specs: I) -> Self {
        Self(specs.into_iter().filter(|spec| spec.shape.len() == 3).collect())
    }
}

impl Stacks {
    pub fn of(graph: &Graph) -> Self {
        let products = graph.nodes().iter().filter(|x| matches!(x.op, Op::ExpertMatMul { .. }));
        let mut seen = HashSet::new();
        let stacks = products.map(|product| product.inputs[1]).filter(|&stack| seen.insert(stack));
        let spec = |stack| match &graph[stack].op {
            Op::Constant(tensor) => Some(tensor.spec().clone()),
            _ => None,
        };
        stacks.filter_map(spec).collect()
    }

    /// Of all the experts, as their file has them.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(Spec::bytes).sum()
    }

    /// The slots, the experts in transit, and the tables.
    pub fn device_bytes(&self, options: &ExpertCacheOptions) -> usize {
        self.buffers(options).iter().map(|(spec, count)| spec.bytes() * count).sum()
    }

    /// What the cache allocates, and how many of each. Those of three axes are weights.
    pub fn buffers(&self, options: &ExpertCacheOptions) -> Vec<(Spec, usize)> {
        if options.holds_all() {
            return self.0.iter().map(|stack| (stack.clone(), 1)).collect();
        }
        let words = |len| Spec { dtype: strata_core::DType::U32, shape: vec![len] };
        let (mut buffers, mut kinds, mut dock) = (Vec::new(), HashSet::new(), 0);
        for stack in &self.0 {
            let (slots, wave) = (options.slots(stack), options.wave(stack));
            buffers.push((words(stack.shape[0]), 1));
            buffers.extend((slots > 0).then(|| (resized(stack, slots), 1)));
            buffers.extend(kinds.insert(stack).then(|| (resized(stack, wave), TWINS)));
            dock = dock.max(wave * StagingBuffer::stride(stack));
        }
        buffers.extend((dock > 0).then(|| (words(dock / 4), options.docks(dock))));
        buffers
    }

    /// The largest [`ExpertCacheOptions::share`] whose cache takes no more than `budget` bytes.
    pub fn share_within(&self, budget: usize, options: &ExpertCacheOptions) -> Option<f64> {
        let most = self.0.iter().map(|stack| stack.shape[0]).max().unwrap_or(1);
        let fits = |&share: &f64| {
            self.device_bytes(&ExpertCacheOptions { share, ..options.clone() }) <= budget
        };
        (0..=most).rev().map(|slots| slots as f64 / most as f64).find(fits)
    }
}

impl ExpertCacheOptions {
    pub(super) fn holds_all(&self) -> bool {
        self.share >= 1.0
    }

    pub(super) fn slots(&self, stack: &Spec) -> usize {
        part(stack, self.share)
    }

    /// The most experts of a stack that cross the bus together.
    pub(super) fn wave(&self, stack: &Spec) -> usize {
        (self.transit / MAX_DOCKS / StagingBuffer::stride(stack)).clamp(1, stack.shape[0])
    }

    pub(super) fn docks(&self, bytes: usize) -> usize {
        (self.transit / bytes).clamp(2, MAX_DOCKS)
    }

    pub(super) fn fit_transit(&mut self, max_buffer: usize) {
        self.transit = self.transit.min(max_buffer.saturating_mul(MAX_DOCKS));
    }
}

/// That share of a stack's experts. One that came from a division must not lose a slot.
pub(super) fn part(stack: &Spec, share: f64) -> usize {
    (stack.shape[0] as f64 * share + 1e-6) as usize
}

pub(super) fn resized(stack: &Spec, experts: usize) -> Spec {
    Spec { dtype: stack.dtype, shape: [&[experts], &stack.shape[1..]].concat() }
}
