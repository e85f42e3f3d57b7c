//! Replays a recording on seeded inputs, and compares it with eager mode bit for bit.

use std::collections::HashMap;

use fastrand::Rng;

use super::seed::{ROUNDS, contents, reach};
use super::transfer::{Region, start_of};
use crate::offload::Snapshot;
use crate::task::{Access, OperandId, Task, Work};
use crate::{Op, Place, Program, Recording, Result};

impl Program {
    /// The first stage at which a fresh recording parts from eager mode on a probe, if any does.
    /// It leaves inputs and state as they were, but not outputs.
    pub fn first_unfaithful_stage(&self) -> Result<Option<usize>> {
        let is_faithful = |stages: usize| {
            self.replays_faithfully(&self.device().record(&self.launches()[..stages])?, stages)
        };
        let (mut good, mut bad) = (0, self.launches().len());
        if is_faithful(bad)? {
            return Ok(None);
        }
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            *if is_faithful(middle)? { &mut good } else { &mut bad } = middle;
        }
        Ok(Some(good))
    }

    /// `recording` holds the first `stages` launches.
    pub(super) fn replays_faithfully(&self, recording: &Recording, stages: usize) -> Result<bool> {
        let (inputs, device) = (self.probed_inputs(), self.device());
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
        let eager = || self.launches()[..stages].iter().try_for_each(|x| device.launch(x));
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

    /// Each input, with the task that is most particular about what it holds.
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

    /// What the first `stages` stages leave in the buffers that they use in that way.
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
                let bytes = if is_confined { reach(task, id) } else { task.spec(id).bytes() };
                let earlier = regions.get(&stage.places[id]).map_or(0, |(_, range)| range.end);
                let bytes = if access == Access::Update { bytes.max(earlier) } else { bytes };
                regions.insert(stage.places[id], start_of(&launch.buffers[id], bytes));
            }
        }
        regions.into_values().collect()
    }
}
