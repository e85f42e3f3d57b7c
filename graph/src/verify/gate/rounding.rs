//! The expected results of a kernel that declares that it rounds to 8 bits.

use super::auditor::StageAuditor;
use super::subset::Subset;
use crate::reference::{evaluate, rounded_entries, rounded_product};
use crate::runtime::group::GroupMember;
use crate::task::{Definition, NodeInput};
use crate::{Op, Result, Rounding, Tensor};

impl StageAuditor<'_> {
    /// Returns the reference's value for a result of a projection, with ties going the way of
    /// `found`.
    pub fn projection(
        &self,
        result: &Definition,
        subset: Subset,
        found: &Tensor,
    ) -> Result<Tensor> {
        // List every way to take each product at its lowest or its highest. There are at most two
        // products.
        let mut combinations = vec![Vec::new()];
        for product in self.products_behind(result) {
            let inputs = self.product_inputs(product, subset)?;
            let spec = subset.spec(&product.spec);
            let roundings = self.roundings(product, subset)?;
            let ends = rounded_product(&product.op, &inputs, &spec, &roundings)?;
            let extended = combinations.iter().flat_map(|combination: &Vec<_>| {
                ends.iter().map(move |end| [&combination[..], &[(product, end.clone())]].concat())
            });
            combinations = extended.collect();
        }
        let results =
            combinations.iter().map(|known| StageAuditor { known, ..*self }.node(result, subset));
        nearest_between(found, &results.collect::<Result<Vec<_>>>()?)
    }

    /// Returns the matrix products within the task that a node depends on.
    fn products_behind<'a>(&'a self, node: &'a Definition) -> Vec<&'a Definition> {
        if matches!(node.op, Op::MatMul | Op::HeadMatMul | Op::ExpertMatMul { .. }) {
            return vec![node];
        }
        let behind = |input: &NodeInput| match *input {
            NodeInput::Result(index) => self.products_behind(&self.stage.task.definition[index]),
            _ => Vec::new(),
        };
        node.inputs.iter().flat_map(behind).collect()
    }

    /// Returns the rounding of each sampled row of a product. Under an expert cache it is that of
    /// the device which has just computed the row.
    fn roundings(&self, product: &Definition, subset: Subset) -> Result<Vec<Rounding>> {
        let own = self.stage.kernel.rounding;
        let [_, stack, ids, ..] = product.inputs[..] else {
            return Ok(vec![own; subset.spec(&product.spec).rows()]);
        };
        let cache = GroupMember(self.program.device(), self.stage.device).device().expert_cache();
        let offloaded = cache.map(|cache| cache.offloaded_experts()).unwrap_or_default();
        let last = self.shape(stack)[0] - 1;
        let of_expert = |id: u32| offloaded.get(&last.min(id as usize)).copied().unwrap_or(own);
        Ok(self
            .value(ids, Subset::rows(subset.rows))?
            .to_u32()?
            .into_iter()
            .map(of_expert)
            .collect())
    }
}

/// Returns the reference's value for some slots of an int8 KV cache, with ties going the way of
/// `found`.
pub(super) fn int8_scatter(
    [before, entries, slots]: [&Tensor; 3],
    found: &Tensor,
) -> Result<Tensor> {
    let before = Tensor::from_f32(before.shape(), before.to_f32())?;
    let store = |entries| evaluate(&Op::Scatter, &[&before, &entries, slots], before.spec());
    let results = rounded_entries(entries)?.into_iter().map(store);
    nearest_between(found, &results.collect::<Result<Vec<_>>>()?)
}

/// Moves each element of `found` into the range that `candidates` span.
fn nearest_between(found: &Tensor, candidates: &[Tensor]) -> Result<Tensor> {
    let candidates = Vec::from_iter(candidates.iter().map(Tensor::to_f32));
    let nearest = |(i, found): (usize, f32)| {
        let values = || candidates.iter().map(move |candidate| candidate[i]);
        let lowest = values().fold(f32::INFINITY, f32::min);
        let highest = values().fold(f32::NEG_INFINITY, f32::max);
        // `clamp` would keep a NaN that was found, and it would pass for the reference's own.
        values().find(|x| !x.is_finite()).unwrap_or(found.max(lowest).min(highest))
    };
    Tensor::from_f32(found.shape(), found.to_f32().into_iter().enumerate().map(nearest).collect())
}
