//! What calibration has found for one device with one driver, and the file that keeps it.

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
/// Every chunk brings the missing experts over the bus once, so large ones pay.
const STREAMED_CHUNK: usize = 4096;

/// Each field is a change from the default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Calibration {
    version: u32,
    pub tuning: BTreeMap<String, usize>,
    /// For every model that has no entry in `threads_by_model`. Only read, never measured.
    threads: Option<usize>,
    /// The best number of threads depends on the model, so each has its own.
    threads_by_model: BTreeMap<String, usize>,
    prefill_chunk: Option<usize>,
    /// Beside an expert cache.
    streamed_chunk: Option<usize>,
    /// These two take the place of measured costs. Only read, never measured.
    pinned_bus_share: Option<f64>,
    mapped_bus_share: Option<f64>,
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The key of the model at hand.
    #[serde(skip)]
    model: String,
}

impl Calibration {
    /// Tunes each device as its file and then `config` say. It gives what is in force for the first.
    pub fn apply<'a>(
        devices: impl Iterator<Item = &'a Arc<dyn Device>>,
        model: &Checkpoint,
        config: &Config,
    ) -> Result<Self> {
        let devices = Vec::from_iter(devices);
        let is_cpu = |device: &Arc<dyn Device>| device.info().kind == DeviceKind::Cpu;
        let mut all = Vec::new();
        for &device in &devices {
            let saved = Self::load(&**device, model, config).less(config);
            saved.tuning.iter().try_for_each(|(knob, &value)| turn(&**device, knob, value))?;
            if !is_cpu(device) || devices.iter().all(|&device| is_cpu(device)) {
                config.tuning.iter().try_for_each(|(knob, &value)| turn(&**device, knob, value))?;
            }
            all.push(saved);
        }
        let first = all.into_iter().next().unwrap_or_default();
        let cpus = Vec::from_iter(devices.iter().filter(|device| is_cpu(device)));
        if let ([cpu], Some(threads)) = (&cpus[..], first.threads())
            && offers_threads(cpu.as_ref(), threads)
        {
            turn(cpu.as_ref(), "threads", threads)?;
        }
        Ok(first)
    }

    /// A file that cannot be used counts as none, with a warning.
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

    /// Without what `config` sets itself.
    fn less(mut self, config: &Config) -> Self {
        self.tuning.retain(|knob, _| !config.tuning.contains_key(knob));
        if config.threads.is_some() {
            self.threads = None;
            self.threads_by_model.clear();
        }
        if config.prefill_chunk.is_some() {
            (self.prefill_chunk, self.streamed_chunk) = (None, None);
        }
        if config.bus_share.is_some() {
            (self.pinned_bus_share, self.mapped_bus_share) = (None, None);
        }
        self
    }

    /// A reader sees the old file or the new one, never a part.
    pub fn save(&self) -> Result<PathBuf> {
        self.with_draft(|mut draft, file| {
            writeln!(draft, "{}", serde_json::to_string_pretty(self)?)?;
            draft.persist(file)?;
            Ok(())
        })
    }

    pub fn check_writable(&self) -> Result<()> {
        self.with_draft(|_, _| Ok(())).map(drop)
    }

    fn with_draft(
        &self,
        write: impl FnOnce(NamedTempFile, &Path) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let advice = |problem: String| Error::Input(format!("{problem}; set STRATA_CACHE_DIR"));
        let file = self.file.clone().ok_or_else(|| advice("there is no cache folder".into()))?;
        let folder = file.parent().unwrap_or(&file);
        let draft = std::fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder));
        let written = draft.and_then(|draft| write(draft, &file));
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

    /// The chunk of a model that neither its context nor the memory holds back.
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

    /// `None` if it changes nothing.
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

pub(super) fn turn(device: &dyn Device, knob: &str, value: usize) -> Result<()> {
    let untuned = || Error::Input(format!("{} has no tuning `{knob}`", device.info()));
    Ok(device.kernels().ok_or_else(untuned)?.set_knob(knob, value)?)
}

/// The process may have other cores than it had when it was calibrated.
fn offers_threads(cpu: &dyn Device, threads: usize) -> bool {
    cpu.kernels().is_some_and(|kernels| Knob::check(&kernels.knobs(), "threads", threads).is_ok())
}

/// Models with the same tensors cost the same to run, whatever their values and their paths.
fn model_key(model: &Checkpoint) -> String {
    let bytes: usize = model.tensors().map(|(_, tensor)| tensor.spec().bytes()).sum();
    format!("{} tensors, {bytes} bytes", model.tensors().count())
}

fn file_for(device: &DeviceInfo, config: &Config) -> Option<PathBuf> {
    let whole = format!("{} {} {}", device.backend, device.name, device.driver);
    let words = whole.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let mut name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    name.truncate(200);
    Some(config.cache_folder()?.join("calibration").join(name + ".json"))
}
