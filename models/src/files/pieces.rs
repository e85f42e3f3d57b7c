//! Tensors whose bytes do not lie in a file as one run. Nothing is copied until it is read, so a
//! model can be inspected, planned and refused without that cost.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use strata_core::{DType, Spec, Storage, Tensor};

use crate::error::Result;

/// Tensors of one type and shape, along a new first axis. Each stays where it is, mapped or not,
/// unless someone needs several as one slice.
pub(crate) fn stacked(parts: Vec<Tensor>) -> Result<Tensor> {
    let (dtype, shape) = (parts[0].dtype(), [&[parts.len()], parts[0].shape()].concat());
    let part_len = parts[0].spec().bytes();
    Ok(Tensor::new(dtype, &shape, Stack { parts, part_len, joined: OnceLock::new() })?)
}

/// A tensor whose bytes `fill` writes.
pub(crate) fn made(
    dtype: DType,
    shape: &[usize],
    fill: impl Fn(&mut [u8]) + Send + Sync + 'static,
) -> Result<Tensor> {
    let len = Spec::new(dtype, shape.to_vec())?.bytes();
    Ok(Tensor::new(dtype, shape, Made { len, fill, kept: OnceLock::new() })?)
}

struct Stack {
    parts: Vec<Tensor>,
    part_len: usize,
    joined: OnceLock<Vec<u8>>,
}

impl Stack {
    /// The parts that `range` touches, each with the range within it.
    fn cut(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = (&Tensor, Range<usize>)> {
        let len = self.part_len;
        (range.start / len..range.end.div_ceil(len)).map(move |index| {
            let start = index * len;
            (&self.parts[index], range.start.saturating_sub(start)..len.min(range.end - start))
        })
    }
}

impl Storage for Stack {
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
            now.copy_from_slice(part.part(within));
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

struct Made<F> {
    len: usize,
    fill: F,
    kept: OnceLock<Vec<u8>>,
}

impl<F: Fn(&mut [u8])> Made<F> {
    fn make(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        (self.fill)(&mut bytes);
        bytes
    }
}

impl<F: Fn(&mut [u8]) + Send + Sync> Storage for Made<F> {
    fn bytes(&self) -> &[u8] {
        self.kept.get_or_init(|| self.make())
    }

    fn size(&self) -> usize {
        self.len
    }

    fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        if let Some(kept) = self.kept.get() {
            return kept[range].into();
        }
        let mut bytes = self.make();
        bytes.truncate(range.end);
        bytes.drain(..range.start);
        bytes.into()
    }
}
