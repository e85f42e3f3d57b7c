use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::passes::{self, Slots};
use crate::task::{Access, Task};
use crate::{Graph, Kernel, Op, Result, Sizes, Value};

/// A graph at one set of sizes, for one device: its launches and the memory that they use.
/// Making one allocates nothing on the device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub graph: Arc<Graph>,
    pub sizes: Sizes,
    pub outputs: Vec<Value>,
    pub stages: Vec<Stage>,
    /// The size in bytes of each scratch slot.
    pub slots: Vec<usize>,
}

/// One launch of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    pub task: Task,
    pub kernel: Kernel,
    /// Which of the device's kernels for the task that is: see [`crate::Device::compile`].
    pub choice: usize,
    /// The nodes that it computes, in the order of the task's definition.
    pub nodes: Vec<Value>,
    /// Where each of the launch's buffers lives.
    pub places: Vec<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// A constant in the device's layout for weights.
    Weight(Value),
    /// A constant as plain `F32` or `U32`.
    Constant(Value),
    State(Value),
    /// An input or output. Each program has its own.
    Port(Value),
    /// A scratch slot. Nothing in it lasts from one run to the next.
    Slot(usize),
}

impl Place {
    /// The place of a value that is not scratch.
    pub(crate) fn lasting(graph: &Graph, owner: Value, access: Access) -> Self {
        match graph[owner].op {
            Op::Constant(_) if access == Access::Weight => Self::Weight(owner),
            Op::Constant(_) => Self::Constant(owner),
            Op::State => Self::State(owner),
            _ => Self::Port(owner),
        }
    }
}

impl Plan {
    pub(crate) fn new(
        graph: Arc<Graph>,
        sizes: &Sizes,
        outputs: Vec<Value>,
        fuse: bool,
        compile: impl FnOnce(&[Task]) -> Result<Vec<(usize, Kernel)>>,
    ) -> Result<Self> {
        let groups = passes::fuse(&graph, &outputs, fuse);
        let lowered = groups.iter().map(|group| passes::lower(&graph, group, sizes));
        let (tasks, values): (Vec<_>, Vec<_>) = lowered.collect::<Result<_>>()?;
        let kernels = compile(&tasks)?;
        let stages = (tasks.into_iter().zip(kernels).zip(groups))
            .map(|((task, (choice, kernel)), group)| Stage {
                task,
                kernel,
                choice,
                nodes: group.members,
                places: Vec::new(),
            })
            .collect();
        let mut plan = Self { graph, sizes: sizes.clone(), outputs, stages, slots: Vec::new() };
        plan.place(&values);
        Ok(plan)
    }

    /// Gives each computed value a slot from the stage that writes it to the last that reads it.
    fn place(&mut self, operand_values: &[Vec<Value>]) {
        let graph = &self.graph;
        let ports: HashSet<_> = self.outputs.iter().map(|&output| graph.owner(output)).collect();
        let mut last_use = HashMap::new();
        for (index, values) in operand_values.iter().enumerate() {
            last_use.extend(values.iter().map(|&value| (graph.owner(value), index)));
        }

        let (mut slots, mut live) = (Slots::default(), HashMap::new());
        for (index, (stage, values)) in self.stages.iter_mut().zip(operand_values).enumerate() {
            let owners = || values.iter().map(|&value| graph.owner(value));
            for (owner, operand) in owners().zip(&stage.task.operands) {
                stage.places.push(if graph[owner].op.is_leaf() || ports.contains(&owner) {
                    Place::lasting(graph, owner, operand.access)
                } else {
                    let bytes = operand.spec.bytes();
                    Place::Slot(*live.entry(owner).or_insert_with(|| slots.take(bytes)))
                });
            }
            let scratch: Vec<_> = stage.kernel.scratch.iter().map(|&len| slots.take(len)).collect();
            stage.places.extend(scratch.iter().copied().map(Place::Slot));
            let dead = owners().filter(|owner| last_use[owner] == index);
            let freed = dead.filter_map(|owner| live.remove(&owner)).chain(scratch);
            freed.for_each(|slot| slots.give_back(slot));
        }
        self.slots = slots.into_sizes();
    }

    /// The size in bytes of what a place holds, as stored on the host.
    pub fn bytes(&self, place: Place) -> Result<usize> {
        let spec = |value: Value| self.graph[value].ty.resolve(&self.sizes);
        match place {
            Place::Slot(slot) => Ok(self.slots[slot]),
            Place::Weight(value) | Place::State(value) => Ok(spec(value)?.bytes()),
            Place::Constant(value) | Place::Port(value) => Ok(4 * spec(value)?.elements()),
        }
    }

    /// Every place that the plan uses, once each. Inputs are among them even if nothing reads them.
    pub fn places(&self) -> Vec<Place> {
        let graph = &self.graph;
        let ports = graph.inputs().map(|(_, input)| input).chain(self.outputs.iter().copied());
        let ports = ports.map(|value| Place::lasting(graph, graph.owner(value), Access::Read));
        let used = self.stages.iter().flat_map(|stage| stage.places.iter().copied());
        let mut seen = HashSet::new();
        used.chain(ports).filter(|&place| seen.insert(place)).collect()
    }
}
