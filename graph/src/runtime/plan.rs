//! Plans: the launches of a graph at one set of sizes, and where their buffers live.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::offload::HostStep;
use crate::passes::{self, ExpertLayer, SlotAllocator};
use crate::task::{Access, Task};
use crate::{Graph, Handle, Kernel, Op, Result, Sizes, Value};

/// The size up to which a stage holds a slot until its result is read. See [`Plan::place`].
const SMALL_SLOT: usize = 1 << 20;

/// A graph at one set of sizes: its launches and the memory that they use.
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
    slot_devices: Vec<usize>,
}

/// What one run of a plan sends between devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    pub transfers: usize,
    pub bytes: usize,
    /// The longest chain of transfers in which each waits for the one before.
    pub hops: usize,
}

/// One launch of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    pub task: Task,
    /// The index of its device in a [`crate::Group`]. A transfer is on the device that it goes to.
    pub device: usize,
    pub kernel: Kernel,
    /// Which of the device's kernels for the task that is: see [`crate::Device::compile`].
    pub choice: usize,
    /// The nodes that it computes, in the order of the task's definition.
    pub nodes: Vec<Value>,
    /// Where each of the launch's buffers lives.
    pub places: Vec<Place>,
    /// The host's step, where the stage begins a layer of experts on an expert cache.
    pub host_step: Option<HostStep<Place>>,
}

/// Where a buffer of a plan lives, and so for how long.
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
    /// Returns the place of a value that is not scratch.
    pub(crate) fn persistent(graph: &Graph, owner: Value, access: Access) -> Self {
        match graph[owner].op {
            Op::Constant(_) if access == Access::Weight => Self::Weight(owner),
            Op::Constant(_) => Self::Constant(owner),
            Op::State => Self::State(owner),
            _ => Self::Port(owner),
        }
    }
}

/// A plan whose tasks have no kernels yet.
pub(crate) struct Lowered {
    plan: Plan,
    /// The values that each stage's operands hold.
    operand_values: Vec<Vec<Value>>,
}

impl Lowered {
    /// Fuses and lowers the nodes that `outputs` need.
    pub fn new(graph: Arc<Graph>, sizes: &Sizes, outputs: Vec<Value>, fuse: bool) -> Result<Self> {
        let blank = Kernel::named("", Handle::new(()));
        let computed = [outputs.clone(), passes::predictions(&graph, &outputs, sizes)].concat();
        let lower = passes::fuse(&graph, &computed, fuse).into_iter().map(|group| {
            let (task, values) = passes::lower(&graph, &group, sizes)?;
            let stage = Stage {
                task,
                device: graph[group.members[0]].device,
                kernel: blank.clone(),
                choice: 0,
                nodes: group.members,
                places: Vec::new(),
                host_step: None,
            };
            Ok((stage, values))
        });
        let (stages, operand_values) = lower.collect::<Result<_>>()?;
        let (slots, slot_devices) = Default::default();
        let plan = Plan { graph, sizes: sizes.clone(), outputs, stages, slots, slot_devices };
        Ok(Self { plan, operand_values })
    }

    /// Returns the stages, each of which has to be given its kernel.
    pub fn stages(&mut self) -> &mut [Stage] {
        &mut self.plan.stages
    }

    /// Assigns memory, which depends on the scratch of the kernels.
    pub fn finish(self) -> Plan {
        let Self { mut plan, operand_values: values } = self;
        let layers = passes::expert_layers(&plan.graph, &plan.outputs, &plan.stages, &values);
        plan.place(values.clone(), &layers);
        passes::add_host_steps(&mut plan.stages, &layers, &values);
        plan
    }
}

impl Plan {
    /// Makes a plan for counting memory, with no device and no compiler. It cannot be loaded.
    /// `scratch` gives the [`Kernel::scratch`] of a task on a device.
    pub fn outline(
        graph: &Arc<Graph>,
        sizes: &Sizes,
        outputs: &[&str],
        fuse: bool,
        scratch: impl Fn(usize, &Task) -> Result<Vec<usize>>,
    ) -> Result<Self> {
        let outputs = outputs.iter().map(|name| graph.output(name)).collect::<Result<_>>()?;
        let mut lowered = Lowered::new(graph.clone(), sizes, outputs, fuse)?;
        for stage in lowered.stages().iter_mut().filter(|stage| !stage.task.is_transfer()) {
            stage.kernel.scratch = scratch(stage.device, &stage.task)?;
        }
        Ok(lowered.finish())
    }

    /// Gives each computed value a slot from the stage that writes it to the last that reads it. A
    /// stage holds its small slots until its result is read, so that a device may run it in
    /// parallel with the stages in between. All that a host step uses lasts until that step ends.
    fn place(&mut self, mut operand_values: Vec<Vec<Value>>, layers: &[ExpertLayer]) {
        let graph = &self.graph;
        let mut seconds = HashMap::new();
        for &ExpertLayer { first, second, prediction, .. } in layers {
            operand_values[first].extend(prediction);
            if let Some(second) = second {
                let used = operand_values[first].clone();
                operand_values[second].extend(used);
                seconds.insert(first, second);
            }
        }
        let ports: HashSet<_> = self.outputs.iter().map(|&output| graph.owner(output)).collect();
        let mut last_use = HashMap::new();
        for (index, values) in operand_values.iter().enumerate() {
            last_use.extend(values.iter().map(|&value| (graph.owner(value), index)));
        }

        let mut slots = SlotAllocator::default();
        let mut live = HashMap::new();
        let mut held: HashMap<Value, Vec<usize>> = HashMap::new();
        let mut scratch_until: HashMap<usize, Vec<usize>> = HashMap::new();
        for (index, (stage, values)) in self.stages.iter_mut().zip(&operand_values).enumerate() {
            let owners = || values.iter().map(|&value| graph.owner(value));
            let no_longer_held = owners().filter_map(|owner| held.remove(&owner));
            no_longer_held.flatten().for_each(|slot| slots.release(slot));
            for (owner, operand) in owners().zip(&stage.task.operands) {
                stage.places.push(if graph[owner].op.is_leaf() || ports.contains(&owner) {
                    Place::persistent(graph, owner, operand.access)
                } else {
                    let bytes = operand.spec.bytes();
                    Place::Slot(
                        *live
                            .entry(owner)
                            .or_insert_with(|| slots.acquire(graph[owner].device, bytes)),
                    )
                });
            }
            let scratch = Vec::from_iter(
                stage.kernel.scratch.iter().map(|&len| slots.acquire(stage.device, len)),
            );
            stage.places.extend(scratch.iter().copied().map(Place::Slot));
            let last = seconds.get(&index).copied().unwrap_or(index);
            scratch_until.entry(last).or_default().extend(scratch);
            let scratch = scratch_until.remove(&index).unwrap_or_default();
            let dead = owners().filter(|owner| last_use[owner] == index);
            let freed = dead.filter_map(|owner| live.remove(&owner)).chain(scratch);
            let mut results = owners().zip(&stage.task.operands);
            let result = results.find(|(_, x)| x.access == Access::Write).map(|(owner, _)| owner);
            let result = result.filter(|x| last_use[x] > index);
            for slot in freed {
                match result.filter(|_| slots.sizes[slot] <= SMALL_SLOT) {
                    Some(result) => held.entry(result).or_default().push(slot),
                    None => slots.release(slot),
                }
            }
        }
        (self.slots, self.slot_devices) = (slots.sizes, slots.devices);
    }

    pub fn device_of(&self, place: Place) -> usize {
        match place {
            Place::Slot(slot) => self.slot_devices[slot],
            Place::Weight(x) | Place::Constant(x) | Place::State(x) | Place::Port(x) => {
                self.graph[x].device
            }
        }
    }

    /// Returns whether a place is a state that is kept in the host's RAM.
    pub(crate) fn is_in_ram(&self, place: Place) -> bool {
        matches!(place, Place::State(state) if self.graph.states_in_ram.contains(&state))
    }

    /// Returns the sizes of one device's scratch slots.
    pub fn slots_on(&self, device: usize) -> Vec<usize> {
        let slots = self.slots.iter().zip(&self.slot_devices);
        slots.filter(|&(_, &own)| own == device).map(|(&bytes, _)| bytes).collect()
    }

    /// Counts the transfers between devices.
    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        let mut hops = HashMap::<usize, usize>::new();
        for stage in self.stages.iter().filter(|stage| stage.task.is_transfer()) {
            let before = hops.get(&self.device_of(stage.places[0])).copied().unwrap_or(0);
            let own = hops.entry(stage.device).or_default();
            *own = (before + 1).max(*own);
            traffic.transfers += 1;
            traffic.bytes += stage.task.spec(0).bytes();
            traffic.hops = traffic.hops.max(*own);
        }
        traffic
    }

    /// Returns the size in bytes of what a place holds, as stored on the host.
    pub fn bytes(&self, place: Place) -> Result<usize> {
        let spec = |value: Value| self.graph[value].ty.resolve(&self.sizes);
        match place {
            Place::Slot(slot) => Ok(self.slots[slot]),
            Place::Weight(value) | Place::State(value) => Ok(spec(value)?.bytes()),
            Place::Constant(value) | Place::Port(value) => Ok(4 * spec(value)?.elements()),
        }
    }

    /// Returns every place that the plan uses, once each. Inputs are included even if nothing reads
    /// them.
    pub fn places(&self) -> Vec<Place> {
        let graph = &self.graph;
        let ports = graph.inputs().map(|(_, input)| input).chain(self.outputs.iter().copied());
        let ports = ports.map(|value| Place::persistent(graph, graph.owner(value), Access::Read));
        let used = self.stages.iter().flat_map(|stage| stage.places.iter().copied());
        let mut seen = HashSet::new();
        used.chain(ports).filter(|&place| seen.insert(place)).collect()
    }
}
