//! The `strata-graph` command. Results go to stdout, and all else to stderr.
//!
//! Each subcommand has a module in [`commands`]. It turns its flags ([`args`]) into settings, opens
//! the model ([`load`]), calls the library, and prints through [`io`]. A [`Failure`] becomes the
//! exit code.

mod args;
mod commands;
mod encoder;
mod expert_stats;
mod failure;
mod function;
mod io;
mod llama_flags;
mod load;
#[cfg(feature = "serve")]
mod model_list;
#[cfg(feature = "mpi")]
mod ranks;
mod reply;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

#[cfg(feature = "serve")]
use commands::serve;
use commands::{
    bench, calibrate, chat, completions, devices, export, inspect, parity, perplexity, plan,
    report, run, selftest,
};
#[cfg(feature = "download")]
use commands::{list, pull, rm};
use failure::Failure;
use io::{console, interrupt};

/// Runs large language models on any GPU, or on the CPU.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 failed while running, 2 bad usage or input, 3 refused because results are wrong."
)]
enum Command {
    /// Answer one prompt, or run a graph on NumPy files
    Run(run::Args),
    /// Hold a conversation, a message at a time
    Chat(chat::Args),
    /// Answer OpenAI's and Anthropic's APIs over HTTP
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    /// Download a model from the Hugging Face Hub, or update it
    #[cfg(feature = "download")]
    Pull(pull::Args),
    /// List the models in the Hugging Face cache
    #[cfg(feature = "download")]
    List(list::Args),
    /// Remove models from the Hugging Face cache
    #[cfg(feature = "download")]
    Rm(rm::Args),
    /// Tell whether the model or the engine is at fault, and name the first wrong node
    Parity(parity::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Measure the speed of prefill and decode
    Bench(bench::Args),
    /// Show how a model would use this machine's memory, and why
    Plan(plan::Args),
    /// Find the settings that are fastest on this machine, and save them for later runs
    Calibrate(calibrate::Args),
    /// Show a model's tensors, graph, fused plan, memory and time per kernel
    Inspect(inspect::Args),
    /// Write a built-in model's graph as a model.toml
    Export(export::Args),
    /// List the devices of each backend
    Devices(devices::Args),
    /// Check every kernel and graph mode on a device, with no model
    Selftest(selftest::Args),
    /// Write a Markdown file on this machine: its devices, their correctness and their speed
    Report(report::Args),
    /// Print a script with which a shell completes commands and flags
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let arguments = llama_flags::arguments(Command::command());
    let command = Command::parse_from(arguments.unwrap_or_else(|error| error.exit()));
    console::show_warnings();
    interrupt::listen();
    #[cfg(feature = "mpi")]
    let result = ranks::run(|| dispatch(command));
    #[cfg(not(feature = "mpi"))]
    let result = dispatch(command);
    if let Err(Failure::Error(_, message)) = &result {
        console::note(format_args!("error: {message}"));
    }
    result.map_or_else(Failure::exit_code, |()| ExitCode::SUCCESS)
}

fn dispatch(command: Command) -> failure::Result {
    match command {
        Command::Run(args) => run::main(args),
        Command::Chat(args) => chat::main(args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::main(args),
        #[cfg(feature = "download")]
        Command::Pull(args) => pull::main(args),
        #[cfg(feature = "download")]
        Command::List(args) => list::main(args),
        #[cfg(feature = "download")]
        Command::Rm(args) => rm::main(args),
        Command::Parity(args) => parity::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Calibrate(args) => calibrate::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Export(args) => export::main(args),
        Command::Devices(args) => devices::main(args),
        Command::Selftest(args) => selftest::main(args),
        Command::Report(args) => report::main(args),
        Command::Completions(args) => completions::main(args),
    }
}
