//! Reads whole layers from the keys that most families have. A key that is left out has the value
//! that the format's own reader gives it: transformers for config.json, and llama.cpp for GGUF.

use serde::de::DeserializeOwned;
use serde_json::Value;
use strata_core::ExpertGroups;

use super::config::{ConfigKey, ModelConfig, gguf_key, json_key, key};
use super::limits::{
    MAX_CONTEXT, MAX_CONV_KERNEL_SIZE, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_SIZE,
};
use crate::error::Result;
use crate::nn::{
    Decoder, DeltaNet, LmHead, Mamba2, MixtureOfExperts, Mlp, RmsNorm, Rope, SelfAttention,
    SequenceModule, SigmoidRouting,
};

const NUM_HEADS: ConfigKey = key("num_attention_heads", "attention.head_count");
const SLIDING_WINDOW: ConfigKey = key("sliding_window", "attention.sliding_window");
const LAYER_TYPES: ConfigKey = json_key("layer_types");
const HIDDEN_ACT: ConfigKey = json_key("hidden_act");

impl ModelConfig<'_> {
    /// Returns the decoder with these layers, and with the file's embedding, norm and head.
    pub fn decoder<L: SequenceModule + 'static>(
        &self,
        layers: impl IntoIterator<Item = L>,
    ) -> Result<Decoder> {
        let mut decoder = Decoder::new(self.vocab_size, self.rms_norm()?, layers);
        decoder.head = self.lm_head()?;
        Ok(decoder)
    }

    /// Returns the projection to logits. A GGUF shows that it is tied by having no matrix for it.
    pub fn lm_head(&self) -> Result<LmHead> {
        let mut head = LmHead::new(self.hidden_size, self.vocab_size);
        head.tied = self.is_gguf() || self.flag(json_key("tie_word_embeddings"))?;
        head.bias = self.gguf_has_tensor("output.bias");
        Ok(head)
    }

    /// Returns an RMS norm over `hidden_size`.
    pub fn rms_norm(&self) -> Result<RmsNorm> {
        let key = key("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let eps = self.positive(key)?.or((!self.is_gguf()).then_some(1e-6));
        Ok(RmsNorm::new(self.hidden_size, eps.ok_or_else(|| self.missing(key))?))
    }

    /// Returns the length of an attention head.
    pub fn head_dim(&self) -> Result<usize> {
        let usual = self.hidden_size / self.require_size(NUM_HEADS, MAX_HEADS)?;
        let given = self.size(key("head_dim", "attention.key_length"), MAX_HEAD_DIM)?;
        let head_dim = given.unwrap_or(usual);
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            let needs = format!("an even number up to {MAX_HEAD_DIM}");
            return Err(self.invalid(format!("a head has {head_dim} elements; expected {needs}")));
        }
        Ok(head_dim)
    }

    /// Returns attention with the file's heads and biases, and no window.
    pub fn attention(&self, rope: Rope) -> Result<SelfAttention> {
        self.expect(key("is_causal", "attention.causal"), true)?;
        let heads = self.require_size(NUM_HEADS, MAX_HEADS)?;
        let kv_heads =
            self.size(key("num_key_value_heads", "attention.head_count_kv"), MAX_HEADS)?;
        let kv_heads = kv_heads.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(self.invalid(format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        let head_dim = self.head_dim()?;
        self.expect(gguf_key("attention.value_length"), head_dim)?;

        let mut attention = SelfAttention::new(self.hidden_size, heads, kv_heads, head_dim, rope);
        let bias = self.flag(json_key("attention_bias"))?;
        attention.qkv_bias = bias
            || self.gguf_has_tensor("blk.0.attn_q.bias")
            || self.gguf_has_tensor("blk.0.attn_qkv.bias");
        attention.output_bias = bias || self.gguf_has_tensor("blk.0.attn_output.bias");
        Ok(attention)
    }

    /// Returns the file's sliding window, or `None` if it has none.
    pub fn sliding_window(&self) -> Result<Option<usize>> {
        if self.is_gguf() {
            self.get(SLIDING_WINDOW)
        } else {
            self.size(SLIDING_WINDOW, MAX_CONTEXT)
        }
    }

    /// Returns each layer's window. Without `layer_types`, the layers from `first` on have one.
    pub fn sliding_windows(&self, first: usize) -> Result<Vec<Option<usize>>> {
        let window = self.sliding_window()?;
        let Some(types) = self.layer_types()? else {
            return Ok((0..self.num_layers)
                .map(|layer| window.filter(|_| layer >= first))
                .collect());
        };
        let window_of = |layer_type| match layer_type {
            "full_attention" => Ok(None),
            "sliding_attention" => Ok(window),
            _ => Err(self.unsupported(LAYER_TYPES, &["full_attention", "sliding_attention"])),
        };
        types.into_iter().map(window_of).collect()
    }

    /// Returns each layer's window for a model in which every token sees all earlier ones. A GGUF
    /// may still state a window as long as the context. A shorter one is refused, since the file
    /// does not say which layers have it.
    pub fn full_windows(&self) -> Result<Vec<Option<usize>>> {
        let window = if self.is_gguf() { self.sliding_window()? } else { None };
        if window.is_some_and(|window| window < self.context_length) {
            return Err(self.unsupported(SLIDING_WINDOW, &[]));
        }
        Ok(vec![window; self.num_layers])
    }

    /// Returns the `layer_types` of a config.json, which must have one for each layer.
    pub fn layer_types(&self) -> Result<Option<Vec<&str>>> {
        match self.get::<Vec<&str>>(LAYER_TYPES)? {
            Some(types) if types.len() != self.num_layers => Err(self.invalid(format!(
                "{} layers have {} `layer_types`",
                self.num_layers,
                types.len()
            ))),
            types => Ok(types),
        }
    }

    /// Returns for each layer whether it is recurrent, if the file lists them. `types` are the
    /// `layer_types` that mean so.
    pub fn recurrent_layers(&self, types: &[&str]) -> Result<Option<Vec<bool>>> {
        let Some(given) = self.layer_types()? else {
            return self.for_each_layer(gguf_key("attention.recurrent_layers"));
        };
        // Whether attention has an indexer goes by the family: released files call both kinds full.
        let is_recurrent = |layer_type| match layer_type {
            "attention" | "full_attention" | "indexed_attention" => Ok(false),
            _ if types.contains(&layer_type) => Ok(true),
            _ => Err(self.unsupported(LAYER_TYPES, &[types, &["full_attention"]].concat())),
        };
        given.into_iter().map(is_recurrent).collect::<Result<_>>().map(Some)
    }

    /// Returns a list that has a value for each layer. Any further ones are for draft heads.
    pub fn for_each_layer<T: DeserializeOwned>(&self, key: ConfigKey) -> Result<Option<Vec<T>>> {
        let Some(mut values) = self.get::<Vec<T>>(key)? else { return Ok(None) };
        if values.len() < self.num_layers {
            let (name, count) = (self.name(key), values.len());
            return Err(
                self.invalid(format!("`{name}` tells of {count} of {} layers", self.num_layers))
            );
        }
        values.truncate(self.num_layers);
        Ok(Some(values))
    }

    /// Returns the `intermediate_size` of a dense MLP.
    pub fn intermediate_size(&self) -> Result<usize> {
        self.require_size(key("intermediate_size", "feed_forward_length"), MAX_SIZE)
    }

    /// Returns a dense MLP with SwiGLU, and refuses any other `hidden_act`.
    pub fn mlp(&self) -> Result<Mlp> {
        self.expect(HIDDEN_ACT, "silu")?;
        self.expect(gguf_key("expert_count"), 0)?;
        let mut mlp = Mlp::new(self.hidden_size, self.intermediate_size()?);
        mlp.bias = self.flag(json_key("mlp_bias"))? || self.gguf_has_tensor("blk.0.ffn_up.bias");
        Ok(mlp)
    }

    /// Returns experts with SwiGLU. `size_key` is config.json's key for their `intermediate_size`.
    pub fn experts(&self, size_key: &'static str) -> Result<MixtureOfExperts> {
        self.expect(HIDDEN_ACT, "silu")?;
        self.ignore_gguf_keys(&["feed_forward_length"]);
        let count_names = ["num_local_experts", "n_routed_experts", "num_experts"];
        let count_key = key(self.first_present(&count_names), "expert_count");
        let size_names = ["expert_feed_forward_length", "feed_forward_length"];
        let size_key = key(size_key, self.first_present(&size_names));

        let num_experts = self.require_size(count_key, MAX_EXPERTS)?;
        let top_k =
            self.require_size(key("num_experts_per_tok", "expert_used_count"), num_experts)?;
        let intermediate_size = self.require_size(size_key, MAX_SIZE)?;
        Ok(MixtureOfExperts::new(self.hidden_size, intermediate_size, num_experts, top_k))
    }

    /// Returns experts with DeepSeek-V3's routing: by a sigmoid, with a selection bias, and with the
    /// file's groups and scale. Its `n_shared_experts` become one that is added as it is.
    pub fn sigmoid_experts(&self, size_key: &'static str) -> Result<MixtureOfExperts> {
        self.expect(json_key("scoring_func"), "sigmoid")?;
        // 2 is the sigmoid.
        self.expect(gguf_key("expert_gating_func"), 2)?;
        let mut experts = self.experts(size_key)?;
        let count = self.size(key("n_group", "expert_group_count"), MAX_EXPERTS)?.unwrap_or(1);
        let kept = self.size(key("topk_group", "expert_group_used_count"), count)?.unwrap_or(1);
        let groups = (kept < count).then_some(ExpertGroups { count, kept });
        experts.sigmoid = Some(SigmoidRouting { groups, ..SigmoidRouting::default() });
        experts.normalize_top_k =
            self.get(key("norm_topk_prob", "expert_weights_norm"))?.unwrap_or(true);
        experts.scale =
            self.positive(key("routed_scaling_factor", "expert_weights_scale"))?.unwrap_or(1.0);

        let shared: u16 = self.get(key("n_shared_experts", "expert_shared_count"))?.unwrap_or(0);
        let size = usize::from(shared) * experts.intermediate_size;
        experts.shared_expert = (size > 0).then(|| Mlp::new(self.hidden_size, size));
        experts.weighs_shared_expert = false;
        Ok(experts)
    }

    /// Returns a Gated DeltaNet, which a GGUF describes by Mamba's keys.
    pub fn delta_net(&self) -> Result<DeltaNet> {
        let heads = |key| self.require_size(key, MAX_HEADS);
        let key_heads = heads(key("linear_num_key_heads", "ssm.group_count"))?;
        let value_heads = heads(key("linear_num_value_heads", "ssm.time_step_rank"))?;
        if !value_heads.is_multiple_of(key_heads) {
            let problem = format!("{value_heads} value heads cannot share {key_heads} key heads");
            return Err(self.invalid(problem));
        }
        let key_dim =
            self.require_size(key("linear_key_head_dim", "ssm.state_size"), MAX_HEAD_DIM)?;
        let value_dim = if self.is_gguf() {
            self.require_size(gguf_key("ssm.inner_size"), value_heads * MAX_HEAD_DIM)? / value_heads
        } else {
            self.require_size(json_key("linear_value_head_dim"), MAX_HEAD_DIM)?
        };
        let mut layer = DeltaNet::new(self.hidden_size, key_heads, key_dim, value_heads, value_dim);
        layer.conv_kernel_size =
            self.conv_kernel_size(key("linear_conv_kernel_dim", "ssm.conv_kernel"))?;
        layer.norm_eps = self.rms_norm()?.eps;
        Ok(layer)
    }

    /// Returns Mamba-2. The names are config.json's for the number of heads, the number of groups,
    /// the state's size and the convolution's, and `inner_size` is that of all heads together.
    pub fn mamba2(
        &self,
        [heads, groups, state_size, conv_kernel]: [&'static str; 4],
        inner_size: Option<usize>,
    ) -> Result<Mamba2> {
        let limit = json_key("time_step_limit");
        let is_limited = |[low, high]: [Value; 2]| low != 0.0 || high.is_number();
        if self.get(limit)?.is_some_and(is_limited) {
            return Err(self.unsupported(limit, &["[0.0, Infinity]"]));
        }
        let heads = self.require_size(key(heads, "ssm.time_step_rank"), MAX_HEADS)?;
        let groups = self.require_size(key(groups, "ssm.group_count"), MAX_HEADS)?;
        let state_size = self.require_size(key(state_size, "ssm.state_size"), MAX_HEAD_DIM)?;
        let inner_size = inner_size
            .map_or_else(|| self.require_size(gguf_key("ssm.inner_size"), MAX_SIZE), Ok)?;
        if !inner_size.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            let problem = format!("{inner_size} elements are not {heads} heads in {groups} groups");
            return Err(self.invalid(problem));
        }
        let mut layer =
            Mamba2::new(self.hidden_size, heads, inner_size / heads, groups, state_size);
        layer.conv_kernel_size = self.conv_kernel_size(key(conv_kernel, "ssm.conv_kernel"))?;
        let conv_bias = json_key(self.first_present(&["mamba_conv_bias", "use_conv_bias"]));
        layer.conv_bias = match self.gguf_weights {
            Some(weights) => weights.tensors.keys().any(|name| name.ends_with("ssm_conv1d.bias")),
            None => self.get(conv_bias)?.unwrap_or(true),
        };
        Ok(layer)
    }

    /// Returns the number of tokens in a causal convolution, which is 4 unless `key` says.
    pub fn conv_kernel_size(&self, key: ConfigKey) -> Result<usize> {
        match self.size(key, MAX_CONV_KERNEL_SIZE)?.unwrap_or(4) {
            1 => Err(self.unsupported(key, &[&format!("2 to {MAX_CONV_KERNEL_SIZE}")])),
            size => Ok(size),
        }
    }
}
