//! Kernels as Vulkan's own pipelines, and their buffers as push descriptors.

#![allow(unsafe_code)]

use std::slice::from_ref;
use std::sync::Arc;

use ash::vk;
use naga::back::spv::{self, Capability};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use strata_core::{Error, Result};
use strata_shaders::{Dispatch, Shader};
use wgpu::{BufferBinding, Features};

use super::device::{RawDevice, raw_buffer};
use super::hazards::Access;
use crate::common::foreign;
use crate::wgpu::api::Pipeline;

/// The SPIR-V capabilities that our kernels may use, each with the features that it needs. Vulkan
/// 1.3 has the integer dot product everywhere.
const CAPABILITIES: [(Features, &[Capability]); 4] = [
    (
        Features::empty(),
        &[Capability::Shader, Capability::DotProduct, Capability::DotProductInput4x8BitPacked],
    ),
    (
        Features::SUBGROUP,
        &[
            Capability::GroupNonUniform,
            Capability::GroupNonUniformVote,
            Capability::GroupNonUniformArithmetic,
            Capability::GroupNonUniformBallot,
            Capability::GroupNonUniformShuffle,
            Capability::GroupNonUniformShuffleRelative,
            Capability::GroupNonUniformQuad,
        ],
    ),
    (Features::SHADER_F16, &[Capability::Float16]),
    (
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
        &[Capability::CooperativeMatrixKHR, Capability::VulkanMemoryModel],
    ),
];

/// The contents of a [`Pipeline`].
pub struct Compiled {
    device: Arc<RawDevice>,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    /// The kind of each binding.
    kinds: Vec<vk::DescriptorType>,
}

/// A pipeline with its buffers, which it keeps alive.
pub struct Bound {
    pipeline: Pipeline,
    descriptors: Vec<vk::DescriptorBufferInfo>,
    pub accesses: Vec<Access>,
    grid: [u32; 3],
    _buffers: Vec<wgpu::Buffer>,
}

impl Compiled {
    /// Compiles a dispatch's shader. If it is `checked`, it keeps naga's bounds checks.
    pub fn new(device: &Arc<RawDevice>, dispatch: &Dispatch, checked: bool) -> Result<Self> {
        let features = device.gpu.device.features();
        let doing = format!("compiling kernel {}", dispatch.shader.name);
        let code = spirv(&dispatch.shader, features, &device.limits, checked)
            .map_err(|error| device.gpu.failure(format!("while {doing}: {error}")))?;
        let mut kinds = vec![vk::DescriptorType::STORAGE_BUFFER; dispatch.bindings.len()];
        kinds.extend(dispatch.rows.map(|_| vk::DescriptorType::UNIFORM_BUFFER));
        let mut compiled = Self {
            device: device.clone(),
            set_layout: vk::DescriptorSetLayout::null(),
            layout: vk::PipelineLayout::null(),
            pipeline: vk::Pipeline::null(),
            kinds,
        };
        compiled.create(&code, features).map_err(|error| device.error(error, &doing))?;
        Ok(compiled)
    }

    fn create(&mut self, code: &[u32], features: Features) -> Result<(), vk::Result> {
        let raw = &self.device.raw;
        let bindings = Vec::from_iter((0..).zip(&self.kinds).map(|(binding, &kind)| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(kind)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        }));
        let set = vk::DescriptorSetLayoutCreateInfo::default()
            .flags(vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR)
            .bindings(&bindings);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .name(c"main");
        if features.contains(Features::SUBGROUP) {
            stage.flags = vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE;
        }
        // SAFETY: the code was validated, and checked against the device's features and limits. The kernels
        // are our own, and have the bindings that their dispatch lists.
        unsafe {
            self.set_layout = raw.create_descriptor_set_layout(&set, None)?;
            let sets = from_ref(&self.set_layout);
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(sets);
            self.layout = raw.create_pipeline_layout(&layout, None)?;
            let module =
                raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(code), None)?;
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage.module(module))
                .layout(self.layout);
            let created = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(module, None);
            self.pipeline = created.map_err(|(_, error)| error)?[0];
        }
        Ok(())
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: queued work keeps its pipelines, and destroying a null handle does nothing.
        unsafe {
            self.device.raw.destroy_pipeline(self.pipeline, None);
            self.device.raw.destroy_pipeline_layout(self.layout, None);
            self.device.raw.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

impl Bound {
    /// Binds buffers of `device`, and makes the checks that wgpu would.
    pub fn new(
        device: &Arc<RawDevice>,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        buffers: &[BufferBinding],
    ) -> Result<Self> {
        let refuse = |fault| Err(Error::Input(format!("kernel {} {fault}", dispatch.shader.name)));
        let compiled = pipeline.0.get::<Compiled>()?;
        let limits = &device.limits;
        if !Arc::ptr_eq(&compiled.device, device) {
            return Err(foreign("kernel"));
        }
        if dispatch.grid.iter().any(|&len| len > limits.max_compute_workgroups_per_dimension) {
            return refuse("has more workgroups than the device allows");
        }
        let mut descriptors = Vec::with_capacity(buffers.len());
        for &BufferBinding { buffer, offset, size } in buffers {
            let rest = buffer.size().saturating_sub(offset);
            let range = size.map_or(rest, u64::from);
            if !(1..=rest.min(limits.max_storage_buffer_binding_size)).contains(&range) {
                return refuse(
                    "has a binding that leaves its buffer, or passes the device's limit",
                );
            }
            descriptors.push(vk::DescriptorBufferInfo {
                buffer: raw_buffer(buffer)?,
                offset,
                range,
            });
        }
        let accesses = descriptors.iter().enumerate().map(|(index, x)| Access {
            buffer: x.buffer,
            bytes: x.offset..x.offset + x.range,
            is_write: dispatch.bindings.get(index).is_some_and(|binding| binding.writable),
        });
        Ok(Self {
            pipeline: pipeline.clone(),
            accesses: accesses.collect(),
            descriptors,
            grid: dispatch.grid,
            _buffers: buffers.iter().map(|binding| binding.buffer.clone()).collect(),
        })
    }

    /// Encodes the dispatch.
    ///
    /// # Safety
    /// `commands` must be open on the main queue of the same device, and `self` must outlive its work.
    pub unsafe fn encode(&self, commands: vk::CommandBuffer) -> Result<()> {
        const COMPUTE: vk::PipelineBindPoint = vk::PipelineBindPoint::COMPUTE;
        let Compiled { device, layout, pipeline, kinds, .. } = self.pipeline.0.get()?;
        let writes = (0..).zip(kinds).zip(&self.descriptors).map(|((binding, &kind), buffer)| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding)
                .descriptor_type(kind)
                .buffer_info(from_ref(buffer))
        });
        let writes = Vec::from_iter(writes);
        let [x, y, z] = self.grid;
        // SAFETY: the bindings and the grid were checked, and the caller vouches for the rest.
        unsafe {
            device.raw.cmd_bind_pipeline(commands, COMPUTE, *pipeline);
            device.push.cmd_push_descriptor_set(commands, COMPUTE, *layout, 0, &writes);
            device.raw.cmd_dispatch(commands, x, y, z);
        }
        Ok(())
    }
}

/// Translates a shader to SPIR-V 1.6, if the device can run it.
fn spirv(
    shader: &Shader,
    features: Features,
    limits: &wgpu::Limits,
    checked: bool,
) -> Result<Vec<u32>, String> {
    let (module, info) = shader.parse()?;
    check_workgroup(&module, limits)?;

    let usable = CAPABILITIES.iter().filter(|(needs, _)| features.contains(*needs));
    let policy = if checked { BoundsCheckPolicy::Restrict } else { BoundsCheckPolicy::Unchecked };
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        capabilities: Some(usable.flat_map(|(_, list)| list.iter().copied()).collect()),
        bounds_check_policies: BoundsCheckPolicies {
            index: policy,
            buffer: policy,
            ..Default::default()
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: checked,
        emit_int_div_checks: checked,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let entry = spv::PipelineOptions {
        shader_stage: naga::ShaderStage::Compute,
        entry_point: "main".into(),
    };
    spv::write_vec(&module, &info, &options, Some(&entry)).map_err(|error| error.to_string())
}

/// Checks a workgroup's threads and memory, which a Vulkan driver does not.
fn check_workgroup(module: &naga::Module, limits: &wgpu::Limits) -> Result<(), String> {
    let threads = module.entry_points.iter().flat_map(|x| x.workgroup_size).product::<u32>();
    let shared = module.global_variables.iter().map(|(_, variable)| variable);
    let shared = shared.filter(|variable| variable.space == naga::AddressSpace::WorkGroup);
    let bytes = shared.map(|x| module.types[x.ty].inner.size(module.to_ctx())).sum::<u32>();
    let fits = threads <= limits.max_compute_invocations_per_workgroup
        && bytes <= limits.max_compute_workgroup_storage_size;
    let too_large = || format!("a workgroup of {threads} threads and {bytes} bytes is too large");
    fits.then_some(()).ok_or_else(too_large)
}
