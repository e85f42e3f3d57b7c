//! The stored calibration of one device with one driver. [`crate::calibrate`] writes the file, and
//! the planner reads it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strata_core::{Device, DeviceInfo, DeviceKind, Knob};
use strata_models::Checkpoint;
use tempfile::NamedTempFile;

use crate::executor::usual_chunk;
use crate::{Config, Error, Result};

const VERSION: u32 = 1;
const MAX_CHUNK: usize = 1 << 15;
/// The default chunk beside an expert cache. It is large because each chunk streams the missing
/// experts over the bus once.
const STREAMED_CHUNK: usize = 8192;

/// The settings that were found to be faster than the defaults. The fields are those of the file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Calibration {
    version: u32,
    pub tuning: BTreeMap<String, usize>,
    /// The threads for a model with no entry in `threads_by_model`. It is read, but never measured.
    threads: Option<usize>,
    /// The best number of threads depends on the model, so each has its own.
    threads_by_model: BTreeMap<String, usize>,
    prefill_chunk: Option<usize>,
    /// The prefill chunk beside an expert cache.
    streamed_chunk: Option<usize>,
    /// The two bus shares take the place of measured costs. They are read, but never measured.
    pinned_bus_share: Option<f64>,
    mapped_bus_share: Option<f64>,
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The key of the model at hand.
    #[serde(skip)]
    model: String,
}

impl Calibration {
    /// Sets the knobs of each device, from its file and then from `config`. Returns the calibration
    /// that is in force for the first.
    pub fn apply<'a>(
        devices: impl Iterator<Item = &'a Arc<dyn Device>>,
        model: &Checkpoint,
        config: &Config,
    ) -> Result<Self> {
        let devices = Vec::from_iter(devices);
        let is_cpu = |device: &Arc<dyn Device>| device.info().kind == DeviceKind::Cpu;
        let mut all = Vec::new();
        for &device in &devices {
            if let (Some(card), Some(kernels)) = (&config.kernels_for, device.kernels()) {
                kernels.select_for(card)?;
            }
            let saved = Self::load(&**device, model, config).without_overridden(config);
            saved.tuning.iter().try_for_each(|(knob, &value)| set_knob(&**device, knob, value))?;
            if !is_cpu(device) || devices.iter().all(|&device| is_cpu(device)) {
                config
                    .tuning
                    .iter()
                    .try_for_each(|(knob, &value)| set_knob(&**device, knob, value))?;
            }
            all.push(saved);
        }
        let first = all.into_iter().next().unwrap_or_default();
        let cpus = Vec::from_iter(devices.iter().filter(|device| is_cpu(device)));
        if let ([cpu], Some(threads)) = (&cpus[..], first.threads())
            && offers_threads(cpu.as_ref(), threads)
        {
            set_knob(cpu.as_ref(), "threads", threads)?;
        }
        Ok(first)
    }

    /// Reads a device's calibration. A file that cannot be used counts as none, with a warning.
    pub fn load(device: &dyn Device, model: &Checkpoint, config: &Config) -> Self {
        let file = file_for(device.info(), config);
        let found = file.as_ref().filter(|file| config.calibration && file.exists()).map(|file| {
            Self::read(file, device).unwrap_or_else(|why| {
                tracing::warn!("{} is not used: {why}; `calibrate` writes it anew", file.display());
                Self::default()
            })
        });
        Self { file, model: model_key(model), version: VERSION, ..found.unwrap_or_default() }
    }

    fn read(file: &Path, device: &dyn Device) -> Result<Self, Box<dyn std::error::Error>> {
        let tree: serde_json::Value = serde_json::from_str(&strata_models::read_text(file)?)?;
        if tree["version"] != VERSION {
            return Err(format!("its version is {}, not {VERSION}", tree["version"]).into());
        }
        let mut saved = Self::deserialize(tree)?;
        let knobs = device.kernels().map(|kernels| kernels.knobs()).unwrap_or_default();
        saved.tuning.iter().try_for_each(|(knob, &value)| Knob::check(&knobs, knob, value))?;
        if device.info().kind == DeviceKind::Cpu {
            saved.threads = saved.threads.filter(|&threads| offers_threads(device, threads));
        }
        let mut chunks = [saved.prefill_chunk, saved.streamed_chunk].into_iter().flatten();
        let mut shares = [saved.pinned_bus_share, saved.mapped_bus_share].into_iter().flatten();
        let is_sound = chunks.all(|chunk| (1..=MAX_CHUNK).contains(&chunk))
            && shares.all(|share| (0.0..=1.0).contains(&share));
        if is_sound { Ok(saved) } else { Err("a value is out of range".into()) }
    }

    /// Drops the values that `config` sets itself.
    fn without_overridden(mut self, config: &Config) -> Self {
        self.tuning.retain(|knob, _| !config.tuning.contains_key(knob));
        if config.threads.is_some() {
            self.threads = None;
            self.threads_by_model.clear();
        }
        if config.prefill_chunk.is_some() {
            self.prefill_chunk = None;
            self.streamed_chunk = None;
        }
        if config.bus_share.is_some() {
            self.pinned_bus_share = None;
            self.mapped_bus_share = None;
        }
        self
    }

    /// Writes the file atomically, and returns its path.
    pub fn save(&self) -> Result<PathBuf> {
        self.with_temp_file(|mut temp, file| {
            writeln!(temp, "{}", serde_json::to_string_pretty(self)?)?;
            temp.persist(file)?;
            Ok(())
        })
    }

    /// Fails if [`Self::save`] could not create its file.
    pub fn check_writable(&self) -> Result<()> {
        self.with_temp_file(|_, _| Ok(())).map(drop)
    }

    /// Calls `write` with a temporary file beside the real one, and with the path of the real one.
    fn with_temp_file(
        &self,
        write: impl FnOnce(NamedTempFile, &Path) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let advice = |problem: String| Error::Input(format!("{problem}; set STRATA_CACHE_DIR"));
        let file = self.file.clone().ok_or_else(|| advice("there is no cache folder".into()))?;
        let folder = file.parent().unwrap_or(&file);
        let temp = std::fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder));
        let written = temp.and_then(|temp| write(temp, &file));
        written.map_err(|why| advice(format!("cannot write {}: {why}", file.display())))?;
        Ok(file)
    }

    pub fn threads(&self) -> Option<usize> {
        self.threads_by_model.get(&self.model).copied().or(self.threads)
    }

    pub fn set_threads(&mut self, threads: usize) {
        self.threads_by_model.insert(self.model.clone(), threads);
    }

    pub fn chunk(&self, is_streamed: bool) -> Option<usize> {
        if is_streamed { self.streamed_chunk } else { self.prefill_chunk }
    }

    /// Returns the prefill chunk for a model where neither its context nor the memory limits it.
    pub fn usual_chunk(
        &self,
        device: &DeviceInfo,
        config: &Config,
        is_streamed: bool,
    ) -> Result<usize> {
        let usual = if is_streamed { STREAMED_CHUNK } else { usual_chunk(device, config)? };
        Ok(self.chunk(is_streamed).unwrap_or(usual))
    }

    pub fn set_chunk(&mut self, is_streamed: bool, chunk: usize) {
        let chunk = Some(chunk.min(MAX_CHUNK));
        *if is_streamed { &mut self.streamed_chunk } else { &mut self.prefill_chunk } = chunk;
    }

    pub fn bus_share(&self, is_pinned: bool) -> Option<f64> {
        if is_pinned { self.pinned_bus_share } else { self.mapped_bus_share }
    }

    /// Lists the values as `key=value`, or returns `None` if there are none.
    pub fn summary(&self) -> Option<String> {
        let counts = [
            ("threads", self.threads()),
            ("prefill_chunk", self.prefill_chunk),
            ("streamed_chunk", self.streamed_chunk),
        ];
        let shares = [
            ("pinned_bus_share", self.pinned_bus_share),
            ("mapped_bus_share", self.mapped_bus_share),
        ];
        let mut words = Vec::from_iter(self.tuning.iter().map(|(key, x)| format!("{key}={x}")));
        words.extend(counts.into_iter().filter_map(|(key, x)| Some(format!("{key}={}", x?))));
        words.extend(shares.into_iter().filter_map(|(key, x)| Some(format!("{key}={:.2}", x?))));
        (!words.is_empty()).then(|| words.join(", "))
    }
}

/// Sets one knob of a device, which may have none.
pub(crate) fn set_knob(device: &dyn Device, knob: &str, value: usize) -> Result<()> {
    let untuned = || Error::Input(format!("{} has no tuning `{knob}`", device.info()));
    Ok(device.kernels().ok_or_else(untuned)?.set_knob(knob, value)?)
}

/// Returns whether the CPU can run that many threads. The process may have other cores than it had
/// when it was calibrated.
fn offers_threads(cpu: &dyn Device, threads: usize) -> bool {
    cpu.kernels().is_some_and(|kernels| Knob::check(&kernels.knobs(), "threads", threads).is_ok())
}

/// Returns the name of a model in the file. Models with the same tensors cost the same to run,
/// whatever their values and their paths.
fn model_key(model: &Checkpoint) -> String {
    let bytes: usize = model.tensors().map(|(_, tensor)| tensor.spec().bytes()).sum();
    format!("{} tensors, {bytes} bytes", model.tensors().count())
}

/// Returns the path of the file, which is named after the backend, the device and the driver, and
/// after the card whose kernels it runs if they are not its own.
fn file_for(device: &DeviceInfo, config: &Config) -> Option<PathBuf> {
    let card = config.kernels_for.as_deref().unwrap_or_default();
    let whole = format!("{card} {} {} {}", device.backend, device.name, device.driver);
    let words = whole.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let mut name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    name.truncate(200);
    Some(config.cache_folder()?.join("calibration").join(name + ".json"))
}
