//! IQ2_XS on AVX2, with each of a block's 32 codebook entries in a byte of its own.
//!
//! A vector holds the same weight of every entry. Its signs are then one bit of the entries' sign
//! bytes, and each short of its products belongs to one half of a group, which has one scale.
//!
//! SAFETY, for every block here: AVX2 was detected (see the parent module).

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::cast_slice;
use strata_core::codebook;

use crate::matmul::codebooks::{IQ2_LEVELS, Iq2Xs, level};
use crate::matmul::q8::Q8SuperBlock;
use crate::matmul::super_blocks::SuperBlockDots;
use crate::matmul::transposed::transpose;
use crate::simd::{Avx2, Simd, Simd8, keep_in_register};

/// The codebook, with two bits for each weight. An entry's first four weights are in its low short,
/// and the others in its high one. The second copy has them in the high bytes of those.
static ENTRIES: [[u32; 512]; 2] = {
    let mut entries = [[0; 512]; 2];
    let mut i = 0;
    while i < 8 * 512 {
        let level = level(&codebook::IQ2_XS, IQ2_LEVELS, i / 8, i % 8);
        entries[0][i / 8] |= level << (i % 8 / 4 * 16 + i % 4 * 2);
        entries[1][i / 8] = entries[0][i / 8] << 8;
        i += 1;
    }
    entries
};

/// The size of the first weight in a nibble, and of the second.
const SIZES: [[i8; 16]; 2] = {
    let mut sizes = [[0; 16]; 2];
    let mut i = 0;
    while i < 9 {
        sizes[0][i / 3 * 4 + i % 3] = IQ2_LEVELS[i % 3];
        sizes[1][i / 3 * 4 + i % 3] = IQ2_LEVELS[i / 3];
        i += 1;
    }
    sizes
};

pub(super) struct Iq2XsDots;

impl SuperBlockDots for Iq2XsDots {
    type Format = Iq2Xs;
    type Sums = Avx2;
    type Arranged = Q8SuperBlock;
    /// Two vectors with the index of each entry as a short, and the two of [`signs`].
    type Unpacked = [__m256i; 4];

    #[inline(always)]
    fn arrange(x: &Q8SuperBlock, to: &mut Q8SuperBlock) {
        transpose::<Avx2>(&x.quants, |i| i % 4 * 8 + i / 4, &mut to.quants);
        (Avx2::load(&x.scales) * Avx2::splat(0.125)).store(&mut to.scales);
    }

    #[inline(always)]
    fn unpack(block: &[u8], to: &mut [__m256i; 4]) {
        for half in 0..2 {
            let fields = Avx2::bytes(&block[2 + 32 * half..]);
            to[half] = unsafe { _mm256_and_si256(fields, _mm256_set1_epi16(511)) };
        }
        [to[2], to[3]] = signs(block);
    }

    #[inline(always)]
    unsafe fn add<const R: usize>(
        block: &[u8],
        unpacked: &[__m256i; 4],
        x: &[Q8SuperBlock; R],
        sums: &mut [Avx2; R],
    ) {
        let levels = unsafe { levels(cast_slice(unpacked)) };
        let steps = steps(block);
        let [.., last_signs, sevens] = *unpacked;
        let mut shorts = [Avx2::splat_ints(0); R];
        let mut products = shorts;
        macro_rules! weights {
            ($($weight:literal)*) => {$(unsafe {
                let nibbles = Avx2::field(levels[$weight / 4], $weight % 4 / 2 * 4, 4, 0);
                let sizes = Avx2::look_up(SIZES[$weight % 2], nibbles);
                let signs = match $weight {
                    7 => last_signs,
                    _ => _mm256_sll_epi16(sevens, _mm_cvtsi32_si128(6 - $weight)),
                };
                for row in 0..R {
                    let quants = Avx2::bytes(cast_slice(&x[row].quants[$weight]));
                    let signed = _mm256_sign_epi8(quants, signs);
                    shorts[row] = _mm256_add_epi16(shorts[row], _mm256_maddubs_epi16(sizes, signed));
                    // Six products fit in a short.
                    if $weight % 3 == 0 {
                        products[row] = _mm256_add_epi32(products[row], _mm256_madd_epi16(shorts[row], steps));
                        shorts[row] = Avx2::splat_ints(0);
                    }
                }
            })*};
        }
        weights!(7 6 5 4 3 2 1 0);
        let unit = Avx2::splat_f16(block);
        for row in 0..R {
            let products = unsafe { keep_in_register(products[row]) };
            sums[row] =
                Avx2::total(8, products).mul_add(unit * Avx2::load(&x[row].scales), sums[row]);
        }
    }
}

/// Returns the levels of each entry's first four weights, and of its last four.
///
/// # Safety
/// The first 32 indices have nine bits.
#[inline(always)]
unsafe fn levels(indices: &[u16]) -> [__m256i; 2] {
    unsafe {
        let first = keep_in_register(Avx2::xor(entries(indices, 0), entries(indices, 1)));
        let second = keep_in_register(Avx2::xor(entries(indices, 2), entries(indices, 3)));
        [
            _mm256_blend_epi16::<0xaa>(first, _mm256_slli_epi32::<16>(second)),
            _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(first), second),
        ]
    }
}

/// Looks up one of the four entries of each group.
///
/// # Safety
/// The same as for [`levels`].
#[inline(always)]
unsafe fn entries(indices: &[u16], quarter: usize) -> __m256i {
    let mut entries = [&0; 8];
    for group in 0..8 {
        let index = usize::from(indices[4 * group + quarter]);
        entries[group] = unsafe { ENTRIES[quarter % 2].get_unchecked(index) };
    }
    Avx2::gather(entries)
}

/// Returns the scale of each half of a group, as a short.
#[inline(always)]
fn steps(block: &[u8]) -> __m256i {
    let bytes = Avx2::widen_bytes(&block[66..]);
    unsafe {
        let both = _mm256_or_si256(_mm256_slli_epi32::<1>(bytes), _mm256_slli_epi32::<13>(bytes));
        _mm256_or_si256(_mm256_and_si256(both, _mm256_set1_epi16(30)), _mm256_set1_epi16(1))
    }
}

/// Returns bytes with the sign of each entry's last weight, and bytes with the other seven signs
/// above a set bit. That bit keeps them from being zero as they are shifted up.
#[inline(always)]
fn signs(block: &[u8]) -> [__m256i; 2] {
    let sevens = unsafe {
        let first = _mm256_srli_epi16::<8>(Avx2::bytes(&block[2..]));
        let second = _mm256_srli_epi16::<8>(Avx2::bytes(&block[34..]));
        let bytes = _mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi16(first, second));
        _mm256_or_si256(bytes, _mm256_set1_epi8(1))
    };
    // The last sign makes the number of negative weights even.
    let folded = Avx2::xor(Avx2::field(sevens, 0, 4, 0), Avx2::field(sevens, 4, 4, 0));
    [Avx2::look_up([-1, 1, 1, -1, 1, -1, -1, 1, 1, -1, -1, 1, -1, 1, 1, -1], folded), sevens]
}
