//! How the codebook formats and Q2_0 unpack with a group in each lane. The quants are those of
//! [`super::codebooks`], in the order that [`super::transposed`] wants.

// Indices keep the fields of a block side by side.
#![allow(clippy::needless_range_loop)]

use strata_core::codebook::{self, Codebook};

use super::codebooks::{
    self, IQ2_LEVELS, Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, level, short,
};
use super::formats::{BlockFormat, Q2_0, Scales};
use super::transposed::{Transposed, WordLines};
use crate::simd::{Simd8, joined_place};

/// The IQ1 codebook. The second half is for IQ1_M's entries whose delta is negative, and for all of
/// IQ1_S's.
static IQ1: [u32; 4096] = {
    let down = nibbles::<2048>(&codebook::IQ1, &[-1, 0, 1]);
    let mut table = [0; 4096];
    let mut i = 0;
    while i < 2048 {
        table[i] = 4 * down[i] + 0x1111_1111;
        table[2048 + i] = 4 * down[i];
        i += 1;
    }
    table
};
static IQ2_XXS: [u32; 256] = nibbles(&codebook::IQ2_XXS, IQ2_LEVELS);
static IQ2_XS: [u32; 512] = nibbles(&codebook::IQ2_XS, IQ2_LEVELS);
static IQ2_S: [u32; 1024] = nibbles(&codebook::IQ2_S, IQ2_LEVELS);

/// Returns which of the three levels each weight of a codebook has. An entry's first four weights
/// are in low nibbles, and the others in high ones.
const fn nibbles<const LEN: usize>(book: &Codebook, levels: &[i8]) -> [u32; LEN] {
    let mut table = [0; LEN];
    let mut i = 0;
    while i < 8 * LEN {
        let level = level(book, levels, i / 8, i % 8);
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

/// Returns the indices as shorts, 32 at a time.
#[inline(always)]
fn shorts_mut(indices: &mut WordLines) -> &mut [[u16; 32]] {
    bytemuck::cast_slice_mut(indices)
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

/// Adds an eighth sign to the seven in each byte, which makes the number of negative ones even.
#[inline(always)]
fn even_signs<N: Simd8>(sevens: N::Ints) -> N::Ints {
    const ODD: i8 = i8::MIN;
    let folded = N::xor(N::field(sevens, 0, 4, 0), N::field(sevens, 4, 4, 0));
    let parities = [0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0];
    N::xor(sevens, N::look_up(parities, folded))
}

#[inline(always)]
fn iq1_quants<N: Simd8>(entries: N::Ints) -> [N::Ints; 2] {
    [N::field(entries, 0, 4, 0), N::field(entries, 4, 4, 0)]
}

/// Returns the quants of IQ2 entries. A negative weight reads the table four places on.
#[inline(always)]
fn iq2_quants<N: Simd8>(entries: N::Ints, signs: N::Ints, quarter: usize) -> [N::Ints; 2] {
    let levels = [51, 68, 86, 0, 35, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let signed = N::xor(entries, N::nibble_flags(signs, quarter));
    [N::look_up(levels, N::field(signed, 0, 4, 0)), N::look_up(levels, N::field(signed, 4, 4, 0))]
}

#[inline(always)]
fn iq3_quants<N: Simd8>(
    [first, second]: [N::Ints; 2],
    signs: N::Ints,
    quarter: usize,
    zero: u8,
) -> [N::Ints; 2] {
    [
        N::with_word_signs(first, signs, 8 * quarter, zero),
        N::with_word_signs(second, signs, 8 * quarter + 4, zero),
    ]
}

// SAFETY, for each unchecked lookup below: the indices have as many bits as their table has.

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
        N::join_bytes(
            N::bytes(block),
            N::nibbles_in_order(&block[32..]),
            &mut shorts_mut(indices)[0],
        );
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        _: &[u8],
        indices: &WordLines,
        _: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        let mut own = [0; 8];
        for group in 0..8 {
            own[group] =
                bytemuck::cast_slice::<_, u16>(indices)[joined_place(4 * group + i)].into();
        }
        iq1_quants::<N>(unsafe { by_indices::<N>(&IQ1, &own) })
    }
}

impl Transposed for Iq2Xxs {
    #[inline(always)]
    fn signs<N: Simd8>(block: &[u8]) -> N::Ints {
        even_signs::<N>(N::seven_bit_fields(N::word_pairs(&block[2..])[1]))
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
        let first = N::xor(N::word_field(first, 9, 7, 0), N::word_field(first, 25, 7, 8));
        let second = N::xor(N::word_field(second, 9, 7, 16), N::word_field(second, 25, 7, 24));
        even_signs::<N>(N::xor(first, second))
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
        even_signs::<N>(N::seven_bit_fields(N::bytes(&block[66..])))
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(
        block: &[u8],
        _: &WordLines,
        signs: N::Ints,
        i: usize,
    ) -> [N::Ints; 2] {
        let mut pairs = [0; 8];
        for group in 0..8 {
            pairs[group] = short(block, 2 + 8 * group + 2 * i) as u32;
        }
        let sizes = unsafe { N::gather_pairs(&codebooks::IQ3_XXS, pairs, 8) };
        iq3_quants::<N>(sizes, signs, i, 31)
    }
}

impl Transposed for Iq3S {
    #[inline(always)]
    fn indices<N: Simd8>(block: &[u8], indices: &mut WordLines) {
        for half in 0..2 {
            let tops = N::field(N::flags(&block[66 + 4 * half..]), 0, 1, 0);
            N::join_bytes(N::bytes(&block[2 + 32 * half..]), tops, &mut shorts_mut(indices)[half]);
        }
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
        let mut pairs = [0; 8];
        for group in 0..8 {
            let place = group / 4 * 32 + joined_place(group % 4 * 8 + 2 * i);
            pairs[group] = indices.as_flattened()[place / 2];
        }
        let sizes = unsafe { N::gather_pairs(&codebooks::IQ3_S, pairs, 16) };
        iq3_quants::<N>(sizes, signs, i, 15)
    }
}

impl Transposed for Q2_0 {
    const BY_FIELDS: bool = true;

    #[inline(always)]
    fn lane_scales<N: Simd8>(blocks: &[u8]) -> Scales<N> {
        let mut halves = [0_u16; 8];
        for group in 0..8 {
            halves[group] = short(blocks, group / 2 * Self::BYTES) as u16;
        }
        // SAFETY: there is an f16 for each lane.
        let scales = unsafe { N::read_f16(halves.as_ptr().cast()) };
        Scales::whole(scales, N::zero() - scales)
    }

    #[inline(always)]
    fn indices<N: Simd8>(blocks: &[u8], lines: &mut WordLines) {
        let mut quants = [[0; 16]; 4];
        for block in 0..4 {
            quants[block].copy_from_slice(&blocks[block * Self::BYTES + 2..][..16]);
        }
        let words = N::word_pairs(quants.as_flattened());
        for half in 0..2 {
            N::from_bits(words[half]).store(bytemuck::cast_slice_mut(&mut lines[half]));
        }
    }

    #[inline(always)]
    unsafe fn quarter<N: Simd8>(_: &[u8], lines: &WordLines, _: N::Ints, i: usize) -> [N::Ints; 2] {
        let words = N::bytes(bytemuck::cast_slice(&lines[i / 2]));
        [N::field(words, i % 2 * 4, 2, 0), N::field(words, i % 2 * 4 + 2, 2, 0)]
    }
}
