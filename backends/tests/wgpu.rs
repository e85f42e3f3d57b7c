//! Tests of the wgpu backend, which run in a process of their own. ROCm and software Vulkan each
//! bring an LLVM, and the two share some symbols, so the second to compile crashes.

#![cfg(feature = "wgpu")]

#[path = "devices/bounds.rs"]
mod bounds;
#[path = "devices/sequences.rs"]
mod sequences;
#[path = "devices/support.rs"]
mod support;
#[path = "devices/uploads.rs"]
mod uploads;

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use strata_backends::wgpu::{Tuning, UploadPath, WgpuDevice, WgpuOptions};
use strata_core::compare::TASK_ERROR;
use strata_core::{
    Builder, Cost, DType, Device, DeviceKind, Gate, Launch, Mode, Result, Session, Sizes, Tensor,
    conformance, dims,
};

use crate::support::{ShaderSample, Spy, conform, needed, samples};

fn device(plain: bool) -> Option<Arc<dyn Device>> {
    let mut options = WgpuOptions::default();
    options.checked = true;
    options.plain = plain;
    Some(Arc::new(needed("wgpu", WgpuDevice::open_with(0, &options))?))
}

/// Returns whether to run a case. Software Vulkan takes seconds to compile a kernel, and all
/// kernels decode a format with the same function. So each format runs in one pair of them, unless
/// `STRATA_EVERY_KERNEL` is set.
fn is_wanted(case: &str, every_format_in: &str) -> bool {
    let is_format = case.ends_with("/plain") && !case.ends_with("/q6_k/plain");
    !is_format
        || case.starts_with(every_format_in)
        || std::env::var_os("STRATA_EVERY_KERNEL").is_some()
}

#[test]
fn conforms() {
    if let Some(device) = device(false) {
        conform(&device, 0, |case| is_wanted(case, "project/f16"));
    }
}

#[test]
fn conforms_with_no_feature_and_default_limits() {
    in_its_own_process(|| {
        let Some(device) = device(true) else { return };
        assert_eq!((device.info().features.len(), device.info().max_buffer), (0, 128 << 20));
        conform(&device, 0, |case| is_wanted(case, "project/"));
    });
}

/// Runs a test in a child process. Software Vulkan compiles one kernel at a time in a process,
/// which would leave a core idle.
fn in_its_own_process(test: impl FnOnce()) {
    const APART: &str = "STRATA_TEST_APART";
    if std::env::var_os(APART).is_some() {
        return test();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact"]).env(APART, "1");
    let output = child.stderr(Stdio::inherit()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

/// Software Vulkan runs its commands one by one, so only this layer can show a missing barrier.
#[test]
fn vulkans_validation_layer_finds_no_fault() {
    const VARIABLE: &str = "STRATA_TEST_VULKAN_VALIDATION";
    let prefix = std::env::var(VARIABLE).map_err(|error| format!("{VARIABLE}: {error}"));
    let Some(prefix) = needed("validation", prefix) else { return };
    let tests = ["no_call_reaches", "uploads_keep", "random_graphs", "writes_of_any_size"];
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(tests)
        .env("LD_LIBRARY_PATH", format!("{libraries}:{prefix}/lib"))
        .env("VK_LAYER_PATH", format!("{prefix}/share/vulkan/explicit_layer.d"))
        .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        .env("VK_LAYER_REPORT_FLAGS", "error,info")
        .env("VK_LAYER_VALIDATE_SYNC", "1")
        .env("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
        // naga gives every array a stride, also where SPIR-V wants none. Drivers ignore it there.
        .env("VK_LAYER_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains(&format!("ok. {} passed", tests.len())), "{printed}");
    assert!(printed.contains("SYNCHRONIZATION"), "the layer was not active: {printed}");
    assert!(!printed.contains("Validation Error"), "{printed}");
}

#[test]
fn matvec_conforms_when_it_is_spread_over_the_cores() {
    let mut options = WgpuOptions::default();
    options.checked = true;
    options.tuning = Some(Tuning { cores: Some(8), ..Tuning::small() });
    if let Some(device) = needed("wgpu", WgpuDevice::open_with(0, &options)) {
        let cases =
            ["q4_k/gated", "mixed types", "biases and clamps", "iq2_xxs/plain", "iq3_xxs/plain"];
        let target = device.target().clone();
        let spy = Arc::new(Spy::default());
        for device in [Arc::new(device) as _, spy.clone() as _] {
            conform(&device, 0, |case| cases.iter().any(|x| case.ends_with(x)));
        }
        let threads = |sample: &ShaderSample| {
            let value = sample.shader.source.split_once("const THREADS = ")?.1;
            value.split_once('u')?.0.parse::<u32>().ok()
        };
        let threads = Vec::from_iter(samples(&target, &spy.tasks()).iter().filter_map(threads));
        assert!(threads.iter().any(|count| !count.is_power_of_two()), "{threads:?}");
    }
}

#[test]
fn no_call_reaches_outside_a_buffer() -> Result<()> {
    let device = needed("wgpu", WgpuDevice::open(0));
    device.map_or(Ok(()), |device| bounds::check(&(Arc::new(device) as _)))
}

#[test]
fn uploads_keep_their_order_on_every_path() -> Result<()> {
    for path in [UploadPath::CopyQueue, UploadPath::MainQueue, UploadPath::Staged] {
        let mut options = WgpuOptions::default();
        options.upload = path;
        let Some(device) = needed("wgpu", WgpuDevice::open_with(0, &options)) else { break };
        if device.info().kind == DeviceKind::Software && device.info().driver.contains("Vulkan") {
            assert_eq!(device.bus().unwrap().can_pin(), path != UploadPath::Staged);
        }
        uploads::check(&device)?;
    }
    Ok(())
}

#[test]
fn writes_of_any_size_arrive_in_order() -> Result<()> {
    const BYTES: usize = 1 << 20;
    let Some(device) = device(false) else { return Ok(()) };
    let [buffer, copy] = [device.allocate(BYTES)?, device.allocate(BYTES)?];
    let mut expected = vec![0; BYTES];
    for (index, len) in [300 << 10, 128 << 10, (64 << 10) + 4, 4, 0].into_iter().enumerate() {
        let bytes = Vec::from_iter((0..len).map(|at| (1 + index + at % 251) as u8));
        expected[12 * index..][..len].copy_from_slice(&bytes);
        device.write(&buffer, 12 * index, &bytes)?;
    }
    device.copy(&buffer, &copy, BYTES)?;
    device.write(&buffer, 0, &[0; 64])?;
    assert!(device.read(&copy, 0, BYTES)?.wait(Duration::from_secs(60))? == expected);
    Ok(())
}

#[test]
fn what_another_device_made_is_refused() -> Result<()> {
    let Some((own, other)) = device(false).zip(device(false)) else { return Ok(()) };
    let launch = |device: &Arc<dyn Device>| -> Result<Launch> {
        let g = Builder::new();
        let x = g.input("x", DType::F32, dims![1, 64])?;
        g.output("y", g.add(x, x)?)?;
        let mut session = Session::new(g.finish(), device.clone())?;
        session.options.gate = Gate::Open;
        Ok(session.prepare(&Sizes::new(), &["y"])?.launches()[0].clone())
    };
    let (ours, theirs) = (launch(&own)?, launch(&other)?);
    assert!(own.write(&theirs.buffers[0], 0, &[0; 4]).is_err());
    assert!(own.launch(&Launch { buffers: theirs.buffers.clone(), ..ours.clone() }).is_err());
    assert!(own.launch(&Launch { kernel: theirs.kernel.clone(), ..ours.clone() }).is_err());
    own.write(&ours.buffers[0], 0, &1.5_f32.to_le_bytes())?;
    own.launch(&ours)?;
    assert!(own.replay(&other.record(&[theirs])?).is_err());
    let sum = own.read(&ours.buffers[1], 0, 4)?.wait(Duration::from_secs(60))?;
    assert_eq!(sum, 3.0_f32.to_le_bytes(), "queued work was lost");
    Ok(())
}

#[test]
fn random_graphs_agree_fused_and_unfused_in_both_modes() {
    let Some(device) = device(false) else { return };
    for seed in 0..4 {
        let result = conformance::random_graph(seed).run(&device, 0);
        assert!(result.is_ok(), "seed {seed}: {result:?}");
    }
}

#[test]
fn recurrent_state_and_chosen_blocks_hold_at_length() -> Result<()> {
    let Some(device) = device(false) else { return Ok(()) };
    let drift = sequences::drift(&device, 500, DType::F32)?;
    assert!(drift < TASK_ERROR, "{drift:e}");
    sequences::check_cuts(&device, &[&[1; 16], &[8, 8]])?;
    sequences::check_longest_choice(&device)
}

#[test]
fn no_submission_passes_the_limit_in_either_mode() -> Result<()> {
    const LEN: usize = 64;
    // Two of the products fit one submission, and three do not.
    let limit = Cost { bytes: f64::INFINITY, flops: 2.5 * (2 * LEN * LEN) as f64 };
    for mode in [Mode::Eager, Mode::Graph] {
        let mut options = WgpuOptions::default();
        options.submission_limit = Some(limit);
        let Some(device) = needed("wgpu", WgpuDevice::open_with(0, &options)) else { break };
        let device = Arc::new(device);
        let g = Builder::new();
        let twice = (0..LEN * LEN).map(|i| if i / LEN == i % LEN { 2.0 } else { 0.0 });
        let twice = g.constant("twice", Tensor::from_f32(&[LEN, LEN], twice.collect())?);
        let x = g.input("x", DType::F32, dims![1, LEN])?;
        g.output("y", (0..7).try_fold(x, |x, _| g.matmul(x, twice))?)?;
        let mut session = Session::new(g.finish(), device.clone())?;
        session.options.gate = Gate::Open;
        let mut program = session.prepare(&Sizes::new(), &["y"])?;
        program.write("x", &Tensor::from_f32(&[1, LEN], vec![1.0; LEN])?)?;
        (0..2).try_for_each(|_| program.run(mode))?;
        assert_eq!(program.read("y")?.to_f32(), [128.0; LEN]);
        assert_eq!(device.largest_submission(), 0.8, "{mode}");
    }
    Ok(())
}

#[test]
fn a_kernel_reads_ram_and_that_counts_for_more_of_a_submission() -> Result<()> {
    let mut options = WgpuOptions::default();
    options.upload = UploadPath::MainQueue;
    options.submission_limit = Some(Cost { bytes: 1e6, flops: f64::INFINITY });
    let Some(device) = needed("wgpu", WgpuDevice::open_with(0, &options)) else { return Ok(()) };
    if !device.memory_info().can_bind_ram {
        return Ok(());
    }
    let device = Arc::new(device);
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![1, 64])?;
    g.output("y", g.add(x, x)?)?;
    let mut session = Session::new(g.finish(), device.clone())?;
    session.options.gate = Gate::Open;
    let mut program = session.prepare(&Sizes::new(), &["y"])?;
    program.run(Mode::Eager)?;
    program.wait()?;
    let on_device = device.largest_submission();

    let mut launch = program.launches()[0].clone();
    launch.buffers[0] = device.allocate_in_ram(256)?;
    device.write(&launch.buffers[0], 4, &3.0_f32.to_le_bytes())?;
    device.launch(&launch)?;
    assert_eq!(program.read("y")?.to_f32()[..3], [0.0, 6.0, 0.0]);
    assert!(on_device > 0.0 && device.largest_submission() > 9.0 * on_device);
    Ok(())
}

/// Returns a device, and the wgpu device and queue that it runs on.
fn shared_device() -> Option<(WgpuDevice, wgpu::Device, wgpu::Queue)> {
    needed("wgpu", WgpuDevice::open(0))?;
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()));
    let adapter = adapter.unwrap();
    let (raw, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let options = WgpuOptions::default();
    Some((WgpuDevice::on_device(&adapter, raw.clone(), queue.clone(), &options), raw, queue))
}

#[test]
fn an_idle_device_starts_on_a_long_recording_before_all_of_it_is_encoded() -> Result<()> {
    let Some((device, raw, queue)) = shared_device() else { return Ok(()) };
    let device = Arc::new(device);
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![1, 64])?;
    let ones = g.constant("ones", Tensor::from_f32(&[1, 64], vec![1.0; 64])?);
    g.output("y", (0..400).try_fold(x, |x, _| g.add(x, ones))?)?;
    let mut session = Session::new(g.finish(), device.clone())?;
    session.options.gate = Gate::Open;
    session.options.fuse = false;
    let program = session.prepare(&Sizes::new(), &["y"])?;
    program.wait()?;

    // A read through wgpu itself sees only what has been submitted.
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: 256, usage, mapped_at_creation: false };
    let output = raw.create_buffer(&descriptor);
    let mut launches = program.launches().to_vec();
    launches.insert(0, launches[0].clone());
    *launches[0].buffers.last_mut().unwrap() = device.adopt(output.clone());
    device.replay(&device.record(&launches)?)?;
    let (sender, seen) = std::sync::mpsc::channel();
    wgpu::util::DownloadBuffer::read_buffer(&raw, &queue, &output.slice(..), move |bytes| {
        sender.send(bytes.unwrap()[..4].to_vec()).unwrap();
    });
    raw.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert_eq!(seen.recv().unwrap(), 1.0_f32.to_le_bytes());
    assert_eq!(program.read("y")?.to_f32(), [400.0; 64]);
    Ok(())
}

/// Software Vulkan's memory is the process's own, so the peak shows how many buffers lived at once.
#[test]
#[cfg(target_os = "linux")]
fn a_dropped_buffer_is_freed_before_the_next_is_allocated() {
    const BYTES: usize = 100 << 20;
    in_its_own_process(|| {
        let Some(device) = device(false).filter(|x| x.info().kind == DeviceKind::Software) else {
            return;
        };
        let before = strata_system::peak_rss().unwrap();
        for _ in 0..4 {
            drop(device.bus().unwrap().allocate_staging_buffer(BYTES).unwrap());
            device.write(&device.allocate(BYTES).unwrap(), 0, &[1; 4]).unwrap();
        }
        device.wait(Duration::from_secs(60)).unwrap();
        let growth = strata_system::peak_rss().unwrap() - before;
        assert!(growth < 2 * BYTES as u64, "{growth}");
    });
}

#[test]
fn a_buffer_that_was_bound_is_freed_when_it_is_dropped() -> Result<()> {
    const BYTES: usize = 32 << 20;
    let Some((device, raw, _)) = shared_device() else { return Ok(()) };
    let allocated = || {
        device.wait(Duration::from_secs(60)).unwrap();
        raw.generate_allocator_report().map(|report| report.total_allocated_bytes as usize)
    };
    let buffer = device.allocate(BYTES)?;
    for row in [[1, 2, 3, 4], [5, 6, 7, 8]] {
        device.bus().unwrap().scatter(&[(4, &row)], &buffer)?;
        assert_eq!(device.read(&buffer, 4, 4)?.wait(Duration::from_secs(60))?, row);
    }
    // Only Vulkan and DirectX 12 report their memory.
    let Some(before) = allocated() else { return Ok(()) };
    drop(buffer);
    assert!(allocated().unwrap() + BYTES <= before);
    Ok(())
}
