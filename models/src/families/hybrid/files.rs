//! Where the hybrids' files keep each tensor.

use std::collections::BTreeSet;

use super::{Hybrid, Mlp};
use crate::error::Result;
use crate::families::experts::MAX_EXPERTS;
use crate::families::params::Names;
use crate::families::stacks::ROUTER;
use crate::formats::weights::{WeightFormat, Weights};

pub const NAMES: &Names = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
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
    // Attention
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    // The MLP
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    // Hyper-connections
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    // N-grams
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
    // The draft head
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.eh_proj", "fc"),
    ("nextn.shared_head_norm", "norm"),
    ("nextn.hc_head_norm", "hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "hyper_connection_mixer.input_mix_weight_up"),
];

const HEAD_LAYER: &str = "mtp.layers.0.";

impl Hybrid {
    /// The released checkpoints hold the language model beside one for images.
    pub fn arrange(&self, weights: &mut Weights) -> Result<()> {
        weights.split_off(|name| name.starts_with("model.visual.") || name.starts_with("visual."));
        weights.rename_all("model.language_model.", "model.")?;
        match &self.mlp {
            Mlp::Gated { .. } => Ok(()),
            Mlp::Experts { routed, .. } => {
                routed.arrange(weights, self.hyperparameters.layers, self.width)
            }
        }
    }

    /// Of several heads the first is kept, since it can go on from its own results.
    pub fn take_head(&self, weights: &mut Weights) -> Result<Option<Weights>> {
        if weights.format == WeightFormat::Gguf {
            return Ok(take_gguf_head(weights));
        }
        weights.rename_all("model.mtp.", "mtp.")?;
        let mut head = weights.split_off(|name| name.starts_with("mtp."));
        head.split_off(|name| name.starts_with("mtp.layers.") && !name.starts_with(HEAD_LAYER));
        head.refuse_unreadable()?;
        if head.tensors.is_empty() {
            return Ok(None);
        }
        if let Mlp::Experts { routed, .. } = self.for_head(&head).mlp {
            routed.arrange_layer(&mut head, HEAD_LAYER, self.width)?;
        }
        Ok(Some(head))
    }

    /// The settings of a head's block. A model whose experts were pruned can draft with the head
    /// of its original, so the head's router says how many it has.
    pub fn for_head(&self, head: &Weights) -> Self {
        let is_router = |name: &str| name.ends_with(ROUTER) || name.ends_with("mlp.gate.weight");
        let router = head.tensors.iter().find(|(name, _)| is_router(name));
        let mut settings = self.clone();
        if let (Mlp::Experts { routed, .. }, Some((_, router))) = (&mut settings.mlp, router) {
            routed.count = router.spec().rows().min(MAX_EXPERTS);
        }
        settings
    }
}

/// A head is a block after the model's own, with a few tensors under `nextn`.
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
