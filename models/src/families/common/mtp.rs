//! The head for multi-token prediction (MTP): its graph, and its tensors in either format.

use std::collections::BTreeSet;

use strata_core::decoder::Step;
use strata_core::{Builder, Value};

use super::config::{ModelConfig, gguf_key};
use super::expert_stacks::ROUTER;
use super::family::Forward;
use super::limits::MAX_EXPERTS;
use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::{Decoder, Linear, Params, SequenceModule, StepContext};

/// The prefix of the first head's block in safetensors.
pub const BLOCK_PREFIX: &str = "mtp.layers.0.";

/// Adds a decoder whose normalized hidden states are the input of a head.
pub fn forward(decoder: &Decoder, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
    let x = decoder.hidden_states(g, w, step)?;
    let hidden = decoder.norm.forward(g, w, "output_norm", x)?;
    Ok(Forward { logits: decoder.logits(g, w, x, step)?, hidden: Some(hidden) })
}

/// Adds DeepSeek-V3's head (arXiv:2412.19437): `block`, on a projection of a hidden state and of
/// the next token's embedding. The embedding and the output head are the decoder's.
pub fn draft(
    decoder: &Decoder,
    block: &dyn SequenceModule,
    g: &Builder,
    [shared, own]: [&Params; 2],
    step: &Step,
    hidden: Value,
) -> Result<Forward> {
    let Decoder { embedding, norm, head, .. } = decoder;
    let [w, block_weights] = views(own);
    let token = norm.forward(g, &w, "nextn.enorm", embedding.forward(g, shared, step.tokens)?)?;
    let both = g.concat(token, norm.forward(g, &w, "nextn.hnorm", hidden)?, 1)?;
    let x = Linear::new(2 * norm.size, norm.size).forward(g, &w, "nextn.eh_proj", both)?;

    let context = StepContext::new(step);
    block.rope().map(|rope| context.rotations(g, rope)).transpose()?;
    let x = block.forward(g, &block_weights, x, &context)?;

    let hidden = norm.forward(g, &w, "nextn.shared_head_norm", x)?;
    let logits = head.forward(g, shared, g.gather(hidden, step.wanted)?)?;
    Ok(Forward { logits, hidden: Some(hidden) })
}

/// Moves heads that safetensors store as layers after the model's own to the names under `mtp.`.
/// Their copies of the embedding and of the output head are dropped.
pub fn rename_extra_layers(weights: &mut Weights, num_layers: usize) -> Result<()> {
    for head in 0.. {
        let prefix = format!("model.layers.{}.", num_layers + head);
        if !weights.contains(&format!("{prefix}eh_proj.weight")) {
            break;
        }
        for copy in ["embed_tokens.weight", "shared_head.head.weight"] {
            weights.tensors.remove(&[&prefix, copy].concat());
        }
        weights.rename_all(&prefix, &format!("mtp.layers.{head}."))?;
    }
    Ok(())
}

/// Leaves the heads out of `config.num_layers`, since a GGUF counts them among its blocks.
pub fn exclude_from_num_layers(config: &mut ModelConfig) -> Result<()> {
    let Some(weights) = config.gguf_weights else { return Ok(()) };
    let has = |part| weights.tensors.keys().any(|name| name.contains(part));
    if has(".nextn.") && !has("blk.0.") {
        let advice = "this is only an MTP head; give it to its model with `--draft-weights`";
        return Err(config.invalid(advice));
    }
    let heads = config.get(gguf_key("nextn_predict_layers"))?.unwrap_or(0);
    config.num_layers = config.num_layers.saturating_sub(heads);
    Ok(())
}

/// Takes all heads out of `weights`, and returns the first. One is enough, since it can go on from
/// its own results.
pub fn take_head(weights: &mut Weights) -> Result<Option<Weights>> {
    if weights.format == WeightFormat::Gguf {
        return Ok(take_gguf_head(weights));
    }
    weights.rename_all("model.mtp.", "mtp.")?;
    let mut head = weights.split_off(|name| name.starts_with("mtp."));
    head.split_off(|name| name.starts_with("mtp.layers.") && !name.starts_with(BLOCK_PREFIX));
    head.refuse_unreadable()?;
    Ok((!head.tensors.is_empty()).then_some(head))
}

/// Returns two views of a head's weights: of the tensors around its block, and of the block.
pub fn views<'a>(head: &Params<'a>) -> [Params<'a>; 2] {
    let gguf_block = head.weights.tensors.keys().find_map(|name| name.split_once("nextn."));
    let prefixes = gguf_block.map_or(["mtp.", BLOCK_PREFIX], |(prefix, _)| [prefix; 2]);
    prefixes.map(|prefix| head.with_prefix(prefix))
}

/// Returns the number of experts that a head's router chooses from, if it has a router.
pub fn num_experts(head: &Weights) -> Option<usize> {
    let is_router = |name: &str| name.ends_with(ROUTER) || name.ends_with("mlp.gate.weight");
    let (_, router) = head.tensors.iter().find(|(name, _)| is_router(name))?;
    Some(router.spec().rows().min(MAX_EXPERTS))
}

/// Takes the heads out of a GGUF, where each is a block with a few more tensors under `nextn`.
fn take_gguf_head(weights: &mut Weights) -> Option<Weights> {
    let block_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    let marked = weights.tensors.keys().filter(|name| name.contains(".nextn."));
    let blocks: BTreeSet<_> = marked.filter_map(|name| block_of(name)).collect();
    let first = *blocks.first()?;
    let mut heads = weights.split_off(|name| block_of(name).is_some_and(|x| blocks.contains(&x)));
    // Some files repeat the model's embedding and output head here.
    heads.split_off(|name| name.contains(".embed_tokens.") || name.contains(".shared_head_head."));
    Some(heads.split_off(|name| block_of(name) == Some(first)))
}
