//! Writes to stdout and stderr. Unlike `println!`, nothing here panics when one is closed.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use strata_engine::planner::NOTICE;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::failure::{Failure, Result};
use crate::io::kernel_progress;

/// How often progress is written where stderr is a file or a pipe.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Writes to stdout at once.
pub fn print(text: impl Display) -> Result {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(Failure::writing("the output"))
}

pub fn print_line(line: impl Display) -> Result {
    print(format_args!("{line}\n"))
}

/// Writes a line to stderr.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Prints rows in columns. Numbers align right.
pub fn print_table(heading: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result {
    let heading = heading.iter().map(|&title| title.to_owned()).collect();
    let rows: Vec<Vec<String>> = [heading].into_iter().chain(rows).collect();
    let column = |index: usize| rows.iter().map(move |row| &row[index]);
    let layout = |index| {
        let width = column(index).map(|cell| cell.chars().count()).max().unwrap_or(0);
        let mut cells = column(index).skip(1).filter(|cell| !cell.is_empty());
        (width, cells.all(|cell| cell.starts_with(|c: char| c.is_ascii_digit())))
    };
    let layouts: Vec<_> = (0..rows[0].len()).map(layout).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&layouts).map(|(cell, &(width, is_number))| {
            if is_number { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        print_line(cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}

/// A bar on a terminal, and an occasional line elsewhere. Dropping it takes the bar away.
pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    pub fn counting(unit: &str) -> Self {
        Self::new(&format!("{{pos}}/{{len}} {unit}"))
    }

    pub fn bytes() -> Self {
        Self::new("{bytes}/{total_bytes}, {bytes_per_sec}")
    }

    fn new(amount: &str) -> Self {
        let template = format!("{{msg}} [{{bar:30}}] {amount}, {{eta}} left");
        let style = ProgressStyle::with_template(&template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(0).with_style(style.progress_chars("=> "));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), logged: Instant::now() }
    }

    pub fn show(&mut self, what: &str, done: u64, total: u64) {
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_message(what.to_owned());
        if !io::stderr().is_terminal() && self.logged.elapsed() >= LOG_INTERVAL {
            note(format_args!("{what}: {}%", 100 * done / total.max(1)));
            self.logged = Instant::now();
        }
    }
}

/// Shows the library's warnings, notices and progress, or all down to the level in `STRATA_LOG`.
pub fn show_warnings() {
    let level = std::env::var("STRATA_LOG").ok().and_then(|level| level.parse().ok());
    let ours = Targets::new().with_target("strata", level.unwrap_or(Level::WARN));
    let ours = ours.with_target(NOTICE, level.filter(|&x| x < Level::WARN).unwrap_or(Level::INFO));
    let lines =
        tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(PlainFormat);
    let lines = lines.with_writer(io::stderr).with_filter(ours);
    tracing_subscriber::registry().with(lines).with(kernel_progress::layer()).init();
}

/// Formats a log event as one line, such as `warning: ...`, with no time or module.
struct PlainFormat;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for PlainFormat
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        match *event.metadata().level() {
            _ if event.metadata().target() == NOTICE => write!(line, "note: ")?,
            Level::WARN => write!(line, "warning: ")?,
            level => write!(line, "{}: ", level.as_str().to_lowercase())?,
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
