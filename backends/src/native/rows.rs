//! Small transfers of the expert cache, in which a kernel reads or writes pinned memory. A copy would
//! take several times as long to start, and an upload would also wait behind the experts.

use strata_core::{Buffer, Readback, Result};

use super::driver::{NativeGpu, QueueKind};
use super::memory::address_of;
use super::weights::WeightUploader;
use crate::common;

/// The most bytes that a kernel writes to the host. Copies are quicker for more.
const MAX_JOINED_BYTES: usize = 256 << 10;
/// The most parts that such a kernel joins. Each list of their lengths is a kernel of its own.
const MAX_JOINED_PARTS: usize = 4;

impl<G: NativeGpu> WeightUploader<G> {
    /// Does what [`strata_core::offload::Bus::scatter`] describes.
    pub(super) fn scatter_rows(&self, rows: &[(usize, &[u8])], to: &Buffer) -> Result<()> {
        let Some(words) = rows.first().map(|(_, row)| row.len() / 4) else { return Ok(()) };
        let (dispatch, launch) = self.scatter_kernels.get_or_init(words, || {
            let dispatch = self.shaders.scatter(words)?;
            (self.load)(&dispatch).map(|launch| (dispatch, launch))
        })?;
        let output = address_of(&self.gpu, to, 0, to.bytes)?;
        let pool = &self.staging_pool;
        common::for_each_scatter(dispatch, rows, to, pool.chunk_bytes(), |dispatch, parts| {
            let launch = |source, _| launch(dispatch, &[source, output]);
            pool.with_staged(QueueKind::Compute, parts, launch)
        })
    }

    /// Does what [`strata_core::offload::Bus::read_quickly`] describes.
    pub(super) fn join_parts(
        &self,
        parts: &[(&Buffer, usize, usize)],
    ) -> Result<Option<Box<dyn Readback>>> {
        let lens = || parts.iter().map(|&(.., len)| len);
        if parts.len() > MAX_JOINED_PARTS || lens().sum::<usize>() > MAX_JOINED_BYTES {
            return Ok(None);
        }
        let sources = parts.iter().map(|&(from, at, len)| address_of(&self.gpu, from, at, len));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let words = Vec::from_iter(lens().map(|len| len / 4));
        let (dispatch, launch) = self.join_kernels.get_or_init(words.clone(), || {
            let dispatch = self.shaders.join(&words)?;
            (self.load)(&dispatch).map(|launch| (dispatch, launch))
        })?;
        self.staging_pool
            .read_with(lens().sum(), |to| launch(&dispatch, &[sources, vec![to]].concat()))
            .map(Some)
    }
}
