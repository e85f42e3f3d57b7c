//! Weights, from the file's pages to the device's layout.

use std::collections::VecDeque;
use std::time::Duration;

use rayon::prelude::*;
use strata_core::{Buffer, Result, Tensor};
use strata_shaders::Layout;
use wgpu::{BufferUsages, MapMode};

use super::WgpuDevice;
use super::queue::{Mapping, Queue};
use crate::common::{self, BYTES_PER_THREAD, LONE_COPY_BYTES};

const PIECE_BYTES: usize = 32 << 20;
const DEADLINE: Duration = Duration::from_secs(120);

/// Sends a weight in pieces: threads fill one staging buffer while the device lays out the other.
/// The host gives up each piece's pages as it goes, so it never holds a second copy.
#[derive(Default)]
pub(super) struct Uploader {
    staging: VecDeque<Mapping>,
    /// Where a piece arrives, still as the file has it.
    landing: Option<wgpu::Buffer>,
}

impl Uploader {
    pub fn load(
        &mut self,
        gpu: &WgpuDevice,
        layout: &Layout,
        slab: &Tensor,
    ) -> Result<wgpu::Buffer> {
        let (queue, rows) = (&*gpu.queue, slab.spec().rows());
        let buffer = queue.storage(layout.bytes(rows))?;
        for rows in common::pieces(layout, rows, PIECE_BYTES) {
            let (first, piece) = (rows.start, slab.narrow(rows)?);
            let bytes = piece.read();
            let landing = self.landing(queue, bytes.len().next_multiple_of(4))?;
            self.send(queue, &[&bytes], bytes.len(), &landing)?;
            piece.release();

            let repack = gpu.shaders.repack(layout, piece.spec().rows())?;
            let part = wgpu::BufferBinding {
                buffer: &buffer,
                offset: layout.bytes(first) as u64,
                size: None,
            };
            let buffers = vec![landing.as_entire_binding(), wgpu::BindingResource::Buffer(part)];
            let pipeline = gpu.pipelines.get(queue, &repack)?;
            queue.dispatch(&[gpu.pipelines.bind(queue, &pipeline, &repack, buffers)?])?;
        }
        Ok(buffer)
    }

    /// Writes at least one row to a buffer, each at its offset.
    pub fn scatter(
        &mut self,
        gpu: &WgpuDevice,
        rows: &[(usize, &[u8])],
        to: &Buffer,
    ) -> Result<()> {
        let queue = &*gpu.queue;
        let output = super::raw(to, 0, to.bytes)?;
        let dispatch = gpu.shaders.scatter(rows[0].1.len() / 4)?;
        let pipeline = gpu.pipelines.get(queue, &dispatch)?;
        let most_bytes = PIECE_BYTES.min(gpu.info.max_buffer / 2);
        common::each_scatter(dispatch, rows, to, most_bytes, |dispatch, parts| {
            let source = parts.concat();
            let landing = self.landing(queue, source.len())?;
            self.send(queue, &[&source], source.len(), &landing)?;
            let buffers = vec![landing.as_entire_binding(), output.as_entire_binding()];
            queue.dispatch(&[gpu.pipelines.bind(queue, &pipeline, dispatch, buffers)?])
        })
    }

    fn landing(&mut self, queue: &Queue, len: usize) -> Result<wgpu::Buffer> {
        let landing = self.landing.take().filter(|landing| landing.size() >= len as u64);
        let landing = landing.map_or_else(|| queue.storage(len.next_power_of_two()), Ok)?;
        Ok(self.landing.insert(landing).clone())
    }

    /// Submits the copy of `sources` to the start of a buffer, one in every `stride` bytes.
    pub fn send(
        &mut self,
        queue: &Queue,
        sources: &[&[u8]],
        stride: usize,
        to: &wgpu::Buffer,
    ) -> Result<()> {
        let len = (sources.len() * stride).next_multiple_of(4);
        let staging = self.mapped_staging(queue, len)?;
        {
            let mut view =
                staging.get_mapped_range_mut(..).map_err(|error| queue.failure(error))?;
            let (mut rest, mut parts) = (view.slice(..len), Vec::new());
            for source in sources {
                let own = source.chunks(BYTES_PER_THREAD);
                parts.extend(own.filter_map(|part| Some((rest.split_off(..part.len())?, part))));
                _ = rest.split_off(..stride - source.len());
            }
            if len > LONE_COPY_BYTES {
                parts.into_par_iter().for_each(|(mut to, from)| to.copy_from_slice(from));
            } else {
                parts.into_iter().for_each(|(mut to, from)| to.copy_from_slice(from));
            }
        }
        queue.guarded(|| "sending weights".into(), |_| staging.unmap())?;
        queue.copy((&staging, 0), (to, 0), len)?;
        self.staging.push_back(queue.submit_and_map(staging, MapMode::Write)?);
        Ok(())
    }

    fn mapped_staging(&mut self, queue: &Queue, len: usize) -> Result<wgpu::Buffer> {
        let both_in_use = self.staging.len() == 2;
        if let Some(oldest) = self.staging.pop_front_if(|_| both_in_use) {
            let buffer = oldest.wait(queue, DEADLINE)?;
            if buffer.size() >= len as u64 {
                return Ok(buffer);
            }
        }
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let buffer = queue.buffer(len.next_power_of_two(), usage)?;
        queue.submit_and_map(buffer, MapMode::Write)?.wait(queue, DEADLINE)
    }
}
