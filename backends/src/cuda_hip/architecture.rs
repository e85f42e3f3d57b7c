//! The NVIDIA and AMD architectures, and what kernels may rely on in each.

use std::path::Path;

use strata_core::{Error, Result};
use strata_shaders::{Card, Target, Tuning};

use super::comgr;
use super::vendor::Vendor;

/// Families of AMD targets, with the first ROCm that compiles them. For any other, ROCm is asked.
const AMD: [(&str, [u32; 2]); 6] = [
    ("gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036", [6, 0]),
    ("gfx1100 gfx1101 gfx1102 gfx1103", [6, 0]),
    ("gfx1150 gfx1151", [6, 2]),
    ("gfx1200 gfx1201", [6, 3]),
    ("gfx908 gfx90a gfx942", [6, 0]),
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
    /// Any other AMD GPU, with the threads in its wave. Its kernels use no special instruction.
    OtherAmd(usize),
    /// An NVIDIA GPU, with its compute capability times ten.
    Nvidia(u32),
}

impl GpuArchitecture {
    /// Reads a name such as `sm_90` or `sm90`, and refuses one that has no native kernels.
    pub fn parse(name: &str) -> Result<Self> {
        let number = name.strip_prefix("sm_").or(name.strip_prefix("sm"));
        let capability = number.and_then(|number| number.parse().ok());
        let nvidia = capability.filter(|&capability| capability >= 75).map(GpuFamily::Nvidia);
        let family = nvidia.or_else(|| amd_family(name)).ok_or_else(|| {
            Error::Unsupported(format!(
                "there are no native kernels for {name}, only for AMD's targets and for NVIDIA \
                 sm_75 and later; use --backend wgpu"
            ))
        })?;
        let name = capability.map_or_else(|| name.into(), |number| format!("sm_{number}"));
        Ok(Self { name, family })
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
            GpuFamily::OtherAmd(lanes) => Target { subgroup: [lanes; 2], ..Card::Gfx1030.target() },
            // Turing spills registers unless more subgroups share the GEMM's tile.
            GpuFamily::Nvidia(..80) => Target {
                workgroup_bytes: 64 << 10,
                tuning: Tuning { gemm_teams: [4, 2], gemm_fragments: [2, 4], ..nvidia.tuning },
                ..nvidia
            },
            GpuFamily::Nvidia(capability) => Target { warpgroups: capability == 90, ..nvidia },
        }
    }

    /// Returns the options for NVRTC or hiprtc.
    pub fn flags(&self) -> String {
        // Left to fuse multiplies and adds, a compiler would give each variant its own bits.
        let own = match self.vendor() {
            Vendor::Amd => format!(
                "--offload-arch={} -O3 -ffp-contract=off -fno-hip-fp32-correctly-rounded-divide-sqrt",
                self.name
            ),
            Vendor::Nvidia => format!("-arch={} --fmad=false --prec-div=false", self.nvrtc_name()),
        };
        let lacks_dots = matches!(self.family, GpuFamily::OtherAmd(_));
        own + " -std=c++17 -w" + if lacks_dots { " -DWGSL_NO_DOTS" } else { "" }
    }

    /// Returns the name to give NVRTC. Warpgroup instructions need the form that ends in `a`, which
    /// no later GPU runs.
    fn nvrtc_name(&self) -> String {
        self.name.clone() + if self.target().warpgroups { "a" } else { "" }
    }

    /// Returns whether a kernel may start before the one ahead of it has ended, which CUDA calls
    /// programmatic dependent launch.
    pub(super) fn overlaps_kernels(&self) -> bool {
        matches!(self.family, GpuFamily::Nvidia(90..))
    }

    /// Checks that this version of ROCm can compile for the architecture. Any CUDA version passes.
    pub(super) fn check_runtime(&self, version: [u32; 2], root: Option<&Path>) -> Result<()> {
        let name = &self.name;
        let installed = format!("{}.{}", version[0], version[1]);
        let problem = match first_rocm(name) {
            Some([major, minor]) if version < [major, minor] => {
                format!("{name} needs ROCm {major}.{minor} or later, not {installed}; upgrade it")
            }
            None if self.vendor() == Vendor::Amd => {
                match comgr::knows_target(name, version[0], root) {
                    Ok(true) => return Ok(()),
                    Ok(false) => {
                        format!("ROCm {installed} cannot compile for {name}; use --backend wgpu")
                    }
                    Err(why) => format!("ROCm may not know {name}, and {why}; use --backend wgpu"),
                }
            }
            _ => return Ok(()),
        };
        Err(Error::Unsupported(problem))
    }
}

/// Returns the family of a name such as `gfx1153`, whose digits are a generation and two more.
fn amd_family(name: &str) -> Option<GpuFamily> {
    let digits = name.strip_prefix("gfx").filter(|x| x.bytes().all(|x| x.is_ascii_hexdigit()))?;
    Some(match digits.as_bytes() {
        [b'1', b'0', b'3', _] => GpuFamily::Rdna2,
        [b'1', b'1', b'0' | b'5', _] => GpuFamily::Rdna3,
        [b'1', b'2', b'0', _] => GpuFamily::Rdna4,
        b"908" | b"90a" | [b'9', b'4' | b'5', _] => GpuFamily::Cdna,
        [_, _, _] => GpuFamily::OtherAmd(64),
        [_, _, _, _] => GpuFamily::OtherAmd(32),
        _ => return None,
    })
}

fn first_rocm(name: &str) -> Option<[u32; 2]> {
    let family = AMD.iter().find(|(family, _)| family.split(' ').any(|known| known == name));
    family.map(|&(_, version)| version)
}
