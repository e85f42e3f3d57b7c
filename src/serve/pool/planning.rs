//! Opens a model and counts the memory that it needs, before anything reaches a device.

use std::sync::Arc;

use strata_backends::system::SystemMemory;
use strata_core::{Sizes, Tensor};
use strata_engine::planner::{Budget, Footprint, SharedMachine};
use strata_engine::{Bytes, Config, Memory};

use crate::graph::Function;
use crate::load::survey;
use crate::serve::kind::ModelKind;
use crate::serve::lease::ServedModel;
use crate::serve::monitor::Monitor;
use crate::serve::options::Options;
use crate::serve::request::limits::MAX_EMBEDDING_TOKENS;
use crate::{Encoder, Error, GenerateSettings, Model, Result, Settings, Setup};

/// Plans the models of a server within one budget.
pub struct Planner {
    models: Vec<Settings>,
    vram: Option<u64>,
    ram: Option<u64>,
    max_context: Option<usize>,
    machine: SharedMachine,
    /// The footprint of each model that generates no text, once it has been planned.
    embedders: Vec<Option<Footprint>>,
    has_sought_embedders: bool,
}

/// A model whose files and devices are open.
pub enum Opened {
    Language(Box<OpenedLanguage>),
    Graph(Box<Function>),
    Encoder(Box<Encoder>),
}

/// A language model that is open, with its budget once it is planned.
pub struct OpenedLanguage {
    setup: Setup,
    defaults: GenerateSettings,
    budget: Option<Budget>,
}

impl Planner {
    pub fn new(mut models: Vec<Settings>, options: &Options) -> Self {
        for Settings { runtime, .. } in &mut models {
            runtime.vram = runtime.vram.into_iter().chain(options.vram).min();
            runtime.ram = runtime.ram.into_iter().chain(options.ram).min();
        }
        let vram = options.vram.map(|size| size.0);
        let ram = options.ram.map(|size| size.0);
        Self {
            embedders: vec![None; models.len()],
            has_sought_embedders: false,
            max_context: options.context,
            machine: SharedMachine::new(SystemMemory::read("/"), vram, ram),
            models,
            vram,
            ram,
        }
    }

    /// Measures anew what is free. No model may be loaded.
    pub fn survey(&mut self) {
        self.machine = SharedMachine::new(SystemMemory::read("/"), self.vram, self.ram);
    }

    pub fn open(&self, index: usize) -> Result<Opened> {
        let settings = &self.models[index];
        if !settings.is_language_model() {
            return Ok(Opened::Graph(Function::load_with(settings, |_| {})?.into()));
        }
        let mut setup = match Setup::open(settings, |_| {}) {
            Err(Error::Model(strata_models::Error::Encoder { .. })) => {
                return Ok(Opened::Encoder(open_encoder(settings, self.max_context)?.into()));
            }
            setup => setup?,
        };
        if let Some(max) = self.max_context {
            let trained = setup.checkpoint.hyperparameters().trained_context;
            setup.config.context = Some(setup.config.context.unwrap_or(max).min(max).min(trained));
        }
        let defaults = settings.generate.clone();
        Ok(Opened::Language(OpenedLanguage { setup, defaults, budget: None }.into()))
    }

    /// Plans a model, and returns what it will take. One that could not fit even alone is refused.
    pub fn plan(&mut self, index: usize, opened: &mut Opened) -> Result<Footprint> {
        let footprint = match opened {
            Opened::Language(language) => return self.plan_language(language),
            Opened::Graph(function) => self.plan_graph(index, function)?,
            Opened::Encoder(encoder) => {
                self.plan_function(index, &encoder.function, &encoder.pipeline.largest_step())?
            }
        };
        self.embedders[index] = Some(footprint.clone());
        Ok(footprint)
    }

    fn plan_language(&mut self, language: &mut OpenedLanguage) -> Result<Footprint> {
        let Setup { checkpoint, config, machine } = &mut language.setup;
        let neighbours = self.neighbours();
        let (budget, footprint) = self.machine.plan(checkpoint, machine, config, &neighbours)?;
        language.budget = Some(budget);
        Ok(footprint)
    }

    /// Returns what a language model should leave room for, best first: all embedding models, or
    /// else one of them.
    fn neighbours(&mut self) -> Vec<Footprint> {
        if !std::mem::replace(&mut self.has_sought_embedders, true) {
            for index in 0..self.models.len() {
                if self.embedders[index].is_none() && !generates_text(&self.models[index]) {
                    // A failure is reported to the requests for that model.
                    _ = self.open(index).and_then(|mut opened| self.plan(index, &mut opened));
                }
            }
        }
        let mut each: Vec<Footprint> = self.embedders.iter().flatten().cloned().collect();
        each.sort_by_key(|x| x.claims().map(|(_, claim)| claim.bytes).sum::<u64>());
        if each.len() > 1 {
            let all = each.iter().fold(Footprint::default(), Footprint::plus);
            each.push(all);
        }
        each.reverse();
        each
    }

    /// Counts an embedding graph at its longest input. Where the graph or the memory does not allow
    /// that, it halves the length until they do.
    fn plan_graph(&self, index: usize, function: &Function) -> Result<Footprint> {
        let input = function.prompt_input()?;
        let mut tokens = input.max_tokens().unwrap_or(MAX_EMBEDDING_TOKENS);
        loop {
            let ids = Tensor::from_u32(&[tokens], vec![0; tokens])?;
            let sizes = function.graph().check_inputs(&[(input.name(), ids)]).map_err(Error::from);
            match sizes.and_then(|sizes| self.plan_function(index, function, &sizes)) {
                Err(_) if tokens > 1 => tokens /= 2,
                result => return result,
            }
        }
    }

    fn plan_function(&self, index: usize, function: &Function, sizes: &Sizes) -> Result<Footprint> {
        let settings = &self.models[index];
        let memory = Memory::of([&function.plan(sizes)?])?;
        let mut machine = survey(&settings.runtime, function.device())?;
        let config = Config::from_settings(settings)?;
        let footprint = self.machine.graph_footprint(memory, &mut machine, &config);
        if let Some((name, claim)) = footprint.claims().find(|(_, x)| x.bytes > x.limit) {
            let [needed, limit] = [claim.bytes, claim.limit].map(Bytes);
            return Err(Error::NoRoom(format!(
                "needs {needed} of {name}, but the budget is {limit}"
            )));
        }
        Ok(footprint)
    }
}

impl Opened {
    pub fn kind(&self) -> ModelKind {
        match self {
            Self::Language(_) => ModelKind::Language,
            Self::Graph(_) => ModelKind::Embedding,
            Self::Encoder(encoder) => ModelKind::of_encoder(encoder.dimensions()),
        }
    }

    /// Loads the weights, and checks every kernel and recording.
    pub fn start(self, options: &Options, monitor: &Arc<Monitor>) -> Result<ServedModel> {
        match self {
            Self::Language(language) => {
                let OpenedLanguage { setup, defaults, budget } = *language;
                let engine =
                    budget.map_or_else(|| setup.budget(), Ok)?.engine(&setup.checkpoint)?;
                ServedModel::language(Model::with_engine(setup, engine, defaults), options, monitor)
            }
            Self::Graph(function) => ServedModel::graph(*function, monitor),
            Self::Encoder(encoder) => ServedModel::encoder(*encoder, monitor),
        }
    }
}

/// Returns whether a model generates text. One whose files cannot be read is taken to.
fn generates_text(settings: &Settings) -> bool {
    settings.is_language_model() && !Encoder::is_named_by(settings).unwrap_or(false)
}

/// Opens an encoder, and lowers its limit on tokens to `max_context`.
fn open_encoder(settings: &Settings, max_context: Option<usize>) -> Result<Encoder> {
    let encoder = Encoder::load_with(settings, |_| {})?;
    if max_context.is_none_or(|max| encoder.max_tokens() <= max) {
        return Ok(encoder);
    }
    drop(encoder);
    let mut settings = settings.clone();
    settings.model.context = max_context;
    Encoder::load_with(&settings, |_| {})
}
