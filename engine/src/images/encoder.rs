//! Runs a vision tower on a device, a tile at a time.

use std::sync::Arc;

use strata_core::{DType, Device, Graph, Mode, Program, Session};
use strata_models::{ImageDigest, ImageSpan, Pixels, Vision};

use crate::executor::limit_of;
use crate::{Config, Error, Result};

/// A vision tower, which reaches its device with the first image.
pub(super) struct ImageEncoder {
    vision: Arc<Vision>,
    device: Arc<dyn Device>,
    config: Config,
    session: Option<Session>,
    /// The program for the latest size, and its tokens. The scratch of several would add up.
    program: Option<(usize, Program)>,
    /// The tiles of the latest image, whose spans may fall into several steps.
    tiles: Option<(ImageDigest, Vec<Pixels>)>,
}

/// Builds a tower whose launches stay within the timeout of a device's driver.
pub(crate) fn tower_graph(vision: &Vision, device: &dyn Device, config: &Config) -> Result<Graph> {
    // The keys and values last for one layer, so 8 bits would save next to nothing.
    let kv = if config.kv == DType::F32 { DType::F32 } else { DType::F16 };
    Ok(vision.graph(kv, limit_of(device, config).map(|limit| limit.flops))?)
}

impl ImageEncoder {
    pub fn new(vision: Arc<Vision>, device: Arc<dyn Device>, config: &Config) -> Self {
        // The tower is never split.
        let config =
            Config { homes: None, split: None, layers: None, shares: None, ..config.clone() };
        Self { vision, device, config, session: None, program: None, tiles: None }
    }

    /// Returns the same tower for another device.
    pub fn on(self, device: Arc<dyn Device>) -> Self {
        Self::new(self.vision, device, &self.config)
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Frees all that the tower holds on its device.
    pub fn unload(&mut self) {
        self.program = None;
        self.session = None;
    }

    /// Returns the embeddings of a span's tokens.
    pub fn encode_span(&mut self, span: &ImageSpan) -> Result<Vec<f32>> {
        let digest = *span.image.digest();
        let tiles = match self.tiles.take().filter(|(known, _)| *known == digest) {
            Some((_, tiles)) => tiles,
            None => self.vision.tiles(&span.image)?,
        };
        let embeddings = self.encode(&tiles[span.tile], span.grid)?;
        self.tiles = (span.tile + 1 < tiles.len()).then_some((digest, tiles));
        Ok(embeddings)
    }

    /// Returns the embeddings of a tile with this grid of tokens.
    pub fn encode(&mut self, tile: &Pixels, grid: [usize; 2]) -> Result<Vec<f32>> {
        let tokens = grid[0] * grid[1];
        let padded = padded(tokens).min(self.vision.max_tile_tokens());
        let inputs = self.vision.inputs(tile, padded)?;
        // A tile takes far longer to run than to launch, as a chunk of a prompt does.
        let is_recorded = self.config.recorded_rows.is_some_and(|rows| padded <= rows);
        let mode = if is_recorded { self.config.mode.unwrap_or(Mode::Graph) } else { Mode::Eager };
        let program = self.program_for(padded)?;
        let mut run = || {
            inputs.iter().try_for_each(|(name, tensor)| program.write(name, tensor))?;
            program.run(mode)?;
            program.read_rows_later(Vision::OUTPUT, 0..tokens)?.wait()
        };
        let output = run();
        self.vision.files().check()?;
        let output =
            output.map_err(|cause| Error::Step { step: "the vision tower".into(), cause })?;
        let embeddings = output.to_f32();
        if !embeddings.iter().all(|x| x.is_finite()) {
            let problem = "the vision tower's output is not finite: the weights are damaged, or the \
                           device computed them wrongly";
            return Err(strata_core::Error::Wrong(problem.into()).into());
        }
        Ok(embeddings)
    }

    fn program_for(&mut self, tokens: usize) -> Result<&mut Program> {
        let session = match &mut self.session {
            Some(session) => session,
            absent => {
                let graph = tower_graph(&self.vision, &*self.device, &self.config)?;
                absent.insert(self.config.session(graph, self.device.clone())?)
            }
        };
        let program = match self.program.take().filter(|(own, _)| *own == tokens) {
            Some((_, program)) => program,
            None => {
                session.release_scratch();
                // Some drivers free a buffer only at a wait.
                self.device.wait(session.options.deadline)?;
                session.prepare(&self.vision.sizes(tokens), &[Vision::OUTPUT])?
            }
        };
        Ok(&mut self.program.insert((tokens, program)).1)
    }
}

/// Rounds a tile's tokens up to one of eight sizes in each doubling. Every size has kernels of its
/// own to compile and check.
fn padded(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 16).max(16))
}
