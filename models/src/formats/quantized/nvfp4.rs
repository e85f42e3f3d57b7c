//! NVFP4 matrices: 4-bit floats, an FP8 scale for each 16, and a factor for the whole matrix.

use strata_core::{DType, Tensor};

use super::{check_whole_blocks, matrix_shape, pair_halves, scale_at, take_scales, unsupported};
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::Weights;

/// The weights that share an FP8 scale.
const GROUP: usize = 16;

/// Replaces the tensor of bytes `name` and its scales, if it is a quantized matrix. ModelOpt calls
/// it `weight`, and compressed-tensors `weight_packed`.
pub(super) fn repack(weights: &mut Weights, name: &str) -> Result<()> {
    let Some((module, ending @ ("weight" | "weight_packed"))) = name.rsplit_once('.') else {
        return Ok(());
    };
    let scales_name = format!("{module}.weight_scale");
    let scales = match weights.tensors.remove(&scales_name) {
        Some(scales) if scales.dtype() == DType::F8_E4M3 => scales,
        None if !weights.unreadable.contains_key(&scales_name) => return Ok(()),
        _ => return Err(unsupported(weights, name, "a 4-bit format whose scales are not FP8")),
    };
    weights.unreadable.remove(name);
    let codes = weights.packed.remove(name).ok_or_else(|| weights.invalid(name, "is missing"))?;
    let [rows, row_bytes] = matrix_shape(weights, name, &codes.shape)?;
    let columns = 2 * row_bytes;
    check_whole_blocks(weights, name, DType::NVFP4, columns)?;
    weights.check_shape(&scales_name, scales.shape(), &[rows, columns / GROUP])?;

    let factor = match ending {
        "weight" => take_factor(weights, &format!("{module}.weight_scale_2"))?,
        _ => take_factor(weights, &format!("{module}.weight_global_scale"))?.recip(),
    };
    weights.insert(&format!("{module}.scale"), Tensor::from_f32(&[1], vec![factor])?)?;

    let source = codes.clone();
    let fill = move |row: usize, out: &mut [u8]| {
        let codes = codes.bytes()[row * row_bytes..].as_chunks().0;
        let scales = scales.bytes()[row * (columns / GROUP)..].as_chunks().0;
        for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *out = ggml_block(&scales[index], &codes[index]);
        }
    };
    let blocks = lazy::converted(DType::NVFP4, &[rows, columns], fill, move || source.release())?;
    weights.insert(&format!("{module}.weight"), blocks)
}

fn take_factor(weights: &mut Weights, name: &str) -> Result<f32> {
    let factor = take_scales(weights, name)?;
    weights.check_shape(name, &[factor.spec().elements()], &[1])?;
    Ok(scale_at(&factor, 0))
}

/// Repacks 64 weights as GGUF has them.
fn ggml_block(scales: &[u8; 4], codes: &[u8; 32]) -> [u8; 36] {
    let mut block = [0; 36];
    block[..4].copy_from_slice(scales);
    for (out, group) in block[4..].chunks_mut(GROUP / 2).zip(codes.chunks(GROUP / 2)) {
        pair_halves(group, out);
    }
    block
}
