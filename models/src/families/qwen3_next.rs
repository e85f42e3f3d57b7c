//! Qwen3-Next: the layers of Qwen3.5 with experts. It differs in how it stores the projections of
//! its DeltaNet, whose rows are in groups, one for each key head.

use strata_core::decoder::Step;
use strata_core::{Builder, Pairing, Tensor};

use super::common::{DraftHead, Family, Forward, ModelConfig, json_key};
use super::qwen3_moe::refuse_dense_layers;
use super::qwen35::{HybridLayers, HybridMlp, Qwen35};
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::{Weights, scale_name};
use crate::nn::{DeltaNet, Params, TensorNames};

/// The end of a layer's name for a matrix, then for the two that it is split into.
type SplitNames = [&'static str; 3];

pub(super) fn build(config: &mut ModelConfig) -> Result<Box<dyn Family>> {
    refuse_dense_layers(config)?;
    let mut layers = HybridLayers::read(config, true, 0.25)?;
    layers.delta_net.gguf_pairing = Pairing::Grouped;
    if let HybridMlp::Experts(experts) = &mut layers.mlp {
        experts.normalize_top_k = config.get(json_key("norm_topk_prob"))?.unwrap_or(true);
    }
    Ok(Box::new(Qwen3Next(Qwen35::new(config, layers)?)))
}

struct Qwen3Next(Qwen35);

impl Qwen3Next {
    /// Splits the grouped matrices of every DeltaNet. `prefix` gives the start of a layer's names.
    fn ungroup(
        &self,
        weights: &mut Weights,
        prefix: impl Fn(usize) -> String,
        [qkv_gate, beta_alpha]: [SplitNames; 2],
    ) -> Result<()> {
        let HybridLayers { delta_net, is_recurrent, .. } = &self.0.layers;
        let DeltaNet { num_key_heads: groups, key_head_dim: key, hidden_size, .. } = *delta_net;
        let heads = delta_net.num_value_heads / groups;
        let value = heads * delta_net.value_head_dim;
        let matrices = [(qkv_gate, vec![key, key, value, value]), (beta_alpha, vec![heads, heads])];
        for layer in (0..is_recurrent.len()).filter(|&layer| is_recurrent[layer]) {
            for (names, parts) in &matrices {
                let names = names.map(|name| format!("{}{name}.weight", prefix(layer)));
                // Newer GGUFs have the first matrix split already.
                if !weights.contains(&names[1]) {
                    split_groups(weights, &names, [groups, hidden_size], parts)?;
                }
            }
        }
        Ok(())
    }
}

impl Family for Qwen3Next {
    fn forward(&self, g: &Builder, w: &Params, step: &Step) -> Result<Forward> {
        self.0.forward(g, w, step)
    }

    fn tensor_names(&self) -> &TensorNames {
        self.0.tensor_names()
    }

    fn arrange(&self, weights: &mut Weights) -> Result<()> {
        self.0.arrange(weights)?;
        let names = [["qkvz", "qkv", "z"], ["ba", "b", "a"]];
        self.ungroup(weights, |layer| format!("model.layers.{layer}.linear_attn.in_proj_"), names)
    }

    fn arrange_gguf(&self, weights: &mut Weights) -> Result<()> {
        let names = [["ssm_in", "attn_qkv", "attn_gate"], ["ssm_ba", "ssm_beta", "ssm_alpha"]];
        self.ungroup(weights, |layer| format!("blk.{layer}."), names)
    }

    fn draft_head(&self) -> Option<&dyn DraftHead> {
        self.0.draft_head()
    }
}

/// Splits a matrix in which each of `groups` has `parts` of these many rows. The first result has
/// one part after another, each from all groups, and the second has the last part.
fn split_groups(
    weights: &mut Weights,
    [from, first, second]: &[String; 3],
    [groups, row_len]: [usize; 2],
    parts: &[usize],
) -> Result<()> {
    let group_len: usize = parts.iter().sum();
    let source = weights.get(from, &[groups * group_len, row_len])?.clone();
    weights.tensors.remove(from);
    let scales = weights.tensors.remove(&scale_name(from)).map(|scales| scales.to_f32());
    if let Some(scales) = scales.as_ref().filter(|scales| scales.len() != 1) {
        weights.check_shape(&scale_name(from), &[scales.len()], &[groups * group_len])?;
    }
    let rows_of = |part: usize| {
        let start: usize = parts[..part].iter().sum();
        let starts = (0..groups).map(move |group| group * group_len + start);
        starts.flat_map(move |start| start..start + parts[part])
    };
    let last = parts.len() - 1;
    for (name, taken) in [(first, 0..last), (second, last..last + 1)] {
        let rows = Vec::from_iter(taken.flat_map(rows_of));
        let shape = [rows.len(), row_len];
        if let Some(scales) = &scales {
            // A scale for the whole matrix is that of each row.
            let own = Vec::from_iter(rows.iter().map(|row| scales[row % scales.len()]));
            weights.insert(&scale_name(name), Tensor::from_f32(&[rows.len()], own)?)?;
        }
        let (read, released) = (source.clone(), source.clone());
        let fill = move |row: usize, out: &mut [u8]| read.copy_to(rows[row] * out.len(), out);
        let tensor = lazy::converted(source.dtype(), &shape, fill, move || released.release())?;
        weights.insert(name, tensor)?;
    }
    Ok(())
}
