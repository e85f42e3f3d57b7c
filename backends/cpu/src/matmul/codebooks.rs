//! The formats whose weights come from a codebook, four or eight at a time.
//!
//! Their quants are unsigned and as narrow as can be, since those multiply fastest.

// Indices keep the fields of a block side by side.
#![allow(clippy::needless_range_loop)]

use bytemuck::pod_read_unaligned;
use strata_core::DType;
use strata_core::codebook::{self, Codebook};

use super::formats::{BlockFormat, Scales};
use crate::simd::Simd8;

const ONES: u64 = 0x0101_0101_0101_0101;

/// The IQ1 codebook. Each byte is 4 * (weight + 1), so the format's delta of an eighth is half a
/// unit.
static IQ1: [u64; 2048] = longs(&codebook::IQ1, 4, 1);
static IQ2_XXS: [u64; 256] = longs(&codebook::IQ2_XXS, 1, 0);
static IQ2_XS: [u64; 512] = longs(&codebook::IQ2_XS, 1, 0);
static IQ2_S: [u64; 1024] = longs(&codebook::IQ2_S, 1, 0);
/// The IQ3_XXS codebook, halved. All its magnitudes are even, and halved they fit six bits with
/// their signs.
pub(super) static IQ3_XXS: [u32; 256] = words(&codebook::IQ3_XXS, 2);
pub(super) static IQ3_S: [u32; 512] = words(&codebook::IQ3_S, 1);

/// The sizes that the weights of the IQ2 codebooks have.
pub(super) const IQ2_LEVELS: &[i8] = &[8, 25, 43];

/// Returns which of `levels` a weight of a codebook's entry has.
pub(super) const fn level(book: &Codebook, levels: &[i8], entry: usize, weight: usize) -> u32 {
    let mut level = 0;
    while levels[level] != book.weight(entry, weight) {
        level += 1;
    }
    level as u32
}

const fn longs<const LEN: usize>(book: &Codebook, gain: i8, lift: i8) -> [u64; LEN] {
    let mut table = [0; LEN];
    let mut i = 0;
    while i < 8 * LEN {
        table[i / 8] |= ((gain * (book.weight(i / 8, i % 8) + lift)) as u64) << (i % 8 * 8);
        i += 1;
    }
    table
}

const fn words<const LEN: usize>(book: &Codebook, divisor: i8) -> [u32; LEN] {
    let mut table = [0; LEN];
    let mut i = 0;
    while i < 4 * LEN {
        table[i / 4] |= ((book.weight(i / 4, i % 4) / divisor) as u32) << (i % 4 * 8);
        i += 1;
    }
    table
}

/// Looks up four entries. Each index is a byte of `lows`, and above it the low bits of a field of
/// `tops`. The fields are `pitch` bits apart.
#[inline(always)]
fn four<N: Simd8, const LEN: usize>(
    table: &[u64; LEN],
    lows: &[u8],
    tops: usize,
    pitch: usize,
) -> N::Ints {
    let mut entries = [0; 4];
    for i in 0..4 {
        entries[i] = table[(usize::from(lows[i]) | (tops >> (pitch * i) << 8)) % LEN];
    }
    N::from_longs(entries)
}

/// Looks up eight entries. Each index is a byte of `lows`, and above it a bit of `tops`.
#[inline(always)]
fn eight<N: Simd8, const LEN: usize>(table: &[u32; LEN], lows: &[u8], tops: usize) -> N::Ints {
    let mut entries = [0; 8];
    for i in 0..8 {
        entries[i] = table[(usize::from(lows[i]) | (tops >> i << 8)) % LEN];
    }
    N::from_words(entries)
}

#[inline(always)]
pub(super) fn short(block: &[u8], at: usize) -> usize {
    pod_read_unaligned::<u16>(&block[at..at + 2]).into()
}

#[inline(always)]
fn word(block: &[u8], at: usize) -> u32 {
    pod_read_unaligned(&block[at..at + 4])
}

/// Returns twice each byte, plus one.
#[inline(always)]
fn odd<N: Simd8>(steps: u64) -> N {
    N::from_bytes(2 * steps + ONES)
}

/// Returns twice each word, plus one.
#[inline(always)]
fn odd_words<N: Simd8>(steps: N::Ints) -> N {
    N::total(8, steps).mul_add(N::splat(2.0), N::splat(1.0))
}

/// Returns the groups' scales from the top nibbles of eight bytes that are `pitch` apart.
#[inline(always)]
fn top_steps<N: Simd8>(bytes: &[u8], pitch: usize) -> [N; 2] {
    let mut steps = 0;
    for group in 0..8 {
        steps |= u64::from(bytes[pitch * group]) << (8 * group);
    }
    [odd((steps >> 4) & (15 * ONES)); 2]
}

/// Returns the groups' scales from eight bytes, each with a nibble for either half of a group.
#[inline(always)]
fn paired_steps<N: Simd8>(bytes: &[u8]) -> [N; 2] {
    let steps = N::widen_bytes(bytes);
    [odd_words(N::word_field(steps, 0, 4, 0)), odd_words(N::word_field(steps, 4, 4, 0))]
}

pub(super) struct Iq1S;

impl BlockFormat for Iq1S {
    const DTYPE: DType = DType::IQ1_S;
    const BITS: u32 = 4;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        const SHORTS: u128 = u128::MAX / 0xffff;
        let fields: u128 = pod_read_unaligned(&block[34..50]);
        let pairs = ((fields >> 11) & (14 * SHORTS)) | SHORTS | ((fields >> 7) & (256 * SHORTS));
        let [steps, is_down] = N::from_pairs(&pairs.to_le_bytes());
        let scales = N::splat_f16(block) * N::splat(0.25) * steps;
        Scales::whole(scales, scales * (N::splat(-3.5) - is_down))
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        four::<N, _>(&IQ1, &block[2 + 4 * group..], short(block, 34 + 2 * group), 3)
    }
}

pub(super) struct Iq1M;

impl BlockFormat for Iq1M {
    const DTYPE: DType = DType::IQ1_M;
    const BITS: u32 = 4;
    const HALVES: bool = true;

    /// Each of four shorts has four steps, and above them a piece of the scale.
    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        const SHORTS: u64 = u64::MAX / 0xffff;
        let fields: u64 = pod_read_unaligned(&block[48..56]);
        // The product brings the four pieces together in the top short.
        let scale = ((fields >> 12) & (15 * SHORTS)).wrapping_mul(0x0001_0010_0100_1000) >> 48;
        let [low, high] = [word(block, 48), word(block, 52)];
        let words = N::from_words([low, low, low, low, high, high, high, high]);
        let first = N::lane_fields(words, [0, 6, 16, 22, 0, 6, 16, 22], 3);
        let second = N::lane_fields(words, [3, 9, 19, 25, 3, 9, 19, 25], 3);
        let unit = N::splat_f16(&scale.to_le_bytes()) * N::splat(0.25);
        Scales::centered(unit, [odd_words(first), odd_words(second)], 4.5)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        /// A one for each weight of the entries whose delta is positive, indexed by the four
        /// entries' sign bits.
        static UPS: [[u64; 4]; 16] = {
            let mut ups = [[0; 4]; 16];
            let mut i = 0;
            while i < 64 {
                ups[i / 4][i % 4] = if (i / 4) & (1 << (i % 4)) == 0 { ONES } else { 0 };
                i += 1;
            }
            ups
        };
        let fields = short(block, 32 + 2 * group);
        // The product brings the top bits of four nibbles together.
        let ups = &UPS[(((fields & 0x8888) * 0x249) >> 12) % 16];
        let entries = four::<N, _>(&IQ1, &block[4 * group..], fields, 4);
        N::xor(entries, N::bytes(bytemuck::cast_slice(ups)))
    }
}

pub(super) struct Iq2Xxs;

impl BlockFormat for Iq2Xxs {
    const DTYPE: DType = DType::IQ2_XXS;
    const BITS: u32 = 7;
    /// The halves' scales are equal, but this way it shares the other IQ2 formats' kernel.
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::centered(N::splat_f16(block) * N::splat(0.125), top_steps(&block[9..], 8), 43.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let sizes = four::<N, _>(&IQ2_XXS, &block[2 + 8 * group..], 0, 0);
        N::with_signs(sizes, N::even_signs(word(block, 6 + 8 * group)), 43)
    }
}

pub(super) struct Iq2Xs;

impl BlockFormat for Iq2Xs {
    const DTYPE: DType = DType::IQ2_XS;
    const BITS: u32 = 7;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::centered(N::splat_f16(block) * N::splat(0.125), paired_steps(&block[66..]), 43.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let mut sizes = [0; 4];
        let mut signs = 0;
        for i in 0..4 {
            let fields = short(block, 2 + 8 * group + 2 * i);
            sizes[i] = IQ2_XS[fields % 512];
            signs |= (fields >> 9) << (7 * i);
        }
        N::with_signs(N::from_longs(sizes), N::even_signs(signs as u32), 43)
    }
}

pub(super) struct Iq2S;

impl BlockFormat for Iq2S {
    const DTYPE: DType = DType::IQ2_S;
    const BITS: u32 = 7;
    const HALVES: bool = true;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        Scales::centered(N::splat_f16(block) * N::splat(0.125), paired_steps(&block[74..]), 43.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let sizes = four::<N, _>(&IQ2_S, &block[2 + 4 * group..], block[66 + group].into(), 2);
        N::with_signs(sizes, N::flags(&block[34 + 4 * group..]), 43)
    }
}

pub(super) struct Iq3Xxs;

impl BlockFormat for Iq3Xxs {
    const DTYPE: DType = DType::IQ3_XXS;
    const BITS: u32 = 6;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let steps = N::total(8, N::word_field(N::bytes(&block[66..]), 28, 4, 0)) + N::splat(0.5);
        Scales::centered(N::splat_f16(block), [steps; 2], 31.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let sizes = eight::<N, _>(&IQ3_XXS, &block[2 + 8 * group..], 0);
        N::with_signs(sizes, N::even_signs(word(block, 66 + 4 * group)), 31)
    }
}

pub(super) struct Iq3S;

impl BlockFormat for Iq3S {
    const DTYPE: DType = DType::IQ3_S;
    const BITS: u32 = 5;

    #[inline(always)]
    fn scales<N: Simd8>(block: &[u8]) -> Scales<N> {
        let nibbles = N::splat_ints(word(block, 106));
        let steps = N::lane_fields(nibbles, [0, 4, 8, 12, 16, 20, 24, 28], 4);
        Scales::centered(N::splat_f16(block), [odd_words(steps); 2], 15.0)
    }

    #[inline(always)]
    fn quants<N: Simd8>(block: &[u8], group: usize) -> N::Ints {
        let sizes = eight::<N, _>(&IQ3_S, &block[2 + 8 * group..], block[66 + group].into());
        N::with_signs(sizes, N::flags(&block[74 + 4 * group..]), 15)
    }
}
