//! The generations of Intel GPU, and what kernels may rely on in each.

use strata_shaders::{Card, Dialect, Shader, Target};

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
        match self {
            Self::Alchemist => Card::A770.target(),
            Self::Battlemage => Card::B70.target(),
            Self::Other(size) => Target {
                subgroup: [size; 2],
                matrices: None,
                max_threads: (64 * size).min(1024),
                ..Card::A770.target()
            },
        }
    }

    /// Returns the compiler's options for a kernel.
    pub fn flags(self, shader: &Shader) -> &'static str {
        // These spill from the small register file. Local memory already limits attention to the
        // half of a core's threads that the large one leaves.
        let would_spill =
            self == Self::Battlemage && ["attention", "delta_chunks"].contains(&shader.name);
        match would_spill || shader.source.contains("coop_mat") {
            true => "-cl-std=CL3.0 -cl-intel-256-GRF-per-thread",
            false => "-cl-std=CL3.0",
        }
    }
}
