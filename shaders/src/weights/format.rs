//! The planes into which each block format is split.

use serde::Serialize;
use strata_core::{DType, Error, Result};

use super::codebooks::CodebookRange;
use crate::target::Target;

/// A type of weight as the templates see it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct DeviceFormat {
    /// The name of the type, such as `q4_k`, which ends the names of its WGSL functions.
    name: &'static str,
    /// Its template in `wgsl/formats`, whose first comment says what each plane holds.
    file: &'static str,
    /// The planes of a tile, in order.
    pub(super) planes: &'static [Plane],
    /// Whether it decodes to bytes and scales, rather than to floats.
    quantized: bool,
    /// Whether its decoded bytes are signed, and so need no shift.
    signed: bool,
    /// The decoded byte that stands for zero, or with a minimum, the middle of the bytes.
    centre: u8,
    /// Whether its shift is a number of its own, rather than `centre` times the scale.
    has_minimum: bool,
    /// Whether the two halves of a group have scales of their own.
    has_two_scales: bool,
    /// Its part of the device's codebooks, if it has one.
    pub codebook: Option<CodebookRange>,
}

/// An array that holds one field of a block format, such as its scales, for a tile of 8 rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Plane {
    /// The size of an entry in 32-bit words: 1 or 4.
    pub words: usize,
    /// The number of groups of 32 weights that one entry serves.
    pub groups: usize,
}

impl DeviceFormat {
    /// Returns the format of a type, or an error if no kernel reads that type.
    pub(super) fn of(dtype: DType, target: &Target) -> Result<Self> {
        const fn quad(groups: usize) -> Plane {
            Plane { words: 4, groups }
        }
        const fn word(groups: usize) -> Plane {
            Plane { words: 1, groups }
        }
        let (file, planes): (_, &[Plane]) = match dtype {
            DType::F32 => ("float.wgsl", const { &[quad(1); 8] }),
            DType::F16 | DType::BF16 => ("float.wgsl", const { &[quad(1); 4] }),
            DType::Q4_0 => ("q4_q5.wgsl", const { &[quad(1), word(2)] }),
            DType::Q4_1 => ("q4_q5.wgsl", const { &[quad(1), word(1)] }),
            DType::Q5_0 => ("q4_q5.wgsl", const { &[quad(1), word(2), word(1)] }),
            DType::Q5_1 => ("q4_q5.wgsl", const { &[quad(1), word(1), word(1)] }),
            DType::Q8_0 => ("q8_0.wgsl", const { &[quad(1), quad(1), word(2)] }),
            DType::Q2_K => ("q2_k.wgsl", const { &[quad(2), word(2), word(8)] }),
            DType::Q3_K => ("q3_k.wgsl", const { &[quad(2), word(1), word(2), word(16)] }),
            DType::Q4_K => ("q4_k_q5_k.wgsl", const { &[quad(1), quad(8)] }),
            DType::Q5_K => ("q4_k_q5_k.wgsl", const { &[quad(1), quad(8), word(1)] }),
            DType::Q6_K => ("q6_k.wgsl", const { &[quad(1), quad(2), word(2), word(16)] }),
            DType::IQ4_NL => ("iq4.wgsl", const { &[quad(1), word(2)] }),
            DType::IQ4_XS => ("iq4.wgsl", const { &[quad(1), word(8), word(8)] }),
            DType::MXFP4 => ("fp4.wgsl", const { &[quad(1), word(4)] }),
            DType::IQ1_S => ("iq1.wgsl", const { &[word(1), word(2), word(16)] }),
            DType::IQ1_M => ("iq1.wgsl", const { &[word(1), word(2), word(8), word(8)] }),
            DType::IQ2_XXS => ("iq2.wgsl", const { &[word(1), word(1), word(16)] }),
            DType::IQ2_XS => ("iq2.wgsl", const { &[word(1), word(1), word(16), word(4)] }),
            DType::IQ2_S => ("iq2.wgsl", const { &[word(1), word(1), word(16), word(2)] }),
            DType::IQ3_XXS => ("iq3.wgsl", const { &[quad(2), word(1), word(16)] }),
            DType::IQ3_S => ("iq3.wgsl", const { &[quad(2), word(1), word(16), word(4), word(8)] }),
            DType::Q2_0 => ("q2_0.wgsl", const { &[quad(2), word(4)] }),
            DType::F8_E4M3 => ("f8.wgsl", const { &[quad(1); 2] }),
            DType::NVFP4 => ("fp4.wgsl", const { &[quad(1), word(2)] }),
            DType::Q4_Z => ("q4_z.wgsl", const { &[quad(1), word(2)] }),
            DType::F8_BLOCK => ("f8.wgsl", const { &[quad(1), quad(1), word(4)] }),
            _ => return Err(Error::Unsupported(format!("no kernel reads {dtype} weights"))),
        };
        let signed = matches!(file, "q8_0.wgsl" | "iq2.wgsl" | "iq3.wgsl" | "iq4.wgsl");
        let quantized = dtype.is_quantized();
        let (centre, has_minimum, has_two_scales) = scaling(dtype);
        // With PTX, the 16 levels of IQ4 are looked up in registers.
        let has_levels_inline = target.tuning.ptx && file == "iq4.wgsl";
        Ok(Self {
            name: dtype.name(),
            file,
            planes,
            quantized,
            signed,
            centre,
            has_minimum,
            has_two_scales,
            codebook: CodebookRange::of(dtype).filter(|_| !has_levels_inline),
        })
    }
}

/// Returns a type's `centre`, `has_minimum` and `has_two_scales`, as its decode function has them.
fn scaling(dtype: DType) -> (u8, bool, bool) {
    use DType::*;
    let centre = match dtype {
        Q2_0 => 1,
        Q2_K => 2,
        Q3_K | IQ1_S | IQ1_M => 4,
        Q4_0 | Q4_1 | Q4_K | Q4_Z => 8,
        Q5_0 | Q5_1 | Q5_K | MXFP4 | NVFP4 => 16,
        Q6_K => 32,
        _ => 0,
    };
    let has_minimum = matches!(dtype, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K | Q4_Z | IQ1_S | IQ1_M);
    (centre, has_minimum, matches!(dtype, Q2_K | Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S | NVFP4))
}
