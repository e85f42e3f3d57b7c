//! The meaning of each block format, one weight at a time. The layouts are ggml's.

use half::{bf16, f16};

use crate::DType;

/// Weight `i` of one block.
pub(crate) fn weight(dtype: DType, block: &[u8], i: usize) -> f32 {
    match dtype {
        DType::F32 => bytemuck::pod_read_unaligned(block),
        DType::U32 => bytemuck::pod_read_unaligned::<u32>(block) as f32,
        DType::F16 => half_at(block, 0),
        DType::BF16 => bf16::from_le_bytes([block[0], block[1]]).to_f32(),
        DType::Q4_0 => half_at(block, 0) * (f32::from(nibble(block[2 + i % 16], i / 16)) - 8.0),
        DType::Q8_0 => half_at(block, 0) * f32::from(block[2 + i] as i8),
        DType::Q4_K => scale_and_shift(block, i, k_nibble(&block[16..], i)),
        DType::Q5_K => {
            let fifth_bit = (block[16 + i % 32] >> (i / 32)) & 1;
            scale_and_shift(block, i, k_nibble(&block[48..], i) | (fifth_bit << 4))
        }
        DType::Q6_K => {
            let (half, quarter) = (i / 128, i % 128 / 32);
            let low = nibble(block[64 * half + i % 64], quarter / 2);
            let high = (block[128 + 32 * half + i % 32] >> (2 * quarter)) & 3;
            let scale = half_at(block, 208) * f32::from(block[192 + i / 16] as i8);
            scale * (f32::from(low | (high << 4)) - 32.0)
        }
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

fn nibble(byte: u8, which: usize) -> u8 {
    (byte >> (4 * which)) & 15
}

/// Each 32 bytes hold 64 weights: first the low nibbles, then the high ones.
fn k_nibble(quants: &[u8], i: usize) -> u8 {
    nibble(quants[i / 64 * 32 + i % 32], i / 32 % 2)
}

/// Q4_K and Q5_K pack a 6-bit scale and minimum for each 32 weights into 12 bytes.
fn scale_and_shift(block: &[u8], i: usize, quant: u8) -> f32 {
    let (packed, group) = (&block[4..16], i / 32);
    let field = |which: usize| match group {
        0..4 => packed[group + 4 * which] & 63,
        _ => nibble(packed[group + 4], which) | (packed[group - 4 + 4 * which] >> 6 << 4),
    };
    half_at(block, 0) * f32::from(field(0)) * f32::from(quant)
        - half_at(block, 2) * f32::from(field(1))
}
