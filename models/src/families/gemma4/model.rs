//! The graph of Gemma 4.

use strata_core::decoder::{KvLayer, Step, TOKENS};
use strata_core::{Attention, Builder, Unary, Value, dims};

use crate::error::Result;
use crate::families::common::expert_stacks::{self, ExpertTensors, ROUTER};
use crate::families::common::{Family, Forward, keep_language_model};
use crate::formats::weights::Weights;
use crate::nn::{
    Linear, LmHead, MixtureOfExperts, Mlp, Module, Params, RmsNorm, SelfAttention, StepContext,
    TensorNames, TokenEmbedding, split_heads,
};

const TENSOR_NAMES: &TensorNames = &[
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("layer_output_scale.weight", "layer_scalar"),
    // Beside experts
    ("ffn_gate_inp.scale", "router.scale"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    // Per-layer embeddings
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];
const EXPERT_SCALES: &str = "router.per_expert_scale";

pub(super) struct Gemma4 {
    pub embedding: TokenEmbedding,
    /// The length of each layer's own embedding of a token, in the models that have them.
    pub per_layer_size: Option<usize>,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    pub head: LmHead,
}

pub(super) struct Block {
    pub attention: GemmaAttention,
    /// The earlier layer whose KV cache this one attends to, if it has none of its own.
    pub kv_source: Option<usize>,
    pub mlp: Mlp,
    pub experts: Option<MixtureOfExperts>,
}

/// Attention that normalizes the heads of values too.
pub(super) struct GemmaAttention {
    pub heads: SelfAttention,
    /// Whether the projection to keys gives the values as well.
    pub keys_are_values: bool,
}

impl Family for Gemma4 {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let norm = &self.norm;
        let context = StepContext::new(step);
        for block in &self.blocks {
            context.rotations(g, &block.attention.heads.rope)?;
        }
        let mut x = step.with_image_embeddings(g, self.embedding.forward(g, w, step.tokens)?)?;
        let per_layer = self.per_layer_size.map(|size| self.per_layer_inputs(g, w, x, step, size));
        let per_layer = per_layer.transpose()?.zip(self.per_layer_size);

        let mut caches = Vec::<KvLayer>::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let _scope = g.layer(format!("block.{index}"));
            let w = &w.layer(index);
            let shared = block.kv_source.map(|source| caches[source]);
            let h = norm.forward(g, w, "attn_norm", x)?;
            let (h, cache) = block.attention.forward(g, w, h, norm, shared, &context)?;
            caches.push(cache);
            x = g.add(x, norm.forward(g, w, "post_attention_norm", h)?)?;

            let h = block.feed_forward(g, w, x, norm)?;
            x = g.add(x, norm.forward(g, w, "post_ffw_norm", h)?)?;

            if let Some((inputs, size)) = per_layer {
                let gate = Linear::new(norm.size, size).forward(g, w, "inp_gate", x)?;
                let own = g.slice(inputs, 1, index * size..(index + 1) * size)?;
                let h = g.mul(g.unary(Unary::GeluTanh, gate)?, own)?;
                let h = Linear::new(size, norm.size).forward(g, w, "proj", h)?;
                x = g.add(x, norm.forward(g, w, "post_norm", h)?)?;
            }
            x = g.mul(x, w.tensor("layer_output_scale.weight", &[1])?)?;
        }
        let x = norm.forward(g, w, "output_norm", g.gather(x, step.wanted)?)?;
        Ok(Forward { logits: self.head.forward(g, w, x)?, hidden: None })
    }

    fn tensor_names(&self) -> &TensorNames {
        TENSOR_NAMES
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        keep_language_model(weights)?;
        let Some(experts) = &self.blocks[0].experts else { return Ok(()) };
        expert_stacks::stack_all_layers(weights, self.blocks.len(), experts, stack_experts)
    }

    /// The converter stores each expert's scale as that of its last matrix. It takes less time as a
    /// factor on the expert's weight.
    fn arrange_gguf(&self, weights: &mut Weights) -> Result<()> {
        for index in (0..self.blocks.len()).filter(|&index| self.blocks[index].experts.is_some()) {
            let scales = weights.take(&format!("blk.{index}.ffn_down_exps.scale"))?;
            weights.insert(&format!("blk.{index}.{EXPERT_SCALES}"), scales)?;
        }
        Ok(())
    }
}

impl Gemma4 {
    /// Returns every layer's embedding of the tokens, side by side: `[tokens, layers * size]`. Each
    /// is a row of a second table, plus a projection of the tokens' main embedding `x`.
    fn per_layer_inputs(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        step: &Step,
        size: usize,
    ) -> Result<Value> {
        let layers = self.blocks.len();
        let hidden_size = self.norm.size;
        let projection = Linear::new(hidden_size, layers * size);
        let h = projection.forward(g, w, "per_layer_model_proj", x)?;
        let h =
            split_heads(g, g.mul(h, g.scalar((hidden_size as f32).sqrt().recip()))?, layers, size)?;
        let h = self.norm.with_size(size).forward(g, w, "per_layer_proj_norm", h)?;
        let h = g.reshape(h, dims![TOKENS, layers * size])?;

        let table =
            w.weight("per_layer_token_embd", &[self.embedding.vocab_size, layers * size])?;
        let rows = g.mul(g.gather(table, step.tokens)?, g.scalar((size as f32).sqrt()))?;
        Ok(g.mul(g.add(h, rows)?, g.scalar(std::f32::consts::FRAC_1_SQRT_2))?)
    }
}

impl Block {
    /// Adds the MLP, and the experts beside it. Each has norms of its own, and so has the router.
    fn feed_forward(&self, g: &Builder, w: &Params, x: Value, norm: &RmsNorm) -> Result<Value> {
        let dense = self.mlp.forward(g, w, norm.forward(g, w, "ffn_norm", x)?)?;
        let Some(experts) = &self.experts else { return Ok(dense) };
        let dense = norm.forward(g, w, "post_ffw_norm_1", dense)?;

        let scale = w.tensor("ffn_gate_inp.scale", &[norm.size])?;
        let scale = g.mul(scale, g.scalar((norm.size as f32).sqrt().recip()))?;
        let router = w.weight("ffn_gate_inp", &[experts.num_experts, norm.size])?;
        let scores = g.matmul(g.rms_norm(x, scale, norm.eps)?, router)?;
        let ids = g.top_k(scores, experts.top_k)?;
        let weights = g.softmax(g.pick(scores, ids)?)?;
        let scales = w.tensor(EXPERT_SCALES, &[experts.num_experts])?;
        let scales = g.gather(g.reshape(scales, dims![experts.num_experts, 1])?, ids)?;
        let weights = g.mul(weights, g.reshape(scales, dims![TOKENS, experts.top_k])?)?;
        let routed = experts.mix(g, w, norm.forward(g, w, "pre_ffw_norm_2", x)?, [ids, weights])?;
        Ok(g.add(dense, norm.forward(g, w, "post_ffw_norm_2", routed)?)?)
    }
}

impl GemmaAttention {
    /// Adds the layer, which stores keys and values unless it has a `shared` cache. Returns its
    /// result, and the cache that it attended to.
    fn forward(
        &self,
        g: &Builder,
        w: &Params,
        x: Value,
        norm: &RmsNorm,
        shared: Option<KvLayer>,
        context: &StepContext,
    ) -> Result<(Value, KvLayer)> {
        let SelfAttention { num_heads, num_kv_heads, head_dim, ref rope, scale, window, .. } =
            self.heads;
        let norm = norm.with_size(head_dim);
        let rotations = context.rotations(g, rope)?;
        let rotated = |name, x| rope.apply(g, norm.forward(g, w, name, x)?, rotations);
        let [q, k, v] = self.heads.projections(head_dim);
        let project = |linear: Linear, name, heads| {
            split_heads(g, linear.forward(g, w, name, x)?, heads, head_dim)
        };

        let q = rotated("attn_q_norm", project(q, "attn_q", num_heads)?)?;
        let cache = if let Some(shared) = shared {
            // The releases have these tensors in every layer.
            ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|name| w.skip_weight(name));
            shared
        } else {
            let k = project(k, "attn_k", num_kv_heads)?;
            let v = if self.keys_are_values { k } else { project(v, "attn_v", num_kv_heads)? };
            let kv = [rotated("attn_k_norm", k)?, norm.unweighted(g, v)?];
            context.step.store_kv(g, kv, Attention::new(scale).with_window(window))?
        };
        Ok((self.heads.project_output(g, w, cache.attend(g, q, None)?)?, cache))
    }
}

/// Stacks one layer's experts from safetensors.
fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.stack_either("experts")?;
    layer.rename("router.proj.weight", ROUTER)
}
