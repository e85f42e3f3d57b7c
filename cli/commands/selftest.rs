//! `selftest`: the conformance and capture suites on the user's own device.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use serde_json::json;
use strata_backends::Selection;
use strata_core::conformance::{self, Case, CaseResult, SuiteReport};
use strata_core::{Device, Error};
use strata_graph::ErrorKind;

use crate::failure::{Failure, Result};
use crate::io::console::{Progress, print_line};

/// Most of the time goes to compiling kernels and to the reference, which share out well.
const MAX_WORKERS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, wgpu, hip, cuda, level-zero or reference
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// A device's number, as `devices` lists it
    #[arg(long, value_name = "N")]
    device: Option<String>,
    /// The CPU backend's threads
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    /// Test the plainer kernels that the gate falls back to, in place of the fastest
    #[arg(long)]
    fallback: bool,
    /// Test the kernels that another card would get, such as gfx1030, as far as this GPU can
    #[arg(long, value_name = "CARD", conflicts_with = "fallback")]
    kernels_for: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result {
    let mut cases = all_cases();
    cases.retain(|case| case.name.contains(&args.filter));
    if cases.is_empty() {
        return Err(Failure::input(format!("no case has \"{}\" in its name", args.filter)));
    }
    let selection =
        Selection::parse(args.backend.as_deref(), args.device.as_deref(), args.threads)?;
    let device = strata_backends::open(selection)?;
    if let Some(card) = &args.kernels_for {
        strata_backends::select_kernels_for(strata_core::members(&device), card)?;
    }
    let started = Instant::now();
    let report = run(&cases, &device, args.fallback.into(), None)?;
    let info = device.info();
    let seconds = started.elapsed().as_secs_f64();

    if args.json {
        print_line(json!({
            "passed": report.passed(),
            "version": env!("CARGO_PKG_VERSION"),
            "backend": info.backend,
            "device": info.name,
            "driver": info.driver,
            "features": info.features,
            "kernels_for": args.kernels_for,
            "seconds": seconds,
            "cases": Vec::from_iter(report.results.iter().map(case_json)),
        }))?;
    } else {
        print_line(format_args!("{report} on {info}, in {seconds:.0} s"))?;
    }
    let message = format!("{info} failed: {}", Vec::from_iter(report.failures()).join(", "));
    report.passed().then_some(()).ok_or(Failure::Error(ErrorKind::Wrong, message))
}

/// Returns every case. The capture cases are the longest, so they come first.
pub(super) fn all_cases() -> Vec<Case> {
    conformance::capture().into_iter().chain(conformance::ops()).collect()
}

/// Runs the cases on several threads, and starts none after `until`. It stops if the device hangs
/// or is lost, since each further case would wait in vain.
pub(super) fn run(
    cases: &[Case],
    device: &Arc<dyn Device>,
    choice: usize,
    until: Option<Instant>,
) -> Result<SuiteReport> {
    let has_time = &|| until.is_none_or(|until| Instant::now() < until);
    let workers = std::thread::available_parallelism().map_or(1, |n| n.get().min(MAX_WORKERS));
    let next = &AtomicUsize::new(0);
    let is_dead = &AtomicBool::new(false);
    let (sender, finished) = mpsc::channel();
    let mut results = std::thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, workers) {
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                let goes_on = |&i: &usize| i < cases.len() && !is_dead.load(Relaxed) && has_time();
                for index in indices.take_while(goes_on) {
                    let result = cases[index].run(device, choice);
                    is_dead.fetch_or(result.as_ref().is_err_and(is_fatal), Relaxed);
                    let _ = sender.send((index, result));
                }
            });
        }
        let mut progress = Progress::counting("cases");
        let shown = (1..).zip(finished).map(|(done, result)| {
            progress.show("testing", done, cases.len() as u64);
            result
        });
        Vec::from_iter(shown)
    });
    results.sort_by_key(|(index, _)| *index);
    let named = results.into_iter().map(|(index, result)| match (&cases[index].name, result) {
        (name, Err(error)) if is_fatal(&error) => {
            Err(error.during(format!("running {name}")).into())
        }
        (name, result) => Ok((name.clone(), result)),
    });
    Ok(SuiteReport { results: named.collect::<Result<_>>()? })
}

fn is_fatal(error: &Error) -> bool {
    error.likely_cause().is_some()
}

fn case_json((name, result): &(String, strata_core::Result<CaseResult>)) -> serde_json::Value {
    match result {
        Ok(evidence) => json!({
            "name": name,
            "passed": true,
            "share_of_bound": evidence.share_of_bound,
            "kernels": evidence.kernels,
        }),
        Err(error) => json!({ "name": name, "passed": false, "error": error.to_string() }),
    }
}
