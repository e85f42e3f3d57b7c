//! Seeded tensors of any weight type.

pub use fastrand::Rng;
use half::{bf16, f16};

use crate::ir::quant;
use crate::sampling::{Edit, Edits, HEADER_START};
use crate::{DType, Error, Result, Spec, Tensor};

/// Returns values spread evenly around 0, with a root mean square of `scale`.
pub fn floats(rng: &mut Rng, len: usize, scale: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * 3_f32.sqrt() * scale).collect()
}

/// Returns a tensor whose elements have a root mean square near `scale`. The blocks of a quantized
/// type are random bytes, so that every bit of the format matters, with scales to suit.
pub fn tensor(rng: &mut Rng, dtype: DType, shape: &[usize], scale: f32) -> Result<Tensor> {
    let spec = Spec::new(dtype, shape.to_vec())?;
    if dtype == DType::F8_E4M3 {
        return Tensor::new(dtype, shape, eight_bit_floats(rng, spec.elements(), scale));
    }
    if dtype.block_len() == 1 || dtype == DType::Int8 {
        return encode(dtype, shape, floats(rng, spec.elements(), scale));
    }
    let mut bytes = vec![0_u8; spec.bytes()];
    let fields = scale_fields(dtype);
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(dtype.block_bytes()) {
        let factor = scale * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        if dtype == DType::MXFP4 {
            block[0] = (127.0 + (factor.abs() / 2.9).log2()).round() as u8;
        }
        if dtype == DType::NVFP4 {
            let code = (56.0 + 8.0 * (factor.abs() / 2.9).log2()).clamp(5.0, 122.0) as u8;
            block[..4].fill_with(|| rng.u8(code - 4..=code + 4));
        }
        if dtype == DType::Q4_Z {
            block[2..4].copy_from_slice(&f16::from_f32(rng.u8(..16).into()).to_le_bytes());
        }
        if dtype == DType::F8_BLOCK {
            block[..128].copy_from_slice(&eight_bit_floats(rng, 128, 150.0));
            block[128..].copy_from_slice(&(factor / 100.0).to_le_bytes());
        }
        if dtype == DType::IQ1_M {
            let scale = f16::from_f32(factor / 7.2).to_bits();
            for (piece, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                *byte = (*byte & 15) | (((scale >> (4 * piece)) as u8) << 4);
            }
        }
        for &(at, unit) in fields {
            block[at..at + 2].copy_from_slice(&f16::from_f32(factor * unit).to_le_bytes());
        }
    }
    Tensor::new(dtype, shape, bytes)
}

/// Rounds `values` to a float type, or to that of an 8-bit KV cache.
pub fn encode(dtype: DType, shape: &[usize], values: Vec<f32>) -> Result<Tensor> {
    if dtype == DType::Int8 {
        return Tensor::new(dtype, shape, quant::to_int8(&values));
    }
    let values = values.into_iter();
    match dtype {
        DType::F32 => Tensor::from_f32(shape, values.collect()),
        DType::F16 => Tensor::new(dtype, shape, Vec::from_iter(values.map(f16::from_f32))),
        DType::BF16 => Tensor::new(dtype, shape, Vec::from_iter(values.map(bf16::from_f32))),
        _ => Err(Error::Input(format!("{dtype} is not a float type"))),
    }
}

/// Returns random f8 codes up to that of three times `scale`. A float's code rises with its size.
fn eight_bit_floats(rng: &mut Rng, len: usize, scale: f32) -> Vec<u8> {
    let largest = (56.0 + 8.0 * (3.0 * scale).log2()).clamp(15.0, 126.0) as u8;
    (0..len).map(|_| rng.u8(..=largest) | (rng.u8(..2) << 7)).collect()
}

/// Returns where a block's f16 fields are, and the values that make its weights about 1 in size.
fn scale_fields(dtype: DType) -> &'static [(usize, f32)] {
    match dtype {
        DType::Q4_0 => &[(0, 1.0 / 4.6)],
        DType::Q4_1 => &[(0, 1.0 / 4.6), (2, -7.5 / 4.6)],
        DType::Q5_0 => &[(0, 1.0 / 9.2)],
        DType::Q5_1 => &[(0, 1.0 / 9.2), (2, -15.5 / 9.2)],
        DType::Q8_0 => &[(0, 1.0 / 74.0)],
        DType::Q2_K => &[(80, 1.0 / 14.0), (82, 1.5 / 14.0)],
        DType::Q3_K => &[(108, 1.0 / 43.0)],
        DType::Q4_K => &[(0, 1.0 / 260.0), (2, 7.5 / 260.0)],
        DType::Q5_K => &[(0, 1.0 / 530.0), (2, 15.5 / 530.0)],
        DType::Q6_K => &[(208, 1.0 / 1370.0)],
        DType::IQ4_NL => &[(0, 1.0 / 68.0)],
        DType::IQ4_XS => &[(0, 1.0 / 1260.0)],
        DType::IQ1_S => &[(0, 1.0 / 7.2)],
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => &[(0, 1.0 / 55.0)],
        DType::IQ3_XXS | DType::IQ3_S => &[(0, 1.0 / 141.0)],
        DType::Q2_0 => &[(0, 1.0 / 1.2)],
        DType::Q4_Z => &[(0, 1.0 / 6.5)],
        DType::MXFP4 | DType::NVFP4 | DType::F8_BLOCK | DType::IQ1_M | DType::Int8 => &[],
        DType::F8_E4M3 | DType::F32 | DType::F16 | DType::BF16 | DType::U32 => &[],
    }
}

/// Returns the settings and the edits for `rows` rows of `len` logits, with `words` of edits each.
/// The first row is full, and each later one has half as many entries. Some ids repeat, and some
/// are past the end.
pub(crate) fn logit_edits(rows: usize, [len, words]: [usize; 2], is_masked: bool) -> [Vec<u32>; 2] {
    let mut rng = Rng::with_seed(0);
    let [mut settings, mut all] = [Vec::new(), Vec::new()];
    for row in 0..rows {
        let edit = |_| Edit {
            id: rng.u32(..len as u32 + 9),
            is_repeated: rng.bool(),
            offset: 8.0 * rng.f32() - 4.0,
        };
        let entries = (0..Edits::capacity(len, words) >> (row % 16)).map(edit).collect();
        let mask = is_masked.then(|| (0..len.div_ceil(32)).map(|_| rng.u32(..)).collect());
        let edits = Edits { repetition: 1.5, entries, mask };
        settings.extend([0; HEADER_START].into_iter().chain(edits.header()));
        all.extend(edits.words());
        all.resize((row + 1) * words, u32::MAX);
    }
    [settings, all]
}
