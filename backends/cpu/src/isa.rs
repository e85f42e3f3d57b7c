//! The instruction sets, and the choice among them at run time.

use std::fmt;
use std::str::FromStr;

use strata_core::{Error, Result};

use super::{TaskFn, run, simd};

const VARIABLE: &str = "STRATA_CPU_ISA";

/// An instruction set that the kernels are built for, from the least capable to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust, for any CPU.
    Scalar,
    /// NEON with the dot product extension.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with BW, DQ, VL and VNNI.
    Avx512,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Scalar, Self::Neon, Self::Avx2, Self::Avx512];

    /// Returns the instruction sets that this CPU has, the most capable last.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.detected().is_some()).collect()
    }

    /// Returns the name as `STRATA_CPU_ISA` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// Returns the most capable instruction set that is available and within `cap`. Without a cap,
    /// `STRATA_CPU_ISA` may give one.
    pub(super) fn choose(cap: Option<Self>) -> Result<Self> {
        let named = std::env::var_os(VARIABLE).filter(|name| cap.is_none() && !name.is_empty());
        let named = named.map(|name| name.to_string_lossy().parse()).transpose();
        let cap = cap.or(named.map_err(|error| Error::Input(format!("{VARIABLE}: {error}")))?);
        let allowed = Self::available().into_iter().filter(|&isa| cap.is_none_or(|cap| isa <= cap));
        Ok(allowed.max().unwrap_or(Self::Scalar))
    }

    pub(super) fn entry(self) -> TaskFn {
        self.detected().unwrap_or(run::<simd::Scalar>)
    }

    /// Returns the code for this instruction set, if the CPU has it. This is the only way to that
    /// code, which is what makes its intrinsics sound.
    fn detected(self) -> Option<TaskFn> {
        match self {
            Self::Scalar => Some(run::<simd::Scalar>),
            #[cfg(target_arch = "aarch64")]
            Self::Neon if simd::Neon::is_detected() => Some(run::<simd::Neon>),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if simd::Avx2::is_detected() => Some(run::<simd::Avx2>),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if simd::Avx512::is_detected() => Some(run::<simd::Avx512>),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Input(format!("unknown instruction set \"{name}\"; use one of: {known}"))
        })
    }
}
