//! The vectors of AVX2.
//!
//! SAFETY, for every block here: the instruction set was detected (see the parent module), and each
//! access to memory is within a slice or is vouched for by the caller.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, Simd8};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

impl Avx2 {
    pub fn is_detected() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
    }
}

/// Applies an intrinsic to two vectors.
macro_rules! binary_op {
    ($function:expr, $a:expr, $b:expr) => {
        Self(unsafe { $function($a.0, $b.0) })
    };
}

operators!(Avx2, binary_op, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Simd for Avx2 {
    const LANES: usize = 8;
    const SIGNED_WEIGHTS: bool = true;
    type Ints = __m256i;
    type Simd8 = Self;

    inlined! {
        fn enable<R>(body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            unsafe { enabled(body) }
        }

        fn splat(value: f32) -> Self {
            Self(unsafe { _mm256_set1_ps(value) })
        }

        unsafe fn read(from: *const f32) -> Self {
            Self(unsafe { _mm256_loadu_ps(from) })
        }

        unsafe fn read_f16(from: *const u8) -> Self {
            Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
        }

        unsafe fn read_bf16(from: *const u8) -> Self {
            let wide = unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) };
            Self::from_bits(unsafe { _mm256_slli_epi32::<16>(wide) })
        }

        fn load_bytes(from: &[u8]) -> Self {
            Self::total(8, unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast())) })
        }

        unsafe fn write(self, to: *mut f32) {
            unsafe { _mm256_storeu_ps(to, self.0) }
        }

        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, term.0) })
        }

        fn max(self, other: Self) -> Self {
            binary_op!(_mm256_max_ps, self, other)
        }

        fn abs(self) -> Self {
            binary_op!(_mm256_andnot_ps, Self::splat(-0.0), self)
        }

        fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
            let below = binary_op!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, limit);
            Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, below.0) })
        }

        fn into_exponent(self) -> Self {
            Self::from_bits(unsafe { _mm256_slli_epi32::<23>(self.to_bits()) })
        }

        fn sum(self) -> f32 {
            unsafe {
                let x = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
                let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
                _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
            }
        }

        fn highest(self) -> f32 {
            unsafe {
                let x = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
                let x = _mm_max_ps(x, _mm_movehl_ps(x, x));
                _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)))
            }
        }

        fn splat_ints(bytes: u32) -> __m256i {
            unsafe { _mm256_set1_epi32(bytes as i32) }
        }

        fn to_bits(self) -> __m256i {
            unsafe { _mm256_castps_si256(self.0) }
        }

        /// Sums stay in 16 bits for as long as they cannot overflow: 16 products of 4-bit weights
        /// fit, or 4 of 6-bit weights.
        fn dot(bits: u32, sums: __m256i, weights: [__m256i; 2], x: [__m256i; 2]) -> __m256i {
            let [first, second] = [pairs(bits, weights[0], x[0]), pairs(bits, weights[1], x[1])];
            unsafe {
                keep_in_register(match bits {
                    ..=4 => _mm256_add_epi16(sums, _mm256_add_epi16(first, second)),
                    5..=6 => _mm256_add_epi32(sums, widen(_mm256_add_epi16(first, second))),
                    _ => _mm256_add_epi32(sums, _mm256_add_epi32(widen(first), widen(second))),
                })
            }
        }

        fn total(bits: u32, sums: __m256i) -> Self {
            Self(unsafe { _mm256_cvtepi32_ps(if bits <= 4 { widen(sums) } else { sums }) })
        }
    }
}

impl Simd8 for Avx2 {
    inlined! {
        fn from_bits(bits: __m256i) -> Self {
            Self(unsafe { _mm256_castsi256_ps(bits) })
        }

        fn bytes(from: &[u8]) -> __m256i {
            unsafe { _mm256_loadu_si256(from[..32].as_ptr().cast()) }
        }

        fn nibbles(from: &[u8]) -> __m256i {
            unsafe {
                let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from[..16].as_ptr().cast()));
                let shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4));
                _mm256_and_si256(shifted, _mm256_set1_epi8(15))
            }
        }

        fn flags(from: &[u8]) -> __m256i {
            const ONES: i64 = 0x0101_0101_0101_0101;
            let word = Self::splat_ints(bytemuck::pod_read_unaligned(&from[..4]));
            unsafe {
                let bytes = _mm256_shuffle_epi8(word, _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES));
                let bits = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
                _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bits), bits)
            }
        }

        fn look_up(table: [i8; 16], bytes: __m256i) -> __m256i {
            unsafe { _mm256_shuffle_epi8(Self::bytes(bytemuck::cast_slice(&[table; 2])), bytes) }
        }

        fn field(bytes: __m256i, from: usize, count: usize, to: usize) -> __m256i {
            unsafe {
                let by = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
                let moved = match from >= to {
                    true => _mm256_srl_epi16(bytes, by),
                    false => _mm256_sll_epi16(bytes, by),
                };
                _mm256_and_si256(moved, _mm256_set1_epi8((((1_u32 << count) - 1) << to) as i8))
            }
        }

        fn xor(a: __m256i, b: __m256i) -> __m256i {
            unsafe { _mm256_xor_si256(a, b) }
        }

        fn with_signs(sizes: __m256i, negative: __m256i, zero: u8) -> __m256i {
            unsafe {
                let signs = _mm256_or_si256(negative, _mm256_set1_epi8(1));
                _mm256_add_epi8(_mm256_sign_epi8(sizes, signs), _mm256_set1_epi8(zero as i8))
            }
        }

        fn from_words(words: [u32; 8]) -> __m256i {
            let [a, b, c, d, e, f, g, h]: [i32; 8] = bytemuck::cast(words);
            unsafe { _mm256_setr_epi32(a, b, c, d, e, f, g, h) }
        }

        fn from_longs([a, b, c, d]: [u64; 4]) -> __m256i {
            unsafe { _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64) }
        }

        /// A broadcast from memory is only a load, and a blend runs on any port. The gather
        /// instruction is little faster on Intel's CPUs, and slower on AMD's.
        fn gather(words: [&u32; 8]) -> __m256i {
            let mut each = [Self::zero(); 8];
            for (each, &word) in each.iter_mut().zip(words) {
                each.0 = unsafe { hide_from_optimizer(_mm256_set1_ps(f32::from_bits(word))) };
            }
            let first = binary_op!(_mm256_blend_ps::<0x02>, each[0], each[1]);
            let second = binary_op!(_mm256_blend_ps::<0x08>, each[2], each[3]);
            let third = binary_op!(_mm256_blend_ps::<0x20>, each[4], each[5]);
            let fourth = binary_op!(_mm256_blend_ps::<0x80>, each[6], each[7]);
            let low = binary_op!(_mm256_blend_ps::<0x0c>, first, second);
            let high = binary_op!(_mm256_blend_ps::<0xc0>, third, fourth);
            binary_op!(_mm256_blend_ps::<0xf0>, low, high).to_bits()
        }

        unsafe fn gather_pairs(table: &[u32], pairs: [u32; 8], bits: u32) -> [__m256i; 2] {
            let mut both = [Self::zero().0; 2];
            macro_rules! lanes {
                ($($lane:literal)*) => {$(
                    let pair = hide_word_from_optimizer(pairs[$lane] as usize);
                    for (all, index) in both.iter_mut().zip([pair % (1 << bits), pair >> bits]) {
                        unsafe {
                            let word = _mm256_set1_ps(f32::from_bits(*table.get_unchecked(index)));
                            let word = hide_from_optimizer(word);
                            *all = match $lane {
                                0 => word,
                                _ => hide_from_optimizer(_mm256_blend_ps::<{ 1 << $lane }>(*all, word)),
                            };
                        }
                    }
                )*};
            }
            lanes!(0 1 2 3 4 5 6 7);
            [Self(both[0]).to_bits(), Self(both[1]).to_bits()]
        }

        fn join_bytes(lows: __m256i, highs: __m256i, to: &mut [u16; 32]) {
            unsafe {
                _mm256_storeu_si256(to.as_mut_ptr().cast(), _mm256_unpacklo_epi8(lows, highs));
                _mm256_storeu_si256(to[16..].as_mut_ptr().cast(), _mm256_unpackhi_epi8(lows, highs));
            }
        }

        fn nibbles_in_order(from: &[u8]) -> __m256i {
            unsafe {
                let shorts = _mm256_cvtepu8_epi16(_mm_loadu_si128(from[..16].as_ptr().cast()));
                Self::field(_mm256_or_si256(shorts, _mm256_slli_epi16::<4>(shorts)), 0, 4, 0)
            }
        }

        fn lane_fields(words: __m256i, from: [u32; 8], count: usize) -> __m256i {
            Self::word_field(unsafe { _mm256_srlv_epi32(words, Self::from_words(from)) }, 0, count, 0)
        }

        /// Each short gets two fields, and adding the second to itself moves it up.
        fn seven_bit_fields(words: __m256i) -> __m256i {
            unsafe {
                let shorts = _mm256_blend_epi16::<0xaa>(words, _mm256_slli_epi32::<2>(words));
                let seconds = _mm256_and_si256(shorts, _mm256_set1_epi16(0x3f80));
                _mm256_add_epi16(_mm256_and_si256(shorts, _mm256_set1_epi16(0x3fff)), seconds)
            }
        }

        /// The sum carries each sign to the top of its byte, and leaves no byte zero.
        fn with_word_signs(sizes: __m256i, words: __m256i, first: usize, zero: u8) -> __m256i {
            let bits = Self::splat_ints(0x0804_0201 << (first % 8));
            let carries = Self::splat_ints([0x787c_7e7f, 0x0140_6070][first % 8 / 4]);
            unsafe {
                let signs = _mm256_add_epi8(_mm256_and_si256(repeat_byte(words, first / 8), bits), carries);
                _mm256_add_epi8(_mm256_sign_epi8(sizes, signs), _mm256_set1_epi8(zero as i8))
            }
        }

        /// Each short keeps the four bits that it needs, and a product moves them to their places.
        fn nibble_flags(words: __m256i, byte: usize) -> __m256i {
            unsafe {
                let bits = _mm256_and_si256(repeat_byte(words, byte), Self::splat_ints(0x00cc_0033));
                let moved = _mm256_mullo_epi16(bits, Self::splat_ints(0x0081_0204));
                _mm256_and_si256(moved, _mm256_set1_epi8(0x44))
            }
        }

        fn word_pairs(from: &[u8]) -> [__m256i; 2] {
            let first = Self::from_bits(Self::bytes(from));
            let second = Self::from_bits(Self::bytes(&from[32..]));
            let even = binary_op!(_mm256_shuffle_ps::<0x88>, first, second).to_bits();
            let odd = binary_op!(_mm256_shuffle_ps::<0xdd>, first, second).to_bits();
            unsafe { [_mm256_permute4x64_epi64::<0xd8>(even), _mm256_permute4x64_epi64::<0xd8>(odd)] }
        }

        fn widen_bytes(from: &[u8]) -> __m256i {
            unsafe { _mm256_cvtepu8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast())) }
        }

        fn widen_shorts(from: &[u8]) -> __m256i {
            unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())) }
        }

        fn word_field(words: __m256i, from: usize, count: usize, to: usize) -> __m256i {
            unsafe {
                let by = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
                let moved = match from >= to {
                    true => _mm256_srl_epi32(words, by),
                    false => _mm256_sll_epi32(words, by),
                };
                _mm256_and_si256(moved, Self::splat_ints(((1 << count) - 1) << to))
            }
        }

        fn word_flags(words: __m256i, first: usize) -> __m256i {
            let bits = Self::splat_ints(0x0804_0201 << (first % 8));
            unsafe { _mm256_cmpeq_epi8(_mm256_and_si256(repeat_byte(words, first / 8), bits), bits) }
        }

        fn two_bit_fields(from: &[u8]) -> __m256i {
            unsafe {
                let bytes = Self::widen_bytes(from);
                let halves = _mm256_or_si256(bytes, _mm256_slli_epi32::<12>(bytes));
                Self::field(_mm256_or_si256(halves, _mm256_slli_epi32::<6>(halves)), 0, 2, 0)
            }
        }

        /// Each byte picks its own bit, and a sum of bytes counts the negative ones.
        fn even_signs(fields: u32) -> __m256i {
            const PICKS: [[u8; 32]; 2] = {
                let mut picks = [[0x80; 32]; 2];
                let mut i = 0;
                while i < 28 {
                    picks[0][i / 7 * 8 + i % 7] = i as u8 / 8;
                    picks[1][i / 7 * 8 + i % 7] = 1 << (i % 8);
                    i += 1;
                }
                picks
            };
            let places = Self::bytes(&PICKS[0]);
            let bits = Self::bytes(&PICKS[1]);
            unsafe {
                let bytes = _mm256_shuffle_epi8(Self::splat_ints(fields), places);
                let seven = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bits), bits);
                let count = _mm256_sad_epu8(seven, _mm256_setzero_si256());
                _mm256_or_si256(seven, _mm256_slli_epi64::<63>(count))
            }
        }

        fn splat_f16(from: &[u8]) -> Self {
            Self(unsafe { _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes([from[0], from[1]]))) })
        }

        fn from_bytes(unsigned: u64) -> Self {
            Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(unsigned as i64))) })
        }

        fn from_pairs(from: &[u8]) -> [Self; 2] {
            unsafe {
                let pairs = _mm256_cvtepi16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
                let even = _mm256_srai_epi32::<24>(_mm256_slli_epi32::<24>(pairs));
                let odd = _mm256_srai_epi32::<8>(pairs);
                [Self(_mm256_cvtepi32_ps(even)), Self(_mm256_cvtepi32_ps(odd))]
            }
        }

        fn to_bytes([a, b, c, d]: [Self; 4]) -> __m256i {
            unsafe {
                let first = _mm256_packs_epi32(_mm256_cvtps_epi32(a.0), _mm256_cvtps_epi32(b.0));
                let second = _mm256_packs_epi32(_mm256_cvtps_epi32(c.0), _mm256_cvtps_epi32(d.0));
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), order)
            }
        }

        fn products(bits: u32, weights: __m256i, x: __m256i) -> Self {
            Self(unsafe { _mm256_cvtepi32_ps(widen(pairs(bits, weights, x))) })
        }

        fn spread([first, second]: [Self; 2], lane: usize) -> Self {
            let both = match lane {
                ..4 => binary_op!(_mm256_permute2f128_ps::<0x20>, first, second),
                _ => binary_op!(_mm256_permute2f128_ps::<0x31>, first, second),
            };
            Self(unsafe { _mm256_permutevar_ps(hide_from_optimizer(both.0), Self::splat_ints(lane as u32 % 4)) })
        }

        fn transpose(rows: [Self; 8]) -> [Self; 8] {
            let [mut fours, mut columns] = [rows; 2];
            for i in [0, 4] {
                let low = binary_op!(_mm256_unpacklo_ps, rows[i], rows[i + 1]);
                let high = binary_op!(_mm256_unpackhi_ps, rows[i], rows[i + 1]);
                let next_low = binary_op!(_mm256_unpacklo_ps, rows[i + 2], rows[i + 3]);
                let next_high = binary_op!(_mm256_unpackhi_ps, rows[i + 2], rows[i + 3]);
                fours[i] = binary_op!(_mm256_shuffle_ps::<0x44>, low, next_low);
                fours[i + 1] = binary_op!(_mm256_shuffle_ps::<0xee>, low, next_low);
                fours[i + 2] = binary_op!(_mm256_shuffle_ps::<0x44>, high, next_high);
                fours[i + 3] = binary_op!(_mm256_shuffle_ps::<0xee>, high, next_high);
            }
            for i in 0..4 {
                columns[i] = binary_op!(_mm256_permute2f128_ps::<0x20>, fours[i], fours[i + 4]);
                columns[i + 4] = binary_op!(_mm256_permute2f128_ps::<0x31>, fours[i], fours[i + 4]);
            }
            columns
        }
    }
}

/// Fills each word with one of its own bytes.
#[inline(always)]
fn repeat_byte(words: __m256i, byte: usize) -> __m256i {
    let first = byte as u32 * 0x0101_0101;
    let places = [first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0c0c_0c0c];
    unsafe { _mm256_shuffle_epi8(words, Avx2::from_words(bytemuck::cast([places; 2]))) }
}

/// Returns sums of two products, in 16 bits. The instruction takes unsigned weights, so signed ones
/// hand their signs to the activations.
#[inline(always)]
fn pairs(bits: u32, weights: __m256i, x: __m256i) -> __m256i {
    unsafe {
        match bits {
            8 => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)),
            _ => _mm256_maddubs_epi16(weights, x),
        }
    }
}

#[inline(always)]
fn widen(pairs: __m256i) -> __m256i {
    unsafe { _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)) }
}

/// A compiler barrier that forces a sum into a register at this point. Left alone, the compiler
/// reorders the additions of a tile until its operands no longer fit in the registers.
#[inline]
#[target_feature(enable = "avx2")]
pub fn keep_in_register(mut sums: __m256i) -> __m256i {
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nostack, preserves_flags)) };
    sums
}

/// A compiler barrier that hides where `x` was loaded from, so that its parts are not loaded again.
#[inline(always)]
fn hide_word_from_optimizer(mut x: usize) -> usize {
    unsafe { asm!("/* {} */", inout(reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}

/// A compiler barrier that hides how `x` was made. Merging that into its uses would give slower
/// shuffles.
#[inline]
#[target_feature(enable = "avx2")]
fn hide_from_optimizer(mut x: __m256) -> __m256 {
    unsafe { asm!("/* {} */", inout(ymm_reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}
