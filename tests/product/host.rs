//! A host program that brings its own wgpu device and buffers.

use std::sync::Arc;

use pollster::block_on;
use strata_graph::graph::{Error, Function, Mode, Sizes, WgpuDevice, WgpuOptions};
use strata_graph::{Model, Settings};
use wgpu::{BufferUsages, PollType};

use crate::support::*;

fn host(test: &str) -> Option<(wgpu::Device, wgpu::Queue, Arc<WgpuDevice>)> {
    open_or_skip("wgpu", test)?;
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default())).unwrap();
    let (gpu, queue) = block_on(adapter.request_device(&Default::default())).unwrap();
    let device =
        WgpuDevice::on_device(&adapter, gpu.clone(), queue.clone(), &WgpuOptions::default());
    Some((gpu, queue, Arc::new(device)))
}

#[test]
fn a_graph_runs_between_the_hosts_buffers() {
    let Some((gpu, queue, device)) = host("host::graph") else { return };
    let buffer = |size, usage| {
        gpu.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    };
    let x = buffer(8, BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    let y = buffer(8, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
    let settings = Settings::for_model(example("mlp")).unwrap();
    let mut xor = Function::load_on(&settings, device.clone()).unwrap();
    let program = xor.program(&Sizes::new().with("rows", 1)).unwrap();

    for wrong in [buffer(4, BufferUsages::COPY_SRC), y.clone()] {
        assert!(matches!(program.write_from("x", &device.adopt(wrong)), Err(Error::Input(_))));
    }
    for (mode, pair) in
        [(Mode::Graph, [0.0, 1.0]), (Mode::Graph, [1.0, 1.0]), (Mode::Eager, [1.0, 0.0])]
    {
        queue.write_buffer(&x, 0, &pair.map(f32::to_le_bytes).concat());
        program.write_from("x", &device.adopt(x.clone())).unwrap();
        program.run(mode).unwrap();
        program.read_into("y", &device.adopt(y.clone())).unwrap();
        device.submit().unwrap();
        y.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        gpu.poll(PollType::wait_indefinitely()).unwrap();
        let differs = f32::from_le_bytes(y.get_mapped_range(..).unwrap()[4..].try_into().unwrap());
        y.unmap();
        assert!((differs - (pair[0] - pair[1]).abs()).abs() < 0.02, "{pair:?} gave {differs}");
    }
}

#[test]
fn a_model_runs_on_the_hosts_device() {
    let Some((_, _, device)) = host("host::model") else { return };
    let mut model = Model::load_on(Settings::for_model(fixture("llama")).unwrap(), device).unwrap();
    let (tokens, expected) = expected("llama");
    let mut options = strata_graph::Options::default();
    options.logits = true;
    let token = model.generate_with(tokens[..1].to_vec(), &options, |_, _| {}).unwrap().next();
    assert_close(&[token.unwrap().unwrap().logits], &expected[..1], "on the host's device");
}
