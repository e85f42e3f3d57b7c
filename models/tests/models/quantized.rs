//! Quantized safetensors, against transformers on what each format's own library unpacks.

use safetensors::SafeTensors;
use serde_json::{Value, json};
use strata_core::DType;

use crate::families::{BOUND, error};
use crate::support::*;

/// Each fixture, and the type in which its matrices are kept.
const FORMATS: [(&str, DType); 12] = [
    ("awq", DType::Q4_Z),
    ("gptq", DType::Q5_0),
    ("gptq-8", DType::Q8_0),
    ("int4", DType::Q4_0),
    ("int4-zeros", DType::Q4_Z),
    ("nvfp4", DType::NVFP4),
    ("nvfp4-modelopt", DType::NVFP4),
    ("fp8-modelopt", DType::F8_E4M3),
    ("fp8-rows", DType::F8_E4M3),
    ("fp8-rows-fused", DType::F8_E4M3),
    ("fp8-rows-hybrid", DType::F8_E4M3),
    ("fp8-blocks", DType::F8_BLOCK),
];

fn with_settings(name: &str, changes: Value) -> Copy {
    let copy = Copy::of(&format!("quantized/{name}"));
    let mut settings = read_json(copy.path("config.json"))["quantization_config"].clone();
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    copy.with("config.json", json!({"quantization_config": settings}))
}

/// Calls `change` with the words of each tensor whose name has this ending.
fn with_words(copy: Copy, ending: &str, change: impl Fn(&mut [[u8; 4]])) -> Copy {
    copy.edit("model.safetensors", |file| {
        let (header_bytes, header) = SafeTensors::read_metadata(file).unwrap();
        for (_, info) in header.tensors().into_iter().filter(|(name, _)| name.ends_with(ending)) {
            let (start, end) = info.data_offsets;
            change(file[8 + header_bytes..][start..end].as_chunks_mut().0);
        }
    })
}

#[test]
fn every_format_matches_transformers_and_stays_quantized() {
    for (name, dtype) in FORMATS {
        let name = format!("quantized/{name}");
        let model = open(&name);
        assert!(error(&model, &name) < BOUND, "{name}");
        let is_matrix =
            |name: &str| name.ends_with("_proj.weight") || name.ends_with("_exps.weight");
        let matrices = Vec::from_iter(model.tensors().filter(|(name, _)| is_matrix(name)));
        assert!(matrices.len() >= 4, "{name}");
        assert!(matrices.iter().all(|(_, matrix)| matrix.dtype() == dtype), "{matrices:?}");
    }
}

#[test]
fn an_nvfp4_gguf_matches_transformers() {
    let model = open("quantized/nvfp4-modelopt/model.gguf");
    assert_eq!(model.tensors().filter(|(_, tensor)| tensor.dtype() == DType::NVFP4).count(), 7);
    assert!(error(&model, "quantized/nvfp4-modelopt") < BOUND);
}

/// The first ones keep their settings in hf_quant_config.json.
#[test]
fn a_modelopt_folder_needs_no_quantization_config() {
    let name = "quantized/nvfp4-modelopt";
    let copy = Copy::of(name).with("config.json", json!({"quantization_config": null}));
    assert!(error(&copy.open().unwrap(), name) < BOUND);
}

#[test]
fn the_second_version_of_gptq_stores_its_zero_points_as_they_are() {
    let copy = with_settings("gptq", json!({"checkpoint_format": "gptq_v2"}));
    assert!(error(&copy.open().unwrap(), "quantized/gptq") > 0.1);
    let copy = with_words(copy, ".qzeros", |words| {
        words.iter_mut().for_each(|x| *x = (u32::from_le_bytes(*x) + 0x1111_1111).to_le_bytes());
    });
    assert!(error(&copy.open().unwrap(), "quantized/gptq") < BOUND);
}

#[test]
fn act_order_is_refused_only_if_it_scatters_the_groups() {
    let in_order = with_settings("gptq", json!({"desc_act": true}));
    assert!(error(&in_order.open().unwrap(), "quantized/gptq") < BOUND);
    let scattered = with_words(in_order, ".g_idx", |indices| indices.swap(3, 40));
    assert_refused(scattered.open(), &["g_idx", "act-order", "not supported"]);
}

#[test]
fn other_layouts_are_refused_by_name() {
    for (name, change, parts) in [
        ("awq", json!({"version": "GEMV"}), ["quantization_config.version", "gemm"]),
        ("awq", json!({"group_size": 16}), ["scales", "`group_size`"]),
        ("awq", json!({"quant_method": "gptq"}), ["qweight", "call for"]),
        ("awq", json!({"quant_method": "bitsandbytes"}), ["bitsandbytes", "awq, gptq"]),
        ("gptq", json!({"checkpoint_format": "marlin"}), ["checkpoint_format", "gptq_v2"]),
        ("int4", json!({"transform_config": {"config_groups": {}}}), ["transform_config", "not"]),
        ("fp8-blocks", json!({"weight_block_size": [64, 128]}), ["scales", "block of 64 x 128"]),
    ] {
        assert_refused(with_settings(name, change).open(), &parts);
    }
}
