//! A tensor's range along an inner axis, which is copied together only when it is loaded.

use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;

use crate::{Backing, Error, Result, Spec, Storage, Tensor};

const BYTES_PER_THREAD: usize = 1 << 20;

/// The bytes `run` out of every `stride` of `whole`.
struct Strided {
    whole: Tensor,
    stride: usize,
    run: Range<usize>,
    /// Only for a caller who asks for all of the bytes in place.
    kept: OnceLock<Vec<u8>>,
}

impl Tensor {
    /// A range along any axis, in whole blocks. Nothing is read.
    pub(crate) fn cut(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let ([_, len, inner], dtype) = (self.spec().around(axis), self.dtype());
        let mut shape = self.shape().to_vec();
        shape[axis] = range.len();
        if axis == 0 {
            return self.narrow(range);
        }
        if range.end > len || !(range.start * inner).is_multiple_of(dtype.block_len()) {
            return Err(Error::Input(format!("{range:?} cuts a block of {}", self.spec())));
        }
        let run = dtype.bytes(range.start * inner)..dtype.bytes(range.end * inner);
        let (whole, stride) = (self.clone(), dtype.bytes(len * inner));
        Self::new(dtype, &shape, Strided { whole, stride, run, kept: OnceLock::new() })
    }

    /// The same values in one run of memory. If that takes a copy, it goes when the result does.
    pub(crate) fn gathered(&self) -> Result<Self> {
        if !self.is_strided() {
            return Ok(self.clone());
        }
        let Spec { dtype, shape } = self.spec();
        let bytes = gather(self.spec().bytes(), |offset, out| self.copy_to(offset, out));
        self.release();
        Self::new(*dtype, shape, bytes)
    }
}

impl Storage for Strided {
    fn bytes(&self) -> &[u8] {
        // Not in parallel: a thread that waits within the lock could take up work that needs it.
        self.kept.get_or_init(|| {
            let mut bytes = vec![0; self.size()];
            self.copy_to(0, &mut bytes);
            bytes
        })
    }

    fn size(&self) -> usize {
        self.whole.spec().bytes() / self.stride * self.run.len()
    }

    fn backing(&self) -> Backing {
        self.whole.backing().max(Backing::Converted)
    }

    fn is_strided(&self) -> bool {
        true
    }

    fn copy_to(&self, mut offset: usize, mut out: &mut [u8]) {
        while !out.is_empty() {
            let (index, within) = (offset / self.run.len(), offset % self.run.len());
            let len = out.len().min(self.run.len() - within);
            let (now, later) = out.split_at_mut(len);
            self.whole.copy_to(index * self.stride + self.run.start + within, now);
            (offset, out) = (offset + len, later);
        }
    }

    /// Shards share the pages of the whole, so the last of them lets those go.
    fn release(&self, _: Range<usize>) {
        if self.run.end == self.stride {
            self.whole.release();
        }
    }
}

fn gather(len: usize, copy: impl Fn(usize, &mut [u8]) + Sync) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let parts = bytes.par_chunks_mut(BYTES_PER_THREAD).enumerate();
    parts.for_each(|(index, out)| copy(index * BYTES_PER_THREAD, out));
    bytes
}
