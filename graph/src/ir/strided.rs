//! Views of a range along a tensor's inner axis, which are made contiguous only when they are
//! loaded.

use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;

use crate::{Backing, Error, Result, Spec, Storage, Tensor};

const BYTES_PER_THREAD: usize = 1 << 20;

/// Storage that consists of the bytes `run` out of every `stride` bytes of `whole`.
struct StridedStorage {
    whole: Tensor,
    stride: usize,
    run: Range<usize>,
    /// A contiguous copy, made only if a caller borrows the bytes in place.
    copy: OnceLock<Vec<u8>>,
}

impl Tensor {
    /// Returns a view of a range along any axis, in whole blocks. Nothing is read.
    pub(crate) fn narrow_axis(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let [_, len, inner] = self.spec().around(axis);
        let dtype = self.dtype();
        let mut shape = self.shape().to_vec();
        shape[axis] = range.len();
        if axis == 0 {
            return self.narrow(range);
        }
        if range.end > len || !(range.start * inner).is_multiple_of(dtype.block_len()) {
            return Err(Error::Input(format!("{range:?} cuts a block of {}", self.spec())));
        }
        let run = dtype.bytes(range.start * inner)..dtype.bytes(range.end * inner);
        let whole = self.clone();
        let stride = dtype.bytes(len * inner);
        Self::new(dtype, &shape, StridedStorage { whole, stride, run, copy: OnceLock::new() })
    }

    /// Returns the same values in contiguous memory. Any copy is freed with the result.
    pub(crate) fn contiguous(&self) -> Result<Self> {
        if !self.is_strided() {
            return Ok(self.clone());
        }
        let Spec { dtype, shape } = self.spec();
        let bytes = gather(self.spec().bytes(), |offset, out| self.copy_to(offset, out));
        self.release();
        Self::new(*dtype, shape, bytes)
    }
}

impl Storage for StridedStorage {
    fn bytes(&self) -> &[u8] {
        // Not in parallel: a thread that waits within the lock could take up work that needs it.
        self.copy.get_or_init(|| {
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

    /// Releases the whole tensor if this is its last shard, since the shards share its pages.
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
