//! Commands through wgpu's own API, which serves any GPU and a host program's device.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use strata_core::{Handle, Result};
use strata_shaders::Dispatch;
use wgpu::{BufferBinding, BufferUsages, PollType};

use super::api::{Api, BoundDispatch, Command, Pipeline, Region, Submission};
use super::bind_groups::{BindGroups, Unbinder};
use super::gpu::Gpu;
use crate::common::foreign;

pub(super) struct WgpuApi {
    gpu: Arc<Gpu>,
    /// Whether kernels keep naga's bounds checks.
    checked: bool,
    bind_groups: BindGroups,
}

/// The contents of a [`Pipeline`].
struct Compiled {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// The contents of a [`BoundDispatch`].
struct Bound {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

/// The contents of a [`Submission`].
struct Submitted {
    index: wgpu::SubmissionIndex,
    /// Whether a poll has seen it end.
    has_ended: Arc<AtomicBool>,
}

impl WgpuApi {
    pub fn new(gpu: Arc<Gpu>, checked: bool) -> Self {
        Self { gpu, checked, bind_groups: BindGroups::default() }
    }
}

impl Api for WgpuApi {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn launch_time(&self) -> Duration {
        Duration::from_micros(13)
    }

    fn allocate(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.gpu.create_buffer(bytes, usage)
    }

    fn map(&self, buffer: &wgpu::Buffer) -> Result<()> {
        self.gpu.map(buffer)
    }

    fn unmap(&self, buffer: &wgpu::Buffer) -> Result<()> {
        self.gpu.capture_errors(|| "unmapping a buffer".into(), |_| buffer.unmap())
    }

    fn compile(&self, dispatch: &Dispatch) -> Result<Pipeline> {
        let doing = || format!("compiling kernel {}", dispatch.shader.name);
        let compiled = self.gpu.capture_errors(doing, |x| compile(x, dispatch, self.checked))?;
        Ok(Pipeline(Handle::new(compiled)))
    }

    fn bind(
        &self,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        buffers: &[BufferBinding],
    ) -> Result<BoundDispatch> {
        let Compiled { pipeline, layout } = pipeline.0.get()?;
        let create = |device: &wgpu::Device| {
            let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(buffer.clone()),
            });
            let entries = &Vec::from_iter(entries);
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
        };
        let doing = || format!("binding kernel {}", dispatch.shader.name);
        let bindings =
            self.bind_groups.get(layout, buffers, || self.gpu.capture_errors(doing, create))?;
        let bound = Bound { pipeline: pipeline.clone(), bindings, grid: dispatch.grid };
        Ok(BoundDispatch(Handle::new(bound)))
    }

    fn unbinder(&self) -> Unbinder {
        self.bind_groups.unbinder()
    }

    fn write(&self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let write = |_: &_| self.gpu.queue.write_buffer(to, offset as u64, bytes);
        self.gpu.capture_errors(|| "writing".into(), write)
    }

    /// Encoding a step takes half as long as running it, so it comes before the last writes.
    fn submit(
        &self,
        commands: Vec<Command>,
        last_writes: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Submission> {
        let submit = |device: &wgpu::Device| {
            let encoded = (!commands.is_empty()).then(|| encode(device, &commands)).transpose()?;
            last_writes()?;
            self.gpu.queue.submit(encoded).ok_or_else(|| self.gpu.lost())
        };
        let index = self.gpu.capture_errors(|| "submitting work".into(), submit)??;
        let has_ended = Arc::new(AtomicBool::new(false));
        let flag = has_ended.clone();
        self.gpu.queue.on_submitted_work_done(move || flag.store(true, Release));
        Ok(Submission(Handle::new(Submitted { index, has_ended })))
    }

    fn wait(&self, submission: &Submission, timeout: Duration) -> Result<bool> {
        let Submitted { index, has_ended } = submission.0.get()?;
        // On DirectX 12, even a wait of no time would create an event.
        if timeout.is_zero() {
            return self.gpu.poll(PollType::Poll).map(|_| has_ended.load(Acquire));
        }
        let submission_index = Some(index.clone());
        Ok(self.gpu.poll(PollType::Wait { submission_index, timeout: Some(timeout) })?.is_some())
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(self.gpu.poll(PollType::Poll)?.is_some_and(|status| status.is_queue_empty()))
    }
}

/// Encodes commands, with one pass for each run of dispatches.
fn encode(device: &wgpu::Device, commands: &[Command]) -> Result<wgpu::CommandBuffer> {
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = None;
    for command in commands {
        match command {
            Command::Dispatch(bound) => {
                let Bound { pipeline, bindings, grid: [x, y, z] } = bound.0.get()?;
                let begin = || encoder.begin_compute_pass(&Default::default()).forget_lifetime();
                let pass = pass.get_or_insert_with(begin);
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups(*x, *y, *z);
            }
            Command::Copy { from: source, to: target, regions } => {
                pass = None;
                for &Region { from, to, len } in regions {
                    let [from, to, len] = [from, to, len].map(|bytes| bytes as u64);
                    encoder.copy_buffer_to_buffer(source, from, target, to, len);
                }
            }
            Command::Replay(_) => return Err(foreign("recording")),
        }
    }
    drop(pass);
    Ok(encoder.finish())
}

fn compile(device: &wgpu::Device, dispatch: &Dispatch, checked: bool) -> Compiled {
    let label = Some(dispatch.shader.name);
    let source = wgpu::ShaderSource::Wgsl(dispatch.shader.source.as_str().into());
    let checks = wgpu::ShaderRuntimeChecks::all(checked);
    // SAFETY: the kernels are our own. Their loops end, and their indices stay within buffers
    // whose sizes each launch checks; the conformance suite runs them with the checks on.
    #[allow(unsafe_code)]
    let module = unsafe {
        device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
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
    Compiled { pipeline, layout }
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
