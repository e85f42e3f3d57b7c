//! Layers with the shapes of real models and random weights, for timing a device with no download.
//!
//! Each is loaded through a [`Session`], so the gate has checked its kernels before they are timed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::conformance::{TinyDecoder, random};
use strata_core::decoder::{
    KvCacheShape, LOGITS, PAGES, POSITIONS, SEQUENCES, SLOTS, TOKENS, WANTED,
};
use strata_core::{
    Builder, DType, DeltaRule, Device, DeviceKind, Mode, PADDING, Pairing, Program, Result, Runs,
    Session, Sizes, dims,
};

const PAGE_SIZE: usize = 64;
const OUTPUT: &str = "output";

/// A part of a model whose speed matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layers {
    /// Two layers of a dense model of 8 billion Q4_K weights, which no GPU's cache holds.
    Dense,
    /// One IQ3_XXS matrix of 128 experts, of which each token takes 8.
    Experts,
    /// The gated delta rule of a hybrid model.
    DeltaRule,
}

/// [`Layers`] on one device.
pub struct Benchmark {
    layers: Layers,
    session: Session,
    /// The tokens that are in the KV cache before a step.
    pub depth: usize,
    /// The rows of a prefill step.
    pub prefill_rows: usize,
}

impl Benchmark {
    const EXPERTS: usize = 128;
    const CHOSEN_EXPERTS: usize = 8;

    /// Builds the layers. Where the CPU does the work, steps are shorter, and a software GPU also
    /// gets far smaller weights.
    pub fn new(device: &Arc<dyn Device>, layers: Layers) -> Result<Self> {
        let (scale, depth, prefill_rows) = match device.info().kind {
            DeviceKind::Discrete | DeviceKind::Integrated => (8, 4096, 512),
            DeviceKind::Cpu => (8, 512, 32),
            DeviceKind::Software => (1, 64, 16),
        };
        let graph = match layers {
            Layers::Dense => {
                let pages = usize::div_ceil(depth + prefill_rows, PAGE_SIZE);
                let page_size = PAGE_SIZE;
                let dtype = DType::F16;
                let cache = KvCacheShape { dtype, page_size, pages, pages_per_sequence: pages };
                dense(scale).graph(cache)?
            }
            Layers::Experts => experts(scale)?.finish(),
            Layers::DeltaRule => delta_rule(scale)?.finish(),
        };
        Ok(Self { layers, session: Session::new(graph, device.clone())?, depth, prefill_rows })
    }

    /// Loads a step of `rows` tokens, writes its inputs and runs it once.
    pub fn step(&mut self, rows: usize) -> Result<Program> {
        let sizes = Sizes::new().with(TOKENS, rows).with(SEQUENCES, 1).with(WANTED, 1);
        let output = if self.layers == Layers::Dense { LOGITS } else { OUTPUT };
        let mut program = self.session.prepare(&sizes, &[output])?;
        let ids = |range: std::ops::Range<usize>| Vec::from_iter(range.map(|id| id as u32));
        let mut rng = random::Rng::with_seed(0);
        match self.layers {
            Layers::Dense => {
                let positions = ids(self.depth..self.depth + rows);
                program.write_u32(POSITIONS, 0, &positions)?;
                program.write_u32(SLOTS, 0, &positions)?;
                program.write_u32(PAGES, 0, &ids(0..(self.depth + rows).div_ceil(PAGE_SIZE)))?;
            }
            Layers::Experts => {
                let mut order = ids(0..Self::EXPERTS);
                for row in 0..rows {
                    rng.shuffle(&mut order);
                    let start = row * Self::CHOSEN_EXPERTS;
                    program.write_u32("ids", start, &order[..Self::CHOSEN_EXPERTS])?;
                }
            }
            Layers::DeltaRule => {
                // One run, which starts from slot 0 and ends in it.
                let between = vec![PADDING; rows - 1];
                program.write_u32("from", 0, &[&[0], &between[..]].concat())?;
                program.write_u32("to", 0, &[&between[..], &[0]].concat())?;
            }
        }
        program.run(Mode::Eager)?;
        program.wait().map(|()| program)
    }

    /// Returns the time that a request of 4 prompt tokens for each new one takes in these layers.
    pub fn time_request(&mut self) -> Result<Duration> {
        let mut prefill = self.step(self.prefill_rows)?;
        let mut decode = self.step(1)?;
        decode.record()?;
        let mut best = Duration::MAX;
        // The best of several counts, since a GPU takes a moment to raise its clock.
        for _ in 0..5 {
            let started = Instant::now();
            prefill.run(Mode::Eager)?;
            (0..self.prefill_rows / 4).try_for_each(|_| decode.run(Mode::Graph))?;
            decode.wait()?;
            best = best.min(started.elapsed());
        }
        Ok(best)
    }
}

/// At a `scale` of 8, these are Llama 3 8B's shapes.
fn dense(scale: usize) -> TinyDecoder {
    TinyDecoder {
        weights: DType::Q4_K,
        hidden_size: 512 * scale,
        intermediate_size: 1792 * scale,
        heads: 4 * scale,
        kv_heads: scale,
        head_dim: 128,
        window: None,
        ..TinyDecoder::default()
    }
}

/// A product of experts. At a `scale` of 8, each is 768 by 2,048, as in a real model.
fn experts(scale: usize) -> Result<Builder> {
    let g = Builder::new();
    let shape = [Benchmark::EXPERTS, 96 * scale, 256 * scale];
    let stack = random::tensor(&mut random::Rng::with_seed(0), DType::IQ3_XXS, &shape, 0.02)?;
    let x = g.input("x", DType::F32, dims![TOKENS, shape[2]])?;
    let ids = g.input("ids", DType::U32, dims![TOKENS, Benchmark::CHOSEN_EXPERTS])?;
    g.output(OUTPUT, g.expert_matmul(x, g.constant("experts", stack), ids, None)?)?;
    Ok(g)
}

/// A delta rule. At a `scale` of 8 it has 48 heads of 128, as in a real model.
fn delta_rule(scale: usize) -> Result<Builder> {
    let g = Builder::new();
    let key_heads = 2 * scale;
    let heads = 6 * scale;
    let head_dim = 128;
    let floats = |name, len: usize| g.input(name, DType::F32, dims![TOKENS, len]);
    let ids = |name| g.input(name, DType::U32, dims![TOKENS]);
    let qkv = floats("qkv", (2 * key_heads + heads) * head_dim)?;
    let inputs = [qkv, floats("log_decay", heads)?, floats("beta", heads)?];
    let state = g.state("state", DType::F32, &[2, heads, head_dim, head_dim])?;
    let runs = Runs { from: ids("from")?, to: ids("to")? };
    let settings = DeltaRule { pairing: Pairing::Grouped, eps: 1e-6 };
    g.output(OUTPUT, g.delta_rule(state, inputs, runs, settings)?)?;
    Ok(g)
}
