//! Runs a graph on a host program's own wgpu device, from one of its buffers to another:
//! `cargo run --release --example host`

use std::sync::Arc;

use pollster::block_on;
use strata_graph::Settings;
use strata_graph::graph::{Device, Function, Mode, Sizes, WgpuDevice, WgpuOptions};
use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // What the host has already.
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (gpu, queue) = block_on(adapter.request_device(&Default::default()))?;
    let contents = &[0.0, 1.0].map(f32::to_le_bytes).concat();
    let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
    let buffer = gpu.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage });

    let device = Arc::new(WgpuDevice::on_device(&adapter, gpu, queue, &WgpuOptions::default()));
    let mut mlp = Function::load_on(&Settings::for_model("examples/mlp.toml")?, device.clone())?;
    let program = mlp.program(&Sizes::new().with("rows", 1))?;
    let shared = device.adopt(buffer);
    program.write_from("x", &shared)?;
    program.run(Mode::Graph)?;
    program.read_into("y", &shared)?;
    device.submit()?; // Whatever the host submits from here on sees the result.

    println!("{:?} on {}", program.read("y")?.to_f32(), device.info());
    Ok(())
}
