//! Opens what settings name, showing any download.

use strata_engine::{Config, Engine};
use strata_graph::{Download, Encoder, Error, Model, Settings, Setup};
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

/// What a folder or a GGUF turns out to hold.
pub enum Loaded {
    Language(Box<Model>),
    Encoder(Box<Encoder>),
}

/// Opens a language model, or else an encoder. Asking which it is first would cost every language
/// model on the Hub more requests.
pub fn model_or_encoder(settings: &Settings) -> Result<Loaded> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(&settings.runtime)? {
        return Ok(Loaded::Language(Model::load_on(settings.clone(), device)?.into()));
    }
    match Model::load_with(settings.clone(), download_bar()) {
        Err(Error::Model(strata_models::Error::Encoder { .. })) => {
            Ok(Loaded::Encoder(Encoder::load_with(settings, download_bar())?.into()))
        }
        model => Ok(Loaded::Language(model?.into())),
    }
}

/// Starts an engine for a command that drives it directly. `adjust` may change its configuration
/// first.
pub fn engine(
    settings: &Settings,
    adjust: impl FnOnce(&mut Config, &Checkpoint),
) -> Result<(Checkpoint, Engine)> {
    let mut setup = setup(settings)?;
    adjust(&mut setup.config, &setup.checkpoint);
    let engine = setup.engine()?;
    Ok((setup.checkpoint, engine))
}

/// Opens the model and the devices, without allocating anything on them.
pub fn setup(settings: &Settings) -> Result<Setup> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(&settings.runtime)? {
        return Ok(Setup::on(settings, &device)?);
    }
    Ok(Setup::open(settings, download_bar())?)
}

/// Does as [`setup`] does, but leaves the weights of a GGUF on the Hub.
pub fn setup_to_plan(settings: &Settings) -> Result<Setup> {
    #[cfg(feature = "mpi")]
    if let Some(device) = crate::ranks::device(&settings.runtime)? {
        return Ok(Setup::on(settings, &device)?);
    }
    Ok(Setup::open_to_plan(settings, download_bar())?)
}

/// Returns a callback that shows the progress of downloads.
pub fn download_bar() -> impl FnMut(Download) {
    let mut progress = Progress::bytes();
    move |file| progress.show(&format!("downloading {}", file.file), file.done, file.total)
}

/// Sets up for `sequences` that all fill their context at once, so that the planner does not shrink
/// the KV cache. The context is `tokens`, unless one is set.
pub fn reserve_sequences(config: &mut strata_engine::Config, sequences: usize, tokens: usize) {
    let context = *config.context.get_or_insert(tokens);
    let each = context.checked_next_multiple_of(64).unwrap_or(context);
    config.cache_tokens.get_or_insert(each.saturating_mul(sequences.max(1)));
    config.sequences = sequences;
}
