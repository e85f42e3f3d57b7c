//! `calibrate`: finds the settings that are fastest on this machine, for later runs to use.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use strata_engine::calibrate::{CalibrationReport, CalibrationTrial, TrialVerdict, calibrate};

use crate::args::ModelArgs;
use crate::failure::Result;
use crate::io::console::{Progress, print_line, print_table};
use crate::load;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Start no trial that would end later than this
    #[arg(long, value_name = "N", default_value_t = 110)]
    seconds: u32,
}

pub fn main(args: Args) -> Result {
    let setup = load::setup(&args.model.settings()?)?;
    let time = Duration::from_secs(args.seconds.into());
    let started = Instant::now();
    let mut progress = Progress::counting("trials");
    let show = |done, all| progress.show("calibrating", done as u64, all as u64);
    let report = calibrate(&setup.checkpoint, &setup.machine, &setup.config, time, show)?;
    drop(progress);
    let seconds = started.elapsed().as_secs_f64();
    if args.model.json {
        print_line(to_json(&report, seconds))
    } else {
        print_text(&report, seconds)
    }
}

fn timed(trial: &CalibrationTrial) -> &'static str {
    if trial.is_for_prefill { "prefill" } else { "decode" }
}

/// Returns a word for the verdict, and its gain and noise if it was measured.
fn outcome(verdict: &TrialVerdict) -> (String, Option<[f64; 2]>) {
    match *verdict {
        TrialVerdict::Kept { gain, noise } => ("kept".into(), Some([gain, noise])),
        TrialVerdict::Dropped { gain, noise } => ("dropped".into(), Some([gain, noise])),
        TrialVerdict::Rejected(ref why) => (format!("rejected: {why}"), None),
        TrialVerdict::Busy => ("skipped: other programs are using the CPU".into(), None),
        _ => ("out of time".into(), None),
    }
}

fn print_text(report: &CalibrationReport, seconds: f64) -> Result {
    let rows = report.trials.iter().map(|trial| {
        let (word, figures) = outcome(&trial.verdict);
        let [gain, noise] = figures.map_or_else(Default::default, |[gain, noise]| {
            [format!("{:+.1}%", 100.0 * gain), format!("{:.1}%", 100.0 * noise)]
        });
        let [from, to] = [trial.from, trial.to].map(|value| value.to_string());
        vec![trial.key.into(), from, to, timed(trial).into(), gain, noise, word]
    });
    print_table(&["setting", "from", "to", "timed", "gain", "noise", ""], rows)?;
    report
        .untried
        .iter()
        .try_for_each(|(key, why)| print_line(format_args!("not tried: {key}: {why}")))?;
    let saved = report.saved.as_deref().unwrap_or("no change from the defaults");
    print_line(format_args!("saved after {seconds:.0} s in {}: {saved}", report.file.display()))
}

fn to_json(report: &CalibrationReport, seconds: f64) -> Value {
    let trials = report.trials.iter().map(|trial| {
        let (verdict, figures) = outcome(&trial.verdict);
        json!({
            "key": trial.key,
            "from": trial.from,
            "to": trial.to,
            "timed": timed(trial),
            "gain": figures.map(|[gain, _]| gain),
            "noise": figures.map(|[_, noise]| noise),
            "verdict": verdict,
        })
    });
    let untried = report.untried.iter().map(|(key, reason)| json!({"key": key, "reason": reason}));
    json!({
        "trials": trials.collect::<Value>(),
        "untried": untried.collect::<Value>(),
        "saved": report.saved,
        "file": report.file.display().to_string(),
        "seconds": seconds,
    })
}
