//! The definition of each block format, decoded one weight at a time. Weights have ggml's layouts.

use half::{bf16, f16};

use crate::{DType, codebook};

const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of a float with two exponent bits and one mantissa bit.
const FP4_MAGNITUDES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Decodes weight `i` of one block.
pub(crate) fn weight(dtype: DType, block: &[u8], i: usize) -> f32 {
    match dtype {
        DType::F32 => bytemuck::pod_read_unaligned(block),
        DType::U32 => bytemuck::pod_read_unaligned::<u32>(block) as f32,
        DType::F16 => f16_at(block, 0),
        DType::BF16 => bf16::from_le_bytes([block[0], block[1]]).to_f32(),
        DType::Q4_0 => f16_at(block, 0) * (f32::from(four_bits(&block[2..], i)) - 8.0),
        DType::Q4_1 => f16_at(block, 0) * f32::from(four_bits(&block[4..], i)) + f16_at(block, 2),
        DType::Q5_0 => f16_at(block, 0) * (f32::from(five_bits(&block[2..], i)) - 16.0),
        DType::Q5_1 => f16_at(block, 0) * f32::from(five_bits(&block[4..], i)) + f16_at(block, 2),
        DType::Q8_0 => f16_at(block, 0) * f32::from(block[2 + i] as i8),
        DType::Q2_K => {
            let [scale, minimum] = [0, 1].map(|which| f32::from(nibble(block[i / 16], which)));
            f16_at(block, 80) * scale * f32::from(two_bits(&block[16..], i))
                - f16_at(block, 82) * minimum
        }
        DType::Q3_K => {
            let run = i / 16;
            let third_bit = (block[i % 32] >> (i / 32)) & 1;
            let low = nibble(block[96 + run % 8], run / 8);
            let scale = six_bit_scale(low, block[104 + run % 4] >> (run / 4 * 2));
            let quant = two_bits(&block[32..], i) | (third_bit << 2);
            f16_at(block, 108) * scale * (f32::from(quant) - 4.0)
        }
        DType::Q4_K => scale_and_shift(block, i, k_nibble(&block[16..], i)),
        DType::Q5_K => {
            let fifth_bit = (block[16 + i % 32] >> (i / 32)) & 1;
            scale_and_shift(block, i, k_nibble(&block[48..], i) | (fifth_bit << 4))
        }
        DType::Q6_K => {
            let half = i / 128;
            let quarter = i % 128 / 32;
            let low = nibble(block[64 * half + i % 64], quarter / 2);
            let high = (block[128 + 32 * half + i % 32] >> (2 * quarter)) & 3;
            let scale = f16_at(block, 208) * f32::from(block[192 + i / 16] as i8);
            scale * (f32::from(low | (high << 4)) - 32.0)
        }
        DType::IQ4_NL => f16_at(block, 0) * iq4_level(&block[2..], i),
        DType::IQ4_XS => {
            let group = i / 32;
            let low = nibble(block[4 + group / 2], group % 2);
            let scale = six_bit_scale(low, block[2 + group / 4] >> (group % 4 * 2));
            f16_at(block, 0) * scale * iq4_level(&block[8 + 16 * group..], i % 32)
        }
        DType::MXFP4 => {
            let code = usize::from(four_bits(&block[1..], i));
            // 2^(block[0] - 127). Parity decodes millions of these, and `powi` is a loop.
            let power = f64::from_bits((u64::from(block[0]) + 1023 - 127) << 52);
            let magnitude = FP4_MAGNITUDES[code % 8] * power;
            (if code < 8 { magnitude } else { -magnitude }) as f32
        }
        DType::IQ1_S => {
            let fields = u16_at(block, 34 + i / 32 * 2);
            let entry = usize::from(block[2 + i / 8]) | (bits(fields, i / 8 % 4 * 3, 3) << 8);
            f16_at(block, 0)
                * odd_scale(bits(fields, 12, 3))
                * iq1_weight(entry, i, bits(fields, 15, 1))
        }
        DType::IQ1_M => {
            // The scale is in four pieces, each above the steps of 64 weights.
            let piece = |k: usize| bits(u16_at(block, 48 + 2 * k), 12, 4) << (4 * k);
            let scale = f16::from_bits((0..4).map(piece).sum::<usize>() as u16).to_f32_const();
            let step = bits(u16_at(block, 48 + i / 64 * 2), i / 16 % 4 * 3, 3);
            let fields = usize::from(nibble(block[32 + i / 16], i / 8 % 2));
            let entry = usize::from(block[i / 8]) | (bits(fields, 0, 3) << 8);
            scale * odd_scale(step) * iq1_weight(entry, i, bits(fields, 3, 1))
        }
        DType::IQ2_XXS => {
            let group = &block[2 + i / 32 * 8..];
            let size = codebook::IQ2_XXS.weight(group[i / 8 % 4].into(), i % 8);
            f16_at(block, 0) / 8.0 * step_and_sign(&group[4..], i) * f32::from(size)
        }
        DType::IQ2_XS => {
            let fields = u16_at(block, 2 + i / 8 * 2);
            let size = codebook::IQ2_XS.weight(bits(fields, 0, 9), i % 8);
            let step = odd_scale(nibble(block[66 + i / 32], i / 16 % 2).into());
            f16_at(block, 0) / 8.0 * step * even_sign(bits(fields, 9, 7), i) * f32::from(size)
        }
        DType::IQ2_S => {
            let top = bits(block[66 + i / 32].into(), i / 8 % 4 * 2, 2);
            let size = codebook::IQ2_S.weight(usize::from(block[2 + i / 8]) | (top << 8), i % 8);
            let step = odd_scale(nibble(block[74 + i / 32], i / 16 % 2).into());
            f16_at(block, 0) / 8.0 * step * sign(block[34 + i / 8].into(), i) * f32::from(size)
        }
        DType::IQ3_XXS => {
            let size = codebook::IQ3_XXS.weight(block[2 + i / 4].into(), i % 4);
            f16_at(block, 0) / 4.0 * step_and_sign(&block[66 + i / 32 * 4..], i) * f32::from(size)
        }
        DType::IQ3_S => {
            let top = bits(block[66 + i / 32].into(), i / 4 % 8, 1);
            let size = codebook::IQ3_S.weight(usize::from(block[2 + i / 4]) | (top << 8), i % 4);
            let step = odd_scale(nibble(block[106 + i / 64], i / 32 % 2).into());
            f16_at(block, 0) * step * sign(block[74 + i / 8].into(), i) * f32::from(size)
        }
        DType::Q2_0 => {
            f16_at(block, 0) * (bits(block[2 + i / 4].into(), i % 4 * 2, 2) as f32 - 1.0)
        }
        DType::F8_E4M3 => e4m3(block[0]),
        DType::NVFP4 => {
            let code = usize::from(nibble(block[4 + i / 16 * 8 + i % 8], i / 8 % 2));
            // The scale is an E4M3 float with no sign, whose NaN stands for 0.
            let scale = match block[i / 16] {
                0x7f => 0.0,
                byte => e4m3_magnitude(byte),
            };
            sign(code, 3) * FP4_MAGNITUDES[code % 8] as f32 * scale
        }
        DType::Q4_Z => {
            let quant = four_bits(&block[4 + i / 32 * 16..], i % 32);
            f16_at(block, 0) * (f32::from(quant) - f16_at(block, 2))
        }
        DType::F8_BLOCK => e4m3(block[i]) * bytemuck::pod_read_unaligned::<f32>(&block[128..132]),
        DType::Int8 => {
            let scale = bf16::from_bits(u16_at(block, 32 + i / 16 * 2) as u16);
            scale.to_f32() * f32::from(block[i] as i8)
        }
    }
}

/// Encodes whole blocks of values as [`DType::Int8`]. A value that is not finite turns all that
/// share its scale into NaN.
pub(crate) fn to_int8(values: &[f32]) -> Vec<u8> {
    let block = |values: &[f32]| {
        let scales = [&values[..INT8_GROUP], &values[INT8_GROUP..]].map(int8_scale);
        let quants =
            (0..32).map(|i| (values[i] / scales[i / INT8_GROUP]).round_ties_even() as i8 as u8);
        Vec::from_iter(quants.chain(scales.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes())))
    };
    values.chunks_exact(32).flat_map(block).collect()
}

/// How many values of [`DType::Int8`] share a scale.
pub(crate) const INT8_GROUP: usize = 16;

/// Returns the smallest scale of four significant bits with which a group fits in signed bytes.
pub(crate) fn int8_scale(run: &[f32]) -> f32 {
    if run.iter().any(|x| !x.is_finite()) {
        return f32::NAN;
    }
    let least = run.iter().fold(1e-30, |largest, x| x.abs().max(largest)) * (1.0 / 127.0);
    let last_bit = 2_f64.powf(f64::from(least).log2().floor() - 3.0);
    ((f64::from(least) / last_bit).ceil() * last_bit) as f32
}

/// Decodes a float with four exponent bits and three mantissa bits.
fn e4m3(byte: u8) -> f32 {
    if byte & 127 == 127 { f32::NAN } else { sign(byte.into(), 7) * e4m3_magnitude(byte) }
}

fn e4m3_magnitude(byte: u8) -> f32 {
    let code = usize::from(byte);
    let in_512ths = match (bits(code, 3, 4), bits(code, 0, 3)) {
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
    };
    in_512ths as f32 / 512.0
}

fn u16_at(block: &[u8], at: usize) -> usize {
    u16::from_le_bytes([block[at], block[at + 1]]).into()
}

fn bits(fields: usize, first: usize, count: usize) -> usize {
    (fields >> first) & ((1 << count) - 1)
}

/// Decodes the scale of an IQ sub-block, which is always odd.
fn odd_scale(step: usize) -> f32 {
    (2 * step + 1) as f32
}

/// Decodes a weight of an IQ1 codebook entry. The whole entry is shifted up or down by an eighth.
fn iq1_weight(entry: usize, i: usize, is_down: usize) -> f32 {
    f32::from(codebook::IQ1.weight(entry, i % 8)) + sign(is_down, 0) / 8.0
}

/// Returns the sign of weight `i`, from a byte with a set bit for each negative weight.
fn sign(eight: usize, i: usize) -> f32 {
    if bits(eight, i % 8, 1) == 1 { -1.0 } else { 1.0 }
}

/// Returns a sign from seven stored bits. The eighth makes the number of negative weights even.
fn even_sign(seven: usize, i: usize) -> f32 {
    sign(seven | ((seven.count_ones() as usize % 2) << 7), i)
}

/// Returns the signed scale of weight `i`. A word holds seven signs for each 8 of 32 weights, and
/// then their scale.
fn step_and_sign(word: &[u8], i: usize) -> f32 {
    let fields = u16_at(word, 0) | (u16_at(word, 2) << 16);
    odd_scale(bits(fields, 28, 4)) * even_sign(bits(fields, i / 8 % 4 * 7, 7), i)
}

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

fn nibble(byte: u8, which: usize) -> u8 {
    (byte >> (4 * which)) & 15
}

/// Reads a 4-bit quant. Sixteen bytes hold 32 of them: first the low nibbles, then the high ones.
fn four_bits(quants: &[u8], i: usize) -> u8 {
    nibble(quants[i % 16], i / 16)
}

/// Reads a 5-bit quant. The 32 fifth bits come before the nibbles.
fn five_bits(quants: &[u8], i: usize) -> u8 {
    four_bits(&quants[4..], i) | (((quants[i / 8] >> (i % 8)) & 1) << 4)
}

/// Reads a 2-bit quant. Each 32 bytes hold 128 of them, starting with each byte's lowest bits.
fn two_bits(quants: &[u8], i: usize) -> u8 {
    (quants[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3
}

fn six_bit_scale(low: u8, high: u8) -> f32 {
    f32::from(low | ((high & 3) << 4)) - 32.0
}

fn iq4_level(quants: &[u8], i: usize) -> f32 {
    f32::from(IQ4_LEVELS[usize::from(four_bits(quants, i))])
}

/// Reads a nibble of a K-quant. Each 32 bytes hold 64: first the low nibbles, then the high ones.
fn k_nibble(quants: &[u8], i: usize) -> u8 {
    nibble(quants[i / 64 * 32 + i % 32], i / 32 % 2)
}

/// Applies the scale and minimum of Q4_K or Q5_K, which pack 6 bits of each for every 32 weights
/// into 12 bytes.
fn scale_and_shift(block: &[u8], i: usize, quant: u8) -> f32 {
    let packed = &block[4..16];
    let group = i / 32;
    let field = |which: usize| match group {
        0..4 => packed[group + 4 * which] & 63,
        _ => nibble(packed[group + 4], which) | (packed[group - 4 + 4 * which] >> 6 << 4),
    };
    f16_at(block, 0) * f32::from(field(0)) * f32::from(quant)
        - f16_at(block, 2) * f32::from(field(1))
}
