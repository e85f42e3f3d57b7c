//! The names that transformers gives to the tensors that the layers ask for.

/// Pairs of a tensor's name in GGUF and in safetensors, without the layer's prefix, and without
/// `.weight` or `.bias`.
pub(crate) type TensorNames = [(&'static str, &'static str)];

/// The names that most families share. A family's own names take precedence over these.
pub(super) const USUAL: &TensorNames = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    // Attention
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_sinks", "self_attn.sinks"),
    ("attn_output", "self_attn.o_proj"),
    // The MLP, whose norm has one of two names in GGUF
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_gate_up", "mlp.gate_up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    // A shared expert
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    // A head for multi-token prediction, after `mtp.`
    ("nextn.enorm", "layers.0.enorm"),
    ("nextn.hnorm", "layers.0.hnorm"),
    ("nextn.eh_proj", "layers.0.eh_proj"),
    ("nextn.shared_head_norm", "layers.0.shared_head.norm"),
];
