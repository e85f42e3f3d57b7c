//! The unpacking of each block format. Every kernel that reads quantized weights is built from
//! these.

use bytemuck::{cast_slice, pod_read_unaligned};
use strata_core::DType;

use super::q8::{GROUP, SUPER_BLOCK};
use crate::simd::Simd8;

/// A quantized format. A block is one, two or eight groups of 32 weights, and a weight is `scale *
/// quant + offset`.
pub(super) trait BlockFormat: 'static {
    const DTYPE: DType;
    /// The bits in a quant. Quants of 8 bits are signed, and narrower ones are not.
    const BITS: u32;
    /// Whether the two halves of a group have scales of their own.
    const HALVES: bool = false;
    const HAS_OFFSETS: bool = true;

    const BYTES: usize = Self::DTYPE.block_bytes();
    const GROUPS: usize = Self::DTYPE.block_len() / GROUP;
    const SUPER_BLOCK_BYTES: usize = Self::DTYPE.bytes(SUPER_BLOCK);

    /// Returns the scales and offsets of a block's groups.
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N>;
    /// Returns the 32 quants of one group, a byte each.
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints;
}

/// The scales and offsets for the first half of each group and for the second. Each group has a
/// lane. A small block with one scale has it in all lanes.
pub(super) struct Scales<N> {
    pub scales: [N; 2],
    pub offsets: [N; 2],
}

impl<N: Simd8> Scales<N> {
    /// Returns the scales of groups whose halves do not differ.
    #[inline(always)]
    pub fn whole(scales: N, offsets: N) -> Self {
        Self { scales: [scales; 2], offsets: [offsets; 2] }
    }

    /// Returns the scales of halves whose weights are `unit * step * (quant - zero)`.
    #[inline(always)]
    pub fn centered(unit: N, steps: [N; 2], zero: f32) -> Self {
        let scales = [unit * steps[0], unit * steps[1]];
        let shift = N::splat(-zero);
        Self { scales, offsets: [scales[0] * shift, scales[1] * shift] }
    }
}

pub(super) struct Q2_0;

impl BlockFormat for Q2_0 {
    const DTYPE: DType = DType::Q2_0;
    const BITS: u32 = 2;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let scale = N::splat_f16(block);
        Scales::whole(scale, N::zero() - scale)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::two_bit_fields(&block[2 + 8 * group..])
    }
}

pub(super) struct Q4_0;

impl BlockFormat for Q4_0 {
    const DTYPE: DType = DType::Q4_0;
    const BITS: u32 = 4;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let scale = N::splat_f16(block);
        Scales::whole(scale, scale * N::splat(-8.0))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::nibbles(&block[2..])
    }
}

pub(super) struct Q4_1;

impl BlockFormat for Q4_1 {
    const DTYPE: DType = DType::Q4_1;
    const BITS: u32 = 4;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::whole(N::splat_f16(block), N::splat_f16(&block[2..]))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::nibbles(&block[4..])
    }
}

pub(super) struct Q5_0;

impl BlockFormat for Q5_0 {
    const DTYPE: DType = DType::Q5_0;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let scale = N::splat_f16(block);
        Scales::whole(scale, scale * N::splat(-16.0))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::xor(N::nibbles(&block[6..]), N::field(N::flags(&block[2..]), 4, 1, 4))
    }
}

pub(super) struct Q5_1;

impl BlockFormat for Q5_1 {
    const DTYPE: DType = DType::Q5_1;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Q4_1::scales(block)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        Q5_0::quants::<N>(&block[2..], 0)
    }
}

pub(super) struct Q8_0;

impl BlockFormat for Q8_0 {
    const DTYPE: DType = DType::Q8_0;
    const BITS: u32 = 8;
    const HAS_OFFSETS: bool = false;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::whole(N::splat_f16(block), N::zero())
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::bytes(&block[2..])
    }
}

pub(super) struct Q2K;

impl BlockFormat for Q2K {
    const DTYPE: DType = DType::Q2_K;
    const BITS: u32 = 2;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let both: u128 = pod_read_unaligned(&block[..16]);
        let nibbles = u128::from_ne_bytes([15; 16]);
        let scales = N::from_pairs(&(both & nibbles).to_le_bytes());
        let minimums = N::from_pairs(&((both >> 4) & nibbles).to_le_bytes());
        let unit = N::splat_f16(&block[80..]);
        let drop = N::zero() - N::splat_f16(&block[82..]);
        Scales {
            scales: [unit * scales[0], unit * scales[1]],
            offsets: [drop * minimums[0], drop * minimums[1]],
        }
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::field(N::bytes(&block[16 + group / 4 * 32..]), group % 4 * 2, 2, 0)
    }
}

pub(super) struct Q3K;

impl BlockFormat for Q3K {
    const DTYPE: DType = DType::Q3_K;
    const BITS: u32 = 3;
    const HALVES: bool = true;

    /// Twelve bytes hold sixteen scales of 6 bits.
    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let [first, second, tops]: [u32; 3] = pod_read_unaligned(&block[96..108]);
        let mut words = [first, second, first >> 4, second >> 4];
        for (i, word) in words.iter_mut().enumerate() {
            *word = (*word & 0x0f0f_0f0f) | (((tops >> (2 * i)) & 0x0303_0303) << 4);
        }
        let [first, second] = N::from_pairs(cast_slice(&words));
        let middle = N::splat(32.0);
        Scales::centered(N::splat_f16(&block[108..]), [first - middle, second - middle], 4.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::xor(Q2K::quants::<N>(&block[16..], group), N::field(N::bytes(block), group, 1, 2))
    }
}

pub(super) struct Q4K;

impl BlockFormat for Q4K {
    const DTYPE: DType = DType::Q4_K;
    const BITS: u32 = 4;

    /// Twelve bytes hold eight scales and eight minimums of 6 bits.
    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let [scales, minimums, rest]: [u32; 3] = pod_read_unaligned(&block[4..16]);
        let join = |first: u32, rest: u32| {
            let last = (rest & 0x0f0f_0f0f) | ((first >> 2) & 0x3030_3030);
            u64::from(first & 0x3f3f_3f3f) | (u64::from(last) << 32)
        };
        Scales::whole(
            N::splat_f16(block) * N::from_bytes(join(scales, rest)),
            (N::zero() - N::splat_f16(&block[2..])) * N::from_bytes(join(minimums, rest >> 4)),
        )
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::field(N::bytes(&block[16 + group / 2 * 32..]), group % 2 * 4, 4, 0)
    }
}

pub(super) struct Q5K;

impl BlockFormat for Q5K {
    const DTYPE: DType = DType::Q5_K;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Q4K::scales(block)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::xor(Q4K::quants::<N>(&block[32..], group), N::field(N::bytes(&block[16..]), group, 1, 4))
    }
}

pub(super) struct Q6K;

impl BlockFormat for Q6K {
    const DTYPE: DType = DType::Q6_K;
    const BITS: u32 = 6;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::centered(N::splat_f16(&block[208..]), N::from_pairs(&block[192..]), 32.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let half = group / 4;
        let quarter = group % 4;
        let low = N::bytes(&block[64 * half + quarter % 2 * 32..]);
        let high = N::bytes(&block[128 + 32 * half..]);
        N::xor(N::field(low, quarter / 2 * 4, 4, 0), N::field(high, 2 * quarter, 2, 4))
    }
}

pub(super) const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub(super) struct Iq4Nl;

impl BlockFormat for Iq4Nl {
    const DTYPE: DType = DType::IQ4_NL;
    const BITS: u32 = 8;
    const HAS_OFFSETS: bool = false;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Q8_0::scales(block)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::look_up(IQ4_LEVELS, N::nibbles(&block[2..]))
    }
}

pub(super) struct Iq4Xs;

impl BlockFormat for Iq4Xs {
    const DTYPE: DType = DType::IQ4_XS;
    const BITS: u32 = 8;
    const HAS_OFFSETS: bool = false;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let tops = u64::from(u16::from_le_bytes([block[2], block[3]]));
        let mut steps = 0;
        let lows = u64::from(pod_read_unaligned::<u32>(&block[4..8]));
        for group in 0..8 {
            steps |=
                (((lows >> (4 * group)) & 15) | (((tops >> (2 * group)) & 3) << 4)) << (8 * group);
        }
        Scales::whole(N::splat_f16(block) * (N::from_bytes(steps) - N::splat(32.0)), N::zero())
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        Iq4Nl::quants::<N>(&block[6 + 16 * group..], 0)
    }
}

/// The quant of each 4-bit float: twice its value plus 12, because unsigned weights multiply faster.
const FP4_LEVELS: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

pub(super) struct Mxfp4;

impl BlockFormat for Mxfp4 {
    const DTYPE: DType = DType::MXFP4;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let power = N::from_bits(N::splat_ints(u32::from(block[0]))).into_exponent();
        Scales::whole(power * N::splat(0.5), power * N::splat(-6.0))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], _: usize) -> N::Ints {
        N::look_up(FP4_LEVELS, N::nibbles(&block[1..]))
    }
}

/// The value of each byte as a scale of NVFP4: an E4M3 float with no sign, whose NaN stands for 0.
static NVFP4_SCALES: [f32; 256] = {
    let mut scales = [0.0; 256];
    let mut byte = 0;
    while byte < 256 {
        // In the place of an f16's fields, a byte's give a 256th of its value.
        scales[byte] = 256.0 * half::f16::from_bits((byte as u16 & 127) << 7).to_f32_const();
        byte += 1;
    }
    scales[127] = 0.0;
    scales
};

pub(super) struct Nvfp4;

impl BlockFormat for Nvfp4 {
    const DTYPE: DType = DType::NVFP4;
    const BITS: u32 = 5;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let mut halves = [N::zero(); 2];
        for (half, lanes) in halves.iter_mut().enumerate() {
            let first = NVFP4_SCALES[usize::from(block[half])];
            let second = NVFP4_SCALES[usize::from(block[2 + half])];
            *lanes = N::load(&[first, second, first, second, first, second, first, second]);
        }
        Scales::centered(N::splat(0.5), halves, 12.0)
    }

    /// Each 8 bytes hold 16 weights: first the low nibbles, then the high ones.
    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let [first, second]: [u64; 2] = pod_read_unaligned(&block[4 + 16 * group..][..16]);
        let bytes = N::from_longs([first, first >> 4, second, second >> 4]);
        N::look_up(FP4_LEVELS, N::field(bytes, 0, 4, 0))
    }
}

pub(super) struct Q4Z;

impl BlockFormat for Q4Z {
    const DTYPE: DType = DType::Q4_Z;
    const BITS: u32 = 4;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let scale = N::splat_f16(block);
        Scales::whole(scale, N::zero() - scale * N::splat_f16(&block[2..]))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        N::nibbles(&block[4 + 16 * group..])
    }
}
