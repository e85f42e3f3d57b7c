//! FP8 matrices, with a scale for the whole matrix, for each row, or for each block.

use strata_core::{DType, Tensor};

use super::{check_whole_blocks, scale_at, take_scales, unsupported};
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::weights::Weights;

/// Joins the FP8 tensor `name` with its scales, if it has any. `block` is the rows and columns that
/// share a block scale.
pub(super) fn repack(weights: &mut Weights, name: &str, block: [usize; 2]) -> Result<()> {
    // Either name is a factor: the "inverse" is that of the scale by which weights were quantized.
    let names = ["_scale", "_scale_inv"].map(|ending| [name, ending].concat());
    let exists = |name: &String| weights.contains(name) || weights.unreadable.contains_key(name);
    let Some(scales_name) = names.into_iter().find(exists) else { return Ok(()) };
    let scales = take_scales(weights, &scales_name)?;
    let matrix = weights.take(name)?;

    let count = scales.spec().elements();
    let is_per_row = count == matrix.spec().rows() && scales.shape().first() == Some(&count);
    if let Some(module) = name.strip_suffix(".weight")
        && matrix.shape().len() == 2
        && (count == 1 || is_per_row)
    {
        weights.insert(&format!("{module}.scale"), scales.reshape(&[count])?)?;
        return weights.insert(name, matrix);
    }
    let blocks = with_block_scales(weights, name, matrix, scales, block)?;
    weights.insert(name, blocks)
}

/// Returns a matrix, or a stack of them, in which each run of weights carries its block's scale.
fn with_block_scales(
    weights: &Weights,
    name: &str,
    matrix: Tensor,
    scales: Tensor,
    [block_rows, block_columns]: [usize; 2],
) -> Result<Tensor> {
    const DTYPE: DType = DType::F8_BLOCK;
    const LEN: usize = DTYPE.block_len();
    let shape = matrix.shape().to_vec();
    let &[ref stack @ .., rows, columns] = &shape[..] else {
        return Err(weights.invalid(name, "has block scales, but is no matrix"));
    };
    let down = rows.div_ceil(block_rows);
    let across = columns.div_ceil(block_columns);
    // ModelOpt puts an axis of length 1 after each of the two.
    let long_axes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&x| x != 1));
    if long_axes(scales.shape()) != long_axes(&[stack, &[down, across]].concat()) {
        let problem = format!(
            "is {shape:?} with scales {:?}, which are not one for the matrix, for each row, or for \
             each block of {block_rows} x {block_columns}",
            scales.shape()
        );
        return Err(weights.invalid(name, &problem));
    }
    if !block_columns.is_multiple_of(LEN) {
        let what = format!("FP8 in blocks of {block_rows} x {block_columns}");
        return Err(unsupported(weights, name, &what));
    }
    check_whole_blocks(weights, name, DTYPE, columns)?;

    let source = matrix.clone();
    let fill = move |row: usize, out: &mut [u8]| {
        let first_scale = (row / rows * down + row % rows / block_rows) * across;
        let runs = matrix.bytes()[row * columns..].chunks(LEN);
        for (index, (out, run)) in out.chunks_mut(DTYPE.block_bytes()).zip(runs).enumerate() {
            let scale = scale_at(&scales, first_scale + index * LEN / block_columns);
            out[..LEN].copy_from_slice(run);
            out[LEN..].copy_from_slice(&scale.to_le_bytes());
        }
    };
    lazy::converted(DTYPE, &shape, fill, move || source.release())
}
