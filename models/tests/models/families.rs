use serde_json::json;
use strata_core::compare::relative_error;
use strata_core::{DType, Tensor};
use strata_models::{Checkpoint, Result, Settings, read_token_ids};

use crate::gguf::{Gguf, Value};
use crate::support::*;

pub const BOUND: f64 = 1e-4;

/// How far the reference is from transformers on the tokens of the fixture `name`.
pub fn error(model: &Checkpoint, name: &str) -> f64 {
    let folder = fixture(name);
    let tokens = read_token_ids(folder.join("tokens.txt")).unwrap();
    let wanted = match folder.join("positions.txt") {
        some if some.exists() => read_token_ids(some).unwrap(),
        _ => (0..tokens.len() as u32).collect(),
    };
    let expected = read_npy(folder.join("logits.npy"));
    let found = logits(model, &tokens, &wanted);
    let error = relative_error(&found, &expected, model.hyperparameters().vocabulary_rows);
    println!("{model:?}: {error:.1e}");
    error
}

#[test]
fn safetensors_match_transformers() {
    for &name in FOLDERS {
        assert!(error(&open(name), name) < BOUND, "{name}");
    }
}

#[test]
fn ggufs_match_transformers() {
    for &(name, file) in GGUFS {
        assert!(error(&open(file), name) < BOUND, "{file}");
    }
}

#[cfg(feature = "download")]
#[test]
fn smollm2_matches_transformers() {
    let model = smollm2();
    let mut chat = strata_models::Chat::default();
    let prompt = model.encode_chat(chat.push("user", "Why is the sky blue?")).unwrap();
    assert_eq!(prompt, read_token_ids(fixture("smollm2/tokens.txt")).unwrap());
    assert_eq!(model.stop_tokens(), [2]);
    assert!(error(model, "smollm2") < BOUND);
}

#[test]
fn rope_settings_read_the_same_under_older_and_newer_keys() {
    let newer = read_json(fixture("llama3/config.json"))["rope_parameters"].clone();
    let mut scaling = newer.as_object().unwrap().clone();
    let theta = scaling.remove("rope_theta").unwrap();
    let older = json!({"rope_parameters": null, "rope_theta": theta, "rope_scaling": scaling});
    let copy = Copy::of("llama3").with("config.json", older);
    assert!(error(&copy.open().unwrap(), "llama3") < BOUND);
}

#[test]
fn windows_read_the_same_from_layer_types() {
    let kinds = ["full_attention", "sliding_attention"];
    let copy = Copy::of("qwen3-yarn");
    let copy = copy.with("config.json", json!({"max_window_layers": 0, "layer_types": kinds}));
    assert!(error(&copy.open().unwrap(), "qwen3-yarn") < BOUND);
}

#[test]
fn the_fixtures_notice_a_wrong_setting() {
    for (name, change) in [
        ("mistral", json!({"sliding_window": 22})),
        ("mistral", json!({"sliding_window": 24})),
        ("llama", json!({"rope_scaling": null})),
        ("llama3", json!({"rope_parameters": {"rope_theta": 5e3}})),
        ("qwen2", json!({"rms_norm_eps": 1e-6})),
        ("qwen3-yarn", json!({"max_window_layers": 0})),
        ("mixtral", json!({"num_experts_per_tok": 3})),
        ("qwen3-moe", json!({"norm_topk_prob": false})),
        ("granite-moe", json!({"attention_multiplier": 0.25})),
        ("gpt-oss", json!({"sliding_window": 18})),
        ("gpt-oss", json!({"sliding_window": 20})),
        ("gpt-oss", json!({"swiglu_limit": 8})),
        ("gpt-oss-floats", json!({"layer_types": ["full_attention", "sliding_attention"]})),
        ("families/glm4-moe", json!({"topk_group": 4})),
        ("families/glm4-moe", json!({"routed_scaling_factor": 1})),
        ("families/glm4-moe", json!({"norm_topk_prob": false})),
        ("families/granite4", json!({"position_embedding_type": "nope"})),
        ("families/granite4-h", json!({"position_embedding_type": "rope"})),
        ("families/minimax-m2", json!({"rotary_dim": 16})),
        ("families/lfm2", json!({"norm_eps": 1e-5})),
        ("families/olmo3", json!({"sliding_window": 22})),
        ("families/phi3-long", json!({"original_max_position_embeddings": 256})),
        ("families/smollm3", json!({"no_rope_layers": [1, 1, 1]})),
        ("phi3", json!({"sliding_window": 22})),
        ("phi3", json!({"sliding_window": 24})),
        ("phi3", json!({"rope_parameters": {"rope_theta": 2.5e5}, "partial_rotary_factor": 1})),
    ] {
        let copy = Copy::of(name).with("config.json", change.clone());
        assert!(error(&copy.open().unwrap(), name) > 10.0 * BOUND, "{name} with {change}");
    }
}

#[test]
fn settings_that_change_the_arithmetic_are_refused_by_name() {
    let rope = |keys| json!({"rope_scaling": keys});
    for (change, parts) in [
        (json!({"model_type": "mamba"}), ["`model_type` = \"mamba\"", "supported: llama"]),
        (json!({"hidden_act": "gelu"}), ["`hidden_act` = \"gelu\"", "supported: silu"]),
        (json!({"partial_rotary_factor": 0.5}), ["`partial_rotary_factor`", "not supported"]),
        (json!({"rope_interleaved": true}), ["`rope_interleaved`", "not supported"]),
        (json!({"quantization_config": {"bits": 4}}), ["`quantization_config`", "GGUF"]),
        (rope(json!({"type": "dynamic"})), ["`rope_scaling.type` = \"dynamic\"", "yarn"]),
        (rope(json!({"type": "linear"})), ["`rope_scaling.factor`", "missing"]),
        (rope(json!({"type": "default", "mscale": 2})), ["`rope_scaling.mscale`", "not supported"]),
        (json!({"rope_theta": "large"}), ["config.json", "`rope_theta`"]),
        (json!({"rms_norm_eps": -1.0}), ["`rms_norm_eps`", "above 0"]),
        (json!({"mlp_bias": false}), ["mlp.down_proj.bias", "has no place"]),
        (json!({"num_hidden_layers": 1}), ["model.layers.1.", "has no place"]),
        (json!({"num_hidden_layers": 3}), ["model.layers.2.input_layernorm.weight", "missing"]),
        (json!({"num_hidden_layers": 1_000_000_000}), ["`num_hidden_layers`", "1 to 4096"]),
        (json!({"num_attention_heads": 0}), ["`num_attention_heads`", "1 to"]),
        (json!({"num_key_value_heads": 3}), ["4 heads", "3 KV heads"]),
        (json!({"intermediate_size": 128}), ["is [96, 64]", "call for [128, 64]"]),
    ] {
        assert_refused(Copy::of("llama").with("config.json", change).open(), &parts);
    }
    let untied = Copy::of("llama3").with("config.json", json!({"tie_word_embeddings": false}));
    assert_refused(untied.open(), &["lm_head.weight", "missing"]);
}

#[test]
fn long_rope_reads_under_each_of_its_names() {
    let folder = "families/phi3-long";
    let with = |key: &str, value| {
        let mut scaling = read_json(fixture(folder).join("config.json"))["rope_scaling"].take();
        scaling[key] = value;
        Copy::of(folder).with("config.json", json!({"rope_scaling": scaling}))
    };
    for name in ["su", "yarn"] {
        assert!(error(&with("type", json!(name)).open().unwrap(), folder) < BOUND);
    }
    assert_refused(with("long_factor", json!([1.5])).open(), &["`long_factor`", "3 pairs"]);
}

fn with_yarn(model: impl AsRef<std::path::Path>, keys: &[&str]) -> Result<Checkpoint> {
    let mut settings = Settings::for_model(model)?;
    keys.iter().try_for_each(|key| settings.set(key))?;
    Checkpoint::open(&settings.model, |_| {})
}

#[test]
fn the_users_yarn_is_that_of_a_file() {
    let keys = ["yarn_factor=16", "yarn_original_context=64"];
    let folder = "families/olmo3";
    // Keys that start with `general` are ignored.
    let plain = Copy::of(folder).edit("model.gguf", |file| {
        let key = b"olmo2.rope.scaling.";
        while let Some(at) = file.windows(key.len()).position(|window| window == key) {
            file[at..][..8].copy_from_slice(b"general.");
        }
    });
    let plain = plain.with("config.json", json!({"rope_scaling": null}));
    for model in [plain.path(""), plain.path("model.gguf")] {
        assert!(error(&try_open(&model).unwrap(), folder) > 10.0 * BOUND);
        assert!(error(&with_yarn(&model, &keys).unwrap(), folder) < BOUND);
        let longer = with_yarn(&model, &["yarn_factor=2.5"]).unwrap();
        assert_eq!(longer.hyperparameters().trained_context, 2560);
    }
    for (model, keys, problem) in [
        (folder, &keys[..], "already scales"),
        ("llama3/model.gguf", &keys[..], "already scales"),
        ("families/nemotron-h", &keys[..], "no RoPE"),
        ("qwen3", &keys[1..], "needs a `yarn_factor`"),
    ] {
        assert_refused(with_yarn(fixture(model), keys), &[problem]);
    }
}

#[test]
fn a_limit_on_mambas_steps_is_refused() {
    let copy = Copy::of("families/granite4-h");
    let copy = copy.with("config.json", json!({"time_step_limit": [0.0, 0.1]}));
    assert_refused(copy.open(), &["`time_step_limit`", "not supported"]);
}

/// The config.json of both 4k releases has a window of 2047.
#[test]
fn a_phi3_gguf_without_a_window_key_is_known_by_its_context() {
    let with = |context, window: Option<u32>| {
        let mut file = Gguf::of("phi3");
        file.set("context_length", Value::U32(context));
        file.keys.remove("phi3.attention.sliding_window");
        if let Some(window) = window {
            file.set("attention.sliding_window", Value::U32(window));
        }
        file.open()
    };
    let attention = |context, window| {
        let g = strata_core::Builder::new();
        let step = strata_core::decoder::Step::declare(&g, CACHE).unwrap();
        with(context, window).unwrap().logits(&g, &step).unwrap();
        let graph = g.finish();
        format!("{:?}", graph.nodes().iter().find(|node| node.op.name() == "attention").unwrap().op)
    };
    assert_eq!(attention(4096, None), attention(4096, Some(2047)));
    assert_ne!(attention(4096, None), attention(4096, Some(0)));
    assert_eq!(attention(16384, None), attention(4096, Some(0)));
    assert_refused(with(131_072, None), &["128k", "LongRoPE"]);
}

#[test]
fn experts_that_do_not_fit_their_settings_are_refused_by_name() {
    let mxfp4 = json!({"quantization_config": {"quant_method": "mxfp4"}});
    for (name, change, parts) in [
        ("mixtral", json!({"num_local_experts": 5}), ["experts.4.w1.weight", "missing"]),
        ("mixtral", json!({"num_local_experts": 3}), ["[4, 64]", "call for [3, 64]"]),
        ("mixtral", json!({"num_local_experts": 2000}), ["`num_local_experts`", "1 to 1024"]),
        ("mixtral", json!({"num_experts_per_tok": 5}), ["`num_experts_per_tok`", "1 to 4"]),
        ("mixtral", mxfp4, ["`quantization_config.quant_method`", "gpt-oss in MXFP4"]),
        ("qwen3-moe", json!({"mlp_only_layers": [0]}), ["`mlp_only_layers`", "not supported"]),
        ("granite-moe", json!({"intermediate_size": 8}), ["input_linear", "call for [6, 16, 64]"]),
        ("granite-moe", json!({"logits_scaling": 0}), ["`logits_scaling`", "above 0"]),
        ("gpt-oss", json!({"intermediate_size": 64}), ["gate_up_proj_blocks", "call for"]),
        ("gpt-oss", json!({"num_hidden_layers": 1}), ["model.layers.1.", "type U8"]),
    ] {
        assert_refused(Copy::of(name).with("config.json", change).open(), &parts);
    }
}

/// The published GGUFs lack the key that says so.
#[test]
fn gpt_oss_does_not_truncate_yarn_unless_told_to() {
    let copy = Copy::of("gpt-oss").edit("model.gguf", |file| {
        let key = b"gpt-oss.rope.scaling.yarn_truncate";
        let at = file.windows(key.len()).position(|window| window == key).unwrap();
        file[at..][..7].copy_from_slice(b"general");
    });
    assert!(error(&try_open(copy.path("model.gguf")).unwrap(), "gpt-oss") < BOUND);
}

#[test]
fn a_tied_head_is_one_constant() {
    use strata_core::decoder::{KvCacheShape, Step};
    let (model, g) = (open("llama3"), strata_core::Builder::new());
    let cache = KvCacheShape { dtype: DType::F16, page_size: 1, pages: 1, pages_per_sequence: 1 };
    model.logits(&g, &Step::declare(&g, cache).unwrap()).unwrap();
    let graph = g.finish();
    let constants = graph.nodes().iter().filter(|node| node.op.name() == "constant");
    assert_eq!(constants.count(), model.tensors().count());
}

#[test]
fn a_stored_copy_of_a_tied_head_is_dropped_and_any_other_head_kept() {
    let tied = || Copy::of("llama").with("config.json", json!({"tie_word_embeddings": true}));
    assert!(error(&tied().open().unwrap(), "llama") < BOUND);

    let source = open("llama");
    let bytes = |name| source.tensors().find(|(other, _)| *other == name).unwrap().1.bytes();
    let copy = tied().edit("model.safetensors", |file| {
        let head = bytes("lm_head.weight");
        let at = file.windows(head.len()).position(|window| window == head).unwrap();
        file[at..][..head.len()].copy_from_slice(bytes("model.embed_tokens.weight"));
    });
    assert_eq!(copy.open().unwrap().tensors().count(), source.tensors().count() - 1);
}

#[test]
fn blocks_decode_as_in_gguf_py() {
    let is_narrow = |dtype: &&DType| dtype.block_bytes() < 2 * dtype.block_len();
    let is_in_gguf = |dtype: &&DType| !matches!(dtype, DType::Q4_Z | DType::F8_BLOCK);
    for dtype in DType::WEIGHTS.iter().filter(is_narrow).filter(is_in_gguf) {
        let blocks = std::fs::read(fixture(&format!("blocks/{dtype}.bin"))).unwrap();
        let found = Tensor::new(*dtype, &[4, 512], blocks).unwrap().to_f32();
        assert_eq!(found, read_npy(fixture(&format!("blocks/{dtype}.npy"))), "{dtype}");
    }
}

#[test]
fn quantized_ggufs_hold_the_weights_of_their_source() {
    let source = open("llama3/model.gguf");
    // Rounding is off by at most half a step, or for Q4_0's largest weights a whole one.
    for (dtype, steps) in [(DType::Q8_0, 127.0), (DType::Q4_0, 7.9)] {
        let model = open(&format!("llama3/model-{dtype}.gguf"));
        assert_eq!(model.tensors().filter(|(_, tensor)| tensor.dtype() == dtype).count(), 15);
        for ((name, found), (_, exact)) in model.tensors().zip(source.tensors()) {
            let (found, exact) = (found.to_f32(), exact.to_f32());
            let step = exact.iter().fold(0.0, |largest, x| x.abs().max(largest)) / steps;
            assert!(found.iter().zip(exact).all(|(a, b)| (a - b).abs() <= step), "{name}");
        }
    }
}
