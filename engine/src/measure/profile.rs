//! Measures the time that each kernel of a step takes.

use std::ops::{ControlFlow, Range};
use std::time::Instant;

use strata_core::task::{Access, Task, Work};
use strata_core::{Cost, Device, Launch, Program, Stage};

use super::clock_ramp;
use crate::executor::prefill::buckets;
use crate::statistics::median;
use crate::{Bucket, Engine, Error, Output, Result, Sampler, StepPart};

/// A recording repeats its launches until they take about this long, which hides the cost of
/// submitting it.
const TARGET_SECONDS: f64 = 0.02;
/// The most launches that such repeats may add up to.
const MAX_LAUNCHES: usize = 1024;
const REPLAYS: usize = 3;

/// The timing of those launches of a step that share a kernel and the shapes of its operands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    pub kernel: String,
    /// The name of a node that the first of them computes.
    pub node: String,
    pub shapes: String,
    pub launches: usize,
    /// The time of one launch.
    pub seconds: f64,
    /// The fewest bytes that one launch must move.
    pub bytes: f64,
    /// The floating-point operations of one launch. Only matrix products and attention count.
    pub flops: f64,
}

/// The times of one step and of its kernels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The kernels, with the slowest in total first.
    pub kernels: Vec<KernelTime>,
    /// The time of all the launches, run in their own order.
    pub step_seconds: f64,
}

/// Profiles a step in which each of the first `sequences` has `rows` random tokens that follow
/// `depth` others.
pub fn measure(
    engine: &mut Engine,
    sequences: usize,
    rows: usize,
    depth: usize,
    sampler: Sampler,
) -> Result<Profile> {
    let bucket = run_step(engine, sequences, rows, depth, sampler)?;
    let cost = |task: &Task| task.cost_of_sequences(rows * sequences, depth, sequences);
    let profile = of_program(&**engine.device(), engine.program(bucket)?, cost)?;
    // Launches out of their order have filled the KV cache with nonsense.
    (0..sequences).try_for_each(|sequence| engine.truncate(sequence, 0))?;
    Ok(profile)
}

/// Profiles a program whose inputs are written, and leaves nonsense in its state. `cost` gives the
/// least work of a launch.
pub fn of_program(
    device: &dyn Device,
    program: &Program,
    cost: impl Fn(&Task) -> Cost,
) -> Result<Profile> {
    let time = |launches: &[Launch], name: &str| time(device, program, launches, name);
    let time_step = || time(program.launches(), "the whole step");
    let started = Instant::now();
    while started.elapsed() < clock_ramp(device) {
        time_step()?;
    }
    let step_seconds = time_step()?;

    let mut groups: Vec<(&Stage, Vec<Launch>)> = Vec::new();
    for (stage, launch) in program.plan().stages.iter().zip(program.launches()) {
        let is_alike = |other: &Stage| {
            other.kernel.name == stage.kernel.name && other.task.operands == stage.task.operands
        };
        match groups.iter_mut().find(|(first, _)| is_alike(first)) {
            Some((_, launches)) => launches.push(launch.clone()),
            None => groups.push((stage, vec![launch.clone()])),
        }
    }
    let timed = groups.iter().map(|(stage, launches)| {
        let Cost { bytes, flops } = cost(&stage.task);
        let last = stage.nodes.last().map(|&node| program.plan().graph[node].name.clone());
        Ok(KernelTime {
            kernel: stage.kernel.name.clone(),
            node: last.unwrap_or_default(),
            shapes: shapes(&stage.task),
            launches: launches.len(),
            seconds: time(launches, &stage.kernel.name)? / launches.len() as f64,
            bytes,
            flops,
        })
    });
    let mut kernels = timed.collect::<Result<Vec<_>>>()?;
    let total = |kernel: &KernelTime| kernel.seconds * kernel.launches as f64;
    kernels.sort_by(|a, b| total(b).total_cmp(&total(a)));
    Ok(Profile { kernels, step_seconds })
}

/// Runs the step once, to leave real inputs in its program and real keys in the KV cache.
fn run_step(
    engine: &mut Engine,
    sequences: usize,
    rows: usize,
    depth: usize,
    sampler: Sampler,
) -> Result<Bucket> {
    engine.check_fits(depth.saturating_add(rows))?;
    let mut random = fastrand::Rng::with_seed(0);
    let len = depth + rows;
    let tokens =
        Vec::from_iter((0..len * sequences).map(|_| random.u32(..engine.vocabulary() as u32)));
    let parts = |range: Range<usize>, wanted| {
        let each = tokens.chunks(len).map(|own| &own[range.clone()]).enumerate();
        Vec::from_iter(each.map(|(sequence, tokens)| StepPart {
            sequence,
            tokens,
            wanted,
            sampler,
        }))
    };
    let mut steps = engine.chunks(&parts(0..depth, 0), 0);
    steps.push(parts(depth..len, 1));
    engine.prepare(buckets(&steps, Output::Token))?;
    (0..sequences).try_for_each(|sequence| engine.truncate(sequence, 0))?;
    engine.prefill(&steps, Output::Token, &mut |_| ControlFlow::Continue(()))?;
    engine.drain("the step to profile")?;
    Ok(Bucket::holding(rows * sequences, sequences, Output::Token))
}

/// Returns the seconds that one pass over `launches` takes.
fn time(device: &dyn Device, program: &Program, launches: &[Launch], name: &str) -> Result<f64> {
    let replay = |passes: usize, replays: usize| -> Result<f64> {
        let repeated: Vec<_> = std::iter::repeat_n(launches, passes).flatten().cloned().collect();
        let recording = device.record(&repeated)?;
        let times = (0..replays).map(|_| {
            let started = Instant::now();
            device.replay(&recording)?;
            program.wait().map_err(|cause| Error::Step { step: name.into(), cause })?;
            Ok(started.elapsed().as_secs_f64() / passes as f64)
        });
        Ok(median(&times.collect::<Result<Vec<_>>>()?))
    };
    let passes = (TARGET_SECONDS / replay(1, 1)?) as usize;
    replay(passes.min(MAX_LAUNCHES / launches.len().max(1)).max(1), REPLAYS)
}

/// Describes the weights of a matrix product, and for any other task what it writes.
fn shapes(task: &Task) -> String {
    let is_shown = |access| match task.work {
        Work::Project(_) => access == Access::Weight,
        _ => matches!(access, Access::Write | Access::Update),
    };
    let operands = task.operands.iter().filter(|operand| is_shown(operand.access));
    operands.map(|operand| operand.spec.to_string()).collect::<Vec<_>>().join(", ")
}
