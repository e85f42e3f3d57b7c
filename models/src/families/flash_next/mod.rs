//! Qwen3.8-Flash-Next: Qwen3.5's layers with three additions, each in a file of this folder.
//!
//! [`HyperConnections`] replace the residual connections by several residual streams. Attention is
//! [`SparseAttention`]. One layer first adds an [`NgramEmbedding`] of the last few tokens, whose
//! table stays on the host.

mod hyper_connections;
mod ngrams;
mod sparse_attention;
mod table;

use strata_core::decoder::Step;
use strata_core::{Builder, Unary, Value};

use super::common::{DraftHead, Family, Forward, ModelConfig, json_key, mtp};
use super::qwen35::{self, HybridLayers, HybridMlp};
use crate::error::Result;
use crate::formats::weights::Weights;
use crate::host_input::HostInput;
use crate::nn::{
    Linear, LmHead, Module, Params, SequenceModule, StepContext, TensorNames, TokenEmbedding,
};
use hyper_connections::HyperConnections;
use ngrams::NgramEmbedding;
use sparse_attention::SparseAttention;

/// The names that Qwen3.5 does not have.
const TENSOR_NAMES: &TensorNames = &[
    // The indexer
    ("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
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
    ("nextn.hc_head_norm", "hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "hyper_connection_mixer.input_mix_weight_up"),
    // The n-gram embedding
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let has_experts = !config.is_gguf();
    let mut layers = HybridLayers::read(config, has_experts, 1.0)?;
    if let HybridMlp::Experts(experts) = &mut layers.mlp {
        experts.normalize_top_k = config.get(json_key("norm_topk_prob"))?.unwrap_or(true);
    }
    let gate_type = json_key("output_gate_type");
    layers.delta_net.output_gate = match config.get(gate_type)? {
        None if config.is_gguf() => Unary::Sigmoid,
        None | Some("silu") => Unary::Silu,
        Some("sigmoid") => Unary::Sigmoid,
        _ => return Err(config.unsupported(gate_type, &["sigmoid", "silu"])),
    };
    Ok(Box::new(FlashNext {
        embedding: TokenEmbedding::new(config.vocab_size, config.hidden_size),
        attention: SparseAttention::read(config, layers.attention.clone(), layers.norm)?,
        streams: HyperConnections::read(config, layers.norm)?,
        ngrams: NgramEmbedding::read(config)?,
        layers,
        head: config.lm_head()?,
        tensor_names: [qwen35::TENSOR_NAMES, TENSOR_NAMES].concat(),
    }))
}

struct FlashNext {
    embedding: TokenEmbedding,
    layers: HybridLayers,
    attention: SparseAttention,
    streams: HyperConnections,
    ngrams: Option<NgramEmbedding>,
    head: LmHead,
    tensor_names: Vec<(&'static str, &'static str)>,
}

impl FlashNext {
    /// Merges the streams `x` by the weights `name`, and computes the logits. A draft head goes on
    /// from the streams as they are before the merge.
    fn output(
        &self,
        g: &Builder,
        [w, shared]: [&Params; 2],
        name: &str,
        x: Value,
        step: &Step,
    ) -> Result<Forward> {
        let hidden = self.streams.flatten(g, x)?;
        let merged = self.streams.merge(g, w, name, g.gather(x, step.wanted)?)?;
        Ok(Forward { logits: self.head.forward(g, shared, merged)?, hidden: Some(hidden) })
    }

    /// Returns a draft head's streams: each is a projection of the next token and of that stream.
    fn draft_input(&self, g: &Builder, w: &Params, token: Value, hidden: Value) -> Result<Value> {
        let size = self.embedding.hidden_size;
        if w.has_weight("nextn.eh_proj") {
            let both = g.concat(self.streams.repeat(g, token)?, hidden, 2)?;
            return Linear::new(2 * size, size).forward(g, w, "nextn.eh_proj", both);
        }
        let token = Linear::new(size, size).forward(g, w, "fc_embedding", token)?;
        let hidden = Linear::new(size, size).forward(g, w, "fc_hidden", hidden)?;
        Ok(g.add(hidden, self.streams.unsqueeze(g, token)?)?)
    }
}

impl Family for FlashNext {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        let Self { layers, attention, streams, .. } = self;
        let context = StepContext::new(step);
        let blocks = attention.blocks(g, &context)?;
        let x = step.with_image_embeddings(g, self.embedding.forward(g, w, step.tokens)?)?;
        let mut x = streams.repeat(g, x)?;
        for (index, &is_recurrent) in layers.is_recurrent.iter().enumerate() {
            let _scope = g.layer(format!("block.{index}"));
            let w = &w.layer(index);
            if let Some(ngrams) = self.ngrams.as_ref().filter(|ngrams| ngrams.layer == index) {
                x = ngrams.forward(g, w, streams, x, &context)?;
            }
            x = streams.residual(g, w, "hc_attn", x, |h| match is_recurrent {
                true => layers.delta_net.forward(g, w, h, &context),
                false => attention.forward(g, w, h, &context, &blocks),
            })?;
            x = streams.residual(g, w, "hc_ffn", x, |h| layers.mlp.forward(g, w, h))?;
        }
        self.output(g, [w, w], "output_hc", x, step)
    }

    fn tensor_names(&self) -> &TensorNames {
        &self.tensor_names
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        self.layers.arrange(weights)
    }

    fn take_table(&self, weights: &mut Weights) -> Result<Option<Box<dyn HostInput>>> {
        let Some(ngrams) = &self.ngrams else { return Ok(None) };
        Ok(Some(Box::new(ngrams.take_table(weights)?)))
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        Some(self)
    }
}

impl DraftHead for FlashNext {
    fn hidden_size(&self) -> usize {
        self.streams.total_size()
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
        let Self { layers, attention, streams, .. } = self;
        let [w, block] = &mtp::views(own);
        let token = self.embedding.forward(g, shared, step.tokens)?;
        let token = layers.norm.forward(g, w, "nextn.enorm", token)?;
        let hidden = streams.normalize(g, w, "nextn.hnorm", streams.unflatten(g, hidden)?)?;
        let x = self.draft_input(g, w, token, hidden)?;

        let context = StepContext::new(step);
        let blocks = attention.blocks(g, &context)?;
        let attend = |h| attention.forward(g, block, h, &context, &blocks);
        let x = streams.residual(g, block, "hc_attn", x, attend)?;
        let mlp = layers.mlp_of_head(own.weights);
        let x = streams.residual(g, block, "hc_ffn", x, |h| mlp.forward(g, block, h))?;
        self.output(g, [w, shared], "nextn.hc_head", x, step)
    }
}
