//! The vectors of NEON. Two registers make a vector, so that tiles fill the 32 of them as they fill
//! the 16 of AVX2.
//!
//! SAFETY, for every block here: the instruction set was detected (see the parent module), and each
//! access to memory is within a slice or is vouched for by the caller.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Simd, Simd8};

#[derive(Clone, Copy)]
pub struct Neon([float32x4_t; 2]);

type Ints = [uint8x16_t; 2];

impl Neon {
    pub fn is_detected() -> bool {
        is_aarch64_feature_detected!("neon") && is_aarch64_feature_detected!("dotprod")
    }
}

/// Evaluates an expression for each half of a vector.
macro_rules! halves {
    ($i:ident => $value:expr) => {
        unsafe {
            [
                {
                    let $i = 0;
                    $value
                },
                {
                    let $i = 1;
                    $value
                },
            ]
        }
    };
}

macro_rules! both {
    ($function:expr, $a:expr, $b:expr) => {
        Self(halves!(i => $function($a.0[i], $b.0[i])))
    };
}

operators!(Neon, both, vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Simd for Neon {
    const LANES: usize = 8;
    const SIGNED_WEIGHTS: bool = true;
    type Ints = Ints;
    type Simd8 = Self;

    inlined! {
        fn enable<R>(body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "neon,dotprod")]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            unsafe { enabled(body) }
        }

        fn splat(value: f32) -> Self {
            Self([unsafe { vdupq_n_f32(value) }; 2])
        }

        unsafe fn read(from: *const f32) -> Self {
            Self(unsafe { from.cast::<[float32x4_t; 2]>().read_unaligned() })
        }

        unsafe fn read_f16(from: *const u8) -> Self {
            Self(halves!(i => widen(vreinterpret_u16_u8(vld1_u8(from.add(8 * i))))))
        }

        unsafe fn read_bf16(from: *const u8) -> Self {
            let halves = halves!(i => vreinterpret_u16_u8(vld1_u8(from.add(8 * i))));
            Self(halves!(i => vreinterpretq_f32_u32(vshll_n_u16::<16>(halves[i]))))
        }

        unsafe fn write(self, to: *mut f32) {
            unsafe { to.cast::<[float32x4_t; 2]>().write_unaligned(self.0) }
        }

        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(halves!(i => vfmaq_f32(term.0[i], self.0[i], factor.0[i])))
        }

        fn max(self, other: Self) -> Self {
            both!(vmaxq_f32, self, other)
        }

        fn abs(self) -> Self {
            Self(halves!(i => vabsq_f32(self.0[i])))
        }

        fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
            let below = halves!(i => vcltq_f32(self.0[i], limit.0[i]));
            Self(halves!(i => vbslq_f32(below[i], then.0[i], otherwise.0[i])))
        }

        fn into_exponent(self) -> Self {
            let bits = halves!(i => vreinterpretq_u32_f32(self.0[i]));
            Self(halves!(i => vreinterpretq_f32_u32(vshlq_n_u32::<23>(bits[i]))))
        }

        fn sum(self) -> f32 {
            unsafe { vaddvq_f32(vaddq_f32(self.0[0], self.0[1])) }
        }

        fn highest(self) -> f32 {
            unsafe { vmaxvq_f32(vmaxq_f32(self.0[0], self.0[1])) }
        }

        fn splat_ints(bytes: u32) -> Ints {
            [unsafe { vreinterpretq_u8_u32(vdupq_n_u32(bytes)) }; 2]
        }

        fn to_bits(self) -> Ints {
            halves!(i => vreinterpretq_u8_f32(self.0[i]))
        }

        fn dot(_: u32, sums: Ints, weights: [Ints; 2], x: [Ints; 2]) -> Ints {
            halves!(i => sdot(sdot(sums[i], weights[0][i], x[0][i]), weights[1][i], x[1][i]))
        }

        fn total(_: u32, sums: Ints) -> Self {
            Self(halves!(i => vcvtq_f32_s32(vreinterpretq_s32_u8(sums[i]))))
        }
    }
}

impl Simd8 for Neon {
    inlined! {
        fn from_bits(bits: Ints) -> Self {
            Self(halves!(i => vreinterpretq_f32_u8(bits[i])))
        }

        fn bytes(from: &[u8]) -> Ints {
            halves!(i => vld1q_u8(from[..32].as_ptr().add(16 * i)))
        }

        fn nibbles(from: &[u8]) -> Ints {
            let bytes = unsafe { vld1q_u8(from[..16].as_ptr()) };
            unsafe { [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)] }
        }

        fn flags(from: &[u8]) -> Ints {
            let bytes = halves!(i => vcombine_u8(vdup_n_u8(from[2 * i]), vdup_n_u8(from[2 * i + 1])));
            halves!(i => vtstq_u8(bytes[i], vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201))))
        }

        fn look_up(table: [i8; 16], bytes: Ints) -> Ints {
            halves!(i => vqtbl1q_u8(vld1q_u8(table.as_ptr().cast()), bytes[i]))
        }

        fn field(bytes: Ints, from: usize, count: usize, to: usize) -> Ints {
            let by = to as i8 - from as i8;
            let mask = (((1_u32 << count) - 1) << to) as u8;
            halves!(i => vandq_u8(vshlq_u8(bytes[i], vdupq_n_s8(by)), vdupq_n_u8(mask)))
        }

        fn xor(a: Ints, b: Ints) -> Ints {
            halves!(i => veorq_u8(a[i], b[i]))
        }

        fn with_signs(sizes: Ints, negative: Ints, zero: u8) -> Ints {
            let masks = halves!(i => vcltzq_s8(vreinterpretq_s8_u8(negative[i])));
            halves!(i => vaddq_u8(vsubq_u8(veorq_u8(sizes[i], masks[i]), masks[i]), vdupq_n_u8(zero)))
        }

        fn splat_f16(from: &[u8]) -> Self {
            Self([unsafe { widen(vdup_n_u16(u16::from_le_bytes([from[0], from[1]]))) }; 2])
        }

        fn from_bytes(unsigned: u64) -> Self {
            from_shorts(unsafe { vreinterpretq_s16_u16(vmovl_u8(vcreate_u8(unsigned))) })
        }

        fn from_pairs(from: &[u8]) -> [Self; 2] {
            let pairs = unsafe { vld2_s8(from[..16].as_ptr().cast()) };
            unsafe { [from_shorts(vmovl_s8(pairs.0)), from_shorts(vmovl_s8(pairs.1))] }
        }

        fn to_bytes(values: [Self; 4]) -> Ints {
            halves!(i => vcombine_u8(narrow(values[2 * i]), narrow(values[2 * i + 1])))
        }

        fn products(bits: u32, weights: Ints, x: Ints) -> Self {
            Self::total(bits, halves!(i => sdot(vdupq_n_u8(0), weights[i], x[i])))
        }

        fn spread(halves: [Self; 2], lane: usize) -> Self {
            Self(halves!(i => vdupq_n_f32(halves[i].lanes()[lane])))
        }

        fn transpose(rows: [Self; 8]) -> [Self; 8] {
            let mut columns = rows;
            for (i, j) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let four = &rows[4 * i..];
                let low = halves!(k => vzip1q_f32(four[k].0[j], four[k + 2].0[j]));
                let high = halves!(k => vzip2q_f32(four[k].0[j], four[k + 2].0[j]));
                for (k, [a, b]) in [(4 * j, low), (4 * j + 2, high)] {
                    columns[k].0[i] = unsafe { vzip1q_f32(a, b) };
                    columns[k + 1].0[i] = unsafe { vzip2q_f32(a, b) };
                }
            }
            columns
        }
    }
}

/// Runs the `sdot` instruction, whose intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: uint8x16_t, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// Converts four f16 values to floats.
#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags));
    }
    floats
}

#[inline(always)]
fn from_shorts(x: int16x8_t) -> Neon {
    Neon(unsafe { [vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), vcvtq_f32_s32(vmovl_high_s16(x))] })
}

#[inline(always)]
fn narrow(values: Neon) -> uint8x8_t {
    let [low, high] = halves!(i => vmovn_s32(vcvtnq_s32_f32(values.0[i])));
    unsafe { vreinterpret_u8_s8(vmovn_s16(vcombine_s16(low, high))) }
}
