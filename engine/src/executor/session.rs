//! Turns a [`Config`] into a session: its options, and the device on which each layer runs.

use std::sync::Arc;

use strata_core::{Device, Gate, Graph, Home, Mode, Placement, Session, members};
use strata_models::Split;

use super::bucket::Bucket;
use crate::{Config, Error, Result};

/// No step of up to this many rows borrows memory. That covers drafts, and the scoring of prompts.
const MIN_RESERVED_ROWS: usize = 64;

impl Config {
    /// Returns a session for `graph` on `device`, with the options that these settings choose.
    pub fn session(&self, graph: Graph, device: Arc<dyn Device>) -> Result<Session> {
        let placement = self.placement(&graph, members(&device).len())?;
        let mut session = Session::split(graph, device, &placement)?;
        session.options.fuse = self.fuses_on(session.device().info());
        session.options.peer_copies = self.peer_copies;
        session.options.watchdog = self.watchdog.clone();
        let strict = (self.mode == Some(Mode::Graph)).then_some(Gate::Refuse);
        session.options.gate = self.gate.or(strict).unwrap_or_default();
        session.options.cache = self.cache_folder.clone().or(session.options.cache);
        session.options.deadline = self.deadline.unwrap_or(session.options.deadline);
        Ok(session)
    }

    /// Returns whether a bucket will run from a recording.
    pub(crate) fn records(&self, bucket: Bucket) -> bool {
        self.mode != Some(Mode::Eager) && bucket.is_recorded(self.recorded_rows)
    }

    /// Returns the most rows of a bucket that borrows no memory, if there is a limit. It is a power
    /// of two, so that every engine has such a bucket, and no recorded bucket is larger.
    pub(crate) fn reserved_rows(&self) -> Option<usize> {
        let recorded = self.recorded_rows.unwrap_or(0).max(self.sequences).max(MIN_RESERVED_ROWS);
        let least = recorded.checked_next_power_of_two()?;
        self.reserved_chunk.map(|chunk| least.max(1 << chunk.max(1).ilog2()))
    }

    /// Returns the placement that `homes`, `split`, `shares` and `layers` ask for. With none of
    /// them, the devices get equal runs of layers.
    pub fn placement(&self, graph: &Graph, devices: usize) -> Result<Placement> {
        let shares = self.shares.iter().flatten().map(|&share| share as f64).collect();
        Ok(match (&self.homes, self.split, &self.layers) {
            (Some(homes), ..) => Placement::Homes(homes.clone()),
            (None, Some(Split::Tensor), Some(_)) => {
                let advice = "a tensor split shares every layer: set `shares`, not `layers`";
                return Err(Error::Input(advice.into()));
            }
            (None, Some(Split::Tensor), None) => Placement::Tensor { shares },
            (None, _, Some(counts)) => Placement::Homes(by_counts(graph, counts, devices)?),
            (None, _, None) => Placement::Layers { shares },
        })
    }
}

/// Returns each layer's device, given the number of blocks on each device. Blocks that the counts
/// leave over go to the last device. An embedding goes with the first block, and the output head
/// with the last block that was counted.
fn by_counts(graph: &Graph, counts: &[usize], devices: usize) -> Result<Vec<Home>> {
    let layers = graph.layers();
    let blocks = layers.iter().filter(|layer| layer.is_block()).count();
    let counted = counts.iter().fold(0, |sum, &count| count.saturating_add(sum));
    if counted > blocks || counts.len() + usize::from(counted < blocks) > devices {
        return Err(Error::Input(format!(
            "layers {counts:?} do not suit a model of {blocks} layers on {devices} devices"
        )));
    }
    let device_of_block =
        counts.iter().enumerate().flat_map(|(device, &count)| vec![device; count]);
    let device_of_block = Vec::from_iter(device_of_block);
    let rest = devices - 1;
    let mut done = 0_usize;
    let homes = layers.iter().map(|layer| {
        let block = if layer.is_block() { done } else { done.min(counted).saturating_sub(1) };
        done += usize::from(layer.is_block());
        Home::on(device_of_block.get(block).copied().unwrap_or(rest))
    });
    Ok(homes.collect())
}
