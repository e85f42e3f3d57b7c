//! The `strata-graph` command. Results go to stdout, and all else to stderr.

mod args;
mod arrays;
mod bench;
mod calibrate;
mod chat;
mod console;
mod devices;
mod experts;
mod export;
mod failure;
mod function;
mod inspect;
mod interrupt;
mod load;
mod npy;
mod parity;
mod perplexity;
mod plan;
#[cfg(feature = "mpi")]
mod ranks;
mod reply;
mod run;
mod selftest;
#[cfg(feature = "serve")]
mod serve;
mod stdin;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

/// Runs large language models on any GPU, or on the CPU.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 done, 1 failed while running, 2 bad usage or input, 3 refused because results are wrong."
)]
enum Command {
    /// Answer one prompt, or run a graph on NumPy files
    Run(run::Args),
    /// Hold a conversation, a line at a time
    Chat(chat::Args),
    /// Answer OpenAI's and Anthropic's APIs over HTTP
    #[cfg(feature = "serve")]
    Serve(serve::Args),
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
}

fn main() -> ExitCode {
    let command = Command::parse();
    console::show_warnings();
    interrupt::listen();
    #[cfg(feature = "mpi")]
    let result = ranks::run(|| dispatch(command));
    #[cfg(not(feature = "mpi"))]
    let result = dispatch(command);
    result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

fn dispatch(command: Command) -> failure::Result {
    match command {
        Command::Run(args) => run::main(args),
        Command::Chat(args) => chat::main(args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::main(args),
        Command::Parity(args) => parity::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Calibrate(args) => calibrate::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Export(args) => export::main(args),
        Command::Devices(args) => devices::main(args),
        Command::Selftest(args) => selftest::main(args),
    }
}
