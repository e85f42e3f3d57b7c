//! `bench` for a graph that is not a language model: measures the time of one run.

use std::path::PathBuf;
use std::time::Instant;

use serde_json::json;
use strata_core::Tensor;
use strata_graph::graph::Function;
use strata_graph::{ErrorKind, Settings};

use crate::failure::{Failure, Result};
use crate::function::{self, InputArgs};
use crate::io::console::{print_line, print_table};
use crate::io::npy;
use crate::load;

/// Times `repeats` runs on inputs that are already on the device, and a few whole calls.
pub fn main(
    settings: &Settings,
    inputs: &InputArgs,
    files: &[(String, PathBuf)],
    repeats: usize,
    as_json: bool,
) -> Result {
    let mut function = Function::load_with(settings, load::download_bar())?;
    files.iter().try_for_each(|(name, _)| function.graph().output(name).map(drop))?;
    let (given, sizes) = inputs.given(&function, None)?;
    let inputs = function::complete(function.graph(), given, &sizes)?;
    let first = function.run(&inputs)?;
    let mode = function.mode();

    let program = function.program(&sizes)?;
    let flops: f64 = program.plan().stages.iter().map(|x| x.task.worst_cost().flops).sum();
    let runs = milliseconds(repeats, || Ok(program.run(mode).and_then(|()| program.wait())?))?;
    let mut last = first.clone();
    let calls = milliseconds(repeats.div_ceil(4), || {
        last = function.run(&inputs)?;
        Ok(())
    })?;
    files.iter().try_for_each(|(name, path)| npy::write(path, &last[name]))?;

    let has_state = function.graph().nodes().iter().any(|node| node.is_state());
    let differs = |(name, x): (&String, &Tensor)| !has_state && x.bytes() != first[name].bytes();
    let fault = if last.values().any(|x| x.to_f32().iter().any(|x| x.is_nan())) {
        Some("an output holds NaN")
    } else {
        last.iter().any(differs).then_some("the same inputs gave different outputs")
    };
    let device = function.device().info();
    let median = |times: &[f64]| times[times.len() / 2];
    let gflops = flops / 1e6 / median(&runs);
    if as_json {
        print_line(json!({
            "passed": fault.is_none(),
            "backend": device.backend,
            "device": device.name,
            "mode": mode.to_string(),
            "step": sizes.to_string(),
            "run_ms": median(&runs),
            "runs_ms": runs,
            "call_ms": median(&calls),
            "gflop_s": gflops,
        }))?;
    } else {
        print_line(format_args!("{device}, {mode} mode, {sizes}"))?;
        let row = |(name, times): (&str, &Vec<f64>)| {
            let figures =
                [median(times), times[0], times[times.len() - 1]].map(|x| format!("{x:.3}"));
            [name.to_owned()].into_iter().chain(figures).collect()
        };
        let rows = [("on the device", &runs), ("with copies in and out", &calls)].map(row);
        print_table(&["", "median ms", "lowest", "highest"], rows)?;
        let speed = format!("{:.3} ms for each run, at {gflops:.0} GFLOP/s", median(&runs));
        print_line(format_args!("verdict: {}", fault.unwrap_or(&speed)))?;
    }
    let wrong = |fault| format!("{fault}; `parity` tells if the device is at fault");
    fault.map_or(Ok(()), |fault| Err(Failure::Error(ErrorKind::Wrong, wrong(fault))))
}

/// Returns the times of `count` calls of `work`, in ascending order.
fn milliseconds(count: usize, mut work: impl FnMut() -> Result) -> Result<Vec<f64>> {
    let time = |_| {
        let start = Instant::now();
        work().map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    let mut times: Vec<_> = (0..count).map(time).collect::<Result<_>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times)
}
