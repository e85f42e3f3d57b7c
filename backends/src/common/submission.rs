//! The bound on the work in one submission. Drivers reset a GPU that stays busy with one for long.
//!
//! Work is estimated from shapes, with every sequence at the end of its context, because a backend
//! does not see positions.

use strata_core::{Buffer, Cost, DeviceKind, Launch, Result};
use strata_shaders::Target;

use super::kernel::worst_cost;

/// What a slow discrete GPU without matrix units does in half a second, which is a quarter of the
/// shortest timeout.
const DISCRETE: Cost = Cost { bytes: 50e9, flops: 1e12 };
/// How many times as long bytes take over a slow bus.
const BUS_SLOWDOWN: f64 = 10.0;

/// Returns the most work in one submission to a GPU whose driver has a timeout.
pub(crate) fn submission_limit(kind: DeviceKind, target: &Target) -> Option<Cost> {
    let flops = DISCRETE.flops * if target.matrices.is_some() { 2.0 } else { 1.0 };
    let discrete = Cost { flops, ..DISCRETE };
    match kind {
        DeviceKind::Discrete => Some(discrete),
        DeviceKind::Integrated => Some(discrete.times(0.25)),
        DeviceKind::Software | DeviceKind::Cpu => None,
    }
}

/// Returns the share of one submission that a launch may take. `P` is the backend's program.
pub(crate) fn share_of_submission<P: 'static>(
    launch: &Launch,
    limit: Option<Cost>,
    is_in_ram: fn(&Buffer) -> bool,
) -> Result<f64> {
    let mut cost = worst_cost::<P>(launch)?;
    if limit.is_some() && launch.buffers.iter().any(is_in_ram) {
        cost.bytes *= BUS_SLOWDOWN;
    }
    Ok(limit.map_or(0.0, |limit| cost.share_of(limit)))
}

/// Cuts launches into runs that each fit one submission, and returns each with its share of one. A
/// launch that may be too large by itself runs alone.
pub(crate) fn submissions<P: 'static>(
    launches: &[Launch],
    limit: Option<Cost>,
    is_in_ram: fn(&Buffer) -> bool,
) -> Result<Vec<(&[Launch], f64)>> {
    let mut runs = Vec::new();
    let mut start = 0;
    let mut total = 0.0;
    for (index, launch) in launches.iter().enumerate() {
        let share = share_of_submission::<P>(launch, limit, is_in_ram)?;
        if index > start && total + share > 1.0 {
            runs.push((&launches[start..index], total));
            start = index;
            total = 0.0;
        }
        total += share;
    }
    runs.push((&launches[start..], total));
    Ok(runs)
}
