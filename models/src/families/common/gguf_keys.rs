//! Reduces a GGUF's settings to those that affect the logits, each in one form.
//!
//! Converters write many keys that change nothing. Those are removed here, so that every key that
//! remains, and that the family does not read, can be refused by name.

use serde_json::{Value, json};

use crate::error::Result;
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;

/// The starts of the keys that have no effect on the logits of text, whatever their value.
const IRRELEVANT: &[&str] = &[
    // Heads for embedding and classification
    "classifier.",
    "decision.",
    "embedding_length_out",
    "pooling_type",
    // Images. Text has the same position on every axis of RoPE.
    "image_token_id",
    "mrope_sections",
    "rope.dimension_sections",
    "rope.mrope_",
    "rope.section_order",
    "vision.",
    "vision_end_token_id",
    "vision_start_token_id",
    // Written for these architectures, but never read for them
    "attention.head_dim",
    "tensor_data_layout",
    "use_parallel_residual",
];

/// Keys with the values that mean the same as leaving the key out. `true` is 1, and `false` is 0.
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("classifier_free_guidance", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_feed_forward_length", &[0.0]),
    // 0 is unset, and 1 is softmax.
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_group_used_count", &[0.0, 1.0]),
    ("expert_shared_count", &[0.0]),
    ("expert_shared_feed_forward_length", &[0.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("feed_forward_length", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("nextn_predict_layers", &[0.0]),
    ("norm_top_k_prob", &[1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scale_linear", &[0.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.factor", &[0.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("ssm.v_head_reordered", &[1.0]),
];

/// Keys that may be a list with a value for each layer.
const PER_LAYER: &[&str] = &[
    "attention.head_count",
    KV_HEADS,
    "attention.rope_pattern",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
];

const KV_HEADS: &str = "attention.head_count_kv";

/// Returns the keys under the architecture's name, without that prefix.
pub fn settings(file: &Metadata, architecture: &str, weights: &Weights) -> Result<Metadata> {
    // These say that the weights were rotated, and that activations have to be as well.
    file.under("prism.hadamard.").refuse_others(&[])?;
    let mut keys = file.under(&format!("{architecture}."));
    separate_recurrent_layers(&mut keys);
    for (key, value) in &mut keys.values {
        if let Some(list) = value.as_array().filter(|_| PER_LAYER.contains(&key.as_str()))
            && let Some(common) = common_value(list.iter())
        {
            *value = common;
        }
    }
    // A file that says it has no window differs from one that does not say.
    if let Some(window) = keys.values.get_mut("attention.sliding_window").filter(|x| **x == 0) {
        *window = Value::Null;
    }
    let has_experts = keys.get("expert_count")?.unwrap_or(0_usize) > 0;
    let all = keys.values.clone();
    keys.values.retain(|key, value| {
        let is_for_absent_experts = !has_experts && key.starts_with("expert_");
        // `KEY_swa` replaces `KEY` in the layers that have a window.
        let is_repeated = key.strip_suffix("_swa").is_some_and(|x| all.get(x) == Some(&*value));
        // Gemma's windows have a base of their own even where the file gives none.
        let is_repeated = is_repeated && !architecture.starts_with("gemma");
        let is_irrelevant = IRRELEVANT.iter().any(|start| key.starts_with(start));
        let is_second_eps = key == "attention.layer_norm_epsilon"
            && all.contains_key("attention.layer_norm_rms_epsilon");
        !(is_for_absent_experts
            || is_repeated
            || is_second_eps
            || is_irrelevant
            || is_neutral(key, value))
    });

    let mut defaults = json!({"rope.scaling.original_context_length": all.get("context_length")});
    // The converter writes this key of DeepSeek's only if it is true.
    if architecture == "deepseek2" {
        defaults["expert_weights_norm"] = all.contains_key("expert_weights_norm").into();
    }
    // Ollama's converter gives the size of a dense MLP in place of the experts', or none.
    if let Some(down) = weights.tensors.get("blk.0.ffn_down_exps.weight").filter(|_| has_experts) {
        defaults["expert_feed_forward_length"] = down.spec().row_len().into();
        defaults["feed_forward_length"] = down.spec().row_len().into();
    }
    Ok(keys.with_defaults(defaults))
}

fn is_neutral(key: &str, value: &Value) -> bool {
    let Some(number) = value.as_f64().or(value.as_bool().map(f64::from)) else { return false };
    NEUTRAL.iter().any(|(name, values)| *name == key && values.contains(&number))
}

/// Moves the list of a hybrid's recurrent layers to a key of its own. Ollama marks those layers by
/// giving them 0 KV heads.
fn separate_recurrent_layers(keys: &mut Metadata) {
    let Some(Value::Array(counts)) = keys.values.get(KV_HEADS) else { return };
    let is_recurrent = Vec::from_iter(counts.iter().map(|count| *count == 0));
    if is_recurrent.contains(&true)
        && let Some(heads) = common_value(counts.iter().filter(|count| **count != 0))
    {
        keys.values.insert(KV_HEADS.into(), heads);
        keys.values.entry("attention.recurrent_layers").or_insert(is_recurrent.into());
    }
}

/// Returns the value that all of `values` have, if there is one.
fn common_value<'a>(mut values: impl Iterator<Item = &'a Value>) -> Option<Value> {
    let first = values.next()?;
    values.all(|value| value == first).then(|| first.clone())
}
