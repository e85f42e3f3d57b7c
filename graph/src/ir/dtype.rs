//! Element types, including the quantized block formats.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// How a tensor's elements are stored. Computed values are `F32`, and ids are `U32`.
///
/// The quantized types are blocks of values that share their scales. Those of weights are GGUF's,
/// except for two that hold what only safetensors have.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    F32,
    F16,
    BF16,
    U32,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    Q2_0,
    F8_E4M3,
    NVFP4,
    /// For AWQ and GPTQ: an f16 scale, an f16 zero point, and 64 quants of 4 bits.
    Q4_Z,
    /// For FP8 with block scales: 128 E4M3 floats, then an f32 scale.
    F8_BLOCK,
    /// For a KV cache: 32 signed bytes, then a bf16 scale for each 16. A scale has only four
    /// significant bits, so that its multiples are exact in f16, as matrix units want them.
    Int8,
}

impl DType {
    /// Every type that a weight may have.
    pub const WEIGHTS: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
        Self::IQ1_S,
        Self::IQ1_M,
        Self::IQ2_XXS,
        Self::IQ2_XS,
        Self::IQ2_S,
        Self::IQ3_XXS,
        Self::IQ3_S,
        Self::Q2_0,
        Self::F8_E4M3,
        Self::NVFP4,
        Self::Q4_Z,
        Self::F8_BLOCK,
    ];

    /// Returns the name, the elements in a block, and the bytes in a block.
    const fn layout(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("f32", 1, 4),
            Self::F16 => ("f16", 1, 2),
            Self::BF16 => ("bf16", 1, 2),
            Self::U32 => ("u32", 1, 4),
            Self::Q4_0 => ("q4_0", 32, 18),
            Self::Q4_1 => ("q4_1", 32, 20),
            Self::Q5_0 => ("q5_0", 32, 22),
            Self::Q5_1 => ("q5_1", 32, 24),
            Self::Q8_0 => ("q8_0", 32, 34),
            Self::Q2_K => ("q2_k", 256, 84),
            Self::Q3_K => ("q3_k", 256, 110),
            Self::Q4_K => ("q4_k", 256, 144),
            Self::Q5_K => ("q5_k", 256, 176),
            Self::Q6_K => ("q6_k", 256, 210),
            Self::IQ4_NL => ("iq4_nl", 32, 18),
            Self::IQ4_XS => ("iq4_xs", 256, 136),
            Self::MXFP4 => ("mxfp4", 32, 17),
            Self::IQ1_S => ("iq1_s", 256, 50),
            Self::IQ1_M => ("iq1_m", 256, 56),
            Self::IQ2_XXS => ("iq2_xxs", 256, 66),
            Self::IQ2_XS => ("iq2_xs", 256, 74),
            Self::IQ2_S => ("iq2_s", 256, 82),
            Self::IQ3_XXS => ("iq3_xxs", 256, 98),
            Self::IQ3_S => ("iq3_s", 256, 110),
            Self::Q2_0 => ("q2_0", 64, 18),
            Self::F8_E4M3 => ("f8_e4m3", 1, 1),
            Self::NVFP4 => ("nvfp4", 64, 36),
            Self::Q4_Z => ("q4_z", 64, 36),
            Self::F8_BLOCK => ("f8_block", 128, 132),
            Self::Int8 => ("int8", 32, 36),
        }
    }

    pub const fn name(self) -> &'static str {
        self.layout().0
    }

    pub const fn block_len(self) -> usize {
        self.layout().1
    }

    pub const fn block_bytes(self) -> usize {
        self.layout().2
    }

    /// Returns whether the elements are scaled integers, which kernels may multiply as such.
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1 && !matches!(self, Self::F8_BLOCK)
    }

    /// Returns the size of `len` elements, which must be whole blocks.
    pub const fn bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut all = Self::WEIGHTS.iter().copied().chain([Self::U32, Self::Int8]);
        all.find(|dtype| dtype.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::Input(format!("unknown element type \"{name}\"")))
    }
}
