//! How each block format unpacks. Every kernel that reads quantized weights is built from these.

use bytemuck::pod_read_unaligned;
use strata_core::DType;

use super::rounded::{GROUP, SPAN};
use crate::cpu::simd::Narrow;

/// A block is one group of 32 weights or eight, and a weight is `scale * quant + offset`.
pub(super) trait Format: 'static {
    const DTYPE: DType;
    /// Quants of 8 bits are signed, and narrower ones are not.
    const BITS: u32;
    /// Whether the two halves of a group have scales of their own.
    const HALVES: bool = false;
    const HAS_OFFSETS: bool = true;

    const BYTES: usize = Self::DTYPE.block_bytes();
    const GROUPS: usize = Self::DTYPE.block_len() / GROUP;
    const SPAN_BYTES: usize = Self::DTYPE.bytes(SPAN);

    fn scales<N: Narrow>(block: &[u8]) -> Scales<N>;
    fn quants<N: Narrow>(block: &[u8], group: usize) -> N::Ints;
}

/// For the first half of each group and for the second. Each group has a lane, and the only group
/// of a small block has them all.
pub(super) struct Scales<N> {
    pub scales: [N; 2],
    pub offsets: [N; 2],
}

impl<N: Narrow> Scales<N> {
    #[inline(always)]
    fn whole(scales: N, offsets: N) -> Self {
        Self { scales: [scales; 2], offsets: [offsets; 2] }
    }
}

pub(super) struct Q4_0;

impl Format for Q4_0 {
    const DTYPE: DType = DType::Q4_0;
    const BITS: u32 = 4;

    #[inline(always)]
    fn scales<N: Narrow>(block: &[u8]) -> Scales<N> {
        let scale = N::splat_f16(block);
        Scales::whole(scale, scale * N::splat(-8.0))
    }

    #[inline(always)]
    fn quants<N: Narrow>(block: &[u8], _: usize) -> N::Ints {
        N::nibbles(&block[2..])
    }
}

pub(super) struct Q8_0;

impl Format for Q8_0 {
    const DTYPE: DType = DType::Q8_0;
    const BITS: u32 = 8;
    const HAS_OFFSETS: bool = false;

    #[inline(always)]
    fn scales<N: Narrow>(block: &[u8]) -> Scales<N> {
        Scales::whole(N::splat_f16(block), N::zero())
    }

    #[inline(always)]
    fn quants<N: Narrow>(block: &[u8], _: usize) -> N::Ints {
        N::bytes(&block[2..])
    }
}

pub(super) struct Q4K;

impl Format for Q4K {
    const DTYPE: DType = DType::Q4_K;
    const BITS: u32 = 4;

    /// Twelve bytes hold eight scales and eight minimums of 6 bits.
    #[inline(always)]
    fn scales<N: Narrow>(block: &[u8]) -> Scales<N> {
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
    fn quants<N: Narrow>(block: &[u8], group: usize) -> N::Ints {
        N::field(N::bytes(&block[16 + group / 2 * 32..]), group % 2 * 4, 4, 0)
    }
}

pub(super) struct Q5K;

impl Format for Q5K {
    const DTYPE: DType = DType::Q5_K;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Narrow>(block: &[u8]) -> Scales<N> {
        Q4K::scales(block)
    }

    #[inline(always)]
    fn quants<N: Narrow>(block: &[u8], group: usize) -> N::Ints {
        N::xor(Q4K::quants::<N>(&block[32..], group), N::field(N::bytes(&block[16..]), group, 1, 4))
    }
}

pub(super) struct Q6K;

impl Format for Q6K {
    const DTYPE: DType = DType::Q6_K;
    const BITS: u32 = 6;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Narrow>(block: &[u8]) -> Scales<N> {
        let (unit, [first, second]) = (N::splat_f16(&block[208..]), N::from_pairs(&block[192..]));
        let (scales, shift) = ([unit * first, unit * second], N::splat(-32.0));
        Scales { scales, offsets: [scales[0] * shift, scales[1] * shift] }
    }

    #[inline(always)]
    fn quants<N: Narrow>(block: &[u8], group: usize) -> N::Ints {
        let (half, quarter) = (group / 4, group % 4);
        let low = N::bytes(&block[64 * half + quarter % 2 * 32..]);
        let high = N::bytes(&block[128 + 32 * half..]);
        N::xor(N::field(low, quarter / 2 * 4, 4, 0), N::field(high, 2 * quarter, 2, 4))
    }
}
