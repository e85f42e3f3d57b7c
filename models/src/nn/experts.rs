//! The sparse mixture of experts.

use strata_core::{Binary, Builder, ExpertGroups, Op, Reduce, Unary, Value, dims};

use super::decoder::scaled;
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
    /// Whether the weights of the chosen experts are made to add up to 1.
    pub normalize_top_k: bool,
    /// If set, experts are scored by a sigmoid in place of a softmax.
    pub sigmoid: Option<SigmoidRouting>,
    /// A factor on the weighted sum of the chosen experts.
    pub scale: f32,
    /// Whether the router and the experts have biases.
    pub bias: bool,
    /// The function that joins each expert's gate and up projection.
    pub activation: GatedActivation,
    /// If set, experts have no gate, and this function of the up projection replaces `activation`.
    pub ungated: Option<Unary>,
    /// If set, experts work on vectors of this length, between the [`Linear`] layers
    /// `ffn_latent_down` and `ffn_latent_up`.
    pub latent_size: Option<usize>,
    /// An MLP that every token goes through. Its names end in `_shexp`.
    pub shared_expert: Option<Mlp>,
    /// Whether the shared expert's result is weighted by the sigmoid of a score from
    /// `ffn_gate_inp_shexp.weight` `[1, hidden_size]`.
    pub weighs_shared_expert: bool,
}

/// The routing of DeepSeek-V3 (arXiv:2412.19437), in which each expert's score is a sigmoid.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SigmoidRouting {
    /// Whether `exp_probs_b.bias` `[num_experts]` is added to the scores for the choice of experts.
    /// It has no part in their weights.
    pub selection_bias: bool,
    /// The groups that the choice is limited to.
    pub groups: Option<ExpertGroups>,
    /// What is added to the sum of the chosen scores, before they are divided by it.
    pub eps: f32,
}

impl Default for SigmoidRouting {
    /// Returns routing with a selection bias and no groups.
    fn default() -> Self {
        Self { selection_bias: true, groups: None, eps: 1e-20 }
    }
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
            sigmoid: None,
            scale: 1.0,
            bias: false,
            activation: GatedActivation::swiglu(),
            ungated: None,
            latent_size: None,
            shared_expert: None,
            weighs_shared_expert: true,
        }
    }

    /// Adds the router, and returns the ids and the weights of each token's experts.
    pub fn route(&self, g: &Builder, w: &Params, x: Value) -> Result<[Value; 2]> {
        let router = Linear::new(self.hidden_size, self.num_experts).with_bias(self.bias);
        let logits = router.forward(g, w, "ffn_gate_inp", x)?;
        let Some(SigmoidRouting { selection_bias, groups, eps }) = self.sigmoid else {
            let ids = g.top_k(logits, self.top_k)?;
            let weights = match self.normalize_top_k {
                true => g.softmax(g.pick(logits, ids)?)?,
                false => g.pick(g.softmax(logits)?, ids)?,
            };
            return Ok([ids, weights]);
        };
        let scores = g.unary(Unary::Sigmoid, logits)?;
        let ranked = match selection_bias {
            true => g.add(scores, w.tensor("exp_probs_b.bias", &[self.num_experts])?)?,
            false => scores,
        };
        let ids = g.apply(Op::TopK { k: self.top_k, groups }, &[ranked])?;
        let mut weights = g.pick(scores, ids)?;
        if self.normalize_top_k {
            let total = g.add(g.reduce(Reduce::Sum, weights, 1)?, g.scalar(eps))?;
            weights = g.binary(Binary::Div, weights, total)?;
        }
        Ok([ids, weights])
    }

    /// Adds the experts that [`Self::route`] chose, and returns their weighted sum.
    pub fn mix(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        [ids, weights]: [Value; 2],
    ) -> Result<Value> {
        let size = self.latent_size.unwrap_or(self.hidden_size);
        let project = |name, x, shape| self.project(g, w, name, [x, ids], shape);
        let widen = |name| project(name, x, [self.intermediate_size, size]);
        let activated = match self.ungated {
            Some(function) => g.unary(function, widen("ffn_up_exps")?)?,
            None => self.activation.apply(g, widen("ffn_gate_exps")?, widen("ffn_up_exps")?)?,
        };
        let results = project("ffn_down_exps", activated, [size, self.intermediate_size])?;
        scaled(g, g.mix(results, weights)?, self.scale)
    }

    /// Adds the router and the experts that it chooses.
    fn routed(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let choice = self.route(g, w, x)?;
        let Some(latent_size) = self.latent_size else { return self.mix(g, w, x, choice) };
        let x = Linear::new(self.hidden_size, latent_size).forward(g, w, "ffn_latent_down", x)?;
        let mixed = self.mix(g, w, x, choice)?;
        Linear::new(latent_size, self.hidden_size).forward(g, w, "ffn_latent_up", mixed)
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
        let scales = if self.bias { None } else { w.scales(name, &[count, out_features])? };
        let Some(scales) = scales else { return Ok(y) };
        let is_per_row = g.type_of(scales)?.shape.len() == 2;
        let table = if is_per_row { scales } else { g.reshape(scales, dims![count, 1])? };
        Ok(g.mul(y, g.gather(table, ids)?)?)
    }
}

impl Module for MixtureOfExperts {
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        let Some(shared_expert) = &self.shared_expert else { return self.routed(g, w, x) };
        if !self.weighs_shared_expert {
            let shared = shared_expert.forward_with_suffix(g, w, "_shexp", x)?;
            return Ok(g.add(self.routed(g, w, x)?, shared)?);
        }
        let score =
            g.matmul(x, w.reshaped_weight("ffn_gate_inp_shexp", &[1, self.hidden_size])?)?;
        let weight = g.unary(Unary::Sigmoid, score)?;
        let shared = g.mul(shared_expert.forward_with_suffix(g, w, "_shexp", x)?, weight)?;
        Ok(g.add(self.routed(g, w, x)?, shared)?)
    }
}
