//! gpt-oss (arXiv:2508.10925): Llama's block with a window on every other layer, a learned sink in
//! each head's softmax, biases everywhere, and experts with a clamped SwiGLU.

use std::sync::Arc;

use serde_json::json;
use strata_core::{Binary, Builder, DType, Unary, Value};

use super::experts::{EXPERT_KEYS, Experts};
use super::llama::{Llama, MAX_CONTEXT, Mlp, windows};
use super::stacks::{DOWN, GATE, Layer, ROUTER, UP};
use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

const ALPHA: f64 = 1.702;
const LIMIT: f64 = 7.0;
/// The GGUF key for the layers that have a window: a period, or a flag for each layer.
const PATTERN: &str = "attention.sliding_window_pattern";

pub(super) fn from_config(config: &Metadata) -> Result<Llama> {
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
        "truncate": false,
    });
    let config = &config.with_defaults(json!({
        "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
        "rope_theta": 150_000, "rope_parameters": yarn,
    }));
    let mut model = Llama::from_config("gpt_oss", config)?;
    model.windows = windows(config, model.hyperparameters.layers, Some(0))?;
    if config.get::<Vec<&str>>("layer_types")?.is_none() {
        model.windows = alternating(model.windows[0], model.hyperparameters.layers);
    }
    let alpha = config.positive("swiglu_alpha")?.unwrap_or(ALPHA);
    let limit = config.positive("swiglu_limit")?.unwrap_or(LIMIT);
    let experts = Experts::from_config(config, "intermediate_size", arrange)?;
    Ok(completed(model, experts, alpha as f32, limit as f32))
}

pub(super) fn from_gguf(keys: &Metadata, weights: &Weights) -> Result<Llama> {
    let window_key = "attention.sliding_window";
    let others = keys.without(EXPERT_KEYS).without(&[window_key, PATTERN]);
    // The published files are older than this key.
    let others = others.with_defaults(json!({"rope.scaling.yarn_truncate": false}));
    let mut model = Llama::from_gguf("gpt-oss", &others, weights)?;
    model.windows = alternating(
        Some(keys.require_size(window_key, MAX_CONTEXT)?),
        model.hyperparameters.layers,
    );
    let windowed = Vec::from_iter(model.windows.iter().map(Option::is_some));
    let as_numbers = Vec::from_iter(windowed.iter().copied().map(u8::from));
    let alternates = [json!(2), json!(windowed), json!(as_numbers)];
    if keys.values.get(PATTERN).is_some_and(|pattern| !alternates.contains(pattern)) {
        return Err(keys.unsupported(PATTERN, &["2"]));
    }
    model.mlp_norm = "post_attention_norm";
    Ok(completed(model, Experts::from_gguf(keys)?, ALPHA as f32, LIMIT as f32))
}

fn alternating(window: Option<usize>, layers: usize) -> Vec<Option<usize>> {
    [window, None].into_iter().cycle().take(layers).collect()
}

fn completed(mut model: Llama, mut experts: Experts, alpha: f32, limit: f32) -> Llama {
    experts.biased = true;
    experts.activation = Arc::new(move |g, gate, up| clamped_swiglu(g, gate, up, alpha, limit));
    model.mlp = Mlp::Experts(experts);
    model.sinks = true;
    model
}

/// `gate * sigmoid(alpha * gate) * (up + 1)`, written so that each product is read only once and
/// all of it fuses into their kernel.
fn clamped_swiglu(g: &Builder, gate: Value, up: Value, alpha: f32, limit: f32) -> Result<Value> {
    let with = |op, x, constant| g.binary(op, x, g.scalar(constant));
    let gate = with(Binary::Minimum, gate, limit)?;
    let up = with(Binary::Maximum, with(Binary::Minimum, up, limit)?, -limit)?;
    let opened = g.unary(Unary::Silu, with(Binary::Mul, gate, alpha)?)?;
    Ok(g.mul(with(Binary::Mul, opened, alpha.recip())?, with(Binary::Add, up, 1.0)?)?)
}

/// In safetensors the outputs of the gate and up projections alternate within one tensor.
fn arrange(layer: &mut Layer) -> Result<()> {
    let Layer { experts, inner, width, .. } = *layer;
    let split = if layer.weights.packed.is_empty() { split_floats } else { split_mxfp4 };
    split(layer, "mlp.experts.gate_up_proj", &[GATE, UP], [inner, width])?;
    split(layer, "mlp.experts.down_proj", &[DOWN], [width, inner])?;

    let biases = layer.take("mlp.experts.gate_up_proj_bias", &[experts, 2 * inner])?.to_f32();
    for (first, name) in ["ffn_gate_exps.bias", "ffn_up_exps.bias"].into_iter().enumerate() {
        let own: Vec<u8> =
            biases.iter().skip(first).step_by(2).flat_map(|x| x.to_le_bytes()).collect();
        let fill = move |expert: usize, _, out: &mut [u8]| {
            out.copy_from_slice(&own[expert * out.len()..][..out.len()]);
        };
        layer.add(name, DType::F32, &[experts, inner], fill, || {})?;
    }
    layer.rename("mlp.experts.down_proj_bias", "ffn_down_exps.bias")?;
    layer.rename("mlp.router.weight", ROUTER)?;
    layer.rename("mlp.router.bias", "ffn_gate_inp.bias")?;
    layer.rename("self_attn.sinks", "self_attn.sinks.weight")
}

/// Floats are saved transposed: `[experts, inputs, outputs]`.
fn split_floats(
    layer: &mut Layer,
    from: &str,
    to: &[&str],
    [rows, depth]: [usize; 2],
) -> Result<()> {
    let ways = to.len();
    let all = layer.take(from, &[layer.experts, depth, ways * rows])?;
    let size = all.dtype().block_bytes();
    for (way, name) in to.iter().enumerate() {
        let source = all.clone();
        let fill = move |expert: usize, row: usize, out: &mut [u8]| {
            let first = (expert * depth * rows + row) * ways + way;
            let column = source.bytes()[first * size..].chunks(ways * rows * size);
            out.chunks_mut(size)
                .zip(column)
                .for_each(|(to, from)| to.copy_from_slice(&from[..size]));
        };
        let source = all.clone();
        layer.add(name, all.dtype(), &[layer.experts, rows, depth], fill, move || {
            source.release()
        })?;
    }
    Ok(())
}

/// MXFP4 is saved with its scales apart, and with neighbouring weights in the same byte.
fn split_mxfp4(
    layer: &mut Layer,
    from: &str,
    to: &[&str],
    [rows, depth]: [usize; 2],
) -> Result<()> {
    let (experts, ways, groups) = (layer.experts, to.len(), depth / 32);
    let blocks =
        layer.take_packed(&format!("{from}_blocks"), &[experts, ways * rows, groups, 16])?;
    let scales = layer.take_packed(&format!("{from}_scales"), &[experts, ways * rows, groups])?;
    for (way, name) in to.iter().enumerate() {
        let source = blocks.clone();
        let release = move || source.file.release(source.range.clone());
        let (blocks, scales) = (blocks.clone(), scales.clone());
        let fill = move |expert: usize, row: usize, out: &mut [u8]| {
            let (codes, exponents) = (blocks.bytes().as_chunks().0, scales.bytes());
            let first = ((expert * rows + row) * ways + way) * groups;
            for (at, out) in (first..).zip(out.as_chunks_mut().0) {
                *out = ggml_block(exponents[at], &codes[at]);
            }
        };
        layer.add(name, DType::MXFP4, &[experts, rows, depth], fill, release)?;
    }
    Ok(())
}

fn ggml_block(exponent: u8, codes: &[u8; 16]) -> [u8; 17] {
    let mut block = [exponent; 17];
    for (i, (first, second)) in codes[..8].iter().zip(&codes[8..]).enumerate() {
        block[1 + 2 * i] = (first & 15) | (second << 4);
        block[2 + 2 * i] = (first >> 4) | (second & 0xf0);
    }
    block
}
