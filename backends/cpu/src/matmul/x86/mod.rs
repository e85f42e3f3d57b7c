//! Dot products that are written for one instruction set, where that is much faster than the
//! portable code.

mod iq2_xs;
mod iq3_xxs;
mod vbmi;

use std::any::TypeId;

use strata_core::DType;

use super::super_blocks;
use super::{Dots, codebooks, formats};
use crate::simd::{Avx2, Avx512, Simd};
use vbmi::Vbmi;

/// Returns the dot products for a weight type, if there are special ones for `S` on this CPU.
pub(super) fn dots<S: Simd>(dtype: DType) -> Option<Dots> {
    let has_avx2 = TypeId::of::<S::Simd8>() == TypeId::of::<Avx2>();
    let has_vbmi = TypeId::of::<S>() == TypeId::of::<Avx512>() && vbmi::is_detected();
    Some(match dtype {
        DType::Q2_0 if has_vbmi => super_blocks::dots::<Vbmi<formats::Q2_0>>,
        DType::IQ4_NL if has_vbmi => super_blocks::dots::<Vbmi<formats::Iq4Nl>>,
        DType::IQ3_XXS if has_vbmi => super_blocks::dots::<Vbmi<codebooks::Iq3Xxs>>,
        DType::IQ3_S if has_vbmi => super_blocks::dots::<Vbmi<codebooks::Iq3S>>,
        DType::IQ2_XS if has_vbmi => super_blocks::dots::<Vbmi<codebooks::Iq2Xs>>,
        DType::IQ2_XS if has_avx2 => super_blocks::dots::<iq2_xs::Iq2XsDots>,
        DType::IQ3_XXS if has_avx2 => super_blocks::dots::<iq3_xxs::Iq3XxsDots>,
        _ => return None,
    })
}
