//! The vectors of AVX-512. Quantized blocks are unpacked with those of AVX2.
//!
//! SAFETY, for every block here: the instruction set was detected (see the parent module), and each
//! access to memory is vouched for by the caller.

use std::arch::x86_64::*;

use super::{Avx2, Simd};

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Avx512 {
    pub fn is_detected() -> bool {
        Avx2::is_detected()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
    }
}

/// Applies an intrinsic to two vectors.
macro_rules! binary_op {
    ($function:expr, $a:expr, $b:expr) => {
        Self(unsafe { $function($a.0, $b.0) })
    };
}

operators!(Avx512, binary_op, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Simd for Avx512 {
    const LANES: usize = 16;
    const SIGNED_WEIGHTS: bool = false;
    type Ints = __m512i;
    type Simd8 = Avx2;

    inlined! {
        fn enable<R>(body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            unsafe { enabled(body) }
        }

        fn splat(value: f32) -> Self {
            Self(unsafe { _mm512_set1_ps(value) })
        }

        unsafe fn read(from: *const f32) -> Self {
            Self(unsafe { _mm512_loadu_ps(from) })
        }

        unsafe fn read_f16(from: *const u8) -> Self {
            Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
        }

        unsafe fn read_bf16(from: *const u8) -> Self {
            let wide = unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) };
            Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)) })
        }

        fn load_bytes(from: &[u8]) -> Self {
            Self::total(8, unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())) })
        }

        unsafe fn write(self, to: *mut f32) {
            unsafe { _mm512_storeu_ps(to, self.0) }
        }

        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, term.0) })
        }

        fn max(self, other: Self) -> Self {
            binary_op!(_mm512_max_ps, self, other)
        }

        fn abs(self) -> Self {
            Self(unsafe { _mm512_abs_ps(self.0) })
        }

        fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
            let below = unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0) };
            Self(unsafe { _mm512_mask_blend_ps(below, otherwise.0, then.0) })
        }

        fn into_exponent(self) -> Self {
            Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(self.to_bits())) })
        }

        fn sum(self) -> f32 {
            unsafe { _mm512_reduce_add_ps(self.0) }
        }

        fn highest(self) -> f32 {
            unsafe { _mm512_reduce_max_ps(self.0) }
        }

        fn splat_ints(bytes: u32) -> __m512i {
            unsafe { _mm512_set1_epi32(bytes as i32) }
        }

        fn to_bits(self) -> __m512i {
            unsafe { _mm512_castps_si512(self.0) }
        }

        fn dot(_: u32, sums: __m512i, weights: [__m512i; 2], x: [__m512i; 2]) -> __m512i {
            let sums = unsafe { _mm512_dpbusd_epi32(sums, weights[0], x[0]) };
            unsafe { _mm512_dpbusd_epi32(sums, weights[1], x[1]) }
        }

        fn total(_: u32, sums: __m512i) -> Self {
            Self(unsafe { _mm512_cvtepi32_ps(sums) })
        }
    }
}
