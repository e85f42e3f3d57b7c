//! The settings of Gemma and DeepSeek, and the ways in which their releases differ from the fixtures.

use serde_json::json;
use strata_models::{Checkpoint, Result};

use crate::families::{BOUND, error};
use crate::gguf::{Gguf, Value};
use crate::support::*;

const GEMMA3: &str = "families/gemma3";
const SHARED: &str = "families/gemma4-shared";
const EXPERTS: &str = "families/gemma4-moe";
const DEEPSEEK: &str = "families/deepseek-v3";
const GLM: &str = "families/glm4-moe-lite";

/// Opens a fixture with other settings for its language model.
fn with(folder: &str, changes: &serde_json::Value) -> Result<Checkpoint> {
    let mut text = read_json(fixture(folder).join("config.json"))["text_config"].take();
    let Some(keys) = text.as_object_mut() else {
        return Copy::of(folder).with("config.json", changes.clone()).open();
    };
    keys.extend(changes.as_object().unwrap().clone());
    Copy::of(folder).with("config.json", json!({"text_config": text})).open()
}

#[test]
fn the_fixtures_notice_a_wrong_setting() {
    let yarn = json!({"type": "yarn", "factor": 16, "original_max_position_embeddings": 64});
    for (folder, change) in [
        (GEMMA3, json!({"sliding_window": 22})),
        (GEMMA3, json!({"sliding_window_pattern": 3})),
        (GEMMA3, json!({"query_pre_attn_scalar": 18})),
        (GEMMA3, json!({"rope_local_base_freq": 1e3})),
        (GEMMA3, json!({"rope_scaling": null})),
        (GEMMA3, json!({"final_logit_softcapping": null})),
        (SHARED, json!({"sliding_window": 24})),
        (EXPERTS, json!({"top_k_experts": 3})),
        (DEEPSEEK, json!({"rope_scaling": yarn})),
        (DEEPSEEK, json!({"rope_interleave": false})),
        (GLM, json!({"routed_scaling_factor": 1})),
    ] {
        assert!(
            error(&with(folder, &change).unwrap(), folder) > 10.0 * BOUND,
            "{folder}: {change}"
        );
    }
}

#[test]
fn other_arithmetic_is_refused_by_name() {
    for (folder, change, part) in [
        (GEMMA3, json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (GEMMA3, json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        (SHARED, json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (SHARED, json!({"num_kv_shared_layers": 3}), "layer 2 has no KV cache to share"),
        (EXPERTS, json!({"per_layer_config": {"1": {"sliding_window": 4}}}), "per_layer_config"),
        (EXPERTS, json!({"attention_k_eq_v": false}), "v_proj.weight` is missing"),
        (DEEPSEEK, json!({"topk_method": "greedy"}), "topk_method"),
        (DEEPSEEK, json!({"scoring_func": "softmax"}), "scoring_func"),
    ] {
        assert_refused(with(folder, &change), &[part]);
    }
    let mut file = Gguf::of(DEEPSEEK);
    file.tensors.remove("blk.1.exp_probs_b.bias");
    assert_refused(file.open(), &["DeepSeek-V2"]);
}

#[test]
fn a_gemma_gguf_has_the_local_base_that_it_states_or_else_10000() {
    let logits_with = |base: Option<f32>| {
        let mut file = Gguf::of(GEMMA3);
        file.keys.remove("gemma3.rope.freq_base_swa");
        base.into_iter().for_each(|base| file.set("rope.freq_base_swa", Value::F32(base)));
        logits(&file.open().unwrap(), &[5, 6, 7], &[2])
    };
    assert_eq!(logits_with(None), logits_with(Some(1e4)));
    // This is the base of the other layers.
    assert_ne!(logits_with(None), logits_with(Some(1e3)));
}

/// They have one matrix for keys and values, and describe the heads that it makes.
#[test]
fn the_first_ggufs_of_deepseek_match_transformers() {
    let [heads, latent, unrotated, value_dim] = [4_usize, 24, 12, 20];
    let mut file = Gguf::of(DEEPSEEK);
    let model = file.open().unwrap();
    for layer in 0..2 {
        let [keys, values] = ["k", "v"].map(|part| {
            let name = format!("blk.{layer}.attn_{part}_b.weight");
            file.tensors.remove(&name);
            model.tensors().find(|(other, _)| *other == name).unwrap().1.to_f32()
        });
        let mut both = Vec::<f32>::new();
        for (keys, values) in keys.chunks(latent * unrotated).zip(values.chunks(latent * value_dim))
        {
            both.extend((0..unrotated).flat_map(|row| keys[row..].iter().step_by(unrotated)));
            both.extend(values);
        }
        // The second layer has scales, as matrices of 8-bit floats do.
        if layer == 1 {
            let scales = Vec::from_iter((0..both.len() / latent).map(|row| 1.0 + (row % 3) as f32));
            both.iter_mut().enumerate().for_each(|(i, weight)| *weight /= scales[i / latent]);
            file.add_f32("blk.1.attn_kv_b.scale", &scales);
            file.add_f32("blk.1.attn_q.scale", &[1.0]);
        }
        let name = format!("blk.{layer}.attn_kv_b.weight");
        file.add_f32(&name, &both);
        let dims = [latent, heads * (unrotated + value_dim)];
        file.tensors.get_mut(&name).unwrap().dims = dims.map(|len| len as u64).to_vec();
    }
    for key in ["attention.key_length", "attention.value_length"] {
        file.set(key, file.get(&format!("{key}_mla")));
        file.keys.remove(&format!("deepseek2.{key}_mla"));
    }
    file.set("attention.head_count_kv", Value::U32(4));
    assert!(error(&file.open().unwrap(), DEEPSEEK) < BOUND);
}

#[test]
fn a_gemma4_gguf_stops_after_a_turn_and_after_tool_calls() {
    // These are `</s>`, `<turn|>` and `<|tool_response>`.
    assert_eq!(open("families/gemma4-moe/model.gguf").stop_tokens(), [2, 382, 383]);
}
