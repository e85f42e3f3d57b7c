//! The settings of an engine, and how they are read from a model's [`Settings`].

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use strata_core::{DType, DeviceInfo, Gate, Home, Mode, Watchdog};
use strata_models::{Amount, Draft, Residence, Settings, Split, VisionDevice};

use crate::executor::KvSize;
use crate::kv_cache::PromptCacheOptions;
use crate::{Error, Result};

/// The context where none is given, unless the model's own is shorter.
pub const DEFAULT_CONTEXT: usize = 8192;

/// The settings with which an [`crate::Engine`] runs its model.
///
/// `None` leaves a choice to the engine or to the [planner](crate::planner). The limits on memory,
/// such as `vram`, take effect only through the planner.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The most tokens in one sequence.
    pub context: Option<usize>,
    /// How many sequences run at once.
    pub sequences: usize,
    /// The size in tokens of the KV cache that all sequences share. It is at least one context, and
    /// by default one context for each sequence.
    pub cache_tokens: Option<usize>,
    /// How many earlier recurrent states and sliding windows are kept to resume from. By default
    /// there is one for each sequence, and at least two.
    pub checkpoints: Option<usize>,
    /// Whether a [`crate::Scheduler`] will run the engine, so that the planner gives it a prompt
    /// cache.
    pub serves: bool,
    /// The most bytes of RAM for a scheduler's prompt cache. Without the planner, the default is 0.
    pub cache_ram: Option<u64>,
    /// The folder in which the prompt cache outlasts the process. By default it uses no disk.
    pub prompt_cache_dir: Option<PathBuf>,
    /// The most bytes that the prompt cache keeps in that folder.
    pub cache_disk: Option<u64>,
    /// The type of the KV cache: `F16`, `Int8` or `F32`.
    pub kv: DType,
    /// Whether steps run eagerly or from recordings. By default they are recorded.
    pub mode: Option<Mode>,
    /// The most tokens in one step.
    pub prefill_chunk: Option<usize>,
    /// The most tokens in a step whose scratch stays allocated. A longer step borrows its scratch
    /// from the expert cache.
    pub reserved_chunk: Option<usize>,
    /// The tokens that the KV cache has room for at the start, where the planner lets it grow.
    pub reserved_tokens: Option<usize>,
    /// Whether neighbouring nodes run as one task. By default they do, except on the reference.
    pub fuse: Option<bool>,
    /// What the correctness gate does about a wrong result. By default it refuses if `mode` is
    /// graph, and otherwise falls back.
    pub gate: Option<Gate>,
    /// Where the gate's verdicts and measurements are stored, in place of the user's cache folder.
    pub cache_folder: Option<PathBuf>,
    /// The longest that any wait for the device may take.
    pub deadline: Option<Duration>,
    /// The seconds after which the driver resets a busy GPU, or 0 if it never does. Prefill chunks
    /// shrink to stay well within it.
    pub driver_timeout: Option<u32>,
    /// Whether GPUs copy directly to each other. By default only those with a safe driver do.
    pub peer_copies: Option<bool>,
    /// Steps of up to this many rows are recorded.
    pub recorded_rows: Option<usize>,
    /// Where speculative decoding gets its drafts. If it is `None`, the planner chooses, and an
    /// engine without a plan drafts nothing.
    pub draft: Option<Draft>,
    /// The most tokens drafted for one step.
    pub draft_length: Option<usize>,
    /// What one more row adds to the time of a decode step, as a share of it.
    pub draft_cost: Option<f32>,
    /// The most bytes to use on each device, the driver's own share included.
    pub vram: Option<u64>,
    /// The most bytes of RAM to use.
    pub ram: Option<u64>,
    /// The bytes to leave free on each device.
    pub reserve: Option<u64>,
    /// How the model is divided among several devices.
    pub split: Option<Split>,
    /// The number of layers on each device. The rest run on the CPU.
    pub layers: Option<Vec<usize>>,
    /// Each device's part of a tensor split, in proportion.
    pub shares: Option<Vec<usize>>,
    /// A device for each of the graph's layers, in place of `split`, `layers` and `shares`.
    pub homes: Option<Vec<Home>>,
    /// The size of each device's expert cache.
    pub expert_cache: Option<Amount>,
    /// Where experts are kept when they are not on a device.
    pub experts: Option<Residence>,
    /// The share of missed experts that are streamed to the GPU. The CPU computes the others.
    pub bus_share: Option<f32>,
    /// A file of expert usage, from which the expert cache chooses its first experts.
    pub expert_profile: Option<PathBuf>,
    /// Where the weights of the model's [host input](strata_models::HostInput) are kept.
    pub ngram_table: Option<Residence>,
    /// Where the vision tower runs.
    pub vision_device: Option<VisionDevice>,
    /// How many layers keep their KV in RAM.
    pub kv_in_ram: Option<usize>,
    /// Whether the KV cache may be 8-bit where `kv` does not fit.
    pub may_round_kv: bool,
    /// Where the CPU's weights other than experts are kept.
    pub cpu_weights: Option<Residence>,
    /// A run stops when fewer bytes of RAM than this are available.
    pub ram_floor: Option<u64>,
    /// Whether to leave room for [`crate::Engine::score`], rather than for decoding.
    pub scores: bool,
    /// The number of threads of a CPU device that the planner adds.
    pub threads: Option<usize>,
    /// The card whose kernels the GPUs [select](strata_core::Kernels::select_for), if not their own.
    pub kernels_for: Option<String>,
    /// Values for the devices' [knobs](strata_core::Knob).
    pub tuning: BTreeMap<String, usize>,
    /// Whether to use what [`crate::calibrate`] has saved.
    pub calibration: bool,
    /// How often to double the chunk that the planner starts from.
    pub(crate) chunk_doublings: u32,
    /// Whether the CPU attends to the KV in RAM, even if the devices could.
    pub(crate) attends_on_cpu: bool,
    /// The sizes that the KV cache may have, in rising order, if it grows or has layers in RAM.
    pub(crate) kv_sizes: Vec<KvSize>,
    pub(crate) watchdog: Option<Arc<dyn Watchdog>>,
    /// Whether the planner has found room for all this.
    pub(crate) is_planned: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            context: None,
            sequences: 1,
            cache_tokens: None,
            checkpoints: None,
            serves: false,
            cache_ram: None,
            prompt_cache_dir: None,
            cache_disk: None,
            kv: DType::F16,
            mode: None,
            prefill_chunk: None,
            reserved_chunk: None,
            reserved_tokens: None,
            fuse: None,
            gate: None,
            cache_folder: None,
            deadline: None,
            driver_timeout: None,
            peer_copies: None,
            recorded_rows: None,
            draft: None,
            draft_length: None,
            draft_cost: None,
            vram: None,
            ram: None,
            reserve: None,
            split: None,
            layers: None,
            shares: None,
            homes: None,
            expert_cache: None,
            experts: None,
            bus_share: None,
            expert_profile: None,
            ngram_table: None,
            vision_device: None,
            kv_in_ram: None,
            may_round_kv: false,
            cpu_weights: None,
            ram_floor: None,
            kernels_for: None,
            scores: false,
            threads: None,
            tuning: BTreeMap::new(),
            calibration: true,
            chunk_doublings: 0,
            attends_on_cpu: false,
            kv_sizes: Vec::new(),
            watchdog: None,
            is_planned: false,
        }
    }
}

impl Config {
    /// Returns the folder for results that last from one run to the next.
    pub(crate) fn cache_folder(&self) -> Option<PathBuf> {
        self.cache_folder.clone().or(strata_core::Options::default().cache)
    }

    /// Makes the prompt cache's folder, if it has one, and refuses one that cannot be written.
    pub fn check_prompt_cache_dir(&self) -> Result<()> {
        PromptCacheOptions::of(self).check_folder()
    }

    /// Returns whether neighbouring nodes are fused on `device`.
    pub(crate) fn fuses_on(&self, device: &DeviceInfo) -> bool {
        self.fuse.unwrap_or(device.backend != "reference")
    }

    /// Reads the engine's settings from a model.toml, and refuses an unknown `kv` or `mode`.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let refuse = |message: String| Err(Error::Input(message));
        let kv = match settings.model.kv.as_deref() {
            None | Some("f16") => DType::F16,
            Some("int8") => DType::Int8,
            Some("f32") => DType::F32,
            Some(name) => {
                return refuse(format!("kv `{name}` is not supported; use f16, int8 or f32"));
            }
        };
        let mode = match settings.runtime.mode.as_deref() {
            None | Some("auto") => None,
            Some("eager") => Some(Mode::Eager),
            Some("graph") => Some(Mode::Graph),
            Some(name) => {
                return refuse(format!("unknown mode `{name}`; use auto, eager or graph"));
            }
        };
        let runtime = &settings.runtime;
        Ok(Self {
            context: settings.model.context,
            sequences: runtime.sequences.unwrap_or(1),
            kv,
            mode,
            prefill_chunk: runtime.prefill_chunk,
            reserved_chunk: runtime.reserved_chunk,
            reserved_tokens: runtime.reserved_tokens,
            fuse: runtime.fuse,
            deadline: runtime.deadline(),
            driver_timeout: runtime.driver_timeout,
            peer_copies: runtime.peer_copies,
            recorded_rows: runtime.recorded_rows,
            draft: settings.generate.draft.or(settings
                .model
                .draft_weights
                .as_ref()
                .map(|_| Draft::Auto)),
            cache_tokens: runtime.cache_tokens,
            checkpoints: runtime.checkpoints,
            serves: runtime.sequences.is_some()
                || runtime.cache_ram.is_some()
                || runtime.prompt_cache_dir.is_some(),
            cache_ram: runtime.cache_ram.map(|size| size.0),
            prompt_cache_dir: runtime.prompt_cache_dir.clone(),
            cache_disk: runtime.cache_disk.map(|size| size.0),
            draft_length: settings.generate.draft_length,
            draft_cost: settings.generate.draft_cost,
            vram: runtime.vram.map(|size| size.0),
            ram: runtime.ram.map(|size| size.0),
            reserve: runtime.reserve.map(|size| size.0),
            split: runtime.split.filter(|&split| split != Split::Auto),
            layers: runtime.layers.clone(),
            shares: runtime.shares.clone(),
            expert_cache: runtime.expert_cache,
            experts: runtime.experts,
            bus_share: runtime.bus_share,
            expert_profile: runtime.expert_profile.clone(),
            ngram_table: runtime.ngram_table,
            vision_device: runtime.vision_device,
            kv_in_ram: runtime.kv_in_ram,
            may_round_kv: settings.model.kv.is_none(),
            cpu_weights: runtime.cpu_weights,
            ram_floor: runtime.ram_floor.map(|size| size.0),
            threads: runtime.threads,
            kernels_for: runtime.kernels_for.clone(),
            tuning: runtime.tuning.clone().unwrap_or_default(),
            calibration: runtime.calibration.unwrap_or(true),
            ..Self::default()
        })
    }
}
