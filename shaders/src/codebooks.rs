//! The codebooks as kernels read them: one buffer for the whole device.
//!
//! An array in a shader would be copied to each thread, or read one lane at a time.

use serde::Serialize;
use strata_core::DType;
use strata_core::codebook::Codebook;

/// IQ1_M shares the first one's.
const OWNERS: [DType; 6] =
    [DType::IQ1_S, DType::IQ2_XXS, DType::IQ2_XS, DType::IQ2_S, DType::IQ3_XXS, DType::IQ3_S];

/// Where a format's codebook lies in [`codebooks`], in words.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Place {
    start: usize,
    pub words: usize,
}

impl Place {
    pub fn of(dtype: DType) -> Option<Self> {
        let owner = if dtype == DType::IQ1_M { DType::IQ1_S } else { dtype };
        let before = &OWNERS[..OWNERS.iter().position(|&other| other == owner)?];
        Some(Self { start: before.iter().map(|&dtype| words(dtype)).sum(), words: words(owner) })
    }
}

fn words(owner: DType) -> usize {
    let per_word = if owner == DType::IQ1_S { 8 } else { 4 };
    Codebook::of(owner).map_or(0, |book| book.entries() * book.width / per_word)
}

/// The contents of [`crate::Binding::CODEBOOKS`].
///
/// A word is four weights. Where entries have eight, all the first halves come before all the
/// second, which spreads them over the banks of workgroup memory. IQ1 has both halves in one word,
/// as nibbles of 4 * (weight + 1).
pub fn codebooks() -> Vec<u8> {
    let of_owner = |(owner, book): (DType, &'static Codebook)| {
        (0..4 * words(owner)).map(move |at| {
            let (half, entry) = (at / 4 / book.entries(), at / 4 % book.entries());
            let weight = |half: usize| book.weight(entry, 4 * half + at % 4);
            match owner {
                DType::IQ1_S => 4 * (weight(0) + 1) as u8 + 64 * (weight(1) + 1) as u8,
                _ => weight(half) as u8,
            }
        })
    };
    let books = OWNERS.into_iter().filter_map(|owner| Some((owner, Codebook::of(owner)?)));
    books.flat_map(of_owner).collect()
}
