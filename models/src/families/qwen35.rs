//! Qwen3.5 and Qwen3.6. Most layers are a Gated DeltaNet, and every few are gated attention. The
//! MLP is dense, or experts beside one that all tokens share. A head drafts the token after next.

use serde_json::json;
use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use super::common::limits::{MAX_LAYERS, MAX_SIZE};
use super::common::{
    DraftHead, Family, Forward, ModelConfig, expert_stacks, gguf_key, json_key, key, mtp,
};
use super::qwen3_moe::stack_experts;
use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::{
    Decoder, DecoderLayer, DeltaNet, GatedAttention, MixtureOfExperts, Mlp, Module, Params,
    RmsNorm, SequenceModule, TensorNames,
};

pub(super) const TENSOR_NAMES: &TensorNames = &[
    // Gated DeltaNet
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    // The draft head
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.eh_proj", "fc"),
    ("nextn.shared_head_norm", "norm"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let has_experts = config.architecture.starts_with("qwen3_5_moe");
    let layers = HybridLayers::read(config, has_experts, 0.25)?;
    Ok(Box::new(Qwen35::new(config, layers)?))
}

pub(super) struct Qwen35 {
    decoder: Decoder,
    pub layers: HybridLayers,
}

impl Qwen35 {
    pub fn new(config: &ModelConfig, layers: HybridLayers) -> Result<Self> {
        let layer = |&is_recurrent: &bool| match is_recurrent {
            true => layers.block(layers.delta_net.clone(), layers.mlp.clone()),
            false => layers.block(layers.attention.clone(), layers.mlp.clone()),
        };
        let mut decoder = config.decoder(layers.is_recurrent.iter().map(layer))?;
        decoder.norm = layers.norm;
        Ok(Self { decoder, layers })
    }
}

impl Family for Qwen35 {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        mtp::forward(&self.decoder, g, w, step)
    }

    fn tensor_names(&self) -> &TensorNames {
        TENSOR_NAMES
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        self.layers.arrange(weights)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }
}

impl DraftHead for Qwen35 {
    fn hidden_size(&self) -> usize {
        self.decoder.embedding.hidden_size
    }

    fn take_weights(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        self.layers.take_head(weights)
    }

    fn draft(
        &self,
        g: &Builder,
        shared: &Params,
        own: &Params,
        step: &Step,
        hidden: Value,
    ) -> Result<Forward> {
        let layers = &self.layers;
        let block = layers.block(layers.attention.clone(), layers.mlp_of_head(own.weights));
        mtp::draft(&self.decoder, &block, g, [shared, own], step, hidden)
    }
}

/// The layers of Qwen's hybrid models, from which Flash-Next is also made.
pub(super) struct HybridLayers {
    pub norm: RmsNorm,
    pub delta_net: DeltaNet,
    pub attention: GatedAttention,
    pub mlp: HybridMlp,
    /// For each layer, whether it has the DeltaNet in place of attention.
    pub is_recurrent: Vec<bool>,
}

impl HybridLayers {
    /// Reads the layers. `has_experts` and `rotary_factor`, the default fraction of a head that
    /// RoPE rotates, are for config.json, since a GGUF states both.
    pub fn read(config: &mut ModelConfig, has_experts: bool, rotary_factor: f64) -> Result<Self> {
        mtp::exclude_from_num_layers(config)?;
        config.set_json_defaults(json!({"head_dim": 256}));
        config.expect(json_key("attention_bias"), false)?;
        config.expect(json_key("attn_output_gate"), true)?;

        let norm = RmsNorm { zero_centered: true, ..config.rms_norm()? };
        let attention = config.attention(config.partial_rope(rotary_factor)?)?.with_qk_norm(norm);
        let mlp = if has_experts || config.get(gguf_key("expert_count"))?.unwrap_or(0_usize) > 0 {
            let mut experts = config.experts("moe_intermediate_size")?;
            let size = key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
            let size = config.require_size(size, MAX_SIZE)?;
            experts.shared_expert = Some(Mlp::new(config.hidden_size, size));
            HybridMlp::Experts(experts)
        } else {
            HybridMlp::Dense(config.mlp()?)
        };
        Ok(Self {
            norm,
            delta_net: config.delta_net()?,
            attention: GatedAttention(attention),
            mlp,
            is_recurrent: recurrent_layers(config)?,
        })
    }

    fn block(&self, attention: impl SequenceModule + 'static, mlp: HybridMlp) -> DecoderLayer {
        let block = DecoderLayer::new(self.norm, attention, mlp);
        DecoderLayer { mlp_norm_name: "post_attention_norm", ..block }
    }

    /// Gives the language model's tensors their usual names, and stacks the experts.
    pub fn arrange(&self, weights: &mut Weights) -> Result<()> {
        weights.rename_all("model.language_model.", "model.")?;
        let HybridMlp::Experts(experts) = &self.mlp else { return Ok(()) };
        expert_stacks::stack_all_layers(weights, self.is_recurrent.len(), experts, stack_experts)
    }

    /// Takes the draft head out of `weights`, with its experts stacked.
    pub fn take_head(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        let Some(mut head) = mtp::take_head(weights)? else { return Ok(None) };
        if head.format == WeightFormat::Safetensors
            && let HybridMlp::Experts(experts) = self.mlp_of_head(&head)
        {
            expert_stacks::stack_layer(&mut head, mtp::BLOCK_PREFIX, &experts, stack_experts)?;
        }
        Ok(Some(head))
    }

    /// Returns the MLP of a draft head's block. A model whose experts were pruned can draft with
    /// the head of its original, so the head's router says how many it has.
    pub fn mlp_of_head(&self, head: &Weights) -> HybridMlp {
        let mut mlp = self.mlp.clone();
        if let HybridMlp::Experts(experts) = &mut mlp {
            experts.num_experts = mtp::num_experts(head).unwrap_or(experts.num_experts);
        }
        mlp
    }
}

/// The MLP that every layer of a hybrid model has.
#[derive(Clone)]
pub(super) enum HybridMlp {
    Dense(Mlp),
    Experts(MixtureOfExperts),
}

impl Module for HybridMlp {
    fn forward(&self, g: &Builder, w: &Params, x: Value) -> Result<Value> {
        match self {
            Self::Dense(mlp) => mlp.forward(g, w, x),
            Self::Experts(experts) => experts.forward(g, w, x),
        }
    }
}

/// Returns for each layer whether it is a DeltaNet. A file lists the layers' types, or else gives
/// the interval between layers of attention.
fn recurrent_layers(config: &ModelConfig) -> Result<Vec<bool>> {
    const INTERVAL: &str = "full_attention_interval";
    if let Some(listed) = config.recurrent_layers(&["linear_attention"])? {
        config.ignore_gguf_keys(&[INTERVAL]);
        return Ok(listed);
    }
    let interval = config.size(key(INTERVAL, INTERVAL), MAX_LAYERS)?.unwrap_or(4);
    Ok((1..=config.num_layers).map(|nth| !nth.is_multiple_of(interval)).collect())
}
