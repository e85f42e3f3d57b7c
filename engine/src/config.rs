use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strata_core::{DType, Device, Gate, Graph, Mode, Session};
use strata_models::Settings;

use crate::{Error, Result};

/// The context where none is given, unless the model's own is shorter.
pub const DEFAULT_CONTEXT: usize = 8192;

/// How an [`crate::Engine`] runs its model. `None` leaves a choice to the engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The most tokens in one sequence.
    pub context: Option<usize>,
    /// How many sequences the cache holds at once.
    pub sequences: usize,
    /// `F16` or `F32`.
    pub kv: DType,
    pub mode: Option<Mode>,
    /// The most tokens in one step.
    pub prefill_chunk: Option<usize>,
    /// Whether neighbouring nodes run as one task. By default they do, except on the reference.
    pub fuse: Option<bool>,
    /// By default it refuses if `mode` is graph, and otherwise falls back.
    pub gate: Option<Gate>,
    /// Where the gate keeps its verdicts, in place of the user's cache folder.
    pub cache: Option<PathBuf>,
    /// The longest that any wait for the device may take.
    pub deadline: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            context: None,
            sequences: 1,
            kv: DType::F16,
            mode: None,
            prefill_chunk: None,
            fuse: None,
            gate: None,
            cache: None,
            deadline: None,
        }
    }
}

impl Config {
    /// A graph on a device, with the options that these settings choose.
    pub fn session(&self, graph: Graph, device: Arc<dyn Device>) -> Result<Session> {
        let mut session = Session::new(graph, device)?;
        session.options.fuse = self.fuse.unwrap_or(session.device().info().backend != "reference");
        let strict = (self.mode == Some(Mode::Graph)).then_some(Gate::Refuse);
        session.options.gate = self.gate.or(strict).unwrap_or_default();
        session.options.cache = self.cache.clone().or(session.options.cache);
        session.options.deadline = self.deadline.unwrap_or(session.options.deadline);
        Ok(session)
    }

    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let refuse = |message: String| Err(Error::Input(message));
        let kv = match settings.model.kv.as_deref() {
            None | Some("f16") => DType::F16,
            Some("f32") => DType::F32,
            Some(name) => return refuse(format!("kv `{name}` is not supported; use f16 or f32")),
        };
        let mode = match settings.runtime.mode.as_deref() {
            None | Some("auto") => None,
            Some("eager") => Some(Mode::Eager),
            Some("graph") => Some(Mode::Graph),
            Some(name) => {
                return refuse(format!("unknown mode `{name}`; use auto, eager or graph"));
            }
        };
        let (context, prefill_chunk) = (settings.model.context, settings.runtime.prefill_chunk);
        let (fuse, deadline) = (settings.runtime.fuse, settings.runtime.deadline());
        Ok(Self { context, kv, mode, prefill_chunk, fuse, deadline, ..Self::default() })
    }
}
