//! How each codebook format unpacks with a group in each lane. The quants are those of
//! [`super::codebooks`], in the order that [`super::transposed`] wants.

// Indices keep the fields of a block side by side.
#![allow(clippy::needless_range_loop)]

use strata_core::codebook::{self, Codebook};

use super::codebooks::{self, Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, short};
use super::transposed::{Transposed, WordLines};
use crate::simd::Simd8;

/// The IQ1 codebook. The second half is for IQ1_M's entries whose delta is negative, and for all of
/// IQ1_S's.
static IQ1: [u32; 4096] = {
    let down = nibbles::<2048>(&codebook::IQ1);
    let mut table = [0; 4096];
    let mut i = 0;
    while i < 2048 {
        table[i] = 4 * down[i] + 0x1111_1111;
        table[2048 + i] = 4 * down[i];
        i += 1;
    }
    table
};
static IQ2_XXS: [u32; 256] = nibbles(&codebook::IQ2_XXS);
static IQ2_XS: [u32; 512] = nibbles(&codebook::IQ2_XS);
static IQ2_S: [u32; 1024] = nibbles(&codebook::IQ2_S);

/// Returns which of the three levels each weight of a codebook has. An entry's first four weights
/// are in low nibbles, and the others in high ones.
const fn nibbles<const LEN: usize>(book: &Codebook) -> [u32; LEN] {
    let mut table = [0; LEN];
    let mut i = 0;
    while i < 8 * LEN {
        let level = match book.weight(i / 8, i % 8) {
            -1 | 8 => 0,
            0 | 25 => 1,
            _ => 2,
        };
        table[i / 8] |= level << (i % 4 * 8 + i % 8 / 4 * 4);
        i += 1;
    }
    table
}

/// Looks up an entry for each group, by a byte or a short that lies 8 bytes after the last group's.
#[inline(always)]
fn by_fields<N: Simd8, const LEN: usize>(table: &[u32; LEN], fields: &[u8]) -> N::Ints {
    let mut entries = [&table[0]; 8];
    for group in 0..8 {
        let index = if LEN == 256 { fields[8 * group].into() } else { short(fields, 8 * group) };
        entries[group] = &table[index % LEN];
    }
    N::gather(entries)
}

/// Looks up an entry for each group, by its index.
///
/// # Safety
/// The indices are within the table.
#[inline(always)]
unsafe fn by_indices<N: Simd8>(table: &[u32], indices: &[u32; 8]) -> N::Ints {
    let mut entries = [&table[0]; 8];
    for group in 0..8 {
        // SAFETY: the caller vouches for it.
        entries[group] = unsafe { table.get_unchecked(indices[group] as usize) };
    }
    N::gather(entries)
}

/// Writes four lines of indices. Each is a byte of `lows`, beneath `count` bits of `tops`. Those
/// start at bit `first`, and lie `count` bits apart.
#[inline(always)]
fn join<N: Simd8>(lows: N::Ints, tops: N::Ints, first: usize, count: usize, to: &mut [[u32; 8]]) {
    for line in 0..4 {
        let low = N::word_field(lows, 8 * line, 8, 0);
        let index = N::xor(low, N::word_field(tops, first + count * line, count, 8));
        N::from_bits(index).store(bytemuck::cast_slice_mut(&mut to[line]));
    }
}

/// Returns signs from four fields of seven bits, each given as its word and its first bit. The
/// eighth sign is whatever makes the number of negative ones even.
#[inline(always)]
fn even_signs<N: Simd8>(fields: [(N::Ints, usize); 4]) -> N::Ints {
    const ODD: i8 = i8::MIN;
    let mut sevens = N::splat_ints(0);
    for i in 0..4 {
        sevens = N::xor(sevens, N::word_field(fields[i].0, fields[i].1, 7, 8 * i));
    }
    let folded = N::xor(N::field(sevens, 0, 4, 0), N::field(sevens, 4, 4, 0));
    let parities = [0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0];
    N::xor(sevens, N::look_up(parities, folded))
}

#[inline(always)]
fn packed_even_signs<N: Simd8>(words: N::Ints) -> N::Ints {
    even_signs::<N>([(words, 0), (words, 7), (words, 14), (words, 21)])
}

#[inline(always)]
fn iq1_quants<N: Simd8>(entries: N::Ints) -> [N::Ints; 2] {
    [N::field(entries, 0, 4, 0), N::field(entries, 4, 4, 0)]
}

/// Returns the quants of IQ2 entries. A negative weight has its level's bits flipped, and so reads
/// the table from the end.
#[inline(always)]
fn iq2_quants<N: Simd8>(entries: N::Ints, signs: N::Ints, quarter: usize) -> [N::Ints; 2] {
    let levels = [51, 68, 86, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 18, 35];
    let mut quants = [entries, N::word_field(entries, 4, 28, 0)];
    for half in 0..2 {
        let signed = N::xor(quants[half], N::word_flags(signs, 8 * quarter + 4 * half));
        quants[half] = N::look_up(levels, N::field(signed, 0, 4, 0));
    }
    quants
}

#[inline(always)]
fn iq3_quants<N: Simd8>(
    [first, second]: [N::Ints; 2],
    signs: N::Ints,
    quarter: usize,
    zero: u8,
) -> [N::Ints; 2] {
    [
        N::with_signs(first, N::word_flags(signs, 8 * quarter), zero),
        N::with_signs(second, N::word_flags(signs, 8 * quarter + 4), zero),
    ]
}

// SAFETY, for each call of `by_indices` below: `join` made indices of as many bits as the table has.

impl Transposed for Iq1S {
    #[inline(always)]
    fn indices<N: Simd8>(block: &[u8], indices: &mut WordLines) {
        join::<N>(N::bytes(&block[2..]), N::widen_shorts(&block[34..]), 0, 3, indices);
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        _: &[u8],
        indices: &WordLines,
        _: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        iq1_quants::<N>(unsafe { by_indices::<N>(&IQ1[2048..], &indices[i]) })
    }
}

impl Transposed for Iq1M {
    #[inline(always)]
    fn indices<N: Simd8>(block: &[u8], indices: &mut WordLines) {
        join::<N>(N::bytes(block), N::widen_shorts(&block[32..]), 0, 4, indices);
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        _: &[u8],
        indices: &WordLines,
        _: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        iq1_quants::<N>(unsafe { by_indices::<N>(&IQ1, &indices[i]) })
    }
}

impl Transposed for Iq2Xxs {
    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        packed_even_signs::<N>(N::word_pairs(&block[2..])[1])
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        block: &[u8],
        _: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        iq2_quants::<N>(by_fields::<N, _>(&IQ2_XXS, &block[2 + i..]), signs, i)
    }
}

impl Transposed for Iq2Xs {
    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        let [first, second] = N::word_pairs(&block[2..]);
        even_signs::<N>([(first, 9), (first, 25), (second, 9), (second, 25)])
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        block: &[u8],
        _: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        iq2_quants::<N>(by_fields::<N, _>(&IQ2_XS, &block[2 + 2 * i..]), signs, i)
    }
}

impl Transposed for Iq2S {
    #[inline(always)]
    fn indices<N: Simd8>(block: &[u8], indices: &mut WordLines) {
        join::<N>(N::bytes(&block[2..]), N::widen_bytes(&block[66..]), 0, 2, indices);
    }

    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        N::bytes(&block[34..])
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        _: &[u8],
        indices: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        iq2_quants::<N>(unsafe { by_indices::<N>(&IQ2_S, &indices[i]) }, signs, i)
    }
}

impl Transposed for Iq3Xxs {
    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        packed_even_signs::<N>(N::bytes(&block[66..]))
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        block: &[u8],
        _: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        let first = by_fields::<N, _>(&codebooks::IQ3_XXS, &block[2 + 2 * i..]);
        let second = by_fields::<N, _>(&codebooks::IQ3_XXS, &block[3 + 2 * i..]);
        iq3_quants::<N>([first, second], signs, i, 31)
    }
}

impl Transposed for Iq3S {
    #[inline(always)]
    fn indices<N: Simd8>(block: &[u8], indices: &mut WordLines) {
        let [first, second] = N::word_pairs(&block[2..]);
        let tops = N::widen_bytes(&block[66..]);
        join::<N>(first, tops, 0, 1, indices);
        join::<N>(second, tops, 4, 1, &mut indices[4..]);
    }

    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        N::bytes(&block[74..])
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        _: &[u8],
        indices: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        let first = unsafe { by_indices::<N>(&codebooks::IQ3_S, &indices[2 * i]) };
        let second = unsafe { by_indices::<N>(&codebooks::IQ3_S, &indices[2 * i + 1]) };
        iq3_quants::<N>([first, second], signs, i, 15)
    }
}
