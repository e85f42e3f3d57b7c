//! Measures the [`Costs`] of a kind of expert on this machine, and keeps them in a file.
//!
//! The bus and the CPU are timed at the same time, since they compete for RAM. Later runs use the
//! stored costs, so that they place experts alike and give the same bits. They measure too, and
//! replace a stored time that is far too long: it was taken while the machine was busy.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use strata_core::offload::SlotCopy;
use strata_core::{
    Builder, DType, DeviceKind, Gate, Mode, Program, Result, Session, Sizes, Spec, Tensor, dims,
};

use super::costs::Costs;
use super::stack::ExpertStack;
use super::state::{ExpertCache, ExpertCacheState};
use super::transfers::Transfers;
use super::upload::Upload;
use crate::statistics::median;

/// The smallest expert that is measured. The times of a smaller one are all overhead.
const LEAST_EXPERT_BYTES: usize = 64 << 10;
/// The experts in one timed operation, which is about what a layer misses in decode.
const EXPERTS: usize = 4;
/// The tokens for each expert when the cost of further rows is timed.
const ROWS: usize = 6;
/// How long each operation is repeated in one round.
const TIME: Duration = Duration::from_millis(30);
/// The best of several rounds counts, since threads that have just started are slow for a while.
const FIRST_ROUNDS: usize = 12;
const LATER_ROUNDS: usize = 2;
/// A stored time is replaced by one that is less than this part of it.
const FAR_FASTER: f64 = 0.7;

impl ExpertCache {
    /// Returns the costs of an expert, summed over all the stacks, and measures them the first time.
    ///
    /// Every launch has the same costs. Otherwise the two launches of a layer would divide its
    /// misses in one way as a pair, and in another way one by one.
    pub(super) fn costs(&self, state: &mut ExpertCacheState) -> Result<Costs> {
        if let Some(costs) = state.costs {
            return Ok(costs);
        }
        let mut by_kind = HashMap::new();
        let mut parts = Vec::new();
        let stacks = state.live_stacks();
        for stack in &stacks {
            parts.push(match by_kind.entry(stack.spec().clone()) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(self.stored_costs(state, stack.spec())?),
            });
        }
        let measured: Option<Costs> = parts.into_iter().sum();
        let bytes: usize = stacks.iter().map(|stack| stack.expert_bytes()).sum();
        state.bus_rate = measured.map(|costs| bytes as f64 / costs.bus);
        let costs = measured.unwrap_or_else(|| Costs::of_bus_share(self.options.bus_share()));
        Ok(*state.costs.insert(costs))
    }

    /// Returns `None` where nothing is to be measured, or where the result cannot be kept.
    fn stored_costs(&self, state: &mut ExpertCacheState, spec: &Spec) -> Result<Option<Costs>> {
        let gpu = self.gpu.info();
        let cpu = self.fallback.device.info();
        // The cost model has the bus work beside the CPU, which it cannot if the CPU stages each expert.
        let is_measured = self.options.bus_share.is_none()
            && self.options.pin
            && cpu.kind == DeviceKind::Cpu
            && is_measurable(spec);
        let Some(folder) = self.options.costs_folder.as_ref().filter(|_| is_measured) else {
            return Ok(None);
        };
        let knobs = self.fallback.device.kernels().map(|kernels| kernels.knobs());
        let threads = Vec::from_iter(knobs.iter().flatten().map(|knob| knob.value));
        let mut key = DefaultHasher::new();
        (gpu.to_string(), &gpu.driver, &cpu.features, threads, spec).hash(&mut key);
        let file = folder.join(format!("{:016x}.json", key.finish()));

        let rounds = if file.exists() { LATER_ROUNDS } else { FIRST_ROUNDS };
        let costs = store(&file, self.measure(state, spec, rounds)?);
        match &costs {
            Ok(costs) => tracing::debug!("{spec}: bus_share = {:.2}, {costs:?}", costs.bus_share()),
            Err(error) => tracing::info!("cannot keep costs in {}: {error}", file.display()),
        }
        Ok(costs.ok())
    }

    /// Times one kind of expert. It goes through all the stacks of that kind, so that no expert is
    /// in the CPU's caches.
    fn measure(&self, state: &mut ExpertCacheState, spec: &Spec, rounds: usize) -> Result<Costs> {
        let stacks = state.live_stacks().into_iter();
        let stacks = Vec::from_iter(stacks.filter(|stack| stack.spec() == spec));
        let count = EXPERTS.min(state.transfers.batch_len(&[&stacks[0]]));
        // No two are neighbours, since neighbours would share a copy.
        let pick = |turn: usize| {
            let step = spec.shape[0] / count;
            let first = turn / stacks.len() % step;
            (turn % stacks.len(), Vec::from_iter((0..count).map(|i| first + i * step)))
        };
        let mut single = self.products(&stacks, 1, count)?;
        let mut several = self.products(&stacks, ROWS, count)?;
        let turns = AtomicUsize::new(0);
        let next = || pick(turns.fetch_add(1, Ordering::Relaxed));
        let on_cpu = |programs: &mut [Program], rows: usize| {
            time(|| {
                let (stack, experts) = next();
                let ids = Vec::from_iter(experts.iter().map(|&expert| expert as u32));
                programs[stack].write_u32("ids", 0, &ids.repeat(rows))?;
                programs[stack].run(Mode::Eager)?;
                programs[stack].wait()
            })
        };
        let bus = self.gpu_bus()?;
        let deadline = self.options.deadline;
        let moves = Vec::from_iter((0..count).map(|index| SlotCopy { index, slot: index }));
        let mut on_bus = || {
            time(|| {
                let picks = [(); EXPERTS].map(|()| next());
                let Transfers { queue, streamed, .. } = &mut state.transfers;
                queue.order(picks.iter().map(|(i, x)| Upload::new(&stacks[*i], x)).collect());
                for _ in &picks {
                    queue.place_next(bus, &[(&moves, &streamed[spec][0])])?;
                }
                self.gpu.wait(deadline)
            })
        };
        self.gpu.wait(deadline)?;
        let mut best = [f64::INFINITY; 3];
        for _ in 0..rounds {
            let (bus, cpu) = std::thread::scope(|scope| {
                let cpu = scope.spawn(|| on_cpu(&mut single, 1));
                (on_bus(), cpu.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            });
            let times = [bus? / EXPERTS as f64, cpu?, on_cpu(&mut several, ROWS)?];
            best = std::array::from_fn(|i| best[i].min(times[i] / count as f64));
        }
        let [bus, cpu, all_rows] = best;
        Ok(Costs { bus, cpu, cpu_row: (all_rows - cpu).max(0.0) / (ROWS - 1) as f64 })
    }

    /// Returns for each stack a program that multiplies `rows` tokens by `count` experts on the
    /// CPU.
    fn products(
        &self,
        stacks: &[Arc<ExpertStack>],
        rows: usize,
        count: usize,
    ) -> Result<Vec<Program>> {
        let program = |stack: &Arc<ExpertStack>| {
            let depth = stack.spec().row_len();
            let g = Builder::new();
            let x = g.input("x", DType::F32, dims![rows, depth])?;
            let ids = g.input("ids", DType::U32, dims![rows, count])?;
            let experts = g.constant("experts", stack.host.tensor.clone());
            g.output("y", g.expert_matmul(x, experts, ids, None)?)?;
            let mut session = Session::new(g.finish(), self.fallback.device.clone())?;
            session.options.gate = Gate::Open;
            session.options.cache = None;
            let program = session.prepare(&Sizes::default(), &["y"])?;
            program.write("x", &Tensor::from_f32(&[rows, depth], vec![1.0; rows * depth])?)?;
            Ok(program)
        };
        stacks.iter().map(program).collect()
    }
}

/// Returns whether the experts of a stack are large enough to be timed.
pub(crate) fn is_measurable(stack: &Spec) -> bool {
    stack.bytes() / stack.shape[0] >= LEAST_EXPERT_BYTES
}

/// Returns the median time of `work` in seconds, over at least three runs.
fn time(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    let mut times = Vec::new();
    while times.len() < 3 || started.elapsed() < TIME {
        let before = Instant::now();
        work()?;
        times.push(before.elapsed().as_secs_f64());
    }
    Ok(median(&times))
}

/// Returns the costs to use, which are also those that `file` then holds.
fn store(file: &Path, measured: Costs) -> io::Result<Costs> {
    let stored = std::fs::read(file).ok().and_then(|x| serde_json::from_slice::<Costs>(&x).ok());
    let stored = stored.filter(|x| x.bus > 0.0 && x.cpu > 0.0 && x.cpu_row >= 0.0);
    let mut costs = stored.unwrap_or(measured);
    if measured.bus < FAR_FASTER * costs.bus {
        costs.bus = measured.bus;
    }
    if measured.cpu < FAR_FASTER * costs.cpu {
        costs = Costs { bus: costs.bus, ..measured };
    }
    if stored == Some(costs) {
        return Ok(costs);
    }
    let text = serde_json::to_string(&costs)?;
    let folder = file.parent().unwrap_or(file);
    std::fs::create_dir_all(folder)?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    temporary.write_all(text.as_bytes())?;
    temporary.persist(file)?;
    // The parser may round the last bit, and later runs must have the same.
    Ok(serde_json::from_str(&text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_far_faster_time_replaces_a_stored_one() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("costs/one.json");
        let costs = |bus, cpu| Costs { bus, cpu, cpu_row: cpu / 4.0 };
        let kept = |bus, cpu| store(&file, costs(bus, cpu)).unwrap();
        assert_eq!(kept(8.0, 64.0), costs(8.0, 64.0));
        assert_eq!(kept(7.0, 60.0), costs(8.0, 64.0));
        // The first was taken while the CPU was busy, and the next while all was.
        assert_eq!(kept(9.0, 16.0), costs(8.0, 16.0));
        assert_eq!(kept(32.0, 128.0), costs(8.0, 16.0));
        std::fs::write(&file, "{\"bus\":").unwrap();
        assert_eq!(kept(2.0, 4.0), costs(2.0, 4.0));
    }
}
