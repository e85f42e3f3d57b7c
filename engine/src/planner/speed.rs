//! A rough estimate of decode speed, which needs no weight of the model.
//!
//! A decode step spends its time reading weights and launching kernels. The plan tells how much of
//! each falls to each device. A short chain of products with random weights, of the same type and
//! with as many bytes to a launch, then tells how long the device takes for that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use strata_core::conformance::random::{self, Rng};
use strata_core::task::Work;
use strata_core::{Builder, DType, Device, Gate, Mode, Plan, Session, Sizes, Stage, Tensor, dims};
use strata_models::{Checkpoint, Residence, Split};

use super::budget::Budget;
use crate::{Bucket, ModelLayout, Output, Result};

/// The most bytes of weights in a chain. It is several times a processor's largest cache.
const MAX_CHAIN_BYTES: f64 = (256 << 20) as f64;
/// A chain's matrices have sides that are multiples of this, as every block format allows.
const SIDE_STEP: usize = 256;
/// A chain is timed this many times, and the fastest counts.
const RUNS: usize = 5;
/// How many passes through the chain are queued for each timing.
const QUEUED: usize = 4;

/// About how fast one sequence decodes, while its context is short and without drafts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SpeedEstimate {
    pub tokens_per_second: f64,
    /// The bytes of weights that each token reads.
    pub bytes_per_token: u64,
    /// Whether some weights stay on disk. The estimate leaves out the time to read them from there.
    pub reads_disk: bool,
}

/// What one device does for one token.
#[derive(Clone, Default)]
struct Workload {
    launches: usize,
    /// The bytes of weights that it reads, by their type.
    bytes: HashMap<DType, f64>,
}

impl Budget {
    /// Estimates the speed of decoding. It briefly takes about 256 MiB on each device.
    pub fn estimate_speed(&self, model: &Checkpoint) -> Result<SpeedEstimate> {
        let config = self.config();
        let mut on_devices = vec![Workload::default(); self.group.len()];
        let mut on_host = Workload::default();
        for stage in &self.decode_plan(model)?.stages {
            let Work::Project(project) = &stage.task.work else {
                on_devices[stage.device].launches += 1;
                continue;
            };
            // Experts are taken to be used evenly, which is the worst case for a cache.
            let cache = project.experts.and(self.group[stage.device].expert_cache.as_ref());
            let hits = cache.map_or(1.0, |cache| cache.share);
            on_devices[stage.device].add(stage, hits);
            if hits < 1.0 {
                on_host.add(stage, 1.0 - hits);
            }
        }

        let timed = self.group.iter().zip(&on_devices).map(|(x, work)| work.seconds(&x.device));
        let times = timed.collect::<Result<Vec<_>>>()?.into_iter();
        let on_devices_time = match config.split {
            Some(Split::Tensor) => times.fold(0.0, f64::max),
            _ => times.sum(),
        };
        let on_host_time = self.cpu().map_or(Ok(0.0), |cpu| on_host.seconds(cpu))?;
        let bytes: f64 = on_devices.iter().chain([&on_host]).map(Workload::total_bytes).sum();
        Ok(SpeedEstimate {
            tokens_per_second: 1.0 / (on_devices_time + on_host_time),
            bytes_per_token: bytes.round() as u64,
            reads_disk: [config.experts, config.cpu_weights].contains(&Some(Residence::Disk)),
        })
    }

    /// Returns the launches of a step with one token.
    fn decode_plan(&self, model: &Checkpoint) -> Result<Plan> {
        let config = self.config();
        let devices = self.group.len();
        let layout = ModelLayout::new(model, config, 1)?;
        let graph = layout.graph(model)?;
        let graph = Arc::new(config.placement(&graph, devices)?.apply(graph, devices)?);
        let bucket = Bucket::holding(1, 1, Output::Token);
        let sizes = bucket.sizes(layout.sequences);
        let fuse = config.fuses_on(self.first_device().device.info());
        Ok(Plan::outline(&graph, &sizes, &layout.outputs(bucket), fuse, |_, _| Ok(Vec::new()))?)
    }
}

impl Workload {
    /// Counts the launch of a product, and `share` of the weights that it reads.
    fn add(&mut self, stage: &Stage, share: f64) {
        let task = &stage.task;
        let Work::Project(project) = &task.work else { return };
        self.launches += 1;
        for weight in project.projections.iter().flat_map(|x| &x.weights).map(|&id| task.spec(id)) {
            let chosen = |ids| task.spec(ids).row_len() as f64 / weight.shape[0] as f64;
            let bytes = weight.bytes() as f64 * project.experts.map_or(1.0, chosen);
            *self.bytes.entry(weight.dtype).or_default() += share * bytes;
        }
    }

    fn total_bytes(&self) -> f64 {
        self.bytes.values().sum()
    }

    /// Returns how long a device takes for this work.
    fn seconds(&self, device: &Arc<dyn Device>) -> Result<f64> {
        let Some((&dtype, _)) = self.bytes.iter().max_by(|a, b| a.1.total_cmp(b.1)) else {
            return Ok(0.0);
        };
        let bytes_per_weight = dtype.block_bytes() as f64 / dtype.block_len() as f64;
        let per_launch = (self.total_bytes() / self.launches as f64).min(MAX_CHAIN_BYTES / 2.0);
        let steps = (per_launch / bytes_per_weight).sqrt() / SIDE_STEP as f64;
        let side = SIDE_STEP * (steps.round() as usize).max(1);
        let matrix_bytes = (side * side) as f64 * bytes_per_weight;
        let wanted = self.total_bytes() / matrix_bytes;
        let count = wanted.min(MAX_CHAIN_BYTES / matrix_bytes).ceil() as usize;
        Ok(time_chain(device, dtype, side, count)? * wanted / count as f64)
    }
}

/// Returns the seconds in which a device multiplies a vector by `count` square matrices in turn.
fn time_chain(device: &Arc<dyn Device>, dtype: DType, side: usize, count: usize) -> Result<f64> {
    let scale = (side as f32).powf(-0.5);
    let matrix = random::tensor(&mut Rng::with_seed(0), dtype, &[side, side], scale)?;
    let g = Builder::new();
    let mut x = g.input("x", DType::F32, dims![1, side])?;
    for index in 0..count {
        // Each is a copy, or the processor would find all but the first in its cache.
        let copy = Tensor::new(dtype, matrix.shape(), matrix.bytes().to_vec())?;
        x = g.matmul(x, g.constant(&format!("w{index}"), copy))?;
    }
    g.output("y", x)?;
    let mut session = Session::new(g.finish(), device.clone())?;
    session.options.gate = Gate::Open;
    let mut program = session.prepare(&Sizes::default(), &["y"])?;
    program.write_f32("x", 0, &vec![1.0; side])?;
    let mut fastest = f64::INFINITY;
    for _ in 0..RUNS {
        let started = Instant::now();
        // A GPU is kept busy, as it is while decoding.
        (0..QUEUED).try_for_each(|_| program.run(Mode::Graph))?;
        program.wait()?;
        fastest = fastest.min(started.elapsed().as_secs_f64() / QUEUED as f64);
    }
    Ok(fastest)
}
