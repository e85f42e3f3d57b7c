//! Small data that travels with a submission, for its dispatches to read.

use strata_core::Result;

use super::BatchingQueue;
use crate::wgpu::api::{Api, BoundDispatch, Command};

/// The most bytes that travel with one submission.
pub(in crate::wgpu) const INLINE_BYTES: usize = 1 << 20;
/// Any device can bind a buffer at multiples of this.
const BINDING_ALIGNMENT: usize = 256;

/// A function that waits for bytes from another device, and writes them into inline data.
pub(in crate::wgpu) type InlineFill = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// The inline data of the next submission.
#[derive(Default)]
pub(super) struct InlineData {
    bytes: Vec<u8>,
    /// Where the submission first writes the bytes.
    buffer: Option<wgpu::Buffer>,
    /// The parts whose bytes come from another device, each with its offset.
    arrivals: Vec<(usize, InlineFill)>,
}

impl InlineData {
    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Waits for the arrivals, and queues the write of all the bytes.
    pub fn write(&mut self, api: &dyn Api) -> Result<()> {
        for (offset, fill) in self.arrivals.drain(..) {
            fill(&mut self.bytes[offset..])?;
        }
        if let Some(buffer) = self.buffer.as_ref().filter(|_| !self.bytes.is_empty()) {
            api.write(buffer, 0, &self.bytes)?;
            self.bytes.clear();
        }
        Ok(())
    }
}

impl BatchingQueue {
    /// Queues a dispatch that reads `parts`, which come to at most [`INLINE_BYTES`]. `bind` is given
    /// the place where they will lie, one after another. `fill` may rewrite them at the submission.
    pub fn dispatch_inline(
        &self,
        parts: &[&[u8]],
        fill: Option<InlineFill>,
        bind: impl FnOnce(wgpu::BufferBinding) -> Result<BoundDispatch>,
    ) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum::<usize>();
        let len = len.next_multiple_of(BINDING_ALIGNMENT);
        let pending = &mut *self.pending.lock();
        if pending.inline.bytes.len() + len > INLINE_BYTES {
            self.submit_pending(pending)?;
        }
        let inline = &mut pending.inline;
        let buffer = inline.buffer.take().map_or_else(|| self.storage(INLINE_BYTES), Ok)?;
        let offset = inline.bytes.len();
        let bound = bind(wgpu::BufferBinding {
            buffer: inline.buffer.insert(buffer),
            offset: offset as u64,
            size: wgpu::BufferSize::new(len as u64),
        })?;
        pending.commands.push(Command::Dispatch(bound));
        parts.iter().for_each(|part| inline.bytes.extend_from_slice(part));
        inline.bytes.resize(offset + len, 0);
        inline.arrivals.extend(fill.map(|fill| (offset, fill)));
        Ok(())
    }
}
