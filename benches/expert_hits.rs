//! Hit rates of the expert cache's policy on a real model's routing, beside other policies.
//!
//!     cargo run --release --example expert_hits -- MODEL TEXT TRACE
//!
//! If the file TRACE is missing, the model reads TEXT on the CPU and its routing is saved there.
//! Each policy then replays that one trace a token at a time, as decode would. For a model with no
//! tokenizer, TEXT is a number of random tokens.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_backends::Backend;
use strata_core::task::{Task, Work};
use strata_core::{Device, Gate, Kernel, Launch, Mode};
use strata_engine::expert_cache::{Costs, ExpertUsage, MissHandling, Policy};
use strata_engine::{Config, Engine};
use strata_models::{Checkpoint, Settings};

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;
/// The experts that each token chose in one layer.
type Layer = Vec<Vec<u32>>;
/// For each token, how many of its experts were missed, and how many of those entered the cache.
type Misses = Vec<[usize; 2]>;
/// A policy's misses in a layer with that many experts and slots.
type Replay = dyn Fn(&Layer, usize, usize) -> Misses;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, text, trace] = &arguments[..] else { return Err("give MODEL TEXT TRACE".into()) };
    if !std::fs::exists(trace)? {
        let layers = record(model, text)?;
        std::fs::write(trace, serde_json::to_vec(&layers)?)?;
    }
    let layers: Vec<Layer> = serde_json::from_slice(&std::fs::read(trace)?)?;
    let choices = || layers.iter().flatten().flatten();
    let experts = *choices().max().ok_or("the model has no experts")? as usize + 1;
    println!("{} layers, {experts} experts, {} tokens\n", layers.len(), layers[0].len());

    let policies: [(&str, &Replay); 6] = [
        ("fixed: the first experts", &|layer, _, slots| fixed(layer, |id| id < slots)),
        ("fixed: the most used, known beforehand", &most_used),
        ("LRU", &lru),
        ("ours, `bus_share` 0.1", &|layer, experts, slots| ours(layer, experts, slots, 0.1)),
        ("ours, `bus_share` 0.4", &|layer, experts, slots| ours(layer, experts, slots, 0.4)),
        ("offline optimum", &optimum),
    ];
    println!("| policy | hits at a quarter | loads | time at 0.1 | time at 0.4 | hits at half |");
    println!("|---|---|---|---|---|---|");
    for (name, replay) in policies {
        let [quarter, half] = [experts / 4, experts / 2].map(|slots| {
            Misses::from_iter(layers.iter().flat_map(|layer| replay(layer, experts, slots)))
        });
        let percent = |misses: &Misses, part: &dyn Fn([usize; 2]) -> f64| {
            100.0 * misses.iter().copied().map(part).sum::<f64>() / choices().count() as f64
        };
        let hits = |misses| 100.0 - percent(misses, &|[missed, _]| missed as f64);
        let loads = percent(&quarter, &|[_, loaded]| loaded as f64);
        let [slow, fast] = [0.1, 0.4].map(|share| percent(&quarter, &|token| time(token, share)));
        let cells = [hits(&quarter), loads, slow, fast, hits(&half)].map(|x| format!("{x:.1}%"));
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}

/// Returns how long a token's misses take, in units of the CPU's time for one. The bus carries
/// those that are loaded, and any more that let the token end sooner.
fn time([missed, loaded]: [usize; 2], bus_share: f64) -> f64 {
    let upload = (1.0 - bus_share) / bus_share;
    let end = |sent: usize| (sent as f64 * upload).max((missed - sent) as f64);
    (loaded..=missed).map(end).fold(f64::INFINITY, f64::min)
}

fn ours(layer: &Layer, experts: usize, slots: usize, bus_share: f64) -> Misses {
    let mut policy = Policy::new(ExpertUsage::none(experts), slots, 0);
    let miss_handling = MissHandling::ByCost(Costs::of_bus_share(bus_share));
    let misses = layer.iter().map(|ids| {
        let assignment = policy.assign(ids, ids.len(), miss_handling);
        [ids.len() - assignment.choices[0] as usize, assignment.admitted.len()]
    });
    misses.collect()
}

fn fixed(layer: &Layer, holds: impl Fn(usize) -> bool) -> Misses {
    layer.iter().map(|ids| [ids.iter().filter(|&&id| !holds(id as usize)).count(), 0]).collect()
}

fn most_used(layer: &Layer, experts: usize, slots: usize) -> Misses {
    let mut counts = vec![0_usize; experts];
    layer.iter().flatten().for_each(|&id| counts[id as usize] += 1);
    let mut order = Vec::from_iter(0..experts);
    order.sort_by_key(|&expert| std::cmp::Reverse(counts[expert]));
    fixed(layer, |id| order[..slots].contains(&id))
}

/// Loads every miss. A token's hits are counted first, so that it never evicts its own.
fn lru(layer: &Layer, _: usize, slots: usize) -> Misses {
    let last_use = |token: usize, id| (0..=token).rev().position(|at| layer[at].contains(&id));
    keeping(layer, slots, last_use)
}

/// Belady's rule, with leave to pass over a miss: keep those that are next used soonest.
fn optimum(layer: &Layer, _: usize, slots: usize) -> Misses {
    keeping(layer, slots, |token, id| layer[token + 1..].iter().position(|ids| ids.contains(&id)))
}

/// After each token it keeps the nearest by `distance`, of those that it held and that were chosen.
fn keeping(layer: &Layer, slots: usize, distance: impl Fn(usize, u32) -> Option<usize>) -> Misses {
    let mut held = Vec::from_iter(0..slots as u32);
    let mut misses = Vec::new();
    for (token, ids) in layer.iter().enumerate() {
        let missed = Vec::from_iter(ids.iter().copied().filter(|id| !held.contains(id)));
        held.extend(&missed);
        held.sort_by_cached_key(|&id| distance(token, id).unwrap_or(usize::MAX));
        held.truncate(slots);
        misses.push([missed.len(), missed.iter().filter(|id| held.contains(id)).count()]);
    }
    misses
}

fn record(model: &str, text: &str) -> Result<Vec<Layer>> {
    let checkpoint = Checkpoint::open(&Settings::for_model(model)?.model, |_| {})?;
    let mut random = fastrand::Rng::with_seed(0);
    let tokens = match text.parse::<usize>() {
        Ok(len) => (0..len).map(|_| random.u32(..checkpoint.vocabulary() as u32)).collect(),
        Err(_) => checkpoint.encode(&std::fs::read_to_string(text)?)?,
    };
    let mut config = Config::default();
    config.context = Some(tokens.len());
    config.mode = Some(Mode::Eager);
    config.gate = Some(Gate::Open);
    let (tasks, layers) = Default::default();
    let tap = Arc::new(Tap { cpu: strata_backends::open(Backend::Cpu)?, tasks, layers });
    Engine::new(&checkpoint, tap.clone(), &config)?.score(&tokens, 0, |_, _| {})?;
    let mut layers = std::mem::take(&mut *tap.layers.lock().unwrap());
    // The last chunk ends in padding.
    layers.iter_mut().for_each(|layer| layer.ids.truncate(tokens.len()));
    if let Some(share) = foreseen_share(&checkpoint, &layers) {
        println!("a router applied one layer early makes {:.1}% of its choices", 100.0 * share);
    }
    Ok(layers.into_iter().map(|layer| layer.ids).collect())
}

/// Returns the share of choices that the routers also make from the input of the layer before, for
/// every eighth token. It needs a GGUF whose routers have no bias, and no norm fused into them.
fn foreseen_share(checkpoint: &Checkpoint, layers: &[Recorded]) -> Option<f64> {
    let mut foreseen = 0;
    let mut choices = 0;
    for (index, pair) in (1..).zip(layers.windows(2)) {
        let name = format!("blk.{index}.ffn_gate_inp.weight");
        let (_, router) = checkpoint.tensors().find(|(known, _)| *known == name)?;
        let weights = router.to_f32();
        let hidden_size = router.spec().row_len();
        for (input, ids) in pair[0].inputs.chunks(hidden_size).zip(&pair[1].ids).step_by(8) {
            let dot = |row: &[f32]| row.iter().zip(input).map(|(a, b)| a * b).sum::<f32>();
            let mut scores = Vec::from_iter((0..).zip(weights.chunks(hidden_size).map(dot)));
            scores.sort_by(|a, b| b.1.total_cmp(&a.1));
            foreseen += scores[..ids.len()].iter().filter(|(id, _)| ids.contains(id)).count();
            choices += ids.len();
        }
    }
    (choices > 0).then(|| foreseen as f64 / choices as f64)
}

/// What one layer of experts was given.
#[derive(Default)]
struct Recorded {
    /// The identity of its first stack.
    stack: usize,
    ids: Layer,
    /// The router's input for each token. It is empty where a norm has yet to be applied.
    inputs: Vec<f32>,
}

/// The CPU, noting the ids that the first task of each layer of experts is given.
struct Tap {
    cpu: Arc<dyn Device>,
    /// Each kernel and its task, by the kernel's identity.
    tasks: Mutex<HashMap<usize, (Kernel, Task)>>,
    layers: Mutex<Vec<Recorded>>,
}

impl strata_core::wrapper::Wrapper for Tap {
    fn inner(&self) -> &dyn Device {
        &*self.cpu
    }

    fn compile(&self, task: &Task, choice: usize) -> strata_core::Result<Option<Kernel>> {
        Ok(self.cpu.compile(task, choice)?.inspect(|kernel| {
            let mut tasks = self.tasks.lock().unwrap();
            tasks.insert(kernel.handle.identity(), (kernel.clone(), task.clone()));
        }))
    }

    fn launch(&self, launch: &Launch) -> strata_core::Result<()> {
        let (_, task) = &self.tasks.lock().unwrap()[&launch.kernel.handle.identity()];
        if let Work::Project(project) = &task.work
            && let Some(ids) = project.experts.filter(|_| task.spec(project.input).shape.len() == 2)
        {
            let read = |operand: usize| {
                let bytes = task.spec(operand).bytes();
                self.cpu.read(&launch.buffers[operand], 0, bytes)?.wait(Duration::MAX)
            };
            let chosen: Vec<u32> = bytemuck::pod_collect_to_vec(&read(ids)?);
            let stack = launch.buffers[project.projections[0].weights[0]].handle.identity();
            let mut layers = self.layers.lock().unwrap();
            let index =
                layers.iter().position(|layer| layer.stack == stack).unwrap_or(layers.len());
            if index == layers.len() {
                layers.push(Recorded { stack, ..Recorded::default() });
            }
            let layer = &mut layers[index];
            layer.ids.extend(chosen.chunks(task.spec(ids).row_len()).map(<[u32]>::to_vec));
            if project.norm.is_none() {
                layer.inputs.extend(bytemuck::pod_collect_to_vec::<_, f32>(&read(project.input)?));
            }
        }
        self.cpu.launch(launch)
    }
}
