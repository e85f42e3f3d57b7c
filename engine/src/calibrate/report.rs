//! What a calibration has tried, and what came of it.

use std::path::PathBuf;

/// One value that was considered for one setting.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CalibrationTrial {
    pub key: &'static str,
    /// The value in force at the time.
    pub from: f64,
    pub to: f64,
    /// Whether prefill was timed, rather than decode.
    pub is_for_prefill: bool,
    pub verdict: TrialVerdict,
}

/// The result of one trial. A gain and its noise are fractions of the rate in force.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum TrialVerdict {
    /// The value was faster, and is now in force.
    Kept { gain: f64, noise: f64 },
    /// The value was not clearly faster.
    Dropped { gain: f64, noise: f64 },
    /// The gate found it wrong, or the device cannot run it.
    Rejected(String),
    /// The trial would have ended past the time limit, so it was not started.
    OutOfTime,
    /// Other programs were using the CPU, so the times would not have held for later runs.
    Busy,
}

/// The result of [`super::calibrate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CalibrationReport {
    pub trials: Vec<CalibrationTrial>,
    /// The settings that had no trial, and why.
    pub untried: Vec<(&'static str, &'static str)>,
    /// All that now differs from the defaults, if anything does.
    pub saved: Option<String>,
    /// The file in which the calibration is stored.
    pub file: PathBuf,
}
