//! Opens what settings name, showing any download.

use strata_engine::{Config, Engine};
use strata_graph::{Download, Model, Settings, Setup};
use strata_models::Checkpoint;

use crate::failure::Result;
use crate::io::console::Progress;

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
    let mut setup = setup(settings)?;
    adjust(&mut setup.config, &setup.checkpoint);
    let engine = setup.engine()?;
    Ok((setup.checkpoint, engine))
}

pub fn setup(settings: &Settings) -> Result<Setup> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(&settings.runtime)? {
        return Ok(Setup::on(settings, &device)?);
    }
    Ok(Setup::open(settings, download_bar())?)
}

pub fn download_bar() -> impl FnMut(Download) {
    let mut progress = Progress::bytes();
    move |file| progress.show(&format!("downloading {}", file.file), file.done, file.total)
}
