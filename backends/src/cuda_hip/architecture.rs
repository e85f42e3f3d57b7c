//! What each generation of card can do.

use strata_core::{Error, Result};
use strata_shaders::{Target, Tuning};

use super::Vendor;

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
pub struct Architecture {
    pub(super) name: String,
    generation: Generation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Generation {
    Rdna2,
    Rdna3,
    Rdna4,
    Cdna,
    /// With its compute capability, times ten.
    Nvidia(u32),
}

impl Architecture {
    pub fn parse(name: &str) -> Result<Self> {
        let generation = match name.strip_prefix("sm_").and_then(|number| number.parse().ok()) {
            Some(capability @ 75..) => Generation::Nvidia(capability),
            None if first_rocm(name).is_some() => match &name[3..5] {
                "10" => Generation::Rdna2,
                "11" => Generation::Rdna3,
                "12" => Generation::Rdna4,
                _ => Generation::Cdna,
            },
            _ => {
                return Err(Error::Unsupported(format!(
                    "there are no native kernels for {name}, only for NVIDIA sm_75 and later and \
                     AMD RDNA 2 to 4, MI200 and MI300; use --backend wgpu"
                )));
            }
        };
        Ok(Self { name: name.into(), generation })
    }

    pub fn vendor(&self) -> Vendor {
        if let Generation::Nvidia(_) = self.generation { Vendor::Nvidia } else { Vendor::Amd }
    }

    /// What its kernels may rely on.
    pub fn target(&self) -> Target {
        let lanes = if self.generation == Generation::Cdna { 64 } else { 32 };
        Target {
            subgroup: [lanes; 2],
            matrices: (self.generation != Generation::Rdna2).then_some(16),
            warpgroups: self.generation == Generation::Nvidia(90),
            max_threads: 1024,
            workgroup_bytes: match self.generation {
                Generation::Nvidia(80..) => 96 << 10,
                _ => 64 << 10,
            },
            max_bindings: 24,
            max_binding_bytes: u32::MAX as usize / 16 * 16,
            tuning: match self.generation {
                // Its operands take twice the registers, and a larger tile would spill.
                Generation::Rdna3 => Tuning { gemm_fragments: [2, 4], ..Tuning::default() },
                _ => Tuning::default(),
            },
        }
    }

    /// What NVRTC calls it. Warpgroup instructions need the form that no later card runs.
    pub(super) fn nvrtc_name(&self) -> String {
        self.name.clone() + if self.target().warpgroups { "a" } else { "" }
    }

    /// Whether a kernel may start before the one ahead of it has ended.
    pub(super) fn overlaps_kernels(&self) -> bool {
        matches!(self.generation, Generation::Nvidia(90..))
    }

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
