//! Uploads of weights. Their bytes cross as the file has them, and a kernel then repacks them into
//! the device's layout.

use std::collections::VecDeque;

use rayon::prelude::*;
use strata_core::{Buffer, Result, Tensor};
use strata_shaders::{Shaders, WeightLayout};
use wgpu::BufferUsages;

use super::api::{Command, Region, Submission};
use super::bind_groups::Unbinder;
use super::pipelines::Pipelines;
use super::queue::BatchingQueue;
use crate::common::{self, BYTES_PER_THREAD, DEFAULT_DEADLINE, SERIAL_COPY_BYTES};

const CHUNK_BYTES: usize = 32 << 20;

/// An uploader that sends a weight in chunks. Threads fill one mapped buffer while the device
/// repacks the other. The host gives up each chunk's pages as it goes, so it never holds a second
/// copy.
#[derive(Default)]
pub(super) struct Uploader {
    /// The buffers that the host has filled, each with the submission that reads it.
    staging: VecDeque<(wgpu::Buffer, Submission)>,
    /// The device buffer in which a chunk arrives, still as the file has it.
    device_staging: Option<(wgpu::Buffer, Unbinder)>,
}

impl Uploader {
    /// Uploads one slab of a weight, and returns its buffer.
    pub fn load(
        &mut self,
        queue: &BatchingQueue,
        shaders: &Shaders,
        pipelines: &Pipelines,
        layout: &WeightLayout,
        slab: &Tensor,
    ) -> Result<wgpu::Buffer> {
        // These bindings are never needed again.
        let _unbinder = pipelines.unbinder();
        let rows = slab.spec().rows();
        let buffer = queue.storage(layout.bytes(rows))?;
        for rows in common::row_chunks(layout, rows, CHUNK_BYTES) {
            let first = rows.start;
            let chunk = slab.narrow(rows)?;
            let bytes = chunk.read();
            let device_staging =
                self.device_staging(queue, pipelines, bytes.len().next_multiple_of(4))?;
            self.send(queue, &[&bytes], bytes.len(), &device_staging)?;
            chunk.release();

            let repack = shaders.repack(layout, chunk.spec().rows())?;
            let part = wgpu::BufferBinding {
                buffer: &buffer,
                offset: layout.bytes(first) as u64,
                size: None,
            };
            let buffers = [device_staging.as_entire_buffer_binding(), part];
            let pipeline = pipelines.get(&repack)?;
            queue.push(&[Command::Dispatch(pipelines.bind(&pipeline, &repack, &buffers)?)]);
        }
        Ok(buffer)
    }

    /// Writes at least one row to a buffer, each at its offset. `output` is wgpu's buffer behind it.
    pub fn scatter(
        &mut self,
        queue: &BatchingQueue,
        shaders: &Shaders,
        pipelines: &Pipelines,
        rows: &[(usize, &[u8])],
        (to, output): (&Buffer, &wgpu::Buffer),
    ) -> Result<()> {
        let dispatch = shaders.scatter(rows[0].1.len() / 4)?;
        let pipeline = pipelines.get(&dispatch)?;
        let most_bytes = CHUNK_BYTES.min(shaders.target().max_binding_bytes / 2);
        common::for_each_scatter(dispatch, rows, to, most_bytes, |dispatch, parts| {
            let device_staging =
                self.device_staging(queue, pipelines, parts.iter().map(|x| x.len()).sum())?;
            self.send(queue, parts, 0, &device_staging)?;
            let buffers =
                [device_staging.as_entire_buffer_binding(), output.as_entire_buffer_binding()];
            queue.push(&[Command::Dispatch(pipelines.bind(&pipeline, dispatch, &buffers)?)]);
            Ok(())
        })
    }

    /// Returns the staging buffer on the device, grown to at least `len` bytes.
    fn device_staging(
        &mut self,
        queue: &BatchingQueue,
        pipelines: &Pipelines,
        len: usize,
    ) -> Result<wgpu::Buffer> {
        let staging = match self.device_staging.take().filter(|(x, _)| x.size() >= len as u64) {
            Some(large_enough) => large_enough,
            None => (queue.storage(len.next_power_of_two())?, pipelines.unbinder()),
        };
        Ok(self.device_staging.insert(staging).0.clone())
    }

    /// Submits the copy of `sources` to the start of a buffer, each padded to `stride` bytes.
    pub fn send(
        &mut self,
        queue: &BatchingQueue,
        sources: &[&[u8]],
        stride: usize,
        to: &wgpu::Buffer,
    ) -> Result<()> {
        let len = sources.iter().map(|x| stride.max(x.len())).sum::<usize>().next_multiple_of(4);
        let staging = self.mapped_staging(queue, len)?;
        {
            let mut view =
                staging.get_mapped_range_mut(..).map_err(|error| queue.gpu.failure(error))?;
            let mut rest = view.slice(..len);
            let mut parts = Vec::new();
            for source in sources {
                let own = source.chunks(BYTES_PER_THREAD);
                parts.extend(own.filter_map(|part| Some((rest.split_off(..part.len())?, part))));
                _ = rest.split_off(..stride.saturating_sub(source.len()));
            }
            if len > SERIAL_COPY_BYTES {
                parts.into_par_iter().for_each(|(mut to, from)| to.copy_from_slice(from));
            } else {
                parts.into_iter().for_each(|(mut to, from)| to.copy_from_slice(from));
            }
        }
        queue.api.unmap(&staging)?;
        queue.copy(&staging, to, vec![Region { from: 0, to: 0, len }]);
        self.staging.push_back((staging, queue.submit()?));
        Ok(())
    }

    /// Returns a mapped buffer of at least `len` bytes. If two are in flight, it waits for the
    /// older.
    fn mapped_staging(&mut self, queue: &BatchingQueue, len: usize) -> Result<wgpu::Buffer> {
        let both_in_use = self.staging.len() == 2;
        let oldest = self.staging.pop_front_if(|_| both_in_use);
        oldest.iter().try_for_each(|(_, submission)| queue.wait(submission, DEFAULT_DEADLINE))?;
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let buffer = match oldest.filter(|(buffer, _)| buffer.size() >= len as u64) {
            Some((buffer, _)) => buffer,
            None => queue.api.allocate(len.next_power_of_two(), usage)?,
        };
        queue.api.map(&buffer).map(|()| buffer)
    }
}
