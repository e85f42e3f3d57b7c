//! Times prefill and decode as a request runs them: sampling included, and the device drained.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use strata_core::offload::Activity;

use super::clock_ramp;
use crate::executor::prefill::buckets;
use crate::statistics::median;
use crate::{Bucket, Engine, Error, Output, Request, Result, StepPart};

/// What to time, for each of the engine's sequences. A phase with 0 tokens is skipped.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The tokens of the prefill phase.
    pub prompt: usize,
    /// The tokens of the decode phase.
    pub new: usize,
    /// The tokens that are in the KV cache before either phase.
    pub depth: usize,
    pub repeats: usize,
    /// Whether decode always takes in the tokens that it samples, and may draft. Otherwise it never
    /// drafts, and takes in random tokens where there is an expert cache.
    pub generates: bool,
}

impl Workload {
    /// Returns the context that it needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.prompt.max(self.new))
    }
}

/// The speed of one phase in each repeat, in tokens per second over all sequences.
#[derive(Clone, Debug)]
pub struct Rates {
    samples: Vec<f64>,
    experts: Option<(Activity, Duration)>,
    /// How many tokens were drafted over all the repeats, and how many of those were accepted.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

impl Rates {
    pub fn samples(&self) -> &[f64] {
        &self.samples
    }

    /// Returns the expert cache's activity over all the repeats, and how long they took.
    pub fn experts(&self) -> Option<(Activity, Duration)> {
        self.experts
    }

    pub fn median(&self) -> f64 {
        median(&self.samples)
    }

    /// Returns the lowest rate and the highest.
    pub fn range(&self) -> [f64; 2] {
        [f64::min, f64::max].map(|pick| self.samples.iter().copied().fold(f64::NAN, pick))
    }
}

/// The result of a benchmark. A phase that was skipped is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Speeds {
    pub prefill: Option<Rates>,
    pub decode: Option<Rates>,
}

/// Runs `workload` on random tokens, sampling as `template` does. `progress` is called after each
/// run, including the one that warms each phase up.
pub fn measure(
    engine: &mut Engine,
    workload: Workload,
    template: &Request,
    mut progress: impl FnMut(),
) -> Result<Speeds> {
    let Workload { prompt, new, depth, repeats, generates } = workload;
    if repeats == 0 {
        return Err(Error::Input("a benchmark needs at least one repeat".into()));
    }
    engine.check_fits(workload.context())?;
    let mut bench = BenchRunner {
        engine,
        template,
        generates,
        random: fastrand::Rng::with_seed(0),
        prefix: Vec::new(),
        drafted_tokens: 0,
        accepted_tokens: 0,
    };
    bench.fill(depth)?;
    let mut phase = |tokens: usize, prompt, steps| -> Result<Rates> {
        let sequences = bench.engine.sequences();
        let total = (tokens * sequences) as f64;
        (0..sequences).for_each(|x| bench.engine.kv_cache.rewind(x, &bench.prefix, depth));
        bench.engine.size_kv_cache(sequences, depth + tokens)?;
        let mut run = |bench: &mut BenchRunner| bench.time(prompt, steps).inspect(|_| progress());
        let mut warm = run(&mut bench)?;
        while warm < clock_ramp(&**bench.engine.device()) {
            warm += bench.time(prompt, steps)?;
        }
        bench.drafted_tokens = 0;
        bench.accepted_tokens = 0;
        let before = bench.engine.activity();
        let times = (0..repeats).map(|_| run(&mut bench)).collect::<Result<Vec<_>>>()?;
        let experts =
            bench.engine.activity().zip(before).map(|(now, then)| (now - then, times.iter().sum()));
        let samples = times.iter().map(|time| total / time.as_secs_f64()).collect();
        let BenchRunner { drafted_tokens, accepted_tokens, .. } = bench;
        Ok(Rates { samples, experts, drafted_tokens, accepted_tokens })
    };
    let prefill = (prompt > 0).then(|| phase(prompt, prompt, 1)).transpose()?;
    let decode = (new > 0).then(|| phase(new, 1, new)).transpose()?;
    Ok(Speeds { prefill, decode })
}

/// An engine whose sequences share a prefix, to which they return before each timed run.
struct BenchRunner<'a> {
    engine: &'a mut Engine,
    template: &'a Request,
    generates: bool,
    random: fastrand::Rng,
    /// What every sequence holds before each run.
    prefix: Vec<u32>,
    drafted_tokens: usize,
    accepted_tokens: usize,
}

impl BenchRunner<'_> {
    /// Fills every sequence with the same `depth` random tokens, and saves a checkpoint there.
    fn fill(&mut self, depth: usize) -> Result<()> {
        (0..self.engine.sequences()).try_for_each(|sequence| self.engine.truncate(sequence, 0))?;
        self.engine.size_kv_cache(self.engine.sequences(), depth)?;
        self.prefix = self.tokens(depth);
        let part = |sequence| StepPart {
            sequence,
            tokens: &self.prefix,
            wanted: 0,
            sampler: self.template.sampler,
        };
        let parts: Vec<_> = (0..self.engine.sequences()).map(part).collect();
        let steps = self.engine.chunks(&parts, 0);
        self.engine.prepare(buckets(&steps, Output::Nothing))?;
        self.engine.prefill(&steps, Output::Nothing, &mut |_| ControlFlow::Continue(()))?;
        (0..self.engine.sequences()).try_for_each(|sequence| self.engine.checkpoint(sequence))?;
        self.engine.drain("filling the cache")
    }

    /// Returns the time to take in `prompt` tokens and sample `new`, for each sequence.
    fn time(&mut self, prompt: usize, new: usize) -> Result<Duration> {
        let tokens = self.tokens(prompt * self.engine.sequences());
        if new > 1 && !self.generates && self.engine.activity().is_some() {
            return self.time_random_tokens(new);
        }
        if self.engine.sequences() > 1 {
            return self.time_concurrent(&tokens, prompt, new);
        }
        let request = Request {
            prompt: [&self.prefix[..], &tokens].concat(),
            max_new: new,
            stop_tokens: Vec::new(),
            stop_on_loop: false,
            reuse: self.prefix.len(),
            drafts: self.generates,
            ..self.template.clone()
        };
        let mut generation = self.engine.generate(request, |_, _| {})?;
        generation.try_for_each(|token| token.map(drop))?;
        let timings = generation.timings();
        self.drafted_tokens += timings.drafted_tokens;
        self.accepted_tokens += timings.accepted_tokens;
        let time = timings.prefill + timings.decode;
        drop(generation);
        // Giving back what a prompt has borrowed is part of its cost.
        let started = Instant::now();
        self.engine.repay()?;
        self.engine.drain("refilling the expert cache")?;
        Ok(time + started.elapsed())
    }

    /// Times all sequences in shared steps. `tokens` holds their prompts, one after another.
    fn time_concurrent(&mut self, tokens: &[u32], prompt: usize, new: usize) -> Result<Duration> {
        let engine = &mut *self.engine;
        let count = tokens.len() / prompt;
        let mut parts = Vec::new();
        let mut sequences = Vec::new();
        for (sequence, tokens) in tokens.chunks(prompt).enumerate() {
            engine.truncate(sequence, self.prefix.len())?;
            let mut sampler = self.template.sampler;
            sampler.seed = sampler.seed.wrapping_add(sequence as u64);
            parts.push(StepPart { sequence, tokens, wanted: 1, sampler });
            sequences.push((sequence, sampler));
        }
        // Decode takes its tokens from one step, which must therefore hold every sequence.
        let steps = if new > 1 { vec![parts] } else { engine.chunks(&parts, self.prefix.len()) };
        let decode = (new > 1).then(|| Bucket::holding(count, count, Output::Token));
        engine.prepare(buckets(&steps, Output::Token).into_iter().chain(decode))?;

        let started = Instant::now();
        let mut latest =
            engine.prefill(&steps, Output::Token, &mut |_| ControlFlow::Continue(()))?;
        let mut running = VecDeque::new();
        let mut left = new;
        while let Some(step) = latest {
            running.push_back(engine.tokens_later(&step)?);
            left -= 1;
            let ahead = if left > 0 { engine.look_ahead() } else { 0 };
            for tokens in running.drain(..running.len().saturating_sub(ahead)) {
                tokens.wait()?;
            }
            latest = (left > 0).then(|| engine.step_after(&step, &sequences)).transpose()?;
        }
        Ok(started.elapsed())
    }

    /// Times decode steps that sample as usual, but take in random tokens. With an expert cache, an
    /// output that repeats would choose the same experts again and again.
    fn time_random_tokens(&mut self, new: usize) -> Result<Duration> {
        let count = self.engine.sequences();
        let tokens = self.tokens(new * count);
        let engine = &mut *self.engine;
        let sampler = self.template.sampler;
        (0..count).try_for_each(|sequence| engine.truncate(sequence, self.prefix.len()))?;
        engine.prepare([Bucket::holding(count, count, Output::Token)])?;
        let started = Instant::now();
        for tokens in tokens.chunks(count) {
            let part = |(sequence, tokens)| StepPart { sequence, tokens, wanted: 1, sampler };
            let parts = Vec::from_iter(tokens.chunks(1).enumerate().map(part));
            let step = engine.step(&parts, Output::Token)?;
            engine.tokens_later(&step)?.wait()?;
        }
        Ok(started.elapsed())
    }

    fn tokens(&mut self, len: usize) -> Vec<u32> {
        (0..len).map(|_| self.random.u32(..self.engine.vocabulary() as u32)).collect()
    }
}
