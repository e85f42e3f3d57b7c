//! The keys and layouts that converters have written, applied to the GGUFs of llama.cpp's converter.

use strata_models::{Checkpoint, Result, read_token_ids};

use crate::gguf::{Gguf, Value, Value::*};
use crate::support::*;

/// Fails unless the model gives transformers' logits for the start of the fixture `name`.
#[track_caller]
fn assert_matches_transformers(model: Result<Checkpoint>, name: &str, shift: f32) {
    let model = model.unwrap_or_else(|error| panic!("{name}: {error}"));
    // More tokens than gpt-oss's window.
    let tokens = &read_token_ids(fixture(name).join("tokens.txt")).unwrap()[..24];
    let found = logits(&model, tokens, &Vec::from_iter(0..24));
    let found = Vec::from_iter(found.into_iter().map(|logit| logit - shift));
    let expected = &read_npy(fixture(name).join("logits.npy"))[..found.len()];
    let rows = model.hyperparameters().vocabulary_rows;
    let error = strata_core::compare::relative_error(&found, expected, rows);
    assert!(error < 1e-4, "{name}: {error:e}");
}

fn repeated(value: Value, count: usize) -> Value {
    List(vec![value; count])
}

#[test]
fn keys_and_tensors_that_change_nothing_are_accepted_in_every_family() {
    let names = "llama qwen2 mixtral qwen3-moe granite-moe gpt-oss qwen35 qwen35-moe flash-next";
    for name in names.split(' ') {
        let mut file = Gguf::of(name);
        let layers = file.size("block_count");
        for (key, value) in [
            ("expert_shared_feed_forward_length", U32(0)),
            ("expert_shared_count", U32(0)),
            ("expert_gating_func", U32(1)),
            ("expert_group_count", U32(1)),
            ("expert_group_used_count", U32(1)),
            ("expert_weights_norm", Bool(true)),
            ("expert_weights_scale", F32(1.0)),
            ("norm_top_k_prob", Bool(true)),
            ("nextn_predict_layers", U32(0)),
            ("use_parallel_residual", Bool(true)),
            ("tensor_data_layout", Text("Meta AI original pth")),
            ("pooling_type", U32(3)),
            ("classifier.output_labels", List(vec![Text("yes"), Text("no")])),
            ("attention.layer_norm_epsilon", F32(1e-5)),
            ("attention.rope_pattern", repeated(Bool(true), layers)),
            ("attention.sliding_window", U32(0)),
            ("logit_scale", F32(1.0)),
            ("rope.dimension_sections", repeated(U32(2), 4)),
            ("rope.freq_base_swa", file.get("rope.freq_base")),
            ("rope.scaling.attn_factor", F32(1.0)),
            ("rope.scaling.factor", F32(0.0)),
        ] {
            file.set_if_absent(key, value);
        }
        file.set("attention.head_count", repeated(file.get("attention.head_count"), layers));
        file.add_f32("cls.output.weight", &[1.0; 8]);
        assert_matches_transformers(file.open(), name, 0.0);
    }
}

#[test]
fn keys_that_only_restate_what_a_family_does_are_accepted() {
    let mut qwen = Gguf::of("qwen2");
    qwen.set("attention.sliding_window", qwen.get("context_length"));
    assert_matches_transformers(qwen.open(), "qwen2", 0.0);
    for pattern in [U32(2), List(vec![Bool(true), Bool(false)])] {
        let mut file = Gguf::of("gpt-oss");
        file.set("attention.sliding_window_pattern", pattern);
        assert_matches_transformers(file.open(), "gpt-oss", 0.0);
    }
}

#[test]
fn keys_and_tensors_that_would_change_the_answer_are_refused_by_name() {
    for (name, key, value) in [
        ("qwen3-moe", "expert_shared_feed_forward_length", U32(64)),
        ("mixtral", "expert_shared_feed_forward_length", U32(64)),
        ("qwen3-moe", "expert_gating_func", U32(2)),
        ("qwen3-moe", "expert_group_count", U32(2)),
        ("qwen3-moe", "norm_top_k_prob", Bool(false)),
        ("mixtral", "expert_weights_scale", F32(2.5)),
        ("llama", "logit_scale", F32(8.0)),
        ("llama", "attention.rope_pattern", List(vec![Bool(true), Bool(false)])),
        ("llama", "attention.head_count", List(vec![U32(4), U32(2)])),
        ("llama", "rope.scaling.attn_factor", F32(1.2)),
        ("qwen2", "attention.sliding_window", U32(8)),
        ("gpt-oss", "attention.sliding_window_pattern", U32(3)),
        ("gpt-oss", "rope.freq_base_swa", F32(17.0)),
        ("gpt-oss", "rope.scaling.yarn_attn_factor", F32(0.9)),
        ("qwen35", "ssm.v_head_reordered", Bool(false)),
    ] {
        let mut file = Gguf::of(name);
        file.set(key, value);
        assert_refused(file.open(), &[&format!(".{key}`")]);
    }
    let mut rotated = Gguf::of("qwen35");
    rotated.keys.insert("prism.hadamard.version".into(), U32(1));
    assert_refused(rotated.open(), &["`prism.hadamard.version`"]);
    let mut shared = Gguf::of("qwen3-moe");
    shared.add_f32("blk.0.ffn_up_shexp.weight", &[1.0; 8]);
    assert_refused(shared.open(), &["`blk.0.ffn_up_shexp.weight`"]);
}

#[test]
fn q_k_and_v_may_be_one_matrix() {
    for (name, parts) in
        [("llama3", &["weight"][..]), ("qwen2", &["weight", "bias"]), ("gpt-oss", &["weight"])]
    {
        let mut file = Gguf::of(name);
        for layer in 0..file.size("block_count") {
            for part in parts {
                let name = |matrix| format!("blk.{layer}.attn_{matrix}.{part}");
                let mut merged = file.tensors.remove(&name("q")).unwrap();
                for next in ["k", "v"].map(|matrix| file.tensors.remove(&name(matrix)).unwrap()) {
                    *merged.dims.last_mut().unwrap() += next.dims.last().unwrap();
                    merged.bytes.extend(next.bytes);
                }
                file.tensors.insert(name("qkv"), merged);
            }
        }
        assert_matches_transformers(file.open(), name, 0.0);
    }
}

#[test]
fn a_bias_on_the_output_head_is_added() {
    let mut file = Gguf::of("qwen2");
    file.add_f32("output.bias", &[3.0; 416]);
    assert_matches_transformers(file.open(), "qwen2", 3.0);
}

#[test]
fn each_of_mixtrals_experts_may_have_tensors_of_its_own() {
    let mut file = Gguf::of("mixtral");
    for (name, mut stack) in std::mem::take(&mut file.tensors) {
        let Some(matrix) = name.strip_suffix("_exps.weight") else {
            file.tensors.insert(name, stack);
            continue;
        };
        let experts = stack.dims.pop().unwrap() as usize;
        for (expert, bytes) in stack.bytes.chunks(stack.bytes.len() / experts).enumerate() {
            let mut own = stack.clone();
            own.bytes = bytes.to_vec();
            file.tensors.insert(format!("{matrix}.{expert}.weight"), own);
        }
    }
    assert_matches_transformers(file.open(), "mixtral", 0.0);
}

#[test]
fn ollamas_gpt_oss_loads_and_its_first_layout_is_named() {
    let mut file = Gguf::of("gpt-oss");
    for key in ["rope.scaling.type", "expert_feed_forward_length", "feed_forward_length"] {
        file.keys.remove(&format!("gpt-oss.{key}")).unwrap();
    }
    file.rename("gpt-oss.", "gptoss.");
    file.keys.insert("general.architecture".into(), Text("gptoss"));
    file.keys.insert("tokenizer.ggml.pre".into(), Text("default"));
    file.rename(".attn_output.", ".attn_out.");
    file.rename(".attn_sinks.weight", ".attn_sinks");
    file.rename(".post_attention_norm.", ".ffn_norm.");
    assert_matches_transformers(file.open(), "gpt-oss", 0.0);
    let text = "It's 12345 CamelCase/words";
    let expected = open("gpt-oss/model.gguf").encode(text).unwrap();
    assert_eq!(file.open().unwrap().encode(text).unwrap(), expected);

    file.rename(".ffn_gate_exps.", ".ffn_gate_up_exps.");
    assert_refused(file.open(), &["Ollama's first layout", "pull the model again"]);
    file.tensors.get_mut("blk.0.ffn_down_exps.weight").unwrap().kind = 4;
    assert_refused(file.open(), &["Ollama's first layout"]);
    let mut other = Gguf::of("qwen2");
    other.keys.insert("general.architecture".into(), Text("qwen25vl"));
    assert_refused(other.open(), &["Ollama's own architecture `qwen25vl`"]);
}

#[test]
fn ollamas_qwen35_loads_without_its_vision_tower() {
    for name in ["qwen35", "qwen35-moe"] {
        let mut file = Gguf::of(name);
        let kv_heads = (0..file.size("block_count")).map(|layer| {
            let is_recurrent = file.tensors.contains_key(&format!("blk.{layer}.ssm_a"));
            if is_recurrent { U32(0) } else { file.get("attention.head_count_kv") }
        });
        file.set("attention.head_count_kv", List(kv_heads.collect()));
        file.keys
            .retain(|key, _| !key.ends_with("_interval") && !key.ends_with("recurrent_layers"));
        for key in ["vision.block_count", "image_token_id", "vision_start_token_id"] {
            file.set(key, U32(7));
        }
        file.set("mrope_sections", repeated(U32(2), 3));
        file.set("rope.mrope_section", repeated(U32(2), 3));
        file.set("rope.mrope_interleaved", Bool(true));
        file.set("ssm.v_head_reordered", Bool(true));
        file.rename(".ssm_dt.bias", ".ssm_dt");
        for tensor in ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"] {
            file.add_f32(tensor, &[1.0; 8]);
        }
        assert_matches_transformers(file.open(), name, 0.0);
    }
}

#[test]
fn a_llama_3_that_names_no_pre_tokenizer_is_known_by_its_vocabulary() {
    let mut file = Gguf::of("llama3");
    file.keys.remove("tokenizer.ggml.pre");
    let text = "It'S 12345 CamelCase/words.\n";
    let expected = open("llama3/model.gguf").encode(text).unwrap();
    assert_ne!(file.open().unwrap().encode(text).unwrap(), expected);
    // Llama 3 ends a turn with token 128,009. Type 5 marks the added tokens as unused.
    let mut more = vec![Text(""); 128_009 - 384];
    more.push(Text("<|eot_id|>"));
    file.extend_list("tokenizer.ggml.tokens", &more);
    file.extend_list("tokenizer.ggml.token_type", &vec![U32(5); more.len()]);
    assert_eq!(file.open().unwrap().encode(text).unwrap(), expected);
}

#[test]
fn a_gguf_that_names_no_eom_token_stops_where_glm_awaits_a_tool() {
    let mut file = Gguf::of("llama3");
    file.extend_list("tokenizer.ggml.tokens", &[Text("<|observation|>")]);
    // Type 3 marks a control token.
    file.extend_list("tokenizer.ggml.token_type", &[U32(3)]);
    assert!(file.open().unwrap().stop_tokens().contains(&384));
}
