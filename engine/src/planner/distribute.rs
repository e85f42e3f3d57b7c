//! Divides a model's layers, or the shares of a tensor split, among devices.

use std::cmp::Reverse;

use strata_core::{Graph, Home, Layer, Placement};

use super::candidate::CandidatePlan;
use crate::{Config, Error, Result};

/// What a plan may move from the devices to the host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Offload {
    Nothing,
    Experts,
    /// Whole layers, and experts too if there are any.
    Layers,
}

/// Returns the indices of the layers that have KV or recurrent state, the largest first. Of equal
/// ones, the last comes first.
pub(super) fn layers_by_state(layers: &[Layer]) -> Vec<usize> {
    let mut order = Vec::from_iter((0..layers.len()).rev().filter(|&at| layers[at].state > 0));
    order.sort_by_key(|&at| Reverse(layers[at].state));
    order
}

/// Returns the device of each layer where device `cpu` takes part. It follows `config.layers`, but
/// the CPU also gets the attention that `kv_in_ram` asks for, and the embedding, of which a token
/// reads only one row.
pub(super) fn homes_with_cpu(config: &Config, graph: &Graph, cpu: usize) -> Result<Vec<Home>> {
    let Placement::Homes(mut homes) = config.placement(graph, cpu + 1)? else {
        let advice =
            "kv_in_ram goes with a split by `layers`, and not with `shares` or a tensor split";
        return Err(Error::Input(advice.into()));
    };
    let layers = graph.layers();
    let moved = layers_by_state(&layers).into_iter().take(config.kv_in_ram.unwrap_or(0));
    moved.for_each(|at| homes[at].attention = cpu);
    if !layers[0].is_block() {
        homes[0] = Home::on(cpu);
    }
    Ok(homes)
}

/// Divides the layers among devices with those `capacities` in bytes. It starts from the layers'
/// own sizes, then takes layers off each device that the exact count of `evaluate` finds too full.
pub(super) fn distribute_layers<'a>(
    config: Config,
    layers: &[Layer],
    mut capacities: Vec<u64>,
    offload: Offload,
    evaluate: impl Fn(Config) -> Result<CandidatePlan<'a>>,
) -> Result<CandidatePlan<'a>> {
    let mut kv_in_ram = layers_by_state(layers);
    kv_in_ram.truncate(config.kv_in_ram.unwrap_or(0));
    let blocks = layers.iter().enumerate().filter(|(_, layer)| layer.is_block());
    let sizes = Vec::from_iter(blocks.map(|(at, layer)| {
        let state = if kv_in_ram.contains(&at) { 0 } else { layer.state };
        let offloaded = if offload == Offload::Nothing { 0 } else { layer.experts };
        (layer.weights - offloaded + state) as u64
    }));
    loop {
        let mut counts = layer_counts(&sizes, &capacities);
        let rest = sizes.len() - counts.iter().sum::<usize>();
        let cannot_fit = rest > 0 && offload != Offload::Layers;
        if let Some(last) = counts.last_mut().filter(|_| cannot_fit) {
            *last += rest;
        }
        let plan = evaluate(Config { layers: Some(counts.clone()), ..config.clone() })?;
        let mut sizes = sizes.iter();
        let mut is_settled = true;
        for ((capacity, device), count) in capacities.iter_mut().zip(&plan.assignments).zip(counts)
        {
            let assigned: u64 = sizes.by_ref().take(count).sum();
            if device.excess() > 0 && assigned > 0 {
                *capacity = assigned.saturating_sub(device.excess());
                is_settled = false;
            }
        }
        if is_settled || cannot_fit {
            return Ok(plan);
        }
    }
}

/// Returns how many layers of those `sizes` each device takes in order: its proportional part of
/// what is left, as far as that fits. If one device has no limit, all parts are equal.
fn layer_counts(mut sizes: &[u64], capacities: &[u64]) -> Vec<usize> {
    let has_limits = capacities.iter().all(|&capacity| is_limited(capacity));
    let weight = |capacity: u64| if has_limits { capacity as f64 } else { 1.0 };
    let counts = capacities.iter().enumerate().map(|(at, &capacity)| {
        let all: f64 = capacities[at..].iter().map(|&capacity| weight(capacity)).sum();
        let part = sizes.iter().sum::<u64>() as f64 * weight(capacity) / all.max(1.0);
        let mut taken = 0;
        let fitting = sizes.iter().take_while(|&&size| {
            taken += size;
            taken <= capacity && (taken - size / 2) as f64 <= part
        });
        let count = fitting.count();
        sizes = &sizes[count..];
        count
    });
    counts.collect()
}

/// Returns each device's share of a tensor split, in quarters of the largest capacity. The rounding
/// gives equal GPUs equal shares, whatever a desktop holds on one of them.
pub(super) fn tensor_shares(capacities: &[u64]) -> Vec<usize> {
    let most = capacities.iter().copied().filter(|&bytes| is_limited(bytes)).max().unwrap_or(1);
    let quarters = |&bytes: &u64| (4.0 * bytes.min(most) as f64 / most.max(1) as f64).round();
    capacities.iter().map(|bytes| (quarters(bytes) as usize).max(1)).collect()
}

/// Returns whether a capacity is a real one. Without a limit it is `u64::MAX` less some overhead.
fn is_limited(capacity: u64) -> bool {
    capacity < u64::MAX / 2
}
