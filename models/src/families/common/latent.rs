//! Arranges the matrices of latent attention for its absorbed form.

use std::ops::Range;

use half::{bf16, f16};
use strata_core::{DType, Tensor};

use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::{WeightFormat, Weights};
use crate::nn::LatentAttention;

/// Replaces each matrix that makes keys and values from the latent with the stacks `attn_k_b` and
/// `attn_v_b`. Safetensors have that matrix, and so do the first GGUFs.
pub fn split_matrices(weights: &mut Weights, attention: &LatentAttention) -> Result<()> {
    let LatentAttention { num_heads, latent_size, unrotated_dim, value_dim, .. } = *attention;
    let head_rows = unrotated_dim + value_dim;
    let stem = match weights.format {
        WeightFormat::Gguf => "attn_kv_b",
        WeightFormat::Safetensors => "self_attn.kv_b_proj",
    };
    let ending = format!("{stem}.weight");
    let prefixes = weights.tensors.keys().filter_map(|name| name.strip_suffix(&ending));
    for prefix in Vec::from_iter(prefixes.map(str::to_owned)) {
        let name = format!("{prefix}{ending}");
        let matrix = weights.get(&name, &[num_heads * head_rows, latent_size])?.clone();
        weights.tensors.remove(&name);
        let scales = take_scales(weights, &format!("{prefix}{stem}.scale"), matrix.spec().rows())?;
        let part = |rows: Range<usize>, is_transposed: bool| {
            let scales = scales.as_ref().map(|scales| scales[rows.clone()].to_vec());
            match (matrix.narrow(rows)?, scales) {
                (part, None) if !is_transposed => copied(part),
                (part, scales) => as_floats(part, scales, is_transposed),
            }
        };
        let starts = || (0..num_heads).map(|head| head * head_rows);
        let keys = starts().map(|start| part(start..start + unrotated_dim, true));
        let values = starts().map(|start| part(start + unrotated_dim..start + head_rows, false));
        let keys = lazy::stacked(keys.collect::<Result<_>>()?)?;
        let values = lazy::stacked(values.collect::<Result<_>>()?)?;
        weights.tensors.insert(format!("{prefix}attn_k_b.weight"), keys);
        weights.tensors.insert(format!("{prefix}attn_v_b.weight"), values);
    }
    Ok(())
}

/// Removes the scales of a matrix, if it has any, and returns one for each of its rows.
fn take_scales(weights: &mut Weights, name: &str, rows: usize) -> Result<Option<Vec<f32>>> {
    let Some(scales) = weights.tensors.remove(name) else { return Ok(None) };
    if scales.shape() != [1] {
        weights.check_shape(name, scales.shape(), &[rows])?;
    }
    Ok(Some(scales.to_f32().into_iter().cycle().take(rows).collect()))
}

/// Returns a matrix that is scaled and transposed as it is read. Blocks cannot be, so they become
/// f16.
fn as_floats(matrix: Tensor, scales: Option<Vec<f32>>, is_transposed: bool) -> Result<Tensor> {
    let [rows, columns] = [matrix.spec().rows(), matrix.spec().row_len()];
    let dtype = match matrix.dtype() {
        dtype @ (DType::F32 | DType::BF16) => dtype,
        _ => DType::F16,
    };
    let source = matrix.clone();
    let fill = move |_, out: &mut [u8]| {
        // Reading a converted tensor in this way keeps no copy of it.
        let own = Tensor::new(matrix.dtype(), matrix.shape(), matrix.read().into_owned());
        let values = own.expect("the bytes are those of this type and shape").to_f32();
        for (i, out) in out.chunks_mut(dtype.block_bytes()).enumerate() {
            let from = if is_transposed { i % rows * columns + i / rows } else { i };
            let value = values[from] * scales.as_ref().map_or(1.0, |scales| scales[from / columns]);
            match dtype {
                DType::F32 => out.copy_from_slice(&value.to_le_bytes()),
                DType::BF16 => out.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                _ => out.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            }
        }
    };
    let whole = lazy::converted(dtype, &[1, rows * columns], fill, move || source.release())?;
    Ok(whole.reshape(&if is_transposed { [columns, rows] } else { [rows, columns] })?)
}

/// Returns a matrix that counts as a copy. A device needs the heads' matrices in one piece, and the
/// file has them apart.
fn copied(matrix: Tensor) -> Result<Tensor> {
    let [source, released] = [matrix.clone(), matrix.clone()];
    let fill = move |row: usize, out: &mut [u8]| source.copy_to(row * out.len(), out);
    lazy::converted(matrix.dtype(), matrix.shape(), fill, move || released.release())
}
