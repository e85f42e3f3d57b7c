//! Programs: loaded plans, with the calls to write their inputs, run them and read their outputs.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::staged_attention::StagedAttention;
use crate::task::Access;
use crate::{
    Buffer, DType, Device, Error, Launch, PADDING, Place, Plan, Readback, Recording, Result, Spec,
    Stage, Tensor, Value,
};

/// How a plan reaches the device. Both give the same bits, since both run the same launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Issue the launches one by one.
    Eager,
    /// Record them once, and replay the recording.
    Graph,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Graph => "graph",
        })
    }
}

/// Makes and checks a program's recording. It returns `None` if the program has to run eagerly.
pub(crate) type Recorder = Box<dyn Fn(&Program) -> Result<Option<Recording>> + Send + Sync>;

/// A [`Plan`] with its buffers. Inputs keep their contents until they are written again.
pub struct Program {
    device: Arc<dyn Device>,
    plan: Plan,
    buffers: HashMap<Place, Buffer>,
    /// The buffers of each input: one on each device that reads it.
    inputs: HashMap<String, Vec<Buffer>>,
    /// For the inputs that lead into a paged KV cache, the number that their ids must stay below.
    limits: HashMap<String, usize>,
    outputs: HashSet<Value>,
    launches: Vec<Launch>,
    /// The launches that an eager run replaces, in order.
    pub(super) staged: Vec<StagedAttention>,
    /// The recording, made at the first use of graph mode. It holds `None` if the gate chose eager
    /// mode.
    recording: Option<Option<Recording>>,
    deadline: Duration,
    recorder: Recorder,
}

impl Program {
    pub(crate) fn new(
        device: Arc<dyn Device>,
        plan: Plan,
        buffers: HashMap<Place, Buffer>,
        deadline: Duration,
        recorder: Recorder,
    ) -> Self {
        let launches = (plan.stages.iter())
            .map(|stage| Launch {
                kernel: stage.kernel.clone(),
                buffers: stage.places.iter().map(|place| buffers[place].clone()).collect(),
                host_step: (stage.host_step.as_ref())
                    .and_then(|step| step.try_map(|x| buffers.get(x).cloned().ok_or(())).ok()),
            })
            .collect();
        let outputs = plan.outputs.iter().copied().collect();
        let mut inputs: HashMap<_, Vec<_>> = HashMap::new();
        for (name, input) in plan.graph.inputs() {
            inputs.entry(name.to_owned()).or_default().push(buffers[&Place::Port(input)].clone());
        }
        let limits = plan.graph.paging_limits(&plan.sizes);
        Self {
            device,
            plan,
            buffers,
            inputs,
            limits,
            outputs,
            launches,
            staged: Vec::new(),
            recording: None,
            deadline,
            recorder,
        }
    }

    pub(crate) fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub(crate) fn deadline(&self) -> Duration {
        self.deadline
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Returns the launch of each stage of the plan, for callers who inspect the buffers in
    /// between.
    pub fn launches(&self) -> &[Launch] {
        &self.launches
    }

    pub fn buffer(&self, place: Place) -> Option<&Buffer> {
        self.buffers.get(&place)
    }

    /// Writes a whole input. Ids are checked as in [`Self::write_u32`].
    pub fn write(&self, input: &str, tensor: &Tensor) -> Result<()> {
        let (copies, spec) = self.input(input)?;
        if *tensor.spec() != spec {
            let found = tensor.spec();
            return Err(Error::Input(format!("input \"{input}\" is {spec}, found {found}")));
        }
        if spec.dtype == DType::U32 {
            self.check_ids(input, 0, &tensor.to_u32()?)?;
        }
        copies.iter().try_for_each(|copy| self.device.write(copy, 0, tensor.bytes()))
    }

    /// Writes part of an input of ids, from element `start` on. A position, sequence or page that
    /// is outside its paged cache is refused, unless it is [`PADDING`].
    pub fn write_u32(&self, input: &str, start: usize, values: &[u32]) -> Result<()> {
        self.check_ids(input, start, values)?;
        self.write_part(input, DType::U32, start, bytemuck::cast_slice(values))
    }

    /// Writes part of an input of floats, from element `start` on.
    pub fn write_f32(&self, input: &str, start: usize, values: &[f32]) -> Result<()> {
        self.write_part(input, DType::F32, start, bytemuck::cast_slice(values))
    }

    /// Fills an input from the start of a buffer that is already on the device.
    pub fn write_from(&self, input: &str, from: &Buffer) -> Result<()> {
        let (copies, spec) = self.input(input)?;
        copies.iter().try_for_each(|copy| self.copy_whole(input, &spec, from, copy))
    }

    /// Copies an output to the start of a buffer on the device.
    pub fn read_into(&self, output: &str, to: &Buffer) -> Result<()> {
        let (from, spec) = self.output(output)?;
        self.copy_whole(output, &spec, from, to)
    }

    fn copy_whole(&self, name: &str, spec: &Spec, from: &Buffer, to: &Buffer) -> Result<()> {
        let needs = spec.bytes();
        let has = from.bytes.min(to.bytes);
        if has < needs {
            let message =
                format!("\"{name}\" ({spec}) takes {needs} bytes, but the buffer has {has}");
            return Err(Error::Input(message));
        }
        self.device.copy(from, to, needs)
    }

    /// Copies an output of `from` to an input, on the device. Both must be of one session.
    pub fn feed(&self, input: &str, from: &Program, output: &str) -> Result<()> {
        let (copies, spec) = self.input(input)?;
        let (source, found) = from.output(output)?;
        if spec != found || copies.iter().any(|copy| source.handle.is_same(&copy.handle)) {
            let message = format!("cannot feed \"{output}\" ({found}) to \"{input}\" ({spec})");
            return Err(Error::Input(message));
        }
        copies.iter().try_for_each(|copy| self.device.copy(source, copy, spec.bytes()))
    }

    /// Makes the recording that graph mode replays, if there is none yet, and has the
    /// [`crate::Gate`] probe it, which overwrites the outputs. Returns the mode that graph mode
    /// uses from now on, which is eager if the gate fell back.
    pub fn record(&mut self) -> Result<Mode> {
        if self.recording.is_none() {
            self.recording = Some((self.recorder)(self)?);
        }
        Ok(if matches!(self.recording, Some(Some(_))) { Mode::Graph } else { Mode::Eager })
    }

    /// Queues one run.
    pub fn run(&mut self, mode: Mode) -> Result<()> {
        if mode == Mode::Graph {
            self.record()?;
        }
        match (mode, &self.recording) {
            (Mode::Graph, Some(Some(recording))) => self.device.replay(recording),
            _ => self.launch_with_staging(),
        }
    }

    /// Queues again the stages of the latest run that `is_chosen` accepts. What they read must come
    /// from inputs, from outputs or from each other, since other buffers are reused during a run.
    pub fn rerun(&self, is_chosen: impl Fn(&Stage) -> bool) -> Result<()> {
        let chosen = self.plan.stages.iter().zip(&self.launches).filter(|x| is_chosen(x.0));
        self.device.launch_all(&Vec::from_iter(chosen.map(|(_, launch)| launch.clone())))
    }

    /// Waits for all that is queued on the device.
    pub fn wait(&self) -> Result<()> {
        self.device.wait(self.deadline)
    }

    /// Waits for an output, and returns it.
    pub fn read(&self, output: &str) -> Result<Tensor> {
        self.read_later(output)?.wait()
    }

    /// Queues a read, so that more work can be queued before waiting for it.
    pub fn read_later(&self, output: &str) -> Result<Pending> {
        let (buffer, spec) = self.output(output)?;
        let readback = self.device.read(buffer, 0, spec.bytes())?;
        Ok(Pending { readback, spec, deadline: self.deadline })
    }

    /// Queues a read of some of the entries along an output's first axis.
    pub fn read_rows_later(&self, output: &str, rows: Range<usize>) -> Result<Pending> {
        let (buffer, mut spec) = self.output(output)?;
        let Some(&len) = spec.shape.first().filter(|&&len| !rows.is_empty() && rows.end <= len)
        else {
            return Err(Error::Input(format!("output \"{output}\" ({spec}) has no rows {rows:?}")));
        };
        let offset = spec.bytes() / len * rows.start;
        spec.shape[0] = rows.len();
        let readback = self.device.read(buffer, offset, spec.bytes())?;
        Ok(Pending { readback, spec, deadline: self.deadline })
    }

    fn check_ids(&self, input: &str, start: usize, ids: &[u32]) -> Result<()> {
        let Some(&limit) = self.limits.get(input) else { return Ok(()) };
        let Some(place) = ids.iter().position(|&id| id as usize >= limit && id != PADDING) else {
            return Ok(());
        };
        let id = ids[place];
        let place = start.saturating_add(place);
        Err(Error::Input(format!(
            "input \"{input}\" has id {id} at element {place}, but its cache has room for ids below {limit}"
        )))
    }

    fn write_part(&self, input: &str, dtype: DType, start: usize, bytes: &[u8]) -> Result<()> {
        let (copies, spec) = self.input(input)?;
        let end = start.saturating_add(bytes.len() / 4);
        if spec.dtype != dtype || end > spec.elements() {
            let message = format!("input \"{input}\" is {spec}, found {dtype} at {start}..{end}");
            return Err(Error::Input(message));
        }
        copies.iter().try_for_each(|copy| self.device.write(copy, 4 * start, bytes))
    }

    fn input(&self, name: &str) -> Result<(&[Buffer], Spec)> {
        let (_, spec) = self.port(self.plan.graph.input(name)?)?;
        Ok((&self.inputs[name], spec))
    }

    fn output(&self, name: &str) -> Result<(&Buffer, Spec)> {
        let value = self.plan.graph.output(name)?;
        if !self.outputs.contains(&value) {
            return Err(Error::Input(format!("output \"{name}\" is not part of this plan")));
        }
        self.port(value)
    }

    fn port(&self, value: Value) -> Result<(&Buffer, Spec)> {
        let graph = &self.plan.graph;
        let mut spec = graph[value].ty.resolve(&self.plan.sizes)?;
        if spec.dtype != DType::U32 {
            spec.dtype = DType::F32;
        }
        Ok((&self.buffers[&Place::persistent(graph, graph.owner(value), Access::Read)], spec))
    }
}

/// An output on its way to the host.
pub struct Pending {
    readback: Box<dyn Readback>,
    spec: Spec,
    deadline: Duration,
}

impl Pending {
    pub fn wait(self) -> Result<Tensor> {
        Tensor::new(self.spec.dtype, &self.spec.shape, self.readback.wait(self.deadline)?)
    }
}
