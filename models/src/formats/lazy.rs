//! Tensors whose bytes do not lie in a file as one run. Nothing is copied until it is read, so a
//! model can be inspected, planned and refused without that cost.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use strata_core::{Backing, DType, Spec, Storage, Tensor};

use crate::error::Result;

/// The least output for which a conversion starts another thread.
const BYTES_PER_THREAD: usize = 128 << 10;

/// Stacks tensors of one type and shape along a new first axis. Each stays where it is, mapped or
/// not, unless a caller needs several as one slice.
pub(crate) fn stacked(parts: Vec<Tensor>) -> Result<Tensor> {
    let dtype = parts[0].dtype();
    let shape = [&[parts.len()], parts[0].shape()].concat();
    let part_len = parts[0].spec().bytes();
    Ok(Tensor::new(dtype, &shape, StackedStorage { parts, part_len, joined: OnceLock::new() })?)
}

/// Returns a tensor that is converted from other bytes. `fill` writes the row of a given index, and
/// `release` lets the source leave RAM.
pub(crate) fn converted(
    dtype: DType,
    shape: &[usize],
    fill: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    release: impl Fn() + Send + Sync + 'static,
) -> Result<Tensor> {
    let spec = Spec::new(dtype, shape.to_vec())?;
    let storage = ConvertedStorage {
        len: spec.bytes(),
        row_bytes: dtype.bytes(spec.row_len()),
        fill: Box::new(fill),
        release: Box::new(release),
        kept: OnceLock::new(),
    };
    Ok(Tensor::new(dtype, shape, storage)?)
}

/// Returns the transpose of a matrix of floats.
pub(crate) fn transposed(matrix: Tensor) -> Result<Tensor> {
    let dtype = matrix.dtype();
    let shape = [matrix.spec().row_len(), matrix.spec().rows()];
    let source = matrix.clone();
    let fill = move |row: usize, out: &mut [u8]| {
        let column = source.bytes().chunks(dtype.block_bytes()).skip(row).step_by(shape[0]);
        out.chunks_mut(dtype.block_bytes()).zip(column).for_each(|(out, x)| out.copy_from_slice(x));
    };
    converted(dtype, &shape, fill, move || matrix.release())
}

/// The bytes of several tensors of equal size, one after the other.
struct StackedStorage {
    parts: Vec<Tensor>,
    part_len: usize,
    joined: OnceLock<Vec<u8>>,
}

impl StackedStorage {
    /// Returns the parts that `range` touches, each with the range within it.
    fn cut(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = (&Tensor, Range<usize>)> {
        let len = self.part_len;
        (range.start / len..range.end.div_ceil(len)).map(move |index| {
            let start = index * len;
            (&self.parts[index], range.start.saturating_sub(start)..len.min(range.end - start))
        })
    }
}

impl Storage for StackedStorage {
    fn bytes(&self) -> &[u8] {
        self.joined.get_or_init(|| {
            let bytes = self.read(0..self.size()).into_owned();
            self.release(0..self.size());
            bytes
        })
    }

    fn size(&self) -> usize {
        self.parts.len() * self.part_len
    }

    fn backing(&self) -> Backing {
        self.parts.iter().map(Tensor::backing).max().unwrap_or(Backing::File)
    }

    fn part(&self, range: Range<usize>) -> &[u8] {
        let mut touched = self.cut(range.clone());
        match (touched.next(), touched.len()) {
            (Some((part, within)), 0) => part.part(within),
            _ => &self.bytes()[range],
        }
    }

    fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        let mut bytes = Vec::new();
        for (part, within) in self.cut(range.clone()) {
            match part.read() {
                Cow::Borrowed(all) if within.len() == range.len() => return all[within].into(),
                all => {
                    bytes.reserve_exact(range.len() - bytes.len());
                    bytes.extend_from_slice(&all[within]);
                }
            }
        }
        bytes.into()
    }

    fn copy_to(&self, offset: usize, mut out: &mut [u8]) {
        for (part, within) in self.cut(offset..offset + out.len()) {
            let (now, later) = out.split_at_mut(within.len());
            part.copy_to(within.start, now);
            out = later;
        }
    }

    fn prefetch(&self, range: Range<usize>) {
        self.cut(range).for_each(|(part, _)| part.prefetch());
    }

    fn release(&self, range: Range<usize>) {
        self.cut(range).for_each(|(part, _)| part.release());
    }
}

/// A function that writes the converted row of a given index.
type FillRow = dyn Fn(usize, &mut [u8]) + Send + Sync;

/// Bytes that are converted a row at a time as they are read, and kept only if a caller borrows
/// them all.
struct ConvertedStorage {
    len: usize,
    row_bytes: usize,
    fill: Box<FillRow>,
    release: Box<dyn Fn() + Send + Sync>,
    kept: OnceLock<Vec<u8>>,
}

impl ConvertedStorage {
    /// Converts only the rows that `range` touches.
    fn convert(&self, range: Range<usize>) -> Vec<u8> {
        let rows = range.start / self.row_bytes..range.end.div_ceil(self.row_bytes);
        let mut bytes = vec![0; rows.len() * self.row_bytes];
        self.fill_rows(rows.start, &mut bytes);
        bytes.drain(..range.start % self.row_bytes);
        bytes.truncate(range.len());
        bytes
    }

    /// Fills `out` with the rows from `first` on. Much work gets threads of its own, since a caller
    /// may hold a lock that a pool's other work needs.
    fn fill_rows(&self, first: usize, out: &mut [u8]) {
        let fill = |first: usize, out: &mut [u8]| {
            let rows = (first..).zip(out.chunks_mut(self.row_bytes));
            rows.for_each(|(row, out)| (self.fill)(row, out));
        };
        if out.len() < 2 * BYTES_PER_THREAD {
            return fill(first, out);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let share = (out.len() / self.row_bytes).div_ceil(cores.min(out.len() / BYTES_PER_THREAD));
        std::thread::scope(|scope| {
            for (index, part) in out.chunks_mut(share * self.row_bytes).enumerate() {
                scope.spawn(move || fill(first + index * share, part));
            }
        });
    }

    fn convert_and_release(&self, range: Range<usize>) -> Vec<u8> {
        let bytes = self.convert(range);
        (self.release)();
        bytes
    }
}

impl Storage for ConvertedStorage {
    fn bytes(&self) -> &[u8] {
        self.kept.get_or_init(|| self.convert_and_release(0..self.len))
    }

    fn size(&self) -> usize {
        self.len
    }

    fn backing(&self) -> Backing {
        Backing::Converted
    }

    fn copy_to(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.convert(offset..offset + out.len()));
    }

    fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match self.kept.get() {
            Some(kept) => kept[range].into(),
            None => self.convert_and_release(range).into(),
        }
    }

    fn release(&self, _: Range<usize>) {
        (self.release)();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversion_on_several_threads_puts_each_row_in_its_place() -> Result<()> {
        const ROWS: usize = 1001;
        let fill =
            |row: usize, out: &mut [u8]| out.as_chunks_mut().0.fill((row as u32).to_le_bytes());
        let tensor = converted(DType::U32, &[ROWS, 300], fill, || {})?;
        assert!(tensor.spec().bytes() > 8 * BYTES_PER_THREAD);
        let expected = Vec::from_iter((0..ROWS * 300).flat_map(|i| (i as u32 / 300).to_le_bytes()));
        let mut tail = vec![0; expected.len() - 5000];
        tensor.copy_to(5000, &mut tail);
        assert!(tail == expected[5000..] && tensor.bytes() == expected);
        Ok(())
    }
}
