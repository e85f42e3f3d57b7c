//! Compute pipelines, and the binding of buffers to them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use strata_core::Result;
use strata_shaders::{Dispatch, Shader};

use super::bind_groups::{BindGroups, Unbinder};
use super::queue::{BatchingQueue, BoundDispatch};
use crate::common::OnceMap;

/// A compiled shader, and the layout of its bindings.
#[derive(Clone)]
pub(super) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// The pipelines of one device, each compiled once.
pub(super) struct Pipelines {
    checked: bool,
    by_shader: OnceMap<Arc<Shader>, Pipeline>,
    /// A uniform buffer for each row count that a dispatch has been given.
    row_counts: Mutex<HashMap<u32, wgpu::Buffer>>,
    bind_groups: BindGroups,
}

impl Pipelines {
    pub fn new(checked: bool) -> Self {
        Self {
            checked,
            by_shader: OnceMap::new(),
            row_counts: Mutex::default(),
            bind_groups: BindGroups::default(),
        }
    }

    /// Returns the pipeline for a dispatch's shader, and compiles it on first use.
    pub fn get(&self, queue: &BatchingQueue, dispatch: &Dispatch) -> Result<Pipeline> {
        let doing = || format!("compiling kernel {}", dispatch.shader.name);
        let compile = || queue.capture_errors(doing, |device| self.compile(device, dispatch));
        self.by_shader.get_or_init(dispatch.shader.clone(), compile)
    }

    /// Binds a dispatch's storage buffers, and its row count if it has one.
    pub fn bind(
        &self,
        queue: &BatchingQueue,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        storage: &[wgpu::BufferBinding],
    ) -> Result<BoundDispatch> {
        let doing = || format!("binding kernel {}", dispatch.shader.name);
        let bindings = queue.capture_errors(doing, |device| {
            let rows = dispatch.rows.map(|rows| self.row_count(queue, rows));
            let buffers =
                storage.iter().cloned().chain(rows.as_ref().map(|x| x.as_entire_buffer_binding()));
            let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(buffer),
            });
            device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries.collect::<Vec<_>>(),
            })
        })?;
        Ok(BoundDispatch { pipeline: pipeline.pipeline.clone(), bindings, grid: dispatch.grid })
    }

    /// Binds as [`Self::bind`] does, but keeps the bind group for the next time. Each buffer must have
    /// an [`Unbinder`], or live as long as the device.
    pub fn bind_cached(
        &self,
        queue: &BatchingQueue,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        storage: &[wgpu::BufferBinding],
    ) -> Result<BoundDispatch> {
        let create = || Ok(self.bind(queue, pipeline, dispatch, storage)?.bindings);
        let bindings = self.bind_groups.get(&pipeline.layout, storage, dispatch.rows, create)?;
        Ok(BoundDispatch { pipeline: pipeline.pipeline.clone(), bindings, grid: dispatch.grid })
    }

    pub fn unbinder(&self) -> Unbinder {
        self.bind_groups.unbinder()
    }

    fn row_count(&self, queue: &BatchingQueue, rows: u32) -> wgpu::Buffer {
        self.row_counts.lock().entry(rows).or_insert_with(|| queue.uniform(rows)).clone()
    }

    fn compile(&self, device: &wgpu::Device, dispatch: &Dispatch) -> Pipeline {
        let label = Some(dispatch.shader.name);
        let source = wgpu::ShaderSource::Wgsl(dispatch.shader.source.as_str().into());
        let checks = wgpu::ShaderRuntimeChecks::all(self.checked);
        // SAFETY: the kernels are our own. Their loops end, and their indices stay within buffers
        // whose sizes each launch checks; the conformance suite runs them with the checks on.
        #[allow(unsafe_code)]
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let layout = bind_group_layout(device, dispatch);
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { pipeline, layout }
    }
}

fn bind_group_layout(device: &wgpu::Device, dispatch: &Dispatch) -> wgpu::BindGroupLayout {
    let storage = (dispatch.bindings.iter())
        .map(|binding| wgpu::BufferBindingType::Storage { read_only: !binding.writable });
    let types = storage.chain(dispatch.rows.map(|_| wgpu::BufferBindingType::Uniform));
    let entries = (0..).zip(types).map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        // A stated size is checked once, when binding, rather than at every dispatch.
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: false,
            min_binding_size: wgpu::BufferSize::new(16),
        },
        count: None,
    });
    let entries: Vec<_> = entries.collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
