//! Runs a graph that is not a language model, as a function of named tensors.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use strata_core::{Device, DeviceKind, Gate, Graph, Mode, Plan, Program, Session, Sizes, Tensor};
use strata_engine::{Bytes, Config, Memory, check_room};
use strata_models::{GraphModel, PromptInput, WeightFiles};

use crate::parity::Parity;
use crate::{Download, Error, Result, Settings};

/// Programs for this many sets of sizes are kept.
const MAX_PROGRAMS: usize = 16;

/// A graph on a device, called with tensors by name. It compiles itself for the sizes that its
/// inputs have, checks their ids, and keeps its state from one call to the next.
///
/// ```
/// use strata_graph::graph::{Function, Tensor};
///
/// let mut mlp = Function::load("examples/mlp.toml")?;
/// let x = Tensor::from_f32(&[2, 2], vec![0.0, 1.0, 1.0, 1.0])?;
/// let outputs = mlp.run(&[("x", x)])?;
/// assert_eq!(outputs["y"].shape(), [2, 2]);
/// # Ok::<(), strata_graph::Error>(())
/// ```
pub struct Function {
    session: Session,
    /// The programs that have been compiled, with the most recently used one last.
    programs: Vec<Program>,
    prompt: Option<PromptInput>,
    files: WeightFiles,
    mode: Mode,
    /// The most bytes that it may use, and the flag that says so.
    cap: Option<(u64, &'static str)>,
}

impl Function {
    /// Prepares `graph` to run on `device`. Nothing reaches the device until the first call.
    pub fn new(graph: Graph, device: Arc<dyn Device>) -> Result<Self> {
        Self::with_config(graph, device, &Config::default())
    }

    fn with_config(graph: Graph, device: Arc<dyn Device>, config: &Config) -> Result<Self> {
        graph.check_fixed_ids()?;
        let session = config.session(graph, device)?;
        let mode = config.mode.unwrap_or(Mode::Graph);
        let ram = config.ram.filter(|_| session.device().info().kind != DeviceKind::Discrete);
        let caps = [config.vram.map(|cap| (cap, "--vram")), ram.map(|cap| (cap, "--ram"))];
        let cap = caps.into_iter().flatten().min();
        let files = WeightFiles::default();
        Ok(Self { session, programs: Vec::new(), prompt: None, files, mode, cap })
    }

    /// Opens an ONNX file, or a model.toml whose graph is not a language model.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(&Settings::for_model(model)?, |_| {})
    }

    /// Opens the graph in `settings`. `progress` is called as files download.
    pub fn load_with(settings: &Settings, progress: impl FnMut(Download)) -> Result<Self> {
        let device = open_device(settings)?;
        let model = GraphModel::open(&settings.model, progress)?;
        Self::of_model(model, settings, device)
    }

    /// Opens the graph in `settings` on a device that is already open, such as a host program's.
    pub fn load_on(settings: &Settings, device: Arc<dyn Device>) -> Result<Self> {
        Self::of_model(GraphModel::open(&settings.model, |_| {})?, settings, device)
    }

    fn of_model(model: GraphModel, settings: &Settings, device: Arc<dyn Device>) -> Result<Self> {
        let function = Self::of_files(model.graph, model.files, settings, device)?;
        Ok(Self { prompt: model.prompt, ..function })
    }

    /// Prepares a graph whose weights are mapped from `files`.
    pub(crate) fn of_files(
        graph: Graph,
        files: WeightFiles,
        settings: &Settings,
        device: Arc<dyn Device>,
    ) -> Result<Self> {
        let function = Self::with_config(graph, device, &Config::from_settings(settings)?)?;
        Ok(Self { files, ..function })
    }

    /// Returns the graph, with its constants folded.
    pub fn graph(&self) -> &Graph {
        self.session.graph()
    }

    /// Returns the device that it runs on.
    pub fn device(&self) -> &Arc<dyn Device> {
        self.session.device()
    }

    /// Returns whether calls run eagerly or from recordings. It turns eager if a recording fails
    /// its check.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Chooses between eager and graph mode. Both modes give the same bits.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// Sets what happens to a kernel or a recording that fails its check before first use.
    pub fn set_gate(&mut self, gate: Gate) {
        self.session.options.gate = gate;
        self.programs.clear();
    }

    /// Returns the name of the file's `prompt_input`, and the token ids of `text` for it. A text
    /// with more than the file's `max_tokens` is refused, unless the setting `graph.truncate` is
    /// true.
    pub fn encode(&self, text: &str) -> Result<(String, Tensor)> {
        let prompt = self.prompt_input()?;
        Ok((prompt.name().into(), prompt.encode(text)?))
    }

    /// Returns the weights files. On any device, a new size of input needs them unchanged.
    #[cfg(feature = "serve")]
    pub(crate) fn files(&self) -> &WeightFiles {
        &self.files
    }

    pub(crate) fn prompt_input(&self) -> Result<&PromptInput> {
        let advice = "the graph takes no text: give its tensors by name, as with --input, or \
                      name a `prompt_input` under [graph] in a model.toml";
        self.prompt.as_ref().ok_or_else(|| Error::Input(advice.into()))
    }

    /// Runs one step, and gives every output by name.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<HashMap<String, Tensor>> {
        let mode = self.mode;
        let program = self.program_with_inputs(inputs)?;
        let mode = if mode == Mode::Graph { program.record()? } else { mode };
        program.run(mode)?;
        let names = program.plan().graph.outputs().map(|(name, _)| name);
        let reads = names.map(|name| Ok((name.to_owned(), program.read_later(name)?)));
        let reads: Vec<_> = reads.collect::<Result<_>>()?;
        self.mode = mode;
        let outputs = reads.into_iter().map(|(name, read)| Ok((name, read.wait()?))).collect();
        // A GPU has copied the weights, but the CPU reads them from their files in every call.
        if strata_core::members(self.device()).iter().any(|x| x.info().kind == DeviceKind::Cpu) {
            self.files.check()?;
        }
        outputs
    }

    /// Compares the two modes, then runs one step with each launch checked against the reference.
    ///
    /// ```
    /// use strata_graph::graph::{Function, Tensor};
    ///
    /// let x = Tensor::from_f32(&[1, 2], vec![0.0, 1.0])?;
    /// let parity = Function::load("examples/mlp.toml")?.parity(&[("x", x)])?;
    /// assert!(parity.passed(), "{parity}");
    /// # Ok::<(), strata_graph::Error>(())
    /// ```
    pub fn parity(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Parity> {
        Parity::of(self.program_with_inputs(inputs)?)
    }

    /// Returns the program for these sizes, for a caller who keeps tensors on the device. It shares
    /// the function's weights and state, and does not check ids.
    pub fn program(&mut self, sizes: &Sizes) -> Result<&mut Program> {
        let program = match self.programs.iter().position(|known| known.plan().sizes == *sizes) {
            Some(index) => self.programs.remove(index),
            None => self.compile(sizes)?,
        };
        let last = self.programs.len();
        self.programs.push(program);
        Ok(&mut self.programs[last])
    }

    fn compile(&mut self, sizes: &Sizes) -> Result<Program> {
        let plan = self.plan(sizes)?;
        let scratch = |plan: &Plan| plan.slots.iter().sum::<usize>();
        if self.programs.iter().all(|known| scratch(known.plan()) < scratch(&plan)) {
            // Inputs that keep growing would otherwise leave scratch of every size behind.
            self.programs.clear();
            self.session.release_scratch();
        } else if self.programs.len() == MAX_PROGRAMS {
            self.programs.remove(0);
        }
        let plans = self.programs.iter().map(Program::plan).chain([&plan]);
        let memory = Memory::of(plans)?;
        check_room(memory, self.device().info())?;
        if let Some((cap, flag)) = self.cap.filter(|&(cap, _)| memory.total() as u64 > cap) {
            let advice = format!("try: smaller inputs, or a larger {flag}");
            return Err(Error::NoRoom(format!(
                "needs {memory}, but {flag} is {}\n  {advice}",
                Bytes(cap)
            )));
        }
        let program = self.session.load(plan);
        if let Err(changed) = self.files.check() {
            // The device may now hold wrong weights, so no program may run.
            self.programs.clear();
            return Err(changed.into());
        }
        Ok(program?)
    }

    /// Returns the launches and the memory that these sizes take. It allocates nothing.
    pub fn plan(&self, sizes: &Sizes) -> Result<Plan> {
        let outputs: Vec<_> = self.graph().outputs().map(|(name, _)| name).collect();
        Ok(self.session.plan(sizes, &outputs)?)
    }

    /// Returns the program for the sizes of `inputs`, with the inputs written to it.
    fn program_with_inputs(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
    ) -> Result<&mut Program> {
        let inputs: Vec<_> = inputs.iter().map(|(name, x)| (name.as_ref(), x.clone())).collect();
        let program = self.program(&self.graph().check_inputs(&inputs)?)?;
        inputs.iter().try_for_each(|(name, tensor)| program.write(name, tensor))?;
        Ok(program)
    }
}

/// Opens the device that `settings` name, or the group of them.
pub(crate) fn open_device(settings: &Settings) -> Result<Arc<dyn Device>> {
    let runtime = &settings.runtime;
    let backend = runtime.backend.as_deref();
    let device = runtime.device.as_deref();
    let opened = strata_backends::open_list(backend, device, runtime.threads, runtime.deadline())?;
    if let Some(card) = &runtime.kernels_for {
        strata_backends::select_kernels_for(strata_core::members(&opened), card)?;
    }
    Ok(opened)
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Function").field(self.device().info()).finish()
    }
}
