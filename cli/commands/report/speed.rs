//! The parts of a report that time a device: its hot kernels, and the bus to it.

use std::sync::Arc;
use std::time::Instant;

use strata_backends::benchmark::{Benchmark, Layers};
use strata_core::offload::StagingBuffer;
use strata_core::{DType, Device, Options, Tensor};
use strata_engine::profile::{self, KernelTime};

use super::peak::Peak;
use crate::failure::Result;

/// The size of a timed copy within a device, which is larger than any GPU's cache.
const COPY_BYTES: usize = 256 << 20;
/// A timed transfer over the bus is this many pieces of [`PIECE_BYTES`], as of experts.
const PIECES: usize = 32;
const PIECE_BYTES: usize = 2 << 20;
/// A kernel that takes less than this share of its step is left out.
const LEAST_SHARE: f64 = 0.02;

/// Returns a table of the hot kernels in prefill and in decode, with their shares of the peak.
pub fn kernels(device: &Arc<dyn Device>) -> Result<String> {
    let copied = copy_rate(&**device)?;
    let peak = Peak::of(&device.info().name);
    let basis = match peak {
        Some(Peak { gigabytes, teraflops }) => {
            format!("the card's nominal {gigabytes} GB/s and {teraflops} TFLOP/s")
        }
        None => {
            "that rate, since the nominal peak of this device is not known. Data that stays in \
                 a cache can pass 100%"
                .into()
        }
    };
    let mut lines = vec![
        format!("A copy reads and writes {copied:.1} GB/s. Shares are of {basis}.\n"),
        "| kernel | shapes | rows | µs | GB/s | of peak | TFLOP/s | of peak |".into(),
        "|---|---|--:|--:|--:|--:|--:|--:|".into(),
    ];
    let bandwidth = peak.map_or(copied, |peak| peak.gigabytes);
    for layers in [Layers::Dense, Layers::Experts, Layers::DeltaRule] {
        let mut benchmark = Benchmark::new(device, layers)?;
        for rows in [benchmark.prefill_rows, 1] {
            let depth = benchmark.depth;
            let timed =
                profile::of_program(&**device, &benchmark.step(rows)?, |x| x.cost(rows, depth))?;
            let is_hot = |x: &&KernelTime| {
                x.flops > 0.0 && x.seconds * x.launches as f64 >= LEAST_SHARE * timed.step_seconds
            };
            let hot = timed.kernels.iter().filter(is_hot);
            lines.extend(hot.map(|x| row(x, rows, bandwidth, peak.map(|peak| peak.teraflops))));
        }
    }
    Ok(lines.join("\n"))
}

fn row(time: &KernelTime, rows: usize, bandwidth: f64, arithmetic: Option<f64>) -> String {
    let KernelTime { kernel, shapes, seconds, .. } = time;
    let gigabytes = time.bytes / seconds / 1e9;
    let teraflops = time.flops / seconds / 1e12;
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    format!(
        "| {kernel} | {shapes} | {rows} | {:.1} | {gigabytes:.1} | {} | {teraflops:.3} | {} |",
        seconds * 1e6,
        percent(gigabytes / bandwidth),
        arithmetic.map(|peak| percent(teraflops / peak)).unwrap_or_default()
    )
}

/// Returns a list of the rates between the host and the device.
pub fn bus(device: &Arc<dyn Device>) -> Result<String> {
    let deadline = Options::default().deadline;
    let bytes = vec![1_u8; PIECES * PIECE_BYTES];
    let len = bytes.len();
    let buffer = device.allocate(len)?;
    let upload = rate(len, || device.write(&buffer, 0, &bytes).and(device.wait(deadline)))?;
    let download = rate(len, || device.read(&buffer, 0, len)?.wait(deadline).map(drop))?;
    let mut text = format!("- to the GPU: {upload:.1} GB/s\n- from the GPU: {download:.1} GB/s");
    if let Some(bus) = device.bus().filter(|bus| bus.can_pin()) {
        let stack = Tensor::new(DType::F32, &[PIECES, 512, PIECE_BYTES / 512 / 4], bytes)?;
        let staging = bus.allocate_staging_buffer(PIECES * StagingBuffer::stride(stack.spec()))?;
        let pinned = bus.pin(&stack)?;
        let experts = Vec::from_iter(0..PIECES);
        let sent = rate(len, || bus.send(&pinned, &experts, &staging)?.wait(deadline).map(drop))?;
        text += &format!("\n- to the GPU from pinned memory: {sent:.1} GB/s");
    }
    Ok(text)
}

/// Returns the GB/s that a copy within the device reads and writes together.
fn copy_rate(device: &dyn Device) -> Result<f64> {
    const COPIES: usize = 4;
    let len = COPY_BYTES.min(device.info().max_buffer) / 4 * 4;
    let from = device.allocate(len)?;
    let to = device.allocate(len)?;
    // Both are written in turn, since untouched pages may all be one page of zeros.
    rate(2 * COPIES * len, || {
        for _ in 0..COPIES / 2 {
            device.copy(&from, &to, len)?;
            device.copy(&to, &from, len)?;
        }
        device.wait(Options::default().deadline)
    })
}

/// Returns the GB/s of the fastest of a few runs of `work`, which moves that many bytes.
fn rate(bytes: usize, work: impl Fn() -> strata_core::Result<()>) -> Result<f64> {
    let mut best: f64 = 0.0;
    for _ in 0..3 {
        let started = Instant::now();
        work()?;
        best = best.max(bytes as f64 / started.elapsed().as_secs_f64() / 1e9);
    }
    Ok(best)
}
