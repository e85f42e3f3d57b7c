//! gpt-oss (arXiv:2508.10925): Llama's blocks with a window on every other layer, a learned sink in
//! each head's softmax, biases everywhere, and experts with a clamped SwiGLU.

use serde_json::json;
use strata_core::{Binary, Builder, DType, Unary, Value};

use super::common::expert_stacks::{DOWN, ExpertTensors, GATE, ROUTER, UP};
use super::common::limits::MAX_CONTEXT;
use super::common::{CausalLm, Family, ModelConfig, gguf_key, json_key};
use crate::error::Result;
use crate::formats::quantized::pair_halves;
use crate::nn::{DecoderLayer, GatedActivation};

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
        "truncate": false,
    });
    config.set_json_defaults(json!({
        "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
        "rope_theta": 150_000, "rope_parameters": yarn,
    }));
    // The published files are older than this key.
    config.set_gguf_defaults(json!({"rope.scaling.yarn_truncate": false}));

    let norm = config.rms_norm()?;
    let mut attention = config.attention(config.rope()?)?;
    attention.sinks = true;
    let alpha = config.positive(json_key("swiglu_alpha"))?.unwrap_or(1.702);
    let limit = config.positive(json_key("swiglu_limit"))?.unwrap_or(7.0);
    let mut experts = config.experts("intermediate_size")?;
    experts.bias = true;
    experts.activation =
        GatedActivation::new(move |g, gate, up| clamped_swiglu(g, gate, up, alpha, limit));

    let layer = |window| DecoderLayer {
        mlp_norm_name: if config.is_gguf() { "post_attention_norm" } else { "ffn_norm" },
        ..DecoderLayer::new(norm, attention.with_window(window), experts.clone())
    };
    let decoder = config.decoder(windows(config)?.into_iter().map(layer))?;
    Ok(Box::new(CausalLm::new(decoder).with_experts(experts, stack_experts)))
}

/// Returns each layer's window. Unless `layer_types` says otherwise, the even layers have one.
fn windows(config: &ModelConfig) -> Result<Vec<Option<usize>>> {
    if config.layer_types()?.is_some() {
        return config.sliding_windows(0);
    }
    let window = match config.is_gguf() {
        true => Some(config.require_size(gguf_key("attention.sliding_window"), MAX_CONTEXT)?),
        false => config.sliding_window()?,
    };
    let windows = Vec::from_iter([window, None].into_iter().cycle().take(config.num_layers));

    // A GGUF may restate the pattern, as a period or as a flag for each layer.
    let pattern = gguf_key("attention.sliding_window_pattern");
    let flags = Vec::from_iter(windows.iter().map(Option::is_some));
    let numbers = Vec::from_iter(flags.iter().copied().map(u8::from));
    match config.get(pattern)? {
        Some(stated) if ![json!(2), json!(flags), json!(numbers)].contains(&stated) => {
            Err(config.unsupported(pattern, &["2"]))
        }
        _ => Ok(windows),
    }
}

/// Returns `gate * sigmoid(alpha * gate) * (up + 1)`, written so that each product is read only once
/// and all of it fuses into their kernel.
fn clamped_swiglu(g: &Builder, gate: Value, up: Value, alpha: f32, limit: f32) -> Result<Value> {
    let with = |op, x, constant| g.binary(op, x, g.scalar(constant));
    let gate = with(Binary::Minimum, gate, limit)?;
    let up = with(Binary::Maximum, with(Binary::Minimum, up, limit)?, -limit)?;
    let activated = g.unary(Unary::Silu, with(Binary::Mul, gate, alpha)?)?;
    Ok(g.mul(with(Binary::Mul, activated, alpha.recip())?, with(Binary::Add, up, 1.0)?)?)
}

/// Finds one layer's experts in safetensors, where the outputs of the gate and up projections
/// alternate within one tensor.
fn stack_experts(layer: &mut ExpertTensors) -> Result<()> {
    let ExpertTensors { num_experts, intermediate_size, hidden_size, .. } = *layer;
    let split = if layer.weights.packed.is_empty() { split_floats } else { split_mxfp4 };
    split(layer, "mlp.experts.gate_up_proj", &[GATE, UP], [intermediate_size, hidden_size])?;
    split(layer, "mlp.experts.down_proj", &[DOWN], [hidden_size, intermediate_size])?;

    let biases = layer
        .take("mlp.experts.gate_up_proj_bias", &[num_experts, 2 * intermediate_size])?
        .to_f32();
    for (first, name) in ["ffn_gate_exps.bias", "ffn_up_exps.bias"].into_iter().enumerate() {
        let own: Vec<u8> =
            biases.iter().skip(first).step_by(2).flat_map(|x| x.to_le_bytes()).collect();
        let fill = move |expert: usize, _, out: &mut [u8]| {
            out.copy_from_slice(&own[expert * out.len()..][..out.len()]);
        };
        layer.add_converted(name, DType::F32, &[num_experts, intermediate_size], fill, || {})?;
    }
    layer.rename("mlp.experts.down_proj_bias", "ffn_down_exps.bias")?;
    layer.rename("mlp.router.weight", ROUTER)?;
    layer.rename("mlp.router.bias", "ffn_gate_inp.bias")?;
    layer.rename("self_attn.sinks", "self_attn.sinks.weight")
}

/// Deals the outputs of the float tensor `from` in turn to the stacks `to`. It is saved transposed:
/// `[experts, inputs, outputs]`.
fn split_floats(
    layer: &mut ExpertTensors,
    from: &str,
    to: &[&str],
    [rows, columns]: [usize; 2],
) -> Result<()> {
    let ways = to.len();
    let all = layer.take(from, &[layer.num_experts, columns, ways * rows])?;
    if all.dtype().block_len() > 1 {
        return Err(layer.weights.invalid(from, "has block scales, so it cannot be transposed"));
    }
    let size = all.dtype().block_bytes();
    for (way, name) in to.iter().enumerate() {
        let source = all.clone();
        let fill = move |expert: usize, row: usize, out: &mut [u8]| {
            let first = (expert * columns * rows + row) * ways + way;
            let column = source.bytes()[first * size..].chunks(ways * rows * size);
            out.chunks_mut(size)
                .zip(column)
                .for_each(|(to, from)| to.copy_from_slice(&from[..size]));
        };
        let source = all.clone();
        layer.add_converted(
            name,
            all.dtype(),
            &[layer.num_experts, rows, columns],
            fill,
            move || source.release(),
        )?;
    }
    Ok(())
}

/// Deals the outputs of the MXFP4 tensor `from` in turn to the stacks `to`. It is saved with its
/// scales apart, and with neighbouring weights in the same byte.
fn split_mxfp4(
    layer: &mut ExpertTensors,
    from: &str,
    to: &[&str],
    [rows, columns]: [usize; 2],
) -> Result<()> {
    let experts = layer.num_experts;
    let ways = to.len();
    let groups = columns / 32;
    let blocks =
        layer.take_packed(&format!("{from}_blocks"), &[experts, ways * rows, groups, 16])?;
    let scales = layer.take_packed(&format!("{from}_scales"), &[experts, ways * rows, groups])?;
    for (way, name) in to.iter().enumerate() {
        let source = blocks.clone();
        let release = move || source.release();
        let blocks = blocks.clone();
        let scales = scales.clone();
        let fill = move |expert: usize, row: usize, out: &mut [u8]| {
            let codes = blocks.bytes().as_chunks().0;
            let exponents = scales.bytes();
            let first = ((expert * rows + row) * ways + way) * groups;
            for (at, out) in (first..).zip(out.as_chunks_mut().0) {
                *out = ggml_block(exponents[at], &codes[at]);
            }
        };
        layer.add_converted(name, DType::MXFP4, &[experts, rows, columns], fill, release)?;
    }
    Ok(())
}

/// Repacks one MXFP4 block as GGUF has it, where weights i and i + 16 share a byte.
fn ggml_block(exponent: u8, codes: &[u8; 16]) -> [u8; 17] {
    let mut block = [exponent; 17];
    pair_halves(codes, &mut block[1..]);
    block
}
