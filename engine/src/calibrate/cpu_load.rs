//! Tells whether other programs are using the CPU.

use std::time::{Duration, Instant};

/// How long the cores are kept busy.
const PROBE: Duration = Duration::from_millis(60);
/// Between two readings of the clock that lie this far apart, the thread was not running.
const GAP: Duration = Duration::from_micros(500);
/// The part of the time that an idle machine's own housekeeping may take from all the cores.
const MOST_LOST: f64 = 0.1;

/// Returns whether other programs are using the CPU. It keeps every core busy for a moment, and
/// measures how much of that time its threads were not running.
pub(super) fn is_machine_busy() -> bool {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let started = Instant::now();
    let lost = std::thread::scope(|scope| {
        let probes = Vec::from_iter((0..cores).map(|_| scope.spawn(|| time_lost(started))));
        probes.into_iter().map(|probe| probe.join().unwrap_or(PROBE)).sum::<Duration>()
    });
    lost > PROBE.mul_f64(MOST_LOST * cores as f64)
}

/// Spins until the probe ends, and returns the time for which this thread was not running.
fn time_lost(started: Instant) -> Duration {
    let mut lost = Duration::ZERO;
    let mut last = started;
    while last - started < PROBE {
        let now = Instant::now();
        if now - last > GAP {
            lost += now - last;
        }
        last = now;
    }
    lost
}
