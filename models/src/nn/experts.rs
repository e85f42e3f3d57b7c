//! The sparse mixture of experts.

use strata_core::{Builder, Unary, Value, dims};

use super::linear::Linear;
use super::mlp::{GatedActivation, Mlp};
use super::module::Module;
use super::params::Params;
use crate::error::Result;

/// A sparse mixture of experts (arXiv:1701.06538). A router scores the experts for each token, and
/// the token's result is a weighted sum over the best few, each of which is a gated MLP.
///
/// The router is the [`Linear`] layer `ffn_gate_inp`. The experts are the stacks `ffn_gate_exps`,
/// `ffn_up_exps` and `ffn_down_exps`, whose weights are `[num_experts, out_features, in_features]`.
///
/// ```
/// use strata_models::nn::{MixtureOfExperts, Mlp};
///
/// // Each token goes through 8 of 128 experts, and through one that all tokens share.
/// let mut experts = MixtureOfExperts::new(2048, 768, 128, 8);
/// experts.shared_expert = Some(Mlp::new(2048, 512));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MixtureOfExperts {
    /// The length of a token's input and output.
    pub hidden_size: usize,
    /// The number of outputs of each expert's gate and up projection.
    pub intermediate_size: usize,
    /// The number of experts that the router chooses from.
    pub num_experts: usize,
    /// The number of experts that each token goes through.
    pub top_k: usize,
    /// Whether the softmax is over the chosen experts alone, so that their weights add up to 1.
    pub normalize_top_k: bool,
    /// Whether the router and the experts have biases.
    pub bias: bool,
    /// The function that joins each expert's gate and up projection.
    pub activation: GatedActivation,
    /// An MLP that every token goes through. Its names end in `_shexp`, and its result is weighted
    /// by the sigmoid of a score from `ffn_gate_inp_shexp.weight` `[1, hidden_size]`.
    pub shared_expert: Option<Mlp>,
}

impl MixtureOfExperts {
    /// Returns experts with SwiGLU, weights that add up to 1, no biases and no shared expert.
    pub fn new(
        hidden_size: usize,
        intermediate_size: usize,
        num_experts: usize,
        top_k: usize,
    ) -> Self {
        Self {
            hidden_size,
            intermediate_size,
            num_experts,
            top_k,
            normalize_top_k: true,
            bias: false,
            activation: GatedActivation::swiglu(),
            shared_expert: None,
        }
    }

    /// Adds the router and the experts that it chooses.
    fn routed(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let Self { hidden_size, intermediate_size, .. } = *self;
        let router = Linear::new(hidden_size, self.num_experts).with_bias(self.bias);
        let scores = router.forward(g, w, "ffn_gate_inp", x)?;
        let ids = g.top_k(scores, self.top_k)?;
        let weights = match self.normalize_top_k {
            true => g.softmax(g.pick(scores, ids)?)?,
            false => g.pick(g.softmax(scores)?, ids)?,
        };
        let project = |name, x, shape| self.project(g, w, name, [x, ids], shape);
        let gate = project("ffn_gate_exps", x, [intermediate_size, hidden_size])?;
        let up = project("ffn_up_exps", x, [intermediate_size, hidden_size])?;
        let activated = self.activation.apply(g, gate, up)?;
        let results = project("ffn_down_exps", activated, [hidden_size, intermediate_size])?;
        Ok(g.mix(results, weights)?)
    }

    /// Multiplies `x` by the matrix of each of the experts `ids` in the stack `name`.
    fn project(
        &self,
        g: &Builder,
        w: &Params,
        name: &str,
        [x, ids]: [Value; 2],
        [out_features, in_features]: [usize; 2],
    ) -> Result<Value> {
        let _scope = g.scope(name);
        let count = self.num_experts;
        let bias = self.bias.then(|| w.bias(name, &[count, out_features])).transpose()?;
        let y =
            g.expert_matmul(x, w.weight(name, &[count, out_features, in_features])?, ids, bias)?;
        // A scale would have to come before the bias, so such a file's is left unused and refused.
        let scales = if self.bias { None } else { w.scales(name, count)? };
        let Some(scales) = scales else { return Ok(y) };
        Ok(g.mul(y, g.gather(g.reshape(scales, dims![count, 1])?, ids)?)?)
    }
}

impl Module for MixtureOfExperts {
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let Some(shared_expert) = &self.shared_expert else { return self.routed(g, w, x) };
        let score =
            g.matmul(x, w.reshaped_weight("ffn_gate_inp_shexp", &[1, self.hidden_size])?)?;
        let weight = g.unary(Unary::Sigmoid, score)?;
        let shared = g.mul(shared_expert.forward_with_suffix(g, w, "_shexp", x)?, weight)?;
        Ok(g.add(self.routed(g, w, x)?, shared)?)
    }
}
