//! Times prefill and decode as a request runs them: sampling included, and the device drained.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use strata_core::DeviceKind;
use strata_core::offload::Activity;

use crate::executor::prefill::{buckets, chunks};
use crate::{Bucket, Engine, Error, Output, Part, Request, Result};

/// A card that has been idle may take this long to reach its full clocks.
const CLOCK_RAMP: Duration = Duration::from_millis(500);

/// What to time, for each of the engine's sequences. A half with 0 tokens is skipped.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub prompt: usize,
    pub new: usize,
    /// The tokens that are in the cache before either half.
    pub depth: usize,
    pub repeats: usize,
}

impl Workload {
    /// The context that it needs.
    pub fn context(&self) -> usize {
        self.depth.saturating_add(self.prompt.max(self.new))
    }
}

/// Tokens per second over all sequences, for each repeat.
#[derive(Clone, Debug)]
pub struct Rates(Vec<f64>, Option<(Activity, Duration)>);

impl Rates {
    pub fn samples(&self) -> &[f64] {
        &self.0
    }

    /// What an expert cache did in all the repeats, and how long they took.
    pub fn experts(&self) -> Option<(Activity, Duration)> {
        self.1
    }

    pub fn median(&self) -> f64 {
        median(&self.0)
    }

    /// The lowest and the highest.
    pub fn range(&self) -> [f64; 2] {
        [f64::min, f64::max].map(|pick| self.0.iter().copied().fold(f64::NAN, pick))
    }
}

pub(crate) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Speeds {
    pub prefill: Option<Rates>,
    pub decode: Option<Rates>,
}

/// Runs `workload` on random tokens, sampling as `like` does. `progress` hears of each run,
/// including the one that warms each half up.
pub fn measure(
    engine: &mut Engine,
    workload: Workload,
    like: &Request,
    mut progress: impl FnMut(),
) -> Result<Speeds> {
    let Workload { prompt, new, depth, repeats } = workload;
    if repeats == 0 {
        return Err(Error::Input("a benchmark needs at least one repeat".into()));
    }
    engine.check_fits(workload.context())?;
    let mut bench = Bench { engine, like, random: fastrand::Rng::with_seed(0), prefix: Vec::new() };
    bench.fill(depth)?;
    let mut half = |tokens: usize, prompt, steps| -> Result<Rates> {
        let total = (tokens * bench.engine.sequences()) as f64;
        let is_card = bench.engine.device().info().kind == DeviceKind::Discrete;
        let mut run = |bench: &mut Bench| bench.time(prompt, steps).inspect(|_| progress());
        let mut warm = run(&mut bench)?;
        while is_card && warm < CLOCK_RAMP {
            warm += bench.time(prompt, steps)?;
        }
        let before = bench.engine.activity();
        let times = (0..repeats).map(|_| run(&mut bench)).collect::<Result<Vec<_>>>()?;
        let done =
            bench.engine.activity().zip(before).map(|(now, then)| (now - then, times.iter().sum()));
        Ok(Rates(times.iter().map(|time| total / time.as_secs_f64()).collect(), done))
    };
    let prefill = (prompt > 0).then(|| half(prompt, prompt, 1)).transpose()?;
    let decode = (new > 0).then(|| half(new, 1, new)).transpose()?;
    Ok(Speeds { prefill, decode })
}

struct Bench<'a> {
    engine: &'a mut Engine,
    like: &'a Request,
    random: fastrand::Rng,
    /// What every sequence holds before each run.
    prefix: Vec<u32>,
}

impl Bench<'_> {
    fn fill(&mut self, depth: usize) -> Result<()> {
        (0..self.engine.sequences()).try_for_each(|sequence| self.engine.truncate(sequence, 0))?;
        self.prefix = self.tokens(depth);
        let part = |sequence| Part {
            sequence,
            tokens: &self.prefix,
            wanted: 0,
            sampler: self.like.sampler,
        };
        let parts: Vec<_> = (0..self.engine.sequences()).map(part).collect();
        let steps = chunks(&parts, self.engine.chunk());
        self.engine.prepare(buckets(&steps, Output::Nothing))?;
        self.engine.prefill(&steps, Output::Nothing, &mut |_| ControlFlow::Continue(()))?;
        (0..self.engine.sequences()).try_for_each(|sequence| self.engine.mark(sequence))?;
        self.engine.drain("filling the cache")
    }

    /// The time to take in `prompt` tokens and sample `new`, for each sequence.
    fn time(&mut self, prompt: usize, new: usize) -> Result<Duration> {
        let tokens = self.tokens(prompt * self.engine.sequences());
        if new > 1 && self.engine.activity().is_some() {
            return self.time_varied(new);
        }
        if self.engine.sequences() > 1 {
            return self.time_together(&tokens, prompt, new);
        }
        let request = Request {
            prompt: [&self.prefix[..], &tokens].concat(),
            max_new: new,
            stop_tokens: Vec::new(),
            stop_on_loop: false,
            reuse: self.prefix.len(),
            drafts: false,
            ..self.like.clone()
        };
        let mut generation = self.engine.generate(request, |_, _| {})?;
        generation.try_for_each(|token| token.map(drop))?;
        Ok(generation.timings().prefill + generation.timings().decode)
    }

    fn time_together(&mut self, tokens: &[u32], prompt: usize, new: usize) -> Result<Duration> {
        let (engine, count) = (&mut *self.engine, tokens.len() / prompt);
        let (mut parts, mut sequences) = (Vec::new(), Vec::new());
        for (sequence, tokens) in tokens.chunks(prompt).enumerate() {
            engine.truncate(sequence, self.prefix.len())?;
            let mut sampler = self.like.sampler;
            sampler.seed = sampler.seed.wrapping_add(sequence as u64);
            parts.push(Part { sequence, tokens, wanted: 1, sampler });
            sequences.push((sequence, sampler));
        }
        // Decode takes its tokens from one step, which must therefore hold every sequence.
        let steps = chunks(&parts, if new > 1 { count } else { engine.chunk() });
        let decode = (new > 1).then(|| Bucket::holding(count, count, Output::Token));
        engine.prepare(buckets(&steps, Output::Token).into_iter().chain(decode))?;

        let started = Instant::now();
        let mut latest =
            engine.prefill(&steps, Output::Token, &mut |_| ControlFlow::Continue(()))?;
        let (mut running, mut left) = (VecDeque::new(), new);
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

    /// Each step samples as ever, but takes in a random token: an output that repeats would choose
    /// the same experts again and again.
    fn time_varied(&mut self, new: usize) -> Result<Duration> {
        let count = self.engine.sequences();
        let (tokens, engine, sampler) =
            (self.tokens(new * count), &mut *self.engine, self.like.sampler);
        (0..count).try_for_each(|sequence| engine.truncate(sequence, self.prefix.len()))?;
        engine.prepare([Bucket::holding(count, count, Output::Token)])?;
        let started = Instant::now();
        for tokens in tokens.chunks(count) {
            let part = |(sequence, tokens)| Part { sequence, tokens, wanted: 1, sampler };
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
