//! Arrays in plain Rust, which the compiler vectorizes as far as the baseline allows.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast, pod_read_unaligned};

use super::{Narrow, Simd};

#[derive(Clone, Copy)]
pub struct Portable<const N: usize>([f32; N]);

macro_rules! by_lane {
    ($function:expr, $a:expr, $b:expr) => {
        Self(from_fn(|i| $function($a.0[i], $b.0[i])))
    };
}

operators!(Portable<8>, by_lane, f32::add, f32::sub, f32::mul, f32::div);
operators!(Portable<16>, by_lane, f32::add, f32::sub, f32::mul, f32::div);

impl<const N: usize> Simd for Portable<N>
where
    Self: Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>,
{
    const LANES: usize = N;
    const SIGNED_WEIGHTS: bool = false;
    type Ints = [u32; N];
    type Narrow = Portable<8>;

    #[inline(never)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(value: f32) -> Self {
        Self([value; N])
    }

    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: here and below, the caller vouches for a whole vector.
        Self(unsafe { from.cast::<[f32; N]>().read_unaligned() })
    }

    unsafe fn read_f16(from: *const u8) -> Self {
        Self(unsafe { from.cast::<[u16; N]>().read_unaligned() }.map(widen))
    }

    unsafe fn read_bf16(from: *const u8) -> Self {
        let halves = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        Self(halves.map(|half| f32::from_bits(u32::from(half) << 16)))
    }

    unsafe fn write(self, to: *mut f32) {
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }

    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    fn max(self, other: Self) -> Self {
        self.if_below(other, other, self)
    }

    fn abs(self) -> Self {
        Self(self.0.map(f32::abs))
    }

    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if self.0[i] < limit.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    fn into_exponent(self) -> Self {
        Self(self.0.map(|x| f32::from_bits(x.to_bits() << 23)))
    }

    fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    fn highest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    fn splat_ints(bytes: u32) -> [u32; N] {
        [bytes; N]
    }

    fn to_bits(self) -> [u32; N] {
        self.0.map(f32::to_bits)
    }

    fn dot(_: u32, sums: [u32; N], weights: [[u32; N]; 2], x: [[u32; N]; 2]) -> [u32; N] {
        let four = |step: usize, i: usize| four_products(weights[step][i], false, x[step][i]);
        from_fn(|i| sums[i].wrapping_add_signed(four(0, i) + four(1, i)))
    }

    fn total(_: u32, sums: [u32; N]) -> Self {
        Self(sums.map(|sum| sum as i32 as f32))
    }
}

impl Narrow for Portable<8> {
    fn from_bits(bits: [u32; 8]) -> Self {
        Self(cast(bits))
    }

    fn bytes(from: &[u8]) -> [u32; 8] {
        pod_read_unaligned(&from[..32])
    }

    fn nibbles(from: &[u8]) -> [u32; 8] {
        let words: [u32; 4] = pod_read_unaligned(&from[..16]);
        from_fn(|i| (words[i % 4] >> (i / 4 * 4)) & 0x0f0f_0f0f)
    }

    fn field(bytes: [u32; 8], from: usize, count: usize, to: usize) -> [u32; 8] {
        bytes.map(|word| ((word >> from) & (((1 << count) - 1) * 0x0101_0101)) << to)
    }

    fn xor(a: [u32; 8], b: [u32; 8]) -> [u32; 8] {
        from_fn(|i| a[i] ^ b[i])
    }

    fn splat_f16(from: &[u8]) -> Self {
        Self::splat(widen(u16::from_le_bytes([from[0], from[1]])))
    }

    fn from_bytes(unsigned: u64) -> Self {
        Self(unsigned.to_le_bytes().map(f32::from))
    }

    fn from_pairs(from: &[u8]) -> [Self; 2] {
        [0, 1].map(|odd| Self(from_fn(|i| f32::from(from[2 * i + odd] as i8))))
    }

    fn to_bytes(values: [Self; 4]) -> [u32; 8] {
        cast::<[i8; 32], _>(from_fn(|i| values[i / 8].0[i % 8] as i8))
    }

    fn products(bits: u32, weights: [u32; 8], x: [u32; 8]) -> Self {
        Self(from_fn(|i| four_products(weights[i], bits == 8, x[i]) as f32))
    }

    fn spread(halves: [Self; 2], lane: usize) -> Self {
        Self(from_fn(|i| halves[i / 4].0[lane]))
    }

    fn transpose(rows: [Self; 8]) -> [Self; 8] {
        from_fn(|i| Self(from_fn(|j| rows[j].0[i])))
    }
}

#[inline]
fn four_products(weights: u32, signed: bool, x: u32) -> i32 {
    let byte = |word: u32, i: u32, signed: bool| match signed {
        true => i32::from((word >> (8 * i)) as i8),
        false => i32::from((word >> (8 * i)) as u8),
    };
    (0..4).map(|i| byte(weights, i, signed) * byte(x, i, true)).sum()
}

/// An f16 as a float, with no branch so that it vectorizes.
#[inline]
fn widen(half: u16) -> f32 {
    let (sign, rest) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff) << 13);
    let magnitude = match half & 0x7c00 {
        0 => (f32::from(half & 0x3ff) / 16_777_216.0).to_bits(),
        0x7c00 => rest | 0x7f80_0000,
        _ => rest + ((127 - 15) << 23),
    };
    f32::from_bits(sign | magnitude)
}
