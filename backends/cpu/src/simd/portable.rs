//! Arrays in plain Rust, which the compiler vectorizes as far as the baseline allows.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::{Simd, Simd8};

#[derive(Clone, Copy)]
pub struct Portable<const N: usize>([f32; N]);

/// Builds an array lane by lane. The standard function of this name is not always inlined, and then
/// nothing vectorizes.
#[inline(always)]
fn from_fn<T: Copy, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut lanes = [lane(0); N];
    for (i, to) in lanes.iter_mut().enumerate() {
        *to = lane(i);
    }
    lanes
}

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
    type Simd8 = Portable<8>;

    #[inline(never)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn splat(value: f32) -> Self {
        Self([value; N])
    }

    #[inline]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: here and below, the caller vouches for a whole vector.
        Self(unsafe { from.cast::<[f32; N]>().read_unaligned() })
    }

    #[inline]
    unsafe fn read_f16(from: *const u8) -> Self {
        let halves = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        Self(from_fn(|i| widen(halves[i])))
    }

    #[inline]
    unsafe fn read_bf16(from: *const u8) -> Self {
        let halves = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        Self(halves.map(|half| f32::from_bits(u32::from(half) << 16)))
    }

    #[inline]
    unsafe fn write(self, to: *mut f32) {
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }

    #[inline]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        self.if_below(other, other, self)
    }

    #[inline]
    fn abs(self) -> Self {
        Self(self.0.map(f32::abs))
    }

    #[inline]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if self.0[i] < limit.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    #[inline]
    fn into_exponent(self) -> Self {
        Self(self.0.map(|x| f32::from_bits(x.to_bits() << 23)))
    }

    #[inline]
    fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    #[inline]
    fn highest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn splat_ints(bytes: u32) -> [u32; N] {
        [bytes; N]
    }

    #[inline]
    fn to_bits(self) -> [u32; N] {
        self.0.map(f32::to_bits)
    }

    #[inline]
    fn dot(_: u32, sums: [u32; N], weights: [[u32; N]; 2], x: [[u32; N]; 2]) -> [u32; N] {
        add_products(add_products(sums, weights[0], false, x[0]), weights[1], false, x[1])
    }

    #[inline]
    fn total(_: u32, sums: [u32; N]) -> Self {
        Self(sums.map(|sum| sum as i32 as f32))
    }
}

impl Simd8 for Portable<8> {
    #[inline]
    fn from_bits(bits: [u32; 8]) -> Self {
        Self(cast(bits))
    }

    #[inline]
    fn bytes(from: &[u8]) -> [u32; 8] {
        pod_read_unaligned(&from[..32])
    }

    #[inline]
    fn nibbles(from: &[u8]) -> [u32; 8] {
        let words: [u32; 4] = pod_read_unaligned(&from[..16]);
        from_fn(|i| (words[i % 4] >> (i / 4 * 4)) & 0x0f0f_0f0f)
    }

    #[inline]
    fn flags(from: &[u8]) -> [u32; 8] {
        let word: u32 = pod_read_unaligned(&from[..4]);
        // The product moves four neighbouring bits to a byte each.
        from_fn(|i| ((((word >> (4 * i)) & 15) * 0x0020_4081) & 0x0101_0101) * 255)
    }

    #[inline]
    fn look_up(table: [i8; 16], bytes: [u32; 8]) -> [u32; 8] {
        let bytes: [u8; 32] = cast(bytes);
        cast::<[i8; 32], _>(from_fn(|i| table[usize::from(bytes[i] & 15)]))
    }

    #[inline]
    fn field(bytes: [u32; 8], from: usize, count: usize, to: usize) -> [u32; 8] {
        bytes.map(|word| ((word >> from) & (((1 << count) - 1) * 0x0101_0101)) << to)
    }

    #[inline]
    fn xor(a: [u32; 8], b: [u32; 8]) -> [u32; 8] {
        from_fn(|i| a[i] ^ b[i])
    }

    #[inline]
    fn with_signs(sizes: [u32; 8], negative: [u32; 8], zero: u8) -> [u32; 8] {
        let zeros = u32::from_ne_bytes([zero; 4]);
        from_fn(|i| {
            let mask = ((negative[i] >> 7) & 0x0101_0101) * 255;
            zeros + (sizes[i] & !mask) - (sizes[i] & mask)
        })
    }

    #[inline]
    fn splat_f16(from: &[u8]) -> Self {
        Self::splat(widen(u16::from_le_bytes([from[0], from[1]])))
    }

    #[inline]
    fn from_bytes(unsigned: u64) -> Self {
        Self(unsigned.to_le_bytes().map(f32::from))
    }

    #[inline]
    fn from_pairs(from: &[u8]) -> [Self; 2] {
        [0, 1].map(|odd| Self(from_fn(|i| f32::from(from[2 * i + odd] as i8))))
    }

    #[inline]
    fn to_bytes(values: [Self; 4]) -> [u32; 8] {
        cast::<[i8; 32], _>(from_fn(|i| values[i / 8].0[i % 8] as i8))
    }

    #[inline]
    fn products(bits: u32, weights: [u32; 8], x: [u32; 8]) -> Self {
        Self::total(bits, add_products([0; 8], weights, bits == 8, x))
    }

    #[inline]
    fn spread(halves: [Self; 2], lane: usize) -> Self {
        Self(from_fn(|i| halves[i / 4].0[lane]))
    }

    #[inline]
    fn transpose(rows: [Self; 8]) -> [Self; 8] {
        from_fn(|i| Self(from_fn(|j| rows[j].0[i])))
    }
}

/// Adds the four products of bytes in each lane to `sums`. Even and odd bytes are widened in place,
/// which any vector unit does with shifts. A product of a byte and an activation fits in 16 bits.
#[inline(always)]
fn add_products<const N: usize>(
    mut sums: [u32; N],
    weights: [u32; N],
    signed: bool,
    x: [u32; N],
) -> [u32; N] {
    let (weights, x): (&[i16], &[i16]) = (cast_slice(&weights), cast_slice(&x));
    let mut products = [[[0_i16; 2]; N]; 2];
    for (products, shift) in products.iter_mut().zip([8, 0]) {
        for (i, product) in products.as_flattened_mut().iter_mut().enumerate() {
            let weight = (weights[i] << shift) >> 8;
            *product = (if signed { weight } else { weight & 255 }) * ((x[i] << shift) >> 8);
        }
    }
    for products in &products {
        for (sum, &pair) in sums.iter_mut().zip(products) {
            let pair: i32 = cast(pair);
            *sum = sum.wrapping_add_signed((pair >> 16) + ((pair << 16) >> 16));
        }
    }
    sums
}

/// Converts an f16 to a float, with no branch so that it vectorizes.
#[inline]
fn widen(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let rest = u32::from(half & 0x7fff) << 13;
    let magnitude = match half & 0x7c00 {
        0 => (f32::from(half & 0x3ff) / 16_777_216.0).to_bits(),
        0x7c00 => rest | 0x7f80_0000,
        _ => rest + ((127 - 15) << 23),
    };
    f32::from_bits(sign | magnitude)
}
