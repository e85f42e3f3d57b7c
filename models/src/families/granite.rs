//! Granite MoE: Llama with a mixture of experts in place of each MLP, and four multipliers that
//! keep training alike across widths.

use strata_core::RopeStyle;

use super::experts::{EXPERT_KEYS, Experts};
use super::llama::{Llama, Mlp, Multipliers};
use super::stacks::{DOWN, Layer, ROUTER};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

const CONFIG_KEYS: [&str; 4] =
    ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"];
const GGUF_KEYS: [&str; 4] =
    ["embedding_scale", "attention.scale", "residual_scale", "logit_scale"];

pub(super) fn from_config(config: &Metadata) -> Result<Llama> {
    let mut model = Llama::from_config("granitemoe", config)?;
    model.multipliers = multipliers(config, CONFIG_KEYS, 1.0)?;
    model.mlp = Mlp::Experts(Experts::from_config(config, "intermediate_size", arrange)?);
    Ok(model)
}

pub(super) fn from_gguf(keys: &Metadata, weights: &Weights) -> Result<Llama> {
    let others = keys.without(EXPERT_KEYS).without(&GGUF_KEYS);
    let mut model = Llama::from_gguf("granitemoe", &others, weights)?;
    // The converter reorders the rows of Q and K as it does Llama's.
    model.rope_style = RopeStyle::Interleaved;
    model.multipliers = multipliers(keys, GGUF_KEYS, model.multipliers.attention)?;
    model.mlp = Mlp::Experts(Experts::from_gguf(keys)?);
    Ok(model)
}

fn multipliers(source: &Metadata, keys: [&str; 4], usual_attention: f32) -> Result<Multipliers> {
    let [embedding, attention, residual, divisor] =
        keys.map(|key| source.positive(key).map(|value| value.map(|value| value as f32)));
    Ok(Multipliers {
        embedding: embedding?.unwrap_or(1.0),
        attention: attention?.unwrap_or(usual_attention),
        residual: residual?.unwrap_or(1.0),
        logits: divisor?.unwrap_or(1.0).recip(),
    })
}

fn arrange(layer: &mut Layer) -> Result<()> {
    layer.stack_halves("block_sparse_moe.input_linear.weight")?;
    layer.rename("block_sparse_moe.output_linear.weight", DOWN)?;
    layer.rename("block_sparse_moe.router.layer.weight", ROUTER)
}
