//! The codebooks as kernels read them: one buffer for the whole device.
//!
//! A constant array in a shader would instead be copied to each thread, or read one lane at a time.

use serde::Serialize;
use strata_core::DType;
use strata_core::codebook::Codebook;

/// The formats that have a codebook of their own, in the order of the buffer. IQ1_M uses that of
/// IQ1_S, and IQ4_XS that of IQ4_NL.
const OWNERS: [DType; 7] = {
    use DType::*;
    [IQ1_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL]
};
/// The values that IQ4's nibbles stand for.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The part of [`codebooks`] that is one format's codebook.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct CodebookRange {
    /// The index of its first word.
    start: usize,
    /// Its size in words.
    pub words: usize,
}

impl CodebookRange {
    /// Returns the range for a type, or `None` if it has no codebook.
    pub fn of(dtype: DType) -> Option<Self> {
        let owner = match dtype {
            DType::IQ1_M => DType::IQ1_S,
            DType::IQ4_XS => DType::IQ4_NL,
            _ => dtype,
        };
        let before = &OWNERS[..OWNERS.iter().position(|&other| other == owner)?];
        Some(Self { start: before.iter().map(|&dtype| words(dtype)).sum(), words: words(owner) })
    }
}

/// Returns the size in words of a format's codebook.
fn words(owner: DType) -> usize {
    let per_word = if owner == DType::IQ1_S { 8 } else { 4 };
    Codebook::of(owner).map_or(IQ4_LEVELS.len().pow(2), |x| x.entries() * x.width / per_word)
}

/// Returns the contents of [`crate::Binding::CODEBOOKS`].
///
/// A word is four weights. Where entries have eight, all the first halves come before all the
/// second, which spreads them over the banks of workgroup memory. IQ1 has both halves in one word,
/// as nibbles of 4 * (weight + 1). IQ4 has a word for each byte, with the level of its low nibble
/// in byte 0 and that of its high one in byte 1.
pub fn codebooks() -> Vec<u8> {
    let of_owner = |(owner, book): (DType, &'static Codebook)| {
        (0..4 * words(owner)).map(move |at| {
            let half = at / 4 / book.entries();
            let entry = at / 4 % book.entries();
            let weight = |half: usize| book.weight(entry, 4 * half + at % 4);
            match owner {
                DType::IQ1_S => 4 * (weight(0) + 1) as u8 + 64 * (weight(1) + 1) as u8,
                _ => weight(half) as u8,
            }
        })
    };
    let books = OWNERS.into_iter().filter_map(|owner| Some((owner, Codebook::of(owner)?)));
    let pairs = IQ4_LEVELS.map(|high| IQ4_LEVELS.map(|low| [low as u8, high as u8, 0, 0]));
    books.flat_map(of_owner).chain(pairs.into_iter().flatten().flatten()).collect()
}
