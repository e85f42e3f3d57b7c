//! Nemotron-H (arXiv:2504.03624) and Nemotron 3. Each layer is one part: Mamba-2, attention without
//! RoPE, an MLP or experts. The last two have a squared ReLU and no gate.

use std::sync::Arc;

use serde_json::json;
use strata_core::{Builder, Unary, Value};

use super::common::expert_stacks::{ExpertLayout, ExpertTensors, ROUTER};
use super::common::limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_SIZE};
use super::common::{CausalLm, Family, ModelConfig, gguf_key, json_key, key, mtp};
use crate::error::Result;
use crate::formats::weights::Weights;
use crate::nn::{
    Decoder, DecoderLayer, Mamba2, MixtureOfExperts, Mlp, Module, Params, RmsNorm, Rope,
    SequenceModule, StepContext, TensorNames,
};

const TENSOR_NAMES: &TensorNames = &[
    ("token_embd", "model.embeddings"),
    ("output_norm", "model.norm_f"),
    ("attn_norm", "norm"),
    // Mamba-2
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias", "mixer.dt_bias"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
    // Attention
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
    // The MLP, and experts
    ("ffn_up", "mixer.up_proj"),
    ("ffn_down", "mixer.down_proj"),
    ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    ("ffn_latent_down", "mixer.fc1_latent_proj"),
    ("ffn_latent_up", "mixer.fc2_latent_proj"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    mtp::exclude_from_num_layers(config)?;
    config.set_json_defaults(json!({"head_dim": 128, "mamba_head_dim": 64, "n_groups": 8}));
    config.expect(json_key("mlp_hidden_act"), "relu2")?;
    config.expect(json_key("mamba_hidden_act"), "silu")?;
    config.ignore_gguf_keys(&["rope.", "attention.recurrent_layers", "feed_forward_length"]);
    let eps_names = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
    let eps = config.positive(key("layer_norm_epsilon", config.first_present(&eps_names)))?;
    let norm = RmsNorm::new(config.hidden_size, eps.unwrap_or(1e-5));
    let kinds = layer_kinds(config)?;
    let attention = config.attention(Rope::none())?;
    let mamba = Mamba2 { norm_eps: norm.eps, ..mamba(config)? };
    let experts = kinds.contains(&Kind::Experts).then(|| experts(config)).transpose()?;

    let layer = |(index, kind): (usize, &Kind)| -> Result<_> {
        let mixer = match (kind, &experts) {
            (Kind::Mamba, _) => Mixer::Sequence(Arc::new(mamba.clone())),
            (Kind::Attention, _) => Mixer::Sequence(Arc::new(attention.clone())),
            (Kind::Experts, Some(experts)) => Mixer::Token(Arc::new(experts.clone())),
            _ => Mixer::Token(Arc::new(mlp(config, index)?)),
        };
        Ok(Block { norm, mixer })
    };
    let layers = kinds.iter().enumerate().map(layer).collect::<Result<Vec<_>>>()?;
    let mut decoder = Decoder::new(config.vocab_size, norm, layers);
    decoder.head = config.lm_head()?;
    let draft_block = experts.clone().map(|experts| DecoderLayer {
        mlp_norm_name: "post_attention_norm",
        ..DecoderLayer::new(norm, attention, experts)
    });
    Ok(Box::new(CausalLm {
        decoder,
        tensor_names: TENSOR_NAMES,
        prepare: use_usual_names,
        convert: Box::new(|_| Ok(())),
        experts: experts.map(|experts| (experts, stack_experts as ExpertLayout)),
        dense_layers: (0..kinds.len()).filter(|&index| kinds[index] != Kind::Experts).collect(),
        draft_block: draft_block.map(|block| Arc::new(block) as _),
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

/// Returns what each layer is. A GGUF shows it by its tensors, and a config.json has a name or a
/// character for each.
fn layer_kinds(config: &ModelConfig) -> Result<Vec<Kind>> {
    if config.is_gguf() {
        let marks =
            [("ssm_in", Kind::Mamba), ("ffn_gate_inp", Kind::Experts), ("ffn_up", Kind::Mlp)];
        let kind = |index| {
            let has = |name| config.gguf_has_tensor(&format!("blk.{index}.{name}.weight"));
            marks.iter().find(|mark| has(mark.0)).map_or(Kind::Attention, |mark| mark.1)
        };
        return Ok((0..config.num_layers).map(kind).collect());
    }
    let key = json_key(config.first_present(&["layers_block_type", "hybrid_override_pattern"]));
    let names: Vec<String> = match config.require::<&str>(key) {
        Ok(pattern) => pattern.chars().map(String::from).collect(),
        Err(_) => config.require(key)?,
    };
    if names.len() != config.num_layers {
        let problem = format!("`{}` does not have {} layers", config.name(key), config.num_layers);
        return Err(config.invalid(problem));
    }
    let kind = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
        "*" | "attention" | "full_attention" => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        _ => Err(config.unsupported(key, &["M", "*", "-", "E"])),
    };
    names.iter().map(kind).collect()
}

fn mamba(config: &ModelConfig) -> Result<Mamba2> {
    let heads = config.size(json_key("mamba_num_heads"), MAX_HEADS)?;
    let head_dim = config.size(json_key("mamba_head_dim"), MAX_HEAD_DIM)?;
    let names = [
        "mamba_num_heads",
        config.first_present(&["mamba_n_groups", "n_groups"]),
        "ssm_state_size",
        config.first_present(&["mamba_d_conv", "conv_kernel"]),
    ];
    config.mamba2(names, heads.zip(head_dim).map(|(heads, head_dim)| heads * head_dim))
}

fn ungated(hidden_size: usize, intermediate_size: usize) -> Mlp {
    Mlp { ungated: Some(Unary::Relu2), ..Mlp::new(hidden_size, intermediate_size) }
}

/// Returns the MLP of one layer. A GGUF has a size for each.
fn mlp(config: &ModelConfig, index: usize) -> Result<Mlp> {
    let size = match config.for_each_layer::<u32>(gguf_key("feed_forward_length"))? {
        Some(sizes) => sizes[index] as usize,
        None => config.intermediate_size()?,
    };
    let bias = config.flag(json_key("mlp_bias"))?
        || config.gguf_has_tensor(&format!("blk.{index}.ffn_up.bias"));
    Ok(Mlp { bias, ..ungated(config.hidden_size, size) })
}

fn experts(config: &ModelConfig) -> Result<MixtureOfExperts> {
    let shared = key("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    Ok(MixtureOfExperts {
        ungated: Some(Unary::Relu2),
        latent_size: config.size(key("moe_latent_size", "moe_latent_size"), MAX_SIZE)?,
        shared_expert: Some(ungated(config.hidden_size, config.require_size(shared, MAX_SIZE)?)),
        ..config.sigmoid_experts("moe_intermediate_size")?
    })
}

fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    layer.stack_ungated("mixer.experts", ["up_proj", "down_proj"])?;
    layer.rename("mixer.gate.weight", ROUTER)
}

/// Renames the model's tensors, and joins the draft head's two layers into one block.
fn use_usual_names(weights: &mut Weights) -> Result<()> {
    weights.rename_all("backbone.", "model.")?;
    weights.rename_all("mtp.layers.1.norm.", "mtp.layers.0.post_attention_layernorm.")?;
    weights.rename_all("mtp.layers.1.final_layernorm.", "mtp.layers.0.shared_head.norm.")?;
    weights.rename_all("mtp.layers.1.mixer.", "mtp.layers.0.mixer.")
}

/// `x += mixer(norm(x))`.
struct Block {
    norm: RmsNorm,
    mixer: Mixer,
}

enum Mixer {
    Sequence(Arc<dyn SequenceModule>),
    Token(Arc<dyn Module>),
}

impl SequenceModule for Block {
    fn forward(&self, g: &Builder, w: &Params, x: Value, context: &StepContext) -> Result<Value> {
        let h = self.norm.forward(g, w, "attn_norm", x)?;
        let h = match &self.mixer {
            Mixer::Sequence(layer) => layer.forward(g, w, h, context)?,
            Mixer::Token(layer) => layer.forward(g, w, h)?,
        };
        Ok(g.add(x, h)?)
    }
}
