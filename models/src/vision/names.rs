//! Gives a vision tower's tensors the names and the values that they have in an `mmproj` GGUF.

use std::mem::take;

use strata_core::Tensor;

use super::Kind;
use crate::error::Result;
use crate::formats::weights::{WeightFormat, Weights};

/// The starts of the names of a tower's tensors in safetensors, after any `model.`.
const PREFIXES: &[&str] = &[
    "connector.",
    "embed_vision.",
    "multi_modal_projector.",
    "vision_model.",
    "vision_tower.",
    "visual.",
];

/// Parts of a name in safetensors, and what a GGUF has in their place. They apply in order.
const COMMON: &[(&str, &str)] = &[
    ("vision_tower.", ""),
    ("vision_model.", ""),
    ("encoder.layers.", "v.blk."),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
];
const SIGLIP: &[(&str, &str)] = &[
    ("embeddings.patch_embedding", "v.patch_embd"),
    ("embeddings.position_embedding", "v.position_embd"),
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("post_layernorm", "v.post_ln"),
    ("connector.modality_projection.proj", "mm.model.fc"),
    ("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight"),
    ("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
];
const QWEN: &[(&str, &str)] = &[
    ("visual.patch_embed.proj", "v.patch_embd"),
    ("visual.pos_embed", "v.position_embd"),
    ("visual.blocks.", "v.blk."),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("visual.merger.norm", "v.post_ln"),
    ("visual.merger.linear_fc1", "mm.0"),
    ("visual.merger.linear_fc2", "mm.2"),
];
const GEMMA4: &[(&str, &str)] = &[
    (".linear.", "."),
    ("patch_embedder.input_proj", "v.patch_embd"),
    ("patch_embedder.position_embedding_table", "v.position_embd.weight"),
    ("input_layernorm", "ln1"),
    ("pre_feedforward_layernorm", "ln2"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("std_", "v.std_"),
    ("embed_vision.embedding_projection", "mm.input_projection"),
];

/// Returns whether a tensor in safetensors belongs to a vision tower or to its projector.
pub(super) fn is_of_tower(name: &str) -> bool {
    let name = name.trim_start_matches("model.");
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Converts the tensors for which [`is_of_tower`] holds.
pub(super) fn from_safetensors(kind: Kind, weights: &mut Weights) -> Result<()> {
    weights.refuse_unreadable()?;
    let own = match kind {
        Kind::Idefics3 | Kind::Gemma3 => SIGLIP,
        Kind::Qwen => QWEN,
        Kind::Gemma4 => GEMMA4,
    };
    for (name, mut tensor) in take(&mut weights.tensors) {
        let name = name.trim_start_matches("model.").to_owned();
        let name = COMMON.iter().chain(own).fold(name, |name, (old, new)| name.replace(old, new));
        // This norm's weight was trained as a difference from 1.
        if name == "mm.soft_emb_norm.weight" {
            let sums = tensor.to_f32().into_iter().map(|x| x + 1.0).collect();
            tensor = Tensor::from_f32(tensor.shape(), sums)?;
        }
        // SigLIP's own pooling head plays no part.
        if !name.starts_with("head.") {
            weights.insert(&name, tensor)?;
        }
    }
    weights.format = WeightFormat::Gguf;
    Ok(())
}

/// Drops a GGUF's tower for sound, and corrects the names of early files, in which the MLP's two
/// matrices have each other's.
pub(super) fn from_gguf(weights: &mut Weights, hidden_size: usize) -> Result<()> {
    weights.split_off(|name| name.starts_with("a.") || name.starts_with("mm.a."));
    let down = weights.tensors.get("v.blk.0.ffn_down.weight");
    if down.is_none_or(|down| down.spec().rows() == hidden_size) {
        return Ok(());
    }
    take(&mut weights.tensors).into_iter().try_for_each(|(name, tensor)| {
        let (old, new) = if name.contains("ffn_up") { ("_up", "_down") } else { ("_down", "_up") };
        weights.insert(&name.replace(old, new), tensor)
    })
}
