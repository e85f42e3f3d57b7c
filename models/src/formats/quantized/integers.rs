//! Matrices of small integers from AWQ, GPTQ and compressed-tensors. Neighbouring weights of a row
//! form a group, and each weight is `scale * (quant - zero)` with its group's scale and zero point.

use half::f16;
use strata_core::{DType, Tensor};

use super::{check_whole_blocks, matrix_shape, scale_at, take_scales, unsupported};
use crate::error::Result;
use crate::formats::lazy;
use crate::formats::metadata::Metadata;
use crate::formats::weights::{Packed, Weights};

/// The quants that are repacked together. Every block format here has one such run or two.
const RUN: usize = 32;
/// The nibble of a word in which AWQ keeps each of eight rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How quants and zero points are packed into 32-bit words.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    /// Quants are `[columns, words of rows]`, and zero points `[groups, words of rows]`.
    Awq,
    /// Quants are `[words of columns, rows]`, and zero points `[groups, words of rows]`. The first
    /// version stores each zero point less 1.
    Gptq { is_first_version: bool },
    /// Quants are `[rows, words of columns]`, and any zero points `[words of rows, groups]`.
    CompressedTensors,
}

impl Packing {
    pub fn of_awq(keys: &Metadata) -> Result<Self> {
        keys.expect("bits", 4)?;
        for key in ["version", "format"] {
            if keys.get::<&str>(key)?.is_some_and(|layout| !layout.eq_ignore_ascii_case("gemm")) {
                return Err(keys.unsupported(key, &["gemm"]));
            }
        }
        Ok(Self::Awq)
    }

    pub fn of_gptq(keys: &Metadata) -> Result<Self> {
        keys.expect("is_marlin_format", false)?;
        let has_older_key = keys.get::<&str>("checkpoint_format")?.is_some();
        let key = if has_older_key { "checkpoint_format" } else { "format" };
        match keys.get(key)? {
            None | Some("gptq") => Ok(Self::Gptq { is_first_version: true }),
            Some("gptq_v2") => Ok(Self::Gptq { is_first_version: false }),
            Some(_) => Err(keys.unsupported(key, &["gptq", "gptq_v2"])),
        }
    }

    /// Returns the ends of the names of the quants, zero points, scales and group indices.
    fn names(self) -> [&'static str; 4] {
        match self {
            Self::CompressedTensors => {
                ["weight_packed", "weight_zero_point", "weight_scale", "weight_g_idx"]
            }
            _ => ["qweight", "qzeros", "scales", "g_idx"],
        }
    }
}

/// One matrix, as its file has it.
struct IntegerMatrix {
    packing: Packing,
    rows: usize,
    columns: usize,
    bits: usize,
    groups: usize,
    group_size: usize,
    quants: Packed,
    /// Without them, every zero point is the middle quant.
    zeros: Option<Packed>,
    scales: Tensor,
}

/// Replaces the tensors of `module` with its `weight`, in the smallest block format that holds
/// every quant and zero point. The file's group size is one of `group_sizes`, or a whole row.
pub(super) fn repack(
    weights: &mut Weights,
    module: &str,
    packing: Packing,
    group_sizes: &[usize],
) -> Result<()> {
    let names = packing.names().map(|ending| format!("{module}.{ending}"));
    let [name, _, _, indices_name] = &names;
    let matrix = IntegerMatrix::take(weights, module, &names, packing, group_sizes)?;
    if take_words(weights, indices_name).is_some_and(|indices| !matrix.is_in_order(&indices)) {
        let what = "act-order (`desc_act`, or `actorder = group`), whose groups are scattered,";
        return Err(unsupported(weights, indices_name, what));
    }
    let dtype = match matrix.bits {
        4 if matrix.zeros.is_some() && matrix.has_groups_of(DType::Q4_Z) => DType::Q4_Z,
        4 if matrix.is_symmetric() => DType::Q4_0,
        4 => DType::Q5_0,
        _ if matrix.is_symmetric() => DType::Q8_0,
        _ => return Err(unsupported(weights, name, "an 8-bit matrix with zero points")),
    };
    check_whole_blocks(weights, name, dtype, matrix.columns)?;
    if !matrix.has_groups_of(dtype) {
        return Err(unsupported(weights, name, &format!("a group size of {}", matrix.group_size)));
    }
    let shape = [matrix.rows, matrix.columns];
    let source = matrix.quants.clone();
    let fill = move |row: usize, out: &mut [u8]| matrix.write_row(dtype, row, out);
    let blocks = lazy::converted(dtype, &shape, fill, move || source.release())?;
    weights.insert(&format!("{module}.weight"), blocks)
}

impl IntegerMatrix {
    /// Takes a matrix's tensors out of `weights`, and checks that their shapes agree.
    fn take(
        weights: &mut Weights,
        module: &str,
        [name, zeros_name, scales_name, _]: &[String; 4],
        packing: Packing,
        group_sizes: &[usize],
    ) -> Result<Self> {
        let quants = require_words(weights, name)?;
        let scales = take_scales(weights, scales_name)?;
        let zeros = match packing {
            Packing::CompressedTensors => take_words(weights, zeros_name),
            _ => Some(require_words(weights, zeros_name)?),
        };
        let [outer, inner] = matrix_shape(weights, name, &quants.shape)?;
        let [groups, rows] = match matrix_shape(weights, scales_name, scales.shape())? {
            [rows, groups] if packing == Packing::CompressedTensors => [groups, rows],
            lengths => lengths,
        };
        let (bits, columns) = match (packing, &zeros) {
            (Packing::Awq, _) => (4, outer),
            (Packing::Gptq { .. }, Some(zeros)) => {
                let bits = 32 * matrix_shape(weights, zeros_name, &zeros.shape)?[1] / rows;
                (bits, 32 * outer / bits.max(1))
            }
            _ => {
                let columns = take_columns(weights, &format!("{module}.weight_shape"))?;
                (32 * inner / columns, columns)
            }
        };
        if bits != 4 && bits != 8 {
            return Err(unsupported(weights, name, &format!("a matrix of {bits}-bit integers")));
        }

        let words = |count: usize| (count * bits).div_ceil(32);
        let (quants_shape, zeros_shape) = match packing {
            Packing::Awq => ([columns, words(rows)], [groups, words(rows)]),
            Packing::Gptq { .. } => ([words(columns), rows], [groups, words(rows)]),
            Packing::CompressedTensors => ([rows, words(columns)], [words(rows), groups]),
        };
        weights.check_shape(name, &quants.shape, &quants_shape)?;
        if let Some(zeros) = &zeros {
            weights.check_shape(zeros_name, &zeros.shape, &zeros_shape)?;
        }
        let sizes = group_sizes.iter().copied().chain([columns]);
        let fitting = sizes.filter(|&size| columns.div_ceil(size) == groups);
        let Some(group_size) = fitting.min_by_key(|&size| size * groups) else {
            let problem = format!("has {groups} groups of {columns} weights; see `group_size`");
            return Err(weights.invalid(scales_name, &problem));
        };
        Ok(Self { packing, rows, columns, bits, groups, group_size, quants, zeros, scales })
    }

    /// Returns whether each column's group is the one that its position gives.
    fn is_in_order(&self, indices: &Packed) -> bool {
        let indices = || indices.bytes().as_chunks().0.iter().map(|&x| i32::from_le_bytes(x));
        // compressed-tensors writes -1 where it has no order.
        indices().all(|index| index == -1)
            || indices().eq((0..self.columns).map(|column| (column / self.group_size) as i32))
    }

    /// Returns whether rows and groups are whole blocks of `dtype`.
    fn has_groups_of(&self, dtype: DType) -> bool {
        [self.columns, self.group_size].iter().all(|len| len.is_multiple_of(dtype.block_len()))
    }

    fn middle(&self) -> u8 {
        1 << (self.bits - 1)
    }

    fn is_symmetric(&self) -> bool {
        let is_middle = |row| (0..self.groups).all(|group| self.zero(row, group) == self.middle());
        self.zeros.is_none() || (0..self.rows).all(is_middle)
    }

    /// Returns the word and the bit at which item `index` of a packed axis starts.
    fn place(&self, index: usize) -> (usize, usize) {
        match self.packing {
            Packing::Awq => (index / 8, 4 * AWQ_NIBBLES[index % 8]),
            _ => (index * self.bits / 32, index * self.bits % 32),
        }
    }

    fn field(&self, word: u32, bit: usize) -> u8 {
        ((word >> bit) & ((1 << self.bits) - 1)) as u8
    }

    /// Returns the quants of a row from column `first` on.
    fn run(&self, row: usize, first: usize) -> [u8; RUN] {
        let words = self.quants.bytes().as_chunks().0;
        let stride = self.quants.shape[1];
        std::array::from_fn(|i| {
            let column = first + i;
            let (word, bit) = self.place(if self.packing == Packing::Awq { row } else { column });
            let at = match self.packing {
                Packing::Awq => column * stride + word,
                Packing::Gptq { .. } => word * stride + row,
                Packing::CompressedTensors => row * stride + word,
            };
            self.field(u32::from_le_bytes(words[at]), bit)
        })
    }

    fn zero(&self, row: usize, group: usize) -> u8 {
        let Some(zeros) = &self.zeros else { return self.middle() };
        let (word, bit) = self.place(row);
        let at = match self.packing {
            Packing::CompressedTensors => word * self.groups + group,
            _ => group * zeros.shape[1] + word,
        };
        let mut word = u32::from_le_bytes(zeros.bytes().as_chunks().0[at]);
        if self.packing == (Packing::Gptq { is_first_version: true }) {
            // GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
            word = word.wrapping_add(u32::MAX / ((1 << self.bits) - 1));
        }
        self.field(word, bit)
    }

    fn scale(&self, row: usize, group: usize) -> f16 {
        let at = match self.packing {
            Packing::CompressedTensors => row * self.groups + group,
            _ => group * self.rows + row,
        };
        f16::from_f32(scale_at(&self.scales, at))
    }

    /// Writes one row as blocks of `dtype`.
    fn write_row(&self, dtype: DType, row: usize, out: &mut [u8]) {
        for (index, block) in out.chunks_mut(dtype.block_bytes()).enumerate() {
            let first = index * dtype.block_len();
            let group = first / self.group_size;
            let run = self.run(row, first);
            let (scale, rest) = block.split_at_mut(2);
            scale.copy_from_slice(&self.scale(row, group).to_le_bytes());
            match dtype {
                DType::Q4_0 => rest.copy_from_slice(&nibbles(run)),
                DType::Q8_0 => rest.copy_from_slice(&run.map(|quant| quant ^ 0x80)),
                DType::Q5_0 => {
                    // With a fifth bit, the quants can be moved so that their zero point is 16.
                    let zero = self.zero(row, group);
                    let moved = run.map(|quant| quant + 16 - zero);
                    let fifths: u32 = (0..RUN).map(|i| u32::from(moved[i] >> 4) << i).sum();
                    rest[..4].copy_from_slice(&fifths.to_le_bytes());
                    rest[4..].copy_from_slice(&nibbles(moved));
                }
                _ => {
                    rest[..2].copy_from_slice(&f16::from(self.zero(row, group)).to_le_bytes());
                    rest[2..18].copy_from_slice(&nibbles(run));
                    rest[18..].copy_from_slice(&nibbles(self.run(row, first + RUN)));
                }
            }
        }
    }
}

/// Packs the low four bits of each quant. Quants i and i + 16 share a byte.
fn nibbles(run: [u8; RUN]) -> [u8; RUN / 2] {
    std::array::from_fn(|i| (run[i] & 15) | (run[i + RUN / 2] << 4))
}

fn take_words(weights: &mut Weights, name: &str) -> Option<Packed> {
    let words = weights.words.remove(name)?;
    weights.unreadable.remove(name);
    Some(words)
}

fn require_words(weights: &mut Weights, name: &str) -> Result<Packed> {
    take_words(weights, name).ok_or_else(|| weights.invalid(name, "is missing, or is not I32"))
}

/// Takes the tensor in which compressed-tensors records a matrix's shape, and returns its columns.
fn take_columns(weights: &mut Weights, name: &str) -> Result<usize> {
    let columns = match take_words(weights, name) {
        Some(shape) => shape.bytes().last_chunk().map_or(0, |&x| u32::from_le_bytes(x).into()),
        None => weights.take_integers(name, 2)?[1],
    };
    let columns = usize::try_from(columns).ok().filter(|&columns| columns > 0);
    columns.ok_or_else(|| weights.invalid(name, "holds no shape of a matrix"))
}
