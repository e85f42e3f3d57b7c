//! The choice between CUDA and HIP.

use strata_core::Error;
use strata_shaders::Dialect;

use crate::Backend;

/// The maker of a GPU, which decides between HIP and CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Nvidia,
}

impl Vendor {
    /// Returns the dialect of C++ that this vendor's compiler takes.
    pub fn dialect(self) -> Dialect {
        if self == Self::Amd { Dialect::Hip } else { Dialect::Cuda }
    }

    pub(super) fn backend(self) -> Backend {
        if self == Self::Amd { Backend::Hip } else { Backend::Cuda }
    }

    pub(super) fn unavailable(self, reason: String) -> Error {
        self.backend().unavailable(&reason)
    }

    pub(super) fn no_gpu(self) -> Error {
        self.backend().unavailable(match self {
            Self::Amd => "ROCm finds no device; check that this user may open /dev/kfd",
            Self::Nvidia => "the driver finds no device; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        })
    }
}
