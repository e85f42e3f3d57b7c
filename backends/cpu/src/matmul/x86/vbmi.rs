//! Dot products for AVX-512 with VBMI and GFNI, whose byte permutes look a whole block up at once
//! in a codebook that is kept in registers.
//!
//! A super-block is four vectors of unsigned quants, and each lane has 16 weights of one group.
//!
//! SAFETY, for every block here: the instructions were detected (see the parent module), and each
//! load is within a slice.

// Indices keep the parallel arrays of a register tile side by side.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};
use strata_core::codebook::{self, Codebook};

use crate::matmul::codebooks::{IQ2_LEVELS, Iq2Xs, Iq3S, Iq3Xxs, level};
use crate::matmul::formats::{BlockFormat, IQ4_LEVELS, Iq4Nl, Q2_0};
use crate::matmul::q8::Q8SuperBlock;
use crate::matmul::super_blocks::SuperBlockDots;
use crate::simd::{Avx512, Simd};

/// Makes a constant array from an expression of its index.
macro_rules! table {
    ($type:ty, $len:expr, |$i:ident| $value:expr) => {
        const {
            let mut table: [$type; $len] = [0; $len];
            let mut $i = 0;
            while $i < $len {
                table[$i] = ($value) as $type;
                $i += 1;
            }
            table
        }
    };
}

/// Makes a constant vector from an expression of the index of each element.
macro_rules! vector {
    ($type:ty, |$i:ident| $value:expr) => {
        load(cast_slice(&table!($type, 64 / size_of::<$type>(), |$i| $value)))
    };
}

const IQ3_XXS_LEVELS: &[i8] = &[4, 12, 20, 28, 36, 44, 52, 62];
const IQ3_S_LEVELS: &[i8] = &[1, 3, 5, 7, 9, 11, 13, 15];
/// Masks that select each of eight signs in a byte. Where only seven are stored, the last is their
/// parity.
const STORED_SIGNS: [u8; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
const EVEN_SIGNS: [u8; 8] = [1, 2, 4, 8, 16, 32, 64, 127];

pub(super) fn is_detected() -> bool {
    is_x86_feature_detected!("avx512vbmi") && is_x86_feature_detected!("gfni")
}

/// A format in which a weight is `scale * (quant - ZERO)`.
pub(super) trait Permuted: BlockFormat {
    const ZERO: u8;
    /// The weight of the super-block that each byte of the four vectors stands for.
    const ORDER: [u8; 256] = table!(u8, 256, |i| i % 64 * 4 + i / 64);

    /// Returns a super-block's quants, and the scale of each lane.
    fn unpack(blocks: &[u8]) -> ([__m512i; 4], __m512);
}

/// A super-block of activations, in the order of a format's weights.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Arranged {
    quants: [__m512i; 4],
    /// Where each lane's sum starts, so as to cancel the weights' zero.
    starts: __m512i,
    scales: __m512,
}

// SAFETY, for both: it has only vectors of numbers, with no padding.
unsafe impl Zeroable for Arranged {}
unsafe impl Pod for Arranged {}

pub(super) struct Vbmi<F>(PhantomData<F>);

impl<F: Permuted> SuperBlockDots for Vbmi<F> {
    type Format = F;
    type Sums = Avx512;
    type Arranged = Arranged;
    type Unpacked = ();

    #[inline(always)]
    fn enable(body: impl FnOnce()) {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[target_feature(enable = "avx512vbmi,gfni")]
        fn enabled(body: impl FnOnce()) {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn arrange(x: &Q8SuperBlock, to: &mut Arranged) {
        unsafe {
            let mut excess = _mm512_setzero_si512();
            for i in 0..4 {
                to.quants[i] = look_up_256(cast_slice(&x.quants), load(&F::ORDER[64 * i..]));
                excess = _mm512_dpbusd_epi32(excess, _mm512_set1_epi8(F::ZERO as i8), to.quants[i]);
            }
            to.starts = _mm512_sub_epi32(_mm512_setzero_si512(), excess);
            to.scales = _mm512_castsi512_ps(words_twice(cast_slice(&x.scales)));
        }
    }

    #[inline(always)]
    unsafe fn add<const R: usize>(
        blocks: &[u8],
        _: &(),
        x: &[Arranged; R],
        sums: &mut [Avx512; R],
    ) {
        let (quants, scales) = F::unpack(blocks);
        for row in 0..R {
            let mut products = x[row].starts;
            for i in 0..4 {
                products = unsafe { _mm512_dpbusd_epi32(products, quants[i], x[row].quants[i]) };
            }
            let factors = unsafe { _mm512_mul_ps(scales, x[row].scales) };
            sums[row] = Avx512::total(8, products).mul_add(Avx512(factors), sums[row]);
        }
    }
}

impl Permuted for Q2_0 {
    const ZERO: u8 = 1;

    #[inline(always)]
    fn unpack(blocks: &[u8]) -> ([__m512i; 4], __m512) {
        let bytes = without_scales(blocks);
        unsafe {
            let mut quants = [
                bytes,
                _mm512_srli_epi16::<2>(bytes),
                _mm512_srli_epi16::<4>(bytes),
                _mm512_srli_epi16::<6>(bytes),
            ];
            for quants in &mut quants {
                *quants = _mm512_and_si512(*quants, _mm512_set1_epi8(3));
            }
            let scales = _mm512_permutexvar_epi8(vector!(u8, |i| i / 8 * 18 + i % 2), load(blocks));
            (quants, _mm512_cvtph_ps(_mm512_castsi512_si256(scales)))
        }
    }
}

impl Permuted for Iq4Nl {
    const ZERO: u8 = 128;
    const ORDER: [u8; 256] = table!(u8, 256, |i| i % 64 / 8 * 32
        + i / 64 % 2 * 16
        + i / 4 % 2 * 8
        + i / 128 * 4
        + i % 4);

    #[inline(always)]
    fn unpack(blocks: &[u8]) -> ([__m512i; 4], __m512) {
        let [first, second] = [without_scales(blocks), without_scales(&blocks[72..])];
        let values = vector!(u8, |i| IQ4_LEVELS[i % 16] as u8 ^ 128);
        unsafe {
            let even = _mm512_permutex2var_epi32(first, vector!(u32, |i| 2 * i), second);
            let odd = _mm512_permutex2var_epi32(first, vector!(u32, |i| 2 * i + 1), second);
            let places = vector!(u8, |i| i / 4 * 18 + i % 2);
            let scales = _mm512_permutex2var_epi8(load(blocks), places, load(&blocks[64..]));
            (by_nibbles(values, [even, odd]), _mm512_cvtph_ps(_mm512_castsi512_si256(scales)))
        }
    }
}

impl Permuted for Iq2Xs {
    const ZERO: u8 = 43;

    #[inline(always)]
    fn unpack(block: &[u8]) -> ([__m512i; 4], __m512) {
        /// The levels of each entry, in two bits for each weight.
        static ENTRIES: [u16; 512] =
            table!(u16, 512, |i| packed(&codebook::IQ2_XS, IQ2_LEVELS, i, 0, 8, 2));
        let fields = load(&block[2..]);
        unsafe {
            let mut parts = [fields; 8];
            for (part, entries) in parts.iter_mut().zip(cast_slice::<_, u8>(&ENTRIES).chunks(128)) {
                *part = _mm512_permutex2var_epi16(load(entries), fields, load(&entries[64..]));
            }
            for (bit, count) in [(64, 4), (128, 2), (256, 1)] {
                let is_set = _mm512_test_epi16_mask(fields, _mm512_set1_epi16(bit));
                for i in 0..count {
                    parts[i] = _mm512_mask_blend_epi16(is_set, parts[2 * i], parts[2 * i + 1]);
                }
            }
            let levels = [
                pick_bits(parts[0], [1, 2, 0, 0, 4, 8, 0, 0]),
                pick_bits(parts[0], [16, 32, 0, 0, 64, 128, 0, 0]),
            ];
            let signs = _mm512_multishift_epi64_epi8(vector!(u8, |i| i / 2 % 4 * 16 + 9), fields);
            let quants = vector!(u8, |i| signed_quant(IQ2_LEVELS, i));
            let steps = nibbles(pod_read_unaligned(&block[66..74]), vector!(u32, |i| 4 * i));
            (with_signs(quants, levels, signs, EVEN_SIGNS), scales(block, steps, 0.125))
        }
    }
}

impl Permuted for Iq3Xxs {
    const ZERO: u8 = 62;

    #[inline(always)]
    fn unpack(block: &[u8]) -> ([__m512i; 4], __m512) {
        /// The levels of each entry's first two weights, and of its last two.
        static FIRST: [u8; 256] =
            table!(u8, 256, |i| packed(&codebook::IQ3_XXS, IQ3_XXS_LEVELS, i, 0, 2, 4));
        static LAST: [u8; 256] =
            table!(u8, 256, |i| packed(&codebook::IQ3_XXS, IQ3_XXS_LEVELS, i, 2, 2, 4));
        let indices = load(&block[2..]);
        let levels = [look_up_256(&FIRST, indices), look_up_256(&LAST, indices)];
        let words = words_twice(&block[66..]);
        let quants = vector!(u8, |i| signed_quant(IQ3_XXS_LEVELS, i));
        unsafe {
            let signs = _mm512_multishift_epi64_epi8(vector!(u8, |i| i / 2 % 4 * 7), words);
            let steps = _mm512_srli_epi32::<28>(words);
            (with_signs(quants, levels, signs, EVEN_SIGNS), scales(block, steps, 0.25))
        }
    }
}

impl Permuted for Iq3S {
    const ZERO: u8 = 15;

    #[inline(always)]
    fn unpack(block: &[u8]) -> ([__m512i; 4], __m512) {
        /// The levels of each entry's first two weights, and of its last two.
        static PAIRS: [[u8; 512]; 2] = [
            table!(u8, 512, |i| packed(&codebook::IQ3_S, IQ3_S_LEVELS, i, 0, 2, 4)),
            table!(u8, 512, |i| packed(&codebook::IQ3_S, IQ3_S_LEVELS, i, 2, 2, 4)),
        ];
        let indices = load(&block[2..]);
        let ninth_bits: u64 = pod_read_unaligned(&block[66..74]);
        let quants = vector!(u8, |i| signed_quant(IQ3_S_LEVELS, i));
        let steps: u32 = pod_read_unaligned(&block[106..110]);
        let steps = nibbles(steps.into(), vector!(u32, |i| i / 2 * 4));
        unsafe {
            let mut levels = [indices; 2];
            for (levels, pairs) in levels.iter_mut().zip(&PAIRS) {
                let [low, high] =
                    [look_up_256(pairs, indices), look_up_256(&pairs[256..], indices)];
                *levels = _mm512_mask_blend_epi8(ninth_bits, low, high);
            }
            let signs = _mm512_permutexvar_epi8(vector!(u8, |i| 28 + i / 2), load(&block[46..]));
            (with_signs(quants, levels, signs, STORED_SIGNS), scales(block, steps, 1.0))
        }
    }
}

/// Returns the levels of `count` weights of an entry from `first` on, in `bits` bits each.
const fn packed(
    book: &Codebook,
    levels: &[i8],
    entry: usize,
    first: usize,
    count: usize,
    bits: usize,
) -> u32 {
    let mut fields = 0;
    let mut i = 0;
    while i < count {
        fields |= level(book, levels, entry, first + i) << (bits * i);
        i += 1;
    }
    fields
}

/// Returns the quant for a nibble that has a level in three bits, and a sign above them.
const fn signed_quant(levels: &[i8], nibble: usize) -> i8 {
    let size = levels[nibble % 8 % levels.len()];
    levels[levels.len() - 1] + if nibble & 8 == 0 { size } else { -size }
}

#[inline(always)]
fn load(from: &[u8]) -> __m512i {
    unsafe { _mm512_loadu_si512(from[..64].as_ptr().cast()) }
}

/// Loads eight words, each into two lanes.
#[inline(always)]
fn words_twice(from: &[u8]) -> __m512i {
    unsafe {
        let words = _mm512_castsi256_si512(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        _mm512_permutexvar_epi32(vector!(u32, |i| i / 2), words)
    }
}

/// Loads the quants of four blocks that have 16 bytes of them after an f16.
#[inline(always)]
fn without_scales(blocks: &[u8]) -> __m512i {
    let places = vector!(u8, |i| i / 16 * 18 + 2 + i % 16 + if i < 48 { 0 } else { 56 });
    unsafe { _mm512_permutex2var_epi8(load(blocks), places, load(&blocks[8..])) }
}

#[inline(always)]
fn look_up_256(table: &[u8], indices: __m512i) -> __m512i {
    unsafe {
        let low = _mm512_permutex2var_epi8(load(table), indices, load(&table[64..]));
        let high = _mm512_permutex2var_epi8(load(&table[128..]), indices, load(&table[192..]));
        _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), low, high)
    }
}

/// Looks up the low and the high nibbles of two vectors, in a table that repeats every 16 bytes.
#[inline(always)]
fn by_nibbles(table: __m512i, [first, second]: [__m512i; 2]) -> [__m512i; 4] {
    unsafe {
        let mut quants =
            [first, _mm512_srli_epi16::<4>(first), second, _mm512_srli_epi16::<4>(second)];
        for quants in &mut quants {
            *quants = _mm512_permutexvar_epi8(*quants, table);
        }
        quants
    }
}

/// Returns, in each lane, the nibble of `fields` at the bit that `places` has for the lane.
#[inline(always)]
fn nibbles(fields: u64, places: __m512i) -> __m512i {
    unsafe {
        let bytes = _mm512_multishift_epi64_epi8(places, _mm512_set1_epi64(fields as i64));
        _mm512_and_si512(bytes, _mm512_set1_epi32(15))
    }
}

/// Returns bytes in which bit `i` is the parity of the bits that `masks[i]` selects.
#[inline(always)]
fn pick_bits(bytes: __m512i, masks: [u8; 8]) -> __m512i {
    unsafe {
        _mm512_gf2p8affine_epi64_epi8::<0>(bytes, _mm512_set1_epi64(i64::from_be_bytes(masks)))
    }
}

/// Returns the quants for `levels`, whose bytes have the first two and the last two of four
/// weights. Both bytes of each short of `signs` have the signs of its eight weights.
#[inline(always)]
fn with_signs(
    quants: __m512i,
    mut levels: [__m512i; 2],
    signs: __m512i,
    masks: [u8; 8],
) -> [__m512i; 4] {
    const ODD_BYTES: u64 = u64::MAX / 3 * 2;
    for i in 0..2 {
        let even = pick_bits(signs, [0, 0, 0, masks[2 * i], 0, 0, 0, masks[2 * i + 1]]);
        let odd = pick_bits(signs, [0, 0, 0, masks[2 * i + 4], 0, 0, 0, masks[2 * i + 5]]);
        levels[i] =
            unsafe { _mm512_or_si512(levels[i], _mm512_mask_blend_epi8(ODD_BYTES, even, odd)) };
    }
    by_nibbles(quants, levels)
}

/// Returns `unit * (2 * step + 1)` times the f16 that starts the block.
#[inline(always)]
fn scales(block: &[u8], steps: __m512i, unit: f32) -> __m512 {
    let odd = Avx512::total(8, steps).mul_add(Avx512::splat(2.0 * unit), Avx512::splat(unit));
    unsafe {
        _mm512_mul_ps(odd.0, _mm512_cvtph_ps(_mm256_set1_epi16(pod_read_unaligned(&block[..2]))))
    }
}
