//! IQ3_XXS on AVX2, in the layout of [`crate::matmul::transposed`].
//!
//! One row of activations takes the weights' signs, which leaves products small enough to add up as
//! shorts. For more rows, it is cheaper to sign the weights once. Both give the same integers.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::cast_slice;

use crate::matmul::codebooks::{IQ3_XXS, Iq3Xxs, short};
use crate::matmul::formats::BlockFormat;
use crate::matmul::q8::Q8SuperBlock;
use crate::matmul::super_blocks::SuperBlockDots;
use crate::matmul::transposed::{Transposed, transpose};
use crate::simd::{Avx2, Simd, Simd8};

/// The quant of a weight of zero.
const ZERO: u8 = 31;

pub(super) struct Iq3XxsDots;

impl SuperBlockDots for Iq3XxsDots {
    type Format = Iq3Xxs;
    type Sums = Avx2;
    /// Its `sums` are the integers that cancel [`ZERO`].
    type Arranged = Q8SuperBlock;
    type Unpacked = ();

    #[inline(always)]
    fn arrange(x: &Q8SuperBlock, to: &mut Q8SuperBlock) {
        transpose::<Avx2>(&x.quants, |i| i, &mut to.quants);
        to.scales = x.scales;
        let zeros = [Avx2::splat_ints(u32::from_le_bytes([ZERO; 4])); 2];
        let mut excess = Avx2::splat_ints(0);
        for quarter in 0..4 {
            excess = Avx2::dot(Iq3Xxs::BITS, excess, zeros, quants(to, quarter));
        }
        // SAFETY: here and below, AVX2 was detected (see the parent module).
        Avx2::from_bits(unsafe { _mm256_sub_epi32(Avx2::splat_ints(0), excess) })
            .store(&mut to.sums);
    }

    #[inline(always)]
    unsafe fn add<const R: usize>(
        block: &[u8],
        _: &(),
        x: &[Q8SuperBlock; R],
        sums: &mut [Avx2; R],
    ) {
        let signs = Iq3Xxs::signs::<Avx2>(block);
        let mut products = [Avx2::splat_ints(0); R];
        if R == 1 {
            let [first, second] = [half(block, signs, &x[0], 0), half(block, signs, &x[0], 1)];
            products[0] = unsafe { _mm256_add_epi32(first, second) };
        } else {
            for row in 0..R {
                products[row] = Avx2::load(&x[row].sums).to_bits();
            }
            macro_rules! quarters {
                ($($quarter:literal)*) => {$(
                    // SAFETY: this format takes its indices from the block.
                    let weights = unsafe { Iq3Xxs::quarter::<Avx2>(block, &[[0; 8]; 8], signs, $quarter) };
                    for row in 0..R {
                        products[row] = Avx2::dot(Iq3Xxs::BITS, products[row], weights, quants(&x[row], $quarter));
                    }
                )*};
            }
            quarters!(0 1 2 3);
        }
        let scales = Iq3Xxs::scales::<Avx2>(block).scales[0];
        for row in 0..R {
            let factors = scales * Avx2::load(&x[row].scales);
            sums[row] = Avx2::total(8, products[row]).mul_add(factors, sums[row]);
        }
    }
}

/// Returns eight activations of each group.
#[inline(always)]
fn quants(x: &Q8SuperBlock, quarter: usize) -> [__m256i; 2] {
    let bytes: &[u8] = cast_slice(&x.quants[2 * quarter..]);
    [Avx2::bytes(bytes), Avx2::bytes(&bytes[32..])]
}

/// Returns the products of one half of each group with one row.
#[inline(always)]
fn half(block: &[u8], signs: __m256i, x: &Q8SuperBlock, half: usize) -> __m256i {
    let shorts = add_quarter(Avx2::splat_ints(0), block, signs, x, 2 * half);
    let shorts = add_quarter(shorts, block, signs, x, 2 * half + 1);
    unsafe { _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)) }
}

#[inline(always)]
fn add_quarter(
    shorts: __m256i,
    block: &[u8],
    signs: __m256i,
    x: &Q8SuperBlock,
    quarter: usize,
) -> __m256i {
    let mut pairs = [0; 8];
    for group in 0..8 {
        pairs[group] = short(block, 2 + 8 * group + 2 * quarter) as u32;
    }
    // SAFETY: the table has an entry for every byte.
    let sizes = unsafe { Avx2::gather_pairs(&IQ3_XXS, pairs, 8) };
    let mut signed = quants(x, quarter);
    for i in 0..2 {
        signed[i] = Avx2::with_word_signs(signed[i], signs, 8 * quarter + 4 * i, 0);
    }
    // As with 4-bit weights, the sums stay in shorts. Eight of these products fit.
    Avx2::dot(4, shorts, sizes, signed)
}
