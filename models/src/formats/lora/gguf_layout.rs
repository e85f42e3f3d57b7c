//! Brings an adapter from PEFT into the names and row order of a GGUF model.

use std::mem::take;

use strata_core::Tensor;

use super::{Adapter, cannot_adapt};
use crate::error::{Error, Result};
use crate::formats::lazy;
use crate::formats::metadata::Metadata;

/// The architectures whose Q and K rows llama.cpp's converter permutes, for interleaved RoPE.
const PERMUTED: &[&str] = &["llama", "granite", "granitemoe", "mistral3", "smollm3"];
/// The architectures whose matrices it leaves as they are.
const UNCHANGED: &[&str] = &["gemma3", "gpt-oss", "olmo2", "phi3", "qwen2", "qwen3", "qwen3moe"];

/// The names of a layer's matrices, in safetensors and in GGUF.
const NAMES: &[(&str, &str)] = &[
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// Rewrites an adapter as the converter would. `keys` are the model's, under its architecture.
pub(super) fn translate(adapter: &mut Adapter, architecture: &str, keys: &Metadata) -> Result<()> {
    let is_permuted = PERMUTED.contains(&architecture);
    if !is_permuted && !UNCHANGED.contains(&architecture) {
        return Err(Error::Unsupported {
            place: adapter.place.clone(),
            what: format!("a PEFT adapter on a GGUF of `{architecture}`"),
            hint: Some("convert it with llama.cpp's convert_lora_to_gguf.py".into()),
        });
    }
    for (module, mut update) in take(&mut adapter.updates) {
        let name = gguf_name(&module).ok_or_else(|| cannot_adapt(&adapter.place, &module))?;
        if is_permuted && (name.ends_with(".attn_q") || name.ends_with(".attn_k")) {
            let head_dim = head_dim(keys)?;
            // Any other count of rows is refused later, with both shapes.
            if update.b.spec().rows().is_multiple_of(head_dim) {
                update.b = interleaved(update.b, head_dim)?;
            }
        }
        adapter.updates.insert(name, update);
    }
    Ok(())
}

fn gguf_name(module: &str) -> Option<String> {
    match module {
        "model.embed_tokens" => Some("token_embd".into()),
        "lm_head" => Some("output".into()),
        _ => {
            let (layer, matrix) = module.strip_prefix("model.layers.")?.split_once('.')?;
            let (_, name) = NAMES.iter().find(|pair| pair.0 == matrix)?;
            Some(format!("blk.{layer}.{name}"))
        }
    }
}

fn head_dim(keys: &Metadata) -> Result<usize> {
    const HEADS: &str = "attention.head_count";
    if let Some(head_dim) = keys.get("attention.key_length")? {
        return Ok(head_dim);
    }
    // A file may list the same count for every layer.
    let heads = keys.values.get(HEADS).and_then(|heads| heads.get(0).unwrap_or(heads).as_u64());
    let hidden_size: usize = keys.require("embedding_length")?;
    let head_dim = heads.and_then(|heads| hidden_size.checked_div(heads as usize));
    head_dim.ok_or_else(|| keys.missing(HEADS))
}

/// Returns a matrix in which the rows of each head's two halves alternate.
fn interleaved(matrix: Tensor, head_dim: usize) -> Result<Tensor> {
    let spec = matrix.spec().clone();
    let fill = move |row: usize, out: &mut [u8]| {
        let within = row % head_dim;
        let source = row - within + within / 2 + within % 2 * (head_dim / 2);
        matrix.copy_to(source * out.len(), out);
    };
    lazy::converted(spec.dtype, &spec.shape, fill, || {})
}
