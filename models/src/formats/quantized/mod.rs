//! Quantized safetensors: FP8 ([`fp8`]), NVFP4 ([`nvfp4`]), and AWQ, GPTQ and their like
//! ([`integers`]).
//!
//! Such a file holds each matrix as several tensors. [`Quantization::repack`] replaces them with
//! `NAME.weight` in a block format of about the same size, and with `NAME.scale` if a factor for
//! the matrix or for each row remains. Families then read them as they would a GGUF's.
//!
//! The tensors say which format a matrix has, so a file may mix formats. config.json adds only what
//! they cannot say.

mod fp8;
mod integers;
mod nvfp4;

use half::{bf16, f16};
use serde_json::Value;
use strata_core::{DType, Tensor};

use crate::error::{Error, Result, excerpt};
use crate::formats::metadata::Metadata;
use crate::formats::weights::Weights;
use integers::Packing;

const KEY: &str = "quantization_config";
const SUPPORTED: &[&str] = &[
    "awq",
    "gptq",
    "fp8",
    "fbgemm_fp8",
    "compressed-tensors",
    "modelopt",
    "gpt-oss in MXFP4",
    "GGUF",
];

/// What config.json says of a model's quantization.
pub(super) struct Quantization {
    /// The layout of `NAME.qweight`, for the methods that write one.
    packing: Option<Packing>,
    /// Every group size that is named. Layers may differ in it.
    group_sizes: Vec<usize>,
    /// The rows and columns of FP8 weights that share a block scale.
    block: [usize; 2],
}

impl Quantization {
    /// Reads a config.json, and refuses a method that is not implemented.
    pub fn read(config: &Metadata) -> Result<Self> {
        let mut quantization = Self { packing: None, group_sizes: Vec::new(), block: [128; 2] };
        let text_config = config.nested("text_config")?.unwrap_or_default();
        let Some(keys) = config.nested(KEY)?.or(text_config.nested(KEY)?) else {
            return Ok(quantization);
        };
        let is_gpt_oss = config.get("model_type")? == Some("gpt_oss");
        match keys.get::<&str>("quant_method")?.map(str::to_lowercase).as_deref() {
            Some("awq") => quantization.packing = Some(Packing::of_awq(&keys)?),
            Some("gptq") => quantization.packing = Some(Packing::of_gptq(&keys)?),
            Some("compressed-tensors") => refuse_transforms(&keys)?,
            Some("fp8" | "fbgemm_fp8" | "modelopt" | "modelopt_mixed") => {}
            Some("mxfp4") if is_gpt_oss => {}
            Some(_) => return Err(keys.unsupported("quant_method", SUPPORTED)),
            // The first files from ModelOpt name only their algorithm.
            None if keys.values.contains_key("quant_algo") => {}
            None => return Err(config.unsupported(KEY, SUPPORTED)),
        }
        let all = Value::Object(keys.values);
        let size = |value: &Value| value.as_u64().filter(|&x| x > 0).map(|x| x as usize);
        let group_sizes = find_all(&all, &["group_size", "q_group_size"]);
        quantization.group_sizes = group_sizes.into_iter().filter_map(size).collect();
        let blocks = find_all(&all, &["weight_block_size", "block_structure"]);
        let block = blocks.into_iter().find_map(|x| Some([size(&x[0])?, size(&x[1])?]));
        quantization.block = block.unwrap_or(quantization.block);
        Ok(quantization)
    }

    /// Replaces the tensors of each quantized matrix that `is_wanted` accepts. Blocks are made only
    /// when they are read.
    pub fn repack(&self, weights: &mut Weights, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let words = weights.words.keys().filter(|name| is_wanted(name));
        for name in Vec::from_iter(words.cloned()) {
            if let Some(module) = name.strip_suffix(".weight_packed") {
                integers::repack(weights, module, Packing::CompressedTensors, &self.group_sizes)?;
            } else if let Some((module, packing)) = name.strip_suffix(".qweight").zip(self.packing)
            {
                integers::repack(weights, module, packing, &self.group_sizes)?;
            }
        }
        let bytes = weights.packed.keys().filter(|name| is_wanted(name));
        for name in Vec::from_iter(bytes.cloned()) {
            nvfp4::repack(weights, &name)?;
        }
        let floats = weights.tensors.iter().filter(|(_, tensor)| tensor.dtype() == DType::F8_E4M3);
        for name in Vec::from_iter(floats.map(|x| x.0).filter(|name| is_wanted(name)).cloned()) {
            fp8::repack(weights, &name, self.block)?;
        }
        Ok(())
    }
}

/// Refuses weights that were rotated before they were quantized, since inputs may need that too.
fn refuse_transforms(keys: &Metadata) -> Result<()> {
    match keys.nested("transform_config")? {
        Some(transforms) if !transforms.values.is_empty() => {
            Err(keys.unsupported("transform_config", &[]))
        }
        _ => Ok(()),
    }
}

/// Returns the values that any of `keys` has, at any depth.
fn find_all<'a>(value: &'a Value, keys: &[&str]) -> Vec<&'a Value> {
    let mut found = Vec::new();
    for (key, inner) in value.as_object().into_iter().flatten() {
        match keys.contains(&key.as_str()) {
            true => found.push(inner),
            false => found.extend(find_all(inner, keys)),
        }
    }
    found
}

/// Removes and returns a tensor of scales, which [`scale_at`] can read.
fn take_scales(weights: &mut Weights, name: &str) -> Result<Tensor> {
    let scales = weights.take(name)?;
    match scales.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => Ok(scales),
        other => Err(unsupported(weights, name, &format!("a scale of type {other}"))),
    }
}

fn scale_at(scales: &Tensor, index: usize) -> f32 {
    let bytes = scales.bytes();
    match scales.dtype() {
        DType::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        DType::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        _ => f32::from_le_bytes(bytes.as_chunks().0[index]),
    }
}

/// Returns the two lengths of a tensor that must be a matrix.
fn matrix_shape(weights: &Weights, name: &str, shape: &[usize]) -> Result<[usize; 2]> {
    let lengths = <[usize; 2]>::try_from(shape).ok().filter(|lengths| !lengths.contains(&0));
    lengths.ok_or_else(|| weights.invalid(name, &format!("is {shape:?}, which is no matrix")))
}

/// Refuses a matrix whose rows are not whole blocks of `dtype`.
fn check_whole_blocks(weights: &Weights, name: &str, dtype: DType, columns: usize) -> Result<()> {
    let len = dtype.block_len();
    if !columns.is_multiple_of(len) {
        let what = format!("a row of {columns} weights, which is not whole blocks of {len},");
        return Err(unsupported(weights, name, &what));
    }
    Ok(())
}

fn unsupported(weights: &Weights, tensor: &str, what: &str) -> Error {
    Error::unsupported(format!("{}: tensor `{}`", weights.place, excerpt(tensor)), what, &[])
}

/// Reorders 4-bit codes from safetensors, where neighbours share a byte, to GGUF, where each code
/// of the first half shares one with its counterpart in the second.
pub(crate) fn pair_halves(codes: &[u8], out: &mut [u8]) {
    let (firsts, seconds) = codes.split_at(codes.len() / 2);
    for (i, (first, second)) in firsts.iter().zip(seconds).enumerate() {
        out[2 * i] = (first & 15) | (second << 4);
        out[2 * i + 1] = (first >> 4) | (second & 0xf0);
    }
}
