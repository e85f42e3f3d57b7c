//! The generations of GPU that have kernels and tile sizes of their own.

use std::str::FromStr;

use strata_core::{Error, Result};

use crate::codegen::Dialect;
use crate::target::{Target, Tuning};

/// A generation of GPUs, named after one card or compiler target of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Card {
    /// AMD's RDNA 2, such as the RX 6900 XT. It has no matrix units.
    Gfx1030,
    /// AMD's RDNA 3, such as the RX 7900 XTX and Strix Halo.
    Gfx1100,
    /// AMD's RDNA 4, such as the RX 9070.
    Gfx1201,
    /// AMD's CDNA, such as the MI300.
    Gfx942,
    /// Intel's Alchemist, the Arc A series.
    A770,
    /// Intel's Xe2 and Xe3: the Arc B series, Lunar Lake and Panther Lake.
    B70,
    /// NVIDIA's Ampere and later without Hopper's instructions, such as any GeForce since 2020.
    Sm86,
    /// Apple's M1 and later.
    Metal,
}

impl Card {
    pub const ALL: &[Self] = &[
        Self::Gfx1030,
        Self::Gfx1100,
        Self::Gfx1201,
        Self::Gfx942,
        Self::A770,
        Self::B70,
        Self::Sm86,
        Self::Metal,
    ];

    /// Returns the name as `kernels_for` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gfx1030 => "gfx1030",
            Self::Gfx1100 => "gfx1100",
            Self::Gfx1201 => "gfx1201",
            Self::Gfx942 => "gfx942",
            Self::A770 => "a770",
            Self::B70 => "b70",
            Self::Sm86 => "sm86",
            Self::Metal => "metal",
        }
    }

    /// Returns the dialect of C that its native backend compiles, if it has such a backend.
    pub fn dialect(self) -> Option<Dialect> {
        match self {
            Self::Gfx1030 | Self::Gfx1100 | Self::Gfx1201 | Self::Gfx942 => Some(Dialect::Hip),
            Self::A770 | Self::B70 => Some(Dialect::OpenCl { subgroup: self.subgroup() }),
            Self::Sm86 => Some(Dialect::Cuda),
            Self::Metal => None,
        }
    }

    fn subgroup(self) -> usize {
        match self {
            Self::A770 => 8,
            Self::B70 => 16,
            Self::Gfx942 => 64,
            _ => 32,
        }
    }

    /// Returns what kernels may rely on, on its native backend if it has one.
    pub fn target(self) -> Target {
        Target {
            subgroup: [self.subgroup(); 2],
            matrices: match self {
                Self::Gfx1030 => None,
                Self::Metal => Some(8),
                _ => Some(16),
            },
            warpgroups: false,
            // With the large register file, an Intel core holds 64 subgroups.
            max_threads: (64 * self.subgroup()).min(1024),
            workgroup_bytes: match self {
                Self::Metal => 32 << 10,
                Self::Sm86 => 96 << 10,
                Self::B70 => 128 << 10,
                _ => 64 << 10,
            },
            max_bindings: 24,
            max_binding_bytes: match self {
                // Reads past 4 GiB have been reported wrong, whatever the driver will allocate.
                Self::A770 | Self::B70 => u32::MAX as usize / 4096 * 4096,
                _ => u32::MAX as usize / 16 * 16,
            },
            tuning: Tuning { ptx: self == Self::Sm86, ..self.tuning() },
        }
    }

    /// Returns its tile sizes. Only NVIDIA's are timed on the card. The others are the largest that
    /// the vendor's compiler builds without spilling registers.
    pub fn tuning(self) -> Tuning {
        let intel = Tuning {
            busy_threads: 1 << 15,
            matvec_threads: 256,
            gemm_thread_tile: [16, 2],
            sgemm_rows: 4,
            split_tiles: 64,
            fragment_order: true,
            flash_depth: 64,
            flash_thread_tile: [4, 4],
            flash_block: 16,
            flash_prefetch: false,
            delta_lines: 8,
            ..Tuning::default()
        };
        match self {
            // Its operands take twice the registers.
            Self::Gfx1100 => Tuning {
                gemm_teams: [4, 2],
                gemm_fragments: [2, 4],
                flash_depth: 64,
                ..Tuning::default()
            },
            Self::Gfx1201 => {
                Tuning { gemm_teams: [4, 2], gemm_fragments: [2, 4], ..Tuning::default() }
            }
            Self::A770 => Tuning {
                gemm_teams: [4, 2],
                gemm_fragments: [1, 2],
                flash_depth: 32,
                attention_heads: 1,
                ..intel
            },
            Self::B70 => Tuning {
                gemm_teams: [4, 4],
                gemm_fragments: [2, 2],
                gemm_double_buffer: false,
                ..intel
            },
            Self::Sm86 => Tuning { delta_columns: 4, ..Tuning::default() },
            // Its matrices are a quarter of the size.
            Self::Metal => Tuning { gemm_teams: [4, 2], flash_block: 32, ..Tuning::default() },
            _ => Tuning::default(),
        }
    }

    /// Returns this card's target as far as `device` can run it. The sizes of subgroups and
    /// matrices stay the device's, and so does what it takes to keep the device busy.
    pub fn target_on(self, device: &Target) -> Target {
        let card = self.target();
        let Tuning { cores, busy_threads, gemm_tiles, split_tiles, constant_rows, .. } =
            device.tuning;
        Target {
            matrices: card.matrices.and(device.matrices),
            warpgroups: false,
            max_threads: card.max_threads.min(device.max_threads),
            workgroup_bytes: card.workgroup_bytes.min(device.workgroup_bytes),
            tuning: Tuning {
                cores,
                busy_threads,
                gemm_tiles,
                split_tiles,
                constant_rows,
                ptx: card.tuning.ptx && device.tuning.ptx,
                ..card.tuning
            },
            ..device.clone()
        }
    }
}

impl FromStr for Card {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|card| card.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names = Vec::from_iter(Self::ALL.iter().map(|card| card.name())).join(", ");
                Error::Input(format!(
                    "there are no kernels for the card `{name}`; use one of {names}"
                ))
            },
        )
    }
}
