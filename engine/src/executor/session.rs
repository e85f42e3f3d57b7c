//! From the settings about several devices to what each of them gets.

use strata_core::{Graph, Home, Placement};
use strata_models::Split;

use crate::{Config, Error, Result};

impl Config {
    /// What `homes`, `split`, `shares` and `layers` ask for. With none of them, the devices get
    /// equal runs of layers.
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

/// Blocks that the counts leave over go to the last device. An embedding goes with the first
/// block, and a head with the last one that was counted.
fn by_counts(graph: &Graph, counts: &[usize], devices: usize) -> Result<Vec<Home>> {
    let layers = graph.layers();
    let blocks = layers.iter().filter(|layer| layer.is_block()).count();
    let counted = counts.iter().fold(0, |sum, &count| count.saturating_add(sum));
    if counted > blocks || counts.len() + usize::from(counted < blocks) > devices {
        return Err(Error::Input(format!(
            "layers {counts:?} do not suit a model of {blocks} layers on {devices} devices"
        )));
    }
    let dealt = counts.iter().enumerate().flat_map(|(device, &count)| vec![device; count]);
    let (dealt, rest) = (Vec::from_iter(dealt), devices - 1);
    let mut done = 0_usize;
    let homes = layers.iter().map(|layer| {
        let block = if layer.is_block() { done } else { done.min(counted).saturating_sub(1) };
        done += usize::from(layer.is_block());
        Home::on(dealt.get(block).copied().unwrap_or(rest))
    });
    Ok(homes.collect())
}
