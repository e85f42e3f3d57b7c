//! Opens what settings name, showing any download.

use std::sync::Arc;

use strata_core::Device;
use strata_engine::{Config, Engine};
use strata_graph::{Download, Model, RuntimeSettings, Settings};
use strata_models::Checkpoint;

use crate::console::Progress;
use crate::failure::Result;

pub fn model(settings: Settings) -> Result<Model> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(&settings.runtime)? {
        return Ok(Model::load_on(settings, device)?);
    }
    Ok(Model::load_with(settings, download_bar())?)
}

/// For commands that drive the engine themselves. `adjust` has the last word on its settings.
pub fn engine(
    settings: &Settings,
    adjust: impl FnOnce(&mut Config, &Checkpoint),
) -> Result<(Checkpoint, Engine)> {
    let mut config = Config::from_settings(settings)?;
    let device = device(&settings.runtime)?;
    let checkpoint = Checkpoint::open(&settings.model, download_bar())?;
    adjust(&mut config, &checkpoint);
    let device = with_cache(device, &config, settings.runtime.threads)?;
    let engine = Engine::new(&checkpoint, device, &config)?;
    Ok((checkpoint, engine))
}

fn with_cache(
    gpu: Arc<dyn Device>,
    config: &Config,
    threads: Option<usize>,
) -> Result<Arc<dyn Device>> {
    let Some(strata_models::Amount::Percent(percent)) = config.expert_cache else { return Ok(gpu) };
    let options = strata_engine::experts::CacheOptions {
        share: percent / 100.0,
        pin: config.experts != Some(strata_models::Residence::Disk),
        bus_share: config.bus_share.map(f64::from),
        profile: config.expert_profile.clone(),
        ..Default::default()
    };
    let cpu = strata_backends::open_list(Some("cpu"), None, threads, None)?;
    Ok(strata_engine::experts::ExpertCache::wrap(gpu, cpu, options)?)
}

fn device(runtime: &RuntimeSettings) -> Result<Arc<dyn Device>> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(runtime)? {
        return Ok(device);
    }
    let (backend, device) = (runtime.backend.as_deref(), runtime.device.as_deref());
    Ok(strata_backends::open_list(backend, device, runtime.threads, runtime.deadline())?)
}

pub fn download_bar() -> impl FnMut(Download) {
    let mut progress = Progress::bytes();
    move |file| progress.show(&format!("downloading {}", file.file), file.done, file.total)
}
