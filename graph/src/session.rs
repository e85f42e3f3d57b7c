use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;

use crate::task::Task;
use crate::{
    Buffer, DType, Device, Error, Graph, Kernel, Op, Place, Plan, Program, Result, Sizes, Tensor,
    Value, passes,
};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether neighbouring nodes run as one task.
    pub fuse: bool,
    /// The longest that any wait for the device may take.
    pub deadline: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { fuse: true, deadline: Duration::from_secs(120) }
    }
}

/// A graph on a device. It holds what its programs share: weights, state and scratch.
pub struct Session {
    graph: Arc<Graph>,
    device: Arc<dyn Device>,
    pub options: Options,
    lasting: HashMap<Place, Buffer>,
    /// Never regrown or freed, so no recording can outlive what it points at. Programs may share
    /// it because the device runs them one after another.
    scratch: Vec<Buffer>,
}

impl Session {
    /// Nothing reaches the device until a plan is loaded.
    pub fn new(graph: Graph, device: Arc<dyn Device>) -> Result<Self> {
        let graph = Arc::new(passes::fold_constants(graph)?);
        let options = Options::default();
        Ok(Self { graph, device, options, lasting: HashMap::new(), scratch: Vec::new() })
    }

    /// The graph, with its constants folded.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// [`Self::plan`], then [`Self::load`].
    pub fn prepare(&mut self, sizes: &Sizes, outputs: &[&str]) -> Result<Program> {
        self.load(self.plan(sizes, outputs)?)
    }

    /// Plans and compiles the work for some outputs. Changes of state always happen.
    pub fn plan(&self, sizes: &Sizes, outputs: &[&str]) -> Result<Plan> {
        let outputs = outputs.iter().map(|name| self.graph.output(name)).collect::<Result<_>>()?;
        let compile = |tasks: &[Task]| tasks.par_iter().map(|task| self.compile(task)).collect();
        let plan = Plan::new(self.graph.clone(), sizes, outputs, self.options.fuse, compile)?;
        plan.places().into_iter().try_for_each(|place| self.check_fits(&plan, place))?;
        Ok(plan)
    }

    /// Allocates what a plan needs and the session lacks. Load the largest plan first, and the
    /// others find their scratch already there.
    pub fn load(&mut self, plan: Plan) -> Result<Program> {
        if !Arc::ptr_eq(&plan.graph, &self.graph) {
            return Err(Error::Input("the plan was made by another session".into()));
        }
        let mut buffers = self.lend_scratch(&plan.slots)?;
        for place in plan.places() {
            let buffer = match place {
                Place::Slot(_) => continue,
                Place::Port(_) => self.device.allocate(plan.bytes(place)?)?,
                _ => self.lasting(&plan, place)?,
            };
            buffers.insert(place, buffer);
        }
        Ok(Program::new(self.device.clone(), plan, buffers, self.options.deadline))
    }

    fn compile(&self, task: &Task) -> Result<Kernel> {
        self.device.compile(task, 0)?.ok_or_else(|| {
            let ops: Vec<_> = task.definition.iter().map(|node| node.op.name()).collect();
            Error::Unsupported(format!("{} has no kernel for {ops:?}", self.device.info()))
        })
    }

    fn check_fits(&self, plan: &Plan, place: Place) -> Result<()> {
        let (bytes, info) = (plan.bytes(place)?, self.device.info());
        let what = match place {
            Place::Weight(_) => return Ok(()),
            _ if bytes <= info.max_buffer => return Ok(()),
            Place::Slot(_) => format!("a value at {}", plan.sizes),
            Place::Constant(x) | Place::State(x) | Place::Port(x) => {
                format!("\"{}\"", self.graph[x].name)
            }
        };
        Err(Error::Unsupported(format!(
            "{what} needs {} MiB, but a buffer on {info} holds at most {} MiB",
            bytes.div_ceil(1 << 20),
            info.max_buffer >> 20
        )))
    }

    fn lasting(&mut self, plan: &Plan, place: Place) -> Result<Buffer> {
        if let Some(buffer) = self.lasting.get(&place) {
            return Ok(buffer.clone());
        }
        let buffer = match place {
            Place::Weight(value) => self.device.load_weight(self.constant(value)?)?,
            Place::Constant(value) => {
                let (tensor, buffer) =
                    (self.constant(value)?, self.device.allocate(plan.bytes(place)?)?);
                match tensor.dtype() {
                    DType::U32 => self.device.write(&buffer, 0, tensor.bytes())?,
                    _ => self.device.write(&buffer, 0, bytemuck::cast_slice(&tensor.to_f32()))?,
                }
                buffer
            }
            _ => self.device.allocate(plan.bytes(place)?)?,
        };
        self.lasting.insert(place, buffer.clone());
        Ok(buffer)
    }

    fn constant(&self, value: Value) -> Result<&Tensor> {
        match &self.graph[value].op {
            Op::Constant(tensor) => Ok(tensor),
            _ => Err(Error::Input(format!("\"{}\" is not a constant", self.graph[value].name))),
        }
    }

    /// A distinct buffer for each slot, largest first so that small slots take no large buffer.
    fn lend_scratch(&mut self, slots: &[usize]) -> Result<HashMap<Place, Buffer>> {
        let mut order: Vec<_> = slots.iter().copied().enumerate().collect();
        order.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let mut unused = self.scratch.clone();
        unused.sort_by_key(|buffer| buffer.bytes);
        let mut lent = HashMap::new();
        for (slot, bytes) in order {
            let buffer = match unused.pop_if(|buffer| buffer.bytes >= bytes) {
                Some(buffer) => buffer,
                None => {
                    let buffer = self.device.allocate(bytes)?;
                    self.scratch.push(buffer.clone());
                    buffer
                }
            };
            lent.insert(Place::Slot(slot), buffer);
        }
        Ok(lent)
    }
}
