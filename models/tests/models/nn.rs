//! The layers with an embedder's own tensors, and the fused matrices that files may have.

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use strata_core::compare::relative_error;
use strata_core::decoder::{LOGITS, Step};
use strata_core::reference::Interpreter;
use strata_core::{Builder, Tensor};
use strata_models::nn::{
    Decoder, DecoderLayer, Mlp, Params, RmsNorm, Rope, SelfAttention, StateDict,
};
use strata_models::{Checkpoint, Result, read_token_ids};

use crate::support::*;

const TOKENS: usize = 24;

fn tokens(name: &str) -> Vec<u32> {
    read_token_ids(fixture(name).join("tokens.txt")).unwrap()[..TOKENS].to_vec()
}

fn all_positions() -> Vec<u32> {
    (0..TOKENS as u32).collect()
}

#[track_caller]
fn assert_matches_transformers(found: &[f32], name: &str) {
    let expected = &read_npy(fixture(name).join("logits.npy"))[..found.len()];
    let error = relative_error(found, expected, found.len() / TOKENS);
    assert!(error < 1e-4, "{name}: {error:e}");
}

/// Runs `tensors` through a decoder with the sizes that the fixtures share.
fn run_decoder(
    model: &Checkpoint,
    tensors: &StateDict,
    attention: &SelfAttention,
) -> Result<Vec<f32>> {
    let norm = RmsNorm::new(64, 1e-3);
    let layers = (0..2).map(|_| DecoderLayer::new(norm, attention.clone(), Mlp::new(64, 96)));
    let decoder = Decoder::new(model.hyperparameters().vocabulary_rows, norm, layers);

    let g = Builder::new();
    let w = Params::new(&g, tensors);
    g.output(LOGITS, decoder.forward(&g, &w, &Step::declare(&g, CACHE)?)?)?;
    w.check_all_used()?;
    let (sizes, inputs) = step_inputs(model, &tokens("qwen3"), 0, &all_positions());
    Ok(Interpreter::new(&g.finish()).run(&sizes, &inputs)?[LOGITS].to_f32())
}

#[test]
fn a_decoder_composed_by_an_embedder_matches_transformers() {
    let model = open("qwen3/model-00001-of-00002.gguf");
    let tensors = model.tensors().map(|(name, tensor)| (name, tensor.clone())).collect();
    let plain = SelfAttention::new(64, 4, 2, 32, Rope::new(1e6, 32));
    let with_norms = plain.with_qk_norm(RmsNorm::new(32, 1e-3));
    assert_matches_transformers(&run_decoder(&model, &tensors, &with_norms).unwrap(), "qwen3");
    assert_refused(run_decoder(&model, &tensors, &plain), &["attn_k_norm.weight", "has no place"]);
}

#[test]
fn quantized_matrices_give_the_same_bits_when_fused() {
    let model = open("llama3/model-q4_0.gguf");
    let mut tensors = std::collections::BTreeMap::<String, Tensor>::new();
    tensors.extend(model.tensors().map(|(name, tensor)| (name.to_owned(), tensor.clone())));
    tensors.remove("rope_freqs.weight").unwrap();
    let attention = SelfAttention::new(64, 4, 2, 16, Rope::new(5e3, 16));
    let apart = run_decoder(&model, &tensors.clone().into_iter().collect(), &attention).unwrap();

    for (layer, gate_up) in ["ffn_up", "ffn_gate_up"].into_iter().enumerate() {
        let name = |matrix: &str| format!("blk.{layer}.{matrix}.weight");
        for (fused, parts) in
            [("attn_qkv", &["attn_q", "attn_k", "attn_v"][..]), (gate_up, &["ffn_gate", "ffn_up"])]
        {
            let parts = Vec::from_iter(parts.iter().map(|x| tensors.remove(&name(x)).unwrap()));
            let rows = parts.iter().map(|part| part.shape()[0]).sum();
            let bytes = Vec::from_iter(parts.iter().map(Tensor::bytes)).concat();
            tensors.insert(name(fused), Tensor::new(parts[0].dtype(), &[rows, 64], bytes).unwrap());
        }
    }
    assert_eq!(run_decoder(&model, &tensors.into_iter().collect(), &attention).unwrap(), apart);
}

#[test]
fn safetensors_may_fuse_qkv_and_gate_up_with_their_biases() {
    let copy = Copy::of("llama").edit("model.safetensors", |file| {
        let source = SafeTensors::deserialize(file).unwrap();
        let mut tensors = Vec::new();
        for (name, view) in source.tensors() {
            let (first, fused, others): (_, _, &[&str]) = match name.rsplit('.').nth(1) {
                Some("q_proj") => ("q_proj", "qkv_proj", &["k_proj", "v_proj"]),
                Some("gate_proj") => ("gate_proj", "gate_up_proj", &["up_proj"]),
                Some("k_proj" | "v_proj" | "up_proj") => continue,
                _ => ("", "", &[]),
            };
            let mut shape = view.shape().to_vec();
            let mut bytes = view.data().to_vec();
            for other in others.iter().map(|x| source.tensor(&name.replace(first, x)).unwrap()) {
                shape[0] += other.shape()[0];
                bytes.extend(other.data());
            }
            tensors.push((name.replace(first, fused), view.dtype(), shape, bytes));
        }
        let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        *file = safetensors::serialize(views, None).unwrap();
    });
    let model = copy.open().unwrap();
    assert!(model.tensors().any(|(name, _)| name.ends_with("gate_up_proj.bias")));
    assert_matches_transformers(&logits(&model, &tokens("llama"), &all_positions()), "llama");
}

#[test]
fn each_pair_turns_by_the_position_on_its_own_axis() {
    let g = Builder::new();
    let ids = |position| Tensor::from_u32(&[1], vec![position]).unwrap();
    let positions = [3, 50, 700].map(|position| g.constant(&position.to_string(), ids(position)));
    let rope = Rope::new(10_000.0, 8);
    g.output("y", rope.rotations_on_axes(&g, &positions, |pair| pair % 3).unwrap()).unwrap();
    let found = Interpreter::new(&g.finish()).run(&strata_core::Sizes::new(), &[]).unwrap();
    // The frequencies are 1, 0.1, 0.01 and 0.001.
    let angles = [3.0, 5.0, 7.0, 0.003];
    let expected = [angles.map(f32::cos), angles.map(f32::sin)].concat();
    assert!(relative_error(&found["y"].to_f32(), &expected, 8) < 1e-6);
}
