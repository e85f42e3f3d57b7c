//! The generations of Intel GPU, and what kernels may rely on in each.

use strata_shaders::{Dialect, Shader, Target, Tuning};

/// A group of Intel GPUs that run the same kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IntelGeneration {
    /// Arc A series (dg2), whose XMX units take subgroups of 8.
    Alchemist,
    /// Xe2 and Xe3: Arc B series, Lunar Lake and Panther Lake, whose XMX units take 16.
    Battlemage,
    /// Any other, with the subgroup size to ask for. It runs without XMX.
    Other(usize),
}

impl IntelGeneration {
    /// Returns the generation of a GPU. `version` is its architecture and release, such as 12.55.
    pub(super) fn of(version: [u32; 2], subgroups: &[u32]) -> Option<Self> {
        // The narrowest subgroup leaves each thread the most registers.
        let narrowest = subgroups.iter().filter(|size| [8, 16, 32].contains(size)).min()?;
        Some(match (version, *narrowest) {
            ([12, 55..=57], 8) => Self::Alchemist,
            ([20 | 30, _], 16) => Self::Battlemage,
            (_, size) => Self::Other(size as usize),
        })
    }

    fn subgroup(self) -> usize {
        match self {
            Self::Alchemist => 8,
            Self::Battlemage => 16,
            Self::Other(size) => size,
        }
    }

    /// Returns the dialect that its kernels are printed in.
    pub fn dialect(self) -> Dialect {
        Dialect::OpenCl { subgroup: self.subgroup() }
    }

    /// Returns what kernels may rely on, before the limits of one GPU are applied.
    pub fn target(self) -> Target {
        Target {
            subgroup: [self.subgroup(); 2],
            matrices: (!matches!(self, Self::Other(_))).then_some(16),
            warpgroups: false,
            // With the large register file, a core holds 64 subgroups.
            max_threads: (64 * self.subgroup()).min(1024),
            workgroup_bytes: if self == Self::Battlemage { 128 << 10 } else { 64 << 10 },
            max_bindings: 24,
            // Reads past 4 GiB have been reported wrong, whatever the driver will allocate.
            max_binding_bytes: u32::MAX as usize / 4096 * 4096,
            // Larger tiles spill registers. None of this has been timed on a GPU.
            tuning: Tuning {
                busy_threads: 1 << 15,
                matvec_threads: 256,
                gemm_teams: if self == Self::Battlemage { [4, 4] } else { [4, 2] },
                gemm_fragments: if self == Self::Battlemage { [2, 2] } else { [1, 2] },
                gemm_tiles: 64,
                gemm_double_buffer: self != Self::Battlemage,
                flash_teams: 8,
                flash_block: 16,
                flash_prefetch: false,
                ..Tuning::default()
            },
        }
    }

    /// Returns the compiler's options for a kernel.
    pub fn flags(self, shader: &Shader) -> &'static str {
        match shader.source.contains("coop_mat") {
            true => "-cl-std=CL3.0 -cl-intel-256-GRF-per-thread",
            false => "-cl-std=CL3.0",
        }
    }
}
