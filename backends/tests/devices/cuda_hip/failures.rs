//! What users are told when something is missing or broken.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_backends::cuda_hip::{self, CudaHipDevice, CudaHipOptions, Vendor};
use strata_core::{Builder, DType, Device, Error, Mode, Result, Session, Sizes, Tensor, dims};

use super::{options, stand_in, stand_in_gpu, stand_in_options};
use crate::support::needed;

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("it must fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

/// Runs one kernel.
fn double(device: Arc<dyn Device>, deadline: Duration) -> Result<Vec<f32>> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![3])?;
    g.output("y", g.add(x, x)?)?;
    let mut session = Session::new(g.finish(), device)?;
    session.options.deadline = deadline;
    session.options.cache = None;
    let mut program = session.prepare(&Sizes::new(), &["y"])?;
    program.write("x", &Tensor::from_f32(&[3], vec![1.0, 2.0, -4.0])?)?;
    program.run(Mode::Eager)?;
    Ok(program.read("y")?.to_f32())
}

const LONG_DEADLINE: Duration = Duration::from_secs(600);

#[test]
fn the_real_runtime_has_every_function() {
    let installed = cuda_hip::Compiler::load(Vendor::Amd, &CudaHipOptions::default());
    if needed("hip", installed).is_some() {
        // A function that it lacked would be named instead.
        let found = cuda_hip::devices(Vendor::Amd, &CudaHipOptions::default());
        if found.is_err() {
            assert_says(found, &["ROCm finds no device", "/dev/kfd"]);
        }
    }
}

#[test]
fn a_missing_library_is_named() {
    let empty = tempfile::tempdir().unwrap();
    let nowhere = options(Some(empty.path()));
    assert_says(
        cuda_hip::devices(Vendor::Amd, &nowhere),
        &["amdhip64", "not found", "install ROCm 6"],
    );
    assert_says(cuda_hip::devices(Vendor::Nvidia, &nowhere), &["cuda", "install NVIDIA's driver"]);
    assert_says(cuda_hip::Compiler::load(Vendor::Amd, &nowhere), &["hiprtc", "ROCM_PATH"]);
    assert_says(cuda_hip::Compiler::load(Vendor::Nvidia, &nowhere), &["`cuda` extra", "CUDA_PATH"]);
}

#[test]
fn an_old_or_damaged_runtime_is_named() {
    let Some(_) = stand_in_options() else { return };
    let root = tempfile::tempdir().unwrap();
    let old = options(Some(root.path()));
    let library = root.path().join("lib/libamdhip64.so.5");
    fs::create_dir(root.path().join("lib")).unwrap();
    fs::write(&library, "not a library").unwrap();
    assert_says(cuda_hip::devices(Vendor::Amd, &old), &["so.5 does not load", "install ROCm 6"]);

    let source = root.path().join("old.cpp");
    fs::write(&source, "extern \"C\" int hipInit(unsigned) { return 0; }").unwrap();
    let built = Command::new("g++").arg(source).args(["-shared", "-o"]).arg(&library).status();
    assert!(built.unwrap().success());
    assert_says(cuda_hip::devices(Vendor::Amd, &old), &["so.5 is too old", "install ROCm 6"]);
}

#[test]
fn a_gpu_that_the_compiler_does_not_know_is_listed_and_refused() {
    let Some(options) = stand_in_options() else { return };
    let listed = cuda_hip::devices(Vendor::Amd, &options).unwrap();
    let unknown = stand_in::gpu_index("gfx803");
    assert_eq!(listed[unknown].features, ["gfx803", "subgroups of 64"]);
    assert_eq!((listed[0].memory, listed[0].driver.as_str()), (Some(1 << 30), "ROCm 6.3"));
    let open = |index| CudaHipDevice::open(Vendor::Amd, index, &options);
    assert_says(open(unknown), &["ROCm 6.3 cannot compile for gfx803", "--backend wgpu"]);
    assert_says(open(stand_in::gpu_index("gfx950")), &["gfx950 needs ROCm 7.0 or later, not 6.3"]);
    assert_says(open(listed.len()), &["has no device"]);
    assert_says(cuda_hip::GpuArchitecture::parse("sm_61"), &["sm_61", "sm_75 and later"]);
}

#[test]
fn a_failed_compile_gives_the_compilers_words() {
    let Some(gpu) = stand_in_gpu("cannot_compile") else { return };
    let words = ["kernel_map does not compile for gfx1102", "--backend wgpu", "no_such_type"];
    assert_says(double(gpu, LONG_DEADLINE), &words);
}

#[test]
fn a_damaged_cache_entry_is_compiled_again() {
    let Some(mut options) = stand_in_options() else { return };
    let cache = tempfile::tempdir().unwrap();
    options.cache = Some(cache.path().into());
    let run = |options: &CudaHipOptions| {
        let gpu = Arc::new(CudaHipDevice::open(Vendor::Amd, 0, options).unwrap());
        assert_eq!(double(gpu, LONG_DEADLINE).unwrap(), [2.0, 4.0, -8.0]);
    };
    run(&options);
    let entry = fs::read_dir(cache.path()).unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&entry).unwrap();
    let written = || entry.metadata().unwrap().modified().unwrap();
    let first = written();
    run(&options);
    assert_eq!(written(), first, "a sound entry is used as it is");

    let mut flipped = whole.clone();
    flipped[8] ^= 1;
    for damaged in [flipped, whole[..whole.len() / 2].to_vec(), Vec::new()] {
        fs::write(&entry, &damaged).unwrap();
        run(&options);
        assert_ne!(fs::read(&entry).unwrap(), damaged);
    }
    // A cache that cannot be written costs only time.
    options.cache = Some(entry.join("beneath a file"));
    run(&options);
}

#[test]
fn a_hang_ends_at_the_deadline() {
    let Some(gpu) = stand_in_gpu("hangs") else { return };
    let started = Instant::now();
    let result = double(gpu, Duration::from_millis(200));
    assert_says(result, &["Stand-in gfx1100 (hip) gave no answer within 0.2 s"]);
    assert!(started.elapsed() < Duration::from_secs(100), "freeing waited for the GPU");
}

#[test]
fn a_lost_gpu_is_named() {
    let Some(gpu) = stand_in_gpu("is_lost") else { return };
    assert_says(
        double(gpu, LONG_DEADLINE),
        &["Stand-in gfx1100 (hip) failed", "was lost", "(error 719)"],
    );
}

#[test]
fn memory_is_checked() {
    let (Some(gpu), Some(other)) = (stand_in_gpu("works"), stand_in_gpu("works")) else {
        return;
    };
    assert!(matches!(gpu.allocate(2 << 30), Err(Error::OutOfMemory { .. })));
    let buffer = gpu.allocate(64).unwrap();
    assert_says(gpu.write(&buffer, 60, &[0; 8]), &["8 bytes at 60"]);
    assert_says(gpu.read(&buffer, usize::MAX, 4), &["leave a buffer of 64"]);
    assert_says(other.write(&buffer, 0, &[0; 4]), &["did not make it"]);
}

#[test]
fn transfers_keep_their_order_through_few_pinned_buffers() {
    let Some(gpu) = stand_in_gpu("works") else { return };
    let words = Vec::from_iter(0..(13_u32 << 20));
    let large: &[u8] = bytemuck::cast_slice(&words);
    let buffer = gpu.allocate(large.len()).unwrap();
    let reads = (0..200_u8).map(|round| {
        gpu.write(&buffer, 4, &[round; 4]).unwrap();
        gpu.read(&buffer, 0, 8).unwrap()
    });
    let reads = Vec::from_iter(reads);
    gpu.write(&buffer, 0, large).unwrap();
    let whole = gpu.read(&buffer, 0, large.len()).unwrap();
    drop(buffer);
    assert!(whole.wait(LONG_DEADLINE).unwrap() == large);
    for (round, read) in (0..).zip(reads) {
        assert_eq!(read.wait(LONG_DEADLINE).unwrap(), [[0; 4], [round; 4]].concat());
    }
}

/// The stand-in runs a queue only when something waits for it, so a missing order shows.
#[test]
fn a_peer_copy_takes_its_turn_in_both_queues() -> Result<()> {
    let gpus = ["gfx1100", "gfx1201", "gfx942"].map(stand_in_gpu);
    let [Some(gpu), Some(peer), Some(non_peer)] = gpus else { return Ok(()) };
    let from = gpu.allocate(4)?;
    let to = peer.allocate(4)?;
    assert!(peer.reaches(&from) && !non_peer.reaches(&from));
    assert_says(non_peer.copy(&from, &non_peer.allocate(4)?, 4), &["did not make it"]);
    for waits_for_the_source in [false, true] {
        gpu.write(&from, 0, b"sent")?;
        peer.write(&to, 0, b"none")?;
        peer.copy(&from, &to, 4)?;
        gpu.write(&from, 0, b"late")?;
        if waits_for_the_source {
            gpu.wait(Duration::from_secs(9))?;
        }
        assert_eq!(peer.read(&to, 0, 4)?.wait(Duration::from_secs(9))?, b"sent");
    }
    Ok(())
}
