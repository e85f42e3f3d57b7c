//! Counts the device memory that an expert cache will take, before it is made.

use std::collections::HashSet;

use strata_core::{Graph, Op, Spec};

use super::options::ExpertCacheOptions;
use super::stack::{STACKS_PER_TASK, resized};

/// The shapes and types of the stacks of experts that one device serves.
#[derive(Clone, Debug, Default)]
pub struct Stacks(Vec<Spec>);

impl FromIterator<Spec> for Stacks {
    fn from_iter<I: IntoIterator<Item = Spec>>(specs: I) -> Self {
        Self(specs.into_iter().filter(|spec| spec.shape.len() == 3).collect())
    }
}

impl Stacks {
    /// Finds the stacks that a graph multiplies by.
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

    /// Returns the size of all the experts, as their file has them.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(Spec::bytes).sum()
    }

    /// Returns the device memory for the cached experts, the streamed ones and the table of slots.
    pub fn device_bytes(&self, options: &ExpertCacheOptions) -> usize {
        self.buffers(options).iter().map(|(spec, count)| spec.bytes() * count).sum()
    }

    /// Returns the buffers that the expert cache allocates, and how many of each. Those with three
    /// axes are weights.
    pub fn buffers(&self, options: &ExpertCacheOptions) -> Vec<(Spec, usize)> {
        if options.holds_all() {
            return self.0.iter().map(|stack| (stack.clone(), 1)).collect();
        }
        let words = |len| Spec { dtype: strata_core::DType::U32, shape: vec![len] };
        let mut buffers = Vec::new();
        let mut kinds = HashSet::new();
        let mut staging_len = 0;
        for stack in &self.0 {
            let slots = options.slots(stack);
            let batch_len = options.batch_len(stack);
            buffers.extend((slots > 0).then(|| (resized(stack, slots), 1)));
            buffers
                .extend(kinds.insert(stack).then(|| (resized(stack, batch_len), STACKS_PER_TASK)));
            staging_len = staging_len.max(options.batch_bytes(stack));
        }
        buffers.extend(self.0.iter().map(|stack| stack.shape[0]).max().map(|len| (words(len), 1)));
        buffers.extend(
            (staging_len > 0)
                .then(|| (words(staging_len / 4), options.staging_buffers(staging_len))),
        );
        buffers
    }

    /// Returns the largest [`ExpertCacheOptions::share`] that takes no more than `budget` bytes.
    pub fn share_within(&self, budget: usize, options: &ExpertCacheOptions) -> Option<f64> {
        let most = self.0.iter().map(|stack| stack.shape[0]).max().unwrap_or(1);
        let fits = |&share: &f64| {
            self.device_bytes(&ExpertCacheOptions { share, ..options.clone() }) <= budget
        };
        (0..=most).rev().map(|slots| slots as f64 / most as f64).find(fits)
    }
}
