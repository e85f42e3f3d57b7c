//! Large models for the planner, whose files have a hole where their weights would be.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::*;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub const LAYERS: u64 = 8;
pub const HIDDEN_SIZE: u64 = 4096;
pub const KV_SIZE: u64 = 1024;
pub const VOCABULARY: u64 = 32_768;
/// In f16, for each token.
pub const KV_BYTES: u64 = LAYERS * 2 * KV_SIZE * 2;
pub const INTERMEDIATE_SIZE: u64 = 65_536;
/// In BF16: the same for the dense MLP and for 32 experts.
pub const MLP_BYTES: u64 = 3 * INTERMEDIATE_SIZE * HIDDEN_SIZE * 2;
pub const LAYER_BYTES: u64 = MLP_BYTES + 2 * (HIDDEN_SIZE + KV_SIZE) * HIDDEN_SIZE * 2;

/// A model of 13.1 GiB, of which 12 GiB are MLPs or experts.
pub fn sparse_file_model(has_experts: bool) -> TempDir {
    let experts = if has_experts { 32 } else { 1 };
    let intermediate_size = INTERMEDIATE_SIZE / experts;
    let matrices = [
        ("gate", 1, [intermediate_size, HIDDEN_SIZE]),
        ("up", 3, [intermediate_size, HIDDEN_SIZE]),
        ("down", 2, [HIDDEN_SIZE, intermediate_size]),
    ];
    let mut layer = Vec::new();
    for (name, number, shape) in matrices {
        let name = |expert| match has_experts {
            true => format!("block_sparse_moe.experts.{expert}.w{number}.weight"),
            false => format!("mlp.{name}_proj.weight"),
        };
        layer.extend((0..experts).map(|expert| (name(expert), shape.to_vec())));
    }
    if has_experts {
        layer.push(("block_sparse_moe.gate.weight".into(), vec![experts, HIDDEN_SIZE]));
    }
    let mut config = json!({"model_type": "llama", "intermediate_size": intermediate_size});
    if has_experts {
        config["model_type"] = "mixtral".into();
        config["num_local_experts"] = experts.into();
        config["num_experts_per_tok"] = 2.into();
    }
    sparse_file_folder(layer, config)
}

/// A gpt-oss of the same sizes. Its experts are converted as they are read.
pub fn sparse_file_gpt_oss() -> TempDir {
    let experts = 32;
    let intermediate_size = INTERMEDIATE_SIZE / experts;
    let layer = [
        ("self_attn.sinks", vec![32]),
        ("mlp.router.weight", vec![experts, HIDDEN_SIZE]),
        ("mlp.router.bias", vec![experts]),
        ("mlp.experts.gate_up_proj", vec![experts, HIDDEN_SIZE, 2 * intermediate_size]),
        ("mlp.experts.gate_up_proj_bias", vec![experts, 2 * intermediate_size]),
        ("mlp.experts.down_proj", vec![experts, intermediate_size, HIDDEN_SIZE]),
        ("mlp.experts.down_proj_bias", vec![experts, HIDDEN_SIZE]),
    ];
    let config = json!({
        "model_type": "gpt_oss", "intermediate_size": intermediate_size, "head_dim": 128,
        "attention_bias": false, "num_local_experts": experts, "num_experts_per_tok": 2,
    });
    sparse_file_folder(layer.map(|(name, shape)| (name.into(), shape)).into(), config)
}

/// The tiny Qwen3.8-Flash-Next without its MTP head, and with 576 MiB of experts that are a hole.
pub fn sparse_file_flash_next() -> TempDir {
    let [experts, width] = [1024, 1024];
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(fixture("flash-next/model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: Map<String, Value> = serde_json::from_slice(&bytes[8..start]).unwrap();
    header.retain(|name, _| !name.starts_with("mtp.") && name != "__metadata__");
    let wider = |name: &str| match name.split_once(".mlp.")?.1 {
        "experts.down_proj" => Some(vec![experts, 32, width]),
        "experts.gate_up_proj" => Some(vec![experts, 2 * width, 32]),
        "gate.weight" => Some(vec![experts, 32]),
        _ => None,
    };
    let mut data = Vec::new();
    for (_, tensor) in header.iter_mut().filter(|(name, _)| wider(name).is_none()) {
        let [from, to] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
        tensor["data_offsets"] = json!([data.len(), data.len() + to - from]);
        data.extend(&bytes[start + from..start + to]);
    }
    let mut end = data.len() as u64;
    for (shape, tensor) in header.iter_mut().filter_map(|(name, x)| Some((wider(name)?, x))) {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        end = offsets[1];
        *tensor = json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
    }
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    let config = fs::read(fixture("flash-next/config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config["text_config"]["num_experts"] = experts.into();
    config["text_config"]["moe_intermediate_size"] = width.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// `layer` has a layer's tensors besides its norms and its attention's matrices, and `own` has the keys
/// of config.json that differ between the models.
fn sparse_file_folder(mut layer: Vec<(String, Vec<u64>)>, own: Value) -> TempDir {
    for name in ["input_layernorm.weight", "post_attention_layernorm.weight"] {
        layer.push((name.into(), vec![HIDDEN_SIZE]));
    }
    for (name, rows) in [("q", HIDDEN_SIZE), ("k", KV_SIZE), ("v", KV_SIZE), ("o", HIDDEN_SIZE)] {
        layer.push((format!("self_attn.{name}_proj.weight"), vec![rows, HIDDEN_SIZE]));
    }
    let mut shapes = vec![("model.norm.weight".to_owned(), vec![HIDDEN_SIZE])];
    let tables = ["model.embed_tokens.weight", "lm_head.weight"];
    shapes.extend(tables.map(|name| (name.into(), vec![VOCABULARY, HIDDEN_SIZE])));
    for index in 0..LAYERS {
        let named = |(name, shape)| (format!("model.layers.{index}.{name}"), shape);
        shapes.extend(layer.iter().cloned().map(named));
    }
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape) in shapes {
        let offsets = [end, end + 2 * shape.iter().product::<u64>()];
        end = offsets[1];
        header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
    }
    let folder = TempDir::new().unwrap();
    let header = serde_json::to_vec(&header).unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    let mut config = json!({
        "hidden_size": HIDDEN_SIZE, "rms_norm_eps": 1e-5,
        "num_hidden_layers": LAYERS, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": VOCABULARY, "max_position_embeddings": 1 << 20, "rope_theta": 1e4,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}
