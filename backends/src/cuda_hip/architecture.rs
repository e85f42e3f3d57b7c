//! The NVIDIA and AMD architectures, and what kernels may rely on in each.

use strata_core::{Error, Result};
use strata_shaders::{Card, Target};

use super::vendor::Vendor;

/// Families of AMD targets, with the first ROCm that compiles them. hiprtc crashes on a name that
/// it does not know, so no other reaches it.
const AMD: [(&str, [u32; 2]); 6] = [
    ("gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036", [6, 0]),
    ("gfx1100 gfx1101 gfx1102 gfx1103", [6, 0]),
    ("gfx1150 gfx1151", [6, 2]),
    ("gfx1200 gfx1201", [6, 3]),
    ("gfx90a gfx942", [6, 0]),
    ("gfx950", [7, 0]),
];

/// A compiler's target, such as `gfx1100` or `sm_90`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GpuArchitecture {
    pub(super) name: String,
    family: GpuFamily,
}

/// A family of architectures that run the same kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum GpuFamily {
    Rdna2,
    Rdna3,
    Rdna4,
    Cdna,
    /// An NVIDIA GPU, with its compute capability times ten.
    Nvidia(u32),
}

impl GpuArchitecture {
    /// Reads a name such as `sm_90`, and refuses one that has no native kernels.
    pub fn parse(name: &str) -> Result<Self> {
        let family = match name.strip_prefix("sm_").and_then(|number| number.parse().ok()) {
            Some(capability @ 75..) => GpuFamily::Nvidia(capability),
            None if first_rocm(name).is_some() => match &name[3..5] {
                "10" => GpuFamily::Rdna2,
                "11" => GpuFamily::Rdna3,
                "12" => GpuFamily::Rdna4,
                _ => GpuFamily::Cdna,
            },
            _ => {
                return Err(Error::Unsupported(format!(
                    "there are no native kernels for {name}, only for NVIDIA sm_75 and later and \
                     AMD RDNA 2 to 4, MI200 and MI300; use --backend wgpu"
                )));
            }
        };
        Ok(Self { name: name.into(), family })
    }

    pub fn vendor(&self) -> Vendor {
        if let GpuFamily::Nvidia(_) = self.family { Vendor::Nvidia } else { Vendor::Amd }
    }

    /// Returns what kernels may rely on in this architecture.
    pub fn target(&self) -> Target {
        let nvidia = Card::Sm86.target();
        match self.family {
            GpuFamily::Rdna2 => Card::Gfx1030.target(),
            GpuFamily::Rdna3 => Card::Gfx1100.target(),
            GpuFamily::Rdna4 => Card::Gfx1201.target(),
            GpuFamily::Cdna => Card::Gfx942.target(),
            GpuFamily::Nvidia(..80) => Target { workgroup_bytes: 64 << 10, ..nvidia },
            GpuFamily::Nvidia(capability) => Target { warpgroups: capability == 90, ..nvidia },
        }
    }

    /// Returns the name to give NVRTC. Warpgroup instructions need the form that ends in `a`, which
    /// no later GPU runs.
    pub(super) fn nvrtc_name(&self) -> String {
        self.name.clone() + if self.target().warpgroups { "a" } else { "" }
    }

    /// Returns whether a kernel may start before the one ahead of it has ended, which CUDA calls
    /// programmatic dependent launch.
    pub(super) fn overlaps_kernels(&self) -> bool {
        matches!(self.family, GpuFamily::Nvidia(90..))
    }

    /// Checks that this version of ROCm can compile for the architecture. Any CUDA version passes.
    pub(super) fn check_runtime(&self, version: [u32; 2]) -> Result<()> {
        match first_rocm(&self.name) {
            Some([major, minor]) if version < [major, minor] => Err(Error::Unsupported(format!(
                "{} needs ROCm {major}.{minor} or later, not {}.{}; upgrade it",
                self.name, version[0], version[1]
            ))),
            _ => Ok(()),
        }
    }
}

fn first_rocm(name: &str) -> Option<[u32; 2]> {
    let family = AMD.iter().find(|(family, _)| family.split(' ').any(|known| known == name));
    family.map(|&(_, version)| version)
}
