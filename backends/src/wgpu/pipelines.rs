//! The pipelines of one device, and the binding of buffers to them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::Result;
use strata_shaders::{Dispatch, Shader};
use wgpu::{BufferBinding, BufferUsages};

use super::api::{Api, BoundDispatch, Pipeline};
use super::bind_groups::Unbinder;
use crate::common::OnceMap;

/// The pipelines of one device, each compiled once.
pub(super) struct Pipelines {
    api: Arc<dyn Api>,
    by_shader: OnceMap<Arc<Shader>, Pipeline>,
    /// A uniform buffer for each row count that a dispatch has been given.
    row_counts: Mutex<HashMap<u32, wgpu::Buffer>>,
}

impl Pipelines {
    pub fn new(api: Arc<dyn Api>) -> Self {
        Self { api, by_shader: OnceMap::new(), row_counts: Mutex::default() }
    }

    /// Returns the pipeline for a dispatch's shader, and compiles it on first use.
    pub fn get(&self, dispatch: &Dispatch) -> Result<Pipeline> {
        self.by_shader.get_or_init(dispatch.shader.clone(), || self.api.compile(dispatch))
    }

    /// Binds a dispatch's storage buffers, and its row count if it has one. Each buffer must have an
    /// [`Unbinder`], or live as long as the device.
    pub fn bind(
        &self,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        storage: &[BufferBinding],
    ) -> Result<BoundDispatch> {
        let rows = dispatch.rows.map(|rows| self.row_count(rows)).transpose()?;
        let mut buffers = storage.to_vec();
        buffers.extend(rows.as_ref().map(wgpu::Buffer::as_entire_buffer_binding));
        self.api.bind(pipeline, dispatch, &buffers)
    }

    pub fn unbinder(&self) -> Unbinder {
        self.api.unbinder()
    }

    fn row_count(&self, rows: u32) -> Result<wgpu::Buffer> {
        let mut known = self.row_counts.lock();
        if let Some(buffer) = known.get(&rows) {
            return Ok(buffer.clone());
        }
        let buffer = self.api.allocate(4, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        self.api.write(&buffer, 0, &rows.to_le_bytes())?;
        Ok(known.entry(rows).or_insert(buffer).clone())
    }
}
