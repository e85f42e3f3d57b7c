//! The few vector operations that all kernels are written in.
//!
//! [`Simd`] is a vector of floats, with one type for each instruction set. [`Simd8`] adds the
//! operations on bytes that unpack quantized blocks.
//!
//! The methods look safe, yet run instructions that a CPU may lack. That is sound because code for
//! an instruction set is only reached through [`super::Isa`], which detects it first.
//!
//! An intrinsic is a single instruction only inside [`vectorized!`], so all that lies between the
//! two is `#[inline(always)]`, and uses loops rather than closures.

/// Implements the four arithmetic operators of a vector, given a function for each.
macro_rules! operators {
    ($type:ty, $apply:ident, $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        operators!($type, $apply, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    ($type:ty, $apply:ident, $($trait:ident $method:ident $function:expr),*) => {$(
        impl std::ops::$trait for $type {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                $apply!($function, self, other)
            }
        }
    )*};
}

/// Marks every function `#[inline(always)]`.
macro_rules! inlined {
    ($($function:item)*) => { $(#[inline(always)] $function)* };
}

/// Compiles a block with the instructions of a [`Simd`].
macro_rules! vectorized {
    ($simd:ty, $body:block) => {
        <$simd>::enable(
            #[inline(always)]
            move || $body,
        )
    };
}

pub(super) use vectorized;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
#[cfg(target_arch = "x86_64")]
pub(super) use {avx2::Avx2, avx2::keep_in_register, avx512::Avx512};

/// The vector in plain Rust. It is as wide as AVX-512, so that every machine tests the kernels at
/// that width too.
pub(super) type Scalar = portable::Portable<16>;

pub(super) const MAX_LANES: usize = 16;

/// Asks for a cache line ahead of its use.
#[inline(always)]
#[allow(unused_variables, reason = "not every architecture has an instruction for it")]
pub(super) fn prefetch(at: *const u8) {
    // SAFETY: every such CPU has the instruction, which is harmless at any address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(at.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) at, options(readonly, nostack));
    }
}

/// Returns where [`Simd8::join_bytes`] writes a byte's short. The middle quarters change places,
/// as they do in AVX2.
#[inline(always)]
pub(super) const fn joined_place(byte: usize) -> usize {
    byte / 8 % 2 * 16 + byte / 16 * 8 + byte % 8
}

/// A vector of floats, which also stands for its instruction set.
pub(super) trait Simd:
    Copy + 'static + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// Whether [`Self::dot`] takes 8-bit weights as signed. Narrower ones are never negative.
    const SIGNED_WEIGHTS: bool;
    /// Four bytes, or one sum, in each lane.
    type Ints: Copy;
    /// The vectors of 8 lanes that unpack blocks on the same CPU.
    type Simd8: Simd8;

    /// Runs `body` with this instruction set's target features. See [`vectorized!`].
    fn enable<R>(body: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;
    /// Reads a vector.
    ///
    /// # Safety
    /// For this and the other reads and writes: a whole vector is there, aligned or not.
    unsafe fn read(from: *const f32) -> Self;
    unsafe fn read_f16(from: *const u8) -> Self;
    unsafe fn read_bf16(from: *const u8) -> Self;
    unsafe fn write(self, to: *mut f32);
    /// Returns `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// Returns the larger value in each lane. Where either is NaN, the result may be either.
    fn max(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// Returns `then` where `self < limit`, and `otherwise` elsewhere, as where either is NaN.
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;
    /// Moves the low bits of each lane to where the exponent is.
    fn into_exponent(self) -> Self;
    fn sum(self) -> f32;
    fn highest(self) -> f32;

    fn splat_ints(bytes: u32) -> Self::Ints;
    fn to_bits(self) -> Self::Ints;
    /// Adds, in each lane, the products of 8 weights of `bits` bits with 8 activations in
    /// -127..=127. Sums start at zero, take at most 32 products, and are read by [`Self::total`].
    fn dot(bits: u32, sums: Self::Ints, weights: [Self::Ints; 2], x: [Self::Ints; 2])
    -> Self::Ints;
    /// Converts the sums of [`Self::dot`] to floats.
    fn total(bits: u32, sums: Self::Ints) -> Self;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Reads E4M3 floats. Put in the place of an f16's fields, theirs give a 256th of the value.
    #[inline(always)]
    unsafe fn read_f8(from: *const u8) -> Self {
        let mut halves = [0_u16; MAX_LANES];
        for (lane, half) in halves[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: the caller vouches for a whole vector.
            let byte = u16::from(unsafe { *from.add(lane) });
            // Only NaN carries into the exponent's top bit.
            let size = (byte & 127) | (((byte & 127) + 1) & 128);
            *half = ((byte & 128) << 8) | (size << 7);
        }
        // SAFETY: there is an f16 for each lane.
        unsafe { Self::read_f16(halves.as_ptr().cast()) * Self::splat(256.0) }
    }

    /// Loads a signed byte into each lane.
    #[inline(always)]
    fn load_bytes(from: &[u8]) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, &byte) in lanes.iter_mut().zip(&from[..Self::LANES]) {
            *lane = f32::from(byte as i8);
        }
        Self::load(&lanes)
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        // SAFETY: the slice has a whole vector.
        unsafe { Self::read(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: the slice has room for a whole vector.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr()) }
    }

    /// Loads less than a whole vector, with `filler` in the other lanes.
    #[inline(always)]
    fn load_part(from: &[f32], filler: f32) -> Self {
        let mut lanes = [filler; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        Self::load(&lanes)
    }

    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        lanes
    }
}

/// A vector of 8 lanes, whose [`Simd::Ints`] are the 32 bytes of a group of weights.
pub(super) trait Simd8: Simd {
    fn from_bits(bits: Self::Ints) -> Self;
    /// Loads the first 32 bytes.
    fn bytes(from: &[u8]) -> Self::Ints;
    /// Loads the low halves of the first 16 bytes, then their high halves.
    fn nibbles(from: &[u8]) -> Self::Ints;
    /// Expands the 32 bits of the first four bytes to a byte each, of all ones or all zeros.
    fn flags(from: &[u8]) -> Self::Ints;
    /// Returns the table's entry for each byte, which must be below 16.
    fn look_up(table: [i8; 16], bytes: Self::Ints) -> Self::Ints;
    /// Takes `count` bits from bit `from` of each byte, and moves them to bit `to`.
    fn field(bytes: Self::Ints, from: usize, count: usize, to: usize) -> Self::Ints;
    /// Returns the exclusive or. It also joins fields, which have no bits in common.
    fn xor(a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// Returns `zero` minus each size whose byte in `negative` has its top bit set, and `zero` plus
    /// each other size.
    fn with_signs(sizes: Self::Ints, negative: Self::Ints, zero: u8) -> Self::Ints;

    /// Loads the f16 in the first two bytes into every lane.
    fn splat_f16(from: &[u8]) -> Self;
    fn from_bytes(unsigned: u64) -> Self;
    /// Converts the first 16 signed bytes to two vectors: those at even places, and those at odd
    /// places.
    fn from_pairs(from: &[u8]) -> [Self; 2];
    /// Converts whole numbers in -127..=127 to signed bytes, in order.
    fn to_bytes(values: [Self; 4]) -> Self::Ints;

    /// Returns the sum of the four products in each lane. Weights of 8 bits are signed.
    fn products(bits: u32, weights: Self::Ints, x: Self::Ints) -> Self;
    /// Returns one lane of the first vector four times, then the same lane of the second.
    fn spread(halves: [Self; 2], lane: usize) -> Self;
    fn transpose(rows: [Self; 8]) -> [Self; 8];

    #[inline(always)]
    fn from_words(words: [u32; 8]) -> Self::Ints {
        Self::bytes(bytemuck::cast_slice(&words))
    }

    #[inline(always)]
    fn from_longs(longs: [u64; 4]) -> Self::Ints {
        Self::bytes(bytemuck::cast_slice(&longs))
    }

    /// Loads a word into each lane, from wherever it lies.
    #[inline(always)]
    fn gather(words: [&u32; 8]) -> Self::Ints {
        Self::from_words(words.map(|word| *word))
    }

    /// Looks up both halves of each pair, which have `bits` bits each. One load for two indices
    /// suits CPUs that start only two loads in a cycle.
    ///
    /// # Safety
    /// The halves are within the table.
    #[inline(always)]
    unsafe fn gather_pairs(table: &[u32], pairs: [u32; 8], bits: u32) -> [Self::Ints; 2] {
        let first = pairs.map(|pair| table[(pair % (1 << bits)) as usize]);
        let second = pairs.map(|pair| table[(pair >> bits) as usize]);
        [Self::from_words(first), Self::from_words(second)]
    }

    /// Joins each byte of `lows` and of `highs` into a short, and writes byte `i`'s to
    /// [`joined_place`]`(i)`.
    #[inline(always)]
    fn join_bytes(lows: Self::Ints, highs: Self::Ints, to: &mut [u16; 32]) {
        let [lows, highs]: [[u8; 32]; 2] = bytemuck::cast([lows, highs].map(Self::to_words));
        for (i, (&low, &high)) in lows.iter().zip(&highs).enumerate() {
            to[joined_place(i)] = u16::from_le_bytes([low, high]);
        }
    }

    /// Expands the 32 nibbles of the first 16 bytes to a byte each, in order.
    #[inline(always)]
    fn nibbles_in_order(from: &[u8]) -> Self::Ints {
        let bytes: [u8; 16] = bytemuck::pod_read_unaligned(&from[..16]);
        Self::bytes(bytes.map(|byte| [byte & 15, byte >> 4]).as_flattened())
    }

    /// Takes `count` bits of each word, from the bit that `from` has for its lane.
    #[inline(always)]
    fn lane_fields(words: Self::Ints, from: [u32; 8], count: usize) -> Self::Ints {
        let words = Self::to_words(words);
        Self::from_words(std::array::from_fn(|i| (words[i] >> from[i]) & ((1 << count) - 1)))
    }

    /// Expands the first four fields of seven bits in each word to a byte each.
    #[inline(always)]
    fn seven_bit_fields(words: Self::Ints) -> Self::Ints {
        let mut bytes = Self::splat_ints(0);
        for i in 0..4 {
            bytes = Self::xor(bytes, Self::word_field(words, 7 * i, 7, 8 * i));
        }
        bytes
    }

    /// Is [`Self::with_signs`] for the signs that [`Self::word_flags`] expands.
    #[inline(always)]
    fn with_word_signs(sizes: Self::Ints, words: Self::Ints, first: usize, zero: u8) -> Self::Ints {
        Self::with_signs(sizes, Self::word_flags(words, first), zero)
    }

    /// Spreads one byte of each word over the word's nibbles, as the bit of value 4 in each. The
    /// byte's first four bits go to the low nibbles.
    #[inline(always)]
    fn nibble_flags(words: Self::Ints, byte: usize) -> Self::Ints {
        let low = Self::field(Self::word_flags(words, 8 * byte), 0, 1, 2);
        Self::xor(low, Self::field(Self::word_flags(words, 8 * byte + 4), 0, 1, 6))
    }

    /// Loads the first 16 words as two vectors: those at even places, and those at odd places.
    #[inline(always)]
    fn word_pairs(from: &[u8]) -> [Self::Ints; 2] {
        let pairs: [[u32; 2]; 8] = bytemuck::pod_read_unaligned(&from[..64]);
        [Self::from_words(pairs.map(|x| x[0])), Self::from_words(pairs.map(|x| x[1]))]
    }

    /// Loads the first eight bytes, each as a word.
    #[inline(always)]
    fn widen_bytes(from: &[u8]) -> Self::Ints {
        Self::from_words(bytemuck::pod_read_unaligned::<[u8; 8]>(&from[..8]).map(u32::from))
    }

    /// Loads the first eight shorts, each as a word.
    #[inline(always)]
    fn widen_shorts(from: &[u8]) -> Self::Ints {
        Self::from_words(bytemuck::pod_read_unaligned::<[u16; 8]>(&from[..16]).map(u32::from))
    }

    /// Takes `count` bits from bit `from` of each word, and moves them to bit `to`.
    #[inline(always)]
    fn word_field(words: Self::Ints, from: usize, count: usize, to: usize) -> Self::Ints {
        Self::from_words(Self::to_words(words).map(|x| ((x >> from) & ((1 << count) - 1)) << to))
    }

    /// Expands bits as [`Self::flags`] does, for the four bits of each word that start at `first`,
    /// a multiple of 4.
    #[inline(always)]
    fn word_flags(words: Self::Ints, first: usize) -> Self::Ints {
        // The product moves four neighbouring bits to a byte each.
        let flags = |word: u32| ((((word >> first) & 15) * 0x0020_4081) & 0x0101_0101) * 255;
        Self::from_words(Self::to_words(words).map(flags))
    }

    #[inline(always)]
    fn to_words(words: Self::Ints) -> [u32; 8] {
        let mut lanes = [0.0; 8];
        Self::from_bits(words).store(&mut lanes);
        bytemuck::cast(lanes)
    }

    /// Expands the 32 fields of two bits in the first eight bytes to a byte each, in order.
    #[inline(always)]
    fn two_bit_fields(from: &[u8]) -> Self::Ints {
        let mut words = [0; 8];
        for (word, &byte) in words.iter_mut().zip(&from[..8]) {
            let halves = u32::from(byte) | (u32::from(byte) << 12);
            *word = (halves | (halves << 6)) & 0x0303_0303;
        }
        Self::from_words(words)
    }

    /// Expands four fields of seven bits to signs for [`Self::with_signs`]. The eighth sign of each
    /// is whatever makes the number of negative ones even.
    #[inline(always)]
    fn even_signs(fields: u32) -> Self::Ints {
        let mut signs = [0; 4];
        for (i, signs) in signs.iter_mut().enumerate() {
            let seven = (fields >> (7 * i)) as u8 & 127;
            *signs = seven | ((seven.count_ones() as u8) << 7);
        }
        Self::flags(&signs)
    }
}
