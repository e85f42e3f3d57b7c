//! Replays a recording on seeded inputs, and compares it with eager mode bit for bit.

use std::collections::HashMap;

use fastrand::Rng;

use super::regions::{Region, start_of};
use super::seed::{ROUNDS, contents, reachable_bytes};
use crate::offload::Snapshot;
use crate::passes::REDUCE;
use crate::task::{Access, OperandId, Task, Work};
use crate::{Error, Op, Place, Program, Recording, Result};

impl Program {
    /// Tests the gate itself, by probing a recording that lacks one reduction of a tensor split.
    /// This has to give [`Error::Wrong`]. It overwrites the outputs.
    pub fn probe_without_a_reduction(&self) -> Result<()> {
        let plan = self.plan();
        let mut launches = self.launches().to_vec();
        let reduces = |&stage: &usize| {
            plan.stages[stage].nodes.iter().any(|&node| plan.graph[node].name.ends_with(REDUCE))
        };
        let reductions = Vec::from_iter((0..launches.len()).filter(reduces));
        let Some(&middle) = reductions.get(reductions.len() / 2) else {
            return Err(Error::Input("the plan has no reduction: it needs a tensor split".into()));
        };
        launches.remove(middle);
        self.probe(&self.device().record(&launches)?)
    }

    /// Gives [`Error::Wrong`] if a recording of the whole plan differs from eager mode.
    pub(super) fn probe(&self, recording: &Recording) -> Result<()> {
        let plan = self.plan();
        let device = self.device().info();
        let fault = || format!("graph mode differs from eager mode on {device} at {}", plan.sizes);
        self.replay_matches_eager(recording, plan.stages.len())?
            .then_some(())
            .ok_or_else(|| Error::Wrong(fault()))
    }

    /// Returns the first stage at which a fresh recording differs from eager mode on seeded inputs,
    /// if any does. It leaves inputs and state as they were, but not outputs.
    pub fn first_unfaithful_stage(&self) -> Result<Option<usize>> {
        let matches_eager = |stages: usize| {
            self.replay_matches_eager(&self.device().record(&self.launches()[..stages])?, stages)
        };
        let (mut good, mut bad) = (0, self.launches().len());
        if matches_eager(bad)? {
            return Ok(None);
        }
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            *if matches_eager(middle)? { &mut good } else { &mut bad } = middle;
        }
        Ok(Some(good))
    }

    /// Returns whether `recording`, which holds the first `stages` launches, gives the same bits as
    /// they do.
    fn replay_matches_eager(&self, recording: &Recording, stages: usize) -> Result<bool> {
        let inputs = self.probed_inputs();
        let device = self.device();
        let [results, state] = [Access::Write, Access::Update].map(|x| self.written(x, stages));
        let compared = [&results[..], &state].concat();
        let input_regions: Vec<_> = inputs.iter().map(|(region, ..)| region.clone()).collect();
        let before = self.fetch(&state)?;
        let snapshot = Snapshot::of(device)?;
        let observe = |run: &dyn Fn() -> Result<()>| {
            results.iter().try_for_each(|region| self.poison(region))?;
            let seen = run().and_then(|()| self.fetch(&compared));
            let restored = self.put(&state, &before).and_then(|()| snapshot.restore(device));
            seen.and_then(|seen| restored.map(|()| seen))
        };
        let eager = || device.launch_all(&self.launches()[..stages]);
        self.preserving(&input_regions, || {
            let mut rng = Rng::with_seed(0);
            for round in ROUNDS {
                for (region, task, operand) in &inputs {
                    self.fill(region, &contents(task, *operand, round, &mut rng)?)?;
                }
                if observe(&|| device.replay(recording))? != observe(&eager)? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Returns each input, with the reading task that constrains its contents the most.
    fn probed_inputs(&self) -> Vec<(Region<'_>, &Task, OperandId)> {
        let mut stages: Vec<_> = self.plan().stages.iter().zip(self.launches()).collect();
        stages.sort_by_key(|(stage, _)| match stage.task.work {
            Work::Heads(_) => 0,
            Work::Attention(_) => 1,
            Work::Gather { .. } | Work::TopBlocks(_) => 2,
            _ => 3,
        });
        let reader = |input| {
            stages.iter().find_map(|(stage, launch)| {
                let operand = stage.places.iter().position(|&place| place == Place::Port(input))?;
                let region = start_of(&launch.buffers[operand], stage.task.spec(operand).bytes());
                Some((region, &stage.task, operand))
            })
        };
        self.plan().graph.inputs().filter_map(|(_, input)| reader(input)).collect()
    }

    /// Returns the regions that the first `stages` stages write with that kind of access.
    fn written(&self, access: Access, stages: usize) -> Vec<Region<'_>> {
        let graph = &self.plan().graph;
        let is_input = |x: &Place| matches!(x, Place::Port(x) if matches!(graph[*x].op, Op::Input));
        let mut regions: HashMap<Place, Region> = HashMap::new();
        for (stage, launch) in self.plan().stages.iter().zip(self.launches()).take(stages) {
            let task = &stage.task;
            // Slots that are not inputs are not seeded, and may point anywhere in the state.
            let is_seeded = |id: OperandId| {
                task.spec(id).dtype != crate::DType::U32 || is_input(&stage.places[id])
            };
            let is_confined = (0..task.operands.len()).all(is_seeded);
            for id in (0..task.operands.len()).filter(|&id| task.operands[id].access == access) {
                let bytes =
                    if is_confined { reachable_bytes(task, id) } else { task.spec(id).bytes() };
                let earlier = regions.get(&stage.places[id]).map_or(0, |(_, range)| range.end);
                let bytes = if access == Access::Update { bytes.max(earlier) } else { bytes };
                regions.insert(stage.places[id], start_of(&launch.buffers[id], bytes));
            }
        }
        regions.into_values().collect()
    }
}
